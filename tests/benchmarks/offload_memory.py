"""Peak memory and time of a long wave simulation and its gradient, with and without `offload`.

    python tests/benchmarks/offload_memory.py

Each run has a process of its own. The exit status is 1 if `offload` misses its target, or if the
gradients differ.
"""

import argparse
import contextlib
import math
import multiprocessing
import resource
import sys
import time

import torch
from timing import report
from torch.nn.functional import pad

from tastore.torch import offload

MAX_GROWTH_SHARE = 0.25  # Of the saved tensors. What remains is the graph itself.


def peak_mib():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2 ** (20 if sys.platform == "darwin" else 10)


def simulate(is_offloaded, steps, options):
    """Return the norm of the gradient. Autograd saves one field a step."""
    torch.manual_seed(0)
    speed = torch.full((options.side, options.side), 0.1, requires_grad=True)
    u, previous = torch.randn(2, 2, options.side, options.side)
    with offload(options.directory) if is_offloaded else contextlib.nullcontext():
        for _ in range(steps):
            p = pad(u, (1, 1, 1, 1))
            laplacian = p[:, 2:, 1:-1] + p[:, :-2, 1:-1] + p[:, 1:-1, 2:] + p[:, 1:-1, :-2] - 4 * u
            u, previous = 2 * u - previous + speed * laplacian, u
    u.sum().backward()
    return speed.grad.norm().item()


def measure(is_offloaded, steps, options):
    simulate(is_offloaded, 3, options)
    before, start = peak_mib(), time.perf_counter()
    norm = simulate(is_offloaded, steps, options)
    return peak_mib() - before, time.perf_counter() - start, norm


def in_a_process(*arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(measure, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, nargs=2, default=[600, 3000])
    parser.add_argument("--side", type=int, default=160)
    parser.add_argument("--directory", help="a folder on a real disk, for the saved tensors")
    options = parser.parse_args()
    torch.set_num_threads(1)
    field_mib, (short, long) = 2 * options.side**2 * 4 / 2**20, options.steps
    print(
        f"Autograd saves {1024 * field_mib:.0f} KiB a step. MiB is the peak RSS that the pass adds."
        f"\n\n| | MiB, {short:,} steps | MiB, {long:,} steps | Seconds, {long:,} steps |"
        "\n|---|---:|---:|---:|"
    )
    norms = []
    for title, is_offloaded in ("Plain autograd", False), ("`offload`", True):
        (few, _, _), (many, seconds, norm) = (
            in_a_process(is_offloaded, steps, options) for steps in options.steps
        )
        print(f"| {title} | {few:,.0f} | {many:,.0f} | {seconds:.1f} |")
        norms.append(norm)
    checks = {
        f"`offload` grows by at most {MAX_GROWTH_SHARE:.0%} of the saved tensors": (
            many - few <= MAX_GROWTH_SHARE * field_mib * (long - short)
        ),
        "The gradients' norms agree": math.isclose(*norms, rel_tol=1e-6),
    }
    return report(checks)


if __name__ == "__main__":
    sys.exit(main())
