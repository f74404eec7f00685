import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Hide the older objects from the collector, which takes most of a second to visit them."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(params=["eager", "tape outside", "tape inside"])
def differentiate(request):
    """Return the result of `program(ta, *inputs)` and its gradients, in each way to get them."""
    import tensorflow as tf

    def with_tape(program):
        def run(ta, *inputs):
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                loss = program(ta, *inputs)
            gradients = tape.gradient(loss, inputs, unconnected_gradients="zero")
            return loss, *map(tf.convert_to_tensor, gradients)

        return run

    def differentiate(program, ta, *inputs, autograph=False):
        trace = tf.function(autograph=autograph)
        run = {
            "eager": with_tape(program),
            "tape outside": with_tape(trace(program)),
            "tape inside": trace(with_tape(program)),
        }[request.param]
        return [result.numpy() for result in run(ta, *map(tf.convert_to_tensor, inputs))]

    return differentiate


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Return a function that lists the folders of the temporary arrays that this test has made."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("tastore-*"))
