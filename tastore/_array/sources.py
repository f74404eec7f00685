"""The gradient arrays of an array, one for each source."""

import dataclasses
import hashlib
import uuid
from contextlib import suppress

import numpy as np

from tastore._array.handle import Handle
from tastore._array.opening import start_array
from tastore._engine.commit import Commit
from tastore._engine.snapshot import Snapshot
from tastore._engine.store import open_store
from tastore._folders.folder import Folder
from tastore._model.errors import ArrayNotFoundError, InvalidArgumentError, damage
from tastore._model.limits import MAX_RANK
from tastore._model.rows import UNWRITTEN, ZERO, Header, blank_rows, set_shapes, shapes_of
from tastore._model.shapes import Shape, as_partial_shape, is_full
from tastore._publish.lifecycle import GRADIENT_FOLDER, delete_array, staging
from tastore._rules import put

MAX_ZERO_RUNS = 4096  # They are read whenever the gradient is opened, and rows only when needed.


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
        if is_durable and source not in handle.store.current().flushed_header.sources:
            handle.store.flush()  # Or a flushed gradient could outlive its entry in the list.
        with suppress(ArrayNotFoundError):
            return _open(handle, source)
        # Another process has dropped it, unless it is still listed once that has finished.
        if opened := handle.store.read_locked(lambda state: _open_listed(state, handle, source)):
            return opened


def drop_gradient(handle: Handle, source: str) -> None:
    store = handle.writable_store

    def unlist(snapshot: Snapshot) -> None:
        header = snapshot.header
        if source not in header.sources:
            raise _no_such_source(handle, source)
        kept = tuple(other for other in header.sources if other != source)
        Commit(snapshot, header._replace(sources=kept)).finish(snapshot.size)

    def remove(snapshot: Snapshot) -> None:
        if source not in snapshot.header.sources:  # Another process may have made it anew.
            with suppress(ArrayNotFoundError):
                delete_array(_folder(handle, source).location, not handle.manifest.temporary)

    store.change(unlist)
    handle.gradients.pop(source, None)
    if not handle.manifest.temporary:
        store.flush()  # Or a power cut could bring back an entry whose files are gone.
    store.change(remove)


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


def _open_listed(snapshot: Snapshot, handle: Handle, source: str) -> Handle | None:
    if source not in snapshot.header.sources:
        return None
    try:
        return _open(handle, source)
    except ArrayNotFoundError:
        if handle.manifest.temporary:
            raise
        raise damage(handle.location, _name(handle, source), "is missing") from None


def _name(handle: Handle, source: str) -> str:
    digest = hashlib.sha256(source.encode()).hexdigest()[:32]
    # A temporary gradient lies beside its array, because it may outlive that.
    return f"../grad-{digest}" if handle.manifest.temporary else f"{GRADIENT_FOLDER}/{digest}"


def _folder(handle: Handle, source: str) -> Folder:
    return handle.store.folder.child(_name(handle, source))


def _no_such_source(handle: Handle, source: str) -> InvalidArgumentError:
    advice = "" if handle.writable else ' To make it, open the array with mode="r+".'
    return InvalidArgumentError(
        f"{handle.where} has no gradient for source {source!r}; its sources are "
        f"{list(handle.header().sources)}.{advice}"
    )


def _create(snapshot: Snapshot, handle: Handle, source: str, prefix: Shape) -> None:
    header, forward = snapshot.header, handle.manifest
    if source in header.sources:
        return
    shape = header.element_shape
    shape = None if shape is None else as_partial_shape((*prefix, *shape), "The gradient's shape")
    # A ragged element's shape has to be copied, since the forward array may replace it later.
    zero_bounds, rows_from = ((), 0) if snapshot.geometry.ragged else _filled_runs(snapshot)
    manifest = dataclasses.replace(
        forward,
        size=snapshot.size,
        dynamic_size=False,
        element_shape=shape,
        clear_after_read=forward.temporary,
        max_rank=min(MAX_RANK, forward.max_rank + len(prefix)),
        is_gradient=True,
        zero_bounds=zero_bounds,
        created_attrs={},
        attrs={},
        uuid=uuid.uuid4().hex,
    )
    if is_full(shape):
        put.check_storable(handle.where, shape, manifest.dtype, manifest.max_rank)

    def copy_shapes(gradient: Snapshot) -> None:
        commit = Commit(gradient, gradient.header)
        for rows in snapshot.scan() if rows_from < snapshot.size else ():
            rows = rows[(rows["state"] != UNWRITTEN) & (rows["index"] >= rows_from)]
            zeros = blank_rows(rows["index"], manifest.width)
            zeros["state"] = ZERO
            if manifest.width:
                shapes = [prefix + shape for shape in shapes_of(rows)]
                for distinct in set(shapes):
                    put.check_storable(handle.where, distinct, manifest.dtype, manifest.max_rank)
                set_shapes(zeros, shapes)
            commit.mark(zeros)
        commit.finish(gradient.size)

    # Replacing, since a process that died here or in a drop may have left an unlisted folder.
    with staging(_folder(handle, source).location, True, not forward.temporary) as staged:
        store = start_array(staged, manifest, Header(shape, header.split_count))
        store.change(copy_shapes)
        if not forward.temporary:
            store.flush()
    Commit(snapshot, header._replace(sources=(*header.sources, source))).finish(snapshot.size)


def _filled_runs(snapshot: Snapshot) -> tuple[tuple[int, ...], int]:
    """Return the bounds of the first runs of elements that have a shape, and where more begin."""
    bounds: list[int] = []
    for rows in snapshot.scan():
        is_filled = rows["state"] != UNWRITTEN
        edges = np.flatnonzero(np.diff(is_filled, prepend=False, append=False)) + rows["index"][0]
        if bounds and len(edges) and bounds[-1] == edges[0]:  # A run goes on in this shard.
            bounds.pop()
            edges = edges[1:]
        bounds += edges.tolist()
        if len(bounds) > 2 * MAX_ZERO_RUNS:
            return tuple(bounds[: 2 * MAX_ZERO_RUNS]), bounds[2 * MAX_ZERO_RUNS]
    return tuple(bounds), snapshot.size
