"""The folder that holds an array's files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np

from tastore._model.dtypes import Array
from tastore._platform import system
from tastore._platform.pools import DESCRIPTORS, MAPS, Cache, Pool
from tastore._platform.system import Buffer, Descriptor

# A file's name, an offset in it, and the buffer to fill from there.
Request = tuple[str, int, Array]


class FileFacts(NamedTuple):
    size: int
    identity: int  # Changes when another file takes the name.


class Folder(Protocol):
    """What reading needs of a folder. A file that is not there is a FileNotFoundError."""

    location: str
    piece_bytes: int  # How much a bulk read should ask for at once.
    map_pool: Pool  # Bounds how many results of `map` are kept.

    def reopened(self) -> Self:
        """Return the same folder with nothing cached."""

    def child(self, name: str) -> Self: ...

    def read(self, name: str) -> bytes: ...

    def facts(self, name: str) -> FileFacts: ...

    def map(self, name: str, growing: bool = False) -> tuple[Array, FileFacts]:
        """Return a file's bytes; if `growing`, with room to see what is appended later."""

    def read_many(self, requests: Sequence[Request]) -> None:
        """Fill each buffer, or raise EOFError if a file is too short."""


class LocalFolder:
    """A folder on a local filesystem: the only kind that can be written."""

    piece_bytes = 4 * 2**20  # Small enough to be hashed while still in the processor's cache.
    map_pool = MAPS

    def __init__(self, location: str, writable: bool = False, durable: bool = True) -> None:
        self.location = location
        self.writable = writable
        self.durable = durable
        self.files: Cache[str, Descriptor] = Cache()

    def reopened(self) -> Self:
        return type(self)(self.location, self.writable, self.durable)

    def child(self, name: str) -> Self:
        return type(self)(self.path(name), self.writable, self.durable)

    def path(self, name: str) -> str:
        return os.path.normpath(f"{self.location}/{name}")

    def open(self, name: str) -> Descriptor:
        file = self.files.get(name)
        if file is None:
            file = Descriptor(self.path(name), os.O_RDWR if self.writable else os.O_RDONLY)
            DESCRIPTORS.keep(self.files, name, file)
        return file

    def read(self, name: str) -> bytes:
        return Path(self.path(name)).read_bytes()

    def facts(self, name: str) -> FileFacts:
        status = os.stat(self.path(name))
        return FileFacts(status.st_size, status.st_ino)

    def map(self, name: str, growing: bool = False) -> tuple[Array, FileFacts]:
        writable = growing and self.writable
        file = Descriptor(self.path(name), os.O_RDWR if writable else os.O_RDONLY)
        status = os.fstat(file.fd)
        length = max(8 * 2**20, 2 * status.st_size) if growing else status.st_size
        data = system.map_file(file, length, writable) if length else np.empty(0, np.uint8)
        return data, FileFacts(status.st_size, status.st_ino)

    def read_many(self, requests: Sequence[Request]) -> None:
        for name, offset, buffer in requests:
            system.read_at(self.open(name), buffer, offset)

    def put(self, name: str, data: Buffer, synced: bool = True) -> None:
        """Make or replace a whole file, so that nobody sees a part of it."""
        file = system.create_file(self.path(name + ".new"))
        system.write_at(file, data, 0, len(data))
        if synced and self.durable:
            system.sync(file)
        system.rename(file.path, self.path(name))

    def sync(self, name: str) -> None:
        if self.durable:
            system.sync(self.open(name))

    def sync_entries(self, subfolder: str = ".") -> None:
        if self.durable:
            system.sync(Descriptor(self.path(subfolder)))
