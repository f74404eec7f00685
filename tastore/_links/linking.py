"""Making a link, or its next version, while other hosts may be doing the same."""

import os
from collections.abc import Callable, Sequence

from tastore._engine.store import Store, open_store
from tastore._folders.folder import Folder
from tastore._folders.local import LocalFolder
from tastore._folders.objects.folder import RemoteFolder
from tastore._format.link import Version, encode_version, version_id, version_name
from tastore._format.manifest import MANIFEST, encode_link_manifest, new_uuid
from tastore._links.next_version import NextVersion, PartPrefix, linked_manifest, prefixes_of_link
from tastore._links.parts import relative_path
from tastore._links.store import LinkStore, open_link
from tastore._model.errors import ArrayExistsError, ArrayNotFoundError, storage_error
from tastore._publish import lifecycle, own_objects
from tastore._publish.link_files import link_uuid, publish_file, remove_versions

# A part's store, and its field if it is only that. It is opened anew for each try, so that there
# may be more parts than open files.
OpenPart = Callable[[], tuple[Store | LinkStore, str | None]]


def link_parts(folder: Folder, parts: Sequence[OpenPart], if_exists: str) -> LinkStore:
    """Return the version that holds the parts. Each step is one file, so a kill spoils nothing."""
    try:
        while True:
            uuid = link_uuid(folder)
            if uuid is None:
                link = _start(folder, parts, if_exists, None)
            elif if_exists == "append":
                link = _append(folder, parts, uuid)
            elif if_exists == "replace":
                link = _start(folder, parts, if_exists, uuid)
            else:
                raise ArrayExistsError(
                    f"There is already a link at {folder.location}. Choose another path, or pass "
                    'if_exists="append" to add to it or if_exists="replace" to start over.'
                )
            if link is not None:
                return link
    except OSError as error:
        raise storage_error(error, folder.location) from None


def _start(
    folder: Folder, parts: Sequence[OpenPart], if_exists: str, replaced: str | None
) -> LinkStore | None:
    """Make version 1 under a new UUID, and name that. Return None if another host was first."""
    uuid = new_uuid()
    version = _with_parts(folder, None, parts).version(version_id(uuid, 1))
    link = LinkStore(folder, version)
    if replaced is None and not _vacate(link, if_exists == "replace"):
        return None
    _publish(folder, version)
    if not publish_file(folder, MANIFEST, encode_link_manifest(uuid), replaced is not None):
        remove_versions(folder, uuid)
        return None
    if replaced is not None:
        remove_versions(folder, replaced)
    return link


def _append(folder: Folder, parts: Sequence[OpenPart], uuid: str) -> LinkStore | None:
    """Add a version, if the parts have gained. Return None if the link has gone meanwhile."""
    taken = None
    while True:
        try:
            # A listing may lag behind on a shared filesystem, so a loser asks for the winner's.
            last = open_link(folder, uuid)
            last = open_link(folder, uuid, taken) if taken and last.number < taken else last
        except ArrayNotFoundError:
            if link_uuid(folder) == uuid:
                raise
            return None
        upcoming = _with_parts(folder, last.version, parts)
        if upcoming.size == last.manifest.size:
            return last
        version = upcoming.version(version_id(uuid, taken := last.number + 1))
        if _publish(folder, version):
            if link_uuid(folder) == uuid:
                return LinkStore(folder, version)
            remove_versions(folder, version.manifest.uuid)
            return None


def _publish(folder: Folder, version: Version) -> bool:
    return publish_file(folder, version_name(version.manifest.uuid), encode_version(version))


def _with_parts(folder: Folder, before: Version | None, parts: Sequence[OpenPart]) -> NextVersion:
    upcoming = NextVersion(folder, before)
    for open_part in parts:
        store, field = open_part()
        relative_path(folder.location, store.folder.location)  # Raises if it is out of reach.
        size = store.current().size  # First: the shape, and the flush, must cover what is linked.
        location = "/".join(filter(None, (store.folder.location, field)))
        upcoming.agree_with(location, linked_manifest(store, field))
        if isinstance(store, LinkStore):
            for prefix in prefixes_of_link(store, field):
                upcoming.add(prefix)
        else:
            _flush(store)
            upcoming.add(PartPrefix(store, field, size))
    return upcoming


def _flush(store: Store) -> None:
    if isinstance(store.folder, LocalFolder) and not store.current().is_flushed:
        open_store(LocalFolder(store.folder.location, writable=True)).flush()


def _vacate(link: LinkStore, may_replace: bool) -> bool:
    """Make room where an array is. Return False if a link has come meanwhile."""
    folder, location = link.folder, link.folder.location
    if isinstance(folder, RemoteFolder):
        is_array = own_objects.is_array(folder) or folder.claim() is not None
        is_taken = is_array or folder.exists(MANIFEST)
    else:
        is_array = lifecycle.is_array(location)
        is_taken = is_array or os.path.isfile(location) or os.path.lexists(f"{location}/{MANIFEST}")
    if not is_taken:
        return True
    if link_uuid(folder) is not None:
        return False
    if not is_array:
        raise ArrayExistsError(
            f"{location} is a file, or has an {MANIFEST} that is damaged or not tastore's, so it "
            "is never replaced. Choose another path, or remove that yourself."
        )
    if not may_replace:
        raise ArrayExistsError(
            f"There is already an array at {location}, and it is no link. Choose another path, or "
            'pass if_exists="replace".'
        )
    for part in link.part_locations():
        if f"{part}/".startswith(f"{location}/"):
            raise ArrayExistsError(
                f"Cannot replace the array at {location} with a link: that would delete the part "
                f"{part}. Choose another path."
            )
    if isinstance(folder, RemoteFolder):
        own_objects.delete_remote_array(folder)
    else:
        lifecycle.delete_array(location)
    return True
