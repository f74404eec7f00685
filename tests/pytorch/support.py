"""What the PyTorch tests share."""

import pytest
import torch

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
on_each_device = pytest.mark.parametrize("device", DEVICES)


def leaf(*shape, dtype=torch.float64, device="cpu"):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def gradients(loss, inputs, **options):
    return torch.autograd.grad(loss, inputs, allow_unused=True, **options)


def assert_close(actual, expected, **tolerances):
    """Equal in dtype, device and values, where None equals only None."""
    torch.testing.assert_close(actual, expected, **tolerances)


def loop(step, init, xs=None, length=None):
    """What `scan` computes, under plain autograd. `xs` is a sequence, and `ys` a list."""
    carry, ys = init, []
    for x in [None] * length if xs is None else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, ys


def folders(directory):
    """Count the temporary arrays under `directory`."""
    return len(list(directory.iterdir()))
