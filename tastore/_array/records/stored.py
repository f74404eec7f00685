"""The public functions that make and open records."""

from typing import Any

from tastore._array import opening
from tastore._array.attrs import as_attrs
from tastore._array.records.records import Records
from tastore._format.manifest import RecordsManifest
from tastore._model.errors import InvalidArgumentError
from tastore._model.fields import Field, as_fields
from tastore._model.limits import MAX_SIZE
from tastore._model.locations import PathLike, StorageOptions, local_location
from tastore._rules.arguments import as_int, as_size, shown


def create(
    path: PathLike,
    fields: Any,
    size: Any = None,
    *,
    key: str | None = None,
    capacity: int | None = None,
    attrs: Any = None,
    if_exists: str = "raise",
) -> Records:
    """Make records in the folder `path`, and return them open for writing. They can always grow.

    Parameters
    ----------
    fields : a mapping from each name to a `Field`, or to the dtype of a scalar field
    size : so many unwritten records are there from the start
    key : the name of a scalar field of text or integers, whose values will be unique
    capacity : makes a ring, in which a new record takes the place of the oldest once it is full
    if_exists : "raise", "replace" or "open", as for `tastore.create`

    Raises
    ------
    InvalidArgumentError
        For an unusable field, name or key, or options that differ from those being resumed.
    FileExistsError
        If the path is taken.
    """
    location = local_location(path)
    manifest = new_manifest(location, fields, size, key=key, capacity=capacity, attrs=attrs)
    return Records._of(opening.create_stored(location, manifest, if_exists))


def open(
    path: PathLike,
    mode: str = "r",
    *,
    version: int | None = None,
    storage_options: StorageOptions = None,
) -> Records:
    """Open records: "r" changes no file, and "r+" also writes.

    A link opens at that `version`, by default its newest.

    Raises
    ------
    FileNotFoundError
        If nothing of tastore's is there.
    InvalidArgumentError
        If an array is there.
    """
    handle = opening.open_stored(path, mode, storage_options, version=version)
    if not opening.is_records(handle):
        raise InvalidArgumentError(f"{handle.where} is an array, not records. Use tastore.open.")
    return Records._of(handle)


def new_manifest(
    where: str,
    fields: Any,
    size: Any = None,
    *,
    key: str | None = None,
    capacity: int | None = None,
    attrs: Any = None,
) -> RecordsManifest:
    """Check the options of `create`, and return the records that they describe."""
    known = as_fields(fields)
    if capacity is not None:
        capacity = as_int(capacity, "capacity", where)
        if not 1 <= capacity <= MAX_SIZE:
            raise InvalidArgumentError(
                f"The capacity of {where} must be from 1 to {MAX_SIZE}, got {shown(capacity)}."
            )
        if size is not None or key is not None:
            raise InvalidArgumentError(
                f"Cannot make {where} a ring with {'a size' if key is None else 'a key'}: a ring "
                "starts empty, and overwrites its oldest records. Leave out one of the two."
            )
    if key is not None:
        _check_key(where, key, known)
    count, attrs = (
        0 if size is None else as_size(size, where),
        as_attrs({} if attrs is None else attrs, where),
    )
    return RecordsManifest(known, count, key, capacity, created_attrs=attrs, attrs=attrs)


def _check_key(where: str, key: Any, fields: dict[str, Field]) -> None:
    if not isinstance(key, str) or key not in fields:
        raise InvalidArgumentError(
            f"The key of {where} must name one of its fields, got {key!r:.200}."
        )
    field = fields[key]
    if field.element_shape != () or field.dtype.kind not in "iuTO" or field.compression:
        raise InvalidArgumentError(
            f"The field {key!r} cannot be the key of {where}: a key is an uncompressed scalar of "
            f"text or integers, but it is {field}."
        )
