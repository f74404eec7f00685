"""The rules for getting values out: of single elements, and of gather and concat."""

import numpy as np

from tastore._model.dtypes import Array
from tastore._model.errors import (
    ClearedError,
    OutOfRangeError,
    ShapeError,
    UnimplementedError,
    UnwrittenError,
)
from tastore._model.rows import CLEARED, UNWRITTEN, Indices, Rows, shapes_of
from tastore._model.shapes import PartialShape, Shape, compatible, is_full, merge
from tastore._rules.arguments import extremes, first_repeat


def check_range(where: str, indices: Indices, size: int) -> None:
    if len(indices):
        lowest, highest = extremes(indices)
        if lowest < 0 or highest >= size:
            raise out_of_range(where, lowest if lowest < 0 else highest, size)


def out_of_range(where: str, index: int, size: int) -> OutOfRangeError:
    advice = " Only ta[...] counts from the end." if -size <= index < 0 else ""
    return OutOfRangeError(
        f"Index {index} is out of range for {where}: its size is {size}.{advice}"
    )


def check_cleared_once(where: str, indices: Indices) -> None:
    """For reads that clear: the second of two would find the element cleared."""
    if (index := first_repeat(indices)) is not None:
        raise _cleared(where, index)


def check_states(where: str, rows: Rows, element_shape: PartialShape, looking: bool) -> None:
    """Refuse cleared elements, and unwritten ones unless an op can give zeros for them."""
    refused = rows["state"] == CLEARED
    if looking or not is_full(element_shape):
        refused |= rows["state"] == UNWRITTEN
    if refused.any():
        index, state = rows[["index", "state"]][refused.argmax()].tolist()
        if state == CLEARED:
            raise _cleared(where, index)
        advice = "missing() lists such elements"
        if not looking:
            advice = f"zeros need a full element_shape, but that is {element_shape}"
        raise UnwrittenError(
            f"Cannot read index {index} of {where}: it has not been written; {advice}."
        )


def _cleared(where: str, index: int) -> ClearedError:
    return ClearedError(
        f"Cannot read index {index} of {where}: it has been cleared. To read an element more than "
        "once, create the array with clear_after_read=False; but the gradient of a temporary array "
        "always clears."
    )


def refined_shape(where: str, element_shape: PartialShape, wanted: PartialShape) -> PartialShape:
    if not compatible(wanted, element_shape):
        raise ShapeError(
            f"Cannot read {where} as elements of shape {wanted}: they have shape {element_shape}."
        )
    return merge(element_shape, wanted)


def check_all_fit(where: str, rows: Rows, wanted: PartialShape) -> None:
    """Refuse a shape that contradicts any of these ragged elements."""
    rows = rows[rows["state"] != UNWRITTEN]
    for index, shape in zip(rows["index"].tolist(), shapes_of(rows), strict=True):
        if not compatible(wanted, shape):
            raise ShapeError(
                f"Cannot read {where} as elements of shape {wanted}: "
                f"index {index} has shape {shape}."
            )


def empty_result_shape(where: str, tail: PartialShape) -> Shape:
    if not is_full(tail):
        raise UnimplementedError(
            f"Cannot join no elements of {where}: the shape of the result is not known, only "
            f"{tail} after its first axis. Give a full element_shape."
        )
    return (0, *tail)


def check_concatenable(where: str, index: int, shape: PartialShape, tail: PartialShape) -> None:
    """Check the first element of a concat against the shape wanted after axis 0."""
    if shape == ():
        raise ShapeError(f"Cannot concat {where}: index {index} is a scalar. Use stack instead.")
    if shape is not None:
        refined_shape(where, shape, None if tail is None else (None, *tail))


def check_joinable(where: str, rows: Rows, first: Shape, along_axis_0: bool) -> None:
    """Check that ragged elements have the shape `first`, or may differ only along axis 0."""
    start = int(along_axis_0)
    dims: Array = rows["shape"][:, start : len(first)]
    differs = (rows["ndim"] != len(first)) | (dims != np.array(first[start:], np.int64)).any(axis=1)
    if differs.any():
        row = rows[differs][:1]
        rule = "agree after their first axis" if along_axis_0 else "have one shape"
        raise ShapeError(
            f"Cannot join elements of {where}: index {row['index'][0]} has shape "
            f"{shapes_of(row)[0]}, but the first has shape {first}, and they must {rule}. "
            "ta[indices] gives them as a list."
        )
