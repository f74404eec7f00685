"""What ``torch.save`` writes, in, through PyTorch's loader that builds only plain data."""

import functools
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from tastore._exchange.files.tensors import Contents, Format, Key, Remapped, Tensor
from tastore._exchange.source import pickled
from tastore._model.casting import to_numpy
from tastore._model.dtypes import Array, as_dtype
from tastore._model.errors import InvalidArgumentError
from tastore._model.extras import require


def _load(file: str, mapped: bool) -> dict[str, Any]:
    torch = require("torch", "torch")
    try:
        loaded = torch.load(file, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        what = f"its {culprit[1]}" if culprit else "it"
        raise pickled(file, f"With weights_only=True, torch.load refuses {what}. ") from None
    leaves: dict[str, Any] = {}
    for name, leaf in _leaves(loaded, ()):
        if name in leaves:
            raise InvalidArgumentError(
                f"Cannot import {file}: several tensors are named {name!r}. Rename them."
            )
        leaves[name] = leaf
    return leaves


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple) and not _is_plain(value):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        yield ".".join(path), value
        return
    for key, item in value.items():
        yield from _leaves(item, (*path, str(key)))


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else np.isscalar(value)


def _open(file: str, opened: ExitStack) -> Contents:
    mapped = zipfile.is_zipfile(file)  # PyTorch before 1.6 wrote files that load only whole.
    leaves = Remapped(functools.partial(_load, file, mapped))

    def tensor(name: str, opened: ExitStack) -> Tensor:
        leaf = leaves.get()[name]
        if not hasattr(leaf, "dtype"):  # A label, a text, or a list of such.
            plain = np.asarray(leaf)
            exact = np.array(leaf, object) if plain.dtype.kind in "SU" else plain  # Keeps NULs.
            return Tensor(plain.shape, plain.dtype, exact.__getitem__)

        def read(key: Key) -> Array:
            part = leaves.get()[name][key]
            leaves.get(part.nbytes if mapped else 0)
            return to_numpy(part)

        return Tensor(tuple(leaf.shape), as_dtype(leaf.dtype), read)

    names = list(leaves.get())
    is_list = bool(names) and names == list(map(str, range(len(names))))
    return Contents({name: functools.partial(tensor, name) for name in names}, is_list)


TORCH = Format("a PyTorch file", "tensor", _open)
