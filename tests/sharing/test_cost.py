"""Work and memory follow the job, also when it is refused. They are counted, not timed."""

import tracemalloc
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import tastore
from tastore import gradients
from tastore._engine.view import View
from tastore._folders.local import LocalFolder
from tests.sharing.stores import KINDS


@contextmanager
def memory_under(mebibytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mebibytes * 2**20
    finally:
        tracemalloc.stop()


def spying_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_rows_after_a_commit_looks_only_at_what_changed(path):
    writer = tastore.create(path, "int32", element_shape=[None])
    writer.split(np.arange(10_000), np.ones(10_000, int))
    reader = tastore.open(path)
    reader.rows([0])
    for number in range(4):
        writer.append([-number])
        if number % 2:
            writer.flush()
        with spying_on(View, "look_up") as look_up:
            assert reader.rows([-1]).tolist() == [-number]
        assert 0 < sum(len(call.args[1]) for call in look_up.call_args_list) < 20


def test_all_attrs_are_read_at_once(kind, path):
    attrs = {f"class{number}": number for number in range(100)}
    store = kind.create(path, attrs=attrs)
    with spying_on(LocalFolder, "read") as read:
        assert dict(store.attrs) == attrs
    assert read.call_count == 1


def test_iterating_a_gradient_does_not_make_all_its_zeros_at_once(path):
    ta = tastore.create(path, "int8", element_shape=[2**20], compression="blosc")
    gradient = ta.unstack(np.broadcast_to(np.int8(0), (100, 2**20))).grad("loss")
    with memory_under(40):
        assert not next(iter(gradient)).any()


@pytest.mark.parametrize("has_grown", [False, True])
def test_concat_grad_streams(path, has_grown):
    ta = tastore.create(path, "float32", element_shape=[None, 2**10], compression="blosc")
    ta.split(np.broadcast_to(np.float32(0), (2**14, 2**10)), lengths := [2**7] * 2**7)
    if has_grown:
        ta.append(np.zeros((1, 2**10)))
    with memory_under(40):  # The upstream gradient takes 64 MiB as float32.
        gradients.concat_grad(ta, lengths, np.broadcast_to(np.float64(2), (2**14, 2**10)))
    assert (ta.grad("gradients")[2**7 - 1] == 2).all()


HUGE, ENDLESS = range(2**30), 10**5000
REFUSED = {
    "rows": lambda store, array: array.rows(HUGE),
    "rows backwards": lambda store, array: array.rows(range(0, -(2**40), -1)),
    "read": lambda store, array: array.read(ENDLESS),
    "view": lambda store, array: array.view(ENDLESS),
    "gather": lambda store, array: array.gather(HUGE),
    "index": lambda store, array: store[-ENDLESS],
    "indices": lambda store, array: store[HUGE],
    "part": lambda store, array: array[0, ENDLESS],
    "masked": lambda store, array: store[np.ma.array([0, 1], mask=[0, 1])],
    "padded": lambda store, array: store.padded(HUGE),
    "batches": lambda store, array: store.batches(2, indices=HUGE, shuffle=True),
    "row_batches": lambda store, array: list(array.row_batches(2, indices=HUGE, shuffle=True)),
    "write": lambda store, array: store.write(ENDLESS, store[0]),
    "replace": lambda store, array: store.replace(-ENDLESS, store[0]),
    "scatter": lambda store, array: store.scatter(HUGE, store[:]),
    "clear": lambda store, array: store.clear(HUGE),
    "clear one": lambda store, array: store.clear(ENDLESS),
    "wait for": lambda store, array: store.wait(ENDLESS, 0),
    "wait nan": lambda store, array: store.wait(0, float("nan")),
    "wait long": lambda store, array: store.wait(5, -ENDLESS),
}


@pytest.mark.parametrize("kind", [KINDS[0], KINDS[1], KINDS[3]], ids=lambda kind: kind.name)
@pytest.mark.parametrize("call", REFUSED)
def test_a_huge_argument_is_refused_without_being_built(kind, path, call):
    store = kind.filled(path, [1, 2])
    array = store["rows"] if kind.is_records else store
    array.read(0)
    with memory_under(20), pytest.raises(tastore.TensorArrayError):
        REFUSED[call](store, array)


def test_the_advice_about_a_cleared_element_can_be_followed(kind, path):
    store = kind.filled(path, [1]).clear([0])
    with pytest.raises(tastore.ClearedError, match="replace") as caught:
        store[0] if kind.is_records else store.read(0)
    assert "clear_after_read" not in str(caught.value)
    assert kind.tag_of(store.replace(0, kind.item(2))[0]) == 2
