"""What is known about an array's elements, and about the array as a whole.

One element's row is a plain tuple, because building anything richer would double the cost of a
read. Many rows are a structured array with the same fields in the same order.
"""

import functools
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tastore._model.dtypes import Array, DType
from tastore._model.shapes import PartialShape, Shape

UNWRITTEN, WRITTEN, ZERO, CLEARED = range(4)
DAMAGED = 4  # Never stored: it stands in for a row that failed its check.
STATE_NAMES = ("unwritten", "written", "zero", "cleared")

Row = tuple[int, ...]
Rows = Array
INDEX, STATE, CHECKSUM, OFFSET, LENGTH, NBYTES, NDIM, DIMS = range(8)

Indices = Array | range  # int64; a range stands for all elements without taking their memory.
# Elements of one shape along axis 0, or elements of any shapes.
Block = Array | list[Array]

BLOCK_ROWS = 16384
BLOCK_BYTES = 8 * 2**20


class Header(NamedTuple):
    """What ops change about an array, apart from its size and its elements."""

    element_shape: PartialShape
    split_count: int | None = None
    sources: tuple[str, ...] = ()


@functools.cache
def row_dtype(width: int) -> DType:
    """Return the dtype of rows with room for `width` dimensions: none on the stacked layout."""
    return np.dtype(
        [
            ("index", "<i8"),
            ("state", "<u4"),
            ("checksum", "<u8"),
            ("offset", "<i8"),
            ("length", "<u4"),
            ("nbytes", "<u4"),
            ("ndim", "<u4"),
            ("shape", "<u4", (width,)),
        ]
    )


def blank_rows(indices: Array, width: int) -> Rows:
    rows = np.zeros(len(indices), row_dtype(width))
    rows["index"] = indices
    return rows


def as_tuples(rows: Rows) -> list[Row]:
    scalars = [rows[name].tolist() for name in row_dtype(0).names[:DIMS]]  # type: ignore[index]
    return list(zip(*scalars, *rows["shape"].T.tolist(), strict=True))


def shapes_of(rows: Rows) -> list[Shape]:
    """Return the shapes in rows of the ragged layout."""
    pairs = zip(rows["shape"].tolist(), rows["ndim"].tolist(), strict=True)
    return [tuple(dims[:ndim]) for dims, ndim in pairs]


def set_shapes(rows: Rows, shapes: Sequence[Shape]) -> None:
    """Store `shapes` in rows of the ragged layout; stacked rows have none."""
    width = rows["shape"].shape[1]
    if width and shapes:
        rows["ndim"] = [len(shape) for shape in shapes]
        rows["shape"] = [shape + (0,) * (width - len(shape)) for shape in shapes]


def without_values(rows: Rows, state: int) -> Rows:
    """Return rows that keep only their index and shape."""
    result = blank_rows(rows["index"], rows["shape"].shape[1])
    result["state"], result["ndim"], result["shape"] = state, rows["ndim"], rows["shape"]
    return result


def elements_of(block: Block) -> list[Array]:
    # With the ellipsis, a scalar element stays an array.
    return block if isinstance(block, list) else [block[at, ...] for at in range(len(block))]


def as_index_array(indices: Indices) -> Array:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return indices


def index_blocks(indices: Indices) -> Iterator[Array]:
    """Cut `indices` into blocks whose rows take little memory."""
    for start in range(0, len(indices), BLOCK_ROWS):
        yield as_index_array(indices[start : start + BLOCK_ROWS])


def spans(nbytes: Array, limit: int = BLOCK_BYTES) -> Iterator[slice]:
    """Cut elements of these sizes into spans of at most `limit` bytes, or of one element."""
    ends = np.cumsum(nbytes, dtype=np.int64)
    start = done = 0
    while start < len(ends):
        stop = max(start + 1, int(ends.searchsorted(done + limit, "right")))
        yield slice(start, stop)
        start, done = stop, int(ends[stop - 1])


def runs(starts: Array, stops: Array) -> list[tuple[int, int]]:
    """Return the (first, past the last) positions of extents that each follow the one before."""
    cuts = [0, *(np.flatnonzero(starts[1:] != stops[:-1]) + 1).tolist(), len(starts)]
    return list(pairwise(cuts)) if len(starts) else []


def groups(keys: Array) -> Iterator[tuple[int, Array | slice]]:
    """Yield each distinct key with the positions that hold it."""
    if not len(keys):
        return
    lowest, highest = int(keys.min()), int(keys.max())
    if lowest == highest:
        yield lowest, slice(None)
        return
    if highest - lowest < 4:  # A few passes are quicker than a sort.
        for key in range(lowest, highest + 1):
            if len(positions := (keys == key).nonzero()[0]):
                yield key, positions
        return
    order = keys.argsort(kind="stable")
    ordered = keys[order]
    for start, stop in runs(ordered, ordered):
        yield int(ordered[start]), order[start:stop]
