"""Making, replacing and deleting an array in an object store, which has no rename and no lock.

``attrs.arrow`` is what makes an array, so it comes last and goes first. While other objects are
there without it, so is a claim: it tells them from another program's objects of the same names,
and it names the one upload that may go on. A later upload takes it over.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tastore._folders.objects.folder import CLAIM, RemoteFolder
from tastore._folders.recognition import find_manifest, has_log
from tastore._format.manifest import ARRAY_LOG as LOG
from tastore._format.manifest import MANIFEST
from tastore._format.zarr import ZARR_JSON
from tastore._model.errors import (
    ArrayExistsError,
    ArrayNotFoundError,
    CorruptionError,
    NotAnArrayError,
    StorageError,
)

_ROOT_FILES = (MANIFEST, ZARR_JSON, LOG)
_STAGED = ".tastore-"
_OWN_NAME = re.compile(
    r"(\.tastore-[0-9a-f]{32}/|grad/[0-9a-f]{32}/)?"
    r"(attrs\.arrow|zarr\.json|log|c\.\d+(\.0)*|index/\d+\.arrow)"
)
_KEYS_PER_DELETE = 1000


@dataclass
class Upload:
    """Where the files of a new array go. It pickles, so any process may deliver some."""

    target: RemoteFolder
    uuid: str
    # The old array has to last until the new one is whole, so that is then put beside it first.
    replacing: bool
    switching: bool = False

    @property
    def staged(self) -> RemoteFolder:
        return self.target.child(_STAGED + self.uuid) if self.replacing else self.target

    def deliver(self, folder: str, names: Sequence[str]) -> None:
        """Take these files out of a local folder. Delivering one again does no harm."""
        staged = self.staged
        self.check_claim()
        staged.perform(*(("put", staged.key(name), Path(folder, name)) for name in names))
        if _claimant(self.target) != self.uuid:
            # The upload was given up meanwhile, and nobody else would remove these.
            if self.replacing or not any(map(self.target.exists, (CLAIM, MANIFEST))):
                _delete(staged, names)
            raise self._lost_claim()
        for name in names:
            Path(folder, name).unlink()

    def commit(self, root_files: Mapping[str, bytes]) -> None:
        self.check_claim()
        _put_in_order(self.staged, root_files)
        if self.replacing:
            self._switch(root_files)
        # The array is there. What stays after a failure here goes with the next replace or delete.
        with suppress(StorageError):
            names = _own_names(self.target)
            _delete(self.target, [name for name in names if name.startswith(_STAGED)])
            _delete(self.target, [CLAIM])

    def abandon(self) -> None:
        """Remove what was delivered, unless it has become the array, or its only copy."""
        target = self.target
        is_needed = self.switching if self.replacing else target.exists(MANIFEST)
        if not is_needed and _claimant(target) == self.uuid:
            _claim(target, "")  # Stops those that are still delivering.
            _delete(self.staged, _live_names(self.staged))
            if self.replacing or not _own_names(target):
                _delete(target, [CLAIM])

    def check_claim(self) -> None:
        if _claimant(self.target) != self.uuid:
            raise self._lost_claim()

    def _switch(self, root_files: Mapping[str, bytes]) -> None:
        target, staged = self.target, self.staged
        names = [name for name in _own_names(staged) if name not in root_files]
        self.switching = True
        try:
            _remove_array(target)
            target.perform(*(("copy", target.key(name), staged.key(name)) for name in names))
            self.check_claim()
            _put_in_order(target, root_files)
        except BaseException as error:
            error.add_note(
                f"The old array may be gone. The new one is whole at {staged.location}: "
                f"finish by copying that to {target.location}."
            )
            raise

    def _lost_claim(self) -> ArrayExistsError:
        return ArrayExistsError(
            f"The upload to {self.target.location} has ended, or a later one has taken over. Let "
            "one job at a time write to a URL, and give all its workers the same object store."
        )


@contextmanager
def uploading(target: RemoteFolder, uuid: str, replace: bool) -> Iterator[Upload]:
    """Claim a URL for the block, which delivers the files of an array and commits it."""
    is_taken = _is_array(target)
    if is_taken and not replace:
        raise ArrayExistsError(
            f"There is already an array at {target.location}. Choose another URL, or pass "
            'if_exists="replace".'
        )
    has_leftovers = not is_taken and target.exists(CLAIM)
    if not is_taken and not has_leftovers and target.names(limit=2):
        raise ArrayExistsError(
            f"{target.location} holds objects that are not a tastore array, so it is never "
            "replaced. Choose another URL, or remove them yourself."
        )
    upload = Upload(target, uuid, is_taken)
    _claim(target, uuid)
    try:
        if has_leftovers:
            _remove_array(target)
        yield upload
    except BaseException:
        with suppress(OSError):  # What stays does not block another try.
            upload.abandon()
        raise


def delete_remote_array(target: RemoteFolder) -> None:
    """Remove an array, or what an upload has left. Other objects under its URL stay."""
    if not _is_array(target) and not target.exists(CLAIM):
        if target.names(limit=2):
            raise NotAnArrayError(
                f"{target.location} is not a tastore array, so it is not deleted."
            )
        raise ArrayNotFoundError(f"There is no array at {target.location}. Check the URL.")
    _claim(target, "")
    _remove_array(target)
    _delete(target, _own_names(target))
    _delete(target, [CLAIM])


def _is_array(folder: RemoteFolder) -> bool:
    try:
        find_manifest(folder)
    except ArrayNotFoundError:
        return False
    except CorruptionError:
        return has_log(folder)
    return True


def _claim(folder: RemoteFolder, uuid: str) -> None:
    folder.perform(("put", folder.key(CLAIM), uuid.encode()))


def _claimant(folder: RemoteFolder) -> str | None:
    try:
        return folder.read(CLAIM).decode(errors="replace")
    except FileNotFoundError:
        return None


def _own_names(folder: RemoteFolder) -> list[str]:
    return [name for name in folder.names() if _OWN_NAME.fullmatch(name)]


def _live_names(folder: RemoteFolder) -> list[str]:
    """Leave out staged arrays: one may be all that a replace which died has left of the data."""
    return [name for name in _own_names(folder) if not name.startswith(_STAGED)]


def _remove_array(folder: RemoteFolder) -> None:
    # One by one and before any shard, so that no reader takes what is left for an array.
    for name in _ROOT_FILES:
        _delete(folder, [name])
    _delete(folder, _live_names(folder))


def _put_in_order(folder: RemoteFolder, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        folder.perform(("put", folder.key(name), data))


def _delete(folder: RemoteFolder, names: Sequence[str]) -> None:
    keys, step = [folder.key(name) for name in names], _KEYS_PER_DELETE
    folder.perform(*(("delete", *keys[at : at + step]) for at in range(0, len(keys), step)))
