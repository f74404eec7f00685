"""What every import shares: a source yields blocks, and they become a new array."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from tastore._array import assembly
from tastore._array.tensor_array import TensorArray
from tastore._model.dtypes import Array
from tastore._model.errors import InvalidArgumentError, TensorArrayError, storage_error
from tastore._model.extras import progress_bar
from tastore._model.indices import Block
from tastore._model.locations import PathLike, StorageOptions, location_of
from tastore._model.shapes import PartialShape, as_partial_shape

_LISTED_NAMES = 20


class Piece(NamedTuple):
    """Consecutive elements. With `present`, only those at these positions have values."""

    length: int
    values: Block
    present: Array | None = None


@dataclass(frozen=True)
class Incoming:
    options: dict[str, Any]  # For `tastore.create`, unless the user says otherwise.
    count: int | None  # For the progress bar; a stream does not know it.
    pieces: Callable[[PartialShape], Iterator[Piece]]  # Given the new array's element shape.


def import_array(
    incoming: Incoming,
    path: PathLike,
    *,
    progress: bool = False,
    if_exists: str = "raise",
    storage_options: StorageOptions = None,
    **options: Any,
) -> TensorArray:
    """Build an array from `incoming`. It appears at `path` only once it is complete."""
    assembly.check_options(location_of(path), options)
    defaults = dict(incoming.options)
    if "element_shape" in options:  # Or a stacked source could not be made ragged by its shape.
        defaults.pop("identical_element_shapes", None)
    options = defaults | options
    with (
        assembly.appending(path, options, if_exists, storage_options) as target,
        progress_bar(progress, "Importing", incoming.count) as advance,
    ):
        for piece in incoming.pieces(as_partial_shape(options.get("element_shape"))):
            target.add(*piece)
            advance(piece.length)
    return assembly.open_built(path, storage_options)


def choose(where: str, noun: str, column: Any, names: Sequence[str], likely: Sequence[str]) -> str:
    """Return `column`, which must be among `names`, or else the only one that is `likely`."""
    if column in names:
        return str(column)
    if column is None and len(likely) == 1:
        return likely[0]
    if not names:
        raise InvalidArgumentError(f"Cannot import {where}: it has no {noun}s.")
    listed = ", ".join(map(repr, names[:_LISTED_NAMES]))
    if len(names) > _LISTED_NAMES:
        listed += f" and {len(names) - _LISTED_NAMES} more"
    problem = f"it has several {noun}s" if column is None else f"it has no {noun} {column!r}"
    raise InvalidArgumentError(
        f"Cannot import {where}: {problem}. Choose one of {listed} with column=."
    )


def refuse_column(where: str, column: str | None) -> None:
    if column is not None:
        raise InvalidArgumentError(f"Cannot import {where}: it has no columns. Leave out --column.")


def pickled(where: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"Cannot import {where}: it holds pickled data, and loading that could run any code. "
        "If you trust it, load it yourself and save its values as plain arrays."
    )


@contextmanager
def reading(where: str, kind: str) -> Iterator[None]:
    """Name the source in whatever its library raises; for bad bytes, that can be anything."""
    try:
        yield
    except (TensorArrayError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise storage_error(error, where) from None
        raise InvalidArgumentError(
            f"Cannot read {where} as {kind}: {str(error).rstrip('. ') or type(error).__name__}. "
            "It may be cut short or damaged."
        ) from error
