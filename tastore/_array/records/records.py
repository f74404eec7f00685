"""The public class of records. Each method checks its arguments and hands over to an op."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

import numpy as np

from tastore._array import indexing, inspection, opening, row_batches, streaming
from tastore._array.attrs import Attrs
from tastore._array.handle import Handle
from tastore._array.records import writing
from tastore._array.records.by_key import ByKey, missing_key
from tastore._array.records.columns import Columns, Record
from tastore._array.records.keys import Key, Keys
from tastore._array.tensor_array import TensorArray
from tastore._array.writing import clear
from tastore._engine.store import Store
from tastore._engine.view import View
from tastore._model.dtypes import Array
from tastore._model.errors import DTypeError, InvalidArgumentError, TensorArrayError
from tastore._model.fields import Field
from tastore._model.indices import Indices
from tastore._model.locations import StorageOptions, public_path
from tastore._rules.arguments import as_indices, as_int, as_one_or_more

if TYPE_CHECKING:
    import pyarrow as pa
    import zarr


class Records:
    """A numbered list of records on disk. Each has the same named fields.

    A record is written in one commit and read from one, so its fields never disagree, whoever
    writes and whatever dies. `tastore.records.create` and `open` give these.

    A refused op raises `InvalidArgumentError` and changes nothing; damaged files raise
    `CorruptionError`. Reading an unwritten or cleared record raises `UnwrittenError` or
    `ClearedError`, and an index outside the records `OutOfRangeError`.
    """

    _columns: Columns
    _handle: Handle
    _arrays: dict[str, TensorArray]
    _by_key: ByKey | None

    def __init__(self) -> None:
        raise DTypeError("Make records with tastore.records.create or tastore.records.open.")

    @classmethod
    def _of(cls, handle: Handle, names: tuple[str, ...] | None = None) -> Self:
        records = cls.__new__(cls)
        records._handle, records._arrays = handle, {}
        records._columns = columns = Columns(handle, names)
        records._by_key = ByKey(columns, columns.keys) if columns.keys else None
        return records

    # What the records are

    @property
    def fields(self) -> dict[str, Field]:
        """Each field by its name, in order."""
        return {name: self._columns.manifest.fields[name] for name in self._columns.fields}

    @property
    def key(self) -> str | None:
        """The name of the field whose values are unique, if there is one."""
        return self._columns.manifest.key

    @property
    def capacity(self) -> int | None:
        """The most records that a ring holds; None if these are no ring."""
        return self._columns.manifest.capacity

    @property
    def appended(self) -> int:
        """How many records a ring has ever been given. Elsewhere it is the length."""
        view = self._handle.current()
        return view.appended if self.capacity else view.size

    @property
    def path(self) -> Path | str:
        """The folder, as an absolute `Path`, or its URL."""
        return public_path(self._handle.location)

    @property
    def version(self) -> int | None:
        """The version of a link that this handle reads, from 1; None if this is no link."""
        return self._handle.version

    @property
    def parts(self) -> list[Path | str] | None:
        """The paths of a link's parts, in the order of their arrival; None if this is no link."""
        return self._handle.parts()

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """The user's JSON-like metadata. Setting a key saves it at once."""
        return Attrs(self._handle)

    @property
    def nbytes(self) -> int:
        """The size of all written values before compression. It reads the whole index."""
        numbers = [field.number for field in self._columns.fields.values()]
        return self._handle.read(
            lambda view: sum(inspection.total_nbytes(view.of(n)) for n in numbers)
        )

    def __len__(self) -> int:
        return self._handle.store.current().size

    # Writing

    def append(self, record: Mapping[str, Any]) -> int:
        """Write a new last record, and return its index or, in a ring, its count.

        Raises
        ------
        AlreadyWrittenError
            If another record has its key.
        InvalidArgumentError
            If a field is missing or unknown, or its value does not fit.
        """
        index = self._handle.write_quickly(None, record, False)
        return writing.write(self._columns, None, record, False) if index is None else index

    def write(self, index: Any, record: Mapping[str, Any]) -> Self:
        """Give an unwritten record its values. An index past the end makes the records grow.

        Raises
        ------
        AlreadyWrittenError
            If the record has been written or cleared, or another one has its key.
        InvalidArgumentError
            As `append` does; also in a ring.
        """
        writing.refuse_in_ring(self._columns, "write at an index")
        writing.write(self._columns, as_int(index, "index", self._handle.where), record, False)
        return self

    def replace(self, index: Any, record: Mapping[str, Any]) -> Self:
        """Write a record whatever its state. Of a written one, it may name only some fields.

        Raises
        ------
        AlreadyWrittenError, InvalidArgumentError
            As `append` does.
        OutOfRangeError
            If the index is negative, or one that a ring does not hold yet.
        """
        writing.write(self._columns, as_int(index, "index", self._handle.where), record, True)
        return self

    def extend(self, batch: Any, *, lengths: Mapping[str, Any] | None = None) -> range:
        """Append records in one commit, and return their indices or, in a ring, their counts.

        `batch` maps each field to its values, or is an iterable of records. `lengths` maps padded
        fields to the lengths to store.

        Raises
        ------
        AlreadyWrittenError, InvalidArgumentError
            As `append` does; also for fields of unequal length, or more than a ring's capacity.
        """
        store, columns = self._handle.writable_store, self._columns
        if lengths is None and (first := self._handle.overwrite_quickly(None, batch)) is not None:
            return range(first, first + len(next(iter(batch.values()))))
        is_stream = (
            isinstance(batch, Iterable) and not isinstance(batch, Mapping) and lengths is None
        )
        given = (
            writing.drained(columns, batch)
            if is_stream
            else writing.as_batch(columns, batch, lengths)
        )
        return cast(range, store.change(writing.put_many, columns, None, given, False))

    def scatter(
        self,
        indices: Any,
        batch: Mapping[str, Any],
        *,
        replace: bool = False,
        lengths: Mapping[str, Any] | None = None,
    ) -> Self:
        """`write` or `replace` many records in one commit, from a mapping as in `extend`.

        Raises
        ------
        AlreadyWrittenError, InvalidArgumentError
            As `write`, `replace` and `extend` do. Only with `replace` may an index repeat.
        """
        store, columns = self._handle.writable_store, self._columns
        if not replace:
            writing.refuse_in_ring(columns, "scatter without replace")
        chosen = as_indices(indices, columns.where)
        if lengths is None and self._handle.overwrite_quickly(chosen, batch) is not None:
            return self
        given = writing.as_batch(columns, batch, lengths, may_lack=bool(replace))
        store.change(writing.put_many, columns, chosen, given, bool(replace))
        return self

    def clear(self, indices: Any) -> Self:
        """Free those records and their keys. Their disk space comes back at a flush.

        Raises
        ------
        InvalidArgumentError
            If an index lies outside the records, or these are a ring.
        """
        store, where = self._handle.writable_store, self._handle.where
        writing.refuse_in_ring(self._columns, "clear")
        store.change_to_free(clear, where, as_one_or_more(indices, where))
        return self

    def sync(self) -> None:
        """Make all that was written survive power loss. It is far quicker than `flush`.

        Raises
        ------
        OSError
            If the disk fails.
        """
        self._handle.save(Store.sync)

    def flush(self) -> None:
        """Make all that was written survive power loss, and show it to stock Zarr readers.

        Raises
        ------
        OSError
            If the disk fails or is full. Nothing that was committed is lost by that.
        """
        self._handle.flush()

    def close(self) -> None:
        """Flush, and close the handle. It raises as `flush` does, and is closed all the same."""
        self._arrays = {}
        self._columns.close()

    # Reading

    def __getitem__(self, key: Any) -> Any:
        """Return a record, a batch of each field's values or, for a name, that field's array.

        Raises
        ------
        UnwrittenError, ClearedError, OutOfRangeError
            If a record has no values, or lies outside the records.
        KeyError
            If there is no field of that name.
        """
        columns, store = self._columns, self._handle.store
        if isinstance(key, str):
            return self._array(key)
        if type(key) is np.ndarray and key.ndim == 1 and key.dtype.kind == "i":  # A sampler's.
            ids = key.astype(np.int64)
            return store.read(lambda view: columns.many(view, self._resolve(view, ids)))
        if isinstance(key, tuple) or (
            isinstance(key, list) and any(isinstance(k, str) for k in key)
        ):
            raise DTypeError(
                f"Cannot index {columns.where} with {key!r:.80}. For part of a field, use "
                "ds[name][...]; for several fields, ds.select(*names)."
            )
        if not indexing.selects_many(key):
            index = as_int(key, "An index", columns.where)
            return store.read(lambda view: columns.one(view, index))
        flat, outer = indexing.flattened(list(columns.fields.values()), key)
        chosen = indexing.as_key(columns.where, flat)
        batch = store.read(lambda view: columns.many(view, self._resolve(view, chosen)))
        return {name: indexing.unflattened(values, outer) for name, values in batch.items()}

    def __getitems__(self, indices: Any) -> list[Record]:
        """Return a list of records in one read, for PyTorch's DataLoader."""
        return self._columns.separate(self[list(indices)])

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        keyed = " or by_key[key] = record" * (self.key is not None)
        raise DTypeError(
            f"Cannot assign to a record of {self._handle.where}. Use replace(index, record){keyed}."
        )

    def __contains__(self, item: object) -> NoReturn:
        raise DTypeError(
            f"`in` could mean several things for {self._handle.where}. Use `name in ds.fields` or "
            "`key in ds.by_key`."
        )

    def __iter__(self) -> Iterator[Record]:
        columns = self._columns

        def read_many(indices: Array) -> list[Record]:
            return columns.separate(
                self._handle.read(lambda view: columns.many(view, indices, True))
            )

        return streaming.iterate(self._field_handles(), read_many, self.__getitem__)

    def select(self, *names: str) -> "Records":
        """Return read-only records of those fields alone, which read no others.

        Raises
        ------
        InvalidArgumentError
            If no name is given, or one is no field's.
        """
        if not names:
            raise InvalidArgumentError(
                f"Name at least one field of {self._handle.where} to select."
            )
        for name in names:
            self._columns.field(name)
        handle = self._handle
        return Records._of(Handle(handle.store, False, None, handle.storage_options), names)

    def padded(self, indices: Any, fill: Any = 0) -> tuple[Record, Record]:
        """Return a batch with each ragged field padded, and the lengths of each of those.

        `fill` is one value, or a mapping from some fields to theirs.

        Raises
        ------
        InvalidArgumentError
            As indexing does; also if a field's values differ in more than their first dimension.
        """
        columns = self._columns
        chosen, fills = indexing.as_key(columns.where, indices), columns.fills(fill)
        return self._handle.read(
            lambda view: columns.padded(view, self._resolve(view, chosen), fills)
        )

    def batches(
        self,
        batch_size: int,
        *,
        indices: Any = None,
        shuffle: bool = False,
        seed: Any = None,
        drop_last: bool = False,
        with_indices: bool = False,
        progress: bool = False,
        by_shape: str | None = None,
    ) -> Iterator[Any]:
        """Like `TensorArray.batches`, with dicts. `by_shape` names the field to group by.

        Raises
        ------
        InvalidArgumentError
            For a bad argument, at once; for a record without values, when it is reached.
        """
        columns, handle = self._columns, self._handle
        if isinstance(by_shape, bool):
            raise DTypeError(
                f"by_shape must name the field of {handle.where} to group by, got {by_shape}."
            )
        grouping = None if by_shape is None else columns.field(by_shape)

        def read(chosen: Indices) -> Record:
            return handle.read(lambda view: columns.many(view, chosen, True, by_shape))

        options = indices, shuffle, seed, drop_last, with_indices, progress
        return streaming.batches(handle, read, batch_size, *options, grouping)

    def row_batches(
        self,
        batch_size: int,
        *,
        indices: Any = None,
        shuffle: bool = False,
        seed: Any = None,
        drop_last: bool = False,
        with_indices: bool = False,
        buffer_bytes: int = 2**28,
        progress: bool = False,
    ) -> Iterator[Any]:
        """Like `TensorArray.row_batches`, with dicts of aligned rows.

        Raises
        ------
        InvalidArgumentError
            If the fields' first dimensions differ: `select` those that agree.
        """
        options = indices, shuffle, seed, drop_last, buffer_bytes, progress

        def named(batch: row_batches.RowBatch) -> Any:
            rows = dict(zip(self._columns.fields, batch.columns, strict=True))
            return (batch.elements, batch.offsets, rows) if with_indices else rows

        return map(named, row_batches.row_batches(self._field_handles(), batch_size, *options))

    def missing(self) -> Array:
        """Return the unwritten indices, sorted. Workers divide them by ``i % workers``."""
        field = self._field_handles()[0]
        return field.read(lambda view: inspection.missing(view, self._handle.where))

    def written(self) -> Array:
        """Return the indices of the records that are written and not cleared, sorted."""
        return self._field_handles()[0].read(inspection.written)

    def wait(self, index: Any, timeout: float | None = None) -> None:
        """Block until the record has been written. In a ring, `index` is a count.

        Raises
        ------
        TimeoutError
            If that has not happened after `timeout` seconds.
        OutOfRangeError
            If the records can never reach `index`.
        """
        chosen = as_int(index, "index", self._handle.where)
        inspection.wait(self._handle, chosen, timeout, is_ring=self.capacity is not None)

    def verify(self, *, progress: bool = False) -> list[int]:
        """Return the indices of the records with a damaged field.

        Raises
        ------
        CorruptionError
            If every record is intact, but what only stock Zarr and Arrow readers use is not.
        """
        return inspection.damaged_elements(self._field_handles(), progress)

    # Keys

    @property
    def by_key(self) -> MutableMapping[Any, Record]:
        """A live mapping from key to record. Setting appends or replaces; deleting clears.

        Raises
        ------
        InvalidArgumentError
            If the records have no key.
        """
        if self._by_key is None:
            raise self._no_key()
        return self._by_key

    def find(self, keys: Iterable[Any]) -> Array:
        """Return the index of each key.

        Raises
        ------
        KeyError
            For the first key that no record has.
        InvalidArgumentError
            If the records have no key, or one of `keys` is of another type.
        """
        given, indices = self._find(keys)
        if len(indices) and indices.min() < 0:
            raise missing_key(self._handle.where, given[int(indices.argmin())])
        return indices

    def missing_keys(self, keys: Iterable[Any]) -> list[Any]:
        """Return those of `keys` that no record has, in the given order.

        Raises
        ------
        InvalidArgumentError
            If the records have no key, or one of `keys` is of another type.
        """
        given, indices = self._find(keys)
        return [key for key, index in zip(given, indices.tolist(), strict=True) if index < 0]

    # Exchange. Those modules build on this class, so they are imported on use.

    def to_zarr(self) -> "zarr.Group":
        """Return the fields as a read-only Zarr group. A writable handle flushes first.

        Raises
        ------
        NotImplementedError
            If these are a link, which is not one Zarr group.
        """
        self._handle.check_is_zarr()
        from tastore._exchange.zarr import to_zarr_group

        return to_zarr_group(self)

    def to_arrow(self, *, plain: bool = False) -> "pa.RecordBatchReader":
        """Stream a table with a column for each field; unwritten and cleared records are null."""
        from tastore._exchange.arrow.export import to_arrow

        return to_arrow(self, len(self), plain)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def _repr_html_(self) -> str:
        from tastore._exchange.summary import summary_html

        return summary_html(self)

    def __repr__(self) -> str:
        try:
            state = f"size={len(self)}"
        except TensorArrayError:
            state = "closed" if self._handle.open_store is None else "unreadable"
        return f"<Records {self._handle.described} fields={list(self._columns.fields)} {state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        handle, columns = self._handle, self._columns
        mode, names = (
            "r+" if handle.writable else "r",
            tuple(columns.fields) if columns.is_selection else None,
        )
        return _reopen, (
            handle.location,
            mode,
            handle.storage_options,
            handle.store.manifest.uuid,
            names,
        )

    def _array(self, name: str) -> TensorArray:
        array = self._arrays.get(name)
        if array is None or array._handle.open_store is None:
            # A handle of its own, since the caller may close it.
            array = TensorArray._of(self._handle.on_field(self._columns.field(name).number))
            self._arrays[name] = array
        return array

    def _field_handles(self) -> list[Handle]:
        _ = self._handle.store  # Raises if it is closed.
        return list(self._columns.fields.values())

    def _resolve(self, view: View, key: indexing.Key) -> Indices:
        return indexing.resolve(self._handle.where, key, view.size)

    def _find(self, given: Iterable[Any]) -> tuple[list[Any], Array]:
        keys: Keys | None = self._columns.keys
        if keys is None:
            raise self._no_key()
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            raise DTypeError(f"Pass a list of keys for {self._handle.where}, got {given!r:.80}.")
        listed = list(given)
        known: list[Key] = list(map(keys.as_key, listed))
        return listed, self._handle.read(lambda view: keys.find(view, known))

    def _no_key(self) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self._handle.where} has no key. To have one, create records with key=."
        )


def _reopen(
    location: str, mode: str, options: StorageOptions, uuid: str, names: tuple[str, ...] | None
) -> Records:
    return Records._of(opening.open_stored(location, mode, options, uuid), names)
