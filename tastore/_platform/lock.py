"""The lock on an array: `flock` on its folder, which the system releases if the holder dies."""

import os
import threading
import weakref

from tastore._platform.system import Descriptor

_open_locks: weakref.WeakSet[Descriptor] = weakref.WeakSet()
# Held across a fork, so that no descriptor is open but not yet listed.
_listing = threading.RLock()


def open_lock(folder: str) -> Descriptor:
    """Open a descriptor to lock. In a forked child its `fd` is -1."""
    with _listing:
        lock = Descriptor(folder, os.O_RDONLY | os.O_DIRECTORY)
        _open_locks.add(lock)
    return lock


def is_lock_on(lock: Descriptor, folder: str) -> bool:
    """Tell whether `lock` belongs to the folder that is now at that path."""
    return os.path.samestat(os.fstat(lock.fd), os.stat(folder))


def _close_inherited_locks() -> None:
    # A flock belongs to the open file, which a child shares: it would lock nothing against its
    # parent, and keep the lock of a dead parent alive.
    for lock in _open_locks:
        lock.close()
    _listing.release()


os.register_at_fork(
    before=_listing.acquire, after_in_parent=_listing.release, after_in_child=_close_inherited_locks
)
