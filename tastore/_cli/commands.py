"""What each command does. It returns the exit status."""

import json
from argparse import Namespace
from typing import Any

import numpy as np

import tastore
from tastore._array import blocks
from tastore._cli.terminal import describe, say, shows_progress
from tastore._exchange.facts import gather_facts, labelled
from tastore._exchange.source import UNNAMED
from tastore._model.dtypes import dtype_name, is_small_float
from tastore._model.errors import CorruptionError

SUCCEEDED, DAMAGED, FAILED = range(3)


def info(arguments: Namespace) -> int:
    with tastore.open(arguments.path) as ta:
        facts = gather_facts(ta) | {"disk_bytes": blocks.disk_bytes(ta)}
    if arguments.json:
        print(json.dumps(facts, indent=2))
    else:
        for label, text in labelled(facts):
            say(f"{label:15}{text}")
    return SUCCEEDED


def show(arguments: Namespace) -> int:
    with tastore.open(arguments.path) as ta:
        value, index = ta[arguments.index], arguments.index % max(1, len(ta))
        say(f"element {index}: {dtype_name(ta.dtype)}, shape {value.shape}")
    if is_small_float(value.dtype):
        value = value.astype(np.float32)
    # Every digit, since NumPy's default of eight would hide differences.
    for line in np.array2string(value, floatmode="unique").split("\n"):
        say(line)
    return SUCCEEDED


def verify(arguments: Namespace) -> int:
    try:
        with tastore.open(arguments.path) as ta:
            damaged, size = ta.verify(progress=shows_progress()), len(ta)
    except CorruptionError as error:
        say(describe(error))
        return DAMAGED
    if not damaged:
        say(f"{ta.path} is intact: {_elements(size)}.")
        return SUCCEEDED
    for index in damaged:
        say(f"element {index} is damaged")
    say(
        f"{ta.path} is damaged: {len(damaged):,} of {_elements(size)}. Restore it from a backup, "
        "or rescue the rest with tastore copy --skip-damaged."
    )
    return DAMAGED


def import_(arguments: Namespace) -> int:
    from tastore._exchange.files import formats  # Parquet is slow to import.

    choices = formats.Choices(arguments.column, arguments.rows, arguments.torch)
    ta, notes = formats.import_file(
        arguments.source, arguments.path, choices, **_options(arguments)
    )
    with ta:
        say(f"Imported {_elements(len(ta))} to {ta.path} ({dtype_name(ta.dtype)}, {ta.layout}).")
    for note in notes:
        say(note)
    return SUCCEEDED


def export(arguments: Namespace) -> int:
    from tastore._exchange.files.exports import export_file

    options = {"force": arguments.force, "plain": arguments.plain, "progress": shows_progress()}
    with tastore.open(arguments.path) as ta:
        size = len(ta)
        export_file({UNNAMED: ta}, size, arguments.target, **options)
    say(f"Exported {_elements(size)} to {arguments.target}.")
    return SUCCEEDED


def copy(arguments: Namespace) -> int:
    options = _options(arguments) | {"skip_damaged": arguments.skip_damaged}
    with tastore.copy(arguments.source, arguments.path, **options) as ta:
        say(f"Copied to {ta.path}, which has {_elements(len(ta))}.")
    return SUCCEEDED


def _options(arguments: Namespace) -> dict[str, Any]:
    options: dict[str, Any] = {"if_exists": "replace" if arguments.force else "raise"}
    options["progress"] = shows_progress()
    if arguments.compression is not None:
        options["compression"] = None if arguments.compression == "none" else arguments.compression
    if arguments.dtype is not None:
        options["dtype"] = arguments.dtype
    return options


def _elements(count: int) -> str:
    return "1 element" if count == 1 else f"{count:,} elements"
