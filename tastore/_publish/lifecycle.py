"""Making, replacing and deleting an array's folder, each in one visible step."""

import errno
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import repeat
from operator import attrgetter
from pathlib import Path

from tastore._engine.log_file import mark_moved
from tastore._folders.local import LocalFolder
from tastore._folders.recognition import find_manifest, has_log, occupant
from tastore._format.manifest import (
    ARRAY_LOG,
    MANIFEST,
    RECORDS_LOG,
    IsLinkError,
    StoreManifest,
    encode_manifest,
)
from tastore._format.notes import Base, encode_log
from tastore._format.zarr import encode_document, zarr_documents
from tastore._model.errors import (
    ArrayExistsError,
    ArrayNotFoundError,
    CorruptionError,
    NotAnArrayError,
    storage_error,
)
from tastore._platform import system
from tastore._platform.lock import check_not_inside, is_lock_on, open_lock
from tastore._publish import link_files

GRADIENT_FOLDER = "grad"


def root_files(manifest: StoreManifest, base: Base) -> dict[str, bytes]:
    """Return the files that make a store of flushed shards, the one that marks it last."""
    documents = zarr_documents(manifest, base.size, base.headers, base.appended)
    return {
        manifest.log_name: encode_log(manifest, base._replace(boot=system.boot_id())),
        **{name: encode_document(document) for name, document in documents.items()},
        MANIFEST: encode_manifest(manifest),
    }


def write_empty_store(folder: LocalFolder, manifest: StoreManifest, base: Base) -> None:
    """Fill a folder that nobody else knows of yet."""
    for name in manifest.column_folders:
        system.make_folder(folder.path(name))
    for name, data in root_files(manifest, base).items():
        folder.put(name, data)
    for name in {"", *manifest.column_folders}:
        folder.sync_entries(name)


def is_foreign(location: str) -> bool:
    """Tell whether a path holds something that is neither an array nor an empty folder."""
    while before := occupant(location):
        if is_array(location) or _is_empty_folder(location):
            return False
        if occupant(location) == before:  # Otherwise another process is creating or deleting it.
            return True
    return False


def check_vacant(location: str, replace: bool) -> None:
    """Refuse a path that holds anything but an empty folder or, with `replace`, an array."""
    if is_foreign(location):
        raise ArrayExistsError(
            f"{location} exists and is not a tastore array, so it is never replaced. "
            "Choose another path, or remove it yourself."
        )
    if not replace and is_array(location):
        raise ArrayExistsError(
            f"There is already an array at {location}. Choose another path, or pass "
            'if_exists="replace" to start over or, to create, if_exists="open" to resume.'
        )
    if replace:
        link_files.check_holds_no_more(LocalFolder(location))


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
        if link_files.link_uuid(LocalFolder(location)) is not None:
            link_files.delete_local_link(LocalFolder(location))
            return
        while not _retire(location, lambda: system.rename(location, doomed)):
            _require_array(location)
        # First, or a power cut could bring the array back with half of its files.
        LocalFolder(os.path.dirname(location), durable=durable).sync_entries()
    except OSError as error:
        raise storage_error(error, location) from None
    finally:
        system.remove_folder(doomed)


def warn_handles(location: str) -> None:
    """Make every handle on this store check, at each use, that it is still there."""
    for name in (ARRAY_LOG, RECORDS_LOG):
        with suppress(FileNotFoundError, IsADirectoryError):
            mark_moved(LocalFolder(location, writable=True), name)


def _publish(staged: str, location: str, replace: bool) -> None:
    while True:
        try:
            system.rename(staged, location)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
        check_vacant(location, replace)
        if replace and _retire(location, lambda: system.exchange(staged, location)):
            return


def _retire(location: str, move: Callable[[], None]) -> bool:
    """Lock an array and its gradients, warn their handles, and `move` it away.

    Return False if another process was first.
    """
    locks: list[system.Descriptor] = []
    # Unlocks them all in one call of C code, which Ctrl-C cannot cut short. Closing would not do:
    # a traceback keeps a descriptor open, and so may a child that another thread has just forked.
    unlocking = map(system.flock, map(attrgetter("fd"), locks), repeat(system.UNLOCK))
    try:
        if not _lock_and_mark(location, locks):
            return False
        for gradient in Path(location, GRADIENT_FOLDER).glob("[!.]*/"):
            _lock_and_mark(str(gradient), locks)
        move()
        return True
    finally:
        list(unlocking)


def _lock_and_mark(location: str, locks: list[system.Descriptor]) -> bool:
    check_not_inside(location)
    with suppress(FileNotFoundError):
        locks.append(lock := open_lock(location))
        system.flock(lock.fd, system.EXCLUSIVE)
        # While this one waited, another process may have put a new array there.
        if is_lock_on(lock, location):
            warn_handles(location)
            return True
    return False


def _require_array(location: str) -> None:
    folder = LocalFolder(location)
    if not has_log(folder):
        try:
            find_manifest(folder)
        except CorruptionError as error:
            raise NotAnArrayError(f"{location} is not recognisably a tastore array.") from error
        except IsLinkError:
            pass


def is_array(location: str) -> bool:
    try:
        _require_array(location)
    except ArrayNotFoundError:
        return False
    return True


def _is_empty_folder(location: str) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(location) as entries:
        return next(entries, None) is None
    return False


def _hidden_sibling(location: str) -> str:
    return os.path.join(os.path.dirname(location), f".tastore-{uuid.uuid4().hex}.tmp")
