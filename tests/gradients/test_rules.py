"""The six rules, against finite differences and against TensorFlow's V3 gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tastore
from tastore import gradients

# A program is a list of (op, argument, shape of the value that it puts).
PROGRAMS = {
    "write and read": [
        ("write", 1, (2,)),
        ("write", 0, (3, 2)),
        ("write", 2, ()),  # Never read.
        ("read", 0, None),
        ("read", 1, None),
        ("read", 0, None),
    ],
    "scatter and gather": [
        ("scatter", [2, 0], (2, 3)),
        ("gather", [0, 0, 2], None),
        ("scatter", [1], (1, 3)),
        ("gather", [1, 2], None),
    ],
    "split and concat": [
        ("split", [2, 0, 3], (5, 2)),
        ("read", 2, None),
        ("concat", None, None),
    ],
    "append after split": [
        ("split", [1, 2, 1], (4, 2)),
        ("write", 3, (3, 2)),
        ("gather", [0, 2], None),
        ("read", 3, None),
    ],
}
# TensorFlow crashes on the first, and refuses the second.
BEYOND_TENSORFLOW = {
    "concat of writes": [
        *[("write", index, (index, 2)) for index in range(3)],
        ("concat", None, None),
    ],
    "append after concat": [
        ("split", [1, 0, 2], (3, 2)),
        ("concat", None, None),
        ("write", 3, (2, 2)),
        ("concat", None, None),
    ],
}


def values_for(program):
    rng = np.random.default_rng(0)
    return [None if shape is None else rng.normal(size=shape) for _, _, shape in program]


def temporary():
    return tastore.TensorArray("float64", 3, True, False, infer_shape=False)


def forward(ta, program, values):
    """Return the loss, which is the sum of sin over all results, and what backward needs."""
    loss, tape = 0.0, []
    for (op, argument, _), value in zip(program, values, strict=True):
        result = None
        if op == "split":
            ta.split(value, argument)
        elif value is not None:
            getattr(ta, op)(argument, value)
        elif op == "concat":
            result, argument = tastore.raw_ops.TensorArrayConcatV3(ta, ta.flow, ta.dtype)
        else:
            result = getattr(ta, op)(argument)
        loss += 0.0 if result is None else np.sin(result).sum()
        tape.append((op, argument, result))
    return loss, tape


def backward(ta, tape, *source):
    """Return the gradient of each value that was put."""
    found = []
    for op, argument, result in reversed(tape):
        rule = getattr(gradients, f"{op}_grad")
        if result is not None:
            assert rule(ta, argument, np.cos(result), *source) is None
        else:
            found.append(rule(ta, *source) if op == "split" else rule(ta, argument, *source))
    return found[::-1]


def finite_differences(program, values, step=1e-6):
    found = []
    for value in (value for value in values if value is not None):
        slopes = np.zeros_like(value)
        for position in np.ndindex(value.shape):
            for sign in 1, -1:
                value[position] += sign * step
                slopes[position] += sign * forward(temporary(), program, values)[0] / (2 * step)
                value[position] -= sign * step
        found.append(slopes)
    return found


def assert_all_close(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_allclose(one, other, atol=1e-7, strict=True)


@pytest.mark.parametrize("name", [*PROGRAMS, *BEYOND_TENSORFLOW])
def test_rules_agree_with_finite_differences_for_each_source(name, path):
    program = (PROGRAMS | BEYOND_TENSORFLOW)[name]
    values = values_for(program)
    expected = finite_differences(program, values)
    for ta in temporary(), tastore.create(path, "float64", 3, dynamic_size=True):
        _, tape = forward(ta, program, values)
        assert_all_close(backward(ta, tape), expected)
        assert_all_close(backward(ta, tape, "gradients_1"), expected)
        assert ta.grad_sources() == ["gradients", "gradients_1"]


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_rules_agree_with_tensorflows_gradients_of_the_v3_ops(program, request):
    tf = pytest.importorskip("tensorflow")
    tf.compat.v1.disable_control_flow_v2()  # Its rules for these ops need the V3 class.
    request.addfinalizer(tf.compat.v1.enable_control_flow_v2)
    values, ops = values_for(program), tf.raw_ops
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        handle, flow = ops.TensorArrayV3(
            size=3, dtype=tf.float64, dynamic_size=True, clear_after_read=False
        )
        inputs, loss = [], 0.0
        for (op, argument, _), value in zip(program, values, strict=True):
            keyword = {"write": "index", "read": "index", "split": "lengths"}.get(op, "indices")
            keywords = {} if op == "concat" else {keyword: argument}
            kernel = getattr(ops, f"TensorArray{op.capitalize()}V3")
            if value is None:
                result = kernel(handle=handle, flow_in=flow, dtype=tf.float64, **keywords)
                loss += tf.reduce_sum(tf.sin(result[0] if op == "concat" else result))
            else:
                inputs.append(tf.constant(value))
                flow = kernel(handle=handle, flow_in=flow, value=inputs[-1], **keywords)
        # The backward pass must not start, and lock the size, before the forward pass is over.
        with tf.control_dependencies([loss, flow]):
            expected = session.run(tf.gradients(loss, inputs))
    ta = temporary()
    assert_all_close(backward(ta, forward(ta, program, values)[1]), expected)


@pytest.mark.parametrize(("infer_shape", "empty"), [(True, (0, 3)), (False, (0,))])
def test_gather_gradient_sums_over_repeated_indices_past_an_empty_scatter(infer_shape, empty):
    ta = tastore.TensorArray("float32", 2, clear_after_read=False, infer_shape=infer_shape)
    ta.scatter([], np.zeros((0, 3))).unstack(np.ones((2, 3)))
    gradients.gather_grad(ta, [0, 0, 1], np.ones_like(ta.gather([0, 0, 1])))
    assert gradients.scatter_grad(ta, [0, 1]).tolist() == [[2] * 3, [1] * 3]
    nothing = gradients.scatter_grad(ta, [])
    assert (nothing.shape, nothing.dtype) == (empty, np.float32)


def test_the_gradient_of_a_scatter_of_differing_shapes_is_a_list():
    ta = temporary().scatter([1, 0], [np.ones(2), np.ones(3)])
    gradients.read_grad(ta, 0, [1, 2, 3])
    assert [row.tolist() for row in gradients.scatter_grad(ta, [1, 0])] == [[0, 0], [1, 2, 3]]


@pytest.mark.parametrize("lengths", [[1, 1], [4, -1], [2, 1], [1, 2, 1], [1, 2, 0, 0]])
def test_concat_gradient_refuses_lengths_that_do_not_fit_and_adds_nothing(lengths):
    ta = temporary().split(np.ones(4), [1, 2, 1])
    with pytest.raises(tastore.InvalidArgumentError):
        gradients.concat_grad(ta, lengths, np.ones(3))
    assert gradients.split_grad(ta).tolist() == [0] * 4


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("foo/gradients_1/x:0", "foo/gradients_1"),
        ("gradients/a/gradients_2/b", "gradients/a/gradients_2"),
        ("gradientsFoo/x", "gradientsFoo"),
        ("gradients:0", "gradients:0"),
        ("model/Gradient_1/Read", "model/Gradient_1"),
        ("Gradients/x", "Gradients"),
    ],
)
def test_gradient_source_ends_at_the_last_gradient_scope(name, source):
    assert gradients.gradient_source(name) == source


@pytest.mark.parametrize("name", ["my_gradients/x", "gradient/x", "", None])
def test_gradient_source_refuses_a_name_outside_any_gradient_scope(name):
    with pytest.raises(tastore.InvalidArgumentError, match=r"op_name|gradient scope"):
        gradients.gradient_source(name)
