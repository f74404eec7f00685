"""Reading some rows of elements. A checksum covers a whole element, so each is checked once."""

import math
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tastore._array.handle import Handle
from tastore._array.selection import Selection, allocate
from tastore._engine.snapshot import Snapshot
from tastore._model.dtypes import Array
from tastore._model.errors import OutOfRangeError
from tastore._model.rows import (
    CHECKSUM,
    CLEARED,
    INDEX,
    LENGTH,
    ZERO,
    Row,
    as_tuples,
    groups,
    index_blocks,
    runs,
    shapes_of,
)
from tastore._model.shapes import Shape, is_full
from tastore._rules import take

_MAX_CHECKED = 2**18  # Bounds what a handle remembers; past it, elements are checked anew.


def read_part(
    snapshot: Snapshot, handle: Handle, row: Row, key: Sequence[Any]
) -> tuple[Array, Sequence[Any]]:
    """Return as much of an element as `key` needs, and the key into that."""
    shape, first = snapshot.reader.shape(row), key[0]
    if shape and _is_checked(snapshot, handle, row):
        wanted: range | int | None = None
        if isinstance(first, slice) or (isinstance(first, int) and not isinstance(first, bool)):
            with suppress(IndexError, TypeError, ValueError):  # NumPy words the error, below.
                wanted = range(shape[0])[first]
        if isinstance(wanted, int):
            return _read_rows(snapshot, row, shape, wanted, wanted + 1), [0, *key[1:]]
        if wanted:
            low, high = sorted((wanted[0], wanted[-1]))
            part = _read_rows(snapshot, row, shape, low, high + 1)
            return part, [slice(None, None, wanted.step), *key[1:]]
    return _read_whole(snapshot, handle, row), key


def concat_rows(snapshot: Snapshot, handle: Handle, wanted: Array) -> Array:
    """Return rows of what concat would give, counting from the end where negative."""
    count, where = handle.concat_count(snapshot), handle.where
    shape = handle.element_shape(snapshot.header)
    if not count:
        take.check_concatenable(where, 0, shape, None)
        _check_rows(where, wanted, 0)
        return np.empty(take.empty_result_shape(where, shape and shape[1:]), handle.manifest.dtype)
    if not snapshot.geometry.ragged and is_full(shape):
        take.check_concatenable(where, 0, shape, None)
        tail = shape[1:]
        elements, offsets = np.divmod(_check_rows(where, wanted, count * shape[0]), shape[0] or 1)
    else:
        starts, tail = _row_starts(snapshot, handle, count)
        wanted = _check_rows(where, wanted, int(starts[-1]))
        elements = starts.searchsorted(wanted, "right") - 1
        offsets = wanted - starts[elements]
    result = allocate(where, (len(wanted), *tail), handle.manifest.dtype)
    row_bytes = math.prod(tail) * result.itemsize
    selection = Selection(snapshot, where, np.unique(elements), shape, looking=True)
    rows = (row for block in selection.blocks() for row in as_tuples(block))
    positions = np.arange(len(wanted))
    parts = []
    for row, (_, chosen) in zip(rows, groups(elements), strict=True):
        places, inner = positions[chosen], offsets[chosen]
        if _is_checked(snapshot, handle, row):
            follows = inner + (places - np.arange(len(places))) * 2**32
            for first, stop in runs(follows, follows + 1):
                target = result[places[first] : places[first] + stop - first]
                parts.append((row, int(inner[first]) * row_bytes, target))
        else:
            result[places] = _read_whole(snapshot, handle, row)[inner]
    snapshot.reader.read_parts(parts)
    return result


def _check_rows(where: str, wanted: Array, total: int) -> Array:
    outside = (wanted < -total) | (wanted >= total)
    if outside.any():
        raise OutOfRangeError(
            f"Row {wanted[outside][0]} is out of range for {where}: its elements have {total} rows."
        )
    return np.where(wanted < 0, wanted + total, wanted)


def _row_starts(snapshot: Snapshot, handle: Handle, count: int) -> tuple[Array, Shape]:
    """Return where each element starts in the concatenation, and the shape of a row."""
    state = weakref.ref(snapshot), snapshot.tip
    if handle.row_starts is None or handle.row_starts[0] != state:
        first: Shape | None = None
        lengths = [np.zeros(1, np.int64)]
        for block in index_blocks(range(count)):
            rows = snapshot.rows(block)
            rows["state"][rows["state"] == CLEARED] = ZERO  # It still has its length.
            take.check_states(handle.where, rows, None, looking=True)
            first = shapes_of(rows[:1])[0] if first is None else first
            take.check_concatenable(handle.where, 0, first, None)
            take.check_joinable(handle.where, rows, first, along_axis_0=True)
            lengths.append(rows["shape"][:, 0].astype(np.int64))
        assert first is not None
        handle.row_starts = state, np.concatenate(lengths).cumsum(), first[1:]
    return handle.row_starts[1:]


def _is_checked(snapshot: Snapshot, handle: Handle, row: Row) -> bool:
    """Tell whether parts of the element can be read straight from its file."""
    is_seekable = snapshot.geometry.raw and row[LENGTH] > 0
    return is_seekable and (row[INDEX], row[CHECKSUM]) in handle.checked


def _read_whole(snapshot: Snapshot, handle: Handle, row: Row) -> Array:
    value = snapshot.reader.read_unmapped(row)
    if len(handle.checked) >= _MAX_CHECKED:
        handle.checked.clear()
    handle.checked.add((row[INDEX], row[CHECKSUM]))
    return value


def _read_rows(snapshot: Snapshot, row: Row, shape: Shape, start: int, stop: int) -> Array:
    part = np.empty((stop - start, *shape[1:]), snapshot.manifest.dtype)
    snapshot.reader.read_parts([(row, start * (row[LENGTH] // shape[0]), part)])
    return part
