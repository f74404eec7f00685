"""An array as stock Zarr sees it."""

import warnings
from typing import Any

import zarr

from tastore._array import blocks
from tastore._array.tensor_array import TensorArray


def to_zarr(ta: TensorArray) -> "zarr.Array[Any]":
    ta.flush()
    if not blocks.is_writable(ta) and not blocks.is_flushed(ta):
        warnings.warn(
            f"{ta.path} has changes that Zarr will not show, and a read-only handle cannot "
            'flush them. Flush its writer, or open it with mode="r+".',
            RuntimeWarning,
            stacklevel=3,
        )
    if (client := blocks.object_store(ta)) is not None:
        return zarr.open_array(zarr.storage.ObjectStore(client, read_only=True), mode="r")
    return zarr.open_array(ta.path, mode="r")
