"""The time of `scan` over small steps, by block size, against plain autograd.

    python tests/benchmarks/scan_blocks.py

Each run has a process of its own, and makes two passes. They are timed apart, because plain
autograd takes its memory from the system in the first and reuses it in the second. The exit status
is 1 if `block=32` misses its target, or if the gradients differ.
"""

import argparse
import math
import multiprocessing
import statistics
import sys
import time

import torch
from timing import report
from torch.nn.functional import pad

import tastore
from tastore.torch import scan, wrap

BLOCKS = (1, 32)
MAX_TIME_RATIO = 1.6
PASSES = ("first", "second")


def gru(steps):
    cell = torch.nn.GRUCell(32, 64)
    xs = tastore.TensorArray("float32", steps, clear_after_read=False, element_shape=[16, 32])
    xs.unstack(torch.randn(steps, 16, 32))

    def step(carry, x):
        h = cell(x, carry[0])
        return (h, carry[1] + h.square().mean()), None

    return step, (torch.zeros(16, 64), torch.zeros(())), wrap(xs), list(cell.parameters())


def wave(steps):
    speed = torch.full((64, 64), 0.1, requires_grad=True)

    def step(carry, force):
        u, previous = carry
        p = pad(u, (1, 1, 1, 1))
        laplacian = p[:, 2:, 1:-1] + p[:, :-2, 1:-1] + p[:, 1:-1, 2:] + p[:, 1:-1, :-2] - 4 * u
        return (2 * u - previous + speed * laplacian + force, u), None

    return step, tuple(torch.randn(2, 2, 64, 64)), torch.randn(steps), [speed]


PROGRAMS = {"GRU, batch 16, hidden 64, `xs` on disk": gru, "Two waves on a 64 by 64 grid": wave}


def one_pass(block, step, carry, xs, params):
    """Return the seconds and the norm of a gradient. A block of None is plain autograd."""
    start = time.perf_counter()
    if block is None:
        for x in xs:
            carry, _ = step(carry, x)
    else:
        carry, _ = scan(step, carry, xs, params=params, block=block)
    gradient = torch.autograd.grad(carry[1].sum(), params)[0]
    del carry
    return time.perf_counter() - start, gradient.norm().item()


def measure(program, block, steps):
    one_pass(block, *program(40))
    torch.manual_seed(0)
    arguments = program(steps)
    return [one_pass(block, *arguments) for _ in PASSES]


def run_all(program, options):
    """Return the results by block, round and pass. Rounds are interleaved, so drift hits all."""
    runs = {block: [] for block in (None, *BLOCKS)}
    for _ in range(options.rounds):
        for block, results in runs.items():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                results.append(pool.apply(measure, (program, block, options.steps)))
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    one_pass(1, *wave(2))  # So that what is imported on first use is there for every run.
    print(f"{options.steps:,} steps on one thread; the median of {options.rounds}.\n")
    titles = " | ".join(f"`block={block}` against that" for block in BLOCKS)
    print(f"| | Pass | Plain autograd, ms a step | {titles} |\n|---|---|---:|---:|---:|")
    worst, norms_agree = dict.fromkeys(PASSES, 0), True
    for title, program in PROGRAMS.items():
        runs = run_all(program, options)
        for number, name in enumerate(PASSES):
            plain, *scans = (
                statistics.median(run[number][0] for run in results) for results in runs.values()
            )
            ratios = " | ".join(f"{seconds / plain:.2f}" for seconds in scans)
            print(f"| {title} | {name} | {1e3 * plain / options.steps:.2f} | {ratios} |")
            worst[name] = max(worst[name], scans[-1] / plain)
        norms = [results[0][0][1] for results in runs.values()]
        norms_agree &= all(math.isclose(norm, norms[0], rel_tol=1e-3) for norm in norms)
    claim = f"`block={BLOCKS[-1]}` takes at most {MAX_TIME_RATIO} times as long"
    checks = {f"In a {name} pass, {claim}": worst[name] <= MAX_TIME_RATIO for name in PASSES}
    checks["The gradients' norms agree"] = norms_agree
    return report(checks)


if __name__ == "__main__":
    sys.exit(main())
