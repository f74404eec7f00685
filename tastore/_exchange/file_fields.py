"""The text fields that a record gets from being a file: its name, and entries of its metadata."""

from typing import Any

import numpy as np

from tastore._exchange.refusals import listed
from tastore._exchange.source import Options, Piece, Source
from tastore._model.dtypes import STR
from tastore._model.errors import InvalidArgumentError
from tastore._model.fields import as_fields
from tastore._model.limits import MAX_FIELDS

FILE_NAME = "name"  # The field that holds each file's name.
TEXT: Options = {"dtype": STR, "element_shape": ()}


def text_piece(texts: list[str]) -> Piece:
    return Piece(len(texts), np.array(texts, object))


def can_be_field(source: Source, key: Any) -> bool:
    """Tell whether each record is a file with a text under `key`, a name that is valid and free."""
    if not source.has_file_names or key not in source.metadata.texts:
        return False
    try:
        as_fields({key: str})
    except InvalidArgumentError:
        return False
    # The name of a group is taken too, since it stands for its members.
    return not any(f"{name}.".startswith(f"{key}.") for name in (FILE_NAME, *source.names))


def metadata_fields(source: Source, named: list[str] | None, column_count: int) -> list[str]:
    """Return the keys that become fields: the `named`, or else those whose texts differ.

    It needs to know every file, so call it after `Source.read`.
    """
    if named is None:
        differing = filter(source.metadata.differs, source.metadata.texts)
        usable = [key for key in differing if can_be_field(source, key)]
        return usable[: max(0, MAX_FIELDS - column_count - 1)]
    if unfit := [key for key in named if not can_be_field(source, key)]:
        raise InvalidArgumentError(
            f"Cannot import {source.where}: not every file has a text as its metadata "
            f"{listed(unfit)}, and a record has all its fields. Add it to the other files, or "
            "import without that field."
        )
    return list(dict.fromkeys(named))
