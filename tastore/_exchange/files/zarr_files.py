"""Plain Zarr arrays, version 2 or 3, in and out."""

import json
import math
import re
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import zarr
import zarr.storage

from tastore._array import assembly, blocks
from tastore._array.tensor_array import TensorArray
from tastore._exchange.exporting import common_shape
from tastore._exchange.facts import attrs_of
from tastore._exchange.importing import Incoming, Piece, choose, pickled, reading, refuse_column
from tastore._model.dtypes import (
    BYTES,
    SMALL_FLOATS,
    DType,
    as_dtype,
    dtype_name,
    is_small_float,
    is_text,
)
from tastore._model.errors import DTypeError, ShapeError
from tastore._model.extras import Advance
from tastore._model.indices import BLOCK_BYTES, BLOCK_ELEMENTS
from tastore._model.shapes import PartialShape

_OWN_ATTRIBUTE = "tastore"
_PICKLE_CODEC = re.compile(r"""["'](numcodecs\.)?pickle["']""")
_MAX_READ_BYTES = 64 * 2**20
_TEXT_ITEM_BYTES = 1024  # A guess: the length of Zarr's text is known only once it is read.


def is_plain_array(folder: Path) -> bool:
    """Tell a Zarr array from a group, which may hold anything, and from a tastore array."""
    if not folder.is_dir() or blocks.is_array(str(folder)):
        return False
    try:
        return bool(json.loads((folder / "zarr.json").read_bytes())["node_type"] == "array")
    except (OSError, ValueError, LookupError, TypeError):
        return (folder / ".zarray").is_file()


def incoming_zarr(location: str, column: Any) -> Incoming:
    """Make an element of each item along the first axis. In a group, `column` names the array."""
    with reading(location, "Zarr"):
        array = _open_array(location, column)
        dtype, attrs = _dtype(array), array.attrs.asdict()
    if not array.shape:
        raise ShapeError(
            f"Cannot import {location}: it is a scalar, but elements come from its first axis."
        )
    own = attrs.pop(_OWN_ATTRIBUTE, None)
    small = SMALL_FLOATS.get(str(own.get("dtype"))) if isinstance(own, dict) else None
    if small is not None and dtype != f"u{small.itemsize}":
        small = None
    length, tail = array.shape[0], array.shape[1:]
    row_bytes = _row_bytes(tail, dtype)
    # Whole chunks, so that each is decoded once, unless a row of them is too large to hold.
    height = array.chunks[0]
    step = height * max(1, min(BLOCK_BYTES // row_bytes, BLOCK_ELEMENTS) // max(1, height))
    step = max(1, min(step, _MAX_READ_BYTES // row_bytes))

    def pieces(shape: PartialShape) -> Iterator[Piece]:
        with reading(location, "Zarr"):
            for start in range(0, length, step):
                block = np.asarray(array[start : start + step])
                yield Piece(len(block), block if small is None else block.view(small))

    options = {"dtype": dtype if small is None else small, "element_shape": tail}
    return Incoming(options | {"attrs": _storable(attrs, location)}, length, pieces)


def _open_array(location: str, column: Any) -> "zarr.Array[Any]":
    is_zipped = Path(location).is_file()
    kind = zarr.storage.ZipStore if is_zipped else zarr.storage.LocalStore
    store = kind(location, read_only=True)
    try:
        with warnings.catch_warnings(action="ignore"):  # About stray files and unsettled specs.
            node = zarr.open(store, mode="r")
            if isinstance(node, zarr.Group):
                node = _member(node, location, column)
            else:
                refuse_column(location, column)
            description = node.metadata.to_dict() | {"attributes": None, "dimension_names": None}
    except ValueError as error:
        if type(error) is ValueError and _PICKLE_CODEC.search(str(error)):
            raise pickled(location) from None
        raise
    # Opening has decoded nothing yet, but reading would run whatever codec is named.
    if _PICKLE_CODEC.search(repr(description)) or "Pickle(" in repr(description):
        raise pickled(location)
    return node


def _member(group: zarr.Group, location: str, column: Any) -> "zarr.Array[Any]":
    # A named array first, since listing fails on a sibling whose type zarr lacks.
    if column is not None and isinstance(named := group.get(column), zarr.Array):
        return named
    arrays = {name: node for name, node in group.members(None) if isinstance(node, zarr.Array)}
    return arrays[choose(location, "array", column, sorted(arrays), list(arrays))]


def _dtype(array: "zarr.Array[Any]") -> DType:
    return BYTES if array.dtype == object else as_dtype(array.dtype)


def _row_bytes(shape: tuple[int, ...], dtype: DType) -> int:
    return max(1, math.prod(shape) * (_TEXT_ITEM_BYTES if is_text(dtype) else dtype.itemsize))


def _storable(attrs: dict[str, Any], location: str) -> dict[str, Any]:
    """Python writes NaN into Zarr's JSON, and that is no reason to refuse the values."""
    kept: dict[str, Any] = {}
    for key, value in attrs.items():
        try:
            kept |= assembly.as_attrs({key: value}, location)
        except DTypeError:
            message = f"The attribute {key!r} of {location} is not valid JSON, and was left out."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return kept


def export_zarr(ta: TensorArray, size: int, target: Path, advance: Advance) -> None:
    shape, dtype = common_shape(ta, size), ta.dtype
    attrs = attrs_of(ta)
    stored = np.dtype(f"u{dtype.itemsize}") if is_small_float(dtype) else dtype
    if stored != dtype:
        attrs[_OWN_ATTRIBUTE] = {"dtype": dtype_name(dtype)}
    step = max(1, min(size, BLOCK_BYTES // _row_bytes(shape, dtype), 4 * BLOCK_ELEMENTS))
    # Zarr writes on threads of its own, which Ctrl-C does not stop. Leaving this block waits for
    # them, or they would bring back a half-made target that has just been removed.
    with ThreadPoolExecutor(1) as writer:
        with warnings.catch_warnings(action="ignore"):  # That the spec for bytes is not settled.
            array = writer.submit(
                zarr.create_array,
                target,
                shape=(size, *shape),
                chunks=(step, *(max(1, dim) for dim in shape)),
                dtype="variable_length_bytes" if dtype.kind == "O" else stored,
                attributes=attrs,
                # Or a chunk of -0.0 could be left out as equal to the fill value.
                config={"write_empty_chunks": True},
            ).result()
        for start in range(0, size, step):
            stop = min(size, start + step)
            block = blocks.read_block(ta, range(start, stop))
            values = np.stack(block) if isinstance(block, list) else block
            if values.size:
                values = values if stored == dtype else values.view(stored)
                writer.submit(array.__setitem__, slice(start, stop), values).result()
            advance(stop - start)
