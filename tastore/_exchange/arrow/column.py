"""One Arrow column as elements: tensors, lists, nested lists or scalars."""

import json
import math
import warnings

import numpy as np
import pyarrow as pa

from tastore._exchange.arrow.layout import Axes, Path, extension_name, layout_of, storage_of
from tastore._exchange.arrow.values import (
    OPTIONS_KEY,
    added_axes,
    arrow_type,
    can_carry,
    cast_type,
    from_arrow_values,
    numpy_dtype,
)
from tastore._exchange.source import UNNAMED, Options, Piece, Wanted, pickled
from tastore._model.dtypes import SMALL_FLOATS, Array, DType, as_dtype, dtype_name, is_small_float
from tastore._model.errors import DTypeError, ShapeError
from tastore._model.indices import Block
from tastore._model.shapes import as_partial_shape, is_full

_RESTORED = ("identical_element_shapes", "tensor_array_name", "attrs")
_NO_AXIS = -1  # Pads the shapes of lower rank.


class Column:
    """How the rows of one table's column become elements.

    `options` describes the array that suits them. Its dtype is None if the column has no type.
    """

    def __init__(self, field: pa.Field, members: Path, where: str, wanted: Wanted) -> None:
        self._where = f"column {'.'.join((field.name, *members))!r} of {where}"
        if extension_name(field) == "arrow.py_extension_type":  # Its shape would be lost.
            raise pickled(self._where)
        self.layout = layout = layout_of(field, members)
        # Other tools drop an export's metadata, but keep its column's name or its tensor type.
        self._is_like_export = field.name == UNNAMED or any(a.kind != "list" for a in layout.axes)
        type_ = storage_of(layout.values.type)
        self._dtype = numpy_dtype(type_)  # What the values stand for.
        if extension_name(layout.values) == "lance.bfloat16" and type_ == pa.binary(2):
            self._dtype = SMALL_FLOATS["bfloat16"]
        self.options: Options = {"element_shape": layout.shape}
        is_export = self._restore(json.loads((field.metadata or {}).get(OPTIONS_KEY, "{}")))
        self.options["dtype"] = self._dtype
        self._cast = self._cast_for(type_, wanted.dtype, is_export)
        own_shape = self.options["element_shape"]
        self._folded = wanted.element_shape if is_full(wanted.element_shape) else own_shape
        if self._cast is not None:
            self.options["dtype"] = wanted.dtype
            is_time = wanted.dtype is not None and wanted.dtype.kind in "mM"
            self._dtype = wanted.dtype if is_time else numpy_dtype(self._cast)

    def _restore(self, exported: Options) -> bool:
        """Take over the options of the array that was exported, unless it has been cast since."""
        if not exported or self._dtype is None or len(self.layout.axes) < len(self.layout.steps):
            return False
        dtype = as_dtype(exported["dtype"])
        if not can_carry(self.layout.values.type, dtype) and dtype != self._dtype:
            return False
        self._dtype = dtype
        self.options = {name: exported[name] for name in _RESTORED}
        self.options["element_shape"] = as_partial_shape(exported["element_shape"])
        self.options["attrs"] = dict(self.options["attrs"])
        return True

    def _cast_for(
        self, type_: pa.DataType, wanted: DType | None, is_export: bool
    ) -> pa.DataType | None:
        """Return the type that Arrow has to cast the values to, if any."""
        if pa.types.is_null(type_):
            return None
        if self._dtype is None and (wanted is None or pa.types.is_nested(type_)):
            raise DTypeError(
                f"Cannot import {self._where}: its values are {type_}. "
                + (
                    "Name a member of a struct, as in column.member, and cast a map first."
                    if pa.types.is_nested(type_)
                    else "Name a type that Arrow can cast them to with dtype=."
                )
            )
        if wanted is None or (is_export and self._dtype != numpy_dtype(type_)):
            return None
        if is_small_float(wanted) and type_ == arrow_type(wanted) and not is_export:
            if self._is_like_export:
                raise DTypeError(
                    f"Cannot import {self._where} as {dtype_name(wanted)}: its {type_} values may "
                    "be numbers, or the bits that an export holds. If they are bits, pass the "
                    "exported table or file itself, or export with plain=True. If they are "
                    "numbers, import them as they are and then copy the array with that dtype."
                )
            warnings.warn(
                f"The {type_} values of {self._where} were cast to {dtype_name(wanted)} as "
                "numbers. If they are the bits that an export holds, export with plain=True.",
                RuntimeWarning,
                stacklevel=2,
            )
        return cast_type(self._dtype, wanted)

    def piece(self, column: pa.Array, start: int, dtype: DType) -> Piece:
        """Convert rows, of which the first is row `start`, for an array of `dtype`."""
        steps = list(self.layout.steps)
        while steps and isinstance(steps[0], str):
            column = _member(column, str(steps.pop(0)))
        column = _unwrapped(column)
        present = np.flatnonzero(_is_valid(column))
        if not len(present):
            return Piece(len(column), [])
        rows = _Rows(start + present, self._where)
        values = column if steps else _without_nulls(column)
        for step in steps:
            if isinstance(step, str):
                values = _member(values, step)
                continue
            if values is not column:
                rows.refuse_nulls(values)
            values = rows.descend(values, step)
        block = self._shaped(self._flat(values, rows, dtype), rows)
        return Piece(len(column), block, present if len(present) < len(column) else None)

    def _flat(self, values: pa.Array, rows: "_Rows", dtype: DType) -> Array:
        """A null within a row is NaN among floats, as pandas means it, and NaT among times."""
        own = dtype if self._dtype is None else self._dtype
        if self._cast is not None:
            try:
                values = values.cast(self._cast)
            except pa.ArrowException as error:
                raise DTypeError(
                    f"Cannot import {self._where} as {dtype_name(dtype)}: {error}. Choose another "
                    "type with dtype=."
                ) from None
        if not values.null_count or (own.kind in "mM" and self._dtype is not None):
            return from_arrow_values(values, own)
        if own.kind in "OTc" or not (dtype.kind == "f" or is_small_float(dtype)):
            rows.refuse_nulls(values)
        valid, filled = _is_valid(values), own.kind == "f" or is_small_float(own)
        flat = np.full(len(values), np.nan, own if filled else np.float64)
        flat[valid] = from_arrow_values(values.drop_null(), own)
        return flat

    def _shaped(self, flat: Array, rows: "_Rows") -> Block:
        dims, paired = rows.dims, added_axes(flat.dtype)
        # A tensor is one flat list, which lacks its shape once a tool has dropped the type.
        if is_full(self._folded) and dims.shape[1] == 1 and self.layout.axes[0].kind != "shaped":
            folded = (*self._folded, *paired)
            if (dims == math.prod(folded)).all():
                dims = np.tile(np.array(folded, np.int64), (len(dims), 1))
        is_uniform = (dims == dims[0]).all()
        shapes = [
            tuple(dim for dim in shape if dim != _NO_AXIS)
            for shape in dims[: 1 if is_uniform else None].tolist()
        ]
        if paired:
            unpaired = np.array([shape[-1:] != paired for shape in shapes])
            rows.refuse(unpaired, "it is complex, but its last axis is not of length 2", each=False)
            shapes = [shape[:-1] for shape in shapes]
        order = self.layout.order(len(shapes[0]))
        if is_uniform:
            return flat.reshape(len(dims), *shapes[0]).transpose(0, *(axis + 1 for axis in order))
        parts = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
        elements = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        return [each.transpose(order) for each in elements] if self.layout.permutation else elements


class _Rows:
    """The rows that are not null, and their shapes as far as their lists have been opened."""

    def __init__(self, numbers: Array, where: str) -> None:
        self._numbers, self._where = numbers, where
        self.dims = np.empty((len(numbers), 0), np.int64)
        self._counts = np.ones(len(numbers), np.int64)  # Each one's items at the present level.

    def descend(self, lists: pa.Array, axes: Axes) -> pa.Array:
        """Add the axes of one level to the shapes, and return what lies within it."""
        declared = np.array([dim or 0 for dim in axes.shape or ()], np.int64)
        shapes = None  # Of each item, unless they are all as declared.
        if axes.kind == "shaped":
            lists, shapes = self._split_tensors(lists)
        elif axes.kind == "flat":
            wrong = _lengths(lists) != declared.prod()
            self.refuse(wrong, f"it has too few or too many values for its shape {axes.shape}")
        elif not pa.types.is_fixed_size_list(lists.type):
            shapes = _lengths(lists)[:, None]
        dims = np.tile(declared, (len(self.dims), 1))
        if shapes is not None and len(shapes):
            if shapes.shape[1] != len(declared):
                dims = np.zeros((len(self.dims), shapes.shape[1]), np.int64)
            counts = self._counts
            dims[counts > 0] = shapes[(counts.cumsum() - counts)[counts > 0]]
            depth = self.dims.shape[1] + 1
            self.refuse(
                (shapes != dims.repeat(counts, axis=0)).any(axis=1),
                f"its lists at depth {depth} differ in length, so it is not a tensor",
            )
        self.dims = np.hstack([self.dims, dims])
        self._counts = self._counts * np.abs(dims).prod(axis=1)
        return _unwrapped(lists.flatten())

    def _split_tensors(self, tensors: pa.Array) -> tuple[pa.Array, Array]:
        data, shapes = _member(tensors, "data"), _member(tensors, "shape")
        for name, child in (("data", data), ("shape", shapes)):
            self.refuse(~_is_valid(child)[_is_valid(tensors)], f"its {name} is null")
        listed = [tuple(shape) for shape in shapes.to_pylist() if shape is not None]
        rank = max(map(len, listed), default=0)
        for at, (shape, count) in enumerate(zip(listed, _lengths(data).tolist(), strict=True)):
            if None in shape or min(shape, default=0) < 0 or math.prod(shape) != count:
                problem = f"it has shape {shape} but {count} values"
                self.refuse(np.arange(len(listed)) == at, problem)
        padded = [shape + (_NO_AXIS,) * (rank - len(shape)) for shape in listed]
        return data, np.array(padded, np.int64).reshape(len(listed), rank)

    def refuse_nulls(self, items: pa.Array) -> None:
        if items.null_count:
            problem = "it has a null inside, but only a whole row, a float or a time can be null"
            self.refuse(~_is_valid(items), problem)

    def refuse(self, faults: Array, problem: str, each: bool = True) -> None:
        """Raise for the first fault. There is one flag for `each` item, or else for each row."""
        if faults.any():
            at = faults.argmax()
            row = self._numbers[self._counts.cumsum().searchsorted(at, "right") if each else at]
            raise ShapeError(
                f"Cannot import row {row} of {self._where}: {problem}. Mend that row, or make it "
                "null."
            )


def _unwrapped(array: pa.Array) -> pa.Array:
    while isinstance(array, pa.ExtensionArray):
        array = array.storage
    # A dictionary's own nulls do not show in the array's.
    if pa.types.is_dictionary(array.type) and array.dictionary.null_count:
        return array.dictionary_decode()
    return array


def _member(structs: pa.Array, name: str) -> pa.Array:
    structs = _unwrapped(structs)
    # Flattening a struct hands its nulls down to its members.
    return _unwrapped(structs.flatten()[structs.type.get_field_index(name)])


def _lengths(lists: pa.Array) -> Array:
    return np.asarray(lists.value_lengths().drop_null().to_numpy(), np.int64)


def _without_nulls(scalars: pa.Array) -> pa.Array:
    if not scalars.null_count:
        return scalars
    views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    # pyarrow cannot filter views.
    return scalars.cast(views.get(scalars.type, scalars.type)).drop_null()


def _is_valid(array: pa.Array) -> Array:
    if not array.null_count:
        return np.ones(len(array), bool)
    return np.asarray(array.is_valid().to_numpy(zero_copy_only=False))
