"""A set of element indices that costs a byte for each, not a Python object."""

import numpy as np

from tastore._model.dtypes import Array
from tastore._model.indices import groups

_PAGE = 1024


class IndexSet:
    """A set of element indices, in pages of flags."""

    def __init__(self) -> None:
        self.pages: dict[int, Array] = {}

    def __contains__(self, index: int) -> bool:
        page = self.pages.get(index // _PAGE)
        return page is not None and bool(page[index % _PAGE])

    def add(self, indices: Array) -> None:
        for number, chosen in groups(indices // _PAGE):
            self.pages.setdefault(number, np.zeros(_PAGE, bool))[indices[chosen] % _PAGE] = True

    def discard(self, indices: Array) -> None:
        for number, chosen in groups(indices // _PAGE):
            if number in self.pages:
                self.pages[number][indices[chosen] % _PAGE] = False

    def among(self, indices: Array) -> Array:
        """Tell for each index whether it is in the set."""
        found = np.zeros(len(indices), bool)
        if self.pages:
            for number, chosen in groups(indices // _PAGE):
                if number in self.pages:
                    found[chosen] = self.pages[number][indices[chosen] % _PAGE]
        return found
