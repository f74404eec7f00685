"""Threads on one handle, and forks beside them."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import tastore
from tests.faults.arrays import miniature
from tests.faults.processes import Child, isolated
from tests.support import assert_all_same, assert_same


def in_threads(*tasks):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(tasks)) as pool:
            return [future.result() for future in [pool.submit(task) for task in tasks]]
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("shared", [True, False], ids=["one handle", "a handle each"])
def test_threads_append_read_and_flush_at_once(form, path, shared, long):
    tags, steps = {}, 60 if long else 24

    def work(first):
        ta = first_handle if shared else tastore.open(path, "r+")
        for tag in range(first, first + steps):
            new = [form.value(tag)] * 2
            indices = ta.extend(new) if tag % 3 == 0 else [ta.append(new[0])]
            tags.update(dict.fromkeys(indices, tag))
            assert_same(ta[indices[-1]], new[0])
            for element in ta[-5:]:
                assert_same(element, form.value(int(element[0, 0])))
            assert not len(ta.missing())
            if tag % 20 == 0:
                ta.flush()

    with miniature():
        first_handle = form.create(path)
        in_threads(*(lambda first=first: work(first) for first in range(0, 240, 60)))
        assert_all_same(first_handle, [form.value(tags[index]) for index in range(16 * steps // 3)])


def test_threads_take_each_element_once():
    ta = tastore.TensorArray("int32", 300).unstack(np.arange(300))

    def take():
        taken = []
        for index in range(300):
            with suppress(tastore.ClearedError):
                taken.append(int(ta.read(index)))
        return taken

    assert sorted(one for taken in in_threads(take, take, take) for one in taken) == [*range(300)]


def fork_at_each_call(form, path, stride):
    """Hold a thread at its nth call into any function, fork, and let both carry on."""

    def ops(ta, tag):
        assert_same(ta[ta.append(form.value(tag))], form.value(tag))
        ta.extend([form.value(tag)] * 2)
        ta.flush()
        assert_same(tastore.open(path)[0], form.value(0))

    def pause_at(position):
        def on_event(frame, event, argument):
            nonlocal position
            # A fork waits for the few lines in which a lock is opened and listed.
            callers = (frame, frame.f_back, frame.f_back.f_back)
            if event == "call" and not any(f and f.f_code.co_name == "open_lock" for f in callers):
                position -= 1
                if position == 0:
                    paused.set()
                    forked.wait()

        sys.setprofile(on_event)
        try:
            ops(tastore.open(path, "r+") if fresh else ta, 1)
        finally:
            sys.setprofile(None)
            paused.set()
        return position <= 0

    with miniature(), ThreadPoolExecutor(1) as pool:
        for forks, position in enumerate(range(1, 10**6, stride)):
            ta = form.create(path, if_exists="replace").write(0, form.value(0))
            paused, forked, fresh = threading.Event(), threading.Event(), forks % 4 == 3
            thread = pool.submit(pause_at, position)
            paused.wait()
            child = Child(ops, ta, 2)
            forked.set()
            child.result()
            was_paused = thread.result()
            assert sorted(element[0, 0] for element in ta) == [0, 1, 1, 1, 2, 2, 2]
            assert ta.verify() == []
            if not was_paused and fresh:
                return forks


def test_a_fork_while_another_thread_is_inside_an_op_leaves_both_working(form, path, long):
    assert isolated(fork_at_each_call, form, path, 11 if long else 113) > 5


def fork_after_threaded_reads(path):
    data = np.arange(2**21, dtype=np.float32).reshape(16, -1)
    ta = tastore.create(path, "float32", element_shape=data.shape[1:], compression="blosc")
    assert_same(ta.unstack(data).stack(), data)
    return Child(lambda: (ta.extend(data), np.array_equal(ta[16:], data))).result()


def test_a_child_does_not_wait_for_its_parents_worker_threads(path):
    assert isolated(fork_after_threaded_reads, path) == (range(16, 32), True)
