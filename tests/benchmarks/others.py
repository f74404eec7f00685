"""The measurements that have no table of targets. Each returns {row: {column: figure}}."""

import multiprocessing
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from elements import CASES, each, medians, microseconds, random_values, time_store
from peers import Bare, Lmdb, Tastore

import tastore


def by_op(times, handle="fresh"):
    return {op: figure for (kind, op), figure in times.items() if kind == handle or op == "write"}


def compare(contestants, shapes, directory, rounds, **options):
    values = random_values(shapes)
    runs = {
        name: partial(time_store, kind, values, directory, **options | more)
        for name, (kind, more) in contestants.items()
    }
    return {name: by_op(times) for name, times in medians(runs, rounds).items()}


THREE = {kind.name: (kind, {}) for kind in (Tastore, Bare, Lmdb)}


def cold_cache(directory, rounds):
    """Cold page cache, 64 KiB"""
    return compare(THREE, CASES["64 KiB"], directory, rounds, cold=True)


def past_the_maps(directory, rounds):
    """An array too large to be mapped: 600,000 of 1 KiB, with the flushes that it sets off"""
    return compare(THREE, [(256,)] * 600_000, directory, min(rounds, 3))


def compressed(directory, rounds):
    """Compression, 64 KiB of normal random floats"""
    kinds = {str(name): (Tastore, {"compression": name}) for name in (None, "zstd", "blosc")}
    return compare(kinds, CASES["64 KiB"], directory, rounds)


def scalars(directory, rounds):
    """Scalars, 20,000"""
    return compare(THREE, [()] * 20_000, directory, rounds)


def durable_writes(directory, rounds):
    """A durable write of 1 KiB: tastore flushes after each, and LMDB has sync=True"""
    values = random_values([(256,)] * 300)

    def run(kind, **options):
        with tempfile.TemporaryDirectory(dir=directory) as folder:
            store = kind(Path(folder, "store"), [value.shape for value in values], **options)

            def write(index):
                store.write(index, values[index])
                if kind is Tastore:
                    store.ta.flush()

            figure = microseconds(lambda: each(write, range(300)), 300)
            assert np.array_equal(store.stack(), values)
            store.close()
        return {"write": figure}

    return medians(
        {"tastore": partial(run, Tastore), "LMDB": partial(run, Lmdb, sync=True)}, rounds
    )


def temporary(directory, rounds):
    """A temporary array of 2,000 times 1 KiB, whose reads clear, beside TensorFlow's in memory"""
    import tensorflow as tf

    values = random_values([(256,)] * 2_000)

    def run(make, inputs):
        arrays = []
        times = {"create": microseconds(lambda: arrays.append(make("float32", 2_000)), 1)}

        def write(index):
            arrays[0] = arrays[0].write(index, inputs[index])

        times["write"] = microseconds(lambda: each(write, range(2_000)), 2_000)
        times["read"] = microseconds(lambda: each(arrays[0].read, range(1, 2_000)), 1_999)
        assert np.array_equal(arrays[0].read(0), values[0])
        return times

    ours = partial(run, partial(tastore.TensorArray, directory=directory), values)
    theirs = partial(run, tf.TensorArray, [tf.constant(value) for value in values])
    return medians({"tastore": ours, "tf.TensorArray, eager": theirs}, rounds)


def work_in_turn(path, op, count, start):
    ta, value = tastore.open(path, "r+"), np.ones(256, np.float32)
    indices = np.random.default_rng().integers(len(ta) or 1, size=count).tolist()
    start.wait()
    each(ta.read, indices) if op == "read" else each(ta.append, [value] * count)
    start.wait()


def processes(directory, rounds):
    """Processes sharing one array of 1 KiB elements: wall time for each element in all"""
    context, count = multiprocessing.get_context("fork"), 40_000

    def run(workers):
        times = {}
        with tempfile.TemporaryDirectory(dir=directory) as folder:
            ta = tastore.create(Path(folder, "a"), "float32", element_shape=[256])
            for op in "append", "read":
                start = context.Barrier(workers + 1)
                arguments = ta.path, op, count // workers, start
                team = [
                    context.Process(target=work_in_turn, args=arguments) for _ in range(workers)
                ]
                each(context.Process.start, team)
                start.wait()
                started = time.perf_counter()
                start.wait()
                times[op] = (time.perf_counter() - started) / count * 1e6
                each(context.Process.join, team)
                ta.flush()
            assert ta.stack().sum() == count * 256
        return times

    return medians({str(workers): partial(run, workers) for workers in (1, 2, 4)}, min(rounds, 3))


def flat_cost(directory, rounds):
    """Cost by size, 16-byte elements. The target for opening and reading one is 2 times"""

    def run(path, size):
        indices = np.random.default_rng(0).integers(size, size=20_000).tolist()

        def open_and_read(index):
            assert tastore.open(path).read(index)[0] == index

        times = {"open and read one": microseconds(lambda: each(open_and_read, indices[:300]), 300)}
        with tastore.open(path, "r+") as ta:
            times["random read"] = microseconds(lambda: each(ta.read, indices), 20_000)
            value = np.zeros(4, np.int32)
            times["append"] = microseconds(lambda: each(ta.append, [value] * 1000), 1000)
        return times

    with tempfile.TemporaryDirectory(dir=directory) as folder:
        runs = {}
        for size in 1_000, 10_000_000:
            path = Path(folder, str(size))
            with tastore.create(path, "int32", element_shape=[4]) as ta:
                ta.extend(np.broadcast_to(np.arange(size, dtype=np.int32)[:, None], (size, 4)))
            runs[f"{size:,} elements"] = partial(run, path, size)
        return medians(runs, rounds)


ALL = [
    flat_cost,
    past_the_maps,
    cold_cache,
    durable_writes,
    compressed,
    scalars,
    processes,
    temporary,
]
