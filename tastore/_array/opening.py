"""Creating and opening stores, and flushing at exit those that were left open for writing."""

import atexit
import dataclasses
import os
import weakref
from contextlib import suppress
from typing import Any

from tastore._array.handle import Handle
from tastore._array.options import check_resumable
from tastore._engine.store import Store, open_store
from tastore._folders.folder import Folder
from tastore._folders.local import LocalFolder
from tastore._folders.location import as_absence, locate
from tastore._folders.store_detection import read_manifest
from tastore._format.link import split_version_id
from tastore._format.manifest import IsLinkError, Manifest, RecordsManifest, StoreManifest, new_uuid
from tastore._format.notes import empty_base
from tastore._links.store import LinkStore, open_link
from tastore._model.entries import Header
from tastore._model.errors import (
    ArrayExistsError,
    ArrayNotFoundError,
    InvalidArgumentError,
    StorageError,
    TensorArrayError,
    gone,
    storage_error,
)
from tastore._model.fields import check_choice
from tastore._model.limits import MAX_SIZE
from tastore._model.locations import PathLike, StorageOptions, local_location, location_of
from tastore._publish.lifecycle import is_array, is_foreign, staging, write_empty_store
from tastore._publish.link_files import link_uuid
from tastore._publish.scratch import Scratch
from tastore._rules.arguments import as_int, shown

_writers: weakref.WeakSet[Handle] = weakref.WeakSet()


def start_store(
    location: str, manifest: StoreManifest, header: Header | None = None, durable: bool = True
) -> Store:
    """Write an empty store into a folder that nobody else knows of yet, and open it."""
    folder = LocalFolder(location, writable=True, durable=durable and not manifest.temporary)
    write_empty_store(folder, manifest, empty_base(manifest, header))
    return Store(folder, manifest)


def create_temporary(manifest: Manifest, directory: PathLike | None) -> Handle:
    """Make an array in a scratch folder, which goes with the last handle that holds it."""
    scratch = Scratch(None if directory is None else local_location(directory))
    try:
        store = start_store(os.path.join(scratch.location, "array"), manifest)
    except OSError as error:
        raise storage_error(error, scratch.location) from None
    return Handle(store, writable=True, scratch=scratch)


def create_stored(location: str, manifest: StoreManifest, if_exists: str) -> Handle:
    """Make an array or records, or resume what is there. Many processes may race to do so."""
    check_choice("if_exists", if_exists, ("raise", "replace", "open"))
    while True:
        try:
            if if_exists != "open" or not is_array(location):
                with staging(location, replace=if_exists == "replace") as staged:
                    write_empty_store(LocalFolder(staged, True), manifest, empty_base(manifest))
        except ArrayExistsError:
            if if_exists != "open" or is_foreign(location):
                raise
        try:
            store = open_store(LocalFolder(location, writable=True))
        except ArrayNotFoundError:
            # Another process has just deleted it. Its stale handles must not take the next for it.
            manifest = dataclasses.replace(manifest, uuid=new_uuid())
            continue
        check_resumable(location, store.manifest, manifest)
        return _flushed_at_exit(Handle(store, writable=True))


def open_stored(
    path: PathLike,
    mode: str,
    storage_options: StorageOptions = None,
    uuid: str | None = None,
    version: Any = None,
) -> Handle:
    """Open an array, records, a link or a field. With a `uuid`, that very one and no later one."""
    check_choice("mode", mode, ("r", "r+"))
    location = location_of(path)
    version = None if version is None else as_int(version, "version", location)
    if version is not None and not 1 <= version <= MAX_SIZE:
        raise InvalidArgumentError(f"Versions of {location} count from 1, got {shown(version)}.")
    try:
        store = _open_store(locate(path, mode == "r+", storage_options), uuid, version)
        handle = Handle(store, mode == "r+" and isinstance(store, Store), None, storage_options)
    except StorageError as error:
        raise as_absence(error, location) from None
    except ArrayNotFoundError:
        if (field := _open_field(location, storage_options, uuid, version)) is None:
            raise
        handle = field
    if mode == "r+":
        _ = handle.writable_store  # Raises for a field or a link, with the advice for those.
    if uuid not in (None, handle.uuid):
        raise gone(handle.location)
    if version is not None and handle.version is None:
        raise InvalidArgumentError(
            f"Cannot open version {version} of {handle.where}: only a link has versions."
        )
    return _flushed_at_exit(handle)


def is_records(handle: Handle) -> bool:
    return handle.field is None and isinstance(handle.store.manifest, RecordsManifest)


def _open_store(folder: Folder, uuid: str | None, version: int | None) -> Store | LinkStore:
    while True:
        try:
            return open_store(folder)
        except IsLinkError as error:
            found = error.uuid
        wanted, number = (found, version) if uuid is None else split_version_id(uuid)
        try:
            return open_link(folder, wanted, number)
        except ArrayNotFoundError:
            if uuid is not None or link_uuid(folder) == found:  # Or it has just been replaced.
                raise


def _open_field(
    location: str, storage_options: StorageOptions, uuid: str | None, version: int | None
) -> Handle | None:
    """Open the field of records, or of a link of records, that the last part of a path names."""
    parent, _, name = location.rpartition("/")
    store: Store | LinkStore | None = None
    try:
        folder = locate(parent, False, storage_options)
        manifest = read_manifest(folder)
    except IsLinkError:
        manifest = (store := _open_store(folder, uuid, version)).manifest
    except (OSError, InvalidArgumentError):
        return None
    if name not in manifest.column_folders:
        return None
    if store is None and isinstance(folder, LocalFolder) and not os.path.isdir(location):
        return None
    field = manifest.column_folders.index(name)
    return Handle(store or Store(folder, manifest), False, None, storage_options, field)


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
                open_stored(handle.location, "r+", uuid=handle.uuid).close()
