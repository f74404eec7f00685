"""One Arrow column as elements: tensors, lists, nested lists or scalars."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tastore._exchange.arrow.values import (
    EXTENSION_METADATA,
    EXTENSION_NAME,
    OPTIONS_KEY,
    VARIABLE_SHAPE_TENSOR,
    added_axes,
    can_carry,
    from_arrow_values,
    numpy_dtype,
)
from tastore._exchange.importing import Piece
from tastore._model.dtypes import Array, DType, as_dtype
from tastore._model.errors import DTypeError, InvalidArgumentError, ShapeError
from tastore._model.indices import BLOCK_BYTES, BLOCK_ELEMENTS, Block
from tastore._model.shapes import PartialShape, Shape, is_full

_RESTORED = ("dtype", "element_shape", "identical_element_shapes", "tensor_array_name", "attrs")
_HUGGING_FACE = re.compile(r"datasets\..*Array\dDExtensionType")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_LIST_VIEWS = (pa.ListViewType, pa.LargeListViewType)
_TEXT_ITEM_BYTES = 64  # Each becomes a Python object.


def storage_of(type_: pa.DataType) -> pa.DataType:
    return getattr(type_, "storage_type", type_)


def is_nested(type_: pa.DataType) -> bool:
    return isinstance(storage_of(type_), _LISTS + _LIST_VIEWS) or _has_shapes(type_)


def is_importable(type_: pa.DataType) -> bool:
    return numpy_dtype(_levels(type_)[1]) is not None


def _has_shapes(type_: pa.DataType) -> bool:
    """Go by the fields of variable_shape_tensor, since many tools drop the type's name."""
    storage = storage_of(type_)
    return (
        pa.types.is_struct(storage)
        and sorted(field.name for field in storage) == ["data", "shape"]
        and all(isinstance(field.type, _LISTS + _LIST_VIEWS) for field in storage)
        and pa.types.is_integer(storage.field("shape").type.value_type)
    )


def _levels(type_: pa.DataType) -> tuple[tuple[int | None, ...], pa.DataType]:
    """Return the fixed size, or None, of each level of lists, and the type of the values."""
    type_ = storage_of(type_).field("data").type if _has_shapes(type_) else storage_of(type_)
    sizes = []
    while isinstance(type_, _LISTS + _LIST_VIEWS):
        sizes.append(getattr(type_, "list_size", None))
        type_ = type_.value_type
    return tuple(sizes), type_


def _tensor_facts(field: pa.Field) -> dict[str, Any]:
    """Return the `shape` and `permutation` that an extension type declares, registered or not."""
    type_, metadata = field.type, field.metadata or {}
    name = getattr(type_, "extension_name", metadata.get(EXTENSION_NAME, b"").decode())
    if isinstance(type_, pa.FixedShapeTensorType):
        return {"shape": type_.shape, "permutation": type_.permutation}
    serialized = metadata.get(EXTENSION_METADATA)
    if isinstance(type_, pa.ExtensionType):
        serialized = type_.__arrow_ext_serialize__()
    if _HUGGING_FACE.fullmatch(name):
        return {"shape": json.loads(serialized)[0]}  # type: ignore[arg-type]
    if name != VARIABLE_SHAPE_TENSOR:
        return {}
    # Where pyarrow knows this type, it shows the parameters only in the type's text.
    printed = re.findall(r", (permutation|uniform_shape)=(\[[\dnul,]*\])", str(type_))
    facts = json.loads(serialized or "{}") | {key: json.loads(text) for key, text in printed}
    return {"shape": facts.get("uniform_shape"), "permutation": facts.get("permutation")}


class Column:
    """How a column's rows become elements. `options` describes the array that suits them."""

    def __init__(self, field: pa.Field, where: str, wanted_dtype: Any = None) -> None:
        self._where = f"column {field.name!r} of {where}"
        self._has_shapes = _has_shapes(field.type)
        levels, value_type = _levels(field.type)
        self._depth = len(levels)
        facts = _tensor_facts(field)
        self._permutation = facts.get("permutation")
        shape: PartialShape = levels
        if facts.get("shape") is not None:
            shape = tuple(facts["shape"])
        elif self._has_shapes:
            rank = getattr(storage_of(field.type).field("shape").type, "list_size", None)
            shape = None if rank is None else (None,) * rank
        self._stored_shape = shape
        if shape and self._permutation:
            shape = tuple(shape[axis] for axis in self._permutation)

        dtype = numpy_dtype(value_type)
        if pa.types.is_null(value_type) and wanted_dtype is not None:
            dtype = as_dtype(wanted_dtype)
        if dtype is None:
            raise DTypeError(
                f"Cannot import {self._where}: its type is {field.type}. Cast it to tensors, "
                "lists or scalars of numbers, booleans, timestamps, dates, durations or text."
            )
        self.options: dict[str, Any] = {"dtype": dtype, "element_shape": shape}
        self._dtype: DType = dtype
        if exported := json.loads((field.metadata or {}).get(OPTIONS_KEY, "{}")):
            self._restore(exported, value_type)

    def _restore(self, exported: dict[str, Any], value_type: pa.DataType) -> None:
        """Take over the options of the array that was exported, unless it has been cast since."""
        dtype = as_dtype(exported["dtype"])
        if can_carry(value_type, dtype) or dtype == self._dtype:
            self._dtype = dtype
            self.options |= {name: exported[name] for name in _RESTORED}

    def piece(self, column: pa.Array, start: int, wanted: PartialShape) -> Piece:
        """Convert rows, of which the first is row `start`, for elements of the `wanted` shape."""
        if pa.types.is_dictionary(column.type) and column.dictionary.null_count:
            column = column.dictionary_decode()
        present = np.flatnonzero(_is_valid(column))
        if not len(present):
            return Piece(len(column), [])
        rows = start + present
        if self._has_shapes:
            values, shapes = self._unpack_tensors(column, rows)
        else:
            values, shapes = self._unpack_lists(column, rows, wanted)
        flat = from_arrow_values(values, self._dtype)
        block = self._shaped(flat, shapes, rows)
        return Piece(len(column), block, present if len(present) < len(column) else None)

    def _unpack_tensors(self, column: pa.Array, rows: Array) -> tuple[pa.Array, list[Shape]]:
        # Flattening a struct hands its nulls down to its fields.
        fields = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
        for name, child in fields.items():
            lacking = ~_is_valid(child)[_is_valid(column)]
            self._refuse(lacking, rows, f"its {name} is null")
        values, dims = self._unnest(fields["data"], rows, None)
        shapes = [tuple(shape) for shape in fields["shape"].to_pylist() if shape is not None]
        for row, shape, count in zip(rows, shapes, dims.prod(axis=1).tolist(), strict=True):
            if None in shape or min(shape, default=0) < 0 or math.prod(shape) != count:
                raise self._bad_row(row, f"it has shape {shape} but {count} values")
        return values, shapes

    def _unpack_lists(
        self, column: pa.Array, rows: Array, wanted: PartialShape
    ) -> tuple[pa.Array, list[Shape]]:
        if not self._depth:
            if column.null_count and column.type in (pa.string_view(), pa.binary_view()):
                column = column.cast(pa.large_binary())  # pyarrow cannot filter views.
            return column.drop_null() if column.null_count else column, [()] * len(rows)
        wanted = None if wanted is None else (*wanted, *added_axes(self._dtype))
        values, dims = self._unnest(column, rows, wanted)
        stored = self._stored_shape
        # A tensor is one flat list, which lacks its shape once a tool has dropped the type.
        if self._depth == 1 and stored is not None and len(stored) == 1 and is_full(wanted):
            stored = wanted if (dims == math.prod(wanted)).all() else stored
        if self._depth == 1 and is_full(stored):
            return values, [stored] * len(rows)
        return values, list(map(tuple, dims.tolist()))

    def _unnest(self, lists: pa.Array, rows: Array, wanted: PartialShape) -> tuple[pa.Array, Array]:
        """Return the values of nested lists, and the dimensions of each row that is not null."""
        dims = np.zeros((len(rows), self._depth), np.int64)
        counts = np.ones(len(rows), np.int64)  # How many lists of this level each row has.
        for axis in range(self._depth):
            if pa.types.is_fixed_size_list(lists.type):
                dims[:, axis] = lists.type.list_size
            else:
                # An empty row does not show the lengths within it.
                if wanted is not None and len(wanted) == self._depth:
                    dims[:, axis] = wanted[axis] or 0
                lengths = lists.value_lengths().drop_null().to_numpy()
                dims[counts > 0, axis] = lengths[(counts.cumsum() - counts)[counts > 0]]
                uneven = lengths != dims[:, axis].repeat(counts)
                problem = f"its lists at depth {axis + 1} differ in length, so it is not a tensor"
                self._refuse(uneven, rows, problem, counts)
            lists, counts = lists.flatten(), counts * dims[:, axis]
            is_time = axis == self._depth - 1 and self._dtype.kind in "mM"
            if lists.null_count and not is_time:
                problem = "it has a null inside, but only a whole row can be null"
                self._refuse(~_is_valid(lists), rows, problem, counts)
        return lists, dims

    def _shaped(self, flat: Array, shapes: list[Shape], rows: Array) -> Block:
        if self._dtype.kind == "c":
            unpaired = np.array([shape[-1:] != (2,) for shape in shapes])
            self._refuse(unpaired, rows, "it is complex, but its last axis is not of length 2")
            shapes = [shape[:-1] for shape in shapes]
        axes = self._permutation
        if shapes.count(shapes[0]) == len(shapes):
            block = flat.reshape(len(shapes), *shapes[0])
            return block.transpose(0, *(axis + 1 for axis in axes)) if axes else block
        parts = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
        elements = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        return [element.transpose(axes) for element in elements] if axes else elements

    def _refuse(
        self, faults: Array, rows: Array, problem: str, counts: Array | None = None
    ) -> None:
        """Raise for the first fault; each row has `counts` entries in `faults`, or else one."""
        if faults.any():
            at = faults.argmax()
            at = at if counts is None else counts.cumsum().searchsorted(at, "right")
            raise self._bad_row(rows[at], problem)

    def _bad_row(self, row: int, problem: str) -> InvalidArgumentError:
        return ShapeError(
            f"Cannot import row {row} of {self._where}: {problem}. Mend that row, or make it null."
        )


def bounded_slices(column: pa.Array) -> Iterator[pa.Array]:
    """Cut a column, without its extension type, into slices of a few MiB or of one row."""
    column = getattr(column, "storage", column)
    if len(column) > BLOCK_ELEMENTS:
        step = BLOCK_ELEMENTS
    elif len(column) > 1 and (nbytes := _nbytes(column)) > BLOCK_BYTES:
        step = max(1, len(column) * BLOCK_BYTES // nbytes)
    else:
        yield column
        return
    for start in range(0, len(column), step):
        yield from bounded_slices(column.slice(start, step))


def _is_valid(array: pa.Array) -> Array:
    if not array.null_count:
        return np.ones(len(array), bool)
    return np.asarray(array.is_valid().to_numpy(zero_copy_only=False))


def _nbytes(array: pa.Array) -> int:
    """Estimate what converting a slice takes. Arrow's own count has all that a view could see."""
    type_ = array.type
    if pa.types.is_struct(type_):
        return _nbytes(array.field("data"))
    if pa.types.is_fixed_size_list(type_):  # Not flattened, which copies if there are nulls.
        size = type_.list_size
        return _nbytes(array.values.slice(array.offset * size, len(array) * size))
    if isinstance(type_, _LISTS + _LIST_VIEWS):
        return _nbytes(array.flatten())
    if type_ in (pa.string_view(), pa.binary_view()):
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
        return int(views[::4][_is_valid(array)].sum()) + _TEXT_ITEM_BYTES * len(array)
    dtype = numpy_dtype(type_)
    if dtype is None or not dtype.hasobject:
        return len(array) * (1 if dtype is None else dtype.itemsize)
    own = array.indices if pa.types.is_dictionary(type_) else array
    return int(own.nbytes) + _TEXT_ITEM_BYTES * len(array)
