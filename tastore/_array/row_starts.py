"""Where each element of a ragged array starts in the concatenation, kept current from the log."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tastore._array.handle import Handle
from tastore._engine.view import View
from tastore._model.dtypes import Array
from tastore._model.entries import CLEARED, ZERO, shapes_of
from tastore._model.indices import Indices, index_blocks
from tastore._model.shapes import Shape
from tastore._rules import take


class _RowStarts:
    """A table of the row at which each element starts, as of one view."""

    def __init__(self) -> None:
        self.view: View | None = None
        self.first_shape: Shape = ()
        self.count = 0
        self.starts = np.zeros(1, np.int64)  # With room to grow.

    def move_to(self, view: View, where: str, count: int) -> None:
        """Make the table that of the first `count` elements of `view`, reading only changes."""
        if self.view is not None and self.view.point is view.point and self.count == count:
            return
        changes = self.view and view.changes_since(self.view)
        first = _entries(view, where, np.zeros(1, np.int64))
        first_shape = shapes_of(first)[0]
        take.check_concatenable(where, 0, first_shape, None)
        if not changes or first_shape[1:] != self.first_shape[1:]:
            changes = np.empty(0, np.int64), range(count)
        changed, stretch = changes
        kept = min(self.count, count, stretch.start if stretch else count)
        self.view, self.first_shape = None, first_shape

        changed = changed[changed < kept]
        growth = self._lengths(view, where, changed) - (
            self.starts[changed + 1] - self.starts[changed]
        )
        if growth.any():
            steps = np.zeros(kept - changed[0], np.int64)
            steps[changed - changed[0]] = growth
            self.starts[changed[0] + 1 : kept + 1] += steps.cumsum()
        added = self._lengths(view, where, range(kept, count))
        if count >= len(self.starts):
            self.starts = np.append(self.starts, np.zeros(count + count // 4 - kept, np.int64))
        self.starts[kept + 1 : count + 1] = self.starts[kept] + added.cumsum()
        self.view, self.count = view, count

    def _lengths(self, view: View, where: str, indices: Indices) -> Array:
        lengths = [np.empty(0, np.int64)]
        for block in index_blocks(indices):
            entries = _entries(view, where, block)
            take.check_joinable(where, entries, self.first_shape, along_axis_0=True)
            lengths.append(view.geometry.lengths(entries))
        return np.concatenate(lengths)


@contextmanager
def row_starts(view: View, handle: Handle, count: int) -> Iterator[tuple[Array, Shape]]:
    """Lend the starts of the first `count` elements and their end, with the shape of a row."""
    # A thread takes a table out while it uses it, so none needs a lock or sees another's state.
    spare: list[_RowStarts] = handle.memory.setdefault(_RowStarts, [])
    try:
        table = spare.pop()
    except IndexError:
        table = _RowStarts()
    try:
        table.move_to(view, handle.where, count)
        yield table.starts[: count + 1], table.first_shape[1:]
    finally:
        spare.append(table)


def _entries(view: View, where: str, indices: Array) -> Array:
    entries = view.entries(indices)
    entries["state"][entries["state"] == CLEARED] = ZERO  # It still has its length.
    take.check_states(where, entries, None, looking=True)
    return entries
