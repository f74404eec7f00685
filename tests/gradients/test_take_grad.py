"""Taking the sums out of a gradient array, and what a table that is trained so costs."""

import numpy as np
import pytest

import tastore
from tastore._engine import log
from tests.support import assert_all_same, assert_same, file_bytes, run_forked


@pytest.fixture
def table(form, path):
    with form.create(path) as ta:
        ta.extend([form.value(tag) for tag in range(6)])
        yield ta


def add(table, form, tags):
    table.grad("loss").scatter(tags, [form.value(tag) for tag in tags])


def assert_takes(table, form, counts):
    indices, sums = table.take_grad("loss")
    assert_same(indices, np.array(sorted(counts), np.int64))
    assert isinstance(sums, list) == form.ragged
    assert_all_same(sums, [counts[tag] * form.value(tag) for tag in sorted(counts)])


def test_sums_are_taken_once_and_start_again_from_zero(table, form):
    add(table, form, [4, 1, 4])
    add(table, form, [4])
    table.grad("other").write(2, form.value(2))
    assert_takes(table, form, {1: 1, 4: 3})
    assert_takes(table, form, {})
    assert_all_same(table.grad("loss"), [0 * form.value(tag) for tag in range(6)])
    add(table, form, [4, 0])
    assert_takes(table, form, {0: 1, 4: 1})
    assert table.grad("other").written().tolist() == [2]
    assert_all_same(table, [form.value(tag) for tag in range(6)])


@pytest.mark.parametrize("flushes", [1, 2, 10])
def test_sums_are_found_across_flushes(table, form, flushes):
    add(table, form, [5])
    assert_takes(table, form, {5: 1})
    add(table, form, [0])
    for _ in range(flushes):
        table.flush()
        add(table, form, [3])
    add(table, form, [5])
    assert_takes(table, form, {0: 1, 3: flushes, 5: 1})
    table.flush()
    assert_takes(table, form, {})
    assert table.verify() == []


def test_reading_a_sum_neither_hides_it_nor_blocks_the_next(table, form):
    add(table, form, [1, 2])
    table.grad("loss").gather([1])
    table.grad("loss").read(3)
    assert_takes(table, form, {1: 1, 2: 1})
    add(table, form, [1, 3])
    assert_takes(table, form, {1: 1, 3: 1})


def test_a_temporary_array_gives_the_sums_that_reads_have_left():
    with tastore.TensorArray("float32", 3).unstack([1, 2, 3]) as ta:
        ta.grad("loss").scatter([0, 2], [5, 7]).read(0)
        for _ in range(2):
            assert [part.tolist() for part in ta.take_grad("loss")] == [[2], [7]]
            ta.grad("loss").write(2, 7)


def test_a_gradient_that_was_made_anew_is_taken_whole(table, form):
    add(table, form, [1])
    assert_takes(table, form, {1: 1})
    with tastore.open(table.path, "r+") as other:
        other.drop_grad("loss")
        add(other, form, [2])
    assert_takes(table, form, {2: 1})


def test_taking_needs_the_source_and_a_writable_handle(table, form):
    with pytest.raises(tastore.InvalidArgumentError, match="no gradient for source 'loss'"):
        table.take_grad("loss")
    add(table, form, [1])
    with pytest.raises(tastore.InvalidArgumentError, match="read-only"):
        tastore.open(table.path).take_grad("loss")
    assert_takes(table, form, {1: 1})


def test_two_processes_that_add_and_take_get_each_term_once(path):
    code = """
        import multiprocessing, sys, numpy as np, tastore
        fork = multiprocessing.get_context("fork")
        start = fork.Barrier(2)
        def add_and_take(_):
            table, total = tastore.open(sys.argv[1], "r+"), np.zeros(8, int)
            start.wait()
            for step in range(200):
                table.grad("loss").scatter([step % 8, (step + 3) % 8], [1, 1])
                if step % 50 == 0:
                    table.flush()
                indices, sums = table.take_grad("loss")
                total[indices] += sums.astype(int)
            return total
        with fork.Pool(2) as pool:
            print(sum(pool.map(add_and_take, range(2))).tolist())
    """
    with tastore.create(path, "float32", element_shape=[]) as table:
        table.extend(np.zeros(8))
    assert run_forked(code, path) == f"{[100] * 8}\n"


def test_taking_and_dropping_leave_the_flushed_files_alone(table, form):
    def flushed():
        files = file_bytes(table.path).items()
        return {name: data for name, data in files if name.startswith(("index", "zarr"))}

    table.flush()
    before = flushed()
    for _ in range(2):
        table.replace(0, form.value(4))
        add(table, form, [1])
        assert_takes(table, form, {1: 1})
        table.drop_grad("loss")
    assert flushed() == before != {}
    assert tastore.open(table.path).grad_sources() == []


def test_scattered_updates_are_flushed_less_often_and_land_between_their_neighbours(
    path, monkeypatch
):
    rng = np.random.default_rng(0)
    expected = rng.random((40_000, 4), np.float32)
    with tastore.create(path, "float32", element_shape=[4]) as table:
        table.extend(expected)
        table.flush()
        monkeypatch.setattr(log, "FLUSH_BACKLOG", 2**16)
        logs = [(path / "log").stat().st_ino]
        for _ in range(40):  # Of over 2**14 of backlog each.
            rows = rng.choice(len(expected), 100, replace=False)
            expected[rows] += 1
            table.scatter(rows, table[rows] + 1, replace=True)
            logs.append((path / "log").stat().st_ino)
        assert np.count_nonzero(np.diff(logs)) == 1
        assert_same(table.to_zarr()[:], expected)
        assert table.verify() == []
