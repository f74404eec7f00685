"""Making, replacing and deleting an array's folder, each in one visible step."""

import errno
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tastore._model.errors import (
    ArrayExistsError,
    ArrayNotFoundError,
    CorruptionError,
    NotAnArrayError,
    storage_error,
)
from tastore._model.rows import Header
from tastore._storage import system
from tastore._storage.folder import LocalFolder
from tastore._storage.lock import open_lock
from tastore._storage.log import (
    FIRST_RECORD,
    HEAD,
    LOG,
    MOVED,
    decode_head,
    encode_head,
    encode_log,
)
from tastore._storage.manifest import MANIFEST, Manifest, encode_manifest
from tastore._storage.store import find_manifest, has_log
from tastore._storage.zarr_format import ZARR_JSON, encode_zarr_json

GRADIENT_FOLDER = "grad"


def root_files(
    manifest: Manifest, size: int, header: Header, shards: Sequence[int] = ()
) -> dict[str, bytes]:
    """Return the files that make an array of flushed `shards`, the one that marks it last."""
    return {
        LOG: encode_log(manifest.seed, size, header, shards),
        ZARR_JSON: encode_zarr_json(manifest, size, header),
        MANIFEST: encode_manifest(manifest),
    }


def write_empty_array(location: str, manifest: Manifest, header: Header) -> LocalFolder:
    """Fill a folder that nobody else knows of yet."""
    folder = LocalFolder(location, writable=True, durable=not manifest.temporary)
    system.make_folder(location)
    for name, data in root_files(manifest, manifest.size, header).items():
        folder.put(name, data)
    folder.sync_entries()
    return folder


def check_vacant(location: str, replace: bool) -> None:
    """Refuse a path that holds anything but an empty folder or, with `replace`, an array."""
    with suppress(FileNotFoundError):
        if os.path.lexists(location) and not (os.path.isdir(location) and _is_empty(location)):
            if not is_array(location):
                if os.path.lexists(location):
                    raise ArrayExistsError(
                        f"{location} exists and is not a tastore array, so it is never replaced. "
                        "Choose another path, or remove it yourself."
                    )
            elif not replace:
                raise ArrayExistsError(
                    f"There is already an array at {location}. Choose another path, or pass "
                    'if_exists="replace" to start over or, to create, if_exists="open" to resume.'
                )


@contextmanager
def staging(location: str, replace: bool, durable: bool = True) -> Iterator[str]:
    """Yield a hidden sibling folder to build in; it becomes `location` if the block succeeds."""
    parent = Path(location).parent
    staged = _hidden_sibling(location)
    try:
        check_vacant(location, replace)
        new_parents = [folder for folder in (parent, *parent.parents) if not folder.exists()]
        system.make_folder(staged)
        yield staged
        _publish(staged, location, replace)
        for folder in (parent, *(folder.parent for folder in new_parents)):
            LocalFolder(str(folder), durable=durable).sync_entries()
    except OSError as error:
        raise storage_error(error, location) from None
    finally:
        system.remove_folder(staged)


def delete_array(location: str, durable: bool = True) -> None:
    """Remove an array, damaged or not. Anything else is refused."""
    doomed = _hidden_sibling(location)
    try:
        _require_array(location)
        try:
            with _retiring(location):
                system.rename(location, doomed)
        except FileNotFoundError:
            _require_array(location)
            raise
        # First, or a power cut could bring the array back with half of its files.
        LocalFolder(os.path.dirname(location), durable=durable).sync_entries()
    except OSError as error:
        raise storage_error(error, location) from None
    finally:
        system.remove_folder(doomed)


def mark_moved(location: str) -> None:
    """Make every handle on this array check, at each use, that it is still there."""
    with suppress(FileNotFoundError):
        log, facts = LocalFolder(location, writable=True).map(LOG, growing=True)
        if facts.size >= FIRST_RECORD:
            words = log.data[:FIRST_RECORD].cast("Q")
            if head := decode_head(words[HEAD]):
                system.store_word(words, HEAD, encode_head(head[0], head[1] | MOVED))


def _publish(staged: str, location: str, replace: bool) -> None:
    while True:
        try:
            system.rename(staged, location)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
        check_vacant(location, replace)
        if replace:
            with suppress(FileNotFoundError), _retiring(location):  # Deleted meanwhile: go round.
                system.exchange(staged, location)
                return


@contextmanager
def _retiring(location: str) -> Iterator[None]:
    """Hold the locks of an array and its gradients, and warn their handles."""
    with ExitStack() as locks:
        _lock_and_mark(location, locks)
        for gradient in Path(location, GRADIENT_FOLDER).glob("[!.]*/"):
            _lock_and_mark(str(gradient), locks)
        yield


def _lock_and_mark(location: str, locks: ExitStack) -> None:
    while True:
        lock = open_lock(location)
        locks.callback(lock.close)
        system.flock(lock.fd, system.EXCLUSIVE)
        # While this one waited, another process may have put a new array there.
        if os.path.samestat(os.fstat(lock.fd), os.stat(location)):
            mark_moved(location)
            return
        lock.close()


def _require_array(location: str) -> None:
    folder = LocalFolder(location)
    if not has_log(folder):
        try:
            find_manifest(folder)
        except CorruptionError as error:
            raise NotAnArrayError(f"{location} is not recognisably a tastore array.") from error


def is_array(location: str) -> bool:
    try:
        _require_array(location)
    except ArrayNotFoundError:
        return False
    return True


def _is_empty(location: str) -> bool:
    with os.scandir(location) as entries:
        return next(entries, None) is None


def _hidden_sibling(location: str) -> str:
    return os.path.join(os.path.dirname(location), f".tastore-{uuid.uuid4().hex}.tmp")
