"""Reading a store in many steps that all see the same commit."""

from collections.abc import Callable
from typing import TypeVar

from tastore._engine.log import Overtaken
from tastore._engine.store import Store
from tastore._engine.view import View

T = TypeVar("T")


class OneState:
    """The elements that a store had at the commit of `view`. Use it inside `Store.read`.

    A flush ends the life of a view. If writers have only appended, this goes on with a newer one,
    so that a long read beside them neither starts again nor makes them wait.
    """

    def __init__(self, store: Store, view: View) -> None:
        self._store, self._view, self._size = store, view, view.size

    def read(self, reading: Callable[[View], T]) -> T:
        """Like `Store.read`. The view may have gained elements, which the caller must ignore."""
        while True:
            try:
                return reading(self._view)
            except Overtaken:
                later = self._store.current()
                if later.point is self._view.point or not self._has_only_grown(later):
                    raise
                self._view = later

    def _has_only_grown(self, later: View) -> bool:
        for old, new in zip(self._view.columns(), later.columns(), strict=True):
            changes = new.changes_since(old)
            if changes is None or any(len(part) and part[0] < self._size for part in changes):
                return False
        return True
