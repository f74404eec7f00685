"""A column's open files, as tables by shard that open what they lack.

A flush may remove a shard or replace an index file, so each generation has tables of its own.
None refers to its column, so that dropping a handle closes its files at once.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tastore._engine.log_file import LogFile
from tastore._folders.folder import Folder
from tastore._folders.local import LocalFolder
from tastore._format.geometry import ZARR_ENTRY_BYTES, Geometry, index_name
from tastore._format.index import IndexFormat
from tastore._format.notes import ListedShards
from tastore._model.dtypes import Array
from tastore._model.indices import groups
from tastore._platform import system
from tastore._platform.pools import (
    DESCRIPTORS,
    MAPPED_INDEXES,
    MAPPED_VALUES,
    MAPS,
    Budget,
    Cache,
    Claim,
    Pool,
    descriptor_limit,
)
from tastore._platform.system import Descriptor

# Its bytes or its descriptor, and where its fields start. None if the shard has no index file.
IndexFile = tuple[Array | Descriptor, int] | None
UNREADABLE: IndexFile = np.empty(0, np.uint8), 0

_DOWNLOADED_INDEXES = Pool(lambda: 512)  # Of about 270 KB each.
_PREPARED_INDEXES = 256
_RESIDENT_INDEXES = 64
_GRANULE = 64 * 2**10
# On a full tmpfs, a mapped read of a value that a flush has just freed would be a SIGBUS.
_FREE_BYTES_TO_MAP = 2**30


class Mapping(NamedTuple):
    """A map of a file, with room to see what is appended."""

    inode: int
    data: Array
    touched: Array  # For each granule, whether a read has asked for it.
    claim: Claim


class Mappings(Cache[str, Mapping]):
    """A store's maps, by path. They outlast a flush, which saves faulting their pages in again."""

    def window(self, file: Descriptor, budget: Budget | None) -> tuple[Array, Array] | None:
        """Return the bytes that a file has now and its `touched`, unless they exceed the budget."""
        status = os.fstat(file.fd)
        known, size = self.get(file.path), status.st_size
        if known is None or known.inode != status.st_ino:
            self.pop(file.path, None)
            known = None
        claim = Claim() if known is None else known.claim
        if not size or (budget is not None and not budget.grant(claim, size)):
            return None
        if known is None or len(known.data) < size:
            data = system.map_file(file, 2 * size, False, claim)
            touched = np.zeros(len(data) // _GRANULE + 1, np.uint8)
            known = MAPS.keep(self, file.path, Mapping(status.st_ino, data, touched, claim))
        return known.data[:size], known.touched


class Readers(Cache[int, Descriptor | None]):
    """A table of shards that are open for reading; None for one that is lost."""

    def __init__(self, folder: LocalFolder, geometry: Geometry) -> None:
        self._folder, self._geometry = folder, geometry

    def __missing__(self, shard: int) -> Descriptor | None:
        try:
            file = self._folder.open(self._geometry.shard_name(shard))
        except FileNotFoundError:
            return None
        return DESCRIPTORS.keep(self, shard, file)


class ShardMaps(Cache[int, tuple[Array, Array] | None]):
    """A table of mapped shards; None for one read with system calls, as in a large array."""

    def __init__(
        self,
        folder: LocalFolder,
        readers: dict[int, Descriptor | None],
        mappings: Mappings,
        shard_count: int,
    ) -> None:
        self._folder, self._readers, self._mappings = folder, readers, mappings
        self._shard_count = shard_count

    def __missing__(self, shard: int) -> tuple[Array, Array] | None:
        file, window = self._readers[shard], None
        if file is None:
            return None
        is_small = system.file_size(file) * (self._shard_count - 1) <= MAPPED_VALUES.limit
        if is_small and (shard in self or self._folder.free_bytes() >= _FREE_BYTES_TO_MAP):
            window = self._mappings.window(file, MAPPED_VALUES)
        return MAPS.keep(self, shard, window)


class Writers(Cache[int, Descriptor]):
    """A table of shards that are open for writing. One that is not there is made."""

    def __init__(
        self,
        log: LogFile,
        number: int,
        subfolder: str,
        geometry: Geometry,
        listed: ListedShards,
        index_room: int,
    ) -> None:
        self._log, self._number, self._subfolder = log, number, subfolder
        self._geometry, self._listed, self._index_room = geometry, listed, index_room

    def __missing__(self, shard: int) -> Descriptor:
        if shard not in self._listed:
            self._log.keep_room({(self._number, shard): self._index_room})
        return DESCRIPTORS.keep(self, shard, self.open(shard))

    def open_existing(self, shard: int) -> Descriptor | None:
        folder = self._log.local_folder().child(self._subfolder)
        try:
            return folder.open(self._geometry.shard_name(shard), writing=True)
        except FileNotFoundError:
            return None

    def open(self, shard: int) -> Descriptor:
        if file := self.open_existing(shard):
            return file
        folder, name = (
            self._log.local_folder().child(self._subfolder),
            self._geometry.shard_name(shard),
        )
        empty_index = b"\xff" * (self._geometry.chunks_per_shard * ZARR_ENTRY_BYTES)
        # Recovery from a power cut removes the shards that have no entries, but not an emptied one
        # that has been made anew; stock Zarr readers would fail on its half-saved index.
        folder.put(name, empty_index, synced=shard in self._listed)
        return folder.open(name, writing=True)


def reader_of(source: Array | Descriptor) -> Callable[[int, int], bytes]:
    """Return ``read(offset, length)`` for an index file."""
    if isinstance(source, Descriptor):
        return lambda offset, length: os.pread(source.fd, length, offset)
    return lambda offset, length: source[offset : offset + length].tobytes()


class Indexes(Cache[int, IndexFile]):
    """A table of index files: mapped, downloaded or, past the budget for maps, merely open."""

    def __init__(
        self,
        folder: Folder,
        mappings: Mappings,
        form: IndexFormat,
        per_shard: int,
        listed: ListedShards,
    ) -> None:
        self._folder, self._mappings, self._form = folder, mappings, form
        self._per_shard, self._listed = per_shard, listed

    def __missing__(self, shard: int) -> IndexFile:
        if shard not in self._listed:
            return MAPS.keep(self, shard, None)
        return self._load([shard])[0]

    def prepare(self, indices: Array) -> None:
        """Ask for the index files that a batch needs all at once, and not one after another."""
        shards = [shard for shard, _ in groups(indices // self._per_shard)]
        lacking = [shard for shard in shards if shard not in self and shard in self._listed]
        if len(lacking) > 1:
            self._load(lacking[: min(_PREPARED_INDEXES, descriptor_limit())])

    def drop_pages(self) -> None:
        """Let go of the maps, if many: a pass over a large array must not keep its whole index."""
        if len(self) > _RESIDENT_INDEXES:
            for shard in list(self):
                if file := self.pop(shard, None):
                    system.drop_pages(file[0])

    def _load(self, shards: list[int]) -> list[IndexFile]:
        names = list(map(index_name, shards))
        if isinstance(self._folder, LocalFolder):
            files = map(functools.partial(_opened, self._folder, len(names) > 1), names)
            sources = [file and self._mapped(file) for file in list(files)]
        else:
            downloads = self._folder.read_each(names)
            sources = [
                None if data is None else np.frombuffer(data, np.uint8) for data in downloads
            ]
        return list(map(self._keep, shards, sources))

    def _mapped(self, file: Descriptor) -> Any:
        window = self._mappings.window(file, MAPPED_INDEXES)
        return file if window is None else window[0]

    def _keep(self, shard: int, source: Array | Descriptor | None) -> IndexFile:
        if source is None:
            return UNREADABLE
        pool = MAPS if isinstance(self._folder, LocalFolder) else _DOWNLOADED_INDEXES
        if isinstance(source, Descriptor):
            pool, size = DESCRIPTORS, system.file_size(source)
        else:
            size = len(source)
        start = self._form.first_field(reader_of(source), size)
        return UNREADABLE if start is None else pool.keep(self, shard, (source, start))


def _opened(folder: LocalFolder, is_one_of_many: bool, name: str) -> Descriptor | None:
    try:
        file = folder.open(name)
    except FileNotFoundError:
        return None
    if is_one_of_many:
        system.request(file)
    return file
