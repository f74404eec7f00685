"""`scan` raises where a gradient would be wrong, and bounds its memory and its files."""

import random

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import tastore
from tastore.torch import TensorArray, scan
from tests.pytorch.support import folders, gradients, leaf
from tests.support import run_python

Refused = tastore.InvalidArgumentError


def test_a_module_missing_from_params_raises():
    listed, missing = nn.Linear(2, 2), nn.Linear(2, 2)
    with pytest.raises(Refused, match="not in params"):
        scan(lambda h, _: (missing(listed(h)), None), torch.ones(2), length=2, params=listed)


def test_an_outside_tensor_raises_even_if_only_a_late_step_uses_it_and_nothing_is_listed():
    w = leaf(3)
    with pytest.raises(Refused, match=r"shape \(3,\).*not in params"):
        scan(lambda count, _: (count + 1, w if count == 4 else w.detach()), 0, length=6)


def test_an_outside_tensor_computed_from_a_param_raises():
    w = leaf()
    doubled = w * 2
    with pytest.raises(Refused, match=r"MulBackward0.*not in params"):
        scan(lambda h, _: (h * doubled, None), 1, length=2, params=w)


def test_reading_a_differentiable_array_in_a_step_raises():
    w = leaf()
    ta = TensorArray(w.dtype, 1).write(0, w)
    with pytest.raises(Refused, match="goes in xs"):
        scan(lambda h, _: (h * ta[0], None), 1, length=2, params=w)


def test_a_tensor_that_escapes_from_a_step_cannot_be_differentiated():
    w, escaped = leaf(), []
    scan(lambda h, _: (h * w, escaped.append(h * w)), w, length=3, params=w)
    with pytest.raises(Refused, match="side effect"):
        escaped[-1].backward()


@pytest.mark.parametrize("changed", ["param", "xs"])
def test_an_inplace_change_before_backward_raises(changed):
    tensors = {"param": leaf(2), "xs": torch.ones(3, 2)}
    w = tensors["param"]
    h, _ = scan(lambda h, x: (h * w + x, None), 1, tensors["xs"], params=w)
    with torch.no_grad():
        tensors[changed] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        h.sum().backward()


@pytest.mark.parametrize("where", ["carry", "y"])
@pytest.mark.parametrize("cause", ["python", "mask", "stored xs"])
def test_a_step_that_does_not_repeat_itself_raises(cause, where, path):
    w, mask, rng = leaf(), torch.ones(()), random.Random(0)
    xs = tastore.create(path, "float64", element_shape=[])
    xs.extend([1, 2, 3])

    def step(h, x):
        value = w * x * mask * (rng.random() if cause == "python" else 1)
        return (h + value, None) if where == "carry" else (h, value)

    h, ys = scan(step, 0, xs, params=w)
    if cause == "mask":
        mask *= 1.001
    if cause == "stored xs":
        xs.replace(1, 5)
    with pytest.raises(Refused, match="another result"):
        (h if where == "carry" else ys.stack().sum()).backward()
    assert w.grad is None


def test_rounding_differences_and_nan_count_as_a_repeat():
    w, nudge = leaf(2, dtype=torch.float32), torch.tensor([1, torch.nan])
    h, _ = scan(lambda h, _: (w * nudge, None), 0, length=2, params=w)
    nudge *= 1 + 1e-6
    assert gradients(h[0], w)[0][0] == nudge[0] != 1


def test_second_derivatives_raise():
    w = leaf()
    with pytest.raises(Refused, match="first order only"):
        gradients(scan(lambda h, _: (h * w, None), w, length=2, params=w)[0], w, create_graph=True)


def add(h, x):
    return h + x, None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scan(add, 0), "xs or a length"),
        (lambda: scan(add, 0, length=-1), "got -1"),
        (lambda: scan(add, 0, torch.ones(3), length=2), r"xs has \[3\], and length is 2"),
        (lambda: scan(add, 0, (torch.ones(3), torch.ones(4))), r"xs has \[3, 4\]"),
        (lambda: scan(add, 0, torch.ones(())), "first axis"),
        (lambda: scan(add, 0, [torch.ones(2), torch.ones(2)]), "got list"),
        (lambda: scan(add, 0, tastore.TensorArray("float32", 1)), "not been written"),
        (lambda: scan(add, np.ones(2), torch.ones(2)), "init of scan"),
        (lambda: scan(add, 0, torch.ones(2), params="weight"), "tensors or modules"),
        (lambda: scan(None, 0, torch.ones(2)), "must be a function"),
        (lambda: scan(lambda h, x: x, 0, torch.ones(3, 2)), r"must return \(carry, y\)"),
        (lambda: scan(lambda h, x: (object(), None), 0, length=1), "carry of scan"),
        (lambda: scan(lambda h, x: (h + 1, h or None), 0, length=2), "the same form"),
        (lambda: scan(lambda h, x: (h + 0.5, h), 0, length=2), "all steps agree"),
    ],
)
def test_bad_arguments_get_a_clear_error(call, message):
    with pytest.raises(Refused, match=message):
        call()


def test_the_carries_stay_for_a_retained_graph_and_go_with_the_last_pass(tmp_path, no_collector):
    w = leaf()
    h, ys = scan(lambda h, _: (h + w, h), w, length=3, params=w, directory=tmp_path)
    loss = h + ys.stack().sum()
    del ys
    assert gradients(loss, w, retain_graph=True) == (10,)
    assert folders(tmp_path) == 2
    assert gradients(loss, w) == (10,)
    assert folders(tmp_path) == 0
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        gradients(h, w)


def test_the_files_go_with_a_graph_that_is_never_differentiated(tmp_path, no_collector):
    w = leaf()
    result = scan(lambda h, _: (h + w, h), w, length=3, params=w, directory=tmp_path)
    assert folders(tmp_path) == 2
    del result
    assert folders(tmp_path) == 0


@pytest.mark.parametrize("failing_call", [2, 4], ids=["forward", "backward"])
def test_an_exception_leaves_no_files_and_no_trace(failing_call, tmp_path, no_collector):
    norm, calls = nn.BatchNorm1d(2), iter(range(6))

    def step(h, _):
        if next(calls) == failing_call:
            assert folders(tmp_path)
            raise KeyError
        return norm(h), h

    with pytest.raises(KeyError):
        scan(step, torch.randn(4, 2), length=3, params=norm, directory=tmp_path)[1][
            2
        ].sum().backward()
    assert folders(tmp_path) == 0
    assert norm.num_batches_tracked == min(failing_call, 3)


def test_memory_is_flat_over_two_scans_with_xs_on_disk():
    printed = run_python("""
        import os, resource, sys
        if os.fork():  # A new program starts with its parent's peak, and a fork does not.
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))

        import torch
        import tastore
        from tastore.torch import scan

        torch.set_num_threads(1)
        w = torch.ones(2**16, requires_grad=True)  # 256 KiB, as is every x, carry and y.
        for length in (100, 700):
            xs = tastore.TensorArray("float32", length, clear_after_read=False)
            for index in range(length):
                xs.write(index, w)
            _, ys = scan(lambda h, x: ((h * w + x).tanh(), h * x), w, xs, params=w)
            scan(lambda total, y: (total + y.sum(), None), 0, ys)[0].backward()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            print(peak / 2 ** (20 if sys.platform == "darwin" else 10))
    """)
    short, long = map(float, printed.split())
    assert long - short < 50  # MiB, where one tensor a step would be 150.
