"""``ta[...]`` and the reads like it. They change nothing, and refuse an unwritten element."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tastore._array.handle import Handle
from tastore._array.results import check_fits_memory
from tastore._array.rows import read_part
from tastore._array.selection import Selection
from tastore._engine.view import View
from tastore._model.casting import convert, to_numpy
from tastore._model.casting.containers import UnfitValueError, apparent_shape
from tastore._model.dtypes import Array, zero_of
from tastore._model.entries import Entries
from tastore._model.errors import DTypeError, InvalidArgumentError, OutOfRangeError, ShapeError
from tastore._model.indices import Block, Indices, as_index_array, elements_of
from tastore._model.limits import MAX_SIZE
from tastore._model.shapes import is_full
from tastore._model.warning import warn_user
from tastore._rules import take
from tastore._rules.arguments import as_indices, as_int, extremes

# A slice, a mask, or indices that may count from the end.
Key = slice | Indices


def get_item(handle: Handle, key: Any) -> Any:
    first, rest = split_key(key)
    if not selects_many(first):
        index = as_int(first, "An index", handle.where)
        if not rest:
            return handle.read(lambda view: one(view, handle, index))
        return handle.read(
            lambda view: _part_of(
                handle, *read_part(view, handle, _entry(view, handle, index), rest)
            )
        )
    first, outer = flattened([handle], first)
    chosen = as_key(handle.where, first)
    block = handle.read(lambda view: many(view, handle, resolve(handle.where, chosen, view.size)))
    if rest:
        block = _parts_of(handle, block, rest, is_listed=not isinstance(chosen, slice))
    return unflattened(block, outer)


def split_key(key: Any) -> tuple[Any, list[Any]]:
    """Return the part of a key that selects elements, and the parts that go into each."""
    first, *rest = (key or (...,)) if isinstance(key, tuple) else (key,)
    if first is Ellipsis:
        first, rest = slice(None), [Ellipsis, *rest] if rest else []
    return first, rest


def selects_many(key: Any) -> bool:
    if isinstance(key, slice | list | range | tuple):
        return True
    return type(key) is not int and _rank(key) > 0


def as_key(where: str, key: Any) -> Key:
    """Check and convert a key that selects several elements. It does not need the array's size."""
    if isinstance(key, slice):
        bounds = (key.start, key.stop, key.step)
        start, stop, step = (b if b is None else as_int(b, "A bound", where) for b in bounds)
        if step == 0:
            raise InvalidArgumentError(f"Cannot slice {where} with a step of 0.")
        return slice(start, stop, step)
    return to_numpy(key) if _is_mask(key) else as_indices(key, where)


def resolve(where: str, key: Key, size: int) -> Indices:
    """Turn a key into plain indices."""
    if isinstance(key, slice):
        return range(size)[key]
    if not isinstance(key, range) and key.dtype == bool:
        if key.shape != (size,):
            raise OutOfRangeError(f"A mask for {where} must have shape {(size,)}, got {key.shape}.")
        return np.flatnonzero(key)
    if not len(key) or (key.min() if isinstance(key, np.ndarray) else min(key[0], key[-1])) >= 0:
        return key
    lowest, highest = extremes(key)
    if lowest < -size or highest >= size:
        raise take.out_of_range(where, lowest if lowest < -size else highest, size)
    check_fits_memory(where, 16 * len(key))
    indices = as_index_array(key)
    return np.where(indices < 0, indices + size, indices)


def one(view: View, handle: Handle, index: int, mapped: bool = True) -> Array:
    """Return one element. Unless `mapped`, its pages do not count as memory afterwards."""
    handle.renew_quick_read(view)
    value = view.read(index, mapped)
    return view.values(_entry(view, handle, index), mapped)[0] if value is None else value


def many(view: View, handle: Handle, indices: Indices, streaming: bool = False) -> Block:
    """Return those elements: stacked, or a list on the ragged layout."""
    if not streaming:
        handle.renew_quick_read(view)
    selection = select(view, handle, indices, streaming)
    if view.geometry.ragged:
        return selection.as_list()
    return selection.stack() if len(indices) else _no_elements(view, handle)


def as_array(view: View, handle: Handle) -> Array:
    selection = select(view, handle, range(view.size))
    return selection.stack() if view.size else _no_elements(view, handle)


def mapped_value(view: View, handle: Handle, index: int) -> Array:
    return view.mapped_value(_entry(view, handle, index))


def padded(view: View, handle: Handle, indices: Indices, fill: Array) -> tuple[Array, Array]:
    if len(indices):
        return select(view, handle, indices).padded(fill)
    shape = handle.element_shape(view.header)
    take.check_has_rows(handle.where, 0, shape)
    return np.empty((0, *(dim or 0 for dim in shape or [0])), fill.dtype), np.empty(0, np.int64)


def as_fill(handle: Handle, fill: Any) -> Array:
    dtype = handle.manifest.dtype
    if type(fill) is int and not fill:  # The default, which also stands for the empty text.
        return np.array(zero_of(dtype), dtype)
    value = convert(fill, dtype, f"the padding of {handle.where}")
    if value.ndim:
        raise ShapeError(f"fill must be one value for {handle.where}, got shape {value.shape}.")
    return value


def select(view: View, handle: Handle, indices: Indices, streaming: bool = False) -> Selection:
    """Return those elements for reading, refusing any that has no value."""
    shape = handle.element_shape(view.header)
    return Selection(view, handle.where, indices, shape, looking=True, streaming=streaming)


def _rank(key: Any) -> int:
    try:
        return len(apparent_shape(key)) or to_numpy(key).ndim
    except UnfitValueError as error:
        raise DTypeError(f"Cannot index with this {type(key).__name__}: {error}.") from None


def _is_mask(key: Any) -> bool:
    if isinstance(key, list | tuple):
        return bool(key) and all(isinstance(item, bool | np.bool_) for item in key)
    return not isinstance(key, range) and _rank(key) > 0 and to_numpy(key).dtype == bool


def flattened(handles: Sequence[Handle], key: Any) -> tuple[Any, tuple[int, ...]]:
    """Return integers of a rank above 1 as a vector, with their shape; other keys as they are."""
    shape = () if isinstance(key, slice | range) else apparent_shape(key)
    if len(shape) < 2 or np.prod(shape, dtype=float) > MAX_SIZE or _is_mask(key):
        return key, ()
    for handle in handles:
        if handle.manifest.layout == "ragged":
            raise ShapeError(
                f"indices must be a vector for {handle.where}, got shape {shape}: only the stacked "
                "layout takes more axes. Flatten them, or use padded."
            )
    ids = to_numpy(key)
    return (key, ()) if ids.dtype == bool else (ids.reshape(-1), ids.shape)


def unflattened(values: Any, shape: tuple[int, ...]) -> Any:
    """Give stacked values, or a list of text, the shape of the key that `flattened` was given."""
    if not shape:
        return values
    if isinstance(values, list):
        return np.array(values, object).reshape(shape).tolist()
    return values.reshape(shape + values.shape[1:])


def _entry(view: View, handle: Handle, index: int) -> Entries:
    if not -view.size <= index < view.size:
        raise take.out_of_range(handle.where, index, view.size)
    (entry,) = select(view, handle, np.array([index % view.size])).blocks()
    return entry


def _parts_of(handle: Handle, block: Block, key: list[Any], is_listed: bool) -> Block:
    if is_listed and any(selects_many(part) and not isinstance(part, slice) for part in key):
        warn_user(
            "ta[indices, more_indices] applies more_indices to each chosen element, where NumPy "
            "would pair the two. For pairs, use ta[indices][np.arange(len(indices)), more_indices]."
        )
    parts = [_part_of(handle, element, key) for element in elements_of(block)]
    if isinstance(block, list):
        return parts
    return np.stack(parts) if parts else _part_of(handle, block, [slice(None), *key])


def _part_of(handle: Handle, element: Array, key: Sequence[Any]) -> Array:
    """Return ``element[key]``. NumPy's complaint about a key becomes an OutOfRangeError."""
    try:
        # A copy, so that a small part does not keep the whole element alive.
        return np.array(element[tuple(key)], element.dtype)
    except (IndexError, TypeError, ValueError, OverflowError, MemoryError) as error:
        raise OutOfRangeError(
            f"Cannot take that part of an element of {handle.where}: {error}"
        ) from None


def _no_elements(view: View, handle: Handle) -> Array:
    shape = handle.element_shape(view.header)
    return np.empty((0, *shape) if is_full(shape) else (0,), handle.manifest.dtype)
