import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tastore
from tastore.torch import TensorArray
from tests.pytorch.support import DEVICES, assert_close, folders, gradients, leaf, on_each_device
from tests.support import run_python


def keeping(size=None, dtype=torch.float64, **options):
    return TensorArray(dtype, size, size is None, clear_after_read=False, **options)


def test_gather_gradient_sums_over_repeated_indices_past_an_empty_scatter():
    x = leaf(2)
    ta = keeping(2).unstack(x).scatter([], x[:0] * 2)
    ta.gather([0, 0, 1]).sum().backward()
    assert x.grad.tolist() == [2, 1]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradcheck_passes_through_every_op(dtype):
    def program(rows, flat, one):
        stacked = keeping(4, dtype).scatter([3, 0, 1], rows).write(2, one.conj())
        ragged = keeping(None, dtype, infer_shape=False).split(flat, [2, 0, 1])
        ragged.append(stacked.gather([1, 1]))
        return stacked.stack() * stacked.read(3), ragged.concat(), ragged[-1, 0]

    inputs = leaf(3, 2, dtype=dtype), leaf(3, 2, dtype=dtype), leaf(2, dtype=dtype)
    assert torch.autograd.gradcheck(program, inputs, fast_mode=True)


def test_every_backward_pass_starts_from_zero():
    x = leaf(3)
    loss = keeping().unstack(x * x).stack().sum()
    for _ in range(3):
        assert_close(gradients(loss, x, retain_graph=True), (2 * x,))


def test_backward_does_not_lock_the_size():
    x, ta = leaf(), keeping()
    for count in range(1, 4):
        ta.write(count - 1, x)
        assert gradients(ta.stack().sum(), x) == (count,)
    assert ta.dynamic_size


@pytest.mark.parametrize("op", ["write", "scatter", "unstack", "extend"])
def test_an_unread_square_root_of_zero_gives_no_nan(op):
    x = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    values, ta = [x.sqrt(), x * 3], keeping()
    if op == "write":
        ta.write(0, values[0]).write(1, values[1])
    elif op == "scatter":
        ta.scatter([0, 1], values)
    else:
        getattr(ta, op)(iter(values))
    ta.read(1).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_a_write_under_no_grad_leaves_earlier_gradients_alone():
    x, y = leaf(), leaf()
    ta = keeping().write(0, x * 2)
    with torch.no_grad():
        ta.write(1, y)
        assert not ta.read(0).requires_grad
    assert gradients(ta.stack().sum(), [x, y]) == (2, None)
    assert not ta.read(1).requires_grad


def test_second_derivatives_raise():
    x = leaf()
    with pytest.raises(tastore.InvalidArgumentError, match="first order only"):
        gradients(keeping().write(0, x**3).read(0), x, create_graph=True)


def test_forward_mode_raises():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        keeping().write(0, forward_ad.make_dual(torch.ones(1), torch.ones(1)))


def test_gradients_survive_clearing_reads_and_close(tmp_path):
    x = leaf(2, 3)
    with TensorArray(torch.float64, 2, directory=tmp_path) as ta:
        loss = ta.unstack(x).read(1).sum()
        with pytest.raises(tastore.ClearedError):
            ta.read(1)
    assert not folders(tmp_path)
    with pytest.raises(tastore.InvalidArgumentError, match="closed"):
        ta.read(0)
    loss.backward()
    assert x.grad.tolist() == [[0] * 3, [1] * 3]


def test_a_refused_write_takes_no_gradient():
    first, second = leaf(), leaf()
    ta = keeping().write(0, first)
    with pytest.raises(tastore.AlreadyWrittenError):
        ta.write(0, second)
    assert gradients(ta.read(0), [first, second]) == (1, None)


def test_changing_values_indices_or_results_in_place_changes_no_gradient():
    x, indices = leaf(2), torch.tensor([1, 0])
    value = x * 1
    ta = keeping(2).scatter(indices, value)
    value *= 7
    result = ta.gather(indices[:1])
    indices.zero_()
    result *= 3
    assert gradients(result.sum(), x)[0].tolist() == [3, 0]


def test_tensors_inside_nested_lists_get_their_gradients():
    a, b = leaf(), leaf()
    ta = keeping().write(0, [[a, 0.1], (b, a)])
    assert ta.read(0)[0, 1].item() == 0.1
    assert gradients(ta.read(0).sum(), [a, b]) == (2, 1)
    assert gradients(keeping().unstack(ta).stack().sum(), [a, b]) == (2, 1)


@on_each_device
@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float16),
        (torch.complex64, torch.complex64),
        (torch.float64, torch.float32),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.complex64),
    ],
)
def test_values_and_gradients_are_those_of_a_cast_on_the_same_device(device, given, kept):
    x = leaf(3, 2, dtype=given, device=device)
    actual, expected = keeping(2, kept).unstack(x.mH).gather([1, 1]), x.mH.to(kept)[[1, 1]]
    assert_close(actual, expected)
    upstream = torch.randn_like(expected).conj()
    assert_close(
        gradients(actual, x, grad_outputs=upstream), gradients(expected, x, grad_outputs=upstream)
    )


def test_each_element_comes_back_on_its_own_device():
    values = [leaf(2, device=device) for device in DEVICES * 2]
    ta = keeping().unstack(values)
    assert_close(list(ta), values)
    found = gradients(sum(element.sum().cpu() for element in ta), values)
    assert_close(found, [torch.ones_like(value) for value in values])


def test_integers_and_plain_values_need_no_gradient():
    ta = TensorArray(torch.int64, 3, element_shape=[2]).write(0, [1, 2]).write(1, np.ones(2))
    assert (ta.dtype, ta.size(), ta.element_shape) == (torch.int64, 3, (2,))
    assert_close(ta.stack(), torch.tensor([[1, 2], [1, 1], [0, 0]]))


@pytest.mark.parametrize(
    "key",
    [-1, (1, slice(1, 3)), slice(0, 2), [2, 0, 2], (..., 1), (slice(2), 0), (slice(0), 0)],
    ids=str,
)
def test_indexing_is_differentiable_and_clears_nothing(key):
    x = leaf(3, 4)
    ta = TensorArray(torch.float64, 3).unstack(x)
    with torch.no_grad():
        assert_close(ta[key], x[key])
    assert_close(ta[key], x[key])
    assert_close(gradients((ta[key].sum() + ta[0][0]), x), gradients(x[key].sum() + x[0][0], x))


def test_sparse_gradients_reach_the_value():
    x = leaf(3, 2)
    table = keeping().write(0, x).read(0)
    torch.nn.functional.embedding(torch.tensor([2, 2]), table, sparse=True).sum().backward()
    assert x.grad.tolist() == [[0, 0], [0, 0], [2, 2]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_reads_work_inside_a_checkpoint(reentrant):
    x, w = leaf(), leaf()
    ta = keeping().write(0, x)
    (checkpoint(lambda w: ta.read(0) * w, w, use_reentrant=reentrant) + ta.read(0)).backward()
    assert_close(x.grad, w + 1)


def test_gradient_files_go_after_backward_even_if_it_raises(tmp_path, no_collector):
    def fail(gradient):
        assert folders(tmp_path) == 2
        raise KeyError

    x = leaf(2)
    ta = keeping(directory=tmp_path).write(0, x)
    ta.read(0).sum().backward()
    assert folders(tmp_path) == 1
    loss = ta.read(0).sum()
    doubled = ta.write(1, x).read(1) * 2
    x.register_hook(fail)
    with pytest.raises(KeyError):
        (loss + doubled.sum()).backward()
    assert folders(tmp_path) == 1
    del ta
    assert folders(tmp_path) == 0


def test_a_long_chain_is_differentiated_and_freed_without_deep_recursion(long):
    """The stack has 175 bytes a step, so recursion would end the process."""
    steps, x = 20_000 if long else 1500, torch.zeros((), requires_grad=True)

    def run():
        ta = TensorArray(torch.float32, steps + 1).write(0, x)
        for step in range(steps):
            ta.write(step + 1, ta.read(step) + x)
        ta.read(steps).backward()

    usual = threading.stack_size(2**18)
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(run).result()
    finally:
        threading.stack_size(usual)
    assert x.grad == steps + 1


def test_an_array_is_pickled_only_if_that_loses_no_gradient():
    ta = keeping().write(0, torch.ones(2))
    assert pickle.loads(pickle.dumps(ta))[0].tolist() == [1, 1]
    with pytest.raises(tastore.InvalidArgumentError, match="autograd graph"):
        copy.deepcopy(ta.write(1, leaf(2)))


def test_what_torch_cannot_hold_is_refused():
    with pytest.raises(tastore.InvalidArgumentError, match="no dtype str"):
        TensorArray("str", 1)
    with pytest.raises(tastore.InvalidArgumentError, match="Cannot store this value"):
        keeping().write(0, torch.eye(2).to_sparse())
    with pytest.raises(tastore.InvalidArgumentError, match="no gradient array"):
        keeping().grad("gradients")


def test_without_torch_the_import_names_the_extra():
    printed = run_python("""
        import sys
        sys.modules["torch"] = None
        try:
            import tastore.torch
        except ImportError as error:
            print(error)
    """)
    assert 'pip install ".[torch]"' in printed
