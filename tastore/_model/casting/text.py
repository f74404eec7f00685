"""Casts to str and bytes, which convert into each other through UTF-8."""

from operator import length_hint
from typing import Any

import numpy as np

from tastore._model.casting.containers import UnfitValueError, to_numpy
from tastore._model.dtypes import Array, DType
from tastore._model.limits import MAX_ELEMENT_BYTES


def from_plain(value: Any, dtype: DType) -> Array | None:
    """Cast one str or bytes, quickly. Return None for anything else."""
    if type(value) is str:
        return np.array(value if dtype.kind == "T" else value.encode(), dtype)
    if type(value) is bytes:
        return np.array(value.decode() if dtype.kind == "T" else value, dtype)
    return None


def from_scalars(items: list[Any], kinds: set[type], dtype: DType) -> Array:
    wanted = str if dtype.kind == "T" else bytes
    _check_length(sum(map(length_hint if kinds - {str, bytes} else len, items)))
    if kinds == {str} and wanted is bytes:
        items = list(map(str.encode, items))
    elif kinds != {wanted}:
        items = list(map(_as_str if wanted is str else _as_bytes, items))
    return np.fromiter(items, dtype, len(items)) if wanted is bytes else np.array(items, dtype)


def from_array(array: Array, dtype: DType) -> Array:
    if array.dtype.kind not in "OSTU":
        raise UnfitValueError(f"it holds {array.dtype}, which is not text")
    # Each repeated item once, since a broadcast value may stand for more text than fits anywhere.
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    items = distinct.ravel().tolist()
    result = from_scalars(items, set(map(type, items)), dtype).reshape(distinct.shape)
    if distinct.size == array.size:
        return result
    _check_length(text_length(result) * (array.size // distinct.size))
    return np.broadcast_to(result, array.shape)


def text_length(value: Array | list[Any]) -> int:
    """Count the characters and bytes that lie outside an array's own buffer, or in a list."""
    if isinstance(value, list):
        return sum(map(length_hint, value))
    return sum(map(length_hint, value.flat)) if value.dtype.hasobject else 0


def _check_length(length: int) -> None:
    if length > MAX_ELEMENT_BYTES:
        raise UnfitValueError(
            f"its text takes at least {length} bytes, but the limit is {MAX_ELEMENT_BYTES}. Split "
            "it into several elements"
        )


def _as_str(item: Any) -> str:
    plain = _plain(item)
    return plain if isinstance(plain, str) else plain.decode()


def _as_bytes(item: Any) -> bytes:
    plain = _plain(item)
    return plain.encode() if isinstance(plain, str) else plain


def _plain(item: Any) -> str | bytes:
    if isinstance(item, np.ndarray) and item.ndim == 0:
        item = to_numpy(item).item()
    if isinstance(item, str):
        return str.__str__(item)  # A subclass may print as something else than it holds.
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    raise UnfitValueError(f"it holds {type(item).__name__}, which is not text")
