"""What one handle knows beyond the store: its mode, its column, and what it has read."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from tastore._array.index_set import IndexSet
from tastore._engine.store import Store
from tastore._engine.view import View
from tastore._links.store import LinkStore
from tastore._model.dtypes import Array
from tastore._model.entries import Header
from tastore._model.errors import (
    ArrayNotFoundError,
    ClosedError,
    ReadOnlyError,
    TensorArrayError,
    UnimplementedError,
)
from tastore._model.locations import StorageOptions, is_url, local_location, public_path
from tastore._model.shapes import PartialShape, Shape, compatible, merge
from tastore._publish.lifecycle import delete_array
from tastore._publish.scratch import Scratch

T = TypeVar("T")


def decline(*arguments: Any) -> None:
    """Stands in for the kernel's own read or write until the handle has that."""


class Handle:
    """The state behind one `TensorArray` or `Records`, or behind the `field` of that number."""

    def __init__(
        self,
        store: Store | LinkStore,
        writable: bool,
        scratch: Scratch | None = None,
        storage_options: StorageOptions = None,
        field: int | None = None,
    ) -> None:
        # A link is only ever read, and for that it has all that a Store has: see `ReadableStore`.
        self.open_store: Store | None = cast(Store, store)
        self.version = store.number if isinstance(store, LinkStore) else None
        self.field, self.number = field, field or 0
        self.manifest = manifest = store.manifest.columns[self.number]
        self.location, self.uuid = store.folder.location, store.manifest.uuid
        if field is not None:
            self.location += "/" + store.manifest.column_folders[field]
            if self.version is None:  # A link's UUID says which version to open again.
                self.uuid = manifest.uuid
        self.writable = writable
        self.scratch = scratch  # Held only by handles of the array's maker.
        self.storage_options = storage_options
        self.clears = writable and manifest.clear_after_read
        self.where = self.location
        if field is not None:
            name = store.manifest.column_folders[field]
            self.where = f"the field {name!r} of {store.folder.location}"
        self.described = repr(self.location)
        if self.version is not None:  # Or an old version would look like missing data.
            self.where += f" (version {self.version})"
            self.described += f" version={self.version}"
        if manifest.temporary:
            name = f" {manifest.tensor_array_name!r}" if manifest.tensor_array_name else ""
            kind = "gradient of the temporary array" if manifest.is_gradient else "temporary array"
            self.where = f"the {kind}{name} at {self.location}"
        # The elements that this handle has read, and that a write could otherwise still change.
        self.already_read = IndexSet()
        self.notes_all_reads = writable and manifest.is_gradient and not self.clears
        # Taking a written element leaves no trace, so it is no different from looking.
        self.takes_freely = not self.clears and not self.notes_all_reads
        self.own_shape: PartialShape = None  # What a read-only handle has been told by gather.
        self.accepted: dict[PartialShape, set[Shape]] = {}  # Known to fit each element shape.
        self.gradients: dict[str, Handle] = {}
        # What ops keep between calls, each under its own type. It goes when the handle closes.
        self.memory: dict[Any, Any] = {}
        # The kernel's own reads and writes. None means: take a closer look.
        self.read_quickly: Callable[[Any], Array | None] = decline
        self.write_quickly: Callable[[Any, Any, bool], int | None] = decline
        self.overwrite_quickly: Callable[[Any, Any], int | None] = decline
        self._last_header = store.last_view.of(self.number).header

    @property
    def store(self) -> Store:
        if self.open_store is None:
            advice = "" if self.manifest.temporary else " Open it again."
            raise ClosedError(f"Cannot use {self.where}: it has been closed.{advice}")
        return self.open_store

    @property
    def link(self) -> LinkStore | None:
        return None if self.version is None else cast(LinkStore, self.store)

    def parts(self) -> list[Path | str] | None:
        """Return where a link's parts are or, for one of its fields, that field of each."""
        if (link := self.link) is None:
            return None
        field = self.location.removeprefix(link.folder.location)
        return [public_path(one + field) for one in link.part_locations()]

    def check_is_zarr(self) -> None:
        if self.version is not None:
            raise UnimplementedError(
                f"Cannot show {self.where} as Zarr: it is a link. Each of its parts is Zarr; to "
                "get one store, use tastore.copy."
            )

    @property
    def writable_store(self) -> Store:
        store = self.open_store or self.store
        if not self.writable:
            if self.version is not None:
                raise ReadOnlyError(
                    f"Cannot change {self.where}: a link is read-only, and has no gradients. Add "
                    "parts with tastore.link, or make an ordinary array of it with tastore.copy."
                )
            if is_url(self.location):
                local_location(self.location)  # Raises, with the advice for URLs.
            advice = 'Open it with mode="r+".'
            if self.field is not None:
                advice = "A field changes only with its record: write through the Records."
            raise ReadOnlyError(f"Cannot change {self.where}: the handle is read-only. {advice}")
        return store

    def on_field(self, number: int) -> "Handle":
        """Return a read-only handle on one field of these records."""
        return Handle(self.store, False, None, self.storage_options, number)

    def current(self) -> View:
        """Return this handle's column at the last commit, for its size and header."""
        return self.store.current().of(self.number)

    def read(self, reading: Callable[[View], T]) -> T:
        """Like `Store.read`, on this handle's column."""
        if self.number:
            return self.store.read(lambda view: reading(view.of(self.number)))
        return self.store.read(reading)

    def renew_quick_read(self, view: View) -> None:
        if view.geometry.is_settled and self.open_store is not None:
            self.read_quickly = view.quick_read()

    def attrs(self) -> dict[str, Any]:
        attrs = self.store.read_attrs()
        return attrs if self.field is None else {}

    def header(self) -> Header:
        """Return the present header or, once closed, the last one seen."""
        return self.current().header if self.open_store else self._last_header

    def element_shape(self, header: Header) -> PartialShape:
        if self.own_shape is not None and compatible(header.element_shape, self.own_shape):
            return merge(header.element_shape, self.own_shape)
        return header.element_shape

    def is_dynamic(self, header: Header) -> bool:
        return self.manifest.dynamic_size and not header.sources and self.version is None

    def concat_count(self, view: View) -> int:
        """Return how many elements concat joins: in the gradient of a split, its pieces alone."""
        count = view.header.split_count
        return (
            min(count, view.size) if self.manifest.is_gradient and count is not None else view.size
        )

    def save(self, how: Callable[[Store], None]) -> None:
        """Flush or sync the store, and the gradients that were opened through this handle."""
        store = self.store
        if self.writable:
            how(store)
            if how is Store.flush:  # Or they would keep the old log's space.
                self.read_quickly = self.write_quickly = self.overwrite_quickly = decline
            for gradient in list(self.gradients.values()):
                with suppress(ArrayNotFoundError, ClosedError):  # Dropped or closed since.
                    gradient.save(how)

    def flush(self) -> None:
        self.save(Store.flush)

    def close(self) -> None:
        store = self.open_store
        if store is None:
            return
        try:
            with suppress(ArrayNotFoundError):
                if not self.manifest.temporary:
                    self.flush()
                elif self.scratch is not None and self.scratch.pid == os.getpid():
                    with suppress(TensorArrayError):  # The scratch folder goes all the same.
                        delete_array(self.location, durable=False)
        finally:
            self._last_header = store.last_view.of(self.number).header
            self.open_store = self.scratch = None
            self.read_quickly = self.write_quickly = self.overwrite_quickly = decline
            self.gradients, self.memory = {}, {}
