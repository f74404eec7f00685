"""The values of a scatter, unstack, extend or split, handed over block by block.

`as_values` and `Source` run before the array's lock is taken, and `blocks` runs under it. So
whatever may run the user's code, and thereby use the array, is read to its end beforehand.
"""

from tastore._array.values.kinds import Listed, Values, kept
from tastore._array.values.recognition import as_values
from tastore._array.values.source import Pieces, Source, Stacked

__all__ = ["Listed", "Pieces", "Source", "Stacked", "Values", "as_values", "kept"]
