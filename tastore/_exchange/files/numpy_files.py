"""NumPy's files: ``.npy``, ``.npz`` and folders of ``.npy``."""

import functools
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from tastore._array import blocks
from tastore._array.tensor_array import TensorArray
from tastore._exchange.exporting import check_complete, common_shape, value_blocks
from tastore._exchange.files import npy_format
from tastore._exchange.files.npy_format import Description
from tastore._exchange.importing import Incoming, Piece, choose, pickled, reading
from tastore._model.dtypes import Array, DType, as_dtype, dtype_name
from tastore._model.errors import DTypeError, ShapeError
from tastore._model.extras import Advance
from tastore._model.indices import BLOCK_BYTES, BLOCK_ELEMENTS, Block, elements_of
from tastore._model.shapes import PartialShape

_NUMBERED = re.compile(r"(arr_)?[0-9]+")
# Without it, an archive of one element would pass for one array to be unstacked.
_ELEMENTS_MARK = b"tastore: one member for each element"


class Member(NamedTuple):
    """A ``.npy`` file, on disk or in an archive."""

    where: str
    size: int
    open: Callable[[], AbstractContextManager[IO[bytes]]]

    def describe(self, dtype: Any) -> Description:
        with reading(self.where, ".npy"), self.open() as stream:
            return npy_format.read_description(stream, self.size, self.where, dtype)


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sort 2 before 10, whatever the case."""
    parts = re.split(r"([0-9]+)", os.path.splitext(name)[0].casefold())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name


def is_npy_name(name: str) -> bool:
    """Hidden files are left out: macOS puts a ``._name.npy`` beside each file."""
    return name.lower().endswith(".npy") and not PurePosixPath(name).name.startswith(".")


def holds_only_npy(folder: Path) -> bool:
    return folder.is_dir() and all(
        entry.is_file() and entry.suffix.lower() == ".npy" for entry in folder.iterdir()
    )


def member_of_file(file: str) -> Member:
    return Member(file, os.path.getsize(file), lambda: open(file, "rb"))


def incoming_rows(member: Member, dtype: Any) -> Incoming:
    """Make an element of each item along the first axis."""
    shape, _, found = member.describe(dtype)
    if not shape:
        raise ShapeError(
            f"Cannot import {member.where}: it is a scalar, but elements come from its first axis."
        )

    def pieces(shape: PartialShape) -> Iterator[Piece]:
        with reading(member.where, ".npy"), member.open() as stream:
            description = npy_format.read_description(stream, member.size, member.where, dtype)
            for block in npy_format.read_blocks(stream, description):
                yield Piece(len(block), block)

    return Incoming({"dtype": _dtype(member, found), "element_shape": shape[1:]}, shape[0], pieces)


def incoming_elements(members: Sequence[Member], dtype: Any) -> Incoming:
    """Make an element of each file. The array is stacked if they all have one shape."""
    first = members[0].describe(dtype)
    shape: PartialShape = first.shape
    common = _dtype(members[0], first.dtype)
    for member in members[1:]:
        other = member.describe(dtype)
        if dtype is None and (found := _dtype(member, other.dtype)) != common:
            raise DTypeError(
                f"Cannot import {member.where} with {members[0].where}: it is {dtype_name(found)}, "
                f"not {dtype_name(common)}. Choose one type with --dtype."
            )
        shape = _loosened(shape, other)

    def pieces(shape: PartialShape) -> Iterator[Piece]:
        pending: list[Array] = []
        nbytes = 0
        for member in members:
            with reading(member.where, ".npy"), member.open() as stream:
                description = npy_format.read_description(stream, member.size, member.where, dtype)
                pending.append(npy_format.read_whole(stream, description, member.where))
            nbytes += member.size
            if nbytes >= BLOCK_BYTES or len(pending) == BLOCK_ELEMENTS or member is members[-1]:
                yield Piece(len(pending), pending)
                pending, nbytes = [], 0

    return Incoming({"dtype": common, "element_shape": shape}, len(members), pieces)


def _loosened(shape: PartialShape, other: Description) -> PartialShape:
    if shape is None or len(shape) != len(other.shape):
        return None
    return tuple(one if one == two else None for one, two in zip(shape, other.shape, strict=True))


def _dtype(member: Member, found: DType) -> DType:
    try:
        return as_dtype(found)
    except DTypeError as error:
        raise DTypeError(f"Cannot import {member.where}. {error}") from None


def incoming_archive(archive: zipfile.ZipFile, file: str, column: Any, dtype: Any) -> Incoming:
    """Numbered members, as ``np.savez(file, *arrays)`` makes, are elements; others are a choice."""
    members = {
        entry.filename[: -len(".npy")]: Member(
            f"{entry.filename} in {file}", entry.file_size, functools.partial(archive.open, entry)
        )
        for entry in sorted(archive.infolist(), key=lambda entry: natural_key(entry.filename))
        if is_npy_name(entry.filename)
    }
    if not members and any(name.endswith(".pkl") for name in archive.namelist()):
        raise pickled(file)  # As torch.save writes.
    names = list(members)
    is_numbered = len(names) > 1 and all(_NUMBERED.fullmatch(Path(name).name) for name in names)
    if column is None and names and (is_numbered or archive.comment == _ELEMENTS_MARK):
        return incoming_elements(list(members.values()), dtype)
    return incoming_rows(members[choose(file, "array", column, names, names)], dtype)


def export_npy(ta: TensorArray, size: int, target: Path, advance: Advance) -> None:
    with target.open("wb") as stream:
        _write_stacked(ta, size, stream, advance)


def export_npz(ta: TensorArray, size: int, target: Path, advance: Advance) -> None:
    with zipfile.ZipFile(target, "w") as archive:
        if ta.layout == "stacked" or not size:
            with archive.open("arr_0.npy", "w", force_zip64=True) as stream:
                _write_stacked(ta, size, stream, advance)
            return
        archive.comment = _ELEMENTS_MARK
        for index, element in enumerate(_elements(ta, size, advance)):
            with archive.open(f"arr_{index}.npy", "w", force_zip64=True) as stream:
                _write_element(ta, element, stream)


def export_folder(ta: TensorArray, size: int, target: Path, advance: Advance) -> None:
    target.mkdir()
    digits = len(str(size - 1))
    for index, element in enumerate(_elements(ta, size, advance)):
        with (target / f"{index:0{digits}}.npy").open("wb") as stream:
            _write_element(ta, element, stream)


def _write_stacked(ta: TensorArray, size: int, stream: IO[bytes], advance: Advance) -> None:
    shape = (size, *common_shape(ta, size))
    dtype = npy_format.file_dtype(ta.dtype, value_blocks(ta, size), blocks.name_of(ta))
    npy_format.write(stream, shape, dtype, _counted(value_blocks(ta, size), advance))


def _write_element(ta: TensorArray, element: Array, stream: IO[bytes]) -> None:
    dtype = npy_format.file_dtype(ta.dtype, [element], blocks.name_of(ta))
    npy_format.write(stream, element.shape, dtype, [element])


def _elements(ta: TensorArray, size: int, advance: Advance) -> Iterator[Array]:
    check_complete(ta, size)
    for block in _counted(value_blocks(ta, size), advance):
        yield from elements_of(block)


def _counted(source: Iterable[Block], advance: Advance) -> Iterator[Block]:
    for block in source:
        yield block
        advance(len(block))
