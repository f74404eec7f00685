"""Copying the elements of one array into a new one."""

from typing import Any

import numpy as np

from tastore._array.building import Draft
from tastore._array.handle import Handle
from tastore._array.looking import look
from tastore._array.opening import new_manifest, open_stored
from tastore._array.values import as_values
from tastore._array.writing import header_after, put_many
from tastore._engine.commit import Commit
from tastore._engine.rescue.salvage import salvage
from tastore._engine.snapshot import Snapshot
from tastore._folders.location import locate
from tastore._format.manifest import Manifest
from tastore._model.errors import ArrayNotFoundError, CorruptionError, InvalidArgumentError
from tastore._model.extras import Advance
from tastore._model.locations import PathLike, StorageOptions
from tastore._model.rows import (
    CLEARED,
    DAMAGED,
    WRITTEN,
    ZERO,
    Block,
    Rows,
    as_tuples,
    blank_rows,
    set_shapes,
    spans,
)
from tastore._model.shapes import Shape

_OPTIONS = (
    "dtype",
    "size",
    "dynamic_size",
    "element_shape",
    "identical_element_shapes",
    "clear_after_read",
    "tensor_array_name",
    "compression",
    "attrs",
)


def check_options(where: str, options: dict[str, Any]) -> None:
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise InvalidArgumentError(
            f"Cannot make {where}: unknown options {unknown}. tastore.create takes {_OPTIONS}."
        )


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
            folder, uuid = source.store.folder.reopened(), source.manifest.uuid
        else:
            folder, uuid = locate(source, False, storage_options), None
        salvaged = salvage(folder)
        if salvaged is None or uuid not in (None, salvaged[0].manifest.uuid):
            raise
        return Handle(salvaged[0], writable=False), salvaged[1]
    return handle, []


def manifest_of_copy(source: Handle, where: str, options: dict[str, Any]) -> Manifest:
    """Describe a copy that is like `source`, but for `options`."""
    check_options(where, options)
    snapshot, manifest = source.store.current(), source.manifest
    inherited = {name: getattr(manifest, name) for name in _OPTIONS}
    inherited["size"] = snapshot.size
    inherited["attrs"] = source.store.read_attrs()
    # Clearing is what a temporary array does by default, and a copy is made to be kept.
    inherited["clear_after_read"] &= not manifest.temporary
    if manifest.layout == "stacked":
        inherited["element_shape"] = snapshot.header.element_shape
    if "element_shape" in options:  # Or a stacked array could not be made ragged by its shape.
        inherited["identical_element_shapes"] = False
    if options.get("size", 0) is None:
        options = options | {"size": snapshot.size}
    copy = new_manifest(where, **inherited | options)
    if copy.size < snapshot.size:
        raise InvalidArgumentError(
            f"Cannot copy {source.where} to {where}: size={copy.size} is less than its "
            f"{snapshot.size} elements."
        )
    return copy


def copy_elements(
    source: Handle, target: Draft, indices: range, skip_damaged: bool, advance: Advance
) -> list[int]:
    """Copy those elements with their states, block by block. Return the ones left out."""
    skipped: list[int] = []
    per_shard = source.store.current().per_shard
    done = indices.start
    for shard in source.store.read(Snapshot.occupied_shards):
        first, stop = (
            max(indices.start, shard * per_shard),
            min(indices.stop, (shard + 1) * per_shard),
        )
        if first >= stop:
            continue
        members = np.arange(first, stop)
        nbytes = source.store.current().rows(members, lenient=True)["nbytes"]
        for span in spans(nbytes):
            skipped += _copy_block(source, target, members[span], skip_damaged)
            advance(first + span.stop - done)
            done = first + span.stop
            target.release(done)
    advance(indices.stop - done)
    return skipped


def _copy_block(source: Handle, target: Handle, indices: Any, skip_damaged: bool) -> list[int]:
    def fetch(snapshot: Snapshot, lenient: bool = False) -> tuple[Rows, Block, list[Shape]]:
        rows = snapshot.rows(indices, lenient)
        if lenient:
            rows["state"][np.isin(indices, snapshot.reader.damaged(rows))] = DAMAGED
        values = look(snapshot, source, indices[rows["state"] == WRITTEN], streaming=True)
        shapes = [snapshot.reader.shape(row) for row in as_tuples(rows[_is_valueless(rows)])]
        return rows, values, shapes

    try:
        rows, values, shapes = source.store.read(fetch)
    except CorruptionError:
        if not skip_damaged:
            raise
        rows, values, shapes = source.store.read_locked(lambda state: fetch(state, lenient=True))
    if len(values):
        converted = as_values(values, target.manifest.dtype, target.where)
        target.store.change(put_many, target, indices[rows["state"] == WRITTEN], converted)
    if shapes:
        target.store.change(_copy_states, target, rows[_is_valueless(rows)], shapes)
    return list(indices[rows["state"] == DAMAGED].tolist())


def _is_valueless(rows: Rows) -> Any:
    return (rows["state"] == ZERO) | (rows["state"] == CLEARED)


def _copy_states(snapshot: Snapshot, target: Handle, rows: Rows, shapes: list[Shape]) -> None:
    header = snapshot.header
    for shape, index in dict(zip(shapes, rows["index"].tolist(), strict=True)).items():
        header = header_after(target, header, index, shape)
    copies = blank_rows(rows["index"], target.manifest.width)
    copies["state"] = rows["state"]
    set_shapes(copies, shapes)
    commit = Commit(snapshot, header)
    commit.mark(copies)
    commit.finish(snapshot.size)
