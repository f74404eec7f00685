"""Every call that changes a file, maps one or asks about the machine.

Other modules call these as ``system.name(...)``, so that tests can fail or record each one.
"""

import ctypes
import errno
import fcntl
import functools
import mmap
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np

from tastore._model.dtypes import Array

Buffer = Any  # bytes, a memoryview or a C-ordered array of any dtype.

# A direct name for the C function: Python looks for Ctrl-C on entering a Python function, so an
# unlock wrapped in one could be skipped.
flock = fcntl.flock
SHARED, EXCLUSIVE, UNLOCK = fcntl.LOCK_SH, fcntl.LOCK_EX, fcntl.LOCK_UN
NO_WAIT = fcntl.LOCK_NB

_LINUX = sys.platform == "linux"
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)
_PUNCH_HOLE_KEEP_SIZE = 3
_RENAME_EXCHANGE = 2
_AT_FDCWD = -100

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _checked(result: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


class Descriptor:
    """An open file. It closes with its last reference, so never under a thread that uses it."""

    fd = -1  # Until it is open: Ctrl-C may come before the first line of __init__.

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.path = path
        self.fd = os.open(path, flags, 0o666)

    def close(self, _close: Any = os.close) -> None:  # Bound early: it may run at shutdown.
        fd, self.fd = self.fd, -1
        if fd >= 0:
            _close(fd)

    __del__ = close


def create_file(path: str) -> Descriptor:
    return Descriptor(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)


def write_at(file: Descriptor, data: Buffer, offset: int, length: int) -> None:
    """Write all of `data`, which is `length` bytes long."""
    done = os.pwrite(file.fd, data, offset)
    while done < length:
        done += os.pwrite(file.fd, np.frombuffer(data, np.uint8).data[done:], offset + done)


def read_at(file: Descriptor, buffer: Buffer, offset: int) -> None:
    """Fill the array `buffer`, or raise EOFError."""
    done = os.preadv(file.fd, (buffer,), offset)
    while done < buffer.nbytes:
        more = os.preadv(file.fd, (np.frombuffer(buffer, np.uint8).data[done:],), offset + done)
        if not more:
            raise EOFError(file.path)
        done += more


def file_size(file: Descriptor) -> int:
    return os.lseek(file.fd, 0, os.SEEK_END)


def extend(file: Descriptor, size: int) -> None:
    """Pad a file with zeros. Files never shrink, because a map past the end is a SIGBUS."""
    if file_size(file) < size:
        os.ftruncate(file.fd, size)


def punch(file: Descriptor, offset: int, length: int) -> None:
    """Give a range's disk space back, where the filesystem can; it then reads as zeros."""
    if _LINUX:
        extent = ctypes.c_int64(offset), ctypes.c_int64(length)
        result = _libc.fallocate(file.fd, _PUNCH_HOLE_KEEP_SIZE, *extent)
        if ctypes.get_errno() not in _UNSUPPORTED:
            _checked(result)


def sync(file: Descriptor) -> None:
    """Make a file, or a folder's entries, survive power loss."""
    if sys.platform == "darwin":
        fcntl.fcntl(file.fd, fcntl.F_FULLFSYNC)
    else:
        os.fsync(file.fd)


def store_word(words: memoryview, position: int, value: int) -> None:
    """Store 8 aligned bytes of a mapped file at once."""
    words[position] = value


def rename(source: str, target: str) -> None:
    os.rename(source, target)


def exchange(first: str, second: str) -> None:
    """Swap two folders: in one step where the system can, else in three."""
    if _LINUX and hasattr(_libc, "renameat2"):
        result = _libc.renameat2(
            _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE
        )
        if result == 0 or ctypes.get_errno() not in _UNSUPPORTED:
            _checked(result)
            return
    os.rename(second, first + "~")
    os.rename(first, second)
    os.rename(first + "~", first)


def make_folder(path: str) -> None:
    os.makedirs(path, exist_ok=True)


def remove_file(path: str) -> None:
    Path(path).unlink(missing_ok=True)


def remove_folder(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)


class _Map:
    """Python's own mmap holds a descriptor for each map, and cannot leave room past the end."""

    _extent: tuple[int, int] | None = None

    def __init__(self, file: Descriptor, length: int, writable: bool) -> None:
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        address = _checked(_libc.mmap(None, length, protection, mmap.MAP_SHARED, file.fd, 0))
        self._extent = address, length
        self.__array_interface__ = {
            "version": 3,
            "shape": (length,),
            "typestr": "|u1",
            "data": (address, not writable),
        }

    def __del__(self, _unmap: Any = _libc.munmap) -> None:
        if self._extent:
            _unmap(*self._extent)


class _MappedBytes(np.ndarray[Any, Any]):
    def __repr__(self) -> str:
        """Without the values: a debugger that shows those past the end would get a SIGBUS."""
        return f"<{self.nbytes} mapped bytes>"

    __str__ = __repr__


def map_file(file: Descriptor, length: int, writable: bool = False) -> Array:
    """Map `length` bytes, which may reach past the end. The map goes with its last view."""
    return np.asarray(_Map(file, length, writable)).view(_MappedBytes)


def drop_pages(array: Any) -> None:
    """Stop counting a mapped array as resident memory; other arrays are left alone."""
    # A copy-on-write np.memmap keeps its changes in those pages alone.
    is_shared = False
    while isinstance(array, np.ndarray):
        is_shared = is_shared or getattr(array, "mode", None) in ("r", "r+", "w+")
        array = array.base
    if isinstance(array, _Map) and array._extent:
        _libc.madvise(*array._extent, mmap.MADV_DONTNEED)
    elif isinstance(array, mmap.mmap) and is_shared:
        array.madvise(mmap.MADV_DONTNEED)


@functools.cache
def boot_id() -> str:
    """Name this run of the machine: within it, what was written can be read, synced or not."""
    if _LINUX:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    name = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(name))
    _checked(_libc.sysctlbyname(b"kern.bootsessionuuid", name, ctypes.byref(size), None, 0))
    return name.value.decode()
