"""One array in NumPy's format, read and written as a stream."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from tastore._exchange.importing import pickled
from tastore._model.casting import check_element_bytes
from tastore._model.dtypes import Array, DType, as_dtype, is_small_float, is_text
from tastore._model.errors import DTypeError, InvalidArgumentError
from tastore._model.indices import BLOCK_BYTES, BLOCK_ELEMENTS, Block
from tastore._model.shapes import Shape

MAGIC = npy.MAGIC_PREFIX
PICKLE_MAGICS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_TILE_BYTES = 32 * 2**20


class Description(NamedTuple):
    shape: Shape
    fortran_order: bool
    dtype: DType


def read_description(stream: IO[bytes], size: int, where: str, wanted: Any) -> Description:
    """Read the header of a file of `size` bytes, whose dtype the user says is `wanted`."""
    if stream.read(2) in PICKLE_MAGICS:
        raise pickled(where)
    stream.seek(0)
    is_first_version = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, fortran_order, dtype = read(stream)
    if dtype.hasobject:
        raise pickled(where)
    needed, held = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if min(shape, default=0) < 0 or held < needed:
        raise InvalidArgumentError(
            f"Cannot import {where}: it is cut short. Shape {shape} of {dtype} takes {needed} "
            f"bytes, but it has {held}."
        )
    if dtype.kind == "V" and dtype.names is None:
        named = None if wanted is None else as_dtype(wanted)
        if named is None or not is_small_float(named) or named.itemsize != dtype.itemsize:
            raise DTypeError(
                f"Cannot import {where}: it holds raw {dtype.itemsize}-byte items, which is how "
                "NumPy saves bfloat16 and float8. Name the type with --dtype."
            )
        dtype = named
    return Description(shape, fortran_order, dtype)


def read_whole(stream: IO[bytes], description: Description, where: str) -> Array:
    shape, fortran_order, dtype = description
    check_element_bytes(shape, dtype, where)
    return _read(stream, shape[::-1], dtype).T if fortran_order else _read(stream, shape, dtype)


def read_blocks(stream: IO[bytes], description: Description) -> Iterator[Array]:
    """Yield the array in blocks along axis 0. Fortran order may need a temporary file."""
    (length, *tail), fortran_order, dtype = description
    row_bytes = math.prod(tail) * dtype.itemsize
    step = min(BLOCK_ELEMENTS, max(1, BLOCK_BYTES // max(1, row_bytes)))
    if fortran_order and row_bytes > dtype.itemsize:
        for band in _bands(stream, length, tuple(tail), dtype):
            yield from (band[start : start + step] for start in range(0, len(band), step))
    else:
        for start in range(0, length, step):
            yield _read(stream, (min(step, length - start), *tail), dtype)


def _bands(stream: IO[bytes], length: int, tail: Shape, dtype: DType) -> Iterator[Array]:
    """Turn columns into bands of rows in two passes, since a compressed stream cannot seek.

    The first pass deals each slab of columns out to the bands, each one stretch of a spill file.
    """
    width = math.prod(tail)
    height = max(1, _TILE_BYTES // (width * dtype.itemsize))
    if length <= height:
        yield _read(stream, (*tail[::-1], length), dtype).T
        return
    bands = [(start, min(height, length - start)) for start in range(0, length, height)]
    per_slab = max(1, _TILE_BYTES // (length * dtype.itemsize))
    with tempfile.TemporaryFile() as spill:
        for first in range(0, width, per_slab):
            if per_slab == 1:  # Even one column may be too long to hold.
                tiles = (_read(stream, (rows,), dtype) for _, rows in bands)
            else:
                slab = _read(stream, (min(per_slab, width - first), length), dtype)
                tiles = (slab[:, start : start + rows] for start, rows in bands)
            for (start, rows), tile in zip(bands, tiles, strict=True):
                spill.seek((start * width + first * rows) * dtype.itemsize)
                spill.write(tile.tobytes())
        spill.seek(0)
        for _, rows in bands:
            yield _read(spill, (*tail[::-1], rows), dtype).T


def _read(stream: IO[bytes], shape: Shape, dtype: DType) -> Array:
    array = np.empty(shape, dtype)
    data = array.reshape(-1).view(np.uint8)
    # In steps, because a zip member makes a copy of all that it is asked for.
    for start in range(0, math.prod(shape) * dtype.itemsize, BLOCK_BYTES):
        part = data[start : start + BLOCK_BYTES]
        if stream.readinto(part) != len(part):  # type: ignore[attr-defined]
            raise EOFError("it ends early")
    return array


def file_dtype(dtype: DType, blocks: Iterable[Block], where: str) -> DType:
    """Return the dtype that holds these values without pickling. Only text is looked at."""
    if is_small_float(dtype):
        return np.dtype(np.float32)
    if not is_text(dtype):
        return dtype
    longest = 1
    for block in blocks:
        for part in block if isinstance(block, list) else [block]:
            items = part.reshape(-1).tolist()
            if any(item[-1:] in ("\0", b"\0") for item in items):
                raise DTypeError(
                    f"Cannot export {where} in NumPy's format, which would drop the NUL at the end "
                    "of a text. Export it as .parquet, .arrow or .zarr."
                )
            longest = max(longest, *map(len, items), 0)
    return np.dtype(f"{'U' if dtype.kind == 'T' else 'S'}{longest}")


def write(stream: IO[bytes], shape: Shape, dtype: DType, blocks: Iterable[Block]) -> None:
    header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(stream, header)
    step = max(1, BLOCK_BYTES // dtype.itemsize)  # Padded text can be far larger than its source.
    for block in blocks:
        for part in block if isinstance(block, list) else [block]:
            flat = part.reshape(-1)
            for start in range(0, len(flat), step):
                stream.write(flat[start : start + step].astype(dtype, copy=False).tobytes())
