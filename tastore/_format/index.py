"""``index/N.arrow``: the rows of one shard as of the last flush.

The columns have fixed widths, so the file is used through a map and updated in place, and stays
valid Arrow. Nothing in it is trusted: each row has a guard, and a wrong position fails that too.
"""

import struct
from operator import mul

import numpy as np
import pyarrow as pa

from tastore._folders.folder import LocalFolder
from tastore._format.geometry import Geometry, index_name
from tastore._format.manifest import Manifest
from tastore._model.dtypes import Array, DType
from tastore._model.rows import DAMAGED, WRITTEN, Row, Rows, blank_rows
from tastore._platform import system

_MASK = 2**64 - 1
# A guard is the seed plus each field times its weight. The weights are odd, so a change to any
# one field changes the sum; and it is as cheap for one row in Python as for many in NumPy.
_WEIGHTS = [pow(0x9E3779B97F4A7C15, power, 2**64) for power in range(1, 48)]
_INDEX_WEIGHT, _STATE_WEIGHT, _CHECKSUM_WEIGHT = _WEIGHTS[:3]
_WEIGHT_VECTOR = np.array(_WEIGHTS, np.uint64)
_LENGTH = struct.Struct("<I")

Columns = dict[str, Array]


class IndexFormat:
    """The columns of one array's index files."""

    def __init__(self, manifest: Manifest, geometry: Geometry) -> None:
        self.geometry = geometry
        self.width = manifest.width
        self.seed = manifest.seed
        types: dict[str, object] = {"state": "u1", "checksum": "<u8"}
        if not geometry.slotted:
            types |= {"offset": "<u8", "length": "<u4", "nbytes": "<u4"}
        if geometry.ragged:
            types |= {"ndim": "u1", "shape": ("<u4", (self.width,))}
        self.fields = list(types)
        self.types: dict[str, DType] = {
            name: np.dtype(spec)  # type: ignore[call-overload]
            for name, spec in (types | {"guard": "<u8"}).items()
        }

    def guards(self, rows: Rows) -> Array:
        total: Array = rows["index"].astype(np.uint64) * _WEIGHT_VECTOR[0] + np.uint64(self.seed)
        for position, name in enumerate(self.fields, 1):
            if name == "shape":
                total += rows[name] @ _WEIGHT_VECTOR[position : position + self.width]
            else:
                total += rows[name].astype(np.uint64) * _WEIGHT_VECTOR[position]
        return total

    def unwritten(self, shard: int) -> Columns:
        per_shard = self.geometry.per_shard
        rows = blank_rows(np.arange(shard * per_shard, (shard + 1) * per_shard), self.width)
        return self.invalid() | {"guard": self.guards(rows)}

    def invalid(self) -> Columns:
        """Return columns in which every row fails its guard."""
        return {name: np.zeros(self.geometry.per_shard, kind) for name, kind in self.types.items()}

    def fill(self, columns: Columns, slots: Array, rows: Rows) -> None:
        for name in self.fields:
            columns[name][slots] = rows[name]
        columns["guard"][slots] = self.guards(rows)

    def to_batch(self, columns: Columns) -> pa.RecordBatch:
        arrays = {name: pa.array(column.reshape(-1)) for name, column in columns.items()}
        if "shape" in arrays:
            arrays["shape"] = pa.FixedSizeListArray.from_arrays(arrays["shape"], self.width)
        return pa.record_batch(arrays)

    def encode(self, columns: Columns) -> memoryview:
        batch = self.to_batch(columns)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return memoryview(sink.getvalue())


class IndexFile:
    """One mapped index file. Making it raises ValueError if its columns cannot be found."""

    def __init__(self, form: IndexFormat, data: Array) -> None:
        self.data = data
        self.form = form
        geometry = form.geometry
        try:
            # After the magic come two messages, each a marker, a length and that much metadata.
            position = 16 + _LENGTH.unpack_from(data, 12)[0]  # type: ignore[arg-type]
            position += 8 + _LENGTH.unpack_from(data, position + 4)[0]  # type: ignore[arg-type]
        except struct.error as error:
            raise ValueError(error) from None
        if position % 8:
            raise ValueError("misaligned")
        self.columns: Columns = {}
        self.positions: dict[str, int] = {}
        for name, kind in form.types.items():
            self.columns[name] = np.frombuffer(data, kind, geometry.per_shard, position)
            self.positions[name] = position
            position += -(-self.columns[name].nbytes // 8) * 8
        # Indexing a memoryview is several times faster than indexing an array.
        views = {name: column.reshape(-1).data for name, column in self.columns.items()}
        self._guards = views.pop("guard")
        self._dims = views.pop("shape", None)
        self._scalars = list(views.values())
        self._states, self._checksums = self._scalars[:2]
        self._slotted, self._seed = geometry.slotted, form.seed
        self._start, self._nbytes = geometry.data_start, geometry.nbytes

    def row(self, index: int, slot: int) -> Row | None:
        """Return one row, or None if it fails its guard."""
        if self._slotted:
            state, checksum = self._states[slot], self._checksums[slot]
            total = index * _INDEX_WEIGHT + state * _STATE_WEIGHT + checksum * _CHECKSUM_WEIGHT
            nbytes = self._nbytes if state == WRITTEN else 0
            row: Row = (index, state, checksum, self._start + slot * nbytes, nbytes, nbytes, 0)
        else:
            fields = [column[slot] for column in self._scalars]
            width = self.form.width
            dims = (0,) if self._dims is None else self._dims[slot * width : (slot + 1) * width]
            row = (index, *fields, *dims)
            total = sum(map(mul, row, _WEIGHTS))
        return row if (self._seed + total) & _MASK == self._guards[slot] else None

    def rows(self, indices: Array, slots: Array) -> Rows:
        """Return many rows; those that fail their guards are blank, and DAMAGED."""
        rows = blank_rows(indices, self.form.width)
        for name in self.form.fields:
            rows[name] = self.columns[name].take(slots, axis=0)
        failed = self.form.guards(rows) != self.columns["guard"].take(slots)
        if failed.any():
            rows[failed] = blank_rows(indices[failed], self.form.width)
            rows["state"][failed] = DAMAGED
        if self._slotted:
            rows["offset"] = self._start + slots * self._nbytes
            rows["length"] = rows["nbytes"] = (rows["state"] == WRITTEN) * self._nbytes
        return rows

    def is_whole(self) -> bool:
        """Tell whether pyarrow opens the file and finds the same columns."""
        try:
            batch = pa.ipc.open_file(pa.py_buffer(self.data)).get_batch(0)
            batch.validate(full=True)
            return bool(batch.equals(self.form.to_batch(self.columns)))
        except (pa.ArrowException, OSError, ValueError):
            return False

    def update(self, folder: LocalFolder, shard: int, slots: Array, rows: Rows) -> None:
        """Store rows in place; `slots` is sorted."""
        first, stop = int(slots[0]), int(slots[-1]) + 1
        span = {name: column[first:stop].copy() for name, column in self.columns.items()}
        self.form.fill(span, slots - first, rows)
        file = folder.open(index_name(shard))
        for name, column in span.items():
            offset = self.positions[name] + first * self.form.types[name].itemsize
            system.write_at(file, column, offset, column.nbytes)
        folder.sync(index_name(shard))
