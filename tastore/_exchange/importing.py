"""What every import shares: a source yields blocks, and they become a new array."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from tastore._array.building import building, open_built
from tastore._array.copying import check_options
from tastore._array.handle import Handle
from tastore._array.opening import new_manifest
from tastore._array.tensor_array import TensorArray
from tastore._array.values import as_values
from tastore._array.writing import put_many
from tastore._engine.commit import Commit
from tastore._engine.snapshot import Snapshot
from tastore._model.dtypes import Array
from tastore._model.errors import InvalidArgumentError, TensorArrayError, storage_error
from tastore._model.extras import progress_bar
from tastore._model.locations import PathLike, StorageOptions, location_of
from tastore._model.rows import Block
from tastore._rules import put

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
    pieces: Callable[[Handle], Iterator[Piece]]  # Given the array that they go into.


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
    check_options(location_of(path), options)
    defaults = dict(incoming.options)
    if "element_shape" in options:  # Or a stacked source could not be made ragged by its shape.
        defaults.pop("identical_element_shapes", None)
    manifest = new_manifest(location_of(path), **defaults | options)
    may_grow = manifest.dynamic_size or options.get("size") is None
    with (
        building(path, manifest, if_exists, storage_options) as target,
        progress_bar(progress, "Importing", incoming.count) as advance,
    ):
        start = 0
        for length, values, present in incoming.pieces(target):
            # Growing is a step of its own, since nulls at the end count in the size too.
            target.store.change(_grow, target, start + length, may_grow)
            if len(values):
                indices = range(start, start + length) if present is None else start + present
                converted = as_values(values, manifest.dtype, target.where)
                target.store.change(put_many, target, indices, converted)
            start += length
            target.release(start)
            advance(length)
    return TensorArray._of(open_built(path, storage_options))


def _grow(snapshot: Snapshot, target: Handle, size: int, may_grow: bool) -> None:
    if size > snapshot.size:
        put.check_index(target.where, size - 1, snapshot.size, may_grow, has_gradients=False)
        Commit(snapshot, snapshot.header).finish(size)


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
