"""Reading many values at once, in few copies and on threads. Each still passes its checksum."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from tastore._engine.reader import Reader
from tastore._model.dtypes import Array, DType
from tastore._model.errors import CorruptionError
from tastore._model.rows import (
    CHECKSUM,
    INDEX,
    LENGTH,
    Row,
    Rows,
    as_tuples,
    groups,
    runs,
    spans,
)
from tastore._model.shapes import Shape
from tastore._platform.pools import run_all

# Below this, an element's cost is Python's and not the copy's, so threads only get in each other's
# way.
_THREADED_ELEMENT_BYTES = 16 * 2**10
_ALIGNED_RESULT_BYTES = 2**20

T = TypeVar("T")


def checksums_of(block: Array) -> Array:
    """Hash each item along axis 0 of a C-ordered array."""
    items = np.frombuffer(block, f"V{block.nbytes // len(block)}")
    # Copying small items out as bytes is the cheapest way to get a buffer for each.
    buffers = items.tolist() if items.itemsize < 1024 else items
    return np.fromiter(map(xxh3_64_intdigest, buffers), np.uint64, len(items))


def empty_result(shape: Shape, dtype: DType) -> Array:
    """Like ``np.empty``, but aligned if large.

    A large block from malloc starts 16 bytes into a page, and AMD processors copy a page-aligned
    slot to such an address four times slower than to any other.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _ALIGNED_RESULT_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    block = np.empty(nbytes + 64, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % 64)


def _run(task: Callable[[slice], T], pieces: list[slice], element_bytes: int) -> list[T]:
    if element_bytes >= _THREADED_ELEMENT_BYTES:
        return run_all(task, pieces)
    return [task(piece) for piece in pieces]


class BulkReader(Reader):
    """Where a short cut fails, it goes the plain way, which names the damaged element."""

    def read_each(self, rows: Rows, targets: Sequence[Array], mapped: bool) -> None:
        """Fill one C-ordered target per row."""
        pairs = list(zip(as_tuples(rows), targets, strict=True))
        self._in_pieces(rows, lambda piece: self._read_piece(pairs[piece], mapped))

    def read_stacked(self, rows: Rows, out: Array, mapped: bool) -> None:
        """Fill the C-ordered `out` with elements of one shape, one for each item on its axis 0."""
        if out.size == 0:
            return
        out = out.reshape(len(rows), -1)
        in_slots = self._geometry.slotted and ((rows["length"] > 0) & (rows["offset"] > 0)).all()
        if not (in_slots and self.read_slots(rows["index"], rows["checksum"], out, mapped)):
            self.read_each(rows, list(out), mapped)

    def read_joined(self, rows: Rows, out: Array, ends: Array, mapped: bool) -> None:
        """Fill the C-ordered `out` with elements that end at `ends` along its axis 0."""
        if not (mapped and self.is_mapped and self._copy_mapped(rows, out)):
            self.read_each(rows, [out[a:b] for a, b in pairwise([0, *ends.tolist()])], mapped)

    def read_slots(self, indices: Array, checksums: Array, out: Array, mapped: bool) -> bool:
        """Fill `out` from the elements' slots, and tell whether each has its checksum."""
        out = out.reshape(len(indices), -1)

        def read_piece(piece: slice) -> bool:
            part = out[piece]
            if not (mapped and self._take_mapped(indices[piece], part)):
                self._read_runs(indices[piece], part)
            return checksums_of(part).tobytes() == checksums[piece].tobytes()

        step = max(1, self._folder.piece_bytes // self._geometry.nbytes)
        pieces = [slice(at, at + step) for at in range(0, len(out), step)]
        try:
            return all(_run(read_piece, pieces, self._geometry.nbytes))
        except (EOFError, FileNotFoundError):
            return False

    @property
    def is_mapped(self) -> bool:
        """Whether values are copied straight out of maps."""
        return self._geometry.raw and self._maps.allowed

    def window(self, shard: int, end: int) -> Array | None:
        """Return a map of at least `end` bytes of a shard, if it has them and may be mapped."""
        try:
            return self._maps.for_reading(shard, end)
        except (EOFError, FileNotFoundError):
            return None

    def damaged(self, rows: Rows) -> list[int]:
        """Return the indices of the written elements that fail their checksums."""
        rows = rows[rows["length"] > 0]
        failed: list[int] = []

        def check(piece: slice) -> None:
            stored = [(row, np.empty(row[LENGTH], np.uint8)) for row in as_tuples(rows[piece])]
            suspects = self._fetch_checking(stored)
            failed.extend(row[INDEX] for row, _ in suspects if not self._is_intact(row))

        self._in_pieces(rows, check)
        return sorted(failed)

    def _in_pieces(self, rows: Rows, task: Callable[[slice], None]) -> None:
        nbytes = np.maximum(rows["nbytes"], rows["length"])
        total = int(nbytes.sum())
        if total <= self._folder.piece_bytes:
            task(slice(None))
            return
        _run(task, list(spans(nbytes, self._folder.piece_bytes)), total // len(rows))

    def _read_piece(self, pairs: list[tuple[Row, Array]], mapped: bool) -> None:
        raw = self._geometry.raw
        stored = [
            (row, target if raw else np.empty(row[LENGTH], np.uint8))
            for row, target in pairs
            if row[LENGTH]
        ]
        for row, buffer in self._fetch_checking(stored, mapped):
            self._read_checked(row, buffer, mapped=False)
        buffers = iter(stored)
        for row, target in pairs:
            if not row[LENGTH]:
                self.read_into(row, target)
            elif not raw:
                self.codec.decode(next(buffers)[1], target)

    def _copy_mapped(self, rows: Rows, out: Array) -> bool:
        """Lay raw elements end to end, and tell whether they were all there and intact."""
        rows = rows[rows["length"] > 0]
        if not len(rows) or rows["length"].sum() != out.nbytes:  # Some are zeros.
            return False
        shards, stops = rows["index"] // self._geometry.per_shard, rows["offset"] + rows["length"]
        sources = {}
        for shard, chosen in groups(shards):
            if (window := self.window(shard, int(stops[chosen].max()))) is None:
                return False
            sources[shard] = window.data
        target, start = np.frombuffer(out, np.uint8).data, 0
        columns = (shards, rows["offset"], rows["length"], rows["checksum"])
        for shard, offset, length, checksum in zip(*map(np.ndarray.tolist, columns), strict=True):
            part = target[start : start + length]
            part[:] = sources[shard][offset : offset + length]
            if xxh3_64_intdigest(part) != checksum:
                return False
            start += length
        return True

    def _read_runs(self, indices: Array, out: Array) -> None:
        geometry = self._geometry
        shards, slots = np.divmod(indices, geometry.per_shard)
        names = {shard: geometry.shard_name(shard) for shard in set(shards.tolist())}
        files = [names[shard] for shard in shards.tolist()]
        offsets = (geometry.data_start + slots * geometry.nbytes).tolist()
        places = indices + shards  # The gap keeps a run from crossing into the next shard.
        self._folder.read_many(
            [(files[at], offsets[at], out[at:stop]) for at, stop in runs(places, places + 1)]
        )

    def _take_mapped(self, indices: Array, out: Array) -> bool:
        per_shard, start, nbytes = (
            self._geometry.per_shard,
            self._geometry.data_start,
            self._geometry.nbytes,
        )
        for shard, chosen in groups(indices // per_shard):
            slots = indices[chosen] - shard * per_shard
            count = int(slots.max()) + 1
            window = self._maps.for_reading(shard, start + count * nbytes)
            if window is None:
                return False
            stored = np.ndarray((count, out.shape[1]), self._dtype, window, start)
            if isinstance(chosen, slice):
                stored.take(slots, 0, out, "clip")  # The default mode copies twice.
            else:
                out[chosen] = stored.take(slots, 0)
        return True

    def _fetch_checking(
        self, pairs: list[tuple[Row, Array]], mapped: bool = False
    ) -> list[tuple[Row, Array]]:
        """Fill the buffers with stored bytes, and return the pairs that may be damaged."""
        try:
            self._fetch([(row, 0, buffer) for row, buffer in pairs], mapped)
        except (EOFError, FileNotFoundError):
            return pairs
        return [pair for pair in pairs if xxh3_64_intdigest(pair[1]) != pair[0][CHECKSUM]]  # type: ignore[arg-type]

    def _is_intact(self, row: Row) -> bool:
        try:
            self.stored_bytes(row)
        except CorruptionError:
            return False
        return True
