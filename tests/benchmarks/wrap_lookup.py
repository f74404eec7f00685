"""The time of training an embedding table on disk, against `SparseAdam` in memory.

    python tests/benchmarks/wrap_lookup.py

A step looks up random rows, runs backward, and updates those rows. Times are means, so that they
include the automatic flushes. The files are in the page cache. The exit status is 1 if the tables
differ from PyTorch's, or if plain descent on disk takes over 12 times as long as `SparseAdam`.
"""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from timing import report

import tastore
from tastore.torch import wrap

RATE, MAX_TIME_RATIO = 0.01, 12
BETAS, EPSILON = (0.9, 0.999), 1e-8  # SparseAdam's defaults.


class InMemory:
    def __init__(self, initial, optimizer):
        self.look_up = torch.nn.Embedding.from_pretrained(initial, freeze=False, sparse=True)
        self.optimizer = optimizer(self.look_up.parameters(), lr=RATE)

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()


class Descent:
    def __init__(self, table):
        self.table, self.look_up = table, wrap(table, "loss").__getitem__

    def update(self):
        rows, sums = self.table.take_grad("loss")
        self.table.scatter(rows, self.table[rows] - self.change(rows, sums), replace=True)

    def change(self, rows, sums):
        return RATE * sums


class Adam(Descent):
    """Its two moments are in a second array on disk."""

    def __init__(self, table, moments):
        super().__init__(table)
        self.moments, self.steps = moments, 0

    def change(self, rows, sums):
        self.steps += 1
        moments = self.moments.gather(rows)  # Zeros, where they are unwritten.
        mean, square = moments[:, 0], moments[:, 1]
        mean += (1 - BETAS[0]) * (sums - mean)
        square += (1 - BETAS[1]) * (sums * sums - square)
        self.moments.scatter(rows, moments, replace=True)
        size = RATE * (1 - BETAS[1] ** self.steps) ** 0.5 / (1 - BETAS[0] ** self.steps)
        return size * mean / (np.sqrt(square) + EPSILON)


def train(model, batches, upstream):
    """Return, for each step, the milliseconds of the lookup, of backward and of the update."""
    times = []
    for ids in batches:
        marks = [time.perf_counter()]
        rows = model.look_up(ids)
        marks.append(time.perf_counter())
        rows.backward(upstream)
        marks.append(time.perf_counter())
        model.update()
        times.append(1e3 * np.diff([*marks, time.perf_counter()]))
    return np.array(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--batch", type=int, nargs="+", default=[24, 100], help="the ids' shape")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--adam", action="store_true", help="keep Adam's moments on disk too")
    parser.add_argument("--directory", help="a folder on a real disk, for the table")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()
    initial = torch.rand(options.rows, options.width)
    batches = torch.randint(options.rows, (1 + options.steps, *options.batch))
    upstream = torch.randn(*options.batch, options.width)
    touched = batches.unique()

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.directory)))

        def create(name, size, shape):
            array = tastore.create(folder / name, "float32", size, element_shape=shape)
            return stack.enter_context(array)

        table = create("table", options.rows, [options.width])
        table.unstack(initial).flush()
        expected = initial.clone()
        # The first step of each makes its state, and is not counted.
        peer = train(InMemory(initial, torch.optim.SparseAdam), batches, upstream)[1:]
        if options.adam:
            model = Adam(table, create("moments", options.rows, [2, options.width]))
            expected = initial
        else:
            model = Descent(table)
            train(InMemory(expected, torch.optim.SGD), batches, upstream)
        ours = train(model, batches, upstream)[1:]
        agree = torch.allclose(wrap(table)[touched], expected[touched], atol=1e-5)

    print(
        f"{options.rows:,} rows of {options.width}, ids of shape {options.batch}; "
        f"the mean of {options.steps} steps, in ms.\n\n"
        "| | Lookup | Backward | Update | Step | Median step | Slowest step |\n"
        "|---|---:|---:|---:|---:|---:|---:|"
    )
    name = "`wrap`, Adam" if options.adam else "`wrap`, plain descent"
    for title, times in ("`nn.Embedding`, `SparseAdam`", peer), (name, ours):
        steps = times.sum(axis=1)
        figures = *times.mean(axis=0), steps.mean(), np.median(steps), steps.max()
        print(f"| {title} | " + " | ".join(f"{figure:.2f}" for figure in figures) + " |")
    ratio = ours.sum() / peer.sum()
    print(f"\nA step takes {ratio:.1f} times as long as `SparseAdam`'s.")
    checks = {"The table agrees with PyTorch's": agree}
    if not options.adam:
        checks[f"A step takes at most {MAX_TIME_RATIO} times as long"] = ratio <= MAX_TIME_RATIO
    return report(checks)


if __name__ == "__main__":
    sys.exit(main())
