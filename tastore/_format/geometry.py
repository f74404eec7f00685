"""Where elements go: how many share a shard and a chunk, and the names of the files."""

import math

import numpy as np

from tastore._format.manifest import Manifest
from tastore._model.dtypes import Array, is_text
from tastore._model.entries import Entries, shapes_of
from tastore._model.shapes import PartialShape, Shape, is_full

INDEX_FOLDER = "index"
PAGE = 4096
ZARR_ENTRY_BYTES = 16

_HUGE_PAGE = 2 * 2**20
_SHARD_BYTES = 256 * 2**20
_CHUNK_BYTES = 64 * 2**10
_MAX_SLOTTED_PER_SHARD = 16384
_MAX_APPENDED_PER_SHARD = 4096


def _power_of_two_within(budget: int, nbytes: int, most: int) -> int:
    return min(most, 1 << max(0, (budget // max(1, nbytes)).bit_length() - 1))


def index_name(shard: int) -> str:
    return f"{INDEX_FOLDER}/{shard}.arrow"


class Geometry:
    """The sizes and places of a column's shards, which follow from its manifest and shape.

    A stacked array whose shape is not known yet has no values, and counts as of shape (0,).
    """

    def __init__(self, manifest: Manifest, element_shape: PartialShape) -> None:
        self.ragged = manifest.layout == "ragged"
        self.shape: Shape = ()  # Of one item of the Zarr array.
        if not self.ragged:
            self.shape = element_shape if is_full(element_shape) else (0,)
        self.is_settled = self.ragged or is_full(element_shape)
        self.itemsize = manifest.dtype.itemsize
        self.nbytes = math.prod(self.shape) * manifest.dtype.itemsize
        # Stored bytes are the array's own bytes.
        self.raw = manifest.compression is None and not is_text(manifest.dtype)
        # Each element has a slot at a fixed offset; otherwise it is appended to its shard.
        self.slotted = self.raw and not self.ragged
        most = _MAX_SLOTTED_PER_SHARD if self.slotted else _MAX_APPENDED_PER_SHARD
        self.per_shard = _power_of_two_within(_SHARD_BYTES, self.nbytes, most)
        self.per_chunk = (
            _power_of_two_within(_CHUNK_BYTES, self.nbytes, most) if self.slotted else 1
        )
        self.chunks_per_shard = self.per_shard // self.per_chunk
        # Large slots that are aligned get large pages in the page cache, which fault less often.
        alignment = max(PAGE, _power_of_two_within(self.nbytes * self.slotted, 1, _HUGE_PAGE))
        self.data_start = -(-self.chunks_per_shard * ZARR_ENTRY_BYTES // alignment) * alignment
        # An uncompressed ragged value follows the 8 bytes that make it a vlen-bytes chunk.
        self.prefix_bytes = 8 if self.ragged and manifest.compression is None else 0
        self._suffix = ".0" * len(self.shape)

    def shard_name(self, shard: int) -> str:
        return f"c.{shard}{self._suffix}"

    def shard_indices(self, shard: int) -> Array:
        return np.arange(shard * self.per_shard, (shard + 1) * self.per_shard)

    def shapes(self, entries: Entries) -> list[Shape]:
        return shapes_of(entries) if self.ragged else [self.shape] * len(entries)

    def ranks_and_dims(self, entries: Entries) -> tuple[Array, Array]:
        """Return each element's rank, and a row of dimensions of which so many count."""
        if self.ragged:
            return entries["ndim"].astype(np.int64), entries["shape"]
        dims = np.broadcast_to(np.array(self.shape, np.int64), (len(entries), len(self.shape)))
        return np.full(len(entries), len(self.shape)), dims

    def lengths(self, entries: Entries) -> Array:
        """Return the first dimension of each element."""
        return self.ranks_and_dims(entries)[1][:, 0].astype(np.int64)

    def item_counts(self, entries: Entries) -> Array:
        """Return how many numbers or strings each element has room for."""
        if not self.ragged:
            return np.full(len(entries), math.prod(self.shape))
        in_use = np.arange(entries["shape"].shape[1]) < entries["ndim"][:, None]
        return np.asarray(np.where(in_use, entries["shape"], 1).prod(axis=1, dtype=np.int64))

    def places_in(self, out: Array, entries: Entries, padded: bool) -> list[Array]:
        """Cut out a flat view for each element: end to end, or at the start of each item."""
        counts, items = self.item_counts(entries), out.reshape(-1)
        starts = np.arange(len(entries)) * out[:1].size if padded else counts.cumsum() - counts
        return [items[at : at + n] for at, n in zip(starts.tolist(), counts.tolist(), strict=True)]

    def bytes_in_memory(self, entries: Entries) -> Array:
        """Return each element's size. `nbytes` alone misses zeros, and the overhead of text."""
        return np.asarray(np.maximum(entries["nbytes"], self.item_counts(entries) * self.itemsize))
