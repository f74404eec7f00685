"""An open array: keeps its snapshot current, and runs reads and changes against it safely."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from tastore._engine.commit import gone
from tastore._engine.flush import flush
from tastore._engine.reclaim import wipe_abandoned_values
from tastore._engine.snapshot import FLUSH_BACKLOG, Snapshot
from tastore._folders.folder import Folder, LocalFolder
from tastore._format.log import HEAD, INTENT, LOG, MOVED, SEALED, flags_of
from tastore._format.manifest import Manifest, read_manifest
from tastore._model.errors import (
    ArrayNotFoundError,
    CorruptionError,
    InvalidArgumentError,
    damage,
    storage_error,
)
from tastore._platform import system
from tastore._platform.lock import is_lock_on, open_lock
from tastore._platform.pools import DESCRIPTORS, Cache
from tastore._platform.system import EXCLUSIVE, NO_WAIT, SHARED, UNLOCK, Descriptor
from tastore._publish.recognition import ABSENT, find_manifest

T = TypeVar("T")

_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


def open_store(folder: Folder) -> "Store":
    try:
        while True:
            manifest = find_manifest(folder)
            with suppress(ArrayNotFoundError):  # Replaced between reading two of its files.
                return Store(folder, manifest)
    except OSError as error:
        raise storage_error(error, folder.location) from None


class Store:
    """Safe to share between threads, and to inherit through a fork."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        if isinstance(folder, LocalFolder):
            folder.durable = not manifest.temporary
        self.folder = folder
        self.manifest = manifest
        self._locks: Cache[None, Descriptor] = Cache()
        self._is_anchored = False
        self._holder: int | None  # The thread that holds the lock, or waits for it.
        self._reset_locks()
        _stores.add(self)
        self.snapshot = self._new_snapshot()
        self.current()

    def current(self) -> Snapshot:
        """Return the snapshot, with all that has been committed so far."""
        snapshot = self.snapshot
        if snapshot.words[HEAD] == snapshot.seen:
            return snapshot
        with self._mutex:
            try:
                return self._catch_up()
            except CorruptionError:
                # Only a failure while no writer is at work is damage.
                return self._locked(SHARED, self._catch_up, ())
            except OSError as error:
                raise storage_error(error, self.folder.location) from None

    def read(self, reading: Callable[[Snapshot], T]) -> T:
        """Return what `reading` makes of one consistent state. It may be run twice.

        The first try takes no lock, so that readers and writers do not hold each other up.
        """
        with self._mutex:
            snapshot = self.current()
            tip = snapshot.tip
        if not snapshot.flags & SEALED or not isinstance(self.folder, LocalFolder):
            try:
                result = reading(snapshot)
            except CorruptionError:
                pass
            except OSError as error:
                if self._undisturbed(snapshot, tip):
                    raise storage_error(error, self.folder.location) from None
            except Exception:
                if self._undisturbed(snapshot, tip):
                    raise
            else:
                if self._undisturbed(snapshot, tip):
                    return result
        return self.read_locked(reading)

    def read_locked(self, reading: Callable[[Snapshot], T]) -> T:
        """Run `reading` once, while writers wait."""

        def attempt() -> T:
            try:
                return reading(self.current())
            except CorruptionError:
                if not self.snapshot.is_current():
                    self._new_snapshot()  # Raises if the array is gone rather than damaged.
                raise

        return self._locked(SHARED, attempt, ())

    def read_attrs(self) -> dict[str, Any]:
        manifest = self.read(lambda snapshot: find_manifest(snapshot.folder))
        if manifest.uuid != self.manifest.uuid:  # The folder was removed by hand, and made anew.
            raise gone(self.folder.location)
        return manifest.attrs

    def change(self, op: Callable[..., T], *args: Any) -> T:
        """Run ``op(snapshot, *args)``, which may commit, under the exclusive lock."""
        return self._locked(EXCLUSIVE, self._change, (op, args))  # type: ignore[no-any-return]

    def flush(self) -> None:
        self.change(self._flush_if_needed)
        if not self._is_anchored and isinstance(self.folder, LocalFolder):
            # The array's maker may have died between renaming it in and syncing that.
            try:
                self.folder.sync_entries("..")
            except PermissionError:
                pass  # A parent that cannot be listed cannot be synced.
            except OSError as error:
                raise storage_error(error, self.folder.location) from None
            self._is_anchored = True

    def _flush_if_needed(self, snapshot: Snapshot) -> None:
        if not snapshot.is_flushed():
            flush(snapshot)

    def _change(self, op: Callable[..., T], args: tuple[Any, ...]) -> T:
        snapshot = self.current()
        if (
            snapshot.flags
            or snapshot.words[INTENT]
            or snapshot.from_other_boot
            or snapshot.backlog >= FLUSH_BACKLOG
        ):
            snapshot = self._settle()
        try:
            result = op(snapshot, *args)
        except BaseException:
            if snapshot.words[INTENT]:
                self._try_to_settle()
            raise
        if snapshot.backlog >= FLUSH_BACKLOG or snapshot.words[HEAD] != snapshot.seen:
            self._try_to_settle()
        return result

    def _settle(self) -> Snapshot:
        """Finish what an earlier writer left undone, and flush if that is due."""
        snapshot = self.current()
        if snapshot.words[INTENT] and not snapshot.flags & SEALED:
            wipe_abandoned_values(snapshot)
        is_due = snapshot.backlog >= FLUSH_BACKLOG or snapshot.from_other_boot
        if is_due or snapshot.flags or snapshot.words[INTENT]:
            flush(snapshot)
        return self.current()

    def _try_to_settle(self) -> None:
        # The op's own outcome is what its caller must learn. The next change tries again first,
        # and reports the failure.
        with suppress(OSError):
            self._settle()

    def _locked(self, mode: int, action: Callable[..., T], args: tuple[Any, ...]) -> T:
        with self._mutex:
            if self._holder or (mode == SHARED and not isinstance(self.folder, LocalFolder)):
                return self._without_lock(mode, action, args)
            try:
                lock = self._locks.get(None)
                if lock is None or lock.fd < 0:
                    lock = self._open_lock()
                try:
                    self._holder = threading.get_ident()
                    try:
                        system.flock(lock.fd, mode | NO_WAIT)
                    except BlockingIOError:
                        if self._would_wait_for_itself():
                            return self._without_lock(mode, action, args)
                        system.flock(lock.fd, mode)
                    return action(*args)
                finally:
                    self._holder = None
                    system.flock(lock.fd, UNLOCK)
            except OSError as error:
                raise storage_error(error, self.folder.location) from None

    def _would_wait_for_itself(self) -> bool:
        """Tell whether this thread is inside an op on the array, through another handle."""
        # A copy, made in one step: other threads may open stores meanwhile.
        stores = (reference() for reference in list(_stores.data))  # type: ignore[attr-defined]
        return any(
            other not in (None, self)
            and other._holder == self._holder
            and other.folder.location == self.folder.location
            for other in stores
        )

    def _without_lock(self, mode: int, action: Callable[..., T], args: tuple[Any, ...]) -> T:
        if mode == EXCLUSIVE:
            raise InvalidArgumentError(
                f"Cannot change {self.folder.location} from inside another op on it, as in a "
                "signal handler. Set a flag there, and act on it when the op has returned."
            )
        return action(*args)

    def _open_lock(self) -> Descriptor:
        try:
            return DESCRIPTORS.keep(self._locks, None, open_lock(self.folder.location))
        except ABSENT:
            raise gone(self.folder.location) from None

    def _undisturbed(self, snapshot: Snapshot, tip: tuple[int, int]) -> bool:
        """Tell whether no flush has begun to overwrite, and no thread has moved the snapshot."""
        head = snapshot.words[HEAD]
        with self._mutex:
            return snapshot.tip == tip and (
                head == snapshot.seen or not flags_of(head) & (SEALED | MOVED)
            )

    def _catch_up(self) -> Snapshot:
        while not self.snapshot.catch_up():
            self.snapshot = self._new_snapshot()
        return self.snapshot

    def _new_snapshot(self) -> Snapshot:
        try:
            snapshot = Snapshot(self.folder.reopened(), self.manifest)
            # A copy put in the array's place has its UUID, but not the folder that this locks.
            lock = self._locks.get(None)
            if lock is not None and lock.fd >= 0 and not is_lock_on(lock, self.folder.location):
                raise gone(self.folder.location)
            return snapshot
        except ArrayNotFoundError:
            raise
        except CorruptionError as error:
            failure = error
        except ABSENT:
            failure = damage(self.folder.location, LOG, "is missing")
        with suppress(*ABSENT):
            if read_manifest(self.folder).uuid == self.manifest.uuid:
                raise failure
        raise gone(self.folder.location)

    def _reset_locks(self) -> None:
        self._mutex = threading.RLock()
        self._holder = None


def _reset_inherited_locks() -> None:
    # The thread that held them does not exist in the child.
    for store in _stores:
        store._reset_locks()


os.register_at_fork(after_in_child=_reset_inherited_locks)
