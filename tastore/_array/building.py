"""Building an array out of sight, so that it appears whole or not at all."""

import dataclasses
import operator
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from tastore._array.handle import Handle
from tastore._array.opening import open_stored, start_store
from tastore._engine.store import Store
from tastore._folders.store_detection import read_manifest
from tastore._format.geometry import index_name
from tastore._format.manifest import StoreManifest
from tastore._model.entries import Header
from tastore._model.errors import storage_error
from tastore._model.fields import check_choice
from tastore._model.limits import MAX_SIZE
from tastore._model.locations import PathLike, StorageOptions, is_url, location_of
from tastore._publish.destination import Destination, assembling
from tastore._publish.lifecycle import root_files, staging


class Draft(Handle):
    """A writable handle on an array, or records, that nobody else sees yet."""

    def __init__(self, store: Store, where: str, destination: Destination | None = None) -> None:
        super().__init__(store, writable=True)
        self.where = where
        self._destination = destination
        self._released = [0] * len(store.manifest.columns)  # Shards, for each column.

    def release(self, stop: int) -> None:
        """Promise not to touch the elements before `stop` again.

        If the array is bound for elsewhere, their whole shards go there now and free the disk.
        """
        if self._destination is None:
            return
        limits = [stop // column.geometry.per_shard for column in self.current().columns()]
        if not any(map(operator.gt, limits, self._released)):
            return
        self.flush()
        columns, folders = self.current().columns(), self.store.manifest.column_folders
        for column, folder, first, limit in zip(
            columns, folders, self._released, limits, strict=True
        ):
            for shard in column.shards():
                if first <= shard < limit:
                    names = column.geometry.shard_name(shard), index_name(shard)
                    # A shard whose elements have no bytes has only an index.
                    paths = [os.path.join(folder, name) for name in names]
                    present = [one for one in paths if os.path.exists(f"{self.location}/{one}")]
                    self._destination.deliver(self.location, present)
        self._released = limits

    def release_all(self) -> None:
        self.release(2 * MAX_SIZE)


def is_replacing(if_exists: str) -> bool:
    check_choice("if_exists", if_exists, ("raise", "replace"))
    return if_exists == "replace"


@contextmanager
def building(
    path: PathLike,
    manifest: StoreManifest,
    if_exists: str,
    storage_options: StorageOptions = None,
    is_locked: bool = False,
) -> Iterator[Draft]:
    """Yield a writable handle on a hidden array, which goes to `path` if the block succeeds.

    The handle is closed afterwards; `open_built` opens the result. An array that is bound for a
    URL takes room in the temporary folder until `Draft.release` or the end of the block.
    `is_locked` is as for `staging`.
    """
    replace, location = is_replacing(if_exists), location_of(path)
    if not is_url(location):
        with staging(location, replace, is_locked=is_locked) as staged:
            draft = Draft(start_store(staged, manifest), location)
            yield draft
            draft.close()
        return
    fields = list(filter(None, manifest.column_folders))
    with assembling(location, manifest.uuid, replace, storage_options, fields) as destination:
        manifest = dataclasses.replace(manifest, uuid=destination.uuid)
        with drafting(destination, location, manifest) as draft:
            yield draft
            draft.flush()
            # The manifest as it is now, since the block may have set attrs.
            base = draft.current().log.base._replace(history=())
            files = root_files(read_manifest(draft.store.folder), base)
        destination.commit(files)


@contextmanager
def drafting(
    destination: Destination, where: str, manifest: StoreManifest, header: Header | None = None
) -> Iterator[Draft]:
    """Yield a private local array. The shards that the block writes in it go to `destination`."""
    try:
        with tempfile.TemporaryDirectory(prefix="tastore-") as private:
            # It is of no use after a power cut; the destination makes what it is given durable.
            draft = Draft(start_store(private, manifest, header, durable=False), where, destination)
            yield draft
            draft.release_all()
            draft.close()
    except OSError as error:
        raise storage_error(error, where) from None


def open_built(path: PathLike, storage_options: StorageOptions = None) -> Handle:
    """Open an array that has just been published: for writing, unless it is at a URL."""
    return open_stored(path, "r" if is_url(path) else "r+", storage_options)
