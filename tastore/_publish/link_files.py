"""Making and removing a link's own files. Its folder may hold anything else, such as its parts.

There is no lock. Of the hosts that make one name at once, exactly one succeeds.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from tastore._folders.folder import ABSENT, Folder
from tastore._folders.local import LocalFolder
from tastore._folders.objects.folder import RemoteFolder
from tastore._folders.recognition import read_manifest
from tastore._format.link import VERSION_FILE, VERSIONS_FOLDER
from tastore._format.manifest import MANIFEST, IsLinkError
from tastore._model.errors import ArrayExistsError, CorruptionError
from tastore._platform import system
from tastore._publish.ownership import delete_objects


def link_uuid(folder: Folder) -> str | None:
    """Return the UUID of the link in a folder, or None if it holds none."""
    try:
        read_manifest(folder)
    except IsLinkError as link:
        return link.uuid
    except (CorruptionError, *ABSENT):
        pass
    return None


def version_files(folder: Folder, prefix: str = "") -> list[str]:
    """List the files in the versions' folder that are tastore's, and whose names start so."""
    names: list[str] = []
    if isinstance(folder, RemoteFolder):
        names = folder.child(VERSIONS_FOLDER).names()
    else:
        with suppress(*ABSENT):
            names = os.listdir(f"{folder.location}/{VERSIONS_FOLDER}")
    return [name for name in names if name.startswith(prefix) and VERSION_FILE.fullmatch(name)]


def publish_file(folder: Folder, name: str, data: bytes, replace: bool = False) -> bool:
    """Make a whole file, durably. Return False if the name is taken, and is not to be replaced."""
    try:
        if not isinstance(folder, RemoteFolder):
            _publish_locally(LocalFolder(folder.location, writable=True), name, data, replace)
        elif replace:
            folder.perform(("put", folder.key(name), data))
        else:
            folder.create(name, data)
    except FileExistsError:
        return False
    return True


def remove_versions(folder: Folder, prefix: str = "") -> None:
    """Remove those of one UUID or `version_id`; by default all, with what killed writers left."""
    names = [f"{VERSIONS_FOLDER}/{name}" for name in version_files(folder, prefix)]
    _remove(folder, names)


def delete_local_link(folder: LocalFolder) -> None:
    _remove(folder, [MANIFEST])
    folder.sync_entries()  # Or a power cut could bring back a link without versions.
    remove_versions(folder)
    with suppress(OSError):  # They stay if anything else is in them.
        os.rmdir(folder.path(VERSIONS_FOLDER))
        os.rmdir(folder.location)


def check_holds_no_more(folder: LocalFolder) -> None:
    """An array takes the place of a whole folder, so it may replace only a link that is alone."""
    if link_uuid(folder) is None:
        return
    for name in sorted(set(os.listdir(folder.location)) - {MANIFEST, VERSIONS_FOLDER})[:1]:
        raise ArrayExistsError(
            f"Cannot replace the link at {folder.location} with an array: its folder also holds "
            f"{name!r}, which would be lost. Choose another path."
        )


def _publish_locally(folder: LocalFolder, name: str, data: bytes, replace: bool) -> None:
    versions = Path(folder.path(VERSIONS_FOLDER))
    made = [one for one in (versions, *versions.parents) if not one.exists()]
    system.make_folder(folder.location)
    folder.make_subfolder(VERSIONS_FOLDER)
    # Named like a version, so that deleting the link removes it if this process is killed.
    file = system.create_file(str(versions / f"{0:032}-{0:010}.arrow.{uuid4().hex}"))
    try:
        system.write_at(file, data, 0, len(data))
        system.sync(file)
        _name(file, folder.path(name), replace)
    finally:
        with suppress(FileNotFoundError):
            system.remove_file(file.path)
    for parent in {Path(folder.path(name)).parent, *(one.parent for one in made)}:
        LocalFolder(str(parent)).sync_entries()


def _name(file: system.Descriptor, path: str, replace: bool) -> None:
    if replace:
        system.rename(file.path, path)
        return
    try:
        os.link(file.path, path)
    except FileExistsError:
        # NFS sends a call again if the reply is lost, and then reports the caller's own link.
        if not os.path.samefile(file.path, path):
            raise


def _remove(folder: Folder, names: Sequence[str]) -> None:
    if isinstance(folder, RemoteFolder):
        delete_objects(folder, names)
        return
    for name in names:
        with suppress(FileNotFoundError):
            system.remove_file(f"{folder.location}/{name}")
