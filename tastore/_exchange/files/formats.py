"""Which format a file is in. A source is known by its contents, and a target by its name."""

import os
import warnings
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from tastore._array import blocks, stored
from tastore._array.tensor_array import TensorArray
from tastore._exchange.arrow import sources as arrow_sources
from tastore._exchange.files import arrow_files, npy_format, numpy_files, zarr_files
from tastore._exchange.files.targets import IsOwnKind, staged_target
from tastore._exchange.importing import Incoming, import_array, pickled, reading, refuse_column
from tastore._model.dtypes import dtype_name, is_small_float
from tastore._model.errors import InvalidArgumentError
from tastore._model.extras import Advance, progress_bar
from tastore._model.locations import is_url, local_location

_ZARR_MARKS = {"zarr.json", ".zarray", ".zgroup"}
_ZIP_MAGIC = b"PK"
_TABLE_MAGICS = (
    arrow_sources.PARQUET_MAGIC,
    arrow_sources.IPC_FILE_MAGIC,
    arrow_sources.IPC_STREAM_MAGIC,
)


class _Format(NamedTuple):
    export: Callable[[TensorArray, int, Path, Advance], None]
    kind: str = "a file"
    is_own_kind: IsOwnKind = Path.is_file
    is_numpy: bool = False


_TABLE_FORMATS = {
    ".parquet": _Format(arrow_files.export_parquet),
    ".pq": _Format(arrow_files.export_parquet),
    ".arrow": _Format(arrow_files.export_ipc_file),
    ".feather": _Format(arrow_files.export_ipc_file),
    ".ipc": _Format(arrow_files.export_ipc_file),
    ".arrows": _Format(arrow_files.export_ipc_stream),
}
_FORMATS = {
    ".npy": _Format(numpy_files.export_npy, is_numpy=True),
    ".npz": _Format(numpy_files.export_npz, is_numpy=True),
    ".zarr": _Format(zarr_files.export_zarr, "a plain Zarr array", zarr_files.is_plain_array),
    **_TABLE_FORMATS,
}
_FOLDER = _Format(
    numpy_files.export_folder, "a folder of only .npy files", numpy_files.holds_only_npy, True
)


def import_file(source: str, path: str, column: str | None, **options: Any) -> TensorArray:
    """Import a file or a folder, with the options of `tastore.from_arrow`."""
    location = _local(source, "import from")
    # As plain Zarr it would be only the last flush, with zeros for holes and bytes for tensors.
    if os.path.isdir(location) and blocks.is_array(location):
        refuse_column(location, column)
        return stored.copy(location, path, **options)
    if not is_url(path) and Path(local_location(path)) in Path(location).parents:
        raise InvalidArgumentError(
            f"Cannot import {location} to {path}: it lies inside that folder. Choose another path."
        )
    with ExitStack() as opened:
        with reading(location, "a source"):
            recognise = _incoming_folder if os.path.isdir(location) else _incoming_file
            incoming = recognise(location, column, options.get("dtype"), opened)
        return import_array(incoming, path, **options)


def _incoming_file(file: str, column: str | None, dtype: Any, opened: ExitStack) -> Incoming:
    if os.path.exists(file) and not os.path.isfile(file):
        raise InvalidArgumentError(f"Cannot import {file}: it is a pipe or a device, not a file.")
    with open(file, "rb") as stream:
        magic = stream.read(len(npy_format.MAGIC))
    if magic == npy_format.MAGIC:
        refuse_column(file, column)
        return numpy_files.incoming_rows(numpy_files.member_of_file(file), dtype)
    if magic.startswith(_TABLE_MAGICS):
        return arrow_sources.incoming_tables([arrow_sources.table_of_file(file)], column, dtype)
    if magic.startswith(_ZIP_MAGIC):
        with reading(file, "a zip archive"):
            archive = opened.enter_context(zipfile.ZipFile(file))
        if _ZARR_MARKS.intersection(archive.namelist()):
            return zarr_files.incoming_zarr(file, column)
        return numpy_files.incoming_archive(archive, file, column, dtype)
    if magic.startswith(npy_format.PICKLE_MAGICS):
        raise pickled(file)
    raise InvalidArgumentError(
        f"Cannot import {file}: {f'it starts with {magic!r}' if magic else 'it is empty'}, so it "
        "is not a .npy, .npz, Parquet or Arrow IPC file."
    )


def _incoming_folder(folder: str, column: str | None, dtype: Any, opened: ExitStack) -> Incoming:
    names = os.listdir(folder)
    if _ZARR_MARKS.intersection(names):
        return zarr_files.incoming_zarr(folder, column)
    names = sorted((name for name in names if name[0] != "."), key=numpy_files.natural_key)
    # A broken link stays in, to be reported: skipping it would shift every later index.
    files = [file for name in names if not os.path.isdir(file := os.path.join(folder, name))]
    arrays = [file for file in files if numpy_files.is_npy_name(file)]
    tables = [file for file in files if Path(file).suffix.lower() in _TABLE_FORMATS]
    if tables and (column is not None or not arrays):
        parts = [arrow_sources.table_of_file(file) for file in tables]
        return arrow_sources.incoming_tables(parts, column, dtype)
    if not arrays:
        raise InvalidArgumentError(
            f"Cannot import {folder}: it is not Zarr, and has no .npy, Parquet or Arrow files."
        )
    refuse_column(folder, column)
    return numpy_files.incoming_elements(list(map(numpy_files.member_of_file, arrays)), dtype)


def export_file(ta: TensorArray, target: str, force: bool, progress: bool) -> int:
    """Write the elements to `target`, in the format that its name asks for, and count them."""
    own, location = Path(ta.path), Path(_local(target, "export to"))
    suffix = Path(target).suffix.lower()
    is_folder = not suffix or target.endswith("/") or location.is_dir()
    format_ = _FORMATS.get(suffix, _FOLDER if is_folder else None)
    if format_ is None:
        raise InvalidArgumentError(
            f"Cannot tell the format of {target}. End it with {', '.join(_FORMATS)}, or with / "
            "for a folder of .npy files."
        )
    if own in location.parents or location in own.parents or not location.name:
        raise InvalidArgumentError(
            f"Cannot export {blocks.name_of(ta)} to {location}: one lies inside the other. Choose "
            "another path."
        )
    size = len(ta)
    with (
        staged_target(location, format_.kind, format_.is_own_kind, force) as staged,
        progress_bar(progress, "Exporting", size) as advance,
    ):
        format_.export(ta, size, staged, advance)
    if format_.is_numpy and is_small_float(ta.dtype):
        name = dtype_name(ta.dtype)
        message = (
            f"NumPy's format has no {name}, so the values were written as float32. Importing with "
            f"--dtype {name} gives them back."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return size


def _local(path: str, action: str) -> str:
    if is_url(path):
        raise InvalidArgumentError(
            f"Cannot {action} a URL: only tastore arrays can be in object storage. Use a local "
            "path, or tastore copy for an array."
        )
    return local_location(path)
