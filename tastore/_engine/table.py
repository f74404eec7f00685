"""The fastest reads: of a small, uncompressed array that is being read and not changed.

Finding and checking a row costs more than copying a small element. So all rows are checked once,
into a table that holds for as long as the log's head stands still. Values are still hashed at
every read, and whatever the table cannot serve goes the plain way.
"""

import numpy as np
from xxhash import xxh3_64_intdigest

from tastore._engine.bulk import checksums_of, empty_result
from tastore._engine.snapshot import Snapshot
from tastore._engine.store import Store
from tastore._format.log import HEAD
from tastore._model.dtypes import Array
from tastore._model.rows import shapes_of
from tastore._model.shapes import Shape

_MAX_ROWS = 2**18
_CACHED_BYTES = 2**20  # A larger result is hashed piece by piece, while each is in the cache.


class Table:
    def __init__(self, snapshot: Snapshot) -> None:
        geometry = snapshot.geometry
        self._words, self._head = snapshot.words, snapshot.seen
        self._reader = snapshot.reader
        self._dtype = snapshot.manifest.dtype
        self._size, self._per_shard, self._shape = snapshot.size, geometry.per_shard, geometry.shape
        self._shapes: list[Shape] = [()] * self._size if geometry.ragged else []
        # Each shard's bytes if ragged; otherwise its slots, as one array.
        self._shards: dict[int, Array] = {}
        # An offset of 0 stands for an element that is not in a mapped shard.
        self._offsets = np.zeros(self._size, np.int64)
        self._checksums = np.zeros(self._size, np.uint64)
        for rows in snapshot.scan(lenient=True):
            first = int(rows["index"][0])
            shard, span = first // self._per_shard, slice(first, first + len(rows))
            offsets = np.where(rows["length"] > 0, rows["offset"].clip(0), 0)
            end = int((offsets + rows["length"] * (offsets > 0)).max())
            window = self._reader.window(shard, end) if end else None
            if window is None:
                continue
            self._offsets[span], self._checksums[span] = offsets, rows["checksum"]
            if geometry.ragged:
                self._shards[shard], self._shapes[span] = window, shapes_of(rows)
            else:
                shape = ((end - geometry.data_start) // geometry.nbytes, *self._shape)
                self._shards[shard] = np.ndarray(shape, self._dtype, window, geometry.data_start)
        self._offset_at, self._checksum_at = self._offsets.data, self._checksums.data

    def read(self, index: int) -> Array | None:
        """Return one element, or None if the table is out of date or cannot serve it."""
        if self._words[HEAD] == self._head and 0 <= index < self._size and self._offset_at[index]:
            stored = self._shards[index // self._per_shard]
            if self._shapes:
                value = np.ndarray(self._shapes[index], self._dtype, stored, self._offset_at[index])
            else:
                value = stored[index % self._per_shard, ...]
            value = value.copy()
            if xxh3_64_intdigest(value) == self._checksum_at[index]:  # type: ignore[arg-type]
                return value
        return None

    def gather(self, indices: Array | None) -> Array | None:
        """Like `read`, for some or all elements of a stacked array."""
        indices = np.arange(self._size) if indices is None else indices
        if self._shapes or not 0 < len(indices) <= self._size or self._words[HEAD] != self._head:
            return None
        # As unsigned, a negative index is too large as well.
        if indices.view(np.uint64).max() >= self._size or not self._offsets.take(indices).all():
            return None
        result = empty_result((len(indices), *self._shape), self._dtype)
        checksums = self._checksums.take(indices)
        if result.nbytes > _CACHED_BYTES:
            intact = self._reader.read_slots(indices, checksums, result, mapped=True)
        else:
            self._take(indices, result)
            intact = checksums_of(result).tobytes() == checksums.tobytes()
        return result if intact else None

    def _take(self, indices: Array, result: Array) -> None:
        shards, slots = np.divmod(indices, self._per_shard)
        counts = np.bincount(shards)
        # All come from the commonest shard in one copy, and those of the others are then put right.
        commonest = int(counts.argmax())
        self._shards[commonest].take(slots, 0, result, "clip")
        for shard in counts.nonzero()[0].tolist():
            if shard != commonest:
                chosen = (shards == shard).nonzero()[0]
                result[chosen] = self._shards[shard].take(slots[chosen], 0)


class Tabulator:
    """Makes a handle's table once enough reads of one state have shown that it will pay."""

    def __init__(self) -> None:
        self.table: Table | None = None
        self._tip: tuple[int, int] | None = None
        self._countdown = 0

    def count(self, store: Store, reads: int) -> None:
        """Note reads that went the plain way."""
        snapshot = store.snapshot
        if snapshot.tip is not self._tip:
            self.table, self._tip, self._countdown = None, snapshot.tip, 32 + snapshot.size // 32
        if self._countdown > 0:
            self._countdown -= reads
            if self._countdown <= 0 and snapshot.size <= _MAX_ROWS and snapshot.reader.is_mapped:
                self.table = store.read(Table)
