"""`scan` gives the values and gradients of the plain loop."""

import copy
import random
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn.functional import dropout, embedding

import tastore
from tastore.torch import TensorArray, _internals, offload, scan
from tastore.torch._scan.nest import flattened
from tastore.torch._scan.pages import PAGE_BYTES
from tests.pytorch.support import assert_close, gradients, leaf, loop, on_each_device


def assert_like_the_loop(step, init, xs, params, inputs, loss=None, **tolerances):
    """Compare the loss, its gradients, and the random numbers that come after it."""
    loss = loss or (lambda carry, ys: carry.sum() + ys.square().sum())
    outcomes = []
    for block in (1, 2, None):
        torch.manual_seed(1)
        if block is None:
            carry, ys = loop(step, init, xs)
        else:
            carry, ys = scan(step, init, xs, params=params, block=block)
        value = loss(carry, torch.stack(ys) if block is None else ys.stack())
        between = torch.rand(1, device=value.device)
        found = gradients(value, inputs, retain_graph=True)
        outcomes.append((value, found, between, torch.rand(1, device=value.device)))
    assert_close(outcomes[:2], outcomes[2:] * 2, **tolerances)


@on_each_device
def test_dropout_and_a_tuple_carry(device):
    cell = nn.LSTMCell(3, 4).double().to(device)
    init, xs = (leaf(2, 4, device=device), leaf(2, 4, device=device)), leaf(6, 2, 3, device=device)

    def step(state, x):
        h, c = cell(dropout(x, 0.3), state)
        return (dropout(h, 0.1), c), h

    inputs = [*init, xs, *cell.parameters()]
    assert_like_the_loop(step, init, xs, cell, inputs, lambda state, ys: state[1].sum() + ys.sum())


@on_each_device
def test_dropout_on_a_transposed_carry(device):
    init, xs = leaf(4, 4, device=device), leaf(4, 4, 4, device=device)
    assert_like_the_loop(
        lambda h, x: ((dropout(h, 0.5) + dropout(x, 0.5)).t(), h), init.t(), xs.mT, (), [init, xs]
    )


@on_each_device
def test_autocast_is_replayed_though_backward_is_outside_it(device):
    layer, xs = nn.Linear(8, 8).to(device), torch.randn(5, 2, 8, device=device)
    init, seen = torch.zeros(2, 8, device=device), set()

    def step(h, x):
        h = layer(dropout(h + x, 0.2))
        seen.add(h.dtype)
        return h.float().tanh(), None

    outcomes = []
    for run in (lambda: scan(step, init, xs, params=layer), lambda: loop(step, init, xs)):
        torch.manual_seed(1)
        # With the cache, plain autograd adds up a weight's gradients in 16 bits.
        with torch.autocast(device, torch.bfloat16, cache_enabled=not outcomes):
            layer(init)
            loss = run()[0].sum()
        outcomes.append(gradients(loss, list(layer.parameters())))
    assert_close(*outcomes)
    assert seen == {torch.bfloat16}


def test_the_default_device_is_replayed():
    w, seen = leaf(), []
    with torch.device("meta"):
        h, _ = scan(lambda h, _: (h + w, seen.append(torch.empty(0).device)), w, length=1, params=w)
        h.backward()
    assert seen == [torch.device("meta")] * 2


def test_autocast_around_backward_does_not_reach_the_steps():
    layer, seen = nn.Linear(2, 2), set()
    h, _ = scan(
        lambda h, _: (layer(h), seen.add(layer(h).dtype)), torch.ones(2), length=2, params=layer
    )
    with torch.autocast("cpu", torch.bfloat16):
        h.sum().backward()
    assert seen == {torch.float32}


@on_each_device
@pytest.mark.parametrize("clears", [False, True])
def test_ragged_xs_on_disk_and_a_second_scan_over_ys(device, clears):
    w = leaf(3, device=device)
    pieces = [leaf(length, 3, device=device) for length in (2, 2, 0, 4)]

    def encode(h, x):
        h = (h * w + x.sum(0)).tanh()
        return h, x * h

    def score(total, y):
        return total + (dropout(y, 0.2) * w).square().sum(), None

    xs = TensorArray(w.dtype, 4, clear_after_read=clears, infer_shape=False).unstack(pieces)
    torch.manual_seed(1)
    _, ys = scan(encode, w * 2, xs, params=w)
    total, nothing = scan(score, 0.0, ys, params=[w])
    actual = total + ys.concat().sum() + xs.read(1).sum()
    xs.close()
    ys.close()
    torch.manual_seed(1)
    _, listed = loop(encode, w * 2, pieces)
    expected = loop(score, 0.0, listed)[0] + torch.cat(listed).sum() + pieces[1].sum()
    assert nothing is None
    assert_close(gradients(actual, [w, *pieces]), gradients(expected, [w, *pieces]))


def test_tuple_xs_with_stored_integers_and_tuple_ys(path):
    table, scales = leaf(5, 2), leaf(4)
    with tastore.create(path, "int64", element_shape=[], clear_after_read=True) as tokens:
        tokens.extend([3, 0, 3, 1])

        def step(h, x):
            h = (h + table[x[0]] * x[1]).sin()
            return h, (h, h.argmax(), None)

        init = torch.zeros(2, dtype=torch.float64)
        _, (hs, picks, nothing) = scan(step, init, (tokens, scales, None), params=table)
        _, ys = loop(step, init, zip(tokens.stack(), scales, strict=True))
    assert nothing is None
    assert_close(list(picks), [y[1] for y in ys])
    assert (hs.element_shape, hs.clear_after_read) == ((2,), False)
    inputs = [table, scales]
    assert_close(gradients(hs.read(2).sum(), inputs), gradients(ys[2][0].sum(), inputs))


def test_a_carry_may_hold_counters_masks_and_growing_tensors():
    State = namedtuple("State", "count flags parts")
    w = leaf(2)

    def step(state, _):
        past = w[None] if state.parts["past"] is None else state.parts["past"]
        past = torch.cat([past, (past.sum(0) * w * state.flags + state.count).sin()[None]])
        return State(state.count + 1, ~state.flags, {"past": past}), None

    init = State(0, torch.tensor([True, False]), {"past": None})
    actual, expected = scan(step, init, length=4, params=w)[0], loop(step, init, length=4)[0]
    assert type(actual.count) is int
    assert_close(actual, expected)
    assert_close(*(gradients(state.parts["past"].sum(), w) for state in (actual, expected)))


@pytest.mark.parametrize("carry_bytes", [PAGE_BYTES // 3, PAGE_BYTES, 2 * PAGE_BYTES + 8])
def test_carries_may_share_a_page_fill_one_or_take_several(carry_bytes):
    w, init, xs = leaf(), leaf(carry_bytes // 8), leaf(7)
    assert_like_the_loop(lambda h, x: ((h * w + x).sin(), h[-1]), init, xs, w, [w, init, xs])


@pytest.mark.parametrize(
    "tree",
    [None, 1, 2j, (), (1,), (1.0, None), (True, 2), ((), 1), ((1, 2), 3), [1, 2], {"a": (1,)}],
)
def test_the_short_cuts_take_a_nest_apart_as_pytorch_does(tree):
    nest = flattened(tree)
    assert nest.leaves == _internals.tree_flatten(tree)[0]
    assert repr(nest.tree()) == repr(tree)


def test_a_y_has_the_same_form_whether_it_holds_a_parameter_or_a_tensor():
    w = nn.Parameter(torch.ones(()))
    for nested in (lambda y: y, lambda y: (y, None)):

        def step(count, _, nested=nested):
            return count + 1, nested(w * 2 if count else w)

        ys = flattened(scan(step, 0, length=2, params=w)[1]).leaves[0]
        assert gradients(ys.stack().sum(), w) == (3,)


def test_gradcheck_passes_with_complex_numbers():
    def program(init, xs, w):
        carry, ys = scan(lambda h, x: ((h * w + x).conj(), h * x), init, xs, params=w)
        return carry, ys.stack()

    inputs = [leaf(*shape, dtype=torch.complex128) for shape in [(2,), (3, 2), (2,)]]
    assert torch.autograd.gradcheck(program, inputs, fast_mode=True)


def test_unused_outputs_and_params_give_neither_nan_nor_zeros():
    w, unused = torch.zeros(2, requires_grad=True), leaf()
    (h, _), _ = scan(
        lambda carry, _: ((carry[0] + w, w.sqrt()), w.sqrt()), (w, w), length=3, params=[w, unused]
    )
    assert_close(gradients(h.sum(), [w, unused]), (torch.full([2], 4.0), None))


def test_tied_and_repeated_params_count_once():
    first, second = nn.Linear(2, 2).double(), nn.Linear(2, 2).double()
    second.weight = first.weight
    params = [first, {"again": second}, first.weight, second.parameters()]
    inputs = [first.weight, first.bias, second.bias]
    assert_like_the_loop(
        lambda h, x: (second(first(h + x).tanh()), h), leaf(2), leaf(3, 2), params, inputs
    )


def test_a_param_computed_from_another_counts_once():
    w = leaf(2)
    context = scan(lambda h, _: (h.sin() * w, None), w.exp(), length=2, params=w)[0].exp()
    assert_like_the_loop(
        lambda h, x: ((h * w + context * x).sin(), context), w, leaf(3, 2), [w, context], [w]
    )


def test_hooks_on_params_see_the_whole_gradient_once():
    w, calls = leaf(), []
    scaled = w * 2
    scaled.retain_grad()
    w.register_hook(lambda gradient: calls.append(gradient.item()) or gradient * 10)
    scan(lambda h, _: (h + w + scaled, None), 0, length=3, params=[w, scaled])[0].backward()
    assert (calls, w.grad, scaled.grad) == ([9], 90, 3)


def test_sparse_gradients_stay_sparse():
    table, tokens = leaf(5, 2), torch.tensor([[1], [3], [1]])

    def step(h, x):
        return (h + embedding(x, table, sparse=True)).sin(), None

    (actual,) = gradients(scan(step, 0, tokens, params=table)[0].sum(), table)
    (expected,) = gradients(loop(step, 0, tokens)[0].sum(), table)
    assert actual.is_sparse
    assert_close(actual.to_dense(), expected.to_dense())


def test_bfloat16_gradients_of_a_long_scan_do_not_stall():
    w = leaf(dtype=torch.bfloat16)
    scan(lambda h, _: (h + w, None), 0, length=512, params=w)[0].backward()
    assert_close(w.grad, torch.tensor(512, dtype=torch.bfloat16))


@on_each_device
def test_buffers_are_updated_once_and_replayed_as_they_were(device):
    # Spectral norm changes its buffers at every call, and its result depends on them.
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
    nn.init.normal_(layer.parametrizations.weight.original)
    scanned = nn.Sequential(layer, nn.BatchNorm1d(6), nn.Dropout(0.2)).double().to(device)
    plain, xs, outcomes = copy.deepcopy(scanned), leaf(4, 5, 6, device=device), []
    for model in (scanned, plain):

        def step(h, x, model=model):
            return model(h + x).tanh(), None

        torch.manual_seed(1)
        h, _ = scan(step, 0, xs, params=model) if model is scanned else loop(step, 0, xs)
        model.eval()
        for _ in range(2):
            h.square().sum().backward(retain_graph=True)
        assert not model[1].training
        outcomes.append((model.state_dict(), [param.grad for param in model.parameters()]))
    assert_close(*outcomes)


def test_a_module_frozen_for_the_scan_may_be_thawed_before_backward():
    layer, init = nn.Linear(2, 2).double().requires_grad_(False), leaf(2)
    h, _ = scan(lambda h, _: (layer(h), None), init, length=1, params=layer)
    layer.requires_grad_(True)
    h.sum().backward()
    assert layer.weight.requires_grad
    assert layer.weight.grad is None
    assert_close(init.grad, layer.weight.sum(0))


def test_nested_scans():
    w, init, xs = leaf(2), leaf(2), leaf(3, 4, 2)

    def inner(h, x):
        return dropout(h * w + x, 0.2).tanh(), h

    def outer(h, row):
        h, ys = scan(inner, h, row, params=w)
        return h, ys.stack()

    torch.manual_seed(1)
    h, ys = scan(outer, init, xs, params=w)
    torch.manual_seed(1)
    plain_h, plain_ys = loop(inner, init, xs.flatten(0, 1))
    assert_close(
        gradients(h.sum() + ys.concat().square().sum(), [w, init, xs]),
        gradients(plain_h.sum() + torch.stack(plain_ys).square().sum(), [w, init, xs]),
    )


def test_a_step_may_change_its_arguments_in_place_and_so_may_the_caller():
    w, xs = leaf(2), torch.ones(3, 2, dtype=torch.float64)
    init = w * 1

    def step(h, x):
        h += x.mul_(2) * w
        return h, None

    h, _ = scan(step, init, xs, params=w)
    init.zero_()
    h *= 2
    assert gradients(h.sum(), w)[0].tolist() == [14, 14]
    assert xs.sum() == 6


def test_a_scan_runs_under_offload():
    w, init, xs = leaf(2), leaf(2), leaf(3, 2)
    with offload():
        assert_like_the_loop(lambda h, x: ((h * w + x).sin(), h), init, xs, w, [w, init, xs])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_no_params_are_needed_and_no_carry_is_kept(mode, tmp_path):
    w, xs = leaf(2), leaf(3, 2)

    def step(h, x):
        assert not list(tmp_path.iterdir())
        return h * w + x, None

    with mode():
        h, _ = scan(step, w, xs, directory=tmp_path)
    assert not h.requires_grad
    assert_close(h, loop(step, w, xs)[0])


def test_no_steps_give_init_and_no_ys():
    init = leaf(2)
    carry, ys = scan(lambda h, x: (h + x, h), init, leaf(0, 2))
    assert carry is init
    assert len(ys) == 0


@on_each_device
@pytest.mark.parametrize("block", [1, 2])
def test_dropout_between_the_layers_of_an_lstm(device, block):
    """On CUDA it comes from cuDNN's own state, which is seeded anew when the generator is set."""
    lstm, xs = nn.LSTM(3, 4, 2, dropout=0.5).to(device), torch.randn(5, 1, 2, 3, device=device)
    init = tuple(torch.zeros(2, 2, 2, 4, device=device))

    def step(state, x):
        return lstm(x, state)[1], None

    torch.manual_seed(1)
    actual, _ = scan(step, init, xs, params=lstm, block=block)
    torch.manual_seed(1)
    expected, generators = init, torch if device == "cpu" else torch.cuda
    for stretch in xs.split(block):
        generators.set_rng_state(generators.get_rng_state())
        expected, _ = loop(step, expected, stretch)
    weights = list(lstm.parameters())
    assert_close(*(gradients(state[0].sum(), weights) for state in (actual, expected)))


def test_a_hidden_random_state_that_follows_a_generator_is_replayed():
    class LikeCudnn(torch.Generator):
        hidden = None

        def set_state(self, state):
            self.hidden = None
            return super().set_state(state)

        def draw(self):
            if self.hidden is None:
                self.hidden = random.Random(int(torch.randint(2**31, (), generator=self)))
            return self.hidden.random()

    w, generator = leaf(), LikeCudnn()
    generator.draw()
    total, _ = scan(lambda h, _: (h + w * generator.draw(), None), 0, length=5, params=w, block=2)
    assert_close(gradients(total, w), (total / w,))
