"""Lookup and the checked read, as lookup.c, copy.c and fetch.c do."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from tastore._format.index import FIELD_NAMES, field_types, guards
from tastore._kernel.twin.log import Log, Point
from tastore._model.dtypes import Array, DType
from tastore._model.entries import (
    CLEARED,
    DAMAGED,
    OUTSIDE,
    UNWRITTEN,
    WRITTEN,
    ZERO,
    Entries,
    blank_entries,
    shapes_of,
)
from tastore._model.indices import Block, groups
from tastore._model.limits import MAX_DIMENSION, MAX_ELEMENT_BYTES
from tastore._model.shapes import Shape
from tastore._platform import system


@dataclass(eq=False)
class Column:
    """One column under one log. It reads a value at a time, with neither `maps` nor threads."""

    log: Log
    number: int
    seed: int
    dtype: DType
    shape: Shape | None
    raw: bool
    compressed: bool
    slotted: bool
    per_shard: int
    data_start: int
    prefix_bytes: int
    entry_dtype: DType
    field_starts: tuple[int, ...]
    zero_bounds: Array
    indexes: Any
    readers: Any
    maps: Any
    writers: Any
    decode: Callable[[bytes, Shape], Array | None]
    threads: int
    open_files: int

    @property
    def width(self) -> int:
        return self.log.format.widths[self.number]

    def entries(
        self, point: Point, indices: Array, in_log: Array | None = None
    ) -> tuple[Entries, int]:
        entries = blank_entries(indices, self.width)
        inside = (indices >= 0) & (indices < point.size)
        positions = self._positions(point, indices)
        if in_log is not None:
            in_log[:] = positions > 0
        logged = inside & (positions > 0)
        places = positions[logged, None] + np.arange(self.entry_dtype.itemsize)
        entries[logged] = np.asarray(self.log.data)[places].view(self.entry_dtype).reshape(-1)
        failed = entries["index"] != indices

        flushed = np.flatnonzero(inside & ~logged)
        shards = indices[flushed] // self.per_shard
        if len(shards) > 1 and not self.indexes.keys() >= set(np.unique(shards).tolist()):
            self.indexes.prepare(indices)
        for shard, chosen in groups(shards):
            if (file := self.indexes[shard]) is not None:
                at = flushed[chosen]
                entries[at], failed[at] = self._read_index(file[0], file[1], indices[at])

        failed |= ~self._are_possible(entries)
        entries[failed] = blank_entries(indices[failed], self.width, DAMAGED)
        in_zero_run = self.zero_bounds.searchsorted(indices, "right") % 2 == 1
        entries["state"][inside & ~logged & in_zero_run & (entries["state"] == UNWRITTEN)] = ZERO
        states = int(np.bitwise_or.reduce(1 << entries["state"].astype(np.int64)))
        return entries, states | (not inside.all()) << OUTSIDE

    def state(self, point: Point, index: int) -> int:
        return int(self._entry(point, index)["state"][0])

    def logged_shards(self) -> set[int]:
        return {
            shard
            for named in self.log.named(self.number)
            for shard in range(named[0] // self.per_shard, named[-1] // self.per_shard + 1)
        }

    def copy(
        self, entries: Entries, targets: Block, stride: int, mapped: bool, checked: bool
    ) -> list[int]:
        lengths = entries["length"].astype(np.int64)
        if self.raw:
            lengths = np.where(entries["state"] == WRITTEN, lengths, self.value_bytes(entries))
        starts = np.arange(len(entries)) * stride if stride else lengths.cumsum() - lengths
        whole = _bytes_of(targets) if isinstance(targets, np.ndarray) else None
        failed = []
        described = entries[["index", "state", "offset", "checksum"]].tolist()
        for at, (index, state, offset, checksum) in enumerate(described):
            target = _bytes_of(targets[at]) if whole is None else whole[starts[at] :][: lengths[at]]
            if state != WRITTEN or not len(target):
                target[:] = 0
            elif not self._fetch(index, offset, target) or (
                checked and xxh3_64_intdigest(target.data) != checksum
            ):
                failed.append(at)
        return failed

    def read(self, key: Any, point: Point | None = None, mapped: bool = True) -> Array | None:
        point = point or self.log.follow()
        if point is None or self.readers is None or type(key) is not int:  # Batches only save time.
            return None
        with suppress(OSError):
            return self._read_one(self._entry(point, key))
        return None

    def _read_one(self, entry: Entries) -> Array | None:
        if entry["state"][0] != WRITTEN:
            return None
        shape = shapes_of(entry)[0] if self.shape is None else self.shape
        value = np.empty(shape, self.dtype) if self.raw else np.empty(entry["length"], np.uint8)
        if self.copy(entry, value, 0, False, True):
            return None
        return value if self.raw else self.decode(value.tobytes(), shape)

    def value_bytes(self, entries: Entries) -> Array:
        """Return the size in memory of each element, or -1 where its shape is impossible."""
        in_use = np.arange(self.width) < entries["ndim"][:, None]
        dims = np.where(in_use, entries["shape"], 1).astype(np.int64)
        nbytes = np.full(len(entries), self.dtype.itemsize * math.prod(self.shape or ()))
        for along_axis in dims.T:
            nbytes = np.minimum(nbytes * along_axis, MAX_ELEMENT_BYTES + 1)
        fits = (entries["ndim"] <= self.width) & (dims <= MAX_DIMENSION).all(axis=1)
        return np.where(fits & (nbytes <= MAX_ELEMENT_BYTES), nbytes, -1)

    def slot_offsets(self, indices: Array) -> Array:
        nbytes = self.dtype.itemsize * math.prod(self.shape or ())
        return np.asarray(self.data_start + indices % self.per_shard * nbytes)

    def _entry(self, point: Point, index: int) -> Entries:
        return self.entries(point, np.array([index if abs(index) < 2**63 else -1]))[0]

    def _positions(self, point: Point, indices: Array) -> Array:
        if not point.entries:
            return np.zeros(len(indices), np.int64)
        found = (self.log.position(self.number, index, point.end) for index in indices.tolist())
        return np.fromiter(found, np.int64, len(indices))

    def _read_index(self, source: Any, start: int, indices: Array) -> tuple[Entries, Array]:
        """Return the entries of one shard's elements, and which of them fail their guards."""
        entries, slots = blank_entries(indices, self.width), indices % self.per_shard
        first, count = int(slots.min()), int(slots.max() - slots.min()) + 1
        types, fields = field_types(self.slotted, self.width), {}
        for name, kind in types.items():
            offset = start + self.field_starts[FIELD_NAMES.index(name)] + first * kind.itemsize
            length = count * kind.itemsize
            is_mapped = isinstance(source, np.ndarray)
            data = source[offset:][:length] if is_mapped else os.pread(source.fd, length, offset)
            if len(data) < length:
                return entries, np.ones(len(entries), bool)
            fields[name] = np.frombuffer(data, kind)[slots - first]
        for name in list(types)[:-1]:
            entries[name] = fields[name]
        failed = guards(entries, list(types), self.seed) != fields["guard"]
        if self.slotted:
            written = entries["state"] == WRITTEN
            entries["offset"] = written * self.slot_offsets(indices)
            entries["length"] = entries["nbytes"] = written * self.value_bytes(entries)
        return entries, failed | (entries["offset"] < 0)

    def _are_possible(self, entries: Entries) -> Array:
        """An entry that passes its check may still have been made up."""
        nbytes, length, offset = self.value_bytes(entries), entries["length"], entries["offset"]
        fits = (length == 0) == (nbytes == 0)
        if self.raw:
            fits = (length == nbytes) & (entries["nbytes"] == nbytes)
        fits &= (offset >= -(2**62)) & (offset <= 2**62)
        is_empty = (length == 0) & (entries["nbytes"] == 0)
        is_known = (entries["state"] <= CLEARED) & (nbytes >= 0)
        return np.asarray(is_known & np.where(entries["state"] == WRITTEN, fits, is_empty))

    def _fetch(self, index: int, offset: int, target: Array) -> bool:
        if offset < 0:
            if len(target) - offset > self.log.readable:
                return False
            target[:] = self.log.data[-offset : len(target) - offset]
        elif self.readers is not None:
            if (file := self.readers[index // self.per_shard]) is None:
                return False
            try:
                system.read_at(file, target, offset)
            except EOFError:
                return False
        return True


def read_record(columns: dict[str, Column], index: int, point: Point) -> dict[str, Any] | None:
    record = {}
    for name, column in columns.items():
        if (value := column.read(index, point)) is None or column.log.is_leaving():
            return None
        record[name] = value.item() if column.shape == () and value.dtype.hasobject else value
    return record


def _bytes_of(array: Array) -> Array:
    return np.frombuffer(array, np.uint8) if array.size else np.empty(0, np.uint8)
