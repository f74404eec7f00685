"""An array as a lazy Dask collection."""

import uuid
from typing import Any

import numpy as np

from tastore._array.handle import Handle
from tastore._array.opening import open_stored
from tastore._array.streaming import read_block
from tastore._array.tensor_array import TensorArray
from tastore._engine.snapshot import Snapshot
from tastore._model.dtypes import Array, is_text
from tastore._model.errors import ShapeError
from tastore._model.extras import require
from tastore._model.rows import WRITTEN, Block
from tastore._model.shapes import Shape, is_full

_ROW_BYTES = 64  # About what reading an element takes in memory, however small it is.


class _Elements:
    """What tasks read from: a read-only handle of its own, opened where the task runs."""

    def __init__(self, handle: Handle, shape: Shape) -> None:
        self.shape, self.ndim, self.dtype = shape, len(shape), handle.manifest.dtype
        self._address = handle.location, "r", handle.storage_options, handle.manifest.uuid
        self._token = uuid.uuid4().hex  # Not the array's: its elements may have been replaced.
        self._handle: Handle | None = None
        self._scratch = handle.scratch  # Keeps a temporary array for as long as the collection.

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_handle": None, "_scratch": None}

    def __dask_tokenize__(self) -> str:
        return self._token

    def read(self, indices: range) -> Block:
        self._handle = self._handle or open_stored(*self._address)
        return read_block(self._handle, indices)

    def __getitem__(self, key: Any) -> Array:
        """Dask asks for a chunk, or for a part of one where it has folded a slice into that."""
        first, *rest = key if isinstance(key, tuple) else (key,)
        chosen = range(self.shape[0])[first]
        if isinstance(chosen, range):
            return np.asarray(self.read(chosen))[:, *rest]
        return np.asarray(self.read(range(chosen, chosen + 1)))[0, *rest, ...]


def to_dask(ta: TensorArray) -> Any:
    is_ragged = ta.layout == "ragged"
    collections = require("dask.bag" if is_ragged else "dask.array", "dask")
    handle = ta._handle
    size, step = handle.store.read(lambda snapshot: (snapshot.size, _elements_per_task(snapshot)))
    if is_ragged:
        parts = [range(at, min(size, at + step)) for at in range(0, size or 1, step)]
        bag = collections.from_sequence(parts, partition_size=1)
        return bag.map_partitions(_read_partition, _Elements(handle, (size,)))
    shape = ta.element_shape
    if not is_full(shape):
        if size:
            raise ShapeError(
                f"Cannot make a Dask array of {handle.where}: nothing has been written, so its "
                f"element shape is still {shape}. Write an element first."
            )
        shape = ()
    if not size or 0 in shape:
        return collections.empty((size, *shape), dtype=ta.dtype, chunks=-1)
    elements = _Elements(handle, (size, *shape))
    return collections.from_array(
        elements,
        chunks=(step, *shape),
        name=f"tastore-{elements.__dask_tokenize__()}",
        asarray=False,
        fancy=False,
        meta=np.empty((0,) * elements.ndim, ta.dtype),
        inline_array=True,
    )


def _read_partition(parts: Any, elements: _Elements) -> Block:
    (indices,) = parts
    return elements.read(indices)


def _elements_per_task(snapshot: Snapshot) -> int:
    """Fill Dask's chunk size. A power of two lines up with the shards."""
    from dask import config, utils

    budget = utils.parse_bytes(config.get("array.chunk-size", "128MiB"))
    nbytes, most = snapshot.geometry.nbytes, budget
    if snapshot.geometry.ragged or is_text(snapshot.manifest.dtype):
        # Sizes vary, and finding them all would not be lazy: the first shard stands for the rest.
        most = snapshot.per_shard
        for rows in snapshot.scan(lenient=True):
            written = rows["nbytes"][rows["state"] == WRITTEN]
            nbytes = int(written.mean()) if len(written) else 0
            break
    fitting = max(1, budget // max(nbytes, _ROW_BYTES))
    return min(most, 1 << (fitting.bit_length() - 1))
