"""Which of the objects under a URL are tastore's, and removing those and no others."""

import re
from collections.abc import Collection, Sequence

from tastore._folders.objects.claim import CLAIM, Claim
from tastore._folders.objects.folder import RemoteFolder
from tastore._folders.own_files import PLAIN, field_names, is_own
from tastore._folders.store_detection import find_manifest, has_log
from tastore._format.link import VERSIONS_FOLDER
from tastore._format.manifest import ARRAY_LOG, MANIFEST, RECORDS_LOG, IsLinkError
from tastore._format.zarr import ZARR_JSON
from tastore._model.errors import ArrayNotFoundError, CorruptionError, NotAnArrayError

_ROOT_FILES = (MANIFEST, ZARR_JSON, ARRAY_LOG, RECORDS_LOG)  # In the order of their removal.
_HIDDEN = re.compile(r"\.tastore-[0-9a-f]{32}/")
_KEYS_PER_DELETE = 1000


def hidden_folder(folder: RemoteFolder, uuid: str) -> RemoteFolder:
    """Return a subfolder for an upload's own use."""
    return folder.child(f".tastore-{uuid}")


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
            columns.update(field_names(folder) or PLAIN)
        except IsLinkError:
            columns.add(VERSIONS_FOLDER)
    return tuple(sorted(columns))


def delete_objects(folder: RemoteFolder, names: Sequence[str]) -> None:
    keys, step = [folder.key(name) for name in names], _KEYS_PER_DELETE
    folder.perform(*(("delete", *keys[at : at + step]) for at in range(0, len(keys), step)))


def delete_root_files(folder: RemoteFolder, names: Collection[str]) -> None:
    """Delete those among `names`, one by one, so that no reader takes the rest for an array."""
    for name in _ROOT_FILES:
        if name in names:
            delete_objects(folder, [name])


def remove_array(folder: RemoteFolder, columns: Collection[str], but: Collection[str] = ()) -> None:
    """Delete an array's objects. Hidden folders stay: after a failed replace, one has the data."""
    names = set(own_names(folder, columns)).difference(but)
    delete_root_files(folder, names)
    delete_objects(folder, [name for name in names if name not in _ROOT_FILES])


def put_claim(folder: RemoteFolder, claim: Claim) -> None:
    folder.perform(("put", folder.key(CLAIM), claim.encode()))


def remove_traces_of_uploads(folder: RemoteFolder) -> None:
    delete_objects(folder, list(filter(_HIDDEN.match, folder.names())))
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
