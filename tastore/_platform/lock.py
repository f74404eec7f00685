"""The lock on an array: `flock` on its folder, which the system releases if the holder dies."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from tastore._model.errors import InvalidArgumentError
from tastore._platform import system
from tastore._platform.pools import DESCRIPTORS, Cache
from tastore._platform.system import EXCLUSIVE, NO_WAIT, SHARED, UNLOCK, Descriptor

T = TypeVar("T")

_SHARED_TRIES, _SHARED_PAUSE = 200, 1e-4

_open_locks: weakref.WeakSet[Descriptor] = weakref.WeakSet()
# Held across a fork, so that no descriptor is open but not yet listed.
_listing = threading.RLock()
_folder_locks: "weakref.WeakSet[FolderLock]" = weakref.WeakSet()
# The (folder, thread) pairs that hold a lock or wait for it. A dict, since setting and deleting a
# key are no calls, and Ctrl-C strikes only at calls.
_inside: dict[tuple[str, int], None] = {}


def open_lock(folder: str) -> Descriptor:
    """Open a descriptor to lock. In a forked child its `fd` is -1."""
    with _listing:
        lock = Descriptor(folder, os.O_RDONLY | os.O_DIRECTORY)
        _open_locks.add(lock)
    return lock


def check_not_inside(folder: str) -> None:
    """Refuse to wait for a lock that this very thread holds."""
    if (folder, threading.get_ident()) in _inside:
        raise InvalidArgumentError(
            f"Cannot change {folder} from inside another op on it, as in a signal handler. Set a "
            "flag there, and act on it when the op has returned."
        )


class FolderLock:
    """The lock under which a folder's writers take turns, be they threads or processes."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.mutex = threading.Lock()
        self.descriptors: Cache[None, Descriptor] = Cache()
        _folder_locks.add(self)

    def run_alone(self, action: Callable[..., T], *args: Any) -> T:
        """Return ``action(*args)``, run while no other thread or process holds the lock."""
        key = self._folder, threading.get_ident()
        if key in _inside:
            check_not_inside(self._folder)
        _inside[key] = None
        try:
            with self.mutex:
                lock = self.descriptors.get(None)
                if lock is None or lock.fd < 0:
                    lock = DESCRIPTORS.keep(self.descriptors, None, open_lock(self._folder))
                try:
                    system.flock(lock.fd, EXCLUSIVE)
                    return action(*args)
                finally:
                    system.flock(lock.fd, UNLOCK)
        finally:
            del _inside[key]

    def run_between_writes(self, action: Callable[[], T]) -> T:
        """Return ``action()``. Writers wait for it, unless one is in the middle of a long op."""
        key = self._folder, threading.get_ident()
        if key in _inside:
            return action()
        lock = open_lock(self._folder)
        _inside[key] = None
        try:
            for _ in range(_SHARED_TRIES):
                try:
                    system.flock(lock.fd, SHARED | NO_WAIT)
                    break
                except BlockingIOError:
                    time.sleep(_SHARED_PAUSE)
            return action()
        finally:
            del _inside[key]
            system.flock(lock.fd, UNLOCK)

    def is_on_its_folder(self) -> bool:
        """Tell whether the folder that was last locked, if any, is still the one at the path."""
        lock = self.descriptors.get(None)
        if lock is None or lock.fd < 0:
            return True
        return os.path.samestat(os.fstat(lock.fd), os.stat(self._folder))


def _forget_inherited_locks() -> None:
    # A flock belongs to the open file, which a child shares: it would lock nothing against its
    # parent, and keep the lock of a dead parent alive.
    for descriptor in _open_locks:
        descriptor.close()
    # The other threads do not exist in the child, and new ones may get their numbers.
    for lock in _folder_locks:
        lock.mutex = threading.Lock()
    for key in [key for key in _inside if key[1] != threading.get_ident()]:
        del _inside[key]
    _listing.release()


os.register_at_fork(
    before=_listing.acquire,
    after_in_parent=_listing.release,
    after_in_child=_forget_inherited_locks,
)
