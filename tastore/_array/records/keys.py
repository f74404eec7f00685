"""Finding records by their key.

No file lists the keys: the key field's index already holds a hash of each. A table of those hashes
is built at first use and kept current from the log, and each hit is confirmed by reading the key.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from tastore._array import indexing
from tastore._array.handle import Handle
from tastore._engine.view import View
from tastore._format.codec import VLEN_PREFIX
from tastore._model.casting import convert
from tastore._model.dtypes import Array, DType
from tastore._model.entries import DAMAGED, WRITTEN, Entries
from tastore._model.errors import AlreadyWrittenError, ShapeError
from tastore._model.indices import BLOCK_ELEMENTS, index_blocks

Key = str | bytes | int

_INDEX_BITS = 31  # A word of the table is the top of a hash, with an index below it.
_INDEX_MASK = 2**_INDEX_BITS - 1
_LEAST_RECENT = 2**16
_WORDS_IN_A_BUCKET = 4


class _Table:
    """A table from the hash of a key to the records that may have it.

    It only gains candidates, so threads can share it.
    """

    def __init__(self, view: View) -> None:
        self.damaged: set[int] = set()
        words, count = np.empty(view.most_written(), np.uint64), 0
        for entries in view.scan(lenient=True):
            found = self._words(entries)
            words = words if count + len(found) <= len(words) else np.append(words[:count], found)
            words[count : (count := count + len(found))] = found
        words[:count].sort()
        self._sorted = words[:count].data
        # Hashes are spread evenly, so their first bits say nearly where a word is.
        bits = max(1, (count // _WORDS_IN_A_BUCKET).bit_length())
        self._shift = 64 - bits
        starts = words[:count].searchsorted(np.arange(2**bits, dtype=np.uint64) << self._shift)
        self._bucket_starts = np.append(starts, count).astype(np.uint32).data
        self._recent: dict[int, set[int]] = {}
        self._room = max(_LEAST_RECENT, count // 8)
        self.view = view

    def follow(self, view: View) -> bool:
        """Take in what has changed, unless building a new table is the better way."""
        changes = view.changes_since(self.view)
        if changes is None or len(self._recent) + len(changes[0]) + len(changes[1]) > self._room:
            return False
        for block in (block for indices in changes for block in index_blocks(indices)):
            for word in self._words(view.entries(block, lenient=True)).tolist():
                self._recent.setdefault(word >> _INDEX_BITS, set()).add(word & _INDEX_MASK)
        self.view = view
        return True

    def candidates(self, checksum: int) -> list[int]:
        top, bucket, starts = checksum >> _INDEX_BITS, checksum >> self._shift, self._bucket_starts
        found = list(self._recent[top]) if top in self._recent else []
        for word in self._sorted[starts[bucket] : starts[bucket + 1]]:
            if word >> _INDEX_BITS == top:
                found.append(word & _INDEX_MASK)
        return found

    def _words(self, entries: Entries) -> Array:
        states, indices = entries["state"], entries["index"]
        self.damaged.update(indices[states == DAMAGED].tolist())
        words = entries["checksum"] & ~np.uint64(_INDEX_MASK) | indices.astype(np.uint64)
        return np.asarray(words[states == WRITTEN])


class Keys:
    """The lookup of records by key. `handle` is on the key field."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self._type = {"T": str, "O": bytes}.get(handle.manifest.dtype.kind)
        self._stored = _encoder(dtype := handle.manifest.dtype)
        self._integers = (
            range(0) if self._type else range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
        )

    def as_key(self, given: Any) -> Key:
        """Return a key as it reads back. Raises InvalidArgumentError if it does not fit."""
        if type(given) is self._type and (self._type is bytes or given.isascii()):
            return given
        if type(given) is int and given in self._integers:
            return given
        value = convert(given, self.handle.manifest.dtype, self.handle.where)
        if value.ndim:
            raise ShapeError(f"A key of {self.handle.where} is one value, got shape {value.shape}.")
        return value.item()  # type: ignore[no-any-return]

    def known_candidates(self, view: View, key: Key) -> list[int]:
        """Return indices that may have this key, or none if the table is not up to date."""
        table: _Table | None = self.handle.memory.get(_Table)
        if table is None or table.view.point is not view.point:
            return []
        return table.candidates(xxh3_64_intdigest(self._stored(key)))

    def find_one(self, view: View, key: Key) -> int | None:
        table, field = self._table(view), view.of(self.handle.number)
        for index in table.candidates(xxh3_64_intdigest(self._stored(key))):
            if (found := field.read(index)) is None:  # Cleared since, damaged or remote.
                break
            if found.item() == key:
                return index
        else:
            if not table.damaged:
                return None
        (index,) = self.find(view, [key]).tolist()
        return None if index < 0 else index

    def find(self, view: View, keys: Sequence[Key], ignored: Collection[int] = ()) -> Array:
        """Return the index of each key among the records that are not `ignored`, or -1."""
        table, view = self._table(view), view.of(self.handle.number)
        result = np.full(len(keys), -1)
        for start in range(0, len(keys), BLOCK_ELEMENTS):
            hits = [
                (at, index)
                for at, key in enumerate(keys[start : start + BLOCK_ELEMENTS], start)
                for index in table.candidates(xxh3_64_intdigest(self._stored(key)))
                if index not in ignored
            ]
            positions, indices = np.array(hits, np.int64).reshape(-1, 2).T.copy()
            is_written = view.entries(indices)["state"] == WRITTEN
            positions, indices = positions[is_written], indices[is_written]
            stored = np.asarray(indexing.many(view, self.handle, indices)).tolist()
            is_right = [keys[at] == key for at, key in zip(positions.tolist(), stored, strict=True)]
            result[positions[is_right]] = indices[is_right]
        if table.damaged and (result < 0).any():  # A damaged entry may be the one with the key.
            view.entries(np.array([i for i in list(table.damaged) if i not in ignored], np.int64))
        return result

    def check_unique(self, view: View, keys: Sequence[Key], replaced: Iterable[int]) -> None:
        """Refuse keys that repeat, or that a record has which is not among those `replaced`."""
        where = self.handle.where
        if len(set(keys)) < len(keys):
            ((repeated, _),) = Counter(keys).most_common(1)
            raise AlreadyWrittenError(
                f"Cannot write {where}: the key {repeated!r:.200} comes twice."
            )
        ignored = set(replaced)
        if len(keys) == 1 and not ignored and self.find_one(view, keys[0]) is None:
            return
        holders = self.find(view, keys, ignored)
        for at in np.flatnonzero(holders >= 0)[:1]:
            raise AlreadyWrittenError(
                f"Cannot write {where}: record {holders[at]} already has the key "
                f"{keys[at]!r:.200}. To overwrite it, assign to by_key[key]; missing_keys tells "
                "which keys are new."
            )

    def _table(self, view: View) -> _Table:
        table: _Table | None = self.handle.memory.get(_Table)
        if table is None or table.view.point is not view.point:
            view = view.of(self.handle.number)
            if table is None or not table.follow(view):
                table = self.handle.memory[_Table] = _Table(view)
        return table


def _encoder(dtype: DType) -> Callable[[Any], bytes]:
    """Return the function that gives a key's stored bytes."""
    if dtype.kind == "T":
        return lambda key: VLEN_PREFIX.pack(1, len(data := key.encode())) + data
    if dtype.kind == "O":
        return lambda key: VLEN_PREFIX.pack(1, len(key)) + key
    return lambda key: key.to_bytes(dtype.itemsize, "little", signed=dtype.kind == "i")
