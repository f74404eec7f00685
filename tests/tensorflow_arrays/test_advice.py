"""An error advises only what tastore.tensorflow.TensorArray offers."""

import re

import pytest

import tastore
from tests.tensorflow_arrays.support import TensorArray, tf

LACKED = {name for name in dir(tastore.TensorArray) if not hasattr(TensorArray, name)}
# Also plain words, or an argument.
LACKED -= {"index", "shape", "rows", "written", "parts", "clear_after_read"}


def floats(size=2, **options):
    return TensorArray(tf.float32, size, **options)


def ragged():
    return floats(infer_shape=False).write(0, [1.0]).write(1, [[1.0]])


def after_a_read(ta):
    ta.read(0)
    return ta


REFUSALS = {
    "written": (lambda: floats().write(0, 1.0).write(0, 2.0), "overwrite=True"),
    "repeated": (lambda: floats().scatter([0, 0], [1.0, 2.0]), "overwrite=True"),
    "read": (lambda: after_a_read(floats(element_shape=[])).write(0, 1.0), "overwrite=True"),
    "cleared": (lambda: after_a_read(floats().write(0, 1.0)).read(0), "clear_after_read=False"),
    "several": (lambda: floats(element_shape=[]).write(0, [1.0]), "scatter or unstack"),
    "shape": (lambda: floats(element_shape=[2]).write(0, [1.0]), "infer_shape=False"),
    "scalar": (lambda: floats().unstack(1.0), r"use write\.$"),
    "scalar split": (lambda: floats().split(1.0, [1, 1]), r"use write\.$"),
    "negative": (lambda: floats().read(-1), "do not count from the end"),
    "past the end": (lambda: floats().write(2, 1.0), "dynamic_size=True"),
    "unwritten": (lambda: floats().read(0), "element_shape"),
    "stack": (lambda: ragged().stack(), "one by one with read"),
    "concat": (lambda: ragged().concat(), "one by one with read"),
    "too large": (lambda: floats(2**20, element_shape=[2**28]).stack(), "read or gather"),
}


@pytest.mark.parametrize(("op", "advice"), REFUSALS.values(), ids=REFUSALS)
def test_advice_names_nothing_that_the_class_lacks(op, advice):
    with pytest.raises(tastore.InvalidArgumentError, match=advice) as caught:
        op()
    message = re.sub(r"/\S+", "", str(caught.value))
    assert not LACKED.intersection(re.findall(r"\w+", message))
    assert "ta[" not in message and "out=" not in message and "written(" not in message


def test_a_running_graph_gives_the_same_advice():
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        tf.function(lambda ta: ta.write(0, 1.0).write(0, 2.0), autograph=False)(floats())
    assert "overwrite=True" in str(caught.value) and "use replace" not in str(caught.value)


def test_an_arrays_name_is_not_taken_for_advice():
    with pytest.raises(tastore.OutOfRangeError, match=r"'a\. use replace'.*size is 2\.$"):
        floats(name="a. use replace").read(2)
