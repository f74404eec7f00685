"""Peak memory and time of one forward and backward pass of a GRU, by three methods.

    python tests/benchmarks/scan_memory.py

Each pass has a process of its own, and all methods get the same inputs from the same array on disk.
The exit status is 1 if `scan` misses its targets, or if the methods' gradients differ.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import torch
from backprop import gru_step, in_a_new_process, measured, norms_agree, time_ratio
from timing import report
from torch.utils.checkpoint import checkpoint

import tastore
from tastore.torch import scan, wrap

METHODS = {"plain": "Plain autograd", "checkpoint": "√T checkpoints", "scan": "`scan`"}
MAX_GROWTH_MIB, MAX_TIME_RATIO = 64, 1.5
WARM_UP_STEPS = 2


def one_pass(method, steps, folder, options):
    torch.manual_seed(0)
    device = options.device
    cell = torch.nn.GRUCell(options.inputs, options.hidden, device=device)
    step = gru_step(cell)

    def stretch(carry, xs, start, stop):
        for index in range(start, min(stop, len(xs))):
            carry, _ = step(carry, xs[index])
        return carry

    def differentiate(steps):
        xs = wrap(tastore.open(folder / str(steps)))
        h = torch.zeros(options.batch, options.hidden, device=device)
        carry = h, h.sum()
        if method == "plain":
            carry = stretch(carry, xs, 0, steps)
        elif method == "checkpoint":
            span = math.isqrt(steps)
            for start in range(0, steps, span):
                carry = checkpoint(stretch, carry, xs, start, start + span, use_reentrant=False)
        else:
            carry, _ = scan(step, carry, xs, params=cell, directory=folder, block=options.block)
        cell.zero_grad()
        carry[1].backward()
        return cell.weight_hh.grad

    differentiate(WARM_UP_STEPS)
    return measured(lambda: differentiate(steps), device)


def write_inputs(path, steps, shape):
    rng = np.random.default_rng(0)
    with tastore.create(path, "float32", element_shape=shape) as xs:
        for _ in range(steps):
            xs.append(rng.standard_normal(shape, np.float32))


def run_all(options, folder):
    """Return the passes by method and steps. The methods take turns, so that drift hits all."""
    for steps in {WARM_UP_STEPS, *options.steps}:
        write_inputs(folder / str(steps), steps, (options.batch, options.inputs))
    runs = {(method, steps): [] for steps in options.steps for method in METHODS}
    for _ in range(options.rounds):
        for (method, steps), passes in runs.items():
            passes.append(in_a_new_process(one_pass, method, steps, folder, options))
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, nargs=2, default=[100, 1000])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--inputs", type=int, default=64)
    parser.add_argument("--block", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--directory", help="a folder on a real disk, for the inputs and carries")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.directory) as folder:
        runs = run_all(options, Path(folder))

    short, long = options.steps
    print(
        f"GRU, batch {options.batch}, hidden {options.hidden}, inputs {options.inputs}; "
        f"the median of {options.rounds} rounds. MiB is the peak memory that a pass adds.\n\n"
        f"| | MiB, {short:,} steps | MiB, {long:,} steps | Seconds, {long:,} steps "
        "| Time against plain |\n|---|---:|---:|---:|---:|"
    )
    growth, ratio = {}, {}
    for method, title in METHODS.items():
        few, many = (median(one.mib for one in runs[method, steps]) for steps in options.steps)
        seconds = median(one.seconds for one in runs[method, long])
        growth[method] = many - few
        ratio[method] = time_ratio(runs[method, long], runs["plain", long])
        print(f"| {title} | {few:,.0f} | {many:,.0f} | {seconds:.2f} | {ratio[method]:.2f} |")
    checks = {
        f"`scan` grows by at most {MAX_GROWTH_MIB} MiB": growth["scan"] <= MAX_GROWTH_MIB,
        f"`scan` takes at most {MAX_TIME_RATIO} times as long": ratio["scan"] <= MAX_TIME_RATIO,
        "The gradients' norms agree": all(
            norms_agree(passes, runs["plain", steps]) for (_, steps), passes in runs.items()
        ),
    }
    return report(checks)


if __name__ == "__main__":
    sys.exit(main())
