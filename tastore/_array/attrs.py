"""The user's metadata: checking that it is JSON, and the mapping that `attrs` gives."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from tastore._array.handle import Handle
from tastore._model.errors import DTypeError, InvalidArgumentError
from tastore._model.limits import MAX_ATTRS_BYTES


def as_attrs(attrs: Any, where: str) -> dict[str, Any]:
    """Return `attrs` as they will read back, or refuse them."""
    try:
        text = json.dumps(_plain(dict(attrs)), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise DTypeError(
            f"The attrs of {where} must be JSON: text keys, and text, finite numbers, booleans, "
            f"None, lists and dicts as values ({error})."
        ) from None
    if len(text) > MAX_ATTRS_BYTES:
        raise InvalidArgumentError(
            f"The attrs of {where} would take {len(text)} bytes, but the limit is "
            f"{MAX_ATTRS_BYTES}. Store large data as elements."
        )
    return dict(json.loads(text))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):  # JSON would turn them into text.
            raise TypeError("a key is not text")
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


class Attrs(MutableMapping[str, Any]):
    """A live mapping of the user's metadata. Assigning saves at once; reading gives a copy."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def copy(self) -> dict[str, Any]:
        return copy.deepcopy(self._handle.attrs())

    def __getitem__(self, key: str) -> Any:
        return copy.deepcopy(self._handle.attrs()[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._handle.attrs())

    def __len__(self) -> int:
        return len(self._handle.attrs())

    def __repr__(self) -> str:
        return repr(self._handle.attrs())

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        self._edit(lambda attrs: attrs.pop(key))

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Set several keys in one step."""
        changes = dict(other, **more)
        self._edit(lambda attrs: attrs.update(changes))

    def _edit(self, edit: Callable[[dict[str, Any]], object]) -> None:
        def edited(attrs: dict[str, Any]) -> dict[str, Any]:
            edit(attrs)
            return as_attrs(attrs, self._handle.where)

        self._handle.writable_store.edit_attrs(edited)
