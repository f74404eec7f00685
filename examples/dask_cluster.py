"""Write an array from a Dask cluster, compute on it lazily, and derive a ragged array from it.

    python examples/dask_cluster.py [folder]

It needs the dask extra and `distributed`. With a folder that all hosts mount, or an s3:// URL, the
same code runs on a cluster of many machines.
"""

import sys
import tempfile

import dask.array as da
import dask.bag as db
import numpy as np
from distributed import Client

import tastore

FRAMES, CHANNELS, THRESHOLD = 20_000, 32, 2.0


def active_channels(block):
    """A different number of channels for each frame, so the result is ragged."""
    return [np.flatnonzero(frame > THRESHOLD) for frame in block]


def main(folder):
    noise = da.random.default_rng(0).normal(size=(FRAMES, CHANNELS), chunks=(5_000, -1))
    # Each worker writes whole shards; this process only commits the result.
    frames = tastore.from_dask(noise, f"{folder}/frames.tastore", dtype="float32")
    print("frames:", frames.shape, frames.layout)

    lazy = frames.to_dask()
    print(f"standard deviation: {lazy.std().compute():.2f}")

    bag = db.from_delayed(list(lazy.to_delayed().flat)).map_partitions(active_channels)
    events = tastore.from_dask(bag, f"{folder}/events.tastore", dtype="uint8")
    count = events.to_dask().map(len).sum().compute()
    print("events:", len(events), events.layout, f"with {count} channels in all")
    assert count == (lazy > THRESHOLD).sum().compute()


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as temporary,
        Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None),
    ):
        main(sys.argv[1] if len(sys.argv) > 1 else temporary)
