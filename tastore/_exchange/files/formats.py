"""Recognising a source's format: that of a file by its contents, and of a folder by its files."""

import os
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from tastore._exchange import folders
from tastore._exchange.arrow import files as arrow_files
from tastore._exchange.arrow import folders as arrow_folders
from tastore._exchange.files import npy_format, tensor_source
from tastore._exchange.files.hdf5_files import HDF5, is_hdf5
from tastore._exchange.files.numpy_files import NPY, NPZ, is_npy_name
from tastore._exchange.files.safetensors_files import SAFETENSORS, is_safetensors
from tastore._exchange.files.tensors import Format
from tastore._exchange.files.torch_files import TORCH
from tastore._exchange.folders import ZARR_MARKS, suffix_of
from tastore._exchange.like import Like
from tastore._exchange.refusals import listed, pickled_error, reading
from tastore._exchange.source import Source
from tastore._model.errors import InvalidArgumentError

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
    """The options of ``tastore import`` that say what to read, and how."""

    columns: Sequence[str] = ()  # At most one, unless they become `records`.
    records: bool = False
    key: str | None = None
    rows: bool = False  # An element is a row of each file, and not the file.
    torch: bool = False
    like: Like | None = None

    @property
    def column(self) -> str | None:
        """The column that was named for an array."""
        return self.columns[0] if self.columns and not self.records else None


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
    """Return a file's format, or None if that is Parquet or Arrow IPC."""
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
            raise pickled_error(file, _TORCH_ADVICE)
        return TORCH
    with open(file, "rb") as stream:
        if is_hdf5(stream):
            return HDF5
    raise InvalidArgumentError(
        f"Cannot import {file}: {f'it starts with {head!r}' if head else 'it is empty'}, so it "
        "is not a .npy, .npz, Parquet, Arrow IPC, safetensors or HDF5 file."
    )


def _folder_source(folder: str, choices: Choices) -> Source:
    """Of several kinds of file, take the first that has the columns; the rest is reported."""
    files = folders.data_files(folder)
    on_top = [file for file in files if "/" not in file]
    kinds: dict[Format | None, list[str]] = {}  # None stands for Parquet and Arrow IPC.
    for format_, suffixes in _SUFFIXES.items():
        # Subfolders beside such files more likely hold old copies than more samples.
        own = [file for file in on_top if suffix_of(file) in suffixes]
        kinds[format_] = own or [file for file in files if suffix_of(file) in suffixes]
    has_npy = not choices.columns and any(suffix_of(file) == ".npy" for file in on_top)
    kinds[None] = [] if has_npy else arrow_folders.table_files(folder, files)
    order = [TORCH] * choices.torch + [NPY] * has_npy + [None, SAFETENSORS, NPZ, HDF5, NPY]
    sources = []
    for kind in filter(kinds.get, dict.fromkeys(order)):
        if kind is None:
            source = arrow_folders.folder_source(folder, kinds[kind])
        else:
            source = tensor_source.folder_source(folder, kinds[kind], kind, choices.rows)
        source.unread_files = sorted(set(files) - set(kinds[kind]), key=folders.natural_key)
        if all(map(source.find, choices.columns)):
            return source
        sources.append(source)
    if kinds[TORCH] and not choices.torch and not sources:
        raise pickled_error(os.path.join(folder, kinds[TORCH][0]), _TORCH_ADVICE)
    if not sources:
        held = f", only {listed(files[:5])}{' and more' * (len(files) > 5)}" if files else ""
        raise InvalidArgumentError(
            f"Cannot import {folder}: it is not Zarr, and has no .npy, .npz, Parquet, Arrow, "
            f"safetensors or HDF5 files{held}."
        )
    return sources[0]
