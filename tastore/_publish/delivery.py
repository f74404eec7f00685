"""Putting an array together from whole shards, which were built elsewhere and maybe by others."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from tastore._folders.local import LocalFolder
from tastore._folders.location import remote_folder
from tastore._format.geometry import INDEX_FOLDER
from tastore._model.errors import StorageError, storage_error
from tastore._model.locations import PathLike, StorageOptions, is_url, local_location
from tastore._platform import system
from tastore._publish.lifecycle import staging
from tastore._publish.upload import uploading

_ARRIVING = "arriving"


class Site(Protocol):
    """Where a new array is put together. It pickles."""

    def deliver(self, folder: str, names: Sequence[str]) -> None:
        """Take these files out of a local folder. Delivering one again does no harm."""

    def commit(self, root_files: Mapping[str, bytes]) -> None:
        """Add the files that make it an array, once all others have been delivered."""


@contextmanager
def assembling(
    path: PathLike, array_uuid: str, replace: bool, storage_options: StorageOptions
) -> Iterator[Site]:
    """Yield a site, which the block must commit. If that fails, `path` is as it was."""
    if is_url(path):
        with uploading(remote_folder(path, storage_options), array_uuid, replace) as upload:
            yield upload
        return
    location = local_location(path)
    with staging(location, replace) as staged:
        for name in (INDEX_FOLDER, _ARRIVING):
            system.make_folder(os.path.join(staged, name))
        try:
            yield _SharedFolder(staged, location)
        except BaseException:
            with suppress(OSError):  # Away first, or a task that still runs could add a file.
                system.rename(staged, staged + "~")
            system.remove_folder(staged + "~")
            raise


@dataclass(frozen=True)
class _SharedFolder:
    staged: str
    location: str

    def deliver(self, folder: str, names: Sequence[str]) -> None:
        arriving = os.path.join(self.staged, _ARRIVING)
        if not os.path.isdir(arriving):
            raise StorageError(
                errno.ENOENT,
                f"This worker does not see the folder in which {self.location} is being built. "
                "Write to a filesystem that all workers mount at the same path, or to a URL.",
            )
        try:
            for name in names:
                # From another filesystem this is a copy, which must not be seen half done.
                private = os.path.join(arriving, uuid.uuid4().hex)
                shutil.move(os.path.join(folder, name), private, shutil.copyfile)
                system.sync(system.Descriptor(private))
                system.rename(private, os.path.join(self.staged, name))
        except OSError as error:
            raise storage_error(error, self.location) from None

    def commit(self, root_files: Mapping[str, bytes]) -> None:
        folder = LocalFolder(self.staged, writable=True)
        system.remove_folder(folder.path(_ARRIVING))
        for name, data in root_files.items():
            folder.put(name, data)
        folder.sync_entries(INDEX_FOLDER)
        folder.sync_entries()
