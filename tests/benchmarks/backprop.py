"""What the benchmarks of backpropagation share."""

import math
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import NamedTuple

import torch
from torch.nn.functional import pad


class Pass(NamedTuple):
    """The measurements of one forward and backward pass."""

    seconds: float
    mib: float  # What it added to the peak: of resident memory, or of tensors on the GPU.
    norm: float  # Of a gradient.


def new_process():
    """Return a pool of one. The caller must not have used CUDA or autograd, which do not fork."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def in_a_new_process(function, *arguments):
    with new_process() as process:
        return process.submit(function, *arguments).result()


def measured(differentiate, device):
    """Call `differentiate`, which returns a gradient."""
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    before, start = peak_mib(device), time.perf_counter()
    norm = differentiate().double().norm().item()  # This waits for the GPU.
    return Pass(time.perf_counter() - start, peak_mib(device) - before, norm)


def peak_mib(device):
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2 ** (20 if sys.platform == "darwin" else 10)


def time_ratio(passes, plain_passes):
    """Return the median over the rounds. Each has its own ratio, since a machine's speed drifts."""
    return median(
        one.seconds / plain.seconds for one, plain in zip(passes, plain_passes, strict=True)
    )


def norms_agree(passes, plain_passes):
    pairs = zip(passes, plain_passes, strict=True)
    return all(math.isclose(one.norm, plain.norm, rel_tol=1e-4) for one, plain in pairs)


def gru_step(cell):
    """Return a step for `scan`, whose carry is the state and the loss."""
    device = cell.weight_hh.device

    def step(carry, x):
        h = cell(x.to(device, non_blocking=True), carry[0])
        return (h, carry[1] + h.square().mean()), None

    return step


def next_wave(u, previous, speed):
    p = pad(u, (1, 1, 1, 1))
    laplacian = p[:, 2:, 1:-1] + p[:, :-2, 1:-1] + p[:, 1:-1, 2:] + p[:, 1:-1, :-2] - 4 * u
    return 2 * u - previous + speed * laplacian
