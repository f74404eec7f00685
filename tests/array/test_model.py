"""Random op sequences against a plain list, with single and bulk paths on the same elements."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import tastore
from tests.support import assert_all_same, assert_same, file_bytes

CLEARED = "cleared"
# Around the ends of the first shards: of 4,096 appended elements, or 16,384 slots.
INDEX = st.sampled_from([-1, 0, 1, 2, 3, 4095, 4096, 4097, 16383, 16384, 16385, 16390])
INDICES = st.lists(INDEX, min_size=1, max_size=4)
TAG = st.integers(1, 1000)


class ListModel(RuleBasedStateMachine):
    def __init__(self, form):
        super().__init__()
        self.form = form
        self.folder = Path(tempfile.mkdtemp())
        self.path = self.folder / "array"

    @initialize(
        size=st.sampled_from([0, 4, 4095, 16386]), grows=st.booleans(), clears=st.booleans()
    )
    def create(self, size, grows, clears):
        self.ta = self.form.create(self.path, size, dynamic_size=grows, clear_after_read=clears)
        self.reader = tastore.open(self.path)
        self.items = [None] * size
        self.used = set()
        self.read_holes = set()
        self.grows, self.clears = grows, clears

    def teardown(self):
        shutil.rmtree(self.folder)

    def refused(self, op, *args):
        before = file_bytes(self.path)
        with pytest.raises(tastore.InvalidArgumentError):
            op(*args)
        assert file_bytes(self.path) == before

    def in_reach(self, index):
        return index >= 0 and (self.grows or index < len(self.items))

    def writable(self, index):
        if not self.in_reach(index) or index in self.read_holes:
            return False
        return index >= len(self.items) or self.items[index] is None

    def store(self, index, value):
        self.items += [None] * (index + 1 - len(self.items))
        self.items[index] = value
        self.used.add(index)

    def has_value(self, index):
        return 0 <= index < len(self.items) and isinstance(self.items[index], np.ndarray)

    def taken(self, index):
        """What an op reads there, or None if it is refused."""
        if self.has_value(index):
            return self.items[index]
        is_hole = 0 <= index < len(self.items) and self.items[index] is None
        return np.zeros((2, 3), np.float32) if is_hole and not self.form.ragged else None

    def note_taken(self, indices):
        for index in indices:
            if self.clears:
                self.store(index, CLEARED)
            elif self.items[index] is None:
                self.read_holes.add(index)

    @rule(index=INDEX, tag=TAG)
    def write(self, index, tag):
        value = self.form.value(tag)
        if self.writable(index):
            self.ta.write(index, value)
            self.store(index, value)
        else:
            self.refused(self.ta.write, index, value)

    @rule(indices=INDICES, tag=TAG, spoiled=st.sampled_from([False, False, False, True]))
    def scatter(self, indices, tag, spoiled):
        values = [self.form.value(tag + at) for at in range(len(indices))]
        if spoiled:
            values[-1] = np.ones((2, 4), np.float32)
        if not spoiled and all(map(self.writable, indices)) and len(set(indices)) == len(indices):
            self.ta.scatter(indices, values)
            for index, value in zip(indices, values, strict=True):
                self.store(index, value)
        else:
            self.refused(self.ta.scatter, indices, values)

    @rule(count=st.integers(1, 3), tag=TAG)
    def append_or_extend(self, count, tag):
        values, size = [self.form.value(tag + at) for at in range(count)], len(self.items)
        if not self.grows:
            self.refused(self.ta.extend, values)
            self.refused(self.ta.append, values[0])
            return
        if count == 1:
            assert self.ta.append(values[0]) == size
        else:
            assert self.ta.extend(values) == range(size, size + count)
        for index, value in enumerate(values, size):
            self.store(index, value)

    @rule(index=INDEX, tag=TAG)
    def replace(self, index, tag):
        value = self.form.value(tag)
        if self.in_reach(index):
            self.ta.replace(index, value)
            self.store(index, value)
        else:
            self.refused(self.ta.replace, index, value)

    @rule(indices=INDICES)
    def clear(self, indices):
        if all(0 <= index < len(self.items) for index in indices):
            self.ta.clear(indices)
            for index in filter(self.has_value, indices):
                self.store(index, CLEARED)
        else:
            self.refused(self.ta.clear, indices)

    @rule(index=INDEX)
    def read(self, index):
        if (expected := self.taken(index)) is None:
            self.refused(self.ta.read, index)
        else:
            assert_same(self.ta.read(index), expected)
            self.note_taken([index])

    @rule(indices=INDICES)
    def gather(self, indices):
        values = [self.taken(index) for index in indices]
        if (
            any(value is None for value in values)
            or len({value.shape for value in values}) > 1
            or (self.clears and len(set(indices)) < len(indices))
        ):
            self.refused(self.ta.gather, indices)
        else:
            assert_same(self.ta.gather(indices), np.stack(values))
            self.note_taken(indices)

    @rule()
    def flush(self):
        self.ta.flush()
        stock = zarr.open_array(self.path, mode="r")
        assert stock.shape[0] == len(self.items)
        for index in self.used:
            value = self.items[index] if self.has_value(index) else None
            if self.form.ragged:
                assert stock[index : index + 1][0] == (b"" if value is None else value.tobytes())
            else:
                assert_same(stock[index], np.zeros((2, 3), np.float32) if value is None else value)

    @rule(closing=st.booleans())
    def reopen(self, closing):
        if closing:
            self.ta.close()
        self.ta = tastore.open(self.path, "r+")
        self.read_holes.clear()

    @invariant()
    def every_handle_sees_the_list(self):
        written = sorted(filter(self.has_value, self.used))
        for handle in self.ta, self.reader:
            assert len(handle) == len(self.items)
            assert_all_same(handle[written], [self.items[index] for index in written])
            for index in self.used:
                if self.has_value(index):
                    assert_same(handle[index], self.items[index])
                else:
                    pytest.raises(tastore.ClearedError, handle.__getitem__, index)
        unwritten = np.delete(np.arange(len(self.items)), sorted(self.used))
        assert np.array_equal(self.reader.missing(), unwritten)


def test_an_array_behaves_like_a_list_and_a_refused_op_changes_no_byte(form, long):
    limits = settings(max_examples=400 if long else 15, stateful_step_count=30)
    run_state_machine_as_test(lambda: ListModel(form), settings=limits)
