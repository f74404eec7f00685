"""Making and opening handles."""

import atexit
import dataclasses
import os
import weakref
from contextlib import suppress
from typing import Any
from uuid import uuid4

from tastore._array.attrs import as_attrs
from tastore._array.handle import Handle
from tastore._engine.commit import gone
from tastore._engine.store import Store, open_store
from tastore._folders.folder import LocalFolder
from tastore._folders.location import locate
from tastore._format.codec import COMPRESSIONS
from tastore._format.manifest import Manifest
from tastore._model.dtypes import as_dtype
from tastore._model.errors import (
    ArrayExistsError,
    ArrayNotFoundError,
    InvalidArgumentError,
    TensorArrayError,
    storage_error,
)
from tastore._model.limits import MAX_RANK, MAX_UNDECLARED_RAGGED_RANK
from tastore._model.locations import PathLike, StorageOptions, local_location
from tastore._model.rows import Header
from tastore._model.shapes import as_partial_shape, is_full
from tastore._publish.lifecycle import is_foreign, staging, write_empty_array
from tastore._publish.scratch import Scratch
from tastore._rules import put
from tastore._rules.arguments import as_size, as_text

_MATCHED_ON_RESUME = (
    "dtype",
    "element_shape",
    "size",
    "dynamic_size",
    "identical_element_shapes",
    "clear_after_read",
    "tensor_array_name",
    "compression",
)


_writers: weakref.WeakSet[Handle] = weakref.WeakSet()


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise InvalidArgumentError(f"{name} must be one of {choices}, got {value!r}.")


def new_manifest(
    where: str,
    dtype: Any,
    size: Any = None,
    *,
    dynamic_size: bool | None = None,
    element_shape: Any = None,
    identical_element_shapes: bool = False,
    clear_after_read: bool = False,
    tensor_array_name: str | None = "",
    compression: str | None = None,
    attrs: Any = None,
    temporary: bool = False,
) -> Manifest:
    """Check the options of `tastore.create`, and return the array that they describe."""
    check_choice("compression", compression, COMPRESSIONS)
    dtype, shape = as_dtype(dtype), as_partial_shape(element_shape)
    is_stacked = is_full(shape) or bool(identical_element_shapes)
    max_rank = MAX_RANK if is_stacked else MAX_UNDECLARED_RAGGED_RANK
    if shape is not None:
        max_rank = len(shape)
    if is_full(shape):
        put.check_storable(where, shape, dtype, max_rank)
    attrs = as_attrs({} if attrs is None else attrs, where)
    return Manifest(
        dtype=dtype,
        layout="stacked" if is_stacked else "ragged",
        compression=compression,
        size=0 if size is None else as_size(size, where),
        dynamic_size=size is None if dynamic_size is None else bool(dynamic_size),
        element_shape=shape,
        identical_element_shapes=bool(identical_element_shapes),
        clear_after_read=bool(clear_after_read),
        tensor_array_name=as_text(tensor_array_name or "", "tensor_array_name"),
        max_rank=max_rank,
        temporary=temporary,
        created_attrs=attrs,
        attrs=attrs,
    )


def start_array(location: str, manifest: Manifest, header: Header | None = None) -> Store:
    """Write an empty array into a folder that nobody else knows of yet, and open it."""
    header = header or Header(manifest.element_shape)
    return Store(write_empty_array(location, manifest, header), manifest)


def create_temporary(manifest: Manifest, directory: PathLike | None) -> Handle:
    scratch = Scratch(None if directory is None else local_location(directory))
    try:
        store = start_array(os.path.join(scratch.location, "array"), manifest)
    except OSError as error:
        raise storage_error(error, scratch.location) from None
    return Handle(store, writable=True, scratch=scratch)


def create_stored(location: str, manifest: Manifest, if_exists: str) -> Handle:
    check_choice("if_exists", if_exists, ("raise", "replace", "open"))
    while True:
        try:
            with staging(location, replace=if_exists == "replace") as staged:
                write_empty_array(staged, manifest, Header(manifest.element_shape))
        except ArrayExistsError:
            if if_exists != "open" or is_foreign(location):
                raise
        try:
            store = open_store(LocalFolder(location, writable=True))
        except ArrayNotFoundError:
            # Another process has just deleted it. Its stale handles must not take the next for it.
            manifest = dataclasses.replace(manifest, uuid=uuid4().hex)
            continue
        _check_resumable(location, store.manifest, manifest)
        return _flushed_at_exit(Handle(store, writable=True))


def open_stored(
    path: PathLike, mode: str, storage_options: StorageOptions = None, uuid: str | None = None
) -> Handle:
    """With a `uuid`, open that very array and no later one at its path."""
    check_choice("mode", mode, ("r", "r+"))
    store = open_store(locate(path, mode == "r+", storage_options))
    if uuid not in (None, store.manifest.uuid):
        raise gone(store.folder.location)
    return _flushed_at_exit(Handle(store, mode == "r+", storage_options=storage_options))


def _flushed_at_exit(handle: Handle) -> Handle:
    if handle.writable and not handle.manifest.temporary:
        _writers.add(handle)
    return handle


@atexit.register
def _flush_open_writers() -> None:
    """Show Zarr readers what a script has written and not closed. Nothing is lost without it."""
    for writer in list(_writers):
        for handle in [writer, *writer.gradients.values()] if writer.open_store else []:
            with suppress(TensorArrayError):
                # Through new maps: what became of the files since the last op is not known.
                open_stored(handle.location, "r+", uuid=handle.manifest.uuid).close()


def _check_resumable(location: str, found: Manifest, wanted: Manifest) -> None:
    old, new = found.to_fields(), wanted.to_fields()
    differences = [
        f"{name} was {old[name]!r}, not {new[name]!r}"
        for name in _MATCHED_ON_RESUME
        if old[name] != new[name]
    ]
    for key, value in wanted.attrs.items():
        if key not in found.created_attrs:
            differences.append(f"attr {key!r} was not set, not {value!r:.200}")
        elif found.created_attrs[key] != value:
            differences.append(
                f"attr {key!r} was {found.created_attrs[key]!r:.200}, not {value!r:.200}"
            )
    if differences:
        raise InvalidArgumentError(
            f"Cannot resume {location}: at its creation, {'; '.join(differences)}. Pass the same "
            'options, or start over with if_exists="replace".'
        )
