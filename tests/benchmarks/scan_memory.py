"""Peak memory and time of one forward and backward pass of a GRU, by three methods.

    python tests/benchmarks/scan_memory.py

Each run has a process of its own, and all methods get the same inputs from the same array on disk.
The exit status is 1 if `scan` misses its targets, or if the methods' gradients differ.
"""

import argparse
import json
import math
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tastore

METHODS = {"plain": "Plain autograd", "checkpoint": "√T checkpoints", "scan": "`scan`"}
MAX_GROWTH_MIB = 64
MAX_TIME_RATIO = 1.5


def peak_mib():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2 ** (20 if sys.platform == "darwin" else 10)


def measure(method, path, warm_up_path, hidden):
    import torch
    from torch.utils.checkpoint import checkpoint

    from tastore.torch import scan, wrap

    torch.manual_seed(0)
    batch, inputs = tastore.open(path).element_shape
    cell = torch.nn.GRUCell(inputs, hidden)

    def step(carry, x):
        h = cell(x, carry[0])
        return (h, carry[1] + h.square().mean()), None

    def stretch(carry, xs, start, stop):
        for index in range(start, min(stop, len(xs))):
            carry, _ = step(carry, xs[index])
        return carry

    def train(xs):
        carry = torch.zeros(batch, hidden), torch.zeros(())
        if method == "plain":
            carry = stretch(carry, xs, 0, len(xs))
        elif method == "checkpoint":
            span = math.isqrt(len(xs))
            for start in range(0, len(xs), span):
                carry = checkpoint(stretch, carry, xs, start, start + span, use_reentrant=False)
        else:
            carry, _ = scan(step, carry, xs, params=cell, directory=Path(path).parent)
        carry[1].backward()

    train(wrap(tastore.open(warm_up_path)))
    cell.zero_grad()
    before, start = peak_mib(), time.perf_counter()
    train(wrap(tastore.open(path)))
    seconds = time.perf_counter() - start
    norm = cell.weight_hh.grad.double().norm().item()
    print(json.dumps({"mib": peak_mib() - before, "seconds": seconds, "norm": norm}))


def write_inputs(path, steps, shape):
    rng = np.random.default_rng(0)
    with tastore.create(path, "float32", element_shape=shape) as xs:
        for _ in range(steps):
            xs.append(rng.standard_normal(shape, np.float32))


def run_all(options, folder):
    """Return the results by (method, steps). Rounds are interleaved, so that drift hits all."""
    for steps in {2, *options.steps}:
        write_inputs(folder / str(steps), steps, (options.batch, options.inputs))
    runs = {(method, steps): [] for steps in options.steps for method in METHODS}
    for _ in range(options.rounds):
        for (method, steps), results in runs.items():
            command = [sys.executable, __file__, "--hidden", str(options.hidden), "--measure"]
            command += [method, folder / str(steps), folder / "2"]
            results.append(json.loads(subprocess.check_output(command)))
    return runs


def report(options, runs):
    """Print the table, and return whether all is well."""
    short, long = options.steps
    medians = {
        key: {name: statistics.median(result[name] for result in results) for name in results[0]}
        for key, results in runs.items()
    }
    print(
        f"GRU, batch {options.batch}, hidden {options.hidden}, inputs {options.inputs}; "
        f"the median of {options.rounds}. MiB is the peak RSS that the pass adds.\n\n"
        f"| | MiB, {short:,} steps | MiB, {long:,} steps | Growth | Seconds, {short:,} steps "
        f"| Seconds, {long:,} steps | Time against plain |\n|---|---|---|---|---|---|---|"
    )
    growth, ratio = {}, {}
    for method, title in METHODS.items():
        few, many = medians[method, short], medians[method, long]
        growth[method] = many["mib"] - few["mib"]
        ratio[method] = many["seconds"] / medians["plain", long]["seconds"]
        print(
            f"| {title} | {few['mib']:,.0f} | {many['mib']:,.0f} | {growth[method]:,.0f} "
            f"| {few['seconds']:.2f} | {many['seconds']:.2f} | {ratio[method]:.2f} |"
        )
    checks = {
        f"`scan` grows by at most {MAX_GROWTH_MIB} MiB": growth["scan"] <= MAX_GROWTH_MIB,
        f"`scan` takes at most {MAX_TIME_RATIO} times as long": ratio["scan"] <= MAX_TIME_RATIO,
        "The gradients' norms agree": all(
            math.isclose(result["norm"], medians["plain", steps]["norm"], rel_tol=1e-4)
            for (_, steps), result in medians.items()
        ),
    }
    rounds = zip(runs["scan", long], runs["plain", long], strict=True)
    each = ", ".join(f"{ours['seconds'] / plain['seconds']:.2f}" for ours, plain in rounds)
    print(f"\n- `scan` against plain, round by round: {each}")
    for claim, holds in checks.items():
        print(f"- {claim}: {'yes' if holds else 'NO'}")
    return all(checks.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, nargs=2, default=[300, 3000])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--inputs", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--directory", help="a folder on a real disk, for the inputs and carries")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure, options.hidden)
    with tempfile.TemporaryDirectory(dir=options.directory) as folder:
        return int(not report(options, run_all(options, Path(folder))))


if __name__ == "__main__":
    sys.exit(main())
