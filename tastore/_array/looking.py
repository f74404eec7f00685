"""Python's ways of getting at values. They change nothing, and never make up zeros."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tastore._array.handle import Handle
from tastore._array.parts import read_part
from tastore._array.reading import gather_written, read_written
from tastore._array.selection import Selection
from tastore._engine.snapshot import Snapshot
from tastore._model.casting import to_numpy
from tastore._model.dtypes import Array
from tastore._model.errors import InvalidArgumentError, OutOfRangeError
from tastore._model.rows import (
    STATE,
    WRITTEN,
    Block,
    Indices,
    Row,
    as_index_array,
    as_tuples,
    elements_of,
)
from tastore._model.shapes import is_full
from tastore._rules import take
from tastore._rules.arguments import as_indices, as_int, as_ints, extremes


def get_item(handle: Handle, key: Any) -> Any:
    if type(key) is int:
        value = read_written(handle, key)
        if value is not None:
            return value
    first, rest = split_key(key)
    if selects_many(first):
        block = _look_at_many(handle, first)
        if not rest:
            return block
        parts = [_part_of(handle, element, rest) for element in elements_of(block)]
        if isinstance(block, list):
            return parts
        return np.stack(parts) if parts else _part_of(handle, block, [slice(None), *rest])
    index = as_int(first, "An index", handle.where)
    if not rest and (value := read_written(handle, index)) is not None:
        return value

    def one(snapshot: Snapshot) -> Array:
        row = _row(snapshot, handle, index)
        if not rest:
            return snapshot.reader.read(row)
        return _part_of(handle, *read_part(snapshot, handle, row, rest))

    return handle.store.read(one)


def split_key(key: Any) -> tuple[Any, list[Any]]:
    """Return the part of a key that selects elements, and the parts that go into each."""
    first, *rest = (key or (...,)) if isinstance(key, tuple) else (key,)
    if first is Ellipsis:
        first, rest = slice(None), [Ellipsis, *rest] if rest else []
    return first, rest


def selects_many(key: Any) -> bool:
    return isinstance(key, slice | list | range | tuple) or np.ndim(key) > 0


def _look_at_many(handle: Handle, key: Any) -> Block:
    if not isinstance(key, slice | range) and not _is_mask(key):
        key = as_ints(key, "indices", handle.where)
        if (values := gather_written(handle, key)) is not None:
            return values
    return handle.store.read(lambda snapshot: look(snapshot, handle, key))


def read_unmapped(handle: Handle, index: int) -> Array:
    """Return one element without mapping its shard, whose pages would count as memory."""

    def attempt(snapshot: Snapshot) -> Array:
        return snapshot.reader.read_unmapped(_row(snapshot, handle, index))

    return handle.store.read(attempt)


def view(handle: Handle, key: Any) -> Array:
    index = as_int(key, "An index", handle.where)

    def attempt(snapshot: Snapshot) -> Array:
        return snapshot.reader.view(_row(snapshot, handle, index))

    return handle.store.read(attempt)


def look(snapshot: Snapshot, handle: Handle, key: Any, streaming: bool = False) -> Block:
    """Return what a slice, a mask or indices select: stacked, or a list on the ragged layout."""
    selection = select(snapshot, handle, resolve(handle, key, snapshot.size), streaming)
    if snapshot.geometry.ragged:
        return selection.as_list()
    if len(selection.indices):
        return selection.stack()  # type: ignore[no-any-return]
    return _no_elements(snapshot, handle)


def as_array(snapshot: Snapshot, handle: Handle) -> Array:
    selection = select(snapshot, handle, range(snapshot.size))
    return selection.stack() if snapshot.size else _no_elements(snapshot, handle)


def select(
    snapshot: Snapshot, handle: Handle, indices: Indices, streaming: bool = False
) -> Selection:
    shape = handle.element_shape(snapshot.header)
    return Selection(snapshot, handle.where, indices, shape, looking=True, streaming=streaming)


def resolve(handle: Handle, key: Any, size: int) -> Indices:
    """Turn a slice, a mask or indices that may count from the end into plain indices."""
    if isinstance(key, slice):
        bounds = (key.start, key.stop, key.step)
        start, stop, step = (b if b is None else as_int(b, "A bound", handle.where) for b in bounds)
        if step == 0:
            raise InvalidArgumentError(f"Cannot slice {handle.where} with a step of 0.")
        return range(size)[start:stop:step]
    if _is_mask(key):
        mask = to_numpy(key)
        if mask.shape != (size,):
            raise OutOfRangeError(
                f"A mask for {handle.where} must have shape {(size,)}, got {mask.shape}."
            )
        return np.flatnonzero(mask)
    return from_the_end(handle.where, as_indices(key, handle.where), size)


def from_the_end(where: str, indices: Indices, size: int) -> Indices:
    if not len(indices) or (lowest := extremes(indices)[0]) >= 0:
        return indices
    if lowest < -size:
        raise take.out_of_range(where, lowest, size)
    indices = as_index_array(indices)
    return np.where(indices < 0, indices + size, indices)


def _is_mask(key: Any) -> bool:
    if isinstance(key, list | tuple):
        return bool(key) and all(isinstance(item, bool | np.bool_) for item in key)
    return not isinstance(key, range) and to_numpy(key).dtype == bool


def _row(snapshot: Snapshot, handle: Handle, index: int) -> Row:
    if not -snapshot.size <= index < snapshot.size:
        raise take.out_of_range(handle.where, index, snapshot.size)
    index %= snapshot.size
    row = snapshot.row(index)
    if row[STATE] != WRITTEN:
        (rows,) = select(snapshot, handle, range(index, index + 1)).blocks()
        (row,) = as_tuples(rows)
    return row


def _part_of(handle: Handle, element: Array, key: Sequence[Any]) -> Array:
    try:
        # A copy, so that a small part does not keep the whole element alive.
        return np.array(element[tuple(key)], element.dtype)
    except (IndexError, TypeError, ValueError) as error:
        raise OutOfRangeError(
            f"Cannot take that part of an element of {handle.where}: {error}"
        ) from None


def _no_elements(snapshot: Snapshot, handle: Handle) -> Array:
    shape = handle.element_shape(snapshot.header)
    return np.empty((0, *shape) if is_full(shape) else (0,), handle.manifest.dtype)
