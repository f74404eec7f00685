"""Elements as record batches with one tensor column."""

import json
import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tastore._array import blocks
from tastore._array.tensor_array import TensorArray
from tastore._exchange.arrow.values import (
    COLUMN,
    EXTENSION_METADATA,
    EXTENSION_NAME,
    OPTIONS_KEY,
    VARIABLE_SHAPE_TENSOR,
    added_axes,
    arrow_type,
    to_arrow_values,
)
from tastore._exchange.exporting import bounded_indices
from tastore._exchange.facts import attrs_of
from tastore._model.dtypes import Array, DType, dtype_name, is_text, zero_of
from tastore._model.errors import ShapeError
from tastore._model.indices import Block, as_index_array, elements_of
from tastore._model.shapes import PartialShape, is_full


def tensor_field(ta: TensorArray) -> pa.Field:
    shape = ta.element_shape
    options = {
        "dtype": dtype_name(ta.dtype),
        "element_shape": shape,
        "identical_element_shapes": ta.identical_element_shapes,
        "tensor_array_name": ta.tensor_array_name,
        "attrs": attrs_of(ta),
    }
    metadata = {OPTIONS_KEY: json.dumps(options)}
    if shape is None and ta.layout == "ragged":
        shape = _shape_from_ranks(ta)
        # Parquet drops the tensor type from seconds, and no declared shape would make up for it.
        shape = None if shape == () and ta.dtype.kind in "mM" else shape
    values = arrow_type(ta.dtype)
    dims = None if shape is None else (*shape, *added_axes(ta.dtype))
    # Parquet cannot hold a list whose fixed size is 0, so empty tensors take the variable type.
    if is_full(dims) and 0 not in dims:
        # In a plain column, NaT could not be told from an element that has no value.
        is_plain = not dims and ta.dtype.kind not in "mM"
        type_ = values if is_plain else pa.fixed_shape_tensor(values, dims)
        return pa.field(COLUMN, type_, metadata=metadata)
    shapes = pa.list_(pa.int32(), len(dims)) if dims else pa.list_(pa.int32())
    storage = pa.struct({"data": pa.list_(values), "shape": shapes})
    if dims and not is_text(ta.dtype):  # The canonical type needs a rank, and refuses text.
        metadata[EXTENSION_NAME] = VARIABLE_SHAPE_TENSOR
        metadata[EXTENSION_METADATA] = json.dumps({"uniform_shape": dims})
    # pyarrow has no constructor for that type, but makes it when it reads such a schema.
    schema = pa.schema([pa.field(COLUMN, storage, metadata=metadata)])
    return pa.ipc.read_schema(schema.serialize()).field(0)


def _shape_from_ranks(ta: TensorArray) -> PartialShape:
    """Return a shape of Nones if all elements have one rank, as the canonical types require."""
    ranks: set[int] = set()
    for shard in blocks.occupied_shards(ta) or ():
        found = blocks.describe(ta, as_index_array(shard))
        ranks.update(np.unique(found.ranks[found.has_value]).tolist())
        if len(ranks) > 1:
            break
    return (None,) * ranks.pop() if len(ranks) == 1 else None


def record_batches(ta: TensorArray, schema: pa.Schema, size: int) -> Iterator[pa.RecordBatch]:
    """Yield a few MiB or one element at a time, which stays within Arrow's 32-bit offsets."""
    type_ = schema.field(0).type
    storage_type = getattr(type_, "storage_type", type_)
    for indices in bounded_indices(ta, size):
        present, block = blocks.read_present(ta, indices)
        if pa.types.is_struct(storage_type):
            column = _with_shapes(ta, storage_type, present, elements_of(block))
        else:
            column = _of_one_shape(ta, storage_type, present, block)
        if storage_type != type_:
            column = pa.ExtensionArray.from_storage(type_, column)
        yield pa.record_batch([column], schema=schema)


def _of_one_shape(ta: TensorArray, type_: pa.DataType, present: Array, block: Block) -> pa.Array:
    dtype = ta.dtype
    is_list = pa.types.is_fixed_size_list(type_)
    width = (type_.list_size if is_list else 1) // math.prod(added_axes(dtype))
    if isinstance(block, list) and ta.element_shape is None:
        # The type was chosen because all elements were scalars.
        for element in block:
            _check_rank(ta, element, 0)
    flat = _flat(block, dtype)
    if not present.all():  # A null takes room too.
        padded = np.full((len(present), width), zero_of(dtype), dtype)
        padded[present] = flat.reshape(-1, width)
        flat = padded.reshape(-1)
    values = to_arrow_values(flat, blocks.name_of(ta))
    validity = None if present.all() else pa.array(present).buffers()[1]
    if is_list:
        return pa.Array.from_buffers(type_, len(present), [validity], children=[values])
    return pa.Array.from_buffers(type_, len(present), [validity, *values.buffers()[1:]])


def _with_shapes(
    ta: TensorArray, type_: pa.StructType, present: Array, elements: list[Array]
) -> pa.Array:
    dtype, shape_type = ta.dtype, type_.field("shape").type
    rank = getattr(shape_type, "list_size", None)
    shapes = [(0,) * (rank or 0)] * len(present)
    counts = np.zeros(len(present) + 1, np.int32)
    for at, element in zip(np.flatnonzero(present).tolist(), elements, strict=True):
        shapes[at] = element.shape + added_axes(dtype)
        counts[at + 1] = math.prod(shapes[at])
        if rank is not None:
            _check_rank(ta, element, rank - len(added_axes(dtype)))
    values = to_arrow_values(_flat(elements, dtype), blocks.name_of(ta))
    data = pa.ListArray.from_arrays(counts.cumsum(dtype=np.int32), values)
    children = [data, pa.array(shapes, shape_type)]
    return pa.StructArray.from_arrays(children, fields=list(type_), mask=pa.array(~present))


def _check_rank(ta: TensorArray, element: Array, rank: int) -> None:
    if element.ndim != rank:
        raise ShapeError(
            f"Cannot export {blocks.name_of(ta)} to Arrow: an element of another rank, with shape "
            f"{element.shape}, was written meanwhile. Export it again."
        )


def _flat(block: Block, dtype: DType) -> Array:
    if not isinstance(block, list):
        return block.reshape(-1)
    if len(block) == 1:  # It may be too large to copy.
        return block[0].reshape(-1)
    return np.concatenate(block, axis=None) if block else np.empty(0, dtype)
