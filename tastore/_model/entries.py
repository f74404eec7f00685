"""What is known about an array's elements, and about the array as a whole.

An *entry* describes one element: its state, its shape, and where its bytes lie. Entries are
handled as a structured array, laid out as in the log.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tastore._model.dtypes import Array, DType
from tastore._model.shapes import PartialShape, Shape

UNWRITTEN, WRITTEN, ZERO, CLEARED = range(4)
DAMAGED = 4  # Never in an array's files: it stands in for an entry that failed its check.
OUTSIDE = 5  # Not a state: a lookup reports it for an index that the array does not have.
STATE_NAMES = ("unwritten", "written", "zero", "cleared")

Entries = Array


class Header(NamedTuple):
    """The facts about a whole array that ops change, apart from its size."""

    element_shape: PartialShape  # As far as it is known by now.
    split_count: int | None = None  # The number of pieces of the last `split`.
    sources: tuple[str, ...] = ()  # The names of its gradients.


@functools.cache
def entry_dtype(width: int) -> DType:
    """Return the dtype of entries with room for `width` dimensions: none on the stacked layout."""
    return np.dtype(
        [
            ("index", "<i8"),
            ("state", "<u4"),
            ("checksum", "<u8"),
            ("offset", "<i8"),  # In the shard or, if negative, minus a position in the log.
            ("length", "<u4"),  # Of the stored bytes.
            ("nbytes", "<u4"),  # Of the value, before compression.
            ("ndim", "<u4"),
            ("shape", "<u4", (width,)),
        ]
    )


def blank_entries(indices: Array, width: int, state: int = UNWRITTEN) -> Entries:
    entries = np.zeros(len(indices), entry_dtype(width))
    entries["index"], entries["state"] = indices, state
    return entries


def shapes_of(entries: Entries) -> list[Shape]:
    """Return the shapes in entries of the ragged layout."""
    pairs = zip(entries["shape"].tolist(), entries["ndim"].tolist(), strict=True)
    return [tuple(dims[:ndim]) for dims, ndim in pairs]


def set_shapes(entries: Entries, shapes: Sequence[Shape]) -> None:
    """Store `shapes` in entries of the ragged layout; stacked entries have none."""
    width = entries["shape"].shape[1]
    if width and shapes:
        entries["ndim"] = [len(shape) for shape in shapes]
        entries["shape"] = [shape + (0,) * (width - len(shape)) for shape in shapes]


def without_values(entries: Entries, state: int) -> Entries:
    """Return entries that keep only their index and shape."""
    result = blank_entries(entries["index"], entries["shape"].shape[1], state)
    result["ndim"], result["shape"] = entries["ndim"], entries["shape"]
    return result


def has_value(entries: Entries) -> Array:
    """Tell which elements can be looked at: those that are written, or zero."""
    return np.asarray((entries["state"] == WRITTEN) | (entries["state"] == ZERO))
