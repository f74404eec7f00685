"""Time write, read, gather and stack on each store, in interleaved rounds."""

import gc
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

OPS = ("write", "read", "gather", "stack")
CASES = {
    "1 KiB": [(256,)] * 20_000,
    "64 KiB": [(2**14,)] * 2_000,
    "1 MiB": [(2**18,)] * 192,
    "ragged": [(int(rows), 192) for rows in np.random.default_rng(0).integers(8, 129, 2_000)],
}
# The most that tastore's time may be, as a multiple of a peer's.
TARGETS = {
    "1 KiB": ("LMDB", {"write": 1.5, "read": 1.0, "gather": 0.5, "stack": 0.5}),
    "64 KiB": ("bare", {"write": 2.0, "read": 2.0, "gather": 1.5, "stack": 1.5}),
    "1 MiB": ("bare", dict.fromkeys(OPS, 1.5)),
    "ragged": ("LMDB", {"write": 1.5, "read": 1.5, "stack": 1.5}),
}


def random_values(shapes):
    rng = np.random.default_rng(1)
    return [np.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]


def microseconds(work, count):
    """Run `work`, and return its time per element."""
    gc.collect()
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) / count * 1e6


def each(function, items):
    for item in items:
        function(item)


def evict(folder):
    """Drop these files from the page cache."""
    for file in Path(folder).rglob("*"):
        if file.is_file():
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_store(kind, values, directory, cold=False, **options):
    """Return {(handle, op): microseconds per element} for one round of one store."""
    values = values[: max(32, int(len(values) * kind.share))]
    count = len(values)
    order = np.random.default_rng(2).permutation(count)
    singles, batches = order.tolist(), np.split(order, range(256, count, 256))
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        store = kind(Path(folder, "store"), [value.shape for value in values], **options)

        def write():
            for index, value in enumerate(values):
                store.write(index, value)

        times = {("writer", "write"): microseconds(write, count)}
        store.written()
        reads = {
            "read": lambda: each(store.read, singles),
            "gather": lambda: each(store.gather, batches),
            "stack": lambda: store.stack(),
        }
        if store.ragged:
            del reads["gather"]
        for handle in "writer", "fresh":
            for op, work in reads.items():
                if handle == "fresh":
                    store.close()
                    if cold:
                        evict(folder)
                    store.open()
                times[handle, op] = microseconds(work, count)
            check(store, values, batches[0])
        store.close()
    return times


def check(store, values, indices):
    chosen = [values[index] for index in indices]
    assert all(map(np.array_equal, map(store.read, indices.tolist()), chosen)), store.name
    assert store.ragged or np.array_equal(store.gather(indices), np.stack(chosen)), store.name
    whole = np.concatenate(values) if store.ragged else np.stack(values)
    assert np.array_equal(store.stack(), whole), store.name


def medians(contestants, rounds):
    """Run {name: function returning {key: time}} in turn, and return {name: {key: median}}."""
    samples = defaultdict(lambda: defaultdict(list))
    names = list(contestants)
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(names, len(names)):
            # A virtual machine hands idle memory back to its host. Touch it first, or whoever runs
            # after a slow store pays for that.
            np.ones(2**30, np.uint8)
            for key, value in contestants[name]().items():
                samples[name][key].append(value)
    return {
        name: {key: statistics.median(values) for key, values in samples[name].items()}
        for name in names
    }
