"""Copying the elements of an array, or of records, into a new one."""

import functools
from typing import NamedTuple

import numpy as np

from tastore._array import indexing, streaming
from tastore._array.building import Draft
from tastore._array.handle import Handle
from tastore._array.opening import is_records, open_stored
from tastore._array.values import as_values
from tastore._array.writing import header_after, put_blocks
from tastore._engine.rescue import salvage
from tastore._engine.transaction import Transaction
from tastore._engine.view import View
from tastore._folders.location import locate
from tastore._model.dtypes import Array
from tastore._model.entries import CLEARED, WRITTEN, ZERO, blank_entries, set_shapes
from tastore._model.errors import ArrayNotFoundError, CorruptionError
from tastore._model.extras import Advance
from tastore._model.indices import Block
from tastore._model.locations import PathLike, StorageOptions
from tastore._model.shapes import Shape


def open_source(
    source: Handle | PathLike, skip_damaged: bool, storage_options: StorageOptions
) -> tuple[Handle, list[str]]:
    """Open what is to be copied. With `skip_damaged`, also say what had to be given up for that."""
    try:
        handle = source if isinstance(source, Handle) else open_stored(source, "r", storage_options)
        handle.store.read_attrs()  # An open handle may not have met the damage yet.
    except (CorruptionError, ArrayNotFoundError):
        if not skip_damaged:
            raise
        if isinstance(source, Handle):
            folder, uuid = source.store.folder.reopened(), source.store.manifest.uuid
        else:
            folder, uuid = locate(source, False, storage_options), None
        salvaged = salvage(folder)
        if salvaged is None or uuid not in (None, salvaged[0].manifest.uuid):
            raise
        store, losses = salvaged
        field = source.field if isinstance(source, Handle) else None
        return Handle(store, writable=False, field=field), losses
    return handle, []


class _Part(NamedTuple):
    """One column of a block of elements: the values of the written ones, and the others' shapes."""

    written: Array
    values: Block
    valueless: Array  # The entries of those that are zero or cleared.
    shapes: list[Shape]


def copy_elements(
    sources: list[Handle],
    target: Draft,
    view: View,
    read: streaming.Read,
    skip_damaged: bool,
    advance: Advance,
) -> list[int]:
    """Copy as many elements as `view` has, with their states. Return the ones left out.

    `sources` are the columns of one store. Each block of them is one call of `read`.
    """
    skipped: list[int] = []
    targets = list(map(target.on_field, range(len(sources)))) if is_records(target) else [target]
    per_shard, done = view.of(sources[0].number).geometry.per_shard, 0
    for shard in read(lambda now: now.of(sources[0].number).occupied_shards()):
        members = range(shard * per_shard, min(view.size, (shard + 1) * per_shard))
        for block in streaming.bounded_blocks(sources, members, read):
            parts, damaged = read(functools.partial(_read_block, sources, block, skip_damaged))
            target.store.change(_write_block, targets, parts, view.size)
            skipped += damaged
            advance((reached := int(block[-1]) + 1) - done)
            target.release(done := reached)
    appended = view.appended if is_records(target) else 0
    target.store.change(lambda last: Transaction(last).commit(view.size, appended, always=True))
    advance(view.size - done)
    return skipped


def _read_block(
    sources: list[Handle], indices: Array, skip_damaged: bool, view: View
) -> tuple[list[_Part], list[int]]:
    """Return each column's part, and the indices left out because some column is damaged there."""
    columns = [view.of(source.number) for source in sources]
    try:
        return [_read_part(*pair, indices) for pair in zip(columns, sources, strict=True)], []
    except CorruptionError:
        if not skip_damaged:
            raise
    damaged = sorted({i for c in columns for i in c.damaged(c.entries(indices, lenient=True))})
    indices = indices[~np.isin(indices, damaged)]
    return [_read_part(*pair, indices) for pair in zip(columns, sources, strict=True)], damaged


def _read_part(view: View, source: Handle, indices: Array) -> _Part:
    entries = view.entries(indices)
    written = indices[entries["state"] == WRITTEN]
    valueless = entries[(entries["state"] == ZERO) | (entries["state"] == CLEARED)]
    values = indexing.many(view, source, written, streaming=True)
    return _Part(written, values, valueless, view.geometry.shapes(valueless))


def _write_block(view: View, targets: list[Handle], parts: list[_Part], size: int) -> None:
    converted, header = [], view.header
    for target, part in zip(targets, parts, strict=True):
        values = as_values(
            part.values if len(part.written) else [], target.manifest.dtype, target.where
        )
        converted.append(values)
        if target.field is None:  # Only an array can be copied with another element shape.
            shapes = dict(zip(part.shapes, part.valueless["index"].tolist(), strict=True))
            for shape, position in values.distinct_shapes().items():
                shapes[shape] = int(part.written[position])
            for shape, index in shapes.items():
                header = header_after(target, header, index, shape)
    transaction = Transaction(view, header)
    for target, part, values in zip(targets, parts, converted, strict=True):
        put_blocks(transaction, target.number, part.written, values)
        copies = blank_entries(part.valueless["index"].copy(), target.manifest.width)
        copies["state"] = part.valueless["state"]
        set_shapes(copies, part.shapes)
        transaction.mark(copies, target.number)
    transaction.commit(size)
