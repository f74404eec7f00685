"""How imports make an array or records: block by block, and hidden until it is complete.

`options` are always those of the matching ``create``, without its ``if_exists``.
"""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tastore._array import building
from tastore._array.attrs import as_attrs
from tastore._array.options import check_options, new_manifest
from tastore._array.records import stored as stored_records
from tastore._array.records import writing as records_writing
from tastore._array.records.columns import Columns
from tastore._array.records.records import Records
from tastore._array.tensor_array import TensorArray
from tastore._array.values import as_values
from tastore._array.writing import put_many
from tastore._engine.transaction import Transaction
from tastore._engine.view import View
from tastore._format.geometry import Geometry
from tastore._format.manifest import Manifest
from tastore._format.notes import Base, ListedShards
from tastore._model.dtypes import Array
from tastore._model.entries import Header
from tastore._model.fields import COMPRESSIONS
from tastore._model.indices import Block, Indices
from tastore._model.locations import PathLike, StorageOptions, location_of
from tastore._model.shapes import Shape
from tastore._platform import system
from tastore._publish.destination import Destination, assembling
from tastore._publish.lifecycle import root_files
from tastore._rules import put

__all__ = [
    "COMPRESSIONS",
    "Appender",
    "ShardWriter",
    "SharedArray",
    "appending",
    "appending_records",
    "as_attrs",
    "check_options",
    "open_built",
    "open_built_records",
    "put_in_place",
    "sharing",
]


class Appender:
    """A hidden array, or records, that one process fills from its first element on."""

    def __init__(self, draft: building.Draft, may_grow: bool) -> None:
        self._draft, self._may_grow, self._count = draft, may_grow, 0

    def add(self, length: int, values: Any, present: Array | None = None) -> None:
        """Add `length` elements. `values`, which are cast, are of all or of those at `present`."""
        start, stop = self._count, self._count + length
        # Growing is a step of its own, since unwritten elements at the end count in the size too.
        self._draft.store.change(self._grow, stop)
        if len(values):
            self._put(range(start, stop) if present is None else start + present, values)
        self._count = stop
        self._release()

    def _put(self, indices: Indices, values: Any) -> None:
        draft = self._draft
        converted = as_values(values, draft.manifest.dtype, draft.where)
        draft.store.change(put_many, draft, indices, converted)

    def _release(self) -> None:
        self._draft.release(self._count)

    def _grow(self, view: View, size: int) -> None:
        if size > view.size:
            put.check_index(self._draft.where, size - 1, view.size, self._may_grow, False)
            Transaction(view).commit(size)


class _RecordsAppender(Appender):
    """An `Appender` for records. Its `values` map each field's name to a block."""

    def __init__(self, draft: building.Draft) -> None:
        super().__init__(draft, may_grow=True)
        self._columns = columns = Columns(draft)
        for name, field in columns.fields.items():  # Not by the hidden folder's name.
            field.where = f"the field {name!r} of {draft.where}"
            if columns.keys and name == columns.manifest.key:
                columns.keys.handle.where = field.where

    def _put(self, indices: Indices, values: Mapping[str, Block]) -> None:
        batch = records_writing.as_batch(self._columns, values, None)
        self._draft.store.change(records_writing.put_many, self._columns, indices, batch, False)

    def _release(self) -> None:
        if self._columns.keys is None:  # A new key is checked against the stored ones.
            super()._release()


@contextmanager
def appending_records(
    path: PathLike, options: dict[str, Any], if_exists: str
) -> Iterator[Appender]:
    """Yield hidden records, which go to `path` if the block succeeds."""
    manifest = stored_records.new_manifest(location_of(path), **options)
    with building.building(path, manifest, if_exists) as draft:
        yield _RecordsAppender(draft)


@contextmanager
def appending(
    path: PathLike, options: dict[str, Any], if_exists: str, storage_options: StorageOptions
) -> Iterator[Appender]:
    """Yield a hidden array, which goes to `path` if the block succeeds.

    Without a ``size`` it grows while it is built, even if it may not afterwards.
    """
    manifest = new_manifest(location_of(path), **options)
    with building.building(path, manifest, if_exists, storage_options) as draft:
        yield Appender(draft, manifest.dynamic_size or options.get("size") is None)


class ShardWriter:
    """A writer of whole shards of a `SharedArray`, which can be pickled and used in any process.

    It is a plain class, since Dask would look inside a tuple or a dataclass.
    """

    def __init__(
        self, destination: Destination, where: str, manifest: Manifest, header: Header
    ) -> None:
        self._destination, self._where = destination, where
        self._manifest, self._header = manifest, header
        self.shard_length = Geometry(manifest, header.element_shape).per_shard

    def write(self, indices: range, values: Any) -> None:
        """Cast and write all that the shards of `indices` will hold. It may be repeated."""
        converted = as_values(values, self._manifest.dtype, self._where)
        with building.drafting(
            self._destination, self._where, self._manifest, self._header
        ) as draft:
            draft.store.change(put_many, draft, indices, converted)


class SharedArray:
    """A hidden array that many processes fill, each with whole shards."""

    def __init__(self, destination: Destination, where: str) -> None:
        self._destination, self._where = destination, where

    @contextmanager
    def filling(
        self, options: dict[str, Any], count: int, first_shape: Shape | None
    ) -> Iterator[ShardWriter]:
        """Yield the writer, with which the block must write the first `count` elements."""
        manifest = dataclasses.replace(
            new_manifest(self._where, **options), uuid=self._destination.uuid
        )
        shape = manifest.element_shape
        if first_shape is not None:
            put.check_shape(self._where, 0, first_shape, shape)
            put.check_storable(self._where, first_shape, manifest.dtype, manifest.max_rank)
            shape = first_shape if manifest.identical_element_shapes else shape
        writer = ShardWriter(self._destination, self._where, manifest, Header(shape))
        yield writer
        shards = ListedShards.of(range(-(-count // writer.shard_length)))
        self._destination.commit(
            root_files(manifest, Base(manifest.size, [Header(shape)], [shards]))
        )


@contextmanager
def sharing(
    path: PathLike, options: dict[str, Any], if_exists: str, storage_options: StorageOptions
) -> Iterator[SharedArray]:
    """Yield a hidden array, which the block must fill once. It then goes to `path`.

    Bad `options`, as far as they are known yet, and an occupied `path` are refused at once.
    """
    replace, where = building.is_replacing(if_exists), location_of(path)
    uuid = new_manifest(where, **options).uuid
    with assembling(where, uuid, replace, storage_options) as destination:
        yield SharedArray(destination, where)


def open_built(path: PathLike, storage_options: StorageOptions) -> TensorArray:
    """Open an array that has just been made: for writing, unless it is at a URL."""
    return TensorArray._of(building.open_built(path, storage_options))


def open_built_records(path: PathLike) -> Records:
    """Open records that have just been made, as `open_built` opens an array."""
    return Records._of(building.open_built(path))


def put_in_place(staged: str, target: str) -> None:
    """Move a finished file or folder to `target`. A folder that was there is left at `staged`."""
    if os.path.isfile(staged):  # Or a power cut could leave neither the old file nor the new one.
        system.sync(system.Descriptor(staged))
    if os.path.isdir(target):
        system.exchange(staged, target)
    else:
        system.rename(staged, target)
