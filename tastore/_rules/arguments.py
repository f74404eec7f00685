"""Indices, sizes and lengths as users pass them."""

import operator
from typing import Any

import numpy as np

from tastore._model.casting import to_numpy
from tastore._model.dtypes import Array
from tastore._model.errors import DTypeError, InvalidArgumentError, OutOfRangeError, ShapeError
from tastore._model.limits import MAX_SIZE
from tastore._model.rows import Indices


def as_int(value: Any, name: str, where: str) -> int:
    if type(value) is int:
        return value
    try:
        array = to_numpy(value)
        if array.ndim == 0 and array.dtype.kind in "iu":
            return int(array)
        if array.ndim == 0 and array.dtype.kind == "O":
            return operator.index(value)
    except (TypeError, ValueError):
        pass
    raise DTypeError(f"{name} must be one integer for {where}, got {value!r:.80}.")


def as_ints(values: Any, name: str, where: str) -> Array:
    """Return a vector of int64."""
    try:
        array = to_numpy(values)
    except ValueError as error:
        raise ShapeError(f"{name} must be a vector for {where}: {error}") from None
    if array.ndim != 1:
        raise ShapeError(f"{name} must be a vector for {where}, got shape {array.shape}.")
    if array.size and array.dtype.kind != "i":
        if array.dtype.kind != "u" and not all(type(item) is int for item in array.tolist()):
            raise DTypeError(f"{name} must be integers for {where}, got dtype {array.dtype}.")
        if (largest := max(map(abs, array.tolist()))) >= 2**63:
            raise OutOfRangeError(f"{name} holds {largest}, which is out of range for {where}.")
    return array.astype(np.int64)


def as_indices(values: Any, where: str) -> Indices:
    if isinstance(values, range) and max(abs(values.start), abs(values.stop)) < 2**62:
        return values
    return as_ints(values, "indices", where)


def as_size(value: Any, where: str) -> int:
    if isinstance(value, tuple | list):
        raise DTypeError(
            f"size counts the elements of {where}, got {value!r:.80}. Give the shape of each one "
            "as element_shape."
        )
    size = as_int(value, "size", where)
    if not 0 <= size <= MAX_SIZE:
        raise InvalidArgumentError(f"The size of {where} must be from 0 to {MAX_SIZE}, got {size}.")
    return size


def as_text(value: Any, name: str) -> str:
    try:
        text = value.decode() if isinstance(value, bytes) else value
        return str.encode(text).decode()
    except (TypeError, UnicodeError):
        raise DTypeError(f"{name} must be valid text, got {value!r:.80}.") from None


def extremes(indices: Indices) -> tuple[int, int]:
    """Return the lowest and the highest of at least one index."""
    if isinstance(indices, range):
        return min(indices[0], indices[-1]), max(indices[0], indices[-1])
    return int(indices.min()), int(indices.max())


def first_repeat(indices: Indices) -> int | None:
    if isinstance(indices, range):
        return None
    ordered = np.sort(indices)
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    return int(repeats[0]) if len(repeats) else None
