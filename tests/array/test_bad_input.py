"""Bad values, indices and paths get a tastore error, quickly and without a huge allocation."""

import os

import numpy as np
import pytest

import tastore
from tests.support import assert_same, run_forked

HUGE = [
    "ta[range(-1, 2**33)]",
    "ta[range(2**70)]",
    "ta[np.broadcast_to(0, 2**40)]",
    "ta.rows(range(2**40))",
    "ta.rows(range(2**70))",
    "ta.rows(range(2**30))",
    "ta.gather([range(2**40)])",
    "ta.gather(np.broadcast_to(0.5, 2**30))",
    "ta.gather(np.broadcast_to(0, 2**30))",
    "ta.clear(range(2**40))",
    "ta.read(range(2**40))",
    "ta.read([[0] * 10**5] * 10**5)",
    "ta.split(np.ones(3), range(2**40))",
    "ta.split(range(2**40), [2**40, 0, 0])",
    "ta.append(range(2**40))",
    "ta.append(range(2**70))",
    "ta.append([[0] * 10**5] * 10**5)",
    "ta.append([np.broadcast_to(0.0, 10**12)])",
    "ta.append([np.ones(2), np.broadcast_to(0.0, 10**12)])",
    "ta.append([0, np.broadcast_to(0.0, 10**12)])",
    "ta.append([0, range(2**40)])",
    "ta.append(np.broadcast_to(0.0, 2**28))",
    "ta.append(['x'] * 10**5 + ['x' * 10**6])",
    "ta.extend(range(2**40))",
    "ta.extend(range(2**70))",
    "ta.extend(np.broadcast_to(0.0, (2**40, 2)))",
    "ta.extend([np.broadcast_to(0.0, 10**12)])",
    "ta.extend(np.broadcast_to(0.0, 10**12) for _ in range(2))",
    "ta.extend(np.ones(5) for _ in itertools.count())",
    "text.append(['x' * 10**6] * 10**5)",
    "text.append(np.broadcast_to('x' * 1000, 10**8))",
    "text.append(np.broadcast_to(0, 10**8))",
    "text.extend(np.broadcast_to(np.array('x', object), (1, 10**12)))",
    "tastore.open('a/' * 10**6)",
]


def test_huge_input_is_refused_in_little_memory(tmp_path):
    code = """
        import itertools, resource, sys, numpy as np, tastore
        ta = tastore.create(sys.argv[1] + "/b", "f4", element_shape=[2])
        ta.extend(np.ones((3, 2)))
        text = tastore.create(sys.argv[1] + "/t", "str")
        pages = int(open("/proc/self/statm").read().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**28,) * 2)
        for code in sys.argv[2:]:
            try:
                eval(code)
            except tastore.TensorArrayError as error:
                if isinstance(error, MemoryError):
                    print(code)
            else:
                sys.exit(code)
        print(len(ta), len(text))
    """
    # Only these are within the limits, and are refused for want of memory.
    assert run_forked(code, tmp_path, *HUGE).splitlines() == [
        "ta.gather(np.broadcast_to(0, 2**30))",
        "ta.append(np.broadcast_to(0.0, 2**28))",
        "3 0",
    ]


def endless():
    nest = []
    nest.append(nest)
    return nest


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (lambda ta: ta[np.ma.array([0, 1], mask=[0, 1])], "masked"),
        (lambda ta: ta[np.ma.array([True, True], mask=[0, 1])], "masked"),
        (lambda ta: ta[[0, np.ma.array(1, mask=True)]], "masked"),
        (lambda ta: ta.gather(np.ma.array([0, 1], mask=[0, 1])), "masked"),
        (lambda ta: ta.read(np.ma.array(1, mask=True)), "one integer"),
        (lambda ta: ta.read(np.timedelta64(1)), "one integer"),
        (lambda ta: ta.gather([10**5000]), "16610 bits, which is out of range"),
        (lambda ta: ta.gather(np.uint64([2**63])), "9223372036854775808, which is out of range"),
        (lambda ta: ta.gather(endless()), "nested"),
        (lambda ta: ta.gather(None), "vector"),
        (lambda ta: ta.append(endless()), "nested"),
        (lambda ta: ta.append([[1, 2], [3]]), "rows of length 1 and of length 2"),
        (lambda ta: ta.append([[1, 2], 3]), r"parts of shape \(2,\) and \(\)"),
        (lambda ta: ta.append([[], [3]]), "rows of length 0 and of length 1"),
        (lambda ta: ta.append(10**5000), "Cannot store"),
        (lambda ta: ta.append({1: 2}), "dict"),
        (lambda ta: ta.extend(None), "NoneType"),
        (lambda ta: ta.extend(endless()), "nested"),
        (lambda ta: ta.split(endless(), [1, 0]), "nested"),
        (lambda ta: tastore.TensorArray("f4", 10**5000), "16610 bits"),
    ],
)
def test_odd_values_and_indices_are_refused(path, op, message):
    ta = tastore.create(path, "f4").unstack(np.ones((2, 2)))
    pytest.raises(tastore.InvalidArgumentError, op, ta).match(message)
    assert len(ta) == 2


def test_a_range_of_indices_may_have_any_step(path):
    ta = tastore.create(path, "i4", element_shape=[]).unstack([5, 6])
    assert ta.gather(range(1, 2, 2**70)).tolist() == ta[range(1, 2**62, 2**62)].tolist() == [6]


def test_indices_are_copied(path):
    ta, indices = tastore.create(path, "i4").unstack(range(50)), np.arange(50)
    list(ta.batches(8, indices=indices, shuffle=True, seed=0))
    assert_same(indices, np.arange(50))


def test_tensors_that_need_a_gradient_are_stored_from_anywhere_in_a_list(path):
    torch = pytest.importorskip("torch")
    tensor, ta = torch.ones(2, requires_grad=True), tastore.create(path, "i8")
    for value in [[tensor, tensor]], [1.0, tensor[0]], [[1, 1], tensor.bfloat16()]:
        assert (ta[ta.append(value)] == 1).all()
    assert [element.shape for element in ta] == [(1, 2, 2), (2,), (2, 2)]


def test_tensors_without_plain_values_are_refused(path):
    torch = pytest.importorskip("torch")
    ta = tastore.create(path, "f4").unstack(np.ones((2, 2)))
    meta = torch.ones(2, dtype=torch.int64, device="meta")
    for tensor in (
        meta,
        meta.expand(2**22, 2),
        torch.eye(2).to_sparse(),
        torch.ones(2**22).to_sparse(),
    ):
        for op in ta.append, ta.extend, ta.gather, ta.read, ta.__getitem__:
            pytest.raises(tastore.InvalidArgumentError, op, tensor)
            pytest.raises(tastore.InvalidArgumentError, op, [tensor])
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    pytest.raises(tastore.InvalidArgumentError, ta.append, jagged).match("give it to extend")
    assert len(ta) == 2


@pytest.mark.parametrize("dtype", ["str", "bytes"])
def test_text_with_a_lone_surrogate_is_refused(dtype):
    ta = tastore.TensorArray(dtype, 0, True, infer_shape=False)
    for value in ["a\ud800"], [b"a", "\udc80"], np.array(["\ud800"]), np.array(["\ud800"], object):
        for op in ta.append, ta.extend, lambda value: ta.append(value[-1]):
            pytest.raises(tastore.InvalidArgumentError, op, value).match("surrogate")


@pytest.mark.parametrize("name", ["a\ud800", "~\ud800", "a\0", "", "file://[", "file:///a%00", 5])
def test_what_is_no_path_is_refused(name):
    for op in tastore.open, tastore.delete, lambda name: tastore.create(name, "f4"):
        pytest.raises(tastore.InvalidArgumentError, op, name)


def test_a_file_url_finds_a_name_that_is_not_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9")
    tastore.create(path, "f4").close()
    assert tastore.open(path.as_uri()).path == path


def test_a_relative_path_in_a_removed_folder_is_a_storage_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    pytest.raises(tastore.TensorArrayError, tastore.open, "a")
