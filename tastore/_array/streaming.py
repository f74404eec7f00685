"""Going over many elements in bounded memory."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tastore._array.handle import Handle
from tastore._array.looking import get_item, look, resolve
from tastore._model.dtypes import Array
from tastore._model.errors import CorruptionError, InvalidArgumentError
from tastore._model.extras import progress_bar
from tastore._model.rows import Block, Indices, as_index_array, elements_of, spans
from tastore._rules import take
from tastore._rules.arguments import as_int

_READ_AHEAD_ROWS = 1024


def read_block(handle: Handle, indices: Indices) -> Block:
    return handle.store.read(lambda snapshot: look(snapshot, handle, indices, streaming=True))


def iterate(handle: Handle) -> Iterator[Array]:
    """Yield the elements that there are now, up to the first that cannot be read."""
    size = handle.store.current().size
    for start in range(0, size, _READ_AHEAD_ROWS):
        indices = np.arange(start, min(size, start + _READ_AHEAD_ROWS))
        rows = handle.store.current().rows(indices, lenient=True)
        for span in spans(rows["nbytes"]):
            try:
                block = read_block(handle, indices[span])
            except (InvalidArgumentError, CorruptionError):
                # One by one, so that those before the culprit still arrive.
                yield from (get_item(handle, index) for index in indices[span].tolist())
            else:
                # Copies, so that keeping one element does not keep its block.
                yield from block if isinstance(block, list) else map(np.copy, elements_of(block))


def batches(
    handle: Handle,
    batch_size: int,
    indices: Any,
    shuffle: bool,
    seed: Any,
    drop_last: bool,
    with_indices: bool,
    progress: bool,
) -> Iterator[Any]:
    """Check the arguments now, and return the iterator."""
    step = as_int(batch_size, "batch_size", handle.where)
    if step < 1:
        raise InvalidArgumentError(f"batch_size must be at least 1 for {handle.where}, got {step}.")
    size = handle.store.current().size
    order = range(size) if indices is None else resolve(handle, indices, size)
    take.check_range(handle.where, order, size)
    if shuffle:
        order = as_index_array(order)  # Always an array of its own, so shuffled in place.
        try:
            np.random.default_rng(seed).shuffle(order)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"Cannot shuffle with seed {seed!r}: {error}.") from None
    if drop_last:
        order = order[: len(order) - len(order) % step]
    return _prefetched(handle, order, step, with_indices, progress)


def _prefetched(
    handle: Handle, order: Indices, step: int, with_indices: bool, progress: bool
) -> Iterator[Any]:
    if not len(order):
        return
    with (
        ThreadPoolExecutor(1, "tastore-prefetch") as worker,
        progress_bar(progress, "Reading", len(order)) as advance,
    ):
        coming = worker.submit(read_block, handle, order[:step])
        for start in range(0, len(order), step):
            batch, indices = coming.result(), order[start : start + step]
            if start + step < len(order):
                coming = worker.submit(read_block, handle, order[start + step : start + 2 * step])
            yield (np.array(as_index_array(indices)), batch) if with_indices else batch
            advance(len(indices))
