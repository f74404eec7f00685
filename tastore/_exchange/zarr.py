"""An array as stock Zarr sees it."""

import warnings
from typing import Any
from urllib.parse import quote

import zarr

from tastore._array.tensor_array import TensorArray
from tastore._folders.objects.folder import RemoteFolder


def to_zarr(ta: TensorArray) -> "zarr.Array[Any]":
    ta.flush()
    folder = ta._handle.store.folder
    if not ta._handle.writable and not ta._handle.store.current().is_flushed():
        warnings.warn(
            f"{folder.location} has changes that Zarr will not show, and a read-only handle cannot "
            'flush them. Flush its writer, or open it with mode="r+".',
            RuntimeWarning,
            stacklevel=3,
        )
    if isinstance(folder, RemoteFolder):
        client = folder.bucket.obstore_client(folder.location, quote(folder.prefix))
        return zarr.open_array(zarr.storage.ObjectStore(client, read_only=True), mode="r")
    return zarr.open_array(ta.path, mode="r")
