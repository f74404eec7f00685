"""What every import reads from: named columns, of which any set streams in aligned blocks."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from tastore._model.dtypes import Array, DType, is_text
from tastore._model.errors import InvalidArgumentError, TensorArrayError, storage_error
from tastore._model.indices import Block
from tastore._model.shapes import PartialShape

Options = dict[str, Any]  # For `tastore.create`.
UNNAMED = "value"  # What a column goes by if it has no name of its own.
RECORDS_KEY = "tastore_records"  # In the metadata of an export of records.
_LISTED_NAMES = 20
_OBJECT_BYTES = 128  # What Python takes for each text or array, beyond its values.


class Wanted(NamedTuple):
    """What the user says of a column, if anything. It settles what the source leaves open."""

    dtype: DType | None = None
    element_shape: PartialShape = None


class Piece(NamedTuple):
    """Consecutive elements. With `present`, only those at these positions have values."""

    length: int
    values: Block  # Not cast yet.
    present: Array | None = None


class Batch(NamedTuple):
    """The same elements of each column that was asked for: a few MiB, or one element."""

    pieces: dict[str, Piece]
    # Where an element is a file: each one's path in the folder, without the extension.
    samples: list[str] | None = None


class Stream(NamedTuple):
    options: dict[str, Options]  # For each column, the array that suits it.
    length: int | None  # None if that is known only at the end.
    batches: Generator[Batch, None, None]


class Source(ABC):
    """A file, a folder or an object that has columns, datasets or tensors."""

    where: str
    noun: str  # What its format calls a column.
    # Each column's name, dotted if nested, with the format's own spelling, which may be "".
    names: dict[str, str]
    unread_files: Iterable[str] = ()
    has_samples = False  # Whether an element is a file, so that batches have `samples`.
    # The `attrs` of the whole and, if it is an export of records, their `key` and each field's
    # `compression`. It is complete once `read` has been called.
    shared: Mapping[str, Any] = {}

    @abstractmethod
    def read(self, wanted: Mapping[str, Wanted]) -> Stream:
        """Stream these columns, once. What their types and shapes rule out is refused now."""

    def likely(self) -> list[str]:
        """Return the columns that a user who names none could mean."""
        return list(self.names)

    def find(self, column: Any) -> str | None:
        """Return the name of a column that is given in either spelling."""
        if isinstance(column, str) and self.names.get(column):
            return column
        return next((name for name, own in self.names.items() if own and own == column), None)

    def choose_many(self, columns: Iterable[Any] | None) -> list[str]:
        """Return the names of `columns`, or of all. A struct or a group stands for its members."""
        if columns is None:
            return list(self.names) or [self.choose(None)]
        chosen = []
        for column in columns:
            members = [name for name in self.names if name.startswith(f"{column}.")]
            chosen += members if members and not self.find(column) else [self.choose(str(column))]
        return list(dict.fromkeys(chosen))

    def choose(self, column: Any) -> str:
        """Return the name of `column`, or without one of the only likely column."""
        if column is None and len(likely := self.likely()) == 1:
            return likely[0]
        if (name := self.find(column)) is not None:
            return name
        if not self.names:
            raise InvalidArgumentError(f"Cannot import {self.where}: it has no {self.noun}s.")
        if not any(self.names.values()):
            raise no_columns(self.where)
        problem = f"several {self.noun}s" if column is None else f"no {self.noun} {column!r}"
        raise InvalidArgumentError(
            f"Cannot import {self.where}: it has {problem}. Choose one of "
            f"{listed(self.names.values())} with column=."
        )


def agreed(first: Mapping[str, Any], other: Mapping[str, Any]) -> Options:
    """Return the options, and the attrs among them, that are the same in both."""
    shared = {key: value for key, value in first.items() if other.get(key) == value}
    attrs, others = first.get("attrs", {}), other.get("attrs", {})
    shared["attrs"] = {key: attrs[key] for key in attrs if (key, attrs[key]) in others.items()}
    return shared


def in_common(first: Options, other: Options) -> Options:
    """Describe an array that holds two parts of a column. The caller settles its dtype."""
    shared = agreed(first, other)
    one, two = first["element_shape"], other["element_shape"]
    shared["element_shape"] = None
    if one is not None and two is not None and len(one) == len(two):
        dims = zip(one, two, strict=True)
        shared["element_shape"] = tuple(dim if dim == same else None for dim, same in dims)
    return shared


def block_bytes(block: Block) -> int:
    """Estimate the memory that values take."""
    if isinstance(block, list):
        return sum(block_bytes(element) + _OBJECT_BYTES for element in block)
    if is_text(block.dtype):
        return sum(map(len, block.reshape(-1).tolist())) + _OBJECT_BYTES * block.size
    return block.nbytes


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _LISTED_NAMES:,} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(map(repr, names[:_LISTED_NAMES])) + more


def no_columns(where: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"Cannot import {where}: it has no columns. Leave out --column.")


def pickled(where: str, advice: str = "") -> InvalidArgumentError:
    return InvalidArgumentError(
        f"Cannot import {where}: it holds pickled data, and loading that could run any code. "
        f"{advice}If you trust it, load it yourself and save its values as plain arrays."
    )


@contextmanager
def reading(where: str, kind: str) -> Iterator[None]:
    """Name the source in whatever its library raises; for bad bytes, that can be anything.

    The cause is left to the library's words: it fails alike on damage and on what it lacks.
    """
    try:
        yield
    except (TensorArrayError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise storage_error(error, where) from None
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise InvalidArgumentError(
            f"Cannot read {where} as {kind}: {cause}. Check that the tool which wrote it can read "
            "it, and save it again."
        ) from error
