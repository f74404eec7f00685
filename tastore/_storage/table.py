"""The fastest reads: of a small, uncompressed array that is being read and not changed.

Finding and checking a row costs more than copying a small element. So all rows are checked once,
into a table that holds for as long as the log's head stands still. Values are still hashed at
every read, and whatever the table cannot serve goes the plain way.
"""

import numpy as np
from xxhash import xxh3_64_intdigest

from tastore._model.dtypes import Array
from tastore._model.rows import shapes_of
from tastore._model.shapes import Shape
from tastore._storage.log import HEAD
from tastore._storage.reader import empty_result
from tastore._storage.snapshot import Snapshot
from tastore._storage.store import Store

_MAX_ROWS = 2**18


class Table:
    def __init__(self, snapshot: Snapshot) -> None:
        self.words, self.head = snapshot.words, snapshot.seen
        self._reader = snapshot.reader
        self._dtype = snapshot.manifest.dtype
        self._size, self._per_shard = snapshot.size, snapshot.per_shard
        self._shape = snapshot.geometry.shape
        self._shapes: list[Shape] = []
        self._windows: dict[int, Array] = {}
        # An offset of 0 stands for an element that is not in a mapped shard.
        self._offsets = np.zeros(self._size, np.int64)
        self._checksums = np.zeros(self._size, np.uint64)
        if snapshot.geometry.ragged:
            self._shapes = [()] * self._size
        for rows in snapshot.scan(lenient=True):
            first = int(rows["index"][0])
            shard, span = first // self._per_shard, slice(first, first + len(rows))
            offsets = np.where(rows["length"] > 0, rows["offset"].clip(0), 0)
            window = self._reader.window(
                shard, int((offsets + rows["length"] * (offsets > 0)).max())
            )
            if window is not None:
                self._windows[shard] = window
                self._offsets[span], self._checksums[span] = offsets, rows["checksum"]
                if self._shapes:
                    self._shapes[span] = shapes_of(rows)
        self._offset_at, self._checksum_at = self._offsets.data, self._checksums.data

    def read(self, index: int) -> Array | None:
        """Return one element, or None if the table is out of date or cannot serve it."""
        if self.words[HEAD] == self.head and 0 <= index < self._size:
            offset = self._offset_at[index]
            if offset:
                shape = self._shapes[index] if self._shapes else self._shape
                window = self._windows[index // self._per_shard]
                value = np.ndarray(shape, self._dtype, window, offset).copy()
                if xxh3_64_intdigest(value) == self._checksum_at[index]:  # type: ignore[arg-type]
                    return value
        return None

    def gather(self, indices: Array | None) -> Array | None:
        """Like `read`, for some or all elements of a stacked array."""
        indices = np.arange(self._size) if indices is None else indices
        if self._shapes or not 0 < len(indices) <= self._size or self.words[HEAD] != self.head:
            return None
        # As unsigned, a negative index is too large as well.
        if indices.view(np.uint64).max() >= self._size or not self._offsets.take(indices).all():
            return None
        result = empty_result((len(indices), *self._shape), self._dtype)
        intact = self._reader.read_slots(
            indices, self._checksums.take(indices), result, mapped=True
        )
        return result if intact else None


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
