"""The ops that change elements. Each runs under the store's lock, and checks before it writes."""

from typing import Any

import numpy as np

from tastore._array import sums
from tastore._array.handle import Handle, decline
from tastore._array.values import Pieces, Source, Values, as_values, kept
from tastore._engine.transaction import Transaction
from tastore._engine.view import View
from tastore._model.casting import convert
from tastore._model.dtypes import Array
from tastore._model.entries import DAMAGED, UNWRITTEN, WRITTEN, Header, has_value
from tastore._model.errors import InvalidArgumentError
from tastore._model.extras import progress_bar
from tastore._model.indices import Indices, as_index_array, index_blocks
from tastore._model.limits import MAX_SIZE
from tastore._model.shapes import Shape
from tastore._rules import put, take
from tastore._rules.arguments import as_ints, extremes, first_repeat, last_of_each

_MAX_ACCEPTED = 4096


def values_for(handle: Handle, value: Any, lengths: Any = None) -> Values:
    """Understand the values of many elements. It may run the user's code, so not under the lock."""
    manifest = handle.manifest
    if lengths is not None and manifest.layout == "stacked":
        raise InvalidArgumentError(
            f"Cannot use lengths with {handle.where}: it is stacked, so all its elements have one "
            "shape. Create it with None as the first dimension of its element_shape."
        )
    return as_values(
        value,
        manifest.dtype,
        handle.where,
        lengths=lengths,
        spool_folder=handle.store.folder.location,
        element_shape=manifest.element_shape,
    )


def write(handle: Handle, index: int | None, value: Any, replacing: bool) -> int:
    """Write one element, at the end if `index` is None, and return its index."""
    store = handle.writable_store
    element = convert(value, handle.manifest.dtype, handle.where)
    if handle.write_quickly is not decline:  # It may only have declined the cast, or a new shape.
        header_after(handle, store.last_view.header, index, element.shape)
        if (done := handle.write_quickly(index, element, replacing)) is not None:
            return done
    return store.change(_put_one, handle, index, element, replacing)


def _put_one(view: View, handle: Handle, index: int | None, value: Array, replacing: bool) -> int:
    size = view.size
    if index is None:
        index = size
    if not 0 <= index < size:
        _check_index(view, handle, index)
    header = view.header
    if value.shape != header.element_shape:
        header = header_after(handle, header, index, value.shape)
    state = UNWRITTEN if replacing or index >= size else view.state(index)
    if state == DAMAGED:
        raise view.entry_damage(index)
    if not replacing and (state != UNWRITTEN or handle.already_read.pages):
        is_read = index in handle.already_read
        put.check_slot(handle.where, index, state, is_read, handle.manifest.is_gradient)
        if state != UNWRITTEN:
            value = sums.added_to_one(view, handle, index, value)
    transaction = Transaction(view, header)
    transaction.put(index, value)
    transaction.commit(index + 1)
    if replacing and handle.already_read.pages:
        handle.already_read.discard(np.array([index]))
    if header is view.header and view.geometry.raw and not handle.already_read.pages:
        index_limit = MAX_SIZE if handle.is_dynamic(header) else 0
        shapes = handle.accepted.setdefault(header.element_shape, set())
        handle.write_quickly = handle.store.writer(view, [shapes], index_limit).write
    return index


def put_many(
    view: View,
    handle: Handle,
    indices: Indices | None,
    values: Values,
    progress: bool = False,
    replacing: bool = False,
    header: Header | None = None,
) -> Indices:
    """Write elements, at the end if `indices` is None, and return their indices."""
    header = header or view.header
    if indices is None:
        indices = range(view.size, view.size + len(values))
    put.check_value_count(handle.where, len(indices), len(values))
    if not len(indices):
        for shape in values.distinct_shapes():
            put.check_shape(handle.where, None, shape, header.element_shape)
        Transaction(view, header).commit()
        return indices
    lowest, highest = extremes(indices)
    _check_index(view, handle, lowest)
    _check_index(view, handle, highest)
    for shape, position in values.distinct_shapes().items():
        header = header_after(handle, header, int(indices[position]), shape)
    adds, targets = handle.manifest.is_gradient and not replacing, indices
    if (repeated := first_repeat(indices)) is not None:
        if replacing:
            positions = last_of_each(as_index_array(indices))
            targets, values = as_index_array(indices)[positions], kept(values, positions)
        else:
            put.check_slot(handle.where, repeated, WRITTEN, False, adds)
            targets, values = sums.repeats_summed(handle, as_index_array(indices), values)
    if not replacing:
        _check_slots(view, handle, targets, values)

    transaction, done = Transaction(view, header), 0
    with progress_bar(progress, "Writing", len(targets)) as advance:
        for block in values.blocks():
            chosen = as_index_array(targets[done : (done := done + len(block))])
            transaction.put(chosen, sums.added_to_held(view, chosen, block) if adds else block)
            advance(len(block))
    transaction.commit(highest + 1)
    for block in index_blocks(targets) if replacing and handle.already_read.pages else ():
        handle.already_read.discard(block)
    return indices


def put_blocks(transaction: Transaction, number: int, indices: Indices, values: Values) -> None:
    """Give checked values to distinct elements of one column."""
    done = 0
    for block in values.blocks():
        transaction.put(as_index_array(indices[done : (done := done + len(block))]), block, number)


def split(handle: Handle, value: Any, lengths: Any, progress: bool) -> None:
    store = handle.writable_store
    piece_lengths = as_ints(lengths, "lengths", handle.where)
    source = Source(value, handle.manifest.dtype, handle.where, spool_folder=handle.location)
    put.check_lengths(handle.where, piece_lengths, source.length)

    def commit(view: View) -> None:
        header, count = view.header, len(piece_lengths)
        put.check_piece_count(handle.where, count, view.size, handle.is_dynamic(header))
        if not handle.manifest.is_gradient:
            header = header._replace(split_count=count)
        pieces = Pieces(source, piece_lengths)
        put_many(view, handle, range(count), pieces, progress, header=header)

    store.change(commit)


def clear(view: View, where: str, indices: Indices) -> None:
    """Free, in every column, the elements that have a value or are zero."""
    take.check_range(where, indices, view.size)
    transaction = Transaction(view)
    for block in index_blocks(indices if isinstance(indices, range) else np.unique(indices)):
        for number, column in enumerate(view.columns()):
            entries = column.entries(block)
            transaction.empty(entries[has_value(entries)], number)
    transaction.commit()


def header_after(handle: Handle, header: Header, index: int | None, shape: Shape) -> Header:
    """Check that an element may have this shape, and return the header once it has."""
    accepted = handle.accepted.setdefault(header.element_shape, set())
    if shape in accepted:
        return header
    manifest = handle.manifest
    put.check_shape(handle.where, index, shape, header.element_shape)
    put.check_storable(handle.where, shape, manifest.dtype, manifest.max_rank)
    if manifest.identical_element_shapes and shape != header.element_shape:
        return header._replace(element_shape=shape)
    if len(accepted) < _MAX_ACCEPTED:
        accepted.add(shape)
    return header


def _check_index(view: View, handle: Handle, index: int) -> None:
    has_gradients = bool(view.header.sources)
    put.check_index(handle.where, index, view.size, handle.is_dynamic(view.header), has_gradients)


def _check_slots(view: View, handle: Handle, indices: Indices, values: Values) -> None:
    adds, where, done = handle.manifest.is_gradient, handle.where, 0
    for block in index_blocks(indices):
        entries = view.entries(block)
        was_read = handle.already_read.among(block)
        refused = was_read | put.refused_slots(entries["state"], adds)
        if refused.any():
            at = int(refused.argmax())
            put.check_slot(where, int(block[at]), int(entries["state"][at]), was_read[at], adds)
        if adds:
            sums.check_block(view, handle, entries, values, done)
        done += len(block)
