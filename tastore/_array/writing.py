"""The ops that change elements. Each runs under the store's lock, and checks before it writes."""

from typing import Any

import numpy as np

from tastore._array.handle import Handle
from tastore._array.values import Listed, Pieces, Source, Values
from tastore._engine.commit import Commit, commit_one
from tastore._engine.snapshot import Snapshot
from tastore._model.dtypes import Array, is_small_float
from tastore._model.errors import CorruptionError
from tastore._model.extras import progress_bar
from tastore._model.rows import (
    CLEARED,
    DAMAGED,
    STATE,
    UNWRITTEN,
    WRITTEN,
    ZERO,
    Block,
    Header,
    Indices,
    Rows,
    as_index_array,
    as_tuples,
    elements_of,
    groups,
    index_blocks,
    without_values,
)
from tastore._model.shapes import Shape
from tastore._rules import put, take
from tastore._rules.arguments import as_ints, extremes, first_repeat

_MAX_ACCEPTED = 4096


def put_one(
    snapshot: Snapshot, handle: Handle, index: int | None, value: Array, replacing: bool
) -> int:
    """Write one element, at the end if `index` is None, and return its index."""
    header, size, shape = snapshot.header, snapshot.size, value.shape
    if index is None:
        index = size
    if not 0 <= index < size:
        _check_index(snapshot, handle, index)
    if shape != header.element_shape and (header, shape) not in handle.accepted:
        header = header_after(handle, header, index, shape)
        if header is snapshot.header and len(handle.accepted) < _MAX_ACCEPTED:
            handle.accepted.add((header, shape))
    try:
        previous = snapshot.row(index) if index < size else (index, UNWRITTEN, 0, 0, 0)
    except CorruptionError:
        if not replacing:
            raise
        previous = (index, DAMAGED, 0, 0, 0)
    state = previous[STATE]
    if not replacing and (state != UNWRITTEN or handle.read_marks.pages):
        sums = handle.manifest.is_gradient
        put.check_slot(handle.where, index, state, index in handle.read_marks, sums)
        if state != UNWRITTEN:
            held = snapshot.reader.shape(previous)
            put.check_sum(handle.where, index, state, held, value.shape, value.dtype)
        if state == WRITTEN:
            value = _total([snapshot.reader.read_unmapped(previous), value])
    if header is snapshot.header:
        commit_one(snapshot, value, previous)
    else:
        commit = Commit(snapshot, header)
        commit.put(snapshot.rows(np.array([index])), [value])
        commit.finish(max(size, index + 1))
    if replacing:
        handle.read_marks.discard(index)
    return index


def put_many(
    snapshot: Snapshot,
    handle: Handle,
    indices: Indices | None,
    values: Values,
    progress: bool = False,
    header: Header | None = None,
) -> Indices:
    """Write elements, at the end if `indices` is None, and return their indices."""
    header = header or snapshot.header
    size = snapshot.size
    if indices is None:
        indices = range(size, size + len(values))
    put.check_row_count(handle.where, len(indices), len(values))
    if not len(indices):
        for shape in values.distinct_shapes():
            put.check_shape(handle.where, None, shape, header.element_shape)
        Commit(snapshot, header).finish(size)
        return indices
    for index in extremes(indices):
        _check_index(snapshot, handle, index)
        size = max(size, index + 1)
    for shape, position in values.distinct_shapes().items():
        header = header_after(handle, header, int(indices[position]), shape)
    sums = handle.manifest.is_gradient
    targets = indices
    if (repeated := first_repeat(indices)) is not None:
        put.check_slot(handle.where, repeated, WRITTEN, False, sums)
        targets, values = _sum_repeats(handle, as_index_array(indices), values)
    _check_slots(snapshot, handle, targets, values)

    commit = Commit(snapshot, header)
    done = 0
    with progress_bar(progress, "Writing", len(targets)) as advance:
        for block in values.blocks():
            previous = snapshot.rows(as_index_array(targets[done : done + len(block)]))
            commit.put(previous, _add_held(snapshot, previous, block) if sums else block)
            done += len(block)
            advance(len(block))
    commit.finish(size)
    return indices


def split(handle: Handle, value: Any, lengths: Any, progress: bool) -> None:
    store = handle.writable_store
    piece_lengths = as_ints(lengths, "lengths", handle.where)
    source = Source(value, handle.manifest.dtype, handle.where, spool_folder=handle.location)
    put.check_lengths(handle.where, piece_lengths, source.length)

    def commit(snapshot: Snapshot) -> None:
        header, count = snapshot.header, len(piece_lengths)
        put.check_piece_count(handle.where, count, snapshot.size, handle.is_dynamic(header))
        if not handle.manifest.is_gradient:
            header = header._replace(split_count=count)
        put_many(snapshot, handle, range(count), Pieces(source, piece_lengths), progress, header)

    store.change(commit)


def clear(snapshot: Snapshot, handle: Handle, indices: Indices) -> None:
    """Free the elements that have a value or are zero; the others stay as they are."""
    take.check_range(handle.where, indices, snapshot.size)
    commit = Commit(snapshot, snapshot.header)
    for block in index_blocks(indices if isinstance(indices, range) else np.unique(indices)):
        rows = snapshot.rows(block)
        mark_cleared(commit, rows[(rows["state"] == WRITTEN) | (rows["state"] == ZERO)])
    commit.finish(snapshot.size)


def mark_cleared(commit: Commit, rows: Rows) -> None:
    commit.mark(without_values(rows, CLEARED), freed=int(rows["length"].sum()))


def _check_index(snapshot: Snapshot, handle: Handle, index: int) -> None:
    header = snapshot.header
    put.check_index(
        handle.where, index, snapshot.size, handle.is_dynamic(header), bool(header.sources)
    )


def header_after(handle: Handle, header: Header, index: int, shape: Shape) -> Header:
    manifest = handle.manifest
    put.check_shape(handle.where, index, shape, header.element_shape)
    put.check_storable(handle.where, shape, manifest.dtype, manifest.max_rank)
    if manifest.identical_element_shapes and shape != header.element_shape:
        return header._replace(element_shape=shape)
    return header


def _check_slots(snapshot: Snapshot, handle: Handle, indices: Indices, values: Values) -> None:
    sums, where, dtype = handle.manifest.is_gradient, handle.where, handle.manifest.dtype
    done = 0
    for block in index_blocks(indices):
        rows = snapshot.rows(block)
        was_read = handle.read_marks.among(block)
        refused = was_read | put.refused_slots(rows["state"], sums)
        if refused.any():
            at = int(refused.argmax())
            put.check_slot(where, int(block[at]), int(rows["state"][at]), bool(was_read[at]), sums)
        held = np.flatnonzero(rows["state"] != UNWRITTEN)
        if not snapshot.geometry.ragged:  # All have one shape, so one sum stands for the rest.
            held = np.flatnonzero(rows["state"] == WRITTEN)[:1]
        for at, row in zip(held.tolist(), as_tuples(rows[held]), strict=True):
            shapes = snapshot.reader.shape(row), values.shape_at(done + at)
            put.check_sum(where, int(block[at]), row[STATE], *shapes, dtype)
        done += len(block)


def _total(terms: list[Array]) -> Array:
    """Add up in order. Narrow floats are rounded once, or many small terms would vanish."""
    dtype = terms[0].dtype
    total = terms[0].astype(np.float32 if is_small_float(dtype) or dtype == np.float16 else dtype)
    with np.errstate(all="ignore"):
        for term in terms[1:]:
            total += term.astype(total.dtype, copy=False)
        return total.astype(dtype, copy=False)


def _sum_repeats(handle: Handle, indices: Array, values: Values) -> tuple[Array, Values]:
    elements = [element for block in values.blocks() for element in elements_of(block)]
    positions = np.arange(len(indices))
    distinct, totals = [], []
    for index, chosen in groups(indices):
        terms = [elements[at] for at in positions[chosen].tolist()]
        for term in terms[1:]:
            put.check_sum(handle.where, index, WRITTEN, terms[0].shape, term.shape, term.dtype)
        distinct.append(index)
        totals.append(_total(terms) if len(terms) > 1 else terms[0])
    return np.array(distinct), Listed(totals)


def _add_held(snapshot: Snapshot, previous: Rows, block: Block) -> Block:
    written = np.flatnonzero(previous["state"] == WRITTEN)
    if not len(written):
        return block
    if isinstance(block, list):
        sums = list(block)
        for at, row in zip(written.tolist(), as_tuples(previous[written]), strict=True):
            sums[at] = _total([snapshot.reader.read_unmapped(row), block[at]])
        return sums
    held = np.empty((len(written), *block.shape[1:]), block.dtype)
    snapshot.reader.read_stacked(previous[written], held, mapped=False)
    block = block.copy()
    block[written] = _total([held, block[written]])
    return block
