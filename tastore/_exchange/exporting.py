"""What every export shares: going over the elements in bounded memory."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

import numpy as np

from tastore._array import blocks
from tastore._array.blocks import Records, Stored
from tastore._array.tensor_array import TensorArray
from tastore._exchange.source import UNNAMED, Options
from tastore._model.dtypes import Array, is_text
from tastore._model.entries import CLEARED, STATE_NAMES
from tastore._model.errors import ClearedError, ShapeError, UnwrittenError
from tastore._model.indices import Block, index_blocks, spans
from tastore._model.shapes import Shape

Arrays = Mapping[str, TensorArray]  # The columns of a table, of which an array has one.
_TEXT_ITEM_BYTES = 64  # Each becomes a Python object.


def arrays_of(stored: Stored) -> Arrays:
    if isinstance(stored, Records):
        return {name: stored[name] for name in stored.fields}
    return {UNNAMED: stored}


def attrs_of(stored: Stored) -> dict[str, Any]:
    """Read the attrs in one step; `dict` would read the file again for each key."""
    return cast(dict[str, Any], stored.attrs).copy()


def shared_options(stored: Stored) -> Options:
    """Return what records have beyond their columns, which an import finds as `Source.shared`."""
    if not isinstance(stored, Records):
        return {}
    fields = stored.fields
    return {
        "key": stored.key if stored.key in fields else None,
        "compression": {name: field.compression for name, field in fields.items()},
        "attrs": attrs_of(stored),
    }


def bounded_indices(arrays: Collection[TensorArray], size: int) -> Iterator[Array]:
    """Cut the first `size` indices into runs of a few MiB, or of one element."""
    for indices in index_blocks(range(size)):
        nbytes = np.sum([nbytes_in_memory(ta, indices) for ta in arrays], axis=0)
        yield from (indices[span] for span in spans(nbytes))


def nbytes_in_memory(ta: TensorArray, indices: Array) -> Array:
    """The index's own count leaves out zero elements, nulls and the overhead of text."""
    found = blocks.describe(ta, indices)
    counts = _padded_dims(found, 1).prod(axis=1, dtype=np.int64)
    if ta.layout == "ragged":
        counts *= found.has_value
    item_bytes = _TEXT_ITEM_BYTES if is_text(ta.dtype) else ta.dtype.itemsize
    return np.asarray(np.maximum(found.nbytes, counts * item_bytes))


def _padded_dims(found: blocks.Descriptions, padding: int) -> Array:
    in_use = np.arange(found.dims.shape[1]) < found.ranks[:, None]
    return np.where(in_use, found.dims.astype(np.int64), padding)


def value_blocks(ta: TensorArray, size: int) -> Iterator[Block]:
    return (blocks.read_block(ta, indices) for indices in bounded_indices([ta], size))


def _complete_runs(ta: TensorArray, size: int) -> Iterator[tuple[Array, blocks.Descriptions]]:
    """Describe all elements, for a format without nulls, which must not pass zeros off."""
    for indices in index_blocks(range(size)):
        found = blocks.describe(ta, indices)
        for at in np.flatnonzero(~found.has_value)[:1]:
            raise (ClearedError if found.states[at] == CLEARED else UnwrittenError)(
                f"Cannot export {blocks.name_of(ta)} in this format: element {indices[at]} is "
                f"{STATE_NAMES[found.states[at]]}. Export it as .parquet or .arrow, which have "
                "nulls."
            )
        yield indices, found


def check_complete(ta: TensorArray, size: int) -> None:
    for _ in _complete_runs(ta, size):
        pass


def element_shapes(ta: TensorArray, size: int) -> Iterator[Shape]:
    for _, found in _complete_runs(ta, size):
        yield from map(_unpadded, _padded_dims(found, -1))


def common_shape(ta: TensorArray, size: int) -> Shape:
    """Return the shape of every element, for a format that holds one array."""
    first = None
    for indices, found in _complete_runs(ta, size):
        dims = _padded_dims(found, -1)
        first = dims[0] if first is None else first
        for at in np.flatnonzero((dims != first).any(axis=1))[:1]:
            raise ShapeError(
                f"Cannot export {blocks.name_of(ta)} as one array: element 0 has shape "
                f"{_unpadded(first)}, but element {indices[at]} has shape {_unpadded(dims[at])}. "
                "Export it as .npz, .parquet, .arrow or a folder."
            )
    return tuple(dim or 0 for dim in ta.element_shape or ()) if first is None else _unpadded(first)


def _unpadded(dims: Array) -> Shape:
    return tuple(dims[dims >= 0].tolist())
