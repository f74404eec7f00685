"""What the index says about the elements, and whether it is true."""

import numbers
import time
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tastore._array.handle import Handle
from tastore._array.selection import check_fits_memory
from tastore._engine.audit import check_outside_view
from tastore._engine.snapshot import Snapshot
from tastore._model.dtypes import Array
from tastore._model.errors import DTypeError, WaitTimeoutError
from tastore._model.extras import progress_bar
from tastore._model.rows import (
    CLEARED,
    DAMAGED,
    STATE,
    STATE_NAMES,
    UNWRITTEN,
    WRITTEN,
    Rows,
    index_blocks,
)
from tastore._rules import take

_INDEX_SCHEMA = pa.schema(
    {"index": pa.int64(), "state": pa.string(), "shape": pa.list_(pa.int64()), "nbytes": pa.int64()}
)
_FIRST_PAUSE, _LONGEST_PAUSE = 50e-6, 5e-3


def missing(snapshot: Snapshot, handle: Handle) -> Array:
    check_fits_memory(handle.where, 8 * snapshot.size)
    is_missing = np.ones(snapshot.size, bool)
    for first, stop in handle.manifest.zero_runs:
        is_missing[first:stop] = False
    for rows in snapshot.scan():
        is_missing[rows["index"]] = rows["state"] == UNWRITTEN
    return np.flatnonzero(is_missing)


def total_nbytes(snapshot: Snapshot) -> int:
    return sum(int(rows["nbytes"].sum()) for rows in snapshot.scan())


def index_table(snapshot: Snapshot, handle: Handle) -> pa.Table:
    check_fits_memory(handle.where, 40 * snapshot.size)
    return pa.Table.from_batches(index_batches(snapshot), _INDEX_SCHEMA)


def index_batches(snapshot: Snapshot) -> Iterator[pa.RecordBatch]:
    for block in index_blocks(range(snapshot.size)):
        rows = snapshot.rows(block)
        states = pa.array(STATE_NAMES).take(np.ascontiguousarray(rows["state"]))
        columns = [block, states, _shape_column(snapshot, rows), rows["nbytes"].astype(np.int64)]
        yield pa.record_batch(columns, schema=_INDEX_SCHEMA)


def _shape_column(snapshot: Snapshot, rows: Rows) -> pa.ListArray:
    unknown = rows["state"] == UNWRITTEN
    if snapshot.geometry.ragged:
        ranks, dims = rows["ndim"].astype(np.int64), rows["shape"]
    else:
        shape = np.array(snapshot.geometry.shape, np.int64)
        ranks, dims = ~unknown * len(shape), np.tile(shape, (len(rows), 1))
    values = dims[np.arange(dims.shape[1]) < ranks[:, None]].astype(np.int64)
    offsets = np.append(0, ranks.cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array(unknown))


def damaged_elements(handle: Handle, progress: bool) -> list[int]:
    """Check shard by shard, so that writers never wait long."""
    store = handle.store
    start = store.current()
    damaged: list[int] = []
    with progress_bar(progress, "Verifying", start.size) as advance:
        done = 0
        for shard in store.read(Snapshot.shards):

            def check(snapshot: Snapshot, shard: int = shard) -> list[int]:
                indices = snapshot.shard_indices(shard)
                rows = snapshot.rows(indices[indices < snapshot.size], lenient=True)
                bad_rows = rows["index"][rows["state"] == DAMAGED].tolist()
                return sorted(bad_rows + snapshot.reader.damaged(rows))

            # A failure without the lock may only be a flush at work.
            damaged += store.read(check) and store.read_locked(check)
            reached = min(start.size, (shard + 1) * start.per_shard)
            advance(reached - done)
            done = reached
        advance(start.size - done)
    if not damaged:
        store.read(check_outside_view)
    return damaged


def wait(handle: Handle, index: int, timeout: float | None) -> None:
    def is_written(snapshot: Snapshot) -> bool:
        if index < 0 or (index >= snapshot.size and not handle.manifest.dynamic_size):
            raise take.out_of_range(handle.where, index, snapshot.size)
        return index < snapshot.size and snapshot.row(index)[STATE] in (WRITTEN, CLEARED)

    if not isinstance(timeout, numbers.Real | None):
        raise DTypeError(f"timeout must be None or seconds for {handle.where}, got {timeout!r}.")
    started, pause = time.monotonic(), _FIRST_PAUSE
    while not handle.store.read(is_written):
        if timeout is not None and time.monotonic() - started >= timeout:
            raise WaitTimeoutError(
                f"Index {index} of {handle.where} was not written within {timeout} seconds."
            )
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
