"""Building an array out of sight, so that it appears whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager

from tastore._array.handle import Handle
from tastore._array.opening import check_choice, open_stored, start_array
from tastore._storage.lifecycle import staging
from tastore._storage.location import PathLike, StorageOptions, is_url, local_location
from tastore._storage.manifest import Manifest


@contextmanager
def building(
    path: PathLike, manifest: Manifest, if_exists: str, storage_options: StorageOptions = None
) -> Iterator[Handle]:
    """Yield a writable handle on a hidden array, which goes to `path` if the block succeeds.

    The handle is closed afterwards; `open_built` opens the result.
    """
    check_choice("if_exists", if_exists, ("raise", "replace"))
    location = local_location(path)
    with staging(location, if_exists == "replace") as staged:
        target = Handle(start_array(staged, manifest), writable=True)
        target.where = location
        yield target
        target.close()


def open_built(path: PathLike, storage_options: StorageOptions = None) -> Handle:
    """Open an array that has just been published: for writing, unless it is at a URL."""
    return open_stored(path, "r" if is_url(path) else "r+", storage_options)
