"""Importing a file or a folder of any format, with notes on what was and was not read."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, cast

from tastore._array import blocks, stored
from tastore._array.blocks import Records, Stored
from tastore._exchange.arrow.convert import source_of
from tastore._exchange.files.formats import Choices, open_source
from tastore._exchange.folders import local_path
from tastore._exchange.importing import import_array
from tastore._exchange.importing_records import import_records
from tastore._exchange.refusals import listed, no_columns_error
from tastore._exchange.source import Source
from tastore._model.errors import InvalidArgumentError
from tastore._model.locations import is_url, local_location


def import_file(
    given: str, path: str, choices: Choices, **options: Any
) -> tuple[Stored, list[str]]:
    """Make an array or records at `path`. Return them open, and the notes for the user."""
    location, columns = local_path(given, "import from"), choices.columns or None
    with ExitStack() as opened:
        # As plain Zarr it would be only the last flush, with zeros for holes and bytes for tensors.
        if _is_stored(location):
            own = opened.enter_context(closing(blocks.open_stored(location)))
            is_unchanged = isinstance(own, Records) and not columns and choices.key is None
            if is_unchanged or not choices.records:
                return stored.copy(_column_of(own, choices.column), path, **options), []
            source = source_of(own)
            source.where = location
        elif not is_url(path) and Path(local_location(path)) in Path(location).parents:
            raise InvalidArgumentError(
                f"Cannot import {location} to {path}: it lies inside that folder. Choose another "
                "path."
            )
        else:
            source = open_source(location, choices, opened)
        if choices.records:
            records = import_records(source, columns, path, key=choices.key, **options)
            return records, list(_notes(source, source.choose_many(columns)))
        name = source.choose(choices.column)
        return import_array(source, name, path, **options), list(_notes(source, [name]))


def _is_stored(location: str) -> bool:
    """Tell whether it is a tastore array, records, or a field of those."""
    is_node = os.path.isfile(os.path.join(location, "zarr.json"))
    return os.path.isdir(location) and (
        blocks.is_array(location) or (is_node and blocks.is_array(os.path.dirname(location)))
    )


def _column_of(own: Stored, column: str | None) -> Stored:
    if column is None:
        return own
    if not isinstance(own, Records):
        raise no_columns_error(str(own.path))
    return cast(Stored, own[column])


def _notes(source: Source, taken: Collection[str]) -> Iterator[str]:
    def named(names: list[str]) -> str:
        return f"{source.noun}{'s' * (len(names) > 1)} {listed(names)}"

    if spelled := [source.names[name] for name in taken if source.names[name]]:
        yield f"Took {named(spelled)}."
    if others := [own for name, own in source.names.items() if name not in taken]:
        yield f"Left unread: {named(others)}."
    if files := list(source.unread_files):
        yield f"Left unread in the folder: {listed(files)}."
