"""safetensors files, out. The library's own writer needs all the values in memory."""

import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from tastore._array import blocks
from tastore._array.blocks import Records, Stored
from tastore._array.tensor_array import TensorArray
from tastore._exchange import exporting
from tastore._exchange.files.safetensors_files import CODES, OWN_KEY
from tastore._exchange.source import RECORDS_KEY
from tastore._model.dtypes import dtype_name
from tastore._model.errors import DTypeError, InvalidArgumentError
from tastore._model.extras import Advance
from tastore._model.indices import Block
from tastore._model.shapes import Shape

_MAX_HEADER_BYTES = 100_000_000  # The library reads no more.


class _Column:
    """The stretch of the file for an array or a field: one tensor, or one for each element."""

    def __init__(self, name: str, ta: TensorArray, size: int, of_records: bool) -> None:
        if dtype_name(ta.dtype) not in CODES:
            raise DTypeError(
                f"Cannot export {blocks.name_of(ta)} as safetensors, which has no "
                f"{dtype_name(ta.dtype)}. Export it as .parquet or .arrow"
                f"{', or name only the other fields with --column' * of_records}."
            )
        self.name, self.ta, self._size = name, ta, size
        self.is_ragged = ta.layout == "ragged" and (size > 0 or of_records)
        self.position = 0  # Of its next value, from the end of the header.
        self._declared, self._written = hashlib.blake2b(), hashlib.blake2b()

    def description(self) -> dict[str, object]:
        return {
            "ragged": self.is_ragged,
            "attrs": exporting.attrs_of(self.ta),
            "dtype": dtype_name(self.ta.dtype),
            "element_shape": self.ta.element_shape,
            "size": self._size,
        }

    def tensors(self) -> Iterator[tuple[str, Shape]]:
        if not self.is_ragged:
            yield self.name, (self._size, *exporting.common_shape(self.ta, self._size))
            return
        for at, shape in enumerate(exporting.element_shapes(self.ta, self._size)):
            self._declared.update(repr(shape).encode())
            yield f"{self.name}.{at}", shape

    def write(self, stream: IO[bytes], start: int, block: Block) -> None:
        stream.seek(start + self.position)
        for part in block if isinstance(block, list) else [block]:
            self.position += stream.write(part.reshape(-1).view(np.uint8).data)
            if self.is_ragged:
                self._written.update(repr(part.shape).encode())

    def is_as_declared(self) -> bool:
        return self._declared.digest() == self._written.digest()


def export_safetensors(stored: Stored, size: int, target: Path, advance: Advance) -> None:
    """Write the header, and then each block, from one commit, into every column's stretch."""
    arrays, of_records = exporting.arrays_of(stored), isinstance(stored, Records)
    columns = [_Column(name, ta, size, of_records) for name, ta in arrays.items()]
    _check_names(columns)
    with target.open("wb") as stream:
        start = _write_header(stream, _header(stored, columns), size)
        for indices in exporting.bounded_indices(arrays.values(), size):
            read = blocks.read_present(arrays.values(), indices)
            for column, (present, block) in zip(columns, read, strict=True):
                if not present.all():
                    raise _changed_meanwhile(column, "was cleared")
                column.write(stream, start, block)
            advance(len(indices))
    for column in columns:
        if not column.is_as_declared():
            raise _changed_meanwhile(column, "changed its shape")


def _check_names(columns: list[_Column]) -> None:
    ragged = {column.name for column in columns if column.is_ragged}
    for column in columns:
        outer, _, last = column.name.rpartition(".")
        if outer in ragged and last.isdigit():
            raise InvalidArgumentError(
                f"Cannot export {blocks.name_of(column.ta)} as safetensors: an element of the "
                f"field {outer!r} has that name there. Export it as .parquet or .arrow."
            )


def _write_header(stream: IO[bytes], parts: Iterator[str], size: int) -> int:
    """Return where the values start."""
    length = 0
    stream.seek(8)
    for text in parts:
        length += stream.write(text.encode())
        if length > _MAX_HEADER_BYTES - 8:
            raise InvalidArgumentError(
                f"Cannot export {size:,} elements of varying shapes as safetensors: each is a "
                f"tensor, and the header would pass {_MAX_HEADER_BYTES:,} bytes. Export them as "
                ".parquet or .arrow."
            )
    length += stream.write(b" " * (-length % 8))
    stream.seek(0)
    return length + stream.write(length.to_bytes(8, "little"))


def _header(stored: Stored, columns: list[_Column]) -> Iterator[str]:
    """Yield the JSON in parts, and give each column its position."""
    metadata = {OWN_KEY: json.dumps({column.name: column.description() for column in columns})}
    if shared := exporting.shared_options(stored):
        metadata[RECORDS_KEY] = json.dumps(shared)
    yield '{"__metadata__":' + json.dumps(metadata)
    stop = 0
    # The widest first, so that every tensor is aligned.
    for column in sorted(columns, key=lambda column: -column.ta.dtype.itemsize):
        column.position, dtype = stop, column.ta.dtype
        for key, shape in column.tensors():
            start, stop = stop, stop + math.prod(shape) * dtype.itemsize
            entry = {
                "dtype": CODES[dtype_name(dtype)],
                "shape": shape,
                "data_offsets": (start, stop),
            }
            yield f",{json.dumps(key)}:{json.dumps(entry, separators=(',', ':'))}"
    yield "}"


def _changed_meanwhile(column: _Column, change: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"Cannot export {blocks.name_of(column.ta)} as safetensors: an element {change} "
        "meanwhile. Export it again."
    )
