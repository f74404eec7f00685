"""Reading values, given their rows. No value leaves here without passing its checksum."""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from tastore._engine.shard_maps import ShardMaps
from tastore._folders.folder import Folder, Request
from tastore._format.codec import Codec
from tastore._format.geometry import Geometry
from tastore._format.log import LOG
from tastore._format.manifest import Manifest
from tastore._model.dtypes import Array, zero_of
from tastore._model.errors import CorruptionError, damage, storage_error
from tastore._model.rows import (
    CHECKSUM,
    DIMS,
    INDEX,
    LENGTH,
    NDIM,
    OFFSET,
    STATE,
    WRITTEN,
    Row,
)
from tastore._model.shapes import Shape


class Reader:
    """A row's offset is a position in its shard or, if negative, minus a position in the log."""

    def __init__(
        self, folder: Folder, manifest: Manifest, geometry: Geometry, log: Array, shard_count: int
    ) -> None:
        self.codec = Codec(manifest)
        self._folder = folder
        self._dtype = manifest.dtype
        self._geometry = geometry
        self._log = log
        self._maps = ShardMaps(folder, geometry, shard_count)
        self._windows = self._maps.windows

    def shape(self, row: Row) -> Shape:
        return row[DIMS : DIMS + row[NDIM]] if self._geometry.ragged else self._geometry.shape

    def read(self, row: Row) -> Array:
        """Return a fresh copy of one element, or zeros if it has only a shape."""
        geometry = self._geometry
        shape = row[DIMS : DIMS + row[NDIM]] if geometry.ragged else geometry.shape
        window = self._windows.get(row[INDEX] // geometry.per_shard)
        offset, end = row[OFFSET], row[OFFSET] + row[LENGTH]
        if window is not None and geometry.raw and 0 < offset < end <= len(window):
            value = np.ndarray(shape, self._dtype, window, offset).copy()
            if xxh3_64_intdigest(value) == row[CHECKSUM]:  # type: ignore[arg-type]
                return value
        value = np.empty(shape, self._dtype)
        self.read_into(row, value, mapped=True)
        return value

    def read_unmapped(self, row: Row) -> Array:
        value = np.empty(self.shape(row), self._dtype)
        self.read_into(row, value)
        return value

    def read_into(self, row: Row, target: Array, mapped: bool = False) -> None:
        """Fill `target` with one element, or with zeros if it has no value: the plain way."""
        if row[STATE] != WRITTEN:
            target[...] = zero_of(self._dtype)
        elif self._geometry.raw:
            self._read_checked(row, target, mapped)
        else:
            self.codec.decode(self.stored_bytes(row, mapped), target)

    def stored_bytes(self, row: Row, mapped: bool = False) -> Array:
        stored = np.empty(row[LENGTH], np.uint8)
        self._read_checked(row, stored, mapped)
        return stored

    def view(self, row: Row) -> Array:
        """Return one written element, read-only, and without a copy if it is stored as it is."""
        value = None
        if self._geometry.raw and row[LENGTH]:
            offset, shard = row[OFFSET], row[INDEX] // self._geometry.per_shard
            try:
                end = offset + row[LENGTH]
                data = self._log if offset < 0 else self._maps.for_viewing(shard, end)
            except (EOFError, OSError) as error:
                raise self._failure(row, error) from None
            if data is not None:
                value = np.ndarray(self.shape(row), self._dtype, data, abs(offset))
                self._check(row, value)
        if value is None:
            value = self.read(row)
        value.flags.writeable = False
        return value

    def read_parts(self, parts: Sequence[tuple[Row, int, Array]]) -> None:
        """Fill buffers from offsets within raw elements, which the caller has already checked."""
        try:
            self._fetch(parts, mapped=False)
        except (EOFError, OSError) as error:
            for row, _, _ in parts:
                self.stored_bytes(row)
            raise self._failure(parts[0][0], error) from None

    def _fetch(self, parts: Sequence[tuple[Row, int, Array]], mapped: bool) -> None:
        requests: list[Request] = []
        for row, skip, buffer in parts:
            shard, offset = row[INDEX] // self._geometry.per_shard, abs(row[OFFSET]) + skip
            data = None
            if row[OFFSET] < 0:
                data = self._log
            elif mapped:
                data = self._maps.for_reading(shard, offset + buffer.nbytes)
            if data is None:
                requests.append((self._geometry.shard_name(shard), offset, buffer))
            else:
                buffer[...] = np.ndarray(buffer.shape, buffer.dtype, data, offset)
        self._folder.read_many(requests)

    def _read_checked(self, row: Row, buffer: Array, mapped: bool) -> None:
        if row[LENGTH]:
            try:
                self._fetch([(row, 0, buffer)], mapped)
            except (EOFError, OSError) as error:
                raise self._failure(row, error) from None
            self._check(row, buffer)

    def _check(self, row: Row, stored: Array) -> None:
        if xxh3_64_intdigest(stored) != row[CHECKSUM]:  # type: ignore[arg-type]
            raise self._damage(row, "holds bytes that fail their checksum")

    def _failure(self, row: Row, error: EOFError | OSError) -> OSError:
        if isinstance(error, EOFError):
            return self._damage(row, "is cut short")
        if isinstance(error, FileNotFoundError):
            return self._damage(row, "is missing")
        return storage_error(error, self._folder.location)

    def _damage(self, row: Row, problem: str) -> CorruptionError:
        shard = row[INDEX] // self._geometry.per_shard
        file = LOG if row[OFFSET] < 0 else self._geometry.shard_name(shard)
        return damage(self._folder.location, file, problem, row[INDEX])
