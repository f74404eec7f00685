"""Which format a source is in. A file is known by its contents, and a folder by its files."""

import os
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, cast

from tastore._array import blocks, stored
from tastore._array.blocks import Records, Stored
from tastore._exchange.arrow.convert import source_of
from tastore._exchange.files import arrow_files, folders, npy_format, tensor_source
from tastore._exchange.files.folders import ZARR_MARKS, suffix_of
from tastore._exchange.files.hdf5_files import HDF5, is_hdf5
from tastore._exchange.files.numpy_files import NPY, NPZ, is_npy_name
from tastore._exchange.files.safetensors_files import SAFETENSORS, is_safetensors
from tastore._exchange.files.tensors import Format
from tastore._exchange.files.torch_files import TORCH
from tastore._exchange.importing import import_array
from tastore._exchange.importing_records import import_records
from tastore._exchange.source import Source, listed, no_columns, pickled, reading
from tastore._model.errors import InvalidArgumentError
from tastore._model.locations import is_url, local_location

_ZIP_MAGIC = b"PK"
_TORCH_ADVICE = "If torch.save wrote it, --torch reads it with torch.load(weights_only=True). "
_SUFFIXES = {
    TORCH: (".pt", ".pth"),
    NPY: (".npy",),
    SAFETENSORS: (".safetensors",),
    NPZ: (".npz",),
    HDF5: (".h5", ".hdf5"),
}


class Choices(NamedTuple):
    """What the user says about reading a source."""

    column: str | None = None
    rows: bool = False  # An element is a row of each file, and not the file.
    torch: bool = False


class Fields(NamedTuple):
    """What the user says about the records to make."""

    columns: Sequence[str] | None = None
    key: str | None = None


def import_file(
    source: str, path: str, choices: Choices, fields: Fields | None = None, **options: Any
) -> tuple[Stored, list[str]]:
    """Make an array or, with `fields`, records. Also say what was and was not read."""
    location = folders.local_path(source, "import from")
    with ExitStack() as opened:
        # As plain Zarr it would be only the last flush, with zeros for holes and bytes for tensors.
        if _is_stored(location):
            own = blocks.open_stored(location)
            opened.callback(own.close)
            if fields is None or (isinstance(own, Records) and fields == Fields()):
                return stored.copy(_column_of(own, choices.column), path, **options), []
            found = source_of(own)
            found.where = location
        elif not is_url(path) and Path(local_location(path)) in Path(location).parents:
            raise InvalidArgumentError(
                f"Cannot import {location} to {path}: it lies inside that folder. Choose another "
                "path."
            )
        else:
            found = open_source(location, choices, opened)
        if fields is None:
            name = found.choose(choices.column)
            return import_array(found, name, path, **options), list(_account(found, [name]))
        records = import_records(found, fields.columns, path, key=fields.key, **options)
        return records, list(_account(found, found.choose_many(fields.columns)))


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
        raise no_columns(str(own.path))
    return cast(Stored, own[column])


def _account(source: Source, taken: Collection[str]) -> Iterator[str]:
    def named(names: list[str]) -> str:
        return f"{source.noun}{'s' * (len(names) > 1)} {listed(names)}"

    if spelled := [source.names[name] for name in taken if source.names[name]]:
        yield f"Took {named(spelled)}."
    if others := [own for name, own in source.names.items() if name not in taken]:
        yield f"Left unread: {named(others)}."
    if files := list(source.unread_files):
        yield f"Left unread in the folder: {listed(files)}."


def open_source(location: str, choices: Choices, opened: ExitStack) -> Source:
    """Recognise a local file or folder. What has to be closed afterwards goes on `opened`."""
    with reading(location, "a source"):
        if not os.path.isdir(location):
            format_ = _file_format(location, choices.torch)
        elif ZARR_MARKS.intersection(os.listdir(location)):
            format_ = _zarr()
        else:
            return _folder_source(location, choices)
    if format_ is None:
        return arrow_files.file_source(location)
    return tensor_source.file_source(location, format_, opened, choices.rows, choices.column)


def _zarr() -> Format:
    from tastore._exchange.files.zarr_files import ZARR  # It is slow to import.

    return ZARR


def _file_format(file: str, may_load_torch: bool) -> Format | None:
    """Return None for a table."""
    head = folders.first_bytes(file)
    if is_safetensors(head):  # First, since its length may look like any short magic.
        return SAFETENSORS
    if head.startswith(npy_format.MAGIC):
        return NPY
    if head.startswith(arrow_files.MAGICS):
        return None
    if head.startswith(_ZIP_MAGIC):
        with reading(file, "a zip archive"), zipfile.ZipFile(file) as archive:
            names = archive.namelist()
        if ZARR_MARKS.intersection(names):
            return _zarr()
        if any(map(is_npy_name, names)):
            return NPZ
        if not any(name.endswith(".pkl") for name in names):
            return _zarr() if ZARR_MARKS.intersection(map(os.path.basename, names)) else NPZ
    if head.startswith((_ZIP_MAGIC, *npy_format.PICKLE_MAGICS)):
        if not may_load_torch:
            raise pickled(file, _TORCH_ADVICE)
        return TORCH
    with open(file, "rb") as stream:
        if is_hdf5(stream):
            return HDF5
    raise InvalidArgumentError(
        f"Cannot import {file}: {f'it starts with {head!r}' if head else 'it is empty'}, so it "
        "is not a .npy, .npz, Parquet, Arrow IPC, safetensors or HDF5 file."
    )


def _folder_source(folder: str, choices: Choices) -> Source:
    """Of several kinds of file, take the first that has the column; the rest is reported."""
    files = folders.data_files(folder)
    on_top = [file for file in files if "/" not in file]
    kinds: dict[Format | None, list[str]] = {}
    for format_, suffixes in _SUFFIXES.items():
        # Subfolders beside such files more likely hold old copies than more samples.
        own = [file for file in on_top if suffix_of(file) in suffixes]
        kinds[format_] = own or [file for file in files if suffix_of(file) in suffixes]
    has_npy = choices.column is None and any(suffix_of(file) == ".npy" for file in on_top)
    kinds[None] = [] if has_npy else arrow_files.table_files(folder, files)
    order = [TORCH] * choices.torch + [NPY] * has_npy + [None, SAFETENSORS, NPZ, HDF5, NPY]
    sources = []
    for kind in filter(kinds.get, dict.fromkeys(order)):
        if kind is None:
            source = arrow_files.folder_source(folder, kinds[kind])
        else:
            source = tensor_source.folder_source(folder, kinds[kind], kind, choices.rows)
        source.unread_files = sorted(set(files) - set(kinds[kind]), key=folders.natural_key)
        if choices.column is None or source.find(choices.column) is not None:
            return source
        sources.append(source)
    if kinds[TORCH] and not choices.torch and not sources:
        raise pickled(os.path.join(folder, kinds[TORCH][0]), _TORCH_ADVICE)
    if not sources:
        held = f", only {listed(files[:5])}{' and more' * (len(files) > 5)}" if files else ""
        raise InvalidArgumentError(
            f"Cannot import {folder}: it is not Zarr, and has no .npy, .npz, Parquet, Arrow, "
            f"safetensors or HDF5 files{held}."
        )
    return sources[0]
