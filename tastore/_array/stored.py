"""The public functions that create, open, copy and delete stored arrays."""

import warnings
from typing import Any

from tastore._array import building, opening
from tastore._array.copy_job import CopyJob
from tastore._array.handle import Handle
from tastore._array.options import new_manifest
from tastore._array.records.records import Records
from tastore._array.tensor_array import TensorArray
from tastore._folders.location import as_absence, remote_folder
from tastore._model.errors import InvalidArgumentError, StorageError
from tastore._model.locations import PathLike, StorageOptions, is_url, local_location, location_of
from tastore._publish.lifecycle import delete_array
from tastore._publish.own_objects import delete_remote_array


def create(
    path: PathLike,
    dtype: Any,
    size: Any = None,
    *,
    dynamic_size: bool | None = None,
    element_shape: Any = None,
    identical_element_shapes: bool = False,
    clear_after_read: bool = False,
    tensor_array_name: str = "",
    compression: str | None = None,
    attrs: Any = None,
    if_exists: str = "raise",
) -> TensorArray:
    """Make a stored array in the folder `path`, and return it open for writing.

    It grows if no `size` is given, unless `dynamic_size` says otherwise. It is stacked if
    `element_shape` is full or `identical_element_shapes` is set, and ragged otherwise.

    Parameters
    ----------
    compression : None, "zstd" or "blosc"
    if_exists : "raise", "replace" or "open"
        "replace" only ever replaces a tastore array. "open" resumes one that was created with the
        same options, and many processes may ask for that at once.

    Raises
    ------
    InvalidArgumentError
        For an option that is not valid or differs from those being resumed, or for a URL.
    FileExistsError
        If `path` is taken: by an array while `if_exists` is "raise", or by anything else.
    """
    location = local_location(path)
    manifest = new_manifest(
        location,
        dtype,
        size,
        dynamic_size=dynamic_size,
        element_shape=element_shape,
        identical_element_shapes=identical_element_shapes,
        clear_after_read=clear_after_read,
        tensor_array_name=tensor_array_name,
        compression=compression,
        attrs=attrs,
    )
    return TensorArray._of(opening.create_stored(location, manifest, if_exists))


def open(
    path: PathLike,
    mode: str = "r",
    *,
    version: int | None = None,
    storage_options: StorageOptions = None,
) -> TensorArray:
    """Open a stored array: "r" changes no file, and "r+" also writes. It never creates one.

    A link opens at that `version`, by default its newest.

    Raises
    ------
    FileNotFoundError
        If no array is there, or a link has no such version.
    InvalidArgumentError
        If records are there; for "r+" on a URL, a link or a field of records; or for a `version` of
        anything but a link.
    CorruptionError
        If the array's log or its ``attrs.arrow`` is damaged.
    """
    handle = opening.open_stored(path, mode, storage_options, version=version)
    if opening.is_records(handle):
        raise InvalidArgumentError(
            f"{handle.where} holds records, not an array. Use tastore.records.open or, for one "
            "field, add its name to the path."
        )
    return TensorArray._of(handle)


def either_kind(handle: Handle) -> TensorArray | Records:
    return Records._of(handle) if opening.is_records(handle) else TensorArray._of(handle)


def delete(path: PathLike, *, storage_options: StorageOptions = None) -> None:
    """Remove records, or an array with its gradients. Its open handles raise from then on.

    Other files and arrays in its folder stay, and then so does the folder. Of a link, the parts
    stay.

    Raises
    ------
    FileNotFoundError
        If nothing of tastore's is there. Whatever else is there is left alone.
    """
    if is_url(path):
        try:
            delete_remote_array(remote_folder(path, storage_options))
        except StorageError as error:
            raise as_absence(error, location_of(path)) from None
    else:
        delete_array(local_location(path))


def copy(
    source: TensorArray | Records | PathLike,
    path: PathLike,
    *,
    if_exists: str = "raise",
    skip_damaged: bool = False,
    progress: bool = False,
    storage_options: StorageOptions = None,
    **create_options: Any,
) -> Any:
    """Stream an array, or records, into a new one, and return that. It appears only when whole.

    The copy is like the source, but for `create_options`. Elements keep their states and nothing is
    cleared; gradient arrays are not copied. Either side may be a URL. The result is open for
    writing, unless it is at a URL.

    An array is read block by block, so the copy may have what others write meanwhile. Records are
    copied as of one commit. If others change them and flush meanwhile, the copy starts again, and
    the third time it makes them wait.

    A local array that is copied onto itself is compacted. It keeps its gradients, and the call that
    made it still resumes it. Writers wait meanwhile; then all earlier handles raise
    FileNotFoundError, and have to be opened again.

    With `skip_damaged`, damaged elements are left unwritten, with a warning. That also rescues an
    array which no longer opens because its ``log`` or ``attrs.arrow`` is damaged or lost.

    Raises
    ------
    FileNotFoundError
        If `source` is not there.
    FileExistsError
        If `path` is taken: by an array while `if_exists` is "raise", or by anything else.
    InvalidArgumentError
        For an unknown option, or one that some element does not fit.
    CorruptionError
        If the source is damaged, and `skip_damaged` is off or can rescue nothing.
    """
    given = source._handle if isinstance(source, TensorArray | Records) else source
    names = list(source.fields) if isinstance(source, Records) else None
    location = location_of(path)
    job = CopyJob(
        given, names, location, if_exists, skip_damaged, progress, storage_options, create_options
    )
    if losses := job.run():
        warnings.warn(" ".join(losses), RuntimeWarning, stacklevel=2)
    return either_kind(building.open_built(location, storage_options))


def from_dask(
    array: Any,
    path: PathLike,
    *,
    if_exists: str = "raise",
    progress: bool = False,
    storage_options: StorageOptions = None,
    **create_options: Any,
) -> TensorArray:
    """Compute a Dask array or bag into a new array, and return that, open as by `copy`.

    Each item along the first axis, or of the bag, is an element. Tasks write whole shards to a
    URL, or to a folder that all workers share, and the array appears once they have all finished.
    A bag is computed twice, first for its lengths, unless it has been persisted.

    Raises
    ------
    InvalidArgumentError
        If `array` is no Dask array or bag, has no known shape, or does not fit the options.
    FileExistsError
        If `path` is taken: by an array while `if_exists` is "raise", or by anything else.
    ImportError
        If Dask is not installed.
    """
    from tastore._exchange.dask.writing import write_collection

    write_collection(array, path, if_exists, progress, storage_options, create_options)
    return TensorArray._of(building.open_built(path, storage_options))
