"""Files of named arrays as a source: an element is a whole file's array, or one row of it."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from tastore._exchange.files.tensors import Contents, Format, Key, Tensor
from tastore._exchange.source import (
    UNNAMED,
    Batch,
    Options,
    Piece,
    Source,
    Stream,
    Wanted,
    agreed,
    block_bytes,
    in_common,
    listed,
    reading,
)
from tastore._model.casting import check_element_bytes
from tastore._model.dtypes import DType, as_dtype, dtype_name, is_small_float, is_text
from tastore._model.errors import DTypeError, InvalidArgumentError, ShapeError
from tastore._model.indices import BLOCK_BYTES, BLOCK_ELEMENTS, Block

_MAX_READ_BYTES = 64 * 2**20


class _Part(NamedTuple):
    where: str
    sample: str
    open: Callable[[ExitStack], Contents]


def folder_source(folder: str, files: Sequence[str], format_: Format, rows: bool) -> Source:
    """Make an element of each file, or of each row of each. `files` are relative to `folder`."""
    parts = []
    for file in files:
        path = os.path.join(folder, file)
        parts.append(_Part(path, os.path.splitext(file)[0], functools.partial(format_.open, path)))
    source = _TensorSource(folder, format_, parts, rows)
    source.has_samples = not rows
    return source


def file_source(
    file: str, format_: Format, opened: ExitStack, rows: bool, column: str | None
) -> Source:
    """Make an element of each row of an array, or of each array of a list.

    A list is the whole file, or the arrays ``x.0``, ``x.1`` and so on if `column` is ``x``.
    """
    with reading(file, format_.kind):
        contents = format_.open(file, opened)

    def part(where: str, sample: str, own: Contents) -> _Part:
        return _Part(where, sample, lambda _: own)

    tensors = contents.tensors
    members = list(tensors) if column is None and contents.are_elements else []
    if column is not None and column not in tensors:
        numbered = (f"{column}.{index}" for index in itertools.count())
        members = list(itertools.takewhile(tensors.__contains__, numbered))
    if not members:
        return _TensorSource(file, format_, [part(file, "", contents)], rows=True)
    parts = [
        part(f"{name} in {file}", name, Contents({column or "": tensors[name]})) for name in members
    ]
    source = _TensorSource(file, format_, parts, rows)
    source.names |= {name: name for name in sorted(tensors.keys() - members)}
    return source


class _TensorSource(Source):
    def __init__(self, where: str, format_: Format, parts: Sequence[_Part], rows: bool) -> None:
        self.where, self.noun, self.names = where, format_.noun, {}
        self._kind, self._parts, self._by_rows = format_.kind, parts, rows
        with self._opened(parts[0], {}):
            pass

    @contextmanager
    def _opened(self, part: _Part, wanted: Mapping[str, Wanted]) -> Iterator[dict[str, Tensor]]:
        """Open these tensors of a part, and learn the names of its others."""
        with reading(part.where, self._kind), ExitStack() as stack:
            found, _, shared = part.open(stack)
            self.shared = shared if part is self._parts[0] else agreed(self.shared, shared)
            for own in found:
                dotted = own.replace("/", ".") or UNNAMED
                self.names.setdefault(own if own and dotted in found else dotted, own)
            tensors = {}
            for name, (dtype, _) in wanted.items():
                if (own := self.names[name]) not in found:
                    raise InvalidArgumentError(
                        f"Cannot import {part.where}: it has no {self.noun} {name!r}, only "
                        f"{listed(found) or 'nothing'}. Move it out of the folder."
                    )
                where = f"{self.noun} {own!r} of {part.where}" if own else part.where
                tensors[name] = _checked(found[own](stack), where, dtype, self._by_rows)
            yield tensors

    def read(self, wanted: Mapping[str, Wanted]) -> Stream:
        options: dict[str, Options] = {}
        length = 0
        for part in self._parts:
            with self._opened(part, wanted) as tensors:
                length += _row_count(tensors, part.where) if self._by_rows else 1
            for name, tensor in tensors.items():
                dtype = wanted[name].dtype or tensor.dtype
                shape = tensor.shape[1:] if self._by_rows else tensor.shape
                own = {"dtype": dtype, "element_shape": shape, "attrs": dict(tensor.attrs)}
                own |= {"element_shape": None} if tensor.has_any_rank else {}
                if (first := options.setdefault(name, own)["dtype"]) != dtype:
                    raise DTypeError(
                        f"Cannot import {part.where} with {self._parts[0].where}: it is "
                        f"{dtype_name(dtype)}, not {dtype_name(first)}. Choose one type with "
                        "dtype=."
                    )
                options[name] = in_common(options[name], own)
        return Stream(options, length, (self._rows if self._by_rows else self._samples)(wanted))

    def _rows(self, wanted: Mapping[str, Wanted]) -> Generator[Batch, None, None]:
        for part in self._parts:
            with self._opened(part, wanted) as tensors, ThreadPoolExecutor(1) as reader:
                budget = BLOCK_BYTES // len(tensors)
                streams = {
                    name: _read_ahead(_row_blocks(tensor, budget), reader)
                    for name, tensor in tensors.items()
                }
                held: dict[str, Block] = {name: [] for name in tensors}
                left = _row_count(tensors, part.where)
                while left:
                    held = {
                        name: rest if len(rest) else next(streams[name])
                        for name, rest in held.items()
                    }
                    count = min(BLOCK_ELEMENTS, *map(len, held.values()))
                    yield Batch({name: Piece(count, block[:count]) for name, block in held.items()})
                    held, left = {name: block[count:] for name, block in held.items()}, left - count

    def _samples(self, wanted: Mapping[str, Wanted]) -> Generator[Batch, None, None]:
        parts = iter(self._parts)
        while True:
            values: dict[str, list[np.ndarray]] = {name: [] for name in wanted}
            samples, nbytes = [], 0
            for part in parts:
                samples.append(part.sample)
                with self._opened(part, wanted) as tensors:
                    for name, tensor in tensors.items():
                        # A copy, since a process may hold only so many maps of files.
                        value = np.require(tensor.read(...), requirements="O")
                        values[name].append(value)
                        nbytes += block_bytes(value)
                if nbytes >= BLOCK_BYTES or len(samples) == BLOCK_ELEMENTS:
                    break
            if not samples:
                return
            yield Batch({name: Piece(len(samples), own) for name, own in values.items()}, samples)


def _checked(tensor: Tensor, where: str, wanted: DType | None, by_rows: bool) -> Tensor:
    """Refuse what cannot be elements, and give the rest the dtype that it is stored as."""
    found, read = tensor.dtype, tensor.read
    if found.names is not None:
        raise DTypeError(
            f"Cannot import {where}: its dtype is structured. Save one array per field with "
            "np.savez, and import that file with --records."
        )
    if found.type is np.void:
        if wanted is None or not is_small_float(wanted) or wanted.itemsize != found.itemsize:
            raise DTypeError(
                f"Cannot import {where}: it holds raw {found.itemsize}-byte items, which is how "
                "NumPy saves bfloat16 and float8. Name the type with dtype=."
            )

        def read_as_wanted(key: Key) -> Block:
            return np.asarray(read(key)).view(wanted)

        tensor = tensor._replace(dtype=wanted, read=read_as_wanted)
    try:
        tensor = tensor._replace(dtype=as_dtype(tensor.dtype))
    except DTypeError as error:
        raise DTypeError(f"Cannot import {where}. {error}") from None
    if by_rows and tensor.shape[:1] in ((), (None,)):
        raise ShapeError(
            f"Cannot import {where}: it is a scalar, but elements come from its first axis."
        )
    element_shape = tensor.shape[1:] if by_rows else tensor.shape
    check_element_bytes([dim or 0 for dim in element_shape], wanted or tensor.dtype, where)
    return tensor


def _row_count(tensors: Mapping[str, Tensor], where: str) -> int:
    counts = {name: tensor.shape[0] or 0 for name, tensor in tensors.items()}
    if len(set(counts.values())) > 1:
        raise ShapeError(
            f"Cannot import {where}: its arrays differ in their numbers of rows, {counts!r:.500}. "
            "Choose some of one length with columns=."
        )
    return max(counts.values())


def _read_ahead(blocks: Iterator[Block], reader: ThreadPoolExecutor) -> Iterator[Block]:
    """Read the next block while the last is being written."""

    def read() -> Block | None:
        return next(blocks, None)

    coming = reader.submit(read)
    while (block := coming.result()) is not None:
        coming = reader.submit(read)
        yield block


def _row_blocks(tensor: Tensor, budget: int) -> Iterator[Block]:
    length, tail, height = tensor.shape[0] or 0, tensor.shape[1:], max(1, tensor.chunk_rows)
    start, step = 0, 1

    def rows_per_read(row_bytes: int) -> int:
        # Whole chunks, so that each is decoded once, unless a row of them is too large to hold.
        chunks = max(1, min(budget // max(1, row_bytes), BLOCK_ELEMENTS) // height)
        return max(1, min(chunks * height, _MAX_READ_BYTES // max(1, row_bytes)))

    varies = is_text(tensor.dtype) or None in tail
    if not varies:
        step = rows_per_read(math.prod(dim or 0 for dim in tail) * tensor.dtype.itemsize)
    while start < length:
        stop = min(length, start + step)
        if stop < length and stop // height > start // height:
            stop -= stop % height
        block = tensor.read(slice(start, stop))
        yield block
        if varies:  # Their size shows only once they are read, so each read is sized by the last.
            step = min(4 * step, rows_per_read(block_bytes(block) // len(block)))
        start = stop
