"""Records as a mapping from their keys."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from tastore._array import indexing, inspection, streaming
from tastore._array.records import writing
from tastore._array.records.columns import Columns, Record
from tastore._array.records.keys import Key, Keys
from tastore._array.writing import clear
from tastore._engine.view import View
from tastore._model.entries import WRITTEN
from tastore._model.errors import InvalidArgumentError, MissingKeyError


def missing_key(where: str, key: Any) -> MissingKeyError:
    return MissingKeyError(f"No record of {where} has the key {key!r:.200}.")


class ByKey(MutableMapping[Any, Record]):
    """A live mapping from key to record. Each change is one commit.

    Setting appends or replaces, and deleting clears. A key that is absent raises a KeyError.
    """

    def __init__(self, columns: Columns, keys: Keys) -> None:
        self._columns, self._keys, self._handle = columns, keys, columns.handle
        self._name = str(columns.manifest.key)

    def __getitem__(self, key: Any) -> Record:
        store, columns, key = self._handle.store, self._columns, self._known(key)
        view = store.current()
        for index in self._keys.known_candidates(view, key):
            record = view.read_record(columns.names, index)
            if record is not None and record.get(self._name) == key:
                return record
        return store.read(lambda view: columns.one(view, self._index(view, key)))

    def __contains__(self, key: Any) -> bool:
        try:
            key = self._known(key)
        except KeyError:
            return False
        return self._handle.store.read(lambda view: self._keys.find_one(view, key)) is not None

    def __setitem__(self, key: Any, record: Record) -> None:
        self._set(key, record, replacing=True)

    def _set(self, key: Any, record: Any, replacing: bool) -> None:
        store, columns = self._handle.writable_store, self._columns
        key, name = self._keys.as_key(key), self._name
        if isinstance(record, Mapping):
            if name in record and (other := self._keys.as_key(record[name])) != key:
                raise InvalidArgumentError(
                    f"Cannot set the key {key!r:.200} of {columns.where}: the record's field "
                    f"{name!r} says {other!r:.200}. Leave that field out."
                )
            record = {**record, name: key}
        arrays = writing.as_record(columns, record, may_lack=True)

        def put(view: View) -> None:
            index = self._keys.find_one(view, key)
            if index is not None and not replacing:
                return
            is_enough = index is not None or len(arrays) == len(columns.fields)
            given = arrays if is_enough else writing.as_record(columns, arrays)
            writing.put_one(view, columns, index, given, replacing=True, is_key_checked=True)

        store.change(put)

    def __delitem__(self, key: Any) -> None:
        store, key = self._handle.writable_store, self._known(key)
        store.change_to_free(lambda view: self._clear(view, key))

    def pop(self, key: Any, *default: Any) -> Any:
        """Read and delete in one step, so that only one of several processes gets the record."""

        def take(view: View) -> Record:
            record = self._columns.one(view, self._index(view, known))
            self._clear(view, known)
            return record

        try:
            store, known = self._handle.writable_store, self._known(key)
            return store.change_to_free(take)
        except MissingKeyError:
            if not default:
                raise
            return default[0]

    def setdefault(self, key: Any, default: Any = None) -> Record:
        """Of several processes that offer a record for one key, all get the first one's."""
        if key not in self:
            self._set(key, default, replacing=False)
        return self[key]

    def clear(self) -> None:
        store, where = self._handle.writable_store, self._columns.where
        store.change_to_free(lambda view: clear(view, where, inspection.written(view)))

    def __iter__(self) -> Iterator[Key]:
        handle = self._keys.handle

        def read(view: View) -> list[Key]:
            written = block[view.entries(block)["state"] == WRITTEN]
            return list(np.asarray(indexing.many(view, handle, written, streaming=True)).tolist())

        for block in streaming.bounded_blocks([handle], range(handle.current().size)):  # noqa: B007
            yield from handle.read(read)

    def __len__(self) -> int:
        return self._keys.handle.read(
            lambda view: sum(int((entries["state"] == WRITTEN).sum()) for entries in view.scan())
        )

    def __repr__(self) -> str:
        return f"<the records of {self._columns.where!r} by {self._columns.manifest.key!r}>"

    def _known(self, key: Any) -> Key:
        try:
            return self._keys.as_key(key)
        except InvalidArgumentError as error:
            raise MissingKeyError(f"{missing_key(self._columns.where, key)} {error}") from None

    def _index(self, view: View, key: Key) -> int:
        if (index := self._keys.find_one(view, key)) is None:
            raise missing_key(self._columns.where, key)
        return index

    def _clear(self, view: View, key: Key) -> None:
        clear(view, self._columns.where, np.array([self._index(view, key)]))
