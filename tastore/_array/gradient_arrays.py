"""The gradient arrays of an array, one for each source."""

import dataclasses
import hashlib
from contextlib import suppress

import numpy as np

from tastore._array import indexing, inspection
from tastore._array.handle import Handle
from tastore._array.opening import start_store
from tastore._engine.store import open_store
from tastore._engine.transaction import Transaction
from tastore._engine.view import View
from tastore._folders.folder import Folder
from tastore._format.manifest import new_uuid
from tastore._model.dtypes import Array
from tastore._model.entries import (
    UNWRITTEN,
    WRITTEN,
    ZERO,
    Header,
    blank_entries,
    set_shapes,
    shapes_of,
)
from tastore._model.errors import ArrayNotFoundError, CorruptionError, InvalidArgumentError, damage
from tastore._model.indices import Block, index_blocks
from tastore._model.limits import MAX_RANK
from tastore._model.shapes import Shape, as_partial_shape, is_full
from tastore._publish.lifecycle import delete_array, staging
from tastore._publish.locking import GRADIENT_FOLDER
from tastore._rules import put

MAX_ZERO_RUNS = 4096  # They are read whenever the gradient is opened, and entries only when needed.


def open_gradient(handle: Handle, source: str, prefix: Shape = ()) -> Handle:
    """Return the gradient array for `source`, making it on first use."""
    if handle.manifest.is_gradient:
        raise InvalidArgumentError(
            f"Cannot take a gradient of {handle.where}: it is a gradient array itself, and second "
            "derivatives are not supported."
        )
    while True:
        if source not in handle.header().sources or not handle.open_store:
            if handle.open_store and not handle.writable:
                raise _no_such_source(handle, source)
            handle.gradients.pop(source, None)
            handle.writable_store.change(_create, handle, source, prefix)
        is_durable = handle.writable and not handle.manifest.temporary
        if is_durable and not handle.current().is_header_synced:
            handle.store.sync()  # Or a flushed gradient could outlive its entry in the list.
        if opened := open_listed(handle, source):
            return opened


def open_listed(handle: Handle, source: str) -> Handle | None:
    """Return the gradient array for `source`, or None if there is none. It changes nothing."""
    seen_missing = None
    while source in (view := handle.current()).header.sources:
        try:
            return _open(handle, source)
        except ArrayNotFoundError:
            if handle.manifest.temporary and view.point is seen_missing:
                raise
            # A drop unlists it first. So it is lost only if it was listed all the while.
            if view.point is seen_missing:
                raise damage(handle.location, folder_name(handle, source), "is missing") from None
            seen_missing = view.point
    return None


def check_gradients(handle: Handle, progress: bool) -> None:
    """Raise CorruptionError if any gradient array has a damaged element."""
    # Through a handle of its own, which makes no gradient and flushes none.
    reader = Handle(handle.store, False, None, handle.storage_options)
    for source in handle.current().header.sources:
        with suppress(ArrayNotFoundError):  # Dropped meanwhile.
            gradient = open_listed(reader, source)
            if gradient and (indices := inspection.damaged_elements([gradient], progress)):
                raise CorruptionError(
                    f"The gradient for source {source!r}, at {gradient.location}, has "
                    f"{len(indices)} damaged elements, from index {indices[0]}. "
                    "drop_grad removes it."
                )


def take_gradient(handle: Handle, source: str) -> tuple[Array, Block]:
    """Return the elements that have a gradient with their sums, and set them back to zero."""
    _ = handle.writable_store
    if open_listed(handle, source) is None:
        raise _no_such_source(handle, source)
    gradient = handle.gradients[source]

    def take(view: View) -> tuple[Array, Block]:
        # After a take all are zero, so the next need only look at what has changed since.
        emptied: View | None = gradient.memory.get(take_gradient)
        changes = emptied and view.changes_since(emptied)
        candidates = changes[0] if changes and not changes[1] else inspection.written(view)
        found = [view.entries(block) for block in index_blocks(candidates)]
        entries = np.concatenate(found) if found else view.entries(candidates)
        entries = entries[entries["state"] == WRITTEN]
        indices = entries["index"].copy()
        sums = indexing.many(view, gradient, indices)
        transaction = Transaction(view)
        transaction.empty(entries, state=ZERO)
        transaction.commit()
        gradient.memory[take_gradient] = gradient.current()
        return indices, sums

    indices, sums = gradient.store.change_to_free(take)
    gradient.already_read.discard(indices)
    return indices, sums


def drop_gradient(handle: Handle, source: str) -> None:
    """Take a gradient off its array's list, and then remove its files."""
    store = handle.writable_store

    def unlist(view: View) -> None:
        header = view.header
        if source not in header.sources:
            raise _no_such_source(handle, source)
        kept = tuple(other for other in header.sources if other != source)
        Transaction(view, header._replace(sources=kept)).commit()

    def remove(view: View) -> None:
        if source not in view.header.sources:  # Another process may have made it anew.
            with suppress(ArrayNotFoundError):
                delete_array(_folder(handle, source).location, not handle.manifest.temporary)

    store.change_to_free(unlist)
    handle.gradients.pop(source, None)
    if not handle.manifest.temporary:
        store.sync()  # Or a power cut could bring back an entry whose files are gone.
    store.change_to_free(remove)


def _open(handle: Handle, source: str) -> Handle:
    known = handle.gradients.get(source)
    if known is not None and known.open_store is not None:
        try:
            known.store.current()
        except ArrayNotFoundError:
            known = None
    if known is None:
        store = open_store(_folder(handle, source))
        known = Handle(store, handle.writable, handle.scratch, handle.storage_options)
        handle.gradients[source] = known
    if handle.manifest.temporary:
        return known
    # A handle of its own for each caller, so that one's reads and close do not bind the next.
    return Handle(known.store, handle.writable, None, handle.storage_options)


def folder_name(handle: Handle, source: str) -> str:
    """Return a gradient's folder, relative to its array's. A hash lets any text be a source."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:32]
    # A temporary gradient lies beside its array, because it may outlive that.
    return f"../grad-{digest}" if handle.manifest.temporary else f"{GRADIENT_FOLDER}/{digest}"


def _folder(handle: Handle, source: str) -> Folder:
    return handle.store.folder.child(folder_name(handle, source))


def _no_such_source(handle: Handle, source: str) -> InvalidArgumentError:
    advice = "" if handle.writable else ' To make it, open the array with mode="r+".'
    return InvalidArgumentError(
        f"{handle.where} has no gradient for source {source!r}; its sources are "
        f"{list(handle.header().sources)}.{advice}"
    )


def _create(view: View, handle: Handle, source: str, prefix: Shape) -> None:
    """Make a gradient that is zero wherever its array has an element, and add it to the list."""
    header, forward = view.header, handle.manifest
    if source in header.sources:
        return
    shape = header.element_shape
    shape = None if shape is None else as_partial_shape((*prefix, *shape), "The gradient's shape")
    # A ragged element's shape has to be copied, since the forward array may replace it later.
    zero_bounds, entries_from = ((), 0) if view.geometry.ragged else _filled_runs(view)
    manifest = dataclasses.replace(
        forward,
        size=view.size,
        dynamic_size=False,
        element_shape=shape,
        clear_after_read=forward.temporary,
        max_rank=min(MAX_RANK, forward.max_rank + len(prefix)),
        is_gradient=True,
        zero_bounds=zero_bounds,
        created_attrs={},
        attrs={},
        uuid=new_uuid(),
    )
    if is_full(shape):
        put.check_storable(handle.where, shape, manifest.dtype, manifest.max_rank)

    def copy_shapes(gradient: View) -> None:
        transaction = Transaction(gradient)
        for entries in view.scan() if entries_from < view.size else ():
            entries = entries[(entries["state"] != UNWRITTEN) & (entries["index"] >= entries_from)]
            zeros = blank_entries(entries["index"], manifest.width, ZERO)
            if manifest.width:
                shapes = [prefix + shape for shape in shapes_of(entries)]
                for distinct in set(shapes):
                    put.check_storable(handle.where, distinct, manifest.dtype, manifest.max_rank)
                set_shapes(zeros, shapes)
            transaction.mark(zeros)
        transaction.commit()

    # Replacing, since a process that died here or in a drop may have left an unlisted folder.
    location = _folder(handle, source).location
    with staging(location, True, not forward.temporary, access_of=handle.location) as staged:
        store = start_store(staged, manifest, Header(shape, header.split_count))
        store.change(copy_shapes)
        if not forward.temporary:
            store.flush()
    Transaction(view, header._replace(sources=(*header.sources, source))).commit()


def _filled_runs(view: View) -> tuple[tuple[int, ...], int]:
    """Return the bounds of the first runs of elements that have a shape, and where more begin."""
    bounds: list[int] = []
    for entries in view.scan():
        is_filled = entries["state"] != UNWRITTEN
        edges = (
            np.flatnonzero(np.diff(is_filled, prepend=False, append=False)) + entries["index"][0]
        )
        if bounds and len(edges) and bounds[-1] == edges[0]:  # A run goes on in this shard.
            bounds.pop()
            edges = edges[1:]
        bounds += edges.tolist()
        if len(bounds) > 2 * MAX_ZERO_RUNS:
            return tuple(bounds[: 2 * MAX_ZERO_RUNS]), bounds[2 * MAX_ZERO_RUNS]
    return tuple(bounds), view.size
