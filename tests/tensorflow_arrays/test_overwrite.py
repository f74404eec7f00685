"""With overwrite=True the last write wins, and each value gets the gradients of its own reads."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tastore
from tests.tensorflow_arrays.support import TensorArray, tf
from tests.tensorflow_arrays.test_autodiff import ListOfTensors, play

X = np.array([1.0, 2.0, 3.0], np.float32)


def floats(size=3, **options):
    return TensorArray(tf.float32, size, overwrite=True, **options)


def test_random_programs_give_the_gradients_of_a_list_of_tensors(differentiate, long):
    for seed in range(12 if long else 1):  # Each has every op.
        check_random_program(seed, differentiate)


def check_random_program(seed, differentiate):
    rng, everything = np.random.default_rng(seed), [0, 1, 2]
    steps = [("unstack", everything)]
    for op in rng.permutation(2 * ["write", "scatter", "read", "gather"] + ["unstack", "split"]):
        chosen = rng.integers(3, size=1 if op in ("write", "read") else 3).tolist()
        steps.append((op, everything if op in ("unstack", "split") else chosen))
    steps.append(("concat", everything))
    x = tf.constant(rng.normal(size=(len(steps), 12)))
    with tf.GradientTape() as tape:
        tape.watch(x)
        expected = play(steps, [2] * 3, ListOfTensors(), x)
    ta = TensorArray(tf.float64, 3, clear_after_read=False, overwrite=True)
    loss, gradient = differentiate(lambda ta, x: play(steps, [2] * 3, ta, x), ta, x)
    assert_allclose(loss, expected)
    assert_allclose(gradient, tape.gradient(expected, x), atol=1e-12)
    assert gradient.any()


def test_a_loop_may_keep_its_state_in_one_element(differentiate):
    def program(ta, x):
        _, ta = tf.while_loop(
            lambda step, _: step < 3,
            lambda step, ta: (step + 1, ta.write(0, ta.read(0) * x[step])),
            (0, ta.write(0, 1.0)),
        )
        return ta.read(0)

    loss, gradient = differentiate(program, floats(1), X)
    assert (loss, gradient.tolist()) == (6, [6, 3, 2])


def test_of_repeated_indices_only_the_last_gets_a_gradient(differentiate):
    loss, gradient = differentiate(lambda ta, x: ta.scatter([1, 1, 0], x).read(1), floats(), X)
    assert (loss, gradient.tolist()) == (2, [0, 1, 0])


def test_a_read_of_zeros_gives_no_gradient_to_a_later_write(differentiate):
    def program(ta, x):
        ta = ta.write(0, x[0])
        return 10 * ta.read(1) + ta.write(1, x[1]).read(1)

    loss, gradient = differentiate(program, floats(), X)
    assert (loss, gradient.tolist()) == (2, [0, 1, 0])


@pytest.mark.parametrize("unrecorded", ["stop_recording", "constant"])
def test_a_value_gets_no_gradient_from_an_unrecorded_one_that_overwrote_it(unrecorded):
    x = tf.Variable(2.0)
    with tf.GradientTape() as tape:
        ta = floats().write(0, x)
        early = ta.read(0)
        if unrecorded == "constant":
            ta = ta.write(0, 5.0)
        else:
            with tape.stop_recording():
                ta = ta.write(0, x + 3)
        loss = early + 10 * ta.read(0)
    assert (loss, tape.gradient(loss, x)) == (52, 1)


def test_an_element_may_change_its_shape_if_that_is_not_inferred(differentiate):
    def program(ta, x):
        ta = ta.split(x, [1, 2])
        first = tf.reduce_sum(ta.read(1))
        return first + 10 * tf.reduce_sum(ta.split(x, [3, 0]).write(1, x[:1]).concat())

    loss, gradient = differentiate(program, floats(2, infer_shape=False), X)
    assert (loss, gradient.tolist()) == (75, [20, 11, 11])


def test_strings_are_overwritten():
    ta = TensorArray(tf.string, 2, overwrite=True).unstack(["a", "b"]).scatter([0], ["nul\0"])
    assert ta.write(1, "").stack().numpy().tolist() == [b"nul\0", b""]


@pytest.mark.parametrize(
    "op",
    [
        lambda ta: ta.scatter([0, 3], [[9.0], [9.0]]),
        lambda ta: ta.scatter([0, -1], [[9.0], [9.0]]),
        lambda ta: ta.scatter([0], [[9.0], [9.0]]),
        lambda ta: ta.unstack(tf.fill([4, 1], 9.0)),
        lambda ta: ta.unstack(9.0),
        lambda ta: ta.split(tf.fill([3], 9.0), [1, 2, 0]),
        lambda ta: ta.split(tf.fill([2], 9.0), [1, 1]),
    ],
)
def test_a_refused_op_overwrites_nothing(op):
    ta = floats().unstack(X[:, None])
    with pytest.raises(tastore.InvalidArgumentError):
        op(ta)
    assert_array_equal(ta.concat(), X)
