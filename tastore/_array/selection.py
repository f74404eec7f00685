"""Some elements of one snapshot: checked, measured, and then read into a result."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tastore._engine.bulk import empty_result
from tastore._engine.snapshot import Snapshot
from tastore._model.dtypes import Array, DType, dtype_name
from tastore._model.errors import InvalidArgumentError, ResultTooLargeError
from tastore._model.extras import progress_bar
from tastore._model.rows import (
    BLOCK_ROWS,
    UNWRITTEN,
    Indices,
    Rows,
    index_blocks,
    set_shapes,
    shapes_of,
    spans,
)
from tastore._model.shapes import PartialShape, Shape, is_full
from tastore._platform import machine, system
from tastore._rules import put, take

_SURELY_FITS = 256 * 2**20  # Asking the system would cost more than a small read.


def check_fits_memory(where: str, nbytes: int) -> None:
    if nbytes > _SURELY_FITS and nbytes > machine.memory_limit():
        raise _too_large(where, nbytes)


def allocate(where: str, shape: Shape, dtype: DType) -> Array:
    nbytes = math.prod(shape) * dtype.itemsize
    check_fits_memory(where, nbytes)
    try:
        return empty_result(shape, dtype)
    except MemoryError:
        raise _too_large(where, nbytes) from None


def _too_large(where: str, nbytes: int) -> ResultTooLargeError:
    return ResultTooLargeError(
        f"The result from {where} would take {nbytes / 2**30:.1f} GiB, which does not fit in "
        "memory. Pass out= (an np.memmap or a Zarr array) to stack, concat or gather, or read "
        "it with batches."
    )


class Selection:
    """Rows are fetched in blocks, again for each pass, so memory does not grow with their number.

    If `looking`, unwritten elements are refused; otherwise they are zeros of `element_shape`.
    If `streaming`, no mapped page stays resident.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        where: str,
        indices: Indices,
        element_shape: PartialShape,
        looking: bool,
        streaming: bool = False,
    ) -> None:
        take.check_range(where, indices, snapshot.size)
        self.indices = indices
        self._snapshot = snapshot
        self._where = where
        self._element_shape = element_shape
        self._looking = looking
        self._streaming = streaming
        self._ragged = snapshot.geometry.ragged
        self._dtype = snapshot.manifest.dtype
        self._kept: list[Rows] | None = None

    def blocks(self) -> Iterable[Rows]:
        if self._kept is None and len(self.indices) <= 4 * BLOCK_ROWS:
            self._kept = list(self._fetch())
        return self._fetch() if self._kept is None else self._kept

    def first_shape(self) -> Shape:
        if not self._ragged and is_full(self._element_shape):
            return self._element_shape
        return shapes_of(next(iter(self.blocks()))[:1])[0]

    def stack(self, out: Any = None, progress: bool = False) -> Any:
        """Return the elements, of which there is at least one, along a new first axis."""
        shape = self.first_shape()
        result = self._result((len(self.indices), *shape), out)
        self._check(shape, along_axis_0=False)
        return self._fill(result, out is None, False, progress)

    def concat(self, tail: PartialShape, out: Any = None, progress: bool = False) -> Any:
        """Return the elements, of which there is at least one, joined along their first axis."""
        shape = self.first_shape()
        take.check_concatenable(self._where, int(self.indices[0]), shape, tail)
        if self._ragged:
            self._check(shape, along_axis_0=True)
            total = sum(int(rows["shape"][:, 0].sum()) for rows in self.blocks())
            result = self._result((total, *shape[1:]), out)
        else:
            result = self._result((len(self.indices) * shape[0], *shape[1:]), out)
            self._check(shape, along_axis_0=True)
        return self._fill(result, out is None, True, progress)

    def empty(self, tail: PartialShape, out: Any = None) -> Any:
        return self._result(take.empty_result_shape(self._where, tail), out)

    def lengths(self) -> Array:
        """Return the first dimension of each element."""
        lengths = [self._lengths(rows) for rows in self.blocks()]
        return np.concatenate([np.empty(0, np.int64), *lengths])

    def as_list(self) -> list[Array]:
        """Return each element of a ragged array by itself."""
        check_fits_memory(self._where, sum(int(rows["nbytes"].sum()) for rows in self.blocks()))
        elements: list[Array] = []
        for rows in self.blocks():
            targets = [np.empty(shape, self._dtype) for shape in shapes_of(rows)]
            self._snapshot.reader.read_each(rows, targets, not self._streaming)
            elements += targets
        return elements

    def _fetch(self) -> Iterator[Rows]:
        shape = self._element_shape
        for block in index_blocks(self.indices):
            rows = self._snapshot.rows(block)
            take.check_states(self._where, rows, shape, self._looking)
            if self._ragged and is_full(shape) and (holes := rows["state"] == UNWRITTEN).any():
                put.check_storable(self._where, shape, self._dtype, rows["shape"].shape[1])
                filled = rows[holes]
                set_shapes(filled, [shape] * len(filled))
                rows[holes] = filled
            yield rows

    def _check(self, shape: Shape, along_axis_0: bool) -> None:
        """Go over every row before any value, so that a refusal leaves `out` untouched."""
        for rows in self.blocks():
            if self._ragged:
                take.check_joinable(self._where, rows, shape, along_axis_0)

    def _lengths(self, rows: Rows) -> Array:
        if self._ragged:
            return rows["shape"][:, 0].astype(np.int64)
        return np.full(len(rows), self.first_shape()[0], np.int64)

    def _result(self, shape: Shape, out: Any) -> Any:
        if out is None:
            return allocate(self._where, shape, self._dtype)
        found = tuple(getattr(out, "shape", ())), getattr(out, "dtype", None)
        is_read_only = getattr(out, "read_only", False) or (
            isinstance(out, np.ndarray) and not out.flags.writeable
        )
        if found != (shape, self._dtype) or is_read_only:
            raise InvalidArgumentError(
                f"Cannot read {self._where} into out: it must be a writable array of shape {shape} "
                f"and dtype {dtype_name(self._dtype)}, but is a{' read-only' * is_read_only} "
                f"{type(out).__name__} of shape {found[0]} and dtype {found[1]}."
            )
        return out

    def _fill(self, result: Any, direct: bool, along_axis_0: bool, progress: bool) -> Any:
        """Read into `result`: `direct`ly, or through a buffer of bounded size."""
        reader, tail = self._snapshot.reader, tuple(result.shape[1:])
        mapped = direct and not self._streaming
        row_bytes = math.prod(tail) * self._dtype.itemsize
        start = 0
        with progress_bar(progress, "Reading", len(self.indices)) as advance:
            for block in self.blocks():
                extents = self._lengths(block) if along_axis_0 else np.ones(len(block), np.int64)
                whole = direct and not progress
                for span in [slice(None)] if whole else spans(extents * row_bytes):
                    rows, ends = block[span], extents[span].cumsum()
                    stop = start + int(ends[-1])
                    part = (
                        result[start:stop]
                        if direct
                        else empty_result((stop - start, *tail), self._dtype)
                    )
                    if self._ragged and along_axis_0:
                        reader.read_joined(rows, part, ends, mapped)
                    else:
                        reader.read_stacked(rows, part, mapped)
                    if not direct and part.size:
                        result[start:stop] = part
                        system.drop_pages(result)
                    start = stop
                    advance(len(rows))
        return result
