"""TensorFlow's ops through the methods, where the recorded traces do not reach."""

import numpy as np
import pytest

import tastore
from tastore import raw_ops
from tests.support import assert_all_same, assert_same, disk_bytes, file_bytes

F32 = np.float32


def ragged(size, **options):
    return tastore.TensorArray("float32", size, infer_shape=False, **options)


def test_the_constructor_has_tensorflows_defaults():
    ta = tastore.TensorArray("float32", 2, tensor_array_name="steps")
    flags = ta.dynamic_size, ta.clear_after_read, ta.identical_element_shapes
    assert (flags, ta.element_shape, ta.tensor_array_name) == ((False, True, True), None, "steps")
    assert ta.write(0, [1, 2], name="w") is ta.identity() is ta.handle
    assert (ta.element_shape, ta.size(), ta.flow) == ((2,), 2, 0)
    assert_same(ta.read(0), F32([1, 2]))
    with pytest.raises(tastore.ClearedError, match="index 0 of the temporary array 'steps'"):
        ta.read(0)


def test_results_are_fresh_and_writable(path, form):
    ta = form.create(path)
    ta.extend([form.value(1), form.value(1)])
    for result in ta.read(0), ta[0], ta[0, :1], ta.stack(), ta.concat(), ta.rows([0]), *ta:
        result[...] = -1
    assert_same(ta.read(0), form.value(1))


def test_gather_keeps_the_order_and_the_repeats(path, form):
    ta = form.create(path)
    values = np.stack([form.value(4 * tag) for tag in range(4)])
    ta.unstack(values)
    for _ in range(2):
        for indices in [3, 2, 1, 0], [0, 0, 1, 2]:
            assert_same(ta.gather(indices), values[indices])
        ta.flush()


def test_ragged_shapes_are_kept_and_empty_ones_concat(tmp_path):
    first, second = (tastore.create(tmp_path / name, "float32") for name in "ab")
    first.extend([np.ones(shape) for shape in [(0, 3), (2, 3), (0, 3)]])
    second.extend([np.ones(shape) for shape in [(2, 3), (5, 3), (4, 7)]])
    assert [element.shape for element in first] == [(0, 3), (2, 3), (0, 3)]
    assert [element.shape for element in second] == [(2, 3), (5, 3), (4, 7)]
    assert_same(first.concat(), np.ones((2, 3), F32))
    assert [len(chunk) for chunk in first.to_zarr()[:]] == [0, 24, 0]
    with pytest.raises(tastore.InvalidArgumentError, match=r"index 2 has shape \(4, 7\)"):
        second.concat()


def test_split_is_the_inverse_of_concat(path, form):
    value = np.arange(24, dtype=F32).reshape(8, 3)
    lengths = [3, 0, 1, 4] if form.ragged else [2, 2, 2, 2]
    ta = form.create(path).split(value, lengths)
    assert_all_same(ta, np.split(value, np.cumsum(lengths)[:-1]))
    assert_same(ta.concat(), value)


def test_no_elements_join_by_the_shape_that_the_array_knows():
    ta = tastore.TensorArray("float32", 0, element_shape=[3, 2])
    assert (ta.stack().shape, ta.gather([]).shape) == ((0, 3, 2), (0, 3, 2))
    assert ta.concat().shape == ragged(0, element_shape=[None, 2]).concat().shape == (0, 2)
    with pytest.raises(tastore.InvalidArgumentError, match="Give a full element_shape"):
        ragged(0).stack()


def test_a_hole_that_was_read_blocks_only_that_handle(path):
    ta = tastore.create(path, "float32", 2, element_shape=[2])
    assert_same(ta.read(0), np.zeros(2, F32))
    with pytest.raises(tastore.AlreadyWrittenError, match="already been read"):
        ta.write(0, [1, 2])
    tastore.open(path, "r+").write(0, [1, 2])
    assert_same(ta.read(0), F32([1, 2]))


def test_cleared_is_stored_but_a_read_only_handle_never_clears(path, form):
    with form.create(path, clear_after_read=True) as ta:
        ta.extend([form.value(1), form.value(2)])
        reader = tastore.open(path)
        for _ in range(2):
            assert_same(reader.read(0), form.value(1))
        ta.read(0)
    assert tastore.open(path).index()["state"].to_pylist() == ["cleared", "written"]


@pytest.mark.parametrize("identical", [False, True])
def test_gather_refines_the_shape_for_good_unless_read_only(path, identical):
    ta = tastore.create(path, "float32", 2, identical_element_shapes=identical)
    reader = tastore.open(path)
    assert_same(reader.gather([0], element_shape=[3]), np.zeros((1, 3), F32))
    assert (reader.element_shape, ta.element_shape) == ((3,), None)
    ta.gather([0], element_shape=[3])
    ta.write(1, [1, 2, 3]).close()
    assert_same(tastore.open(path).stack(), F32([[0, 0, 0], [1, 2, 3]]))


def test_a_shape_that_was_accepted_is_refused_once_gather_has_refined_the_array():
    ta = ragged(3, clear_after_read=False).write(0, [1, 2]).replace(0, [1])
    ta.gather([0], element_shape=[1])
    pytest.raises(tastore.InvalidArgumentError, ta.write, 1, [1, 2])


def test_replaced_slots_keep_disk_use_bounded(path, form):
    ta = form.create(path, 1000)
    values = [form.value(index) for index in range(1000)]
    for turn in range(100):
        for index in range(turn % 10, 1000, 10) if turn < 90 else range(1000):
            ta.replace(index, values[index] + turn)
    ta.close()
    assert disk_bytes(path) < 2**20
    assert_all_same(tastore.open(path), [value + 99 for value in values])


@pytest.mark.parametrize(
    ("op", "error", "message"),
    [
        (lambda ta, v: ta.write(-1, v), tastore.OutOfRangeError, "index -1 .* size is 3"),
        (lambda ta, v: ta.write(3, v), IndexError, "index 3 .* dynamic_size=True"),
        (lambda ta, v: ta.append(v), tastore.OutOfRangeError, "index 3"),
        (lambda ta, v: ta.write(0, v), tastore.AlreadyWrittenError, "use replace"),
        (lambda ta, v: ta.write(1.0, v), TypeError, "one integer"),
        (lambda ta, v: ta.write(True, v), TypeError, "one integer"),
        (lambda ta, v: ta.write(None, v), TypeError, "one integer"),
        (lambda ta, v: ta.write(1, np.ones((2, 5))), ValueError, r"got shape \(2, 5\)"),
        (lambda ta, v: ta.write(1, v * 1j), ValueError, "complex"),
        (lambda ta, v: ta.scatter([1, 2], [v]), ValueError, "2 indices but 1 values"),
        (lambda ta, v: ta.scatter([1, 1], [v, v]), tastore.AlreadyWrittenError, "index 1"),
        (lambda ta, v: ta.scatter([1.5], [v]), TypeError, "must be integers"),
        (lambda ta, v: ta.unstack(3.0), ValueError, "scalar"),
        (lambda ta, v: ta.split(np.ones((6, 3)), [2, 2, 1]), ValueError, "add up to 5"),
        (lambda ta, v: ta.split(np.ones((4, 3)), [2, 2]), ValueError, "2 lengths"),
        (lambda ta, v: ta.read(3), tastore.OutOfRangeError, "Index 3"),
        (lambda ta, v: ta.read(2**70), tastore.OutOfRangeError, "out of range"),
        (lambda ta, v: ta.gather([0, 2**70]), tastore.OutOfRangeError, "out of range"),
        (lambda ta, v: ta.gather([[0]]), ValueError, "vector"),
        (lambda ta, v: ta.clear([0, 3]), tastore.OutOfRangeError, "Index 3"),
        (lambda ta, v: ta[1], tastore.UnwrittenError, "index 1"),
        (lambda ta, v: ta["0"], TypeError, "one integer"),
        (lambda ta, v: ta[[0, [1]]], ValueError, "vector"),
        (lambda ta, v: ta.unstack({0: v}), TypeError, "from a dict"),
        (lambda ta, v: ta.batches(1, shuffle=True, seed=-1), ValueError, "seed -1"),
        (lambda ta, v: ta.write(1, [v, v]), ValueError, "use extend"),
        (lambda ta, v: ta.__setitem__(1, v), TypeError, "Use write"),
        (lambda ta, v: ta.batches(0), ValueError, "at least 1"),
        (lambda ta, v: ta.wait(0, timeout="1"), TypeError, "timeout"),
        (lambda ta, v: ta.grad(5), TypeError, "source"),
        (lambda ta, v: ta.drop_grad("none"), ValueError, "no gradient"),
    ],
)
def test_bad_input_gets_a_clear_error_and_changes_nothing(path, form, op, error, message):
    ta = form.create(path, 3).write(0, form.value(1))
    before = file_bytes(path)
    with pytest.raises(error, match=message) as caught:
        op(ta, form.value(1))
    assert isinstance(caught.value, tastore.InvalidArgumentError)
    assert file_bytes(path) == before


def test_a_cast_that_fails_late_in_a_stream_leaves_nothing(path):
    ta = tastore.create(path, "uint8", element_shape=[2**20])
    ta.append(np.full(2**20, 7))
    values = np.ones((20, 2**20), np.int16)
    values[-1, -1] = 300
    with pytest.raises(tastore.InvalidArgumentError, match="300 does not fit"):
        ta.extend(values)
    assert (len(ta), ta.verify()) == (1, [])
    assert disk_bytes(path) < 2 * 2**20


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (lambda: tastore.TensorArray("f4", 2**31), "from 0 to 2147483647"),
        (lambda: ragged(0, dynamic_size=True).write(2**31 - 1, 0), "at most 2147483647"),
        (lambda: tastore.TensorArray("f4", 1, element_shape=[1] * 32), "limit is 31"),
        (lambda: tastore.TensorArray("f4", 1, element_shape=[-1]), "Use None"),
        (lambda: tastore.TensorArray("f4", 1, element_shape=[2**29]), "2147483648 bytes"),
        (lambda: ragged(1).write(0, np.ones((1,) * 9)), r"element_shape=\[None\] \* rank"),
        (lambda: ragged(1).write(0, np.broadcast_to(0.0, 10**12)), "Split it"),
        (lambda: ragged(1).unstack(np.broadcast_to(0.0, (1, 10**12))), "Split it"),
        (lambda: ragged(1).write(0, np.ones((0, 2**32), F32)), "dimension over"),
    ],
)
def test_input_past_a_limit_is_refused(refused, message):
    with pytest.raises(tastore.InvalidArgumentError, match=message):
        refused()


def test_the_largest_size_and_rank_work(path):
    value = np.ones((1,) * 30 + (2,), F32)
    with tastore.create(path, "float32", 2**31 - 1, element_shape=[None] * 31) as ta:
        ta.write(2**31 - 2, value)
    assert_same(tastore.open(path)[-1], value)


class TestDefectsOfTensorFlow:
    def test_concat_of_a_gradient_that_was_never_split_joins_all(self):
        gradient = ragged(2).scatter([0, 1], [[1], [2, 3]]).grad("g")
        assert_same(gradient.write(1, [5, 6]).concat(), F32([0, 5, 6]))

    def test_a_negative_length_is_refused(self):
        with pytest.raises(tastore.InvalidArgumentError, match="-1 is negative"):
            ragged(2).split(np.ones(2), [3, -1])

    def test_an_empty_first_element_does_not_hide_the_others(self):
        with pytest.raises(tastore.InvalidArgumentError, match="must have one shape"):
            ragged(2).scatter([0, 1], [[], [1, 2, 3]]).gather([0, 1])

    def test_gather_cannot_contradict_elements_that_it_does_not_select(self):
        ta = ragged(2).scatter([0, 1], [[1], [2, 3]])
        with pytest.raises(tastore.InvalidArgumentError, match=r"index 1 has shape \(2,\)"):
            ta.gather([0], element_shape=[1])
        assert ta.element_shape is None

    def test_a_read_past_the_end_does_not_grow_a_gradient(self):
        gradient = tastore.TensorArray("f4", 1, element_shape=[2]).grad("g")
        pytest.raises(tastore.OutOfRangeError, gradient.read, 1)
        pytest.raises(tastore.OutOfRangeError, gradient.gather, [1])
        assert gradient.size() == 1

    def test_a_closed_array_gathers_not_even_nothing(self):
        ta = ragged(1)
        ta.close()
        with pytest.raises(tastore.InvalidArgumentError, match="closed"):
            raw_ops.TensorArrayGatherV3(ta, np.int32([]), 0, F32, [2])

    def test_no_elements_must_still_fit_the_shape(self):
        ta = ragged(0, element_shape=[None, 2])
        with pytest.raises(tastore.InvalidArgumentError, match="shape"):
            raw_ops.TensorArrayConcatV3(ta, 0, F32, [3])
        with pytest.raises(tastore.InvalidArgumentError, match="shape"):
            ta.scatter([], np.ones((0, 1, 3)))

    def test_empty_booleans_do_not_add_up_either(self):
        gradient = tastore.TensorArray("bool", 1).grad("g").write(0, [])
        with pytest.raises(tastore.InvalidArgumentError, match="do not add up"):
            gradient.write(0, [])


def test_raw_ops_work_on_a_stored_array_and_never_cast(path):
    ta = tastore.create(path, "float32")
    assert raw_ops.TensorArrayWriteV3(ta, 0, F32([1, 2]), flow_in=7) == 7
    with pytest.raises(tastore.InvalidArgumentError, match="never cast"):
        raw_ops.TensorArrayWriteV3(ta, 1, np.float64([1]), 0)
    joined = raw_ops.TensorArrayConcatV3(ta, 0, "float32")
    assert_same(joined.value, F32([1, 2]))
    assert_same(joined.lengths, np.int64([2]))
