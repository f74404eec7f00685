"""The time of `scan` over small steps, by block size, against plain autograd.

    python tests/benchmarks/scan_blocks.py

Each method has a process of its own, so that none inherits another's heap. The processes take
turns on one core, a pass each, and a figure is the median of the rounds' ratios. The first round is
not counted: there plain autograd still has to get its memory from the system. The exit status is 1
if `block=32` misses its target, or if the gradients differ.
"""

import argparse
import os
import sys
from contextlib import ExitStack
from functools import cache
from statistics import median

import torch
from backprop import gru_step, measured, new_process, next_wave, norms_agree, time_ratio
from timing import report

import tastore
from tastore.torch import scan, wrap

TARGET_BLOCK, MAX_TIME_RATIO = 32, 1.6


@cache
def gru(steps, device):
    torch.manual_seed(0)
    cell = torch.nn.GRUCell(32, 64, device=device)
    xs = tastore.TensorArray("float32", steps, clear_after_read=False, element_shape=[16, 32])
    xs.unstack(torch.randn(steps, 16, 32))
    init = torch.zeros(16, 64, device=device), torch.zeros((), device=device)
    return gru_step(cell), init, wrap(xs), list(cell.parameters())


@cache
def wave(steps, device):
    torch.manual_seed(0)
    speed = torch.full((64, 64), 0.1, device=device, requires_grad=True)

    def step(carry, force):
        return (next_wave(*carry, speed) + force, carry[0]), None

    init = tuple(torch.randn(2, 2, 64, 64, device=device))
    return step, init, torch.randn(steps, device=device), [speed]


PROGRAMS = {"GRU, batch 16, hidden 64, `xs` on disk": gru, "Two waves on a 64 by 64 grid": wave}


def one_pass(program, block, options):
    """A block of None is plain autograd."""
    step, init, xs, params = program(options.steps, options.device)

    def differentiate():
        carry = init
        if block is None:
            for x in xs:
                carry, _ = step(carry, x)
        else:
            carry, _ = scan(step, carry, xs, params=params, block=block)
        return torch.autograd.grad(carry[1].sum(), params)[0]

    return measured(differentiate, options.device)


def run_all(program, options):
    """Return the passes by block."""
    passes = {block: [] for block in (None, *options.blocks)}
    with ExitStack() as stack:
        turns = [(block, stack.enter_context(new_process())) for block in passes]
        for _ in range(1 + options.rounds):
            for block, process in turns:
                passes[block].append(process.submit(one_pass, program, block, options).result())
            turns.reverse()
    return {block: found[1:] for block, found in passes.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--blocks", type=int, nargs="+", default=[TARGET_BLOCK, 1])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.device == "cpu":  # The cores of a virtual machine differ in speed.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print(f"{options.steps:,} steps on one thread; the median of {options.rounds} rounds.\n")
    titles = " | ".join(f"`block={block}` against that" for block in options.blocks)
    print(f"| | Plain autograd, ms a step | {titles} |\n|---|---:|" + "---:|" * len(options.blocks))
    checks = {}
    for title, program in PROGRAMS.items():
        scans = run_all(program, options)
        plain = scans.pop(None)
        ratios = {block: time_ratio(passes, plain) for block, passes in scans.items()}
        figures = 1e3 * median(one.seconds for one in plain) / options.steps, *ratios.values()
        print(f"| {title} | " + " | ".join(f"{figure:.2f}" for figure in figures) + " |")
        if TARGET_BLOCK in ratios:
            claim = f"`block={TARGET_BLOCK}` takes at most {MAX_TIME_RATIO} times as long"
            checks[f"{title}: {claim}"] = ratios[TARGET_BLOCK] <= MAX_TIME_RATIO
        checks[f"{title}: the gradients' norms agree"] = all(
            norms_agree(passes, plain) for passes in scans.values()
        )
    return report(checks)


if __name__ == "__main__":
    sys.exit(main())
