"""From what a user calls a path to a folder."""

import os
import re
from collections.abc import Mapping
from typing import Any

from tastore._model.errors import DTypeError, InvalidArgumentError
from tastore._storage.folder import Folder, LocalFolder

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def is_url(path: object) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


def local_location(path: PathLike) -> str:
    """Return the absolute path, so that a handle outlives a change of directory."""
    if is_url(path):
        raise InvalidArgumentError(
            f"Cannot write to {path} element by element. Build the array on a local disk and "
            "upload it with tastore.copy, or write it with tastore.from_dask."
        )
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise DTypeError(f"A path must be a str or a Path, got {type(path).__name__}.") from None
    if not text or "\0" in text:
        raise InvalidArgumentError(f"{text!r} is not a path.")
    return os.path.realpath(os.path.expanduser(text))


def locate(path: PathLike, writable: bool, storage_options: StorageOptions = None) -> Folder:
    return LocalFolder(local_location(path), writable)
