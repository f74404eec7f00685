"""The ops that take values: read, gather and concat. Taking may clear, and blocks later writes."""

from collections.abc import Callable
from typing import Any, TypeVar

from tastore._array.handle import Handle
from tastore._array.selection import Selection
from tastore._array.writing import mark_cleared
from tastore._engine.commit import Commit, clear_one
from tastore._engine.snapshot import Snapshot
from tastore._model.dtypes import Array
from tastore._model.errors import CorruptionError
from tastore._model.rows import STATE, UNWRITTEN, WRITTEN, ZERO, Indices
from tastore._model.shapes import PartialShape, is_full
from tastore._rules import put, take

T = TypeVar("T")


def read_written(handle: Handle, index: int) -> Array | None:
    """The fast path: a written element, with no lock. None means to go the plain way.

    A value that passes its checksum is one that was committed, whatever writers are doing.
    """
    table = handle.tabulator.table
    if table is not None and (value := table.read(index)) is not None:
        return value
    store = handle.open_store or handle.store
    snapshot = store.current()
    handle.tabulator.count(store, 1)
    if 0 <= index < snapshot.size:
        try:
            row = snapshot.row(index)
            if row[STATE] == WRITTEN:
                return snapshot.reader.read(row)
        except CorruptionError:
            pass
    return None


def gather_written(handle: Handle, indices: Array | None) -> Array | None:
    """Like `read_written`, for some or all elements of a stacked array."""
    table = handle.tabulator.table
    if table is not None and (values := table.gather(indices)) is not None:
        return values
    if handle.manifest.layout == "stacked" and indices is not None:
        handle.tabulator.count(handle.store, len(indices))
    return None


def read(handle: Handle, index: int) -> Array:
    """The plain way, for what `read_written` does not serve."""
    value = handle.store.change(_read_and_clear, index) if handle.clears else None
    return gather(handle, range(index, index + 1), None)[0, ...] if value is None else value


def _read_and_clear(snapshot: Snapshot, index: int) -> Array | None:
    if 0 <= index < snapshot.size and (row := snapshot.row(index))[STATE] in (WRITTEN, ZERO):
        value = snapshot.reader.read(row)
        clear_one(snapshot, row)
        return value
    return None


def gather(
    handle: Handle,
    indices: Indices | None,
    wanted: PartialShape,
    out: Any = None,
    progress: bool = False,
    raw: bool = False,
) -> Any:
    """Stack the elements at `indices`, or all. For none, the `raw` op heeds only `wanted`."""

    is_plain = handle.takes_freely and wanted is None and out is None and not progress
    if is_plain and not isinstance(indices, range):
        values = gather_written(handle, indices)
        if values is not None:
            return values

    def choose(snapshot: Snapshot) -> Indices:
        return range(snapshot.size) if indices is None else indices

    def join(selection: Selection, element_shape: PartialShape) -> Any:
        if not len(selection.indices):
            return selection.empty(wanted if raw else element_shape, out)
        return selection.stack(out, progress)

    return _take(handle, choose, join, wanted)


def concat(
    handle: Handle, tail: PartialShape, out: Any = None, progress: bool = False, raw: bool = False
) -> tuple[Any, Array | None]:
    """Join all elements along axis 0. The `raw` op also gives their lengths."""

    def join(selection: Selection, element_shape: PartialShape) -> tuple[Any, Array | None]:
        if len(selection.indices):
            result = selection.concat(tail, out, progress)
        else:
            take.check_concatenable(handle.where, 0, element_shape, tail)
            result = selection.empty(tail if raw or not element_shape else element_shape[1:], out)
        return result, selection.lengths() if raw else None

    return _take(handle, lambda snapshot: range(handle.concat_count(snapshot)), join, None)


def _take(
    handle: Handle,
    choose: Callable[[Snapshot], Indices],
    join: Callable[[Selection, PartialShape], T],
    wanted: PartialShape,
) -> T:
    store, where = handle.store, handle.where

    def attempt(snapshot: Snapshot) -> tuple[T, Selection, PartialShape]:
        shape = _refine(snapshot, handle, wanted)
        selection = Selection(snapshot, where, choose(snapshot), shape, looking=False)
        if handle.clears:
            take.check_cleared_once(where, selection.indices)
        return join(selection, shape), selection, shape

    def attempt_and_commit(snapshot: Snapshot) -> T:
        result, selection, shape = attempt(snapshot)
        marks = _read_marks(handle, selection)
        commit = Commit(snapshot, snapshot.header._replace(element_shape=shape))
        if handle.clears:
            for rows in selection.blocks():
                mark_cleared(commit, rows)
        commit.finish(snapshot.size)
        _add_marks(handle, marks)
        return result

    def attempt_alone(snapshot: Snapshot) -> tuple[T, list[Array], PartialShape]:
        result, selection, shape = attempt(snapshot)
        return result, _read_marks(handle, selection), shape

    stored = store.current().header.element_shape
    refines = stored != take.refined_shape(where, stored, wanted)
    if handle.clears or (refines and handle.writable):
        return store.change(attempt_and_commit)
    result, marks, shape = store.read(attempt_alone)
    _add_marks(handle, marks)
    if refines:
        handle.own_shape = shape
    return result


def _refine(snapshot: Snapshot, handle: Handle, wanted: PartialShape) -> PartialShape:
    """Merge `wanted` into the element shape, provided that every stored element fits it."""
    known = handle.element_shape(snapshot.header)
    shape = take.refined_shape(handle.where, known, wanted)
    if shape != known:
        manifest = handle.manifest
        if is_full(shape):
            put.check_storable(handle.where, shape, manifest.dtype, manifest.max_rank)
        if snapshot.geometry.ragged:
            for rows in snapshot.scan():
                take.check_all_fit(handle.where, rows, shape)
    return shape


def _read_marks(handle: Handle, selection: Selection) -> list[Array]:
    """Return the elements that only this handle's memory of the read keeps from being written."""
    if handle.clears or not handle.writable:
        return []
    return [
        rows["index"][handle.marks_all_reads | (rows["state"] == UNWRITTEN)]
        for rows in selection.blocks()
    ]


def _add_marks(handle: Handle, marks: list[Array]) -> None:
    for indices in marks:
        if len(indices):
            handle.read_marks.add(indices)
