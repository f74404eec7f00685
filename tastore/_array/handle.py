"""What one handle knows beyond the stored array: its mode, and what it has read."""

import os
from contextlib import suppress

from tastore._array.marks import Marks
from tastore._engine.snapshot import Snapshot
from tastore._engine.store import Store
from tastore._engine.table import Tabulator
from tastore._model.dtypes import Array
from tastore._model.errors import ArrayNotFoundError, ClosedError, ReadOnlyError, TensorArrayError
from tastore._model.locations import StorageOptions, is_url, local_location
from tastore._model.rows import Header
from tastore._model.shapes import PartialShape, Shape, compatible, merge
from tastore._publish.lifecycle import delete_array
from tastore._publish.scratch import Scratch


class Handle:
    def __init__(
        self,
        store: Store,
        writable: bool,
        scratch: Scratch | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self.open_store: Store | None = store
        self.manifest = manifest = store.manifest
        self.location = store.folder.location
        self.writable = writable
        self.scratch = scratch  # Held only by handles of the array's maker.
        self.storage_options = storage_options
        self.clears = writable and manifest.clear_after_read
        self.where = self.location
        if manifest.temporary:
            name = f" {manifest.tensor_array_name!r}" if manifest.tensor_array_name else ""
            kind = "gradient of the temporary array" if manifest.is_gradient else "temporary array"
            self.where = f"the {kind}{name} at {self.location}"
        # The elements that this handle has read, and that a write could otherwise still change.
        self.read_marks = Marks()
        self.marks_all_reads = writable and manifest.is_gradient and not self.clears
        # Taking a written element leaves no trace, so it is no different from looking.
        self.takes_freely = not self.clears and not self.marks_all_reads
        self.own_shape: PartialShape = None  # What a read-only handle has been told by gather.
        self.accepted: set[tuple[Header, Shape]] = set()  # Ragged shapes already checked.
        self.gradients: dict[str, Handle] = {}
        self.checked: set[tuple[int, int]] = set()  # (index, checksum), for reading parts.
        # For `rows`: a state of the array, where its elements then start, and the shape of a row.
        self.row_starts: tuple[object, Array, Shape] | None = None
        self.tabulator = Tabulator()
        self._last_header = store.snapshot.header

    @property
    def store(self) -> Store:
        if self.open_store is None:
            advice = "" if self.manifest.temporary else " Open it again with tastore.open."
            raise ClosedError(f"Cannot use {self.where}: it has been closed.{advice}")
        return self.open_store

    @property
    def writable_store(self) -> Store:
        store = self.open_store or self.store
        if not self.writable:
            if is_url(self.location):
                local_location(self.location)  # Raises, with the advice for URLs.
            raise ReadOnlyError(
                f'Cannot change {self.where}: the handle is read-only. Open it with mode="r+".'
            )
        return store

    def header(self) -> Header:
        """Return the present header or, once closed, the last one seen."""
        return self.open_store.current().header if self.open_store else self._last_header

    def element_shape(self, header: Header) -> PartialShape:
        if self.own_shape is not None and compatible(header.element_shape, self.own_shape):
            return merge(header.element_shape, self.own_shape)
        return header.element_shape

    def is_dynamic(self, header: Header) -> bool:
        return self.manifest.dynamic_size and not header.sources

    def concat_count(self, snapshot: Snapshot) -> int:
        """The gradient of a split covers its pieces alone, not what was appended later."""
        count = snapshot.header.split_count
        return count if self.manifest.is_gradient and count is not None else snapshot.size

    def flush(self) -> None:
        store = self.store
        if self.writable:
            store.flush()
            for gradient in list(self.gradients.values()):
                with suppress(ArrayNotFoundError, ClosedError):  # Dropped or closed since.
                    gradient.flush()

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
            self._last_header = store.snapshot.header
            self.open_store = self.scratch = self.row_starts = None
            self.gradients, self.tabulator = {}, Tabulator()
