"""Shapes, full and partly known."""

import operator
from typing import Any, TypeGuard

from tastore._model.errors import ShapeError
from tastore._model.limits import MAX_DIMENSION, MAX_RANK

Shape = tuple[int, ...]
PartialShape = tuple[int | None, ...] | None  # None itself: even the rank is unknown.


def as_partial_shape(spec: Any, name: str = "element_shape") -> PartialShape:
    """Understand None, a length, a sequence of lengths and Nones, or a ``tf.TensorShape``."""
    if spec is None or getattr(spec, "rank", 0) is None:
        return None
    try:
        dims = list(spec) if hasattr(spec, "__iter__") else [spec]
        shape = tuple(None if dim is None else operator.index(dim) for dim in dims)
    except TypeError:
        raise ShapeError(f"{name} must hold integers and Nones, got {spec!r}.") from None
    if len(shape) > MAX_RANK:
        raise ShapeError(f"{name} has rank {len(shape)}, but the limit is {MAX_RANK}.")
    if any(dim is not None and not 0 <= dim <= MAX_DIMENSION for dim in shape):
        raise ShapeError(
            f"{name} is {shape}, but a dimension must be from 0 to {MAX_DIMENSION}. "
            "Use None for one that is unknown."
        )
    return shape


def is_full(shape: PartialShape) -> TypeGuard[Shape]:
    return shape is not None and None not in shape


def compatible(first: PartialShape, second: PartialShape) -> bool:
    """Tell whether some full shape fits both."""
    if first is None or second is None or first == second:
        return True
    if len(first) != len(second):
        return False
    for one, other in zip(first, second, strict=True):
        if one != other and one is not None and other is not None:
            return False
    return True


def merge(first: PartialShape, second: PartialShape) -> PartialShape:
    """Combine what two compatible shapes know."""
    if first is None or second is None:
        return second if first is None else first
    return tuple(other if one is None else one for one, other in zip(first, second, strict=True))
