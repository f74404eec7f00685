"""Building an array out of sight, so that it appears whole or not at all."""

import dataclasses
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from tastore._array.handle import Handle
from tastore._array.opening import check_choice, open_stored, start_array
from tastore._engine.commit import local_folder
from tastore._engine.store import Store
from tastore._format.geometry import index_name
from tastore._format.manifest import Manifest, read_manifest
from tastore._model.errors import storage_error
from tastore._model.limits import MAX_SIZE
from tastore._model.locations import PathLike, StorageOptions, is_url, location_of
from tastore._model.rows import Header
from tastore._publish.delivery import Site, assembling
from tastore._publish.lifecycle import root_files, staging


class Draft(Handle):
    """A writable handle on an array that nobody else sees yet."""

    def __init__(self, store: Store, where: str, site: Site | None = None) -> None:
        super().__init__(store, writable=True)
        self.where = where
        self._site = site
        self._released_shards = 0

    def release(self, stop: int) -> None:
        """Promise not to touch the elements before `stop` again.

        If the array is bound for elsewhere, their whole shards go there now and free the disk.
        """
        first, limit = self._released_shards, stop // self.store.current().per_shard
        if self._site is None or limit <= first:
            return
        self.flush()
        snapshot = self.store.current()
        for shard in snapshot.shards():
            if first <= shard < limit:
                names = [snapshot.geometry.shard_name(shard), index_name(shard)]
                # A shard whose elements have no bytes has only an index.
                present = [name for name in names if os.path.exists(f"{self.location}/{name}")]
                self._site.deliver(self.location, present)
        self._released_shards = limit

    def release_all(self) -> None:
        self.release(MAX_SIZE + self.store.current().per_shard)


def is_replacing(if_exists: str) -> bool:
    check_choice("if_exists", if_exists, ("raise", "replace"))
    return if_exists == "replace"


@contextmanager
def building(
    path: PathLike, manifest: Manifest, if_exists: str, storage_options: StorageOptions = None
) -> Iterator[Draft]:
    """Yield a writable handle on a hidden array, which goes to `path` if the block succeeds.

    The handle is closed afterwards; `open_built` opens the result. An array that is bound for a
    URL takes room in the temporary folder until `Draft.release` or the end of the block.
    """
    replace, location = is_replacing(if_exists), location_of(path)
    if not is_url(location):
        with staging(location, replace) as staged:
            draft = Draft(start_array(staged, manifest), location)
            yield draft
            draft.close()
        return
    with assembling(location, manifest.uuid, replace, storage_options) as site:
        manifest = dataclasses.replace(manifest, uuid=site.uuid)
        with drafting(site, location, manifest) as draft:
            yield draft
            last = draft.store.current()
            # The manifest as it is now, since the block may have set attrs.
            files = root_files(read_manifest(last.folder), last.size, last.header, last.shards())
        site.commit(files)


@contextmanager
def drafting(
    site: Site, where: str, manifest: Manifest, header: Header | None = None
) -> Iterator[Draft]:
    """Yield a private local array. The shards that the block writes in it go to `site`."""
    try:
        with tempfile.TemporaryDirectory(prefix="tastore-") as private:
            store = start_array(private, manifest, header)
            # It is of no use after a power cut; the site makes what it is given durable.
            local_folder(store.snapshot).durable = False
            store.folder = store.snapshot.folder.reopened()
            draft = Draft(store, where, site)
            yield draft
            draft.release_all()
            draft.close()
    except OSError as error:
        raise storage_error(error, where) from None


def open_built(path: PathLike, storage_options: StorageOptions = None) -> Handle:
    """Open an array that has just been published: for writing, unless it is at a URL."""
    return open_stored(path, "r" if is_url(path) else "r+", storage_options)
