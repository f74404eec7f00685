"""Which of the objects under a URL are tastore's, and removing those and no others.

Users keep other things there too, such as a README or another array. A *column* is a place where
an array keeps shards: "" for a plain array's own folder, or the subfolder of a field of records.
The subfolder of a link's versions counts as its one column.
"""

import json
import re
from collections.abc import Collection, Sequence

from tastore._folders.objects.claim import CLAIM, Claim
from tastore._folders.objects.folder import RemoteFolder
from tastore._folders.recognition import find_manifest, has_log
from tastore._format.link import VERSION_FILE, VERSIONS_FOLDER
from tastore._format.manifest import ARRAY_LOG, MANIFEST, RECORDS_LOG, IsLinkError
from tastore._format.zarr import ZARR_JSON
from tastore._model.errors import ArrayNotFoundError, CorruptionError, NotAnArrayError

PLAIN = ("",)

_ROOT_FILES = (MANIFEST, ZARR_JSON, ARRAY_LOG, RECORDS_LOG)  # In the order of their removal.
_COLUMN_FILE = r"zarr\.json|c\.\d+(\.0)*|index/\d+\.arrow"
_OF_FIELD = re.compile(_COLUMN_FILE)
_OF_PLAIN_ARRAY = re.compile(rf"(grad/[0-9a-f]{{32}}/)?(attrs\.arrow|log|{_COLUMN_FILE})")
_HIDDEN = re.compile(r"\.tastore-[0-9a-f]{32}/")
_KEYS_PER_DELETE = 1000


def hidden_folder(folder: RemoteFolder, uuid: str) -> RemoteFolder:
    """Return a subfolder for an upload's own use."""
    return folder.child(f".tastore-{uuid}")


def is_hidden(name: str) -> bool:
    return _HIDDEN.match(name) is not None


def is_own(name: str, columns: Collection[str]) -> bool:
    """Tell whether an array with these columns has a file of this name."""
    field, _, rest = name.partition("/")
    if VERSIONS_FOLDER in columns:
        if name == MANIFEST or (field == VERSIONS_FOLDER and VERSION_FILE.fullmatch(rest)):
            return True
        others = [column for column in columns if column != VERSIONS_FOLDER]
        return bool(others) and is_own(name, others)
    if name in (MANIFEST, ZARR_JSON) or (name == RECORDS_LOG and any(columns)):
        return True
    if "" in columns and _OF_PLAIN_ARRAY.fullmatch(name):
        return True
    return field in columns and _OF_FIELD.fullmatch(rest) is not None


def own_names(folder: RemoteFolder, columns: Collection[str]) -> list[str]:
    return [name for name in folder.names() if is_own(name, columns)]


def is_array(folder: RemoteFolder) -> bool:
    """Tell whether there is an array, damaged or not."""
    try:
        find_manifest(folder)
    except ArrayNotFoundError:
        return False
    except CorruptionError:
        return has_log(folder)
    except IsLinkError:
        pass
    return True


def columns_in_use(folder: RemoteFolder, has_array: bool, claim: Claim | None) -> tuple[str, ...]:
    """Return the columns of the array that is there, and of uploads that did not finish."""
    # Until a replace removes the old array, its own objects are all in a hidden folder.
    columns = set(claim.columns if claim and not (has_array and claim.spares_array) else ())
    if has_array:
        try:
            columns.update(find_manifest(folder).column_folders)
        except CorruptionError:
            columns.update(_field_names(folder) or PLAIN)
        except IsLinkError:
            columns.add(VERSIONS_FOLDER)
    return tuple(sorted(columns))


def _field_names(folder: RemoteFolder) -> list[str]:
    """Return the members of the Zarr group that records are; a plain array has none."""
    (data,) = folder.read_each([ZARR_JSON])
    try:
        members = list(json.loads(data or b"")["consolidated_metadata"]["metadata"])
    except (ValueError, TypeError, KeyError):
        return []
    # Consolidating anew also lists an array that a user has put inside.
    manifests = folder.read_each([f"{member}/{MANIFEST}" for member in members])
    return [member for member, found in zip(members, manifests, strict=True) if found is None]


def delete_objects(folder: RemoteFolder, names: Sequence[str]) -> None:
    keys, step = [folder.key(name) for name in names], _KEYS_PER_DELETE
    folder.perform(*(("delete", *keys[at : at + step]) for at in range(0, len(keys), step)))


def delete_root_files(folder: RemoteFolder, names: Collection[str]) -> None:
    """Delete those among `names`, one by one, so that no reader takes the rest for an array."""
    for name in _ROOT_FILES:
        if name in names:
            delete_objects(folder, [name])


def remove_array(folder: RemoteFolder, columns: Collection[str], but: Collection[str] = ()) -> None:
    """Hidden folders stay: one may hold all that a replace which died has left of the data."""
    names = set(own_names(folder, columns)).difference(but)
    delete_root_files(folder, names)
    delete_objects(folder, [name for name in names if name not in _ROOT_FILES])


def put_claim(folder: RemoteFolder, claim: Claim) -> None:
    folder.perform(("put", folder.key(CLAIM), claim.encode()))


def remove_traces_of_uploads(folder: RemoteFolder) -> None:
    delete_objects(folder, list(filter(is_hidden, folder.names())))
    delete_objects(folder, [CLAIM])


def delete_remote_array(target: RemoteFolder) -> None:
    """Remove an array, or what an upload has left. Other objects under its URL stay.

    Raises ArrayNotFoundError if there is neither.
    """
    has_array, claim = is_array(target), target.claim()
    if not has_array and claim is None:
        if target.names(limit=2):
            raise NotAnArrayError(
                f"{target.location} is not a tastore array, so it is not deleted."
            )
        raise ArrayNotFoundError(f"There is no array at {target.location}. Check the URL.")
    columns = columns_in_use(target, has_array, claim)
    put_claim(target, Claim(columns=columns))
    remove_array(target, columns)
    remove_traces_of_uploads(target)
