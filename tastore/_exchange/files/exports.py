"""Exporting to the format that a name asks for. A target appears whole or not at all."""

import functools
import os
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from tastore._array import assembly
from tastore._array.blocks import Records, Stored
from tastore._array.tensor_array import TensorArray
from tastore._exchange.arrow.export import to_arrow
from tastore._exchange.exporting import arrays_of, shared_options
from tastore._exchange.files import arrow_files, numpy_files, zarr_files
from tastore._exchange.files.folders import local_path
from tastore._exchange.files.safetensors_export import export_safetensors
from tastore._model.dtypes import dtype_name, is_small_float
from tastore._model.errors import ArrayExistsError, DTypeError, InvalidArgumentError, storage_error
from tastore._model.extras import Advance, progress_bar

IsOwnKind = Callable[[Path], bool]
Export = Callable[[Stored, int, Path, Advance], None]

_WIDENED = (
    "NumPy's format has no {0}, so the values were written as float32. Importing with --dtype {0} "
    "gives them back."
)
_AS_BITS = (
    "Arrow has no {0}, so other tools see the values' bits as integers. tastore import gives them "
    "back. For other tools, export with --plain."
)


class _Format(NamedTuple):
    export: Export
    small_float_warning: str = ""
    kind: str = "a file"
    is_own_kind: IsOwnKind = Path.is_file


def _of_one(export: Callable[[TensorArray, int, Path, Advance], None]) -> Export:
    def export_only(stored: Stored, size: int, target: Path, advance: Advance) -> None:
        if isinstance(stored, Records):
            raise InvalidArgumentError(
                f"Cannot export {stored.path} in this format, which holds one array and not "
                "records. Export them as .parquet, .arrow or .safetensors, or export one field, "
                f"such as {stored.path}/{next(iter(stored.fields))}."
            )
        export(stored, size, target, advance)

    return export_only


def _export_table(
    suffix: str, plain: bool, stored: Stored, size: int, target: Path, advance: Advance
) -> None:
    reader = to_arrow(arrays_of(stored), size, plain, shared_options(stored))
    try:
        with target.open("wb") as sink, arrow_files.WRITERS[suffix](sink, reader.schema) as writer:
            for batch in reader:
                writer.write_batch(batch)
                advance(batch.num_rows)
    except pa.ArrowInvalid as error:  # Such as seconds that overflow Parquet's milliseconds.
        raise DTypeError(f"Cannot export as {suffix}: {error}. Export it as .arrow.") from None


_FORMATS = {
    ".npy": _Format(_of_one(numpy_files.export_npy), _WIDENED),
    ".npz": _Format(_of_one(numpy_files.export_npz), _WIDENED),
    ".zarr": _Format(
        _of_one(zarr_files.export_zarr), "", "a plain Zarr array", zarr_files.is_plain_array
    ),
    ".safetensors": _Format(export_safetensors),
}
_FOLDER = _Format(
    _of_one(numpy_files.export_folder),
    _WIDENED,
    "a folder of only .npy files",
    numpy_files.holds_only_npy,
)


def export_file(stored: Stored, target: str, *, force: bool, plain: bool, progress: bool) -> int:
    """Write the elements or records that there are now to `target`, and return their number."""
    location, own, size = Path(local_path(target, "export to")), Path(stored.path), len(stored)
    format_ = _format_of(target, location, plain)
    if own in location.parents or location in own.parents or not location.name:
        raise InvalidArgumentError(
            f"Cannot export {stored.path} to {location}: one lies inside the other. Choose another "
            "path."
        )
    with (
        _staged(location, format_.kind, format_.is_own_kind, force) as staged,
        progress_bar(progress, "Exporting", size) as advance,
    ):
        format_.export(stored, size, staged, advance)
    small = {dtype_name(ta.dtype) for ta in arrays_of(stored).values() if is_small_float(ta.dtype)}
    for name in sorted(small) if format_.small_float_warning else ():
        warnings.warn(format_.small_float_warning.format(name), RuntimeWarning, stacklevel=2)
    return size


def _format_of(target: str, location: Path, plain: bool) -> _Format:
    suffix = Path(target).suffix.lower()
    if suffix in arrow_files.WRITERS:
        return _Format(functools.partial(_export_table, suffix, plain), "" if plain else _AS_BITS)
    if plain:
        raise InvalidArgumentError(
            f"--plain is for Parquet and Arrow. Leave it out, or end {target} with .parquet."
        )
    if suffix in _FORMATS:
        return _FORMATS[suffix]
    if suffix and not target.endswith("/") and not location.is_dir():
        raise InvalidArgumentError(
            f"Cannot tell the format of {target}. End it with "
            f"{', '.join([*_FORMATS, *arrow_files.WRITERS])}, or with / for a folder of .npy files."
        )
    return _FOLDER


@contextmanager
def _staged(target: Path, kind: str, is_own_kind: IsOwnKind, force: bool) -> Iterator[Path]:
    """Yield a hidden path beside `target`; what the block makes there then takes its place."""
    staged = target.with_name(f".tastore-{uuid.uuid4().hex}.tmp")
    try:
        _check_vacant(target, kind, is_own_kind, force)
        target.parent.mkdir(parents=True, exist_ok=True)
        yield staged
        _check_vacant(target, kind, is_own_kind, force)  # An export can take hours.
        assembly.put_in_place(str(staged), str(target))
    except OSError as error:
        raise storage_error(error, str(target)) from None
    finally:
        if os.path.isfile(staged):
            staged.unlink()
        shutil.rmtree(staged, ignore_errors=True)


def _check_vacant(target: Path, kind: str, is_own_kind: IsOwnKind, force: bool) -> None:
    if not os.path.lexists(target):
        return
    is_empty_folder = target.is_dir() and not any(target.iterdir())
    if is_empty_folder and is_own_kind is not Path.is_file:
        return
    if not is_own_kind(target):
        raise ArrayExistsError(
            f"{target} exists and is not {kind}, so it is never replaced. Choose another path, or "
            "remove it yourself."
        )
    if not force:
        raise ArrayExistsError(f"{target} exists. Choose another path, or pass --force.")
