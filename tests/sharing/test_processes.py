"""Several processes on one array, with no locking in their code."""

import multiprocessing
import pickle
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest

import tastore
from tastore._engine import log
from tests.faults.processes import Child, die, isolated, together
from tests.support import FORMS, assert_all_same, assert_same, disk_bytes, file_bytes, run_python

FORK = multiprocessing.get_context("fork")


def append_250(rank, ta, form):
    return {ta.append(form.value(tag)): tag for tag in range(250 * rank, 250 * (rank + 1))}


def share_one_handle(form, path):
    return together(4, append_250, form.create(path), form)


def test_processes_that_share_a_handle_get_the_indices_they_appended_at(form, path):
    tags = {k: v for part in isolated(share_one_handle, form, path) for k, v in part.items()}
    assert sorted(tags) == sorted(tags.values()) == list(range(1000))
    assert_all_same(tastore.open(path), [form.value(tags[index]) for index in range(1000)])


def extend_often(rank, ta, form):
    tags = range(10, 13) if rank else range(20, 25)
    return [(ta.extend([form.value(tag) for tag in tags]), tags) for _ in range(40)]


def test_concurrent_extends_get_disjoint_consecutive_ranges(form, path):
    ta = form.create(path)
    extents = [one for part in isolated(together, 2, extend_often, ta, form) for one in part]
    assert sorted(index for indices, _ in extents for index in indices) == list(range(320))
    for indices, tags in extents:
        assert_all_same(ta[indices], [form.value(tag) for tag in tags])


def race_for_each_index(form, ta):
    barrier = FORK.Barrier(2)

    def race(rank):
        won = []
        for index in range(len(ta)):
            barrier.wait()
            with suppress(tastore.AlreadyWrittenError):
                ta.write(index, form.value(rank))
                won.append(index)
        return won

    return together(2, race)


def test_of_two_racing_writes_one_wins_and_the_other_raises(form, path):
    ta = form.create(path, 200)
    wins = isolated(race_for_each_index, form, ta)
    assert sorted(wins[0] + wins[1]) == list(range(200))
    assert_all_same(ta, [form.value(int(index in wins[1])) for index in range(200)])


def die_holding_the_lock(ta):
    def hold():
        # A child that outlives the holder must not keep its lock alive.
        ta._handle.store.change(lambda snapshot: (Child(release.wait), die()))

    release = FORK.Event()
    Child(hold).result(killed=True)
    try:
        ta.flush()
    finally:
        release.set()


def test_a_killed_lock_holder_blocks_nobody_and_changes_no_byte(form, path):
    ta = form.create(path)
    ta.append(form.value(1))
    ta.flush()
    before = file_bytes(path)
    isolated(die_holding_the_lock, ta)
    with pytest.raises(FileExistsError):
        form.create(path)
    assert_same(tastore.open(path, "r+")[0], form.value(1))
    assert file_bytes(path) == before
    assert list(path.parent.iterdir()) == [path]


def add_ones(rank, ta):
    gradient, one = ta.grad("loss"), np.ones((2, 3), np.float32)
    for step in range(40):
        gradient.write(0, one)
        gradient.scatter([1, 2, 1], [one, one * rank, one])
        if step % 16 == rank:
            gradient.flush()


def test_gradient_sums_from_several_processes_count_once_each(form, path):
    ta = form.create(path).unstack(np.zeros((3, 2, 3), np.float32))
    isolated(together, 4, add_ones, ta)
    assert ta.grad_sources() == ["loss"]
    assert_all_same(ta.grad("loss"), [np.full((2, 3), n, np.float32) for n in (160, 320, 240)])


def make_and_drop_gradients(rank, ta):
    for _ in range(8):
        with suppress(FileNotFoundError):  # Dropped between the two calls.
            ta.grad("shared").write(0, [1.0])
        with suppress(tastore.InvalidArgumentError):
            ta.drop_grad("shared")
        ta.grad(f"own {rank}").write(0, [1.0])


def test_gradients_can_be_made_and_dropped_concurrently(path):
    ta = tastore.create(path, "float32", element_shape=(1,)).write(0, [0])
    isolated(together, 3, make_and_drop_gradients, ta)
    assert {name: ta.grad(name)[0].item() for name in ta.grad_sources()} == {
        f"own {rank}": 8 for rank in range(3)
    }
    assert len(list((path / "grad").iterdir())) == 3


def set_attrs(rank, ta):
    for step in range(5):
        ta.attrs[f"{rank}/{step}"] = step


def test_concurrent_attrs_are_all_kept(path):
    ta = tastore.create(path, "int8")
    isolated(together, 3, set_attrs, ta)
    assert dict(ta.attrs) == {f"{rank}/{step}": step for rank in range(3) for step in range(5)}


def change_beside_readers(form, ta):
    """Step n replaces element 0 by value n, then scatters value n to three new elements."""
    steps = 120

    def write():
        for step in range(1, steps + 1):
            ta.replace(0, form.value(step))
            size = len(ta)
            ta.scatter([size + 2, size, size + 1], [form.value(step)] * 3)

    def flush():
        while len(ta) <= 3 * steps:
            ta.flush()

    def read():
        reader, latest = tastore.open(ta.path), 0
        while latest < steps:
            first, *rest = reader[:]
            step = int(first.flat[0])
            assert step >= latest and len(rest) in (3 * step, 3 * step - 3)
            assert_same(first, form.value(step))
            assert_all_same(rest[-3:], [form.value(len(rest) // 3)] * min(3, len(rest)))
            for found in (reader[0], reader.read(0), reader[0, :]):
                latest = int(found.flat[0])
                assert latest >= step
                assert_same(found, form.value(latest))
            assert reader.verify() == []

    together(4, lambda rank: (write, flush, read, read)[rank]())


def test_readers_see_whole_ops_and_old_or_new_values_while_flushes_run(form, path):
    ta = form.create(path).write(0, form.value(0))
    isolated(change_beside_readers, form, ta)
    assert len(ta) == 361


ELEMENT_BYTES = 2**18


def payload(index):
    return np.random.default_rng(index).integers(0, 256, ELEMENT_BYTES, np.uint8)


def serve_queue(ta, total, backlog):
    room = FORK.Semaphore(8)

    def produce():
        peak = 0
        for index in range(total):
            room.acquire()
            ta.append(payload(index))
            with suppress(FileNotFoundError):  # A consumer's flush renames files.
                peak = max(peak, disk_bytes(ta.path))
        return peak

    def consume():
        taken = []
        for index in range(total):
            ta.wait(index)
            with suppress(tastore.ClearedError):
                assert_same(ta.read(index), payload(index))
                taken.append(index)
                room.release()
        return taken

    with mock.patch.object(log, "FLUSH_BACKLOG", backlog):
        return together(4, lambda rank: consume() if rank else produce())


def test_a_queue_gives_each_element_to_one_consumer_and_its_space_back(form, path, long):
    total, backlog = (256, log.FLUSH_BACKLOG) if long else (64, log.FLUSH_BACKLOG // 8)
    shape = None if form.ragged else (ELEMENT_BYTES,)
    ta = tastore.create(
        path, "uint8", element_shape=shape, compression=form.compression, clear_after_read=True
    )
    peak, *taken = isolated(serve_queue, ta, total, backlog)
    assert sorted(index for part in taken for index in part) == list(range(total))
    assert 0 < peak < 0.7 * total * ELEMENT_BYTES
    ta.flush()
    assert disk_bytes(path) < 2 * ELEMENT_BYTES


def test_a_spawned_process_writes_through_pickled_handles(form, path):
    stored, temporary = form.create(path, 1), tastore.TensorArray("int32", 1)
    handles = stored, temporary, form.create(path.with_name("b")).write(0, form.value(1)).grad("g")
    isolated(write_first, handles, [form.value(5), 7, form.value(5)])
    assert_same(stored[0], form.value(5))
    assert temporary.read(0) == 7
    assert_same(handles[2][0], form.value(5))


def write_first(handles, values):
    for ta, value in zip(handles, values, strict=True):
        with ta:
            ta.write(0, value)


def test_a_handle_to_a_million_elements_pickles_small_and_keeps_its_mode(path):
    tastore.create(path, "int8", element_shape=()).unstack(np.ones(10**6, np.int8)).close()
    pickled = pickle.dumps(tastore.open(path))
    assert len(pickled) < 1000
    ta = pickle.loads(pickled)
    assert (len(ta), ta[999_999]) == (10**6, 1)
    with pytest.raises(PermissionError, match="read-only"):
        ta.append(1)


def test_a_forked_child_does_not_remove_its_parents_temporary_array():
    printed = run_python("""
        import os, sys, tastore
        ta = tastore.TensorArray("int32", 2)
        for index in range(2):
            if os.fork() == 0:
                ta.write(index, 5)
                if index:
                    ta.close()
                sys.exit()
            os.wait()
        print(ta.stack())
    """)
    assert printed == "[5 5]\n"


def test_a_handle_follows_a_log_that_outgrows_its_map(path):
    writer = tastore.create(path, "uint8", element_shape=(2**20,)).write(0, np.zeros(2**20, "u1"))
    gradient = writer.grad("g").write(0, np.ones(2**20, "u1"))
    reader = tastore.open(path).grad("g")
    with open(gradient.path / "log", "r+b") as file:
        file.truncate(20 * 2**20)  # As a large op leaves it when it fails.
    for step in range(2, 13):
        gradient.write(0, np.ones(2**20, "u1"))
        assert reader[0][0] == step


def test_wait_returns_once_another_process_has_written(path):
    ta = FORMS["ragged"].create(path)
    with pytest.raises(TimeoutError, match=r"Index 1 of .* within 0.01 seconds"):
        ta.wait(1, timeout=0.01)
    assert isolated(together, 2, wait_or_write, ta) == [2.0, None]
    ta.wait(1, timeout=0)
    with pytest.raises(TimeoutError):
        ta.wait(0, timeout=0)


def wait_or_write(rank, ta):
    if rank:
        ta.write(1, FORMS["ragged"].value(2))
        return None
    tastore.open(ta.path).wait(1)
    return float(ta[1][0, 0])


def test_wait_refuses_an_index_that_can_never_be_written(path):
    ta = tastore.create(path, "int8", 2)
    for index in (-1, 2):
        with pytest.raises(tastore.OutOfRangeError):
            ta.wait(index)
