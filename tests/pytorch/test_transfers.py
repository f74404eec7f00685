"""Large tensors reach the disk and come back unchanged, while a GPU is far behind this thread."""

import pytest
import torch

from tastore.torch import TensorArray, _transfers, offload, scan
from tests.pytorch.support import assert_close, folders, gradients, leaf, loop, on_each_device

pytestmark = on_each_device


@pytest.fixture
def size(device, monkeypatch):
    """The length of a float64 vector that takes a side stream. Three may be under way."""
    nbytes = 2**23 if device == "cuda" else 2**10
    monkeypatch.setattr(_transfers, "MAX_BYTES_UNDER_WAY", 2 * nbytes)
    return nbytes // 8


class Slow(torch.autograd.Function):
    """The identity, which keeps a GPU busy for some milliseconds in both directions."""

    @staticmethod
    def forward(ctx, x):
        if x.is_cuda:
            torch.cuda._sleep(10**7)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return Slow.forward(ctx, gradient)


def test_downloads_are_stored_in_order_with_the_values_of_their_moment(device, size):
    downloads, stored = _transfers.Downloads(), []
    tensors = [torch.zeros(size, device=device).double(), torch.zeros(1, device=device)]
    tensors.append(torch.zeros(1))
    for count in range(12):
        Slow.apply(tensors[1])
        downloads.add(
            tensors[count % 3 :],
            lambda copies: stored.append({x for copy in copies for x in copy.unique().tolist()}),
        )
        for tensor in tensors:
            tensor += 1
    downloads.finish()
    assert stored == [{count} for count in range(12)]


@pytest.mark.parametrize("block", [1, 5])
@pytest.mark.parametrize("on_own_stream", [False, True])
def test_a_scan_with_xs_and_ys_on_disk(device, size, block, on_own_stream):
    def step(h, x):
        h = Slow.apply(h.mul_(0.5) * w + x).sin()
        return h, h + x

    streams = torch.get_device_module(device)
    with streams.stream(streams.Stream() if on_own_stream else None):
        w, values = leaf(size, device=device), leaf(12, size, device=device)
        xs = TensorArray(w.dtype, 12, clear_after_read=False).unstack(values)
        h, ys = scan(step, w * 1, xs, params=w, block=block)
        total, _ = scan(lambda total, y: (total + Slow.apply(y).cos().sum(), None), h.sum(), ys)
        h, listed = loop(step, w * 1, values)
        expected = h.sum() + torch.stack(listed).cos().sum()
        assert_close(*((loss, gradients(loss, [w, values])) for loss in (total, expected)))


@pytest.mark.parametrize("backward_inside", [False, True])
def test_offload_keeps_a_tensor_that_the_next_op_overwrites(device, size, backward_inside):
    def chain(overwrite):
        h = w * 1
        for _ in range(12):
            result = Slow.apply(h).sin() * h
            if overwrite:
                h.detach().zero_()
            h = result + w
        return h.sum()

    w = leaf(size, device=device)
    with offload():
        loss = chain(overwrite=True)
        found = gradients(loss, w) if backward_inside else None
    assert_close(found or gradients(loss, w), gradients(chain(overwrite=False), w))


@pytest.mark.parametrize("tool", ["scan", "offload"])
def test_an_exception_with_copies_under_way_leaves_no_files(
    device, size, tool, tmp_path, no_collector
):
    def step(h, count):
        if count == 3:
            raise KeyError
        return (Slow.apply(h).sin(),) * 2

    def run():
        if tool == "scan":
            scan(step, leaf(size, device=device), torch.arange(4), directory=tmp_path)
        with offload(tmp_path):
            loop(step, leaf(size, device=device), range(4))

    with pytest.raises(KeyError):
        run()
    assert folders(tmp_path) == 0


@pytest.mark.parametrize("tool", ["scan", "offload"])
def test_the_peak_of_a_gpus_memory_does_not_follow_the_length(device, size, tool):
    """It counts what the allocator has reserved, which includes what waits for another stream."""

    def step(h, _):
        return Slow.apply(h * w).sin(), None

    w, steps = leaf(size, device=device), 60
    expected = gradients(loop(step, w, length=steps)[0].sum(), w)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    if tool == "scan":
        h, _ = scan(step, w, length=steps, params=w)
    else:
        with offload():
            h, _ = loop(step, w, length=steps)
    assert_close(gradients(h.sum(), w), expected)
    assert torch.cuda.memory_reserved() - before < 30 * w.nbytes  # The plain loop saves 120.
