import os

import pytest
import torch
from torch import nn

from tastore.torch import _spill, offload
from tests.pytorch.support import (
    added_peak_mib,
    assert_close,
    folders,
    gradients,
    leaf,
    on_each_device,
)
from tests.support import disk_bytes


def assert_like_in_memory(program, inputs):
    torch.manual_seed(1)
    expected = gradients(program(), inputs)
    torch.manual_seed(1)
    with offload():
        loss = program()
    assert_close(gradients(loss, inputs), expected)


def test_a_chain_gives_its_gradients_twice_and_then_frees_the_space(tmp_path, no_collector):
    w = leaf(16, 16)

    def chain():
        h = torch.ones(64, 16, dtype=torch.float64)
        for _ in range(100):
            h = (h @ w).tanh()
        return h.sum()

    expected = gradients(chain(), w)
    with offload(tmp_path):
        loss = chain()
    assert_close(gradients(loss, w, retain_graph=True), expected, rtol=0, atol=0)
    # Two ops save each h, but it is stored once.
    assert 100 * 8192 <= disk_bytes(tmp_path) < 150 * 8192
    assert_close(gradients(loss, w), expected, rtol=0, atol=0)
    assert folders(tmp_path) == 0


@on_each_device
@pytest.mark.parametrize("autocast", [False, True])
def test_real_layers_get_their_gradients(device, autocast):
    images = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.RReLU(), nn.MaxPool2d(2), nn.Flatten(2)
    )
    attention = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
    lstm, cell = nn.LSTM(16, 4), nn.GRUCell(4, 4)
    model = nn.ModuleList([images, attention, lstm, cell]).to(device)
    x = torch.randn(3, 2, 10, 10, device=device).to(memory_format=torch.channels_last)

    def program():
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            features = attention(images(x))
        return cell(lstm(features.float())[0][0]).square().sum()

    assert_like_in_memory(program, list(model.parameters()))


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.mH,
        lambda x: x.conj().imag,
        lambda x: x[1:, ::3],
        lambda x: x[:, 2],
        lambda x: x[0].expand(5, 4),
        lambda x: x.flatten().unfold(0, 3, 1),
        lambda x: x[1, 1],
        lambda x: x[:0],
        lambda x: x.real.bfloat16(),
        lambda x: x.reshape([1] * 35 + [16]),
        lambda x: x.real.to_sparse(),
    ],
)
def test_any_form_of_tensor_is_saved(form):
    x = leaf(4, 4, dtype=torch.complex64)

    def program():
        whole = x * 2
        return (form(whole) * form(whole)).to_dense().abs().sum() + whole.sin().abs().sum()

    assert_like_in_memory(program, [x])


def test_a_large_tensor_is_saved_in_pieces(monkeypatch):
    monkeypatch.setattr(_spill, "PIECE_BYTES", 100)
    x = leaf(7, 11)
    assert_like_in_memory(lambda: x.exp().t().sin().sum(), [x])


def test_parameters_and_their_views_stay_in_memory(tmp_path):
    w, frozen = nn.Parameter(torch.ones(3, 3)), nn.Parameter(torch.ones(3, 3), requires_grad=False)
    with offload(tmp_path):
        loss = (w.t() @ w[:, :2]).sum() + (w * frozen.t()).sum()
        assert folders(tmp_path) == 0
        loss = loss.exp()
        assert folders(tmp_path) == 1


def test_tensors_under_min_bytes_stay_in_memory(tmp_path):
    small, large = leaf(9), leaf(10)
    with offload(tmp_path, min_bytes=80):
        loss = small.exp().sum()
        assert folders(tmp_path) == 0
        loss = loss + large.exp().sum()
        assert folders(tmp_path) == 1
    assert_close(gradients(loss, [small, large]), (small.exp(), large.exp()))


@pytest.mark.parametrize("min_bytes", [-1, 1.5, "1 MiB"])
def test_min_bytes_must_be_a_count(min_bytes):
    with pytest.raises(ValueError, match="min_bytes must be"), offload(min_bytes=min_bytes):
        pass


def test_memory_does_not_grow_by_the_tensors_of_a_long_loop():
    added = added_peak_mib(
        """
        from torch.nn.functional import pad

        def run(steps):
            speed = torch.full((160, 160), 0.1, requires_grad=True)
            u, previous = torch.randn(2, 2, 160, 160)  # 200 KiB each.
            with offload():
                for _ in range(steps):
                    p = pad(u, (1, 1, 1, 1))
                    around = p[:, 2:, 1:-1] + p[:, :-2, 1:-1] + p[:, 1:-1, 2:] + p[:, 1:-1, :-2]
                    u, previous = 2 * u - previous + speed * (around - 4 * u), u
            u.sum().backward()
    """,
        3,
        400,
    )
    assert added < 70  # The saved tensors are 78 MiB, and an untrimmed heap takes four times that.


def test_a_parameter_changed_before_backward_raises():
    w = leaf(2)
    with offload():
        loss = w.sin().sum()
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_spilled_tensor_keeps_the_values_that_it_had():
    w, buffer = leaf(2), torch.ones(2)
    with offload():
        first = (w * buffer).clamp(-99, 99)
        buffer += 1
        loss = (first + w * buffer).sum()
    buffer += 1
    assert gradients(loss, w)[0].tolist() == [3, 3]


def test_statistics_that_batch_norm_has_updated_are_saved_anew():
    norm, x = nn.BatchNorm1d(2).double(), leaf(3, 4, 2)

    def program():
        norm.train().reset_running_stats()
        loss = norm(x[0]).sin().sum() + norm(x[1]).sin().sum()
        return loss + norm.eval()(x[2]).sin().sum()

    assert_like_in_memory(program, [x])


def test_an_input_refilled_through_numpy_is_saved_anew():
    w, batch = leaf(2), torch.ones(2)
    with offload():
        first = (w * batch).clamp(-99, 99)
        batch.numpy()[:] = 5
        loss = (first + w * batch).sum()
    assert gradients(loss, w)[0].tolist() == [6, 6]


def test_a_tensor_changed_before_it_is_spilled_raises():
    w, buffer = leaf(2), torch.ones(2)
    with offload():
        loss = (w * buffer).sum()
        buffer += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_second_derivatives_work():
    x = leaf(3)
    assert_like_in_memory(lambda: gradients(x.exp().sin().sum(), x, create_graph=True)[0].sum(), x)


def test_an_exception_leaves_no_files(tmp_path, no_collector):
    def fail():
        with offload(tmp_path):
            loss = leaf(3).exp()
            raise KeyError(folders(tmp_path), loss.shape)

    with pytest.raises(KeyError, match="1"):
        fail()
    assert folders(tmp_path) == 0


def test_a_long_training_loop_reuses_the_space_while_one_graph_stays(tmp_path):
    w = leaf(2**17)  # 1 MiB.
    with offload(tmp_path):
        kept = w.exp().sum()
        for shift in range(400):
            (w - shift).exp().sum().backward()
        assert disk_bytes(tmp_path) < 200 * 2**20
    assert_close(gradients(kept, w), (w.exp(),))


def test_a_forked_child_leaves_the_parents_tensors_alone(tmp_path):
    w = leaf(2)
    with offload(tmp_path):
        losses = [(w + shift / 300).exp().sum() for shift in range(300)]
        if not (child := os.fork()):
            try:
                del losses[1:]
                w.exp()
                losses[0].grad_fn.next_functions[0][0]._saved_result.sum()
                os._exit(0)
            finally:
                os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_close(gradients(sum(losses), w), (sum((w + n / 300).exp() for n in range(300)),))
