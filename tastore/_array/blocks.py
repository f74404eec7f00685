"""What exports, the frameworks and the command line need beyond the public classes.

Values are read in blocks of bounded size, and no mapped page of them stays resident.
"""

import functools
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from tastore._array import indexing, opening, stored, streaming
from tastore._array.handle import Handle
from tastore._array.indexing import selects_many, split_key
from tastore._array.records.records import Records
from tastore._array.tensor_array import TensorArray, _reopen
from tastore._engine.view import View
from tastore._folders.folder import Folder
from tastore._folders.objects.folder import RemoteFolder
from tastore._kernel import DESCRIPTION as KERNEL_DESCRIPTION
from tastore._model.dtypes import Array
from tastore._model.entries import WRITTEN, ZERO, has_value
from tastore._model.indices import Block, Indices
from tastore._platform.system import drop_pages
from tastore._publish.lifecycle import is_array

__all__ = [
    "KERNEL_DESCRIPTION",
    "Descriptions",
    "Records",
    "Stored",
    "compression_of",
    "describe",
    "disk_bytes",
    "drop_pages",
    "is_array",
    "is_flushed",
    "is_writable",
    "name_of",
    "object_store",
    "occupied_shards",
    "open_stored",
    "read_block",
    "read_element",
    "read_present",
    "reads_clear",
    "reopener",
    "resolve",
    "selects_many",
    "shard_length",
    "split_key",
]

Stored = TensorArray | Records


class Descriptions(NamedTuple):
    """What the index says of some elements, with one item for each."""

    states: Array
    ranks: Array  # This and `dims` mean nothing for an unwritten or damaged element.
    dims: Array  # Two axes; only the first `ranks[k]` numbers of item k count.
    nbytes: Array  # 0 unless written.
    stored_bytes: Array  # After compression.

    @property
    def has_value(self) -> Array:
        return np.asarray((self.states == WRITTEN) | (self.states == ZERO))


def open_stored(path: str) -> Stored:
    """Open an array, records or a field, read-only."""
    return stored.either_kind(opening.open_stored(path, "r"))


def name_of(ta: Stored) -> str:
    """Return what messages call it."""
    return ta._handle.where


def is_writable(ta: Stored) -> bool:
    return ta._handle.writable


def reads_clear(ta: TensorArray) -> bool:
    """Tell whether `read` through this handle clears the element."""
    return ta._handle.clears


def resolve(ta: TensorArray, key: Any) -> Indices:
    """Turn a slice, a mask or indices that may count from the end into plain indices."""
    return indexing.resolve(name_of(ta), indexing.as_key(name_of(ta), key), len(ta))


def read_element(ta: TensorArray, index: int) -> Array:
    """Return ``ta[index]``."""
    return ta._handle.read(lambda view: indexing.one(view, ta._handle, index, mapped=False))


def read_block(ta: TensorArray, indices: Indices) -> Block:
    """Return ``ta[indices]``."""
    return streaming.read_block(ta._handle, indices)


def read_present(arrays: Collection[TensorArray], indices: Array) -> list[tuple[Array, Block]]:
    """Read an array, or fields of the same records, from one commit.

    Return for each a mask of the elements that have a value, and those values.
    """
    handles = [ta._handle for ta in arrays]

    def read(view: View, handle: Handle) -> tuple[Array, Block]:
        present = has_value(view.entries(indices))
        return present, indexing.many(view, handle, indices[present], streaming=True)

    return handles[0].read(lambda view: [read(view.of(one.number), one) for one in handles])


def describe(ta: TensorArray, indices: Array, lenient: bool = False) -> Descriptions:
    """Read no values. If `lenient`, a damaged entry is the state DAMAGED and not an error."""

    def read(view: View) -> Descriptions:
        entries = view.entries(indices, lenient)
        ranks, dims = view.geometry.ranks_and_dims(entries)
        return Descriptions(entries["state"], ranks, dims, entries["nbytes"], entries["length"])

    return ta._handle.read(read)


def shard_length(ta: TensorArray) -> int:
    """Count the elements of a whole shard. It is a power of two."""
    return ta._handle.current().geometry.per_shard


def occupied_shards(ta: TensorArray, limit: int | None = None) -> list[range] | None:
    """Return the indices of each shard that is not all unwritten, or None if over `limit` are."""

    def find(view: View) -> list[range] | None:
        step = view.geometry.per_shard
        zeros = sum(stop - first for first, stop in view.column.manifest.zero_runs)
        if limit is not None and max(view.column.listed_count, zeros // step) > limit:
            return None  # Without listing them.
        starts = [shard * step for shard in view.occupied_shards()]
        if limit is not None and len(starts) > limit:
            return None
        return [range(start, min(view.size, start + step)) for start in starts]

    return ta._handle.read(find)


def compression_of(ta: TensorArray) -> str | None:
    return ta._handle.manifest.compression


def is_flushed(ta: Stored) -> bool:
    """Tell whether stock Zarr readers see every change."""
    return ta._handle.current().is_flushed


def disk_bytes(ta: Stored) -> int:
    """Count what the files really take, gradients included: a hole in a shard takes nothing."""
    folder = _folder(ta)
    if isinstance(folder, RemoteFolder):
        replies = folder.perform(*(("head", folder.key(name)) for name in folder.names()))
        return sum(size for size, _ in replies)
    total = 0
    for entry in Path(folder.location).rglob("*"):
        with suppress(FileNotFoundError):  # A writer has renamed it since.
            total += 512 * entry.lstat().st_blocks if entry.is_file() else 0
    return total


def object_store(ta: Stored) -> Any:
    """Return an obstore client whose root is the array, or None if that is on a local disk."""
    folder = _folder(ta)
    if not isinstance(folder, RemoteFolder):
        return None
    return folder.bucket.obstore_client(folder.location, quote(folder.prefix))


def _folder(ta: Stored) -> Folder:
    handle = ta._handle
    return handle.store.folder if isinstance(ta, Records) else handle.current().column.folder


def reopener(ta: TensorArray) -> Callable[[], TensorArray]:
    """Return a function that pickles, and opens this very array read-only."""
    handle = ta._handle
    return functools.partial(_reopen, handle.location, "r", handle.storage_options, handle.uuid)
