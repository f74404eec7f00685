"""What every export shares: going over the elements in bounded memory."""

import math
from collections.abc import Iterator

import numpy as np

from tastore._array.handle import Handle
from tastore._array.streaming import read_block
from tastore._engine.snapshot import Snapshot
from tastore._model.dtypes import Array
from tastore._model.errors import ClearedError, ShapeError, UnwrittenError
from tastore._model.rows import (
    CLEARED,
    STATE_NAMES,
    WRITTEN,
    ZERO,
    Block,
    Rows,
    index_blocks,
    shapes_of,
    spans,
)
from tastore._model.shapes import Shape


def has_value(rows: Rows) -> Array:
    return np.asarray((rows["state"] == WRITTEN) | (rows["state"] == ZERO))


def bounded_indices(handle: Handle, size: int) -> Iterator[Array]:
    """Cut the first `size` indices into runs of a few MiB, or of one element."""
    for indices in index_blocks(range(size)):
        yield from (indices[span] for span in spans(_nbytes_in_memory(handle, indices)))


def _nbytes_in_memory(handle: Handle, indices: Array) -> Array:
    """The index's own count leaves out zero elements, nulls and the overhead of text."""

    def measure(snapshot: Snapshot) -> Array:
        rows = snapshot.rows(indices)
        counts = np.full(len(rows), math.prod(snapshot.geometry.shape))
        if snapshot.geometry.ragged:
            in_use = np.arange(rows["shape"].shape[1]) < rows["ndim"][:, None]
            counts = np.where(in_use, rows["shape"], 1).prod(axis=1, dtype=np.int64)
            counts *= has_value(rows)
        return np.asarray(np.maximum(rows["nbytes"], counts * handle.manifest.dtype.itemsize))

    return handle.store.read(measure)


def blocks(handle: Handle, size: int) -> Iterator[Block]:
    return (read_block(handle, indices) for indices in bounded_indices(handle, size))


def checked_rows(snapshot: Snapshot, handle: Handle, size: int) -> Iterator[Rows]:
    """Yield all rows, for a format that has no nulls and must not pass zeros off as values."""
    for indices in index_blocks(range(size)):
        rows = snapshot.rows(indices)
        for hole in rows[~has_value(rows)][:1]:
            raise (ClearedError if hole["state"] == CLEARED else UnwrittenError)(
                f"Cannot export {handle.where} in this format: element {hole['index']} is "
                f"{STATE_NAMES[hole['state']]}. Export it as .parquet or .arrow, which have nulls."
            )
        yield rows


def check_complete(handle: Handle, size: int) -> None:
    handle.store.read(lambda snapshot: sum(map(len, checked_rows(snapshot, handle, size))))


def common_shape(handle: Handle, size: int) -> Shape:
    """Return the shape of every element, for a format that holds one array."""

    def find(snapshot: Snapshot) -> Shape:
        declared = handle.element_shape(snapshot.header) or ()
        shape = tuple(dim or 0 for dim in declared)
        for rows in checked_rows(snapshot, handle, size):
            if not snapshot.geometry.ragged:
                continue
            for index, other in zip(rows["index"].tolist(), shapes_of(rows), strict=True):
                if index == 0:
                    shape = other
                elif other != shape:
                    raise ShapeError(
                        f"Cannot export {handle.where} as one array: element 0 has shape {shape}, "
                        f"but element {index} has shape {other}. Export it as .npz, .parquet, "
                        ".arrow or a folder."
                    )
        return shape

    return handle.store.read(find)
