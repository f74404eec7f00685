"""Making and removing a link's own files. Its folder may hold anything else, such as its parts.

There is no lock. Of the hosts that make one name at once, exactly one succeeds.
"""

import os
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from tastore._folders.folder import ABSENT, Folder
from tastore._folders.local import LocalFolder
from tastore._folders.objects.folder import RemoteFolder
from tastore._folders.store_detection import read_manifest
from tastore._format.link import VERSION_FILE, VERSIONS_FOLDER
from tastore._format.manifest import MANIFEST, IsLinkError
from tastore._model.errors import CorruptionError
from tastore._platform import system
from tastore._publish.own_objects import delete_objects
from tastore._publish.user_folder import share_like


def link_uuid(folder: Folder) -> str | None:
    """Return the UUID of the link in a folder, or None if it holds none."""
    try:
        read_manifest(folder)
    except IsLinkError as link:
        return link.uuid
    except (CorruptionError, *ABSENT):
        pass
    return None


def version_files(folder: Folder, prefix: str) -> list[str]:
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


def remove_versions(folder: Folder, prefix: str) -> None:
    """Remove the files of all versions of one UUID, or the file of one `version_id`."""
    names = [f"{VERSIONS_FOLDER}/{name}" for name in version_files(folder, prefix)]
    if isinstance(folder, RemoteFolder):
        delete_objects(folder, names)
        return
    for name in names:
        system.remove_file(f"{folder.location}/{name}")


def _publish_locally(folder: LocalFolder, name: str, data: bytes, replace: bool) -> None:
    versions = Path(folder.path(VERSIONS_FOLDER))
    made = [one for one in (versions, *versions.parents) if not one.exists()]
    system.make_folder(folder.location)
    folder.make_subfolder(VERSIONS_FOLDER)
    # Named like a version, so that deleting the link removes it if this process is killed.
    file = system.create_file(str(versions / f"{0:032}-{0:010}.arrow.{uuid4().hex}"))
    try:
        share_like(file.path, folder.path(MANIFEST))  # Or one host's umask could shut others out.
        system.write_at(file, data, 0, len(data))
        system.sync(file)
        _give_name(file, folder.path(name), replace)
    finally:
        system.remove_file(file.path)
    for parent in {Path(folder.path(name)).parent, *(one.parent for one in made)}:
        LocalFolder(str(parent)).sync_entries()


def _give_name(file: system.Descriptor, path: str, replace: bool) -> None:
    if replace:
        system.rename(file.path, path)
        return
    try:
        os.link(file.path, path)
    except FileExistsError:
        # NFS sends a call again if the reply is lost, and then reports the caller's own link.
        if not os.path.samefile(file.path, path):
            raise
