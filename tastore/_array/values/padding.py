"""Padded batches. The padding is cut off before the cast, so it need not fit the dtype."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tastore._array.values.kinds import shapes_of_lengths
from tastore._array.values.slicing import rows_of, takes_slices, with_mask
from tastore._array.values.source import Unread, check_all_came
from tastore._model.casting import check_element_bytes, convert
from tastore._model.casting.containers import UnfitValueError, apparent_shape, is_nesting
from tastore._model.casting.conversion import refusal
from tastore._model.dtypes import Array, DType
from tastore._model.errors import ShapeError
from tastore._model.indices import Block
from tastore._model.shapes import Shape


class Unpadded:
    """`Values` that are the items of a padded array, each cut to its length."""

    def __init__(self, unread: Unread, lengths: Array) -> None:
        self._unread, self._lengths, self._tail = unread, lengths, unread.shape[2:]
        check_length_count(lengths, unread.shape[0], unread.where)
        if len(lengths):
            for position in int(lengths.argmin()), int(lengths.argmax()):
                _check_length(lengths, position, unread.shape[1:], unread.where)
            check_element_bytes((int(lengths.max()), *self._tail), unread.dtype, unread.where)

    def __len__(self) -> int:
        return len(self._lengths)

    def shape_at(self, position: int) -> Shape:
        return (int(self._lengths[position]), *self._tail)

    def distinct_shapes(self) -> dict[Shape, int]:
        return shapes_of_lengths(self._lengths, self._tail)

    def blocks(self) -> Iterator[Block]:
        unread, start = self._unread, 0
        for raw in unread.raw_blocks():
            try:
                padded = with_mask(raw)
            except UnfitValueError as error:
                raise refusal(error, unread.dtype, unread.where) from None
            lengths = self._lengths[start : start + len(padded)]
            width = int(lengths.max())
            rows = padded[:, :width][np.arange(width) < lengths[:, None]]
            flat, ends = convert(rows, unread.dtype, unread.where), lengths.cumsum().tolist()
            yield [flat[first:stop] for first, stop in zip([0, *ends], ends, strict=False)]
            start += len(padded)
        check_all_came(unread, start)


def unpadded_items(items: Iterable[Any], lengths: Array, dtype: DType, where: str) -> Iterator[Any]:
    """Yield the first rows of each of some separate items, whose widths may differ."""
    count = 0
    for count, item in enumerate(items, 1):
        if count > len(lengths):
            raise ShapeError(
                f"Cannot write to {where}: got {len(lengths)} lengths but more values."
            )
        try:
            shape = apparent_shape(item)
            if is_nesting(type(item)):
                item = list(item)
            elif not shape or not takes_slices(item):
                item = with_mask(item)
                shape = item.shape
        except UnfitValueError as error:
            raise refusal(error, dtype, where) from None
        _check_length(lengths, count - 1, shape, where)
        length = int(lengths[count - 1])
        if not length:  # An empty list would not tell the shape of a row.
            yield np.empty((0, *shape[1:]), dtype)
        else:
            yield rows_of(item, 0, length)
    check_length_count(lengths, count, where)


def check_length_count(lengths: Array, count: int, where: str) -> None:
    if len(lengths) != count:
        raise ShapeError(f"Cannot write to {where}: got {len(lengths)} lengths but {count} values.")


def _check_length(lengths: Array, position: int, shape: Shape, where: str) -> None:
    if not shape:
        raise ShapeError(
            f"Cannot write to {where} with lengths: value {position} is a scalar, which has no "
            "rows. Leave out lengths, or pass a batch of shape (count, width, ...)."
        )
    if not 0 <= lengths[position] <= shape[0]:
        raise ShapeError(
            f"Cannot write to {where}: lengths[{position}] is {lengths[position]}, but it must be "
            f"from 0 to the padded width, {shape[0]}."
        )
