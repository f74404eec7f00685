"""The values of a scatter, unstack, extend or split, handed over block by block."""

import math
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, Protocol

import numpy as np

from tastore._model.casting import convert, to_numpy
from tastore._model.dtypes import Array, DType, is_text
from tastore._model.errors import DTypeError, ShapeError
from tastore._model.rows import BLOCK_BYTES, BLOCK_ROWS, Block, spans
from tastore._model.shapes import Shape
from tastore._platform import system


class Values(Protocol):
    def __len__(self) -> int: ...

    def shape_at(self, position: int) -> Shape: ...

    def distinct_shapes(self) -> dict[Shape, int]:
        """Return each shape with a position that has it; rows have a shape even if none exist."""

    def blocks(self) -> Iterator[Block]:
        """Yield all the values in order, converted, in blocks of bounded size."""


class Source:
    """Anything with a first axis. A large one is read and converted only as it is needed."""

    def __init__(self, value: Any, dtype: DType, where: str) -> None:
        self.dtype, self._where = dtype, where
        if hasattr(value, "shape") and not hasattr(value, "chunks") and not is_text(dtype):
            try:
                # An np.memmap stays under the result, where `drop_pages` finds it.
                value = to_numpy(value)
            except (TypeError, ValueError) as error:
                raise DTypeError(f"Cannot store this value in {where}: {error}.") from None
        is_sliceable = isinstance(value, np.ndarray) or hasattr(value, "chunks")
        if not is_sliceable or math.prod(value.shape) * dtype.itemsize <= BLOCK_BYTES:
            value = convert(value[...] if is_sliceable else value, dtype, where)
        if not value.shape:
            raise ShapeError(
                f"Cannot divide a scalar among the elements of {where}: the value needs a first "
                "axis. To store one element, use write or append."
            )
        self._value = value
        self.length: int = value.shape[0]
        self.tail: Shape = tuple(value.shape[1:])
        self.row_bytes = math.prod(self.tail) * dtype.itemsize

    def rows(self, start: int, stop: int) -> Array:
        system.drop_pages(self._value)
        return convert(self._value[start:stop], self.dtype, self._where)


class Stacked:
    """Each item along the first axis of a source."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __len__(self) -> int:
        return self._source.length

    def shape_at(self, position: int) -> Shape:
        return self._source.tail

    def distinct_shapes(self) -> dict[Shape, int]:
        return {self._source.tail: 0}

    def blocks(self) -> Iterator[Block]:
        step = min(BLOCK_ROWS, max(1, BLOCK_BYTES // max(1, self._source.row_bytes)))
        for start in range(0, len(self), step):
            yield self._source.rows(start, min(len(self), start + step))


class Pieces:
    """Consecutive stretches of a source, of the given lengths."""

    def __init__(self, source: Source, lengths: Array) -> None:
        self._source, self._lengths = source, lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def shape_at(self, position: int) -> Shape:
        return (int(self._lengths[position]), *self._source.tail)

    def distinct_shapes(self) -> dict[Shape, int]:
        positions = np.sort(np.unique(self._lengths, return_index=True)[1]).tolist()
        return {self.shape_at(position): position for position in positions}

    def blocks(self) -> Iterator[Block]:
        start = 0
        for span in _bounded_spans(self._lengths * self._source.row_bytes):
            ends = np.cumsum(self._lengths[span])
            yield np.split(self._source.rows(start, start + int(ends[-1])), ends[:-1])
            start += int(ends[-1])


class Listed:
    """Separate arrays, of any shapes."""

    def __init__(self, arrays: list[Array]) -> None:
        self._arrays = arrays

    def __len__(self) -> int:
        return len(self._arrays)

    def shape_at(self, position: int) -> Shape:
        return self._arrays[position].shape

    def distinct_shapes(self) -> dict[Shape, int]:
        shapes: dict[Shape, int] = {}
        for position, array in enumerate(self._arrays):
            shapes.setdefault(array.shape, position)
        return shapes

    def blocks(self) -> Iterator[Block]:
        for span in _bounded_spans(np.array([array.nbytes for array in self._arrays], np.int64)):
            yield self._arrays[span]


def _bounded_spans(nbytes: Array) -> Iterator[slice]:
    return spans(np.maximum(nbytes, BLOCK_BYTES // BLOCK_ROWS))


def as_values(value: Any, dtype: DType, where: str) -> Values:
    """Understand an array-like by its first axis, and any other iterable by its items."""
    if isinstance(value, Mapping | Set):
        raise DTypeError(
            f"Cannot take elements for {where} from a {type(value).__name__}: pass a list."
        )
    is_array_of_arrays = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    shape = getattr(value, "shape", None)
    has_shape = shape is not None and None not in tuple(shape) and not is_array_of_arrays
    is_one_text = isinstance(value, str | bytes | bytearray)
    if not has_shape and not is_one_text and isinstance(value, Iterable):
        value = list(value)
        if not value or not all(map(np.isscalar, value)):
            return Listed([convert(item, dtype, where) for item in value])
    return Stacked(Source(value, dtype, where))
