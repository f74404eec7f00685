"""Time a link against one array that holds the same elements of 1 KiB, in the page cache.

python -m tests.benchmarks.links
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import tastore

WIDTH, BATCH, ROUNDS = 256, 256, 300


def build(folder, part_count, per_part):
    """Return the paths of a link and of one array."""
    values = np.random.default_rng(0).random((part_count, per_part, WIDTH), np.float32)
    parts = [folder / f"part-{number}" for number in range(part_count)]
    for path, block in [*zip(parts, values, strict=True), (folder / "one", np.vstack(values))]:
        with tastore.create(path, "float32", element_shape=[WIDTH]) as ta:
            ta.extend(block)
    tastore.link(parts, folder / "link").close()
    return folder / "link", folder / "one"


def medians(action, pair, arguments):
    """Return the microseconds of each of the pair. They take turns, so that noise hits both."""
    seconds = [], []
    for argument in arguments:
        for subject, times in zip(pair, seconds, strict=True):
            start = time.perf_counter()
            action(subject, argument)
            times.append(time.perf_counter() - start)
    return [1e6 * median(times) for times in seconds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", help="where to build the arrays")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().directory) as folder:
        many = build(Path(folder, "many"), 1000, 4)
        pair = list(map(tastore.open, build(Path(folder, "large"), 100, 500)))
        assert np.array_equal(*(ta.stack() for ta in pair))
        batches = np.random.default_rng(1).integers(len(pair[0]), size=(ROUNDS, BATCH))
        rows = {
            "open, 1,000 parts": (medians(lambda p, _: tastore.open(p), many, range(ROUNDS)), 5),
            f"gather {BATCH}, 100 parts": (medians(tastore.TensorArray.gather, pair, batches), 1.5),
            "read one, 100 parts": (
                medians(tastore.TensorArray.read, pair, batches[0].tolist()),
                None,
            ),
        }
    print("| | link, µs | one array, µs | ratio | target |\n|---|---:|---:|---:|---:|")
    for name, ((link, one), target) in rows.items():
        print(f"| {name} | {link:.1f} | {one:.1f} | {link / one:.2f} | {target or ''} |")
    for name, ((link, one), target) in rows.items():
        if target and link / one > target:
            print(f"MISSED: {name}")


if __name__ == "__main__":
    main()
