"""An array's folder in an object store."""

import errno
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from tastore._folders.folder import FileFacts, Request
from tastore._folders.objects.bucket import Bucket
from tastore._format.manifest import ARRAY_LOG as LOG
from tastore._model.dtypes import Array
from tastore._model.indices import spans
from tastore._platform.pools import Pool

# It is there while an upload is under way, and after one that died. See `upload`.
CLAIM = ".tastore-upload"

_REQUEST_BYTES = 4 * 2**20  # Longer ranges are cut, since one connection is slow.
_GAP_BYTES = 128 * 2**10  # Fetching this much for nothing is cheaper than another request.
# The reader goes over a failed block element by element, and should not ask anew for each.
_MISSING_SECONDS = 1.0


@dataclass
class _Range:
    """One request, and the (offset, bytes) pairs that it fills."""

    name: str
    start: int
    stop: int
    targets: list[tuple[int, Array]]


class RemoteFolder:
    """Objects never change in place, so the log is downloaded once and never grows."""

    piece_bytes = 64 * 2**20
    map_pool = Pool(lambda: 512)  # Of about 270 KB each.

    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self.bucket = bucket
        self.prefix = prefix
        self.location = f"{bucket.root}/{prefix}".rstrip("/")
        self._versions: dict[str, str] = {}
        self._missing_until: dict[str, float] = {}

    def reopened(self) -> Self:
        return type(self)(self.bucket, self.prefix)

    def child(self, name: str) -> Self:
        return type(self)(self.bucket, self.key(name))

    def key(self, name: str) -> str:
        return f"{self.prefix}/{name}".lstrip("/")

    def perform(self, *calls: tuple[Any, ...]) -> list[Any]:
        return self.bucket.perform(self.location, calls)

    def read(self, name: str) -> bytes:
        return bytes(self.perform(("get", self.key(name)))[0][0])

    def read_each(self, names: Sequence[str]) -> list[bytes | None]:
        return [self.read(name) if self.exists(name) else None for name in names]

    def facts(self, name: str) -> FileFacts:
        return _facts(*self.perform(("head", self.key(name)))[0])

    def exists(self, name: str) -> bool:
        try:
            self.facts(name)
        except FileNotFoundError:
            return False
        return True

    def names(self, limit: int | None = None) -> list[str]:
        """List the objects, those in subfolders too; with a `limit`, at least that many."""
        (keys,) = self.perform(("list", self.prefix, limit))
        # A console shows an empty folder by an object that is named like it.
        return [key.removeprefix(self.key("")) for key in keys if key != self.prefix]

    def map(self, name: str, growing: bool = False) -> tuple[Array, FileFacts]:
        ((data, version),) = self.perform(("get", self.key(name)))
        self._versions[name] = version
        return np.frombuffer(data, np.uint8), _facts(len(data), version)

    def read_many(self, requests: Sequence[Request]) -> None:
        for name in {name for name, _, _ in requests}:
            # A log is read this way only to tell a damaged array from none, and an upload that
            # has got as far as the log is not an array yet.
            is_unfinished = name == LOG and self.exists(CLAIM)
            if is_unfinished or time.monotonic() < self._missing_until.get(self.key(name), 0):
                raise self._missing(name)
        ranges = list(_merged(requests))
        for wave in spans(np.array([one.stop - one.start for one in ranges]), self.piece_bytes):
            self._fetch(ranges[wave])

    def _fetch(self, ranges: list[_Range]) -> None:
        try:
            replies = self.perform(
                *(("get", self.key(one.name), (one.start, one.stop)) for one in ranges)
            )
        except FileNotFoundError as error:
            self._missing_until[error.filename] = time.monotonic() + _MISSING_SECONDS
            raise
        for one, (data, version) in zip(ranges, replies, strict=True):
            self._check_version(one.name, version)
            if len(data) < one.stop - one.start:
                raise EOFError(one.name)
            for offset, target in one.targets:
                target[:] = np.frombuffer(data, np.uint8, len(target), offset - one.start)

    def _check_version(self, name: str, version: str) -> None:
        """Refuse a later array's shard: parts of an element are read without their checksum."""
        if self._versions.setdefault(name, version) != version:
            # Replacing takes the log away first. If that is the same, the shard was restored.
            if self.perform(("head", self.key(LOG)))[0][1] != self._versions.get(LOG):
                raise self._missing(name)
            self._versions[name] = version

    def _missing(self, name: str) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, "No such object", self.key(name))


def _facts(size: int, version: str) -> FileFacts:
    return FileFacts(size, xxh3_64_intdigest(version.encode()))


def _merged(requests: Sequence[Request]) -> Iterator[_Range]:
    """Join neighbours and cut long ranges."""
    pieces = [
        (name, offset + at, np.frombuffer(buffer, np.uint8)[at : at + _REQUEST_BYTES])
        for name, offset, buffer in requests
        for at in range(0, buffer.nbytes, _REQUEST_BYTES)
    ]
    current: _Range | None = None
    for name, start, target in sorted(pieces, key=lambda piece: piece[:2]):
        stop = start + len(target)
        if current is not None and (
            name != current.name
            or start > current.stop + _GAP_BYTES
            or stop > current.start + _REQUEST_BYTES
        ):
            yield current
            current = None
        current = current or _Range(name, start, stop, [])
        current.stop = max(current.stop, stop)
        current.targets.append((start, target))
    if current is not None:
        yield current
