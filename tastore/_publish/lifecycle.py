"""Making, replacing and deleting an array's folder, each in one visible step."""

import errno
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import repeat
from operator import attrgetter
from pathlib import Path

from tastore._folders.folder import LocalFolder
from tastore._format.log import FIRST_RECORD, HEAD, LOG, MOVED, decode_head, encode_log, head_with
from tastore._format.manifest import MANIFEST, Manifest, encode_manifest
from tastore._format.zarr import ZARR_JSON, encode_zarr_json
from tastore._model.errors import (
    ArrayExistsError,
    ArrayNotFoundError,
    CorruptionError,
    NotAnArrayError,
    storage_error,
)
from tastore._model.rows import Header
from tastore._platform import system
from tastore._platform.lock import is_lock_on, open_lock
from tastore._publish.recognition import find_manifest, has_log, occupant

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
        while not _retire(location, lambda: system.rename(location, doomed)):
            _require_array(location)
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
            if decode_head(head := words[HEAD]):
                system.store_word(words, HEAD, head_with(head, MOVED))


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
    with suppress(FileNotFoundError):
        locks.append(lock := open_lock(location))
        system.flock(lock.fd, system.EXCLUSIVE)
        # While this one waited, another process may have put a new array there.
        if is_lock_on(lock, location):
            mark_moved(location)
            return True
    return False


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


def _is_empty_folder(location: str) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(location) as entries:
        return next(entries, None) is None
    return False


def _hidden_sibling(location: str) -> str:
    return os.path.join(os.path.dirname(location), f".tastore-{uuid.uuid4().hex}.tmp")
