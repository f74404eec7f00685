"""TensorFlow's and Keras's own loops give their usual results with the constructor swapped."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.tensorflow_arrays.support import TensorArray, scope, tf

keras = tf.keras
XS = np.random.default_rng(0).normal(size=(3, 4, 2)).astype(np.float32)
MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]], bool)


def swap_in_tensorflow(monkeypatch):
    from tensorflow.python.ops import functional_ops, map_fn

    # Only where they construct it: tf.while_loop asks isinstance of the same name.
    for module in map_fn, functional_ops:
        monkeypatch.setattr(module, "tensor_array_ops", SimpleNamespace(TensorArray=TensorArray))


def swap_in_keras(monkeypatch):
    monkeypatch.setattr(tf, "TensorArray", functools.partial(TensorArray, overwrite=True))


@pytest.fixture
def check(files, monkeypatch):
    """Compare `program(xs)` and its gradients: eagerly, and after `swap` under tf.function."""

    def check(swap, program, weights, tape_inside):
        def with_tape(program, xs):
            with tf.GradientTape() as tape:
                tape.watch(xs)
                result = program(xs)
                loss = sum(tf.reduce_sum(tf.sin(part)) for part in tf.nest.flatten(result))
            return tf.nest.flatten([result, tape.gradient(loss, [xs, weights])])

        xs = tf.constant(XS)
        expected = with_tape(program, xs)
        swap(monkeypatch)
        trace = tf.function(input_signature=[tf.TensorSpec([None, None, 2])], autograph=False)
        if tape_inside:
            ours = trace(lambda xs: with_tape(program, xs))
        else:
            ours = functools.partial(with_tape, trace(lambda xs: program(xs)))
        for _ in range(2):
            with scope():
                actual = ours(xs)
                assert files()
            assert not files()
            for one, other in zip(actual, expected, strict=True):
                assert_allclose(one, other, rtol=1e-5, atol=1e-6)
        return expected

    return check


LOOPS = {
    "map_fn": lambda step, xs: tf.map_fn(lambda x: step(x, x), xs),
    "nested map_fn": lambda step, xs: tf.map_fn(lambda x: tf.map_fn(tf.sin, step(x, x)), xs),
    "scan": tf.scan,
    "reverse scan": lambda step, xs: tf.scan(step, xs, xs[1], reverse=True),
    "foldl": tf.foldl,
    "foldr": lambda step, xs: tf.foldr(step, xs, xs[1]),
}


@pytest.mark.parametrize(
    ("name", "tape_inside"),
    [
        ("map_fn", False),
        ("nested map_fn", True),
        ("scan", True),
        ("reverse scan", False),
        ("foldl", True),
        ("foldr", True),
    ],
)
def test_a_loop_of_tensorflow(name, tape_inside, check):
    weights = tf.Variable([[0.5, -0.3], [0.2, 0.8]])

    def step(state, x):
        return tf.tanh(state @ weights + x)

    check(swap_in_tensorflow, lambda xs: LOOPS[name](step, xs), weights, tape_inside)


@pytest.mark.filterwarnings("ignore:.*destroy the mask")  # It is used, but not handed on.
@pytest.mark.parametrize("form", ["defaults", "masked", "bidirectional"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_layer_of_keras(kind, form, check):
    keras.utils.set_random_seed(0)
    options = {} if form == "defaults" else {"return_sequences": True, "return_state": True}
    layer = getattr(keras.layers, kind)(3, **options)
    if form == "bidirectional":
        layer = keras.layers.Bidirectional(layer)
    layer.build(XS.shape)
    mask = None if form == "defaults" else tf.constant(MASK)
    weights = [weight.value for weight in layer.trainable_weights]
    unmasked = tf.nest.flatten(layer(XS))[0]
    tape_inside = (kind, form) != ("LSTM", "defaults")  # A tape outside takes longer to trace.
    result, *_ = check(swap_in_keras, lambda xs: layer(xs, mask=mask), weights, tape_inside)
    assert np.allclose(result, unmasked) == (mask is None)


def test_keras_fits_a_model_to_the_same_weights(files, monkeypatch):
    def fitted():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(XS.shape[1:]), keras.layers.LSTM(2)])
        model.compile("sgd", "mse", jit_compile=False)
        with scope():
            model.fit(XS, XS[:, 0], batch_size=1, shuffle=False, verbose=0)
            count = len(files())
        return model.get_weights(), count

    expected, _ = fitted()
    swap_in_keras(monkeypatch)
    actual, count = fitted()
    assert count and not files()
    for one, other in zip(actual, expected, strict=True):
        assert_allclose(one, other, rtol=1e-5, atol=1e-6)
