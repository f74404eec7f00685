"""Elements as the bytes of Zarr chunks, and back."""

import struct

import numpy as np

from tastore._format.manifest import Manifest
from tastore._model.dtypes import Array, is_text
from tastore._platform.system import Buffer

COMPRESSIONS = (None, "zstd", "blosc")
ZSTD_LEVEL = 3
BLOSC_NAME, BLOSC_LEVEL = "lz4", 5

VLEN_PREFIX = struct.Struct("<II")  # A vlen-bytes chunk of one item: the count, then its length.


class Codec:
    def __init__(self, manifest: Manifest) -> None:
        self._dtype = manifest.dtype
        self._text = is_text(manifest.dtype)
        self._ragged = manifest.layout == "ragged"
        self._compression = manifest.compression
        if self._text or self._compression:
            import numcodecs  # Slow to import, and most arrays never need it.

            self._vlen = numcodecs.VLenUTF8() if self._dtype.kind == "T" else numcodecs.VLenBytes()
            self._compressor = (
                numcodecs.Zstd(ZSTD_LEVEL)
                if self._compression == "zstd"
                else numcodecs.Blosc(BLOSC_NAME, BLOSC_LEVEL, numcodecs.Blosc.SHUFFLE)
            )

    def encode(self, value: Array) -> tuple[Buffer, int]:
        """Return the bytes to store for a C-ordered value, and the size of its contents."""
        if value.size == 0:
            return b"", 0
        if self._text:
            data = self._vlen.encode(value.astype(object).reshape(-1))
            nbytes = len(data) - 4 * (value.size + 1)
        else:
            data, nbytes = np.frombuffer(value, np.uint8), value.nbytes
        if self._compression is None:
            return data, nbytes
        if self._ragged:
            data = b"".join((VLEN_PREFIX.pack(1, len(data)), data))
        if not self._text:
            # Blosc shuffles by the item size of what it is given.
            data = np.frombuffer(data, f"u{min(8, self._dtype.itemsize)}")
        return self._compressor.encode(data), nbytes

    def decode(self, stored: Buffer, target: Array) -> None:
        """Fill the C-ordered `target` from stored bytes that have passed their checksum."""
        if target.size == 0:
            return
        if self._compression is not None:
            if not self._ragged and not self._text:
                self._compressor.decode(stored, np.frombuffer(target, np.uint8))
                return
            stored = np.frombuffer(self._compressor.decode(stored), np.uint8)
            stored = stored[VLEN_PREFIX.size :] if self._ragged else stored
        items = self._vlen.decode(stored) if self._text else np.frombuffer(stored, self._dtype)
        target[...] = items.reshape(target.shape)
