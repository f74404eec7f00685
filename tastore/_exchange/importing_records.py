"""Importing columns of a source as new records."""

import functools
import re
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from tastore._array import assembly
from tastore._array.blocks import Records
from tastore._exchange.importing import storable_attrs
from tastore._exchange.source import Options, Piece, Source, Stream, Wanted, common_options
from tastore._model.casting import convert
from tastore._model.dtypes import STR, Array, is_small_float
from tastore._model.errors import (
    AlreadyWrittenError,
    DTypeError,
    InvalidArgumentError,
    naming_field,
)
from tastore._model.extras import progress_bar
from tastore._model.fields import Field, as_fields
from tastore._model.indices import Block
from tastore._model.locations import PathLike
from tastore._rules.arguments import as_size

_FILE_NAME = "name"  # The field that holds each file's name, where a record is a file.
_LEAVE_OUT = "name only the others with columns=."


def import_records(
    source: Source,
    columns: Iterable[Any] | None,
    path: PathLike,
    *,
    key: str | None = None,
    if_exists: str = "raise",
    progress: bool = False,
    **overrides: Any,
) -> Records:
    """Build records from `columns`, or from all. They appear at `path` only once complete.

    `overrides` may give one `compression` for all fields but the key.
    """
    stream = _checked_stream(source, columns)
    options = _create_options(source, stream.options, key, overrides)
    with (
        assembly.appending_records(path, options, if_exists) as target,
        progress_bar(progress, "Importing", stream.length) as advance,
        closing(stream.batches),  # Before the caller closes files that a thread may be reading.
    ):
        start = 0
        for pieces, file_names in stream.batches:
            if source.has_file_names and file_names:
                pieces[_FILE_NAME] = Piece(len(file_names), np.array(file_names, object))
            is_record, values = _whole_records(pieces, options["fields"], start, source.where)
            try:
                target.add(len(is_record), values, np.flatnonzero(is_record))
            except AlreadyWrittenError as error:  # Its advice is for a handle, not an import.
                raise AlreadyWrittenError(
                    f"{str(error).partition('. To overwrite')[0].rstrip('.')}. Choose another "
                    'key, or none with key="".'
                ) from None
            start += len(is_record)
            advance(len(is_record))
    return assembly.open_built_records(path)


def _checked_stream(source: Source, columns: Iterable[Any] | None) -> Stream:
    """Start to read these columns, and refuse those that cannot be fields."""
    names = source.choose_many(columns)
    if not names:
        raise InvalidArgumentError(f"Name at least one {source.noun} of {source.where} to import.")
    if source.has_file_names and _FILE_NAME in names:
        raise InvalidArgumentError(
            f"Cannot import {source.where} as records: the field {_FILE_NAME!r} holds each "
            f"file's name, but a {source.noun} is called that too. Rename it, or {_LEAVE_OUT}"
        )
    try:
        as_fields(dict.fromkeys(names, bool))  # The names, before a folder's files are opened.
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{error} Change the source, or {_LEAVE_OUT}") from None
    try:
        stream = source.read(dict.fromkeys(names, Wanted()))
    except DTypeError as error:  # Records take no dtype, so that advice could not be followed.
        advice = f" Cast it first, or {_LEAVE_OUT}"
        raise DTypeError(re.sub(r"[^.]* with dtype=\.$", advice, str(error))) from None
    if columns is None and len(source.names) > len(names):  # A later file has more than the first.
        return _checked_stream(source, None)
    as_size(stream.length or 0, source.where)
    return stream


def _create_options(
    source: Source, columns: Mapping[str, Options], key: str | None, overrides: Options
) -> Options:
    attrs = _attrs(source, columns)
    if source.has_file_names:
        columns = {_FILE_NAME: {"dtype": STR, "element_shape": ()}, **columns}
    if key is None:
        key = _FILE_NAME if source.has_file_names else source.records_options.get("key")
        key = key if key in columns else None
    elif key == "":
        key = None
    else:
        key = source.find(key) or key
    fields = {}
    for name, own in columns.items():
        compression = overrides.get(
            "compression", source.records_options.get("compression", {}).get(name)
        )
        with naming_field(name):
            fields[name] = Field(
                own["dtype"], own["element_shape"], compression=None if name == key else compression
            )
    return {"fields": fields, "key": key, "attrs": attrs}


def _attrs(source: Source, columns: Mapping[str, Options]) -> dict[str, Any]:
    """Return the records' attrs. Fields have none, so a column's own get its name in front."""
    common = functools.reduce(common_options, columns.values()).get("attrs", {})
    attrs = storable_attrs(common | source.records_options.get("attrs", {}), source.where)
    for name, own in columns.items():
        rest = {key: value for key, value in own.get("attrs", {}).items() if key not in common}
        rest = storable_attrs(rest, f"{name!r} in {source.where}")
        attrs |= {f"{name}.{key}": value for key, value in rest.items()}
    return attrs


def _whole_records(
    pieces: Mapping[str, Piece], fields: Mapping[str, Field], start: int, where: str
) -> tuple[Array, dict[str, Block]]:
    """Return a mask of the rows that have any value, and every field's values for those."""
    masks = {name: _has_value(piece) for name, piece in pieces.items()}
    is_record = np.logical_or.reduce(list(masks.values()))
    values: dict[str, Block] = {}
    if not is_record.any():
        return is_record, values
    for name, piece in pieces.items():
        values[name], field, has_value = piece.values, fields[name], masks[name][is_record]
        if has_value.all():
            continue
        dtype = field.dtype
        if field.element_shape != () or not (dtype.kind in "fmM" or is_small_float(dtype)):
            raise InvalidArgumentError(
                f"Cannot import row {start + (is_record & ~masks[name]).argmax()} of {where}: "
                f"column {name!r} is null, but others are not, and a record has all its fields. "
                f"Fill or drop such rows first, or {_LEAVE_OUT}"
            )
        filled = values[name] = np.full(
            len(has_value), "NaT" if dtype.kind in "mM" else np.nan, dtype
        )
        if len(piece.values):
            filled[has_value] = convert(piece.values, dtype, f"column {name!r} of {where}")
    return is_record, values


def _has_value(piece: Piece) -> Array:
    mask = np.zeros(piece.length, bool)
    mask[slice(len(piece.values)) if piece.present is None else piece.present] = True
    return mask
