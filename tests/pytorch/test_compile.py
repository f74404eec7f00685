"""``torch.compile`` leaves the arrays alone, and may be used around them or within a step."""

import gc

import torch

from tastore.torch import TensorArray, offload, scan
from tests.pytorch.support import assert_close, folders, gradients, leaf


def test_a_compiled_function_gives_the_same_gradients_and_leaves_no_files(tmp_path):
    def program(w):
        xs = TensorArray(w.dtype, 0, True, False, directory=tmp_path)
        xs.write(0, w * 2).extend([w, w.sin()])
        h, ys = scan(lambda h, x: ((h * w + x).sin(), h), w, xs, params=w, directory=tmp_path)
        with offload(tmp_path):
            loss = (h * 2).sin().sum()
        return loss + ys.stack().sum() + xs.gather([1, 1]).sum() + xs[0].sum() + sum(xs).sum()

    w, compiled = leaf(2), torch.compile(program, backend="aot_eager")
    for _ in range(2):
        assert_close(gradients(compiled(w), w), gradients(program(w), w))
        gc.collect()  # The compiler leaves what it has seen in cycles.
        assert folders(tmp_path) == 0


def test_a_compiled_step_may_use_a_computed_param():
    w, init = leaf(2), leaf(2)
    layer = torch.compile(lambda h: torch.layer_norm(h.sin(), [2]).sin(), backend="aot_eager")
    doubled = w * 2
    expected = gradients(layer(layer(init + w * 2) + w * 2).sum(), w)
    h, _ = scan(lambda h, _: (layer(h + doubled), None), init, length=2, params=doubled)
    assert_close(gradients(h.sum(), w), expected)
