"""Telling an array, a damaged array, something else and nothing apart."""

import os
from contextlib import suppress

import numpy as np

from tastore._folders.folder import Folder, LocalFolder
from tastore._format.log import LOG, MAGIC
from tastore._format.manifest import MANIFEST, Manifest, read_manifest
from tastore._model.errors import ArrayNotFoundError, NotAnArrayError, damage

ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def has_log(folder: Folder) -> bool:
    """Tell whether a folder holds a tastore log, whatever has become of its other files."""
    start = np.empty(len(MAGIC), np.uint8)
    try:
        folder.reopened().read_many([(LOG, 0, start)])
    except (EOFError, *ABSENT):
        return False
    return start.tobytes() == MAGIC


def occupant(location: str) -> tuple[int, int] | None:
    """Identify what is at a path, so that a verdict on it can be tied to one thing."""
    try:
        status = os.lstat(location)
    except ABSENT:
        return None
    return status.st_ino, status.st_ctime_ns  # A new folder may get a removed one's number.


def find_manifest(folder: Folder) -> Manifest:
    """Read the manifest, telling no array from a damaged one."""
    is_local = isinstance(folder, LocalFolder)
    while not is_local or (before := occupant(folder.location)):
        with suppress(*ABSENT):
            return read_manifest(folder)
        is_damaged = has_log(folder)
        if is_local and occupant(folder.location) != before:
            continue  # Another process is creating or deleting it.
        if is_damaged:
            raise damage(folder.location, MANIFEST, "is missing")
        if not is_local:
            break
        raise NotAnArrayError(
            f"{folder.location} is not a tastore array: it has no {MANIFEST}. "
            "To bring other data in, use `tastore import`."
        )
    raise ArrayNotFoundError(
        f"There is no array at {folder.location}. Check the path, or make one with tastore.create."
    )
