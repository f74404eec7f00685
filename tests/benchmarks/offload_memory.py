"""Peak memory and time of a long wave simulation and its gradient, with and without `offload`.

    python tests/benchmarks/offload_memory.py

Each pass has a process of its own. The exit status is 1 if `offload` misses its target, or if the
gradients differ.
"""

import argparse
import contextlib
import sys
from statistics import median

import torch
from backprop import in_a_new_process, measured, next_wave, norms_agree, time_ratio
from timing import report

from tastore.torch import offload

METHODS = {"plain": "Plain autograd", "offload": "`offload`"}
MAX_GROWTH_SHARE = 0.25  # Of the saved tensors. What remains is the graph itself.
WARM_UP_STEPS = 3


def one_pass(method, steps, options):
    def differentiate(steps):
        """Autograd saves one field a step."""
        torch.manual_seed(0)
        grid = options.side, options.side
        speed = torch.full(grid, 0.1, device=options.device, requires_grad=True)
        u, previous = torch.randn(2, 2, *grid, device=options.device)
        with offload(options.directory) if method == "offload" else contextlib.nullcontext():
            for _ in range(steps):
                u, previous = next_wave(u, previous, speed), u
        u.sum().backward()
        return speed.grad

    differentiate(WARM_UP_STEPS)
    return measured(lambda: differentiate(steps), options.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, nargs=2, default=[600, 3000])
    parser.add_argument("--side", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--directory", help="a folder on a real disk, for the saved tensors")
    options = parser.parse_args()
    torch.set_num_threads(1)
    runs = {(method, steps): [] for steps in options.steps for method in METHODS}
    for _ in range(options.rounds):
        for (method, steps), passes in runs.items():
            passes.append(in_a_new_process(one_pass, method, steps, options))

    field_mib, (short, long) = 2 * options.side**2 * 4 / 2**20, options.steps
    print(
        f"Autograd saves {1024 * field_mib:,.0f} KiB a step; the median of {options.rounds} "
        "rounds. MiB is the peak memory that a pass adds.\n\n"
        f"| | MiB, {short:,} steps | MiB, {long:,} steps | Seconds, {long:,} steps "
        "| Time against plain |\n|---|---:|---:|---:|---:|"
    )
    growth = {}
    for method, title in METHODS.items():
        few, many = (median(one.mib for one in runs[method, steps]) for steps in options.steps)
        seconds = median(one.seconds for one in runs[method, long])
        growth[method] = many - few
        ratio = time_ratio(runs[method, long], runs["plain", long])
        print(f"| {title} | {few:,.0f} | {many:,.0f} | {seconds:.2f} | {ratio:.2f} |")
    checks = {
        f"`offload` grows by at most {MAX_GROWTH_SHARE:.0%} of the saved tensors": (
            growth["offload"] <= MAX_GROWTH_SHARE * field_mib * (long - short)
        ),
        "The gradients' norms agree": norms_agree(runs["offload", long], runs["plain", long]),
    }
    return report(checks)


if __name__ == "__main__":
    sys.exit(main())
