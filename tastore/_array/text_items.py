"""Scalar text in a form that a DataLoader can collate: it refuses NumPy arrays of text."""

from typing import Any

import numpy as np

from tastore._model.dtypes import Array


class _AlsoAnArray:
    """A mixin that lets text also answer as the array that it came from, as to ``.item()``."""

    _array: Array

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._array, name)

    def __getitem__(self, key: Any) -> Any:
        is_for_array = isinstance(key, tuple) or key is Ellipsis or key is None
        return self._array[key] if is_for_array else self._array.item()[key]


class StrItem(_AlsoAnArray, str):
    """A str element. `np.str_` would not do, since it drops trailing NULs."""


class BytesItem(_AlsoAnArray, bytes):
    """A bytes element."""


def collatable(element: Array) -> Any:
    """Return a scalar element of text as a str or as bytes, and any other as it is."""
    if element.ndim:
        return element
    text = element.item()
    item = StrItem(text) if isinstance(text, str) else BytesItem(text)
    item._array = np.copy(element)  # A view would keep its whole batch.
    return item
