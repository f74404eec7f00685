"""The one way past the public class, for exchange, the frameworks and the command line.

It moves elements in blocks of bounded size, and leaves no mapped page resident.
"""

from typing import Any

from tastore._array import looking
from tastore._array.looking import selects_many, split_key
from tastore._array.tensor_array import TensorArray
from tastore._model.dtypes import Array
from tastore._model.rows import Indices

__all__ = [
    "is_writable",
    "name_of",
    "read_element",
    "reads_clear",
    "resolve",
    "selects_many",
    "split_key",
]


def name_of(ta: TensorArray) -> str:
    """Return what messages call the array."""
    return ta._handle.where


def is_writable(ta: TensorArray) -> bool:
    return ta._handle.writable


def reads_clear(ta: TensorArray) -> bool:
    """Tell whether `read` through this handle clears the element."""
    return ta._handle.clears


def resolve(ta: TensorArray, key: Any) -> Indices:
    """Turn a slice, a mask or indices that may count from the end into plain indices."""
    return looking.resolve(ta._handle, key, len(ta))


def read_element(ta: TensorArray, index: int) -> Array:
    """Return ``ta[index]``."""
    return looking.read_unmapped(ta._handle, index)
