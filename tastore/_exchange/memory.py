"""Estimating what values take in memory, and cutting work into parts that fit."""

from collections.abc import Iterator

from tastore._model.dtypes import Array, is_text
from tastore._model.indices import BLOCK_BYTES, BLOCK_ELEMENTS, Block

OBJECT_BYTES = 128  # What Python takes for each text or array, beyond its values.


def block_bytes(block: Block) -> int:
    """Estimate the memory that these values take."""
    if isinstance(block, list):
        return sum(block_bytes(element) + OBJECT_BYTES for element in block)
    if is_text(block.dtype):
        return sum(map(len, block.reshape(-1).tolist())) + OBJECT_BYTES * block.size
    return block.nbytes


def rows_that_fit(row_count: int, nbytes: int, budget: int = BLOCK_BYTES) -> int:
    """Return how many rows make a block, if `row_count` of them take `nbytes`."""
    return max(1, min(BLOCK_ELEMENTS, budget * row_count // max(1, nbytes)))


def ranges(count: int, step: int) -> Iterator[range]:
    """Cut the first `count` indices into ranges of `step`, of which the last may be shorter."""
    return (range(start, min(count, start + step)) for start in range(0, count, step))


def arrays_in(block: Block) -> list[Array]:
    """Return arrays that hold a block's values in order, without copying any."""
    return block if isinstance(block, list) else [block]
