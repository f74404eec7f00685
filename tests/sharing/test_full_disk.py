"""A real disk that is full can be read, and emptied again."""

import errno
import os
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import zarr

import tastore
from tastore import records
from tests.faults.processes import isolated


def free_bytes(disk):
    status = os.statvfs(disk)
    return status.f_bavail * status.f_frsize


def fill_up(disk):
    with suppress(OSError), open(disk / "filler", "ab", 0) as file:
        while True:
            file.write(bytes(4096))


def append_until_full(kind, store):
    with pytest.raises(tastore.TensorArrayError) as caught:
        while True:
            store.append(kind.item(len(store)))
    assert caught.value.errno == errno.ENOSPC


def drain_a_queue(kind, disk):
    queue = kind.create(disk / "queue", **{} if kind.is_records else {"clear_after_read": True})
    append_until_full(kind, queue)
    fill_up(disk)
    consumer = kind.open(disk / "queue", "r+")
    for index in range(len(queue)):
        assert kind.tag_of(consumer[index] if kind.is_records else consumer.read(index)) == index
        if kind.is_records:
            consumer.clear([index])
    consumer.flush()
    assert free_bytes(disk) > 3 * 2**20
    assert kind.tag_of(queue[queue.append(kind.item(5))]) == 5


def test_a_queue_that_has_filled_its_disk_can_be_drained(kind, small_disk):
    width = 2048 if "zstd" in kind.name else 256  # So that about as many elements fit.
    isolated(drain_a_queue, replace(kind, width=width), small_disk)


def appended_steps(disk, count, gap=0):
    """Most of these values wait in the log. Return the records and their indices."""
    ds = records.create(disk / "steps", {"step": "int64", "pixels": records.Field("uint8", [1000])})
    for step in range(count):
        record = {"step": step, "pixels": np.full(1000, step % 251, np.uint8)}
        if gap and step % 2 == 0:
            ds.write((step + 2) * gap - 1, record)
        else:
            ds.append(record)
    fill_up(disk)
    return ds, ds.written()


def flush_what_waits_in_the_log(disk, count, gap):
    ds, indices = appended_steps(disk, count, gap)
    ds.close()
    pixels = zarr.open(disk / "steps", mode="r")["pixels"]
    assert pixels.oindex[indices, -1].tolist() == [step % 251 for step in range(count)]


@pytest.mark.parametrize(("count", "gap"), [(1200, 0), (100, 512)])
def test_small_appended_records_can_be_flushed_on_a_disk_that_others_filled(small_disk, count, gap):
    isolated(flush_what_waits_in_the_log, small_disk, count, gap)


def replace_on_a_full_disk(disk, count):
    ds, _ = appended_steps(disk, 1200)
    batch = {"step": np.arange(count), "pixels": np.zeros((count, 1000), np.uint8)}
    with suppress(OSError):
        ds.scatter(range(count), batch, replace=True)
    ds.clear(range(1200)).close()
    assert free_bytes(disk) > 2**20


@pytest.mark.parametrize("count", [300, 700, 900, 1000, 1100])
def test_a_long_op_does_not_use_up_the_room_for_clearing(small_disk, count):
    isolated(replace_on_a_full_disk, small_disk, count)


def use_a_closed_store(kind, disk):
    indices = [*range(100), 16383, 21000]
    with kind.create(disk / "store", 40000) as store:
        store.scatter(indices, kind.items(indices))
    fill_up(disk)
    store = kind.open(disk / "store", "r+")
    for _ in range(40):  # Often enough that the files get mapped.
        assert kind.tags_of(store[indices]) == indices
    assert store.verify() == []
    store.clear(indices).close()
    assert free_bytes(disk) > 0
    assert not len(kind.open(disk / "store").written())


def test_a_store_on_a_disk_that_others_filled_can_be_read_and_cleared(kind, small_disk):
    isolated(use_a_closed_store, replace(kind, width=64), small_disk)


@pytest.mark.parametrize("op", ["replace", "append", "generator", "scatter", "copy", "compact"])
def test_an_op_that_does_not_fit_gives_its_space_back(kind, small_disk, op):
    path, rows = small_disk / "store", np.random.default_rng(0).integers(2**62, size=(2, 220_000))
    kind = replace(kind, width=rows.shape[1])
    item = {"tag": 0, "rows": rows} if kind.is_records else rows
    store = kind.create(path)
    store.append(item)
    store.flush()
    before = free_bytes(small_disk)
    with pytest.raises(OSError, match="No space"):
        {
            "replace": lambda: store.replace(0, item),
            "append": lambda: store.append(item),
            "generator": lambda: store.extend(item for _ in range(4)),
            "scatter": lambda: store.write(30_000, item),
            "copy": lambda: tastore.copy(path, small_disk / "copy"),
            "compact": lambda: tastore.copy(path, path, if_exists="replace"),
        }[op]()
    assert free_bytes(small_disk) > before - 2**19
    assert (len(store), store.verify()) == (1, [])


@pytest.mark.parametrize("has_notes", [False, True])
def test_delete_needs_no_room(kind, small_disk, has_notes):
    kind.filled(small_disk / "store", [1, 2]).close()
    if has_notes:
        (small_disk / "store" / "notes.txt").touch()
    fill_up(small_disk)
    tastore.delete(small_disk / "store")
    assert free_bytes(small_disk) > 0


def test_gradients_can_be_taken_and_dropped(form, small_disk):
    ta = form.create(small_disk / "array").unstack([form.value(1)])
    ta.grad("loss").write(0, form.value(1))
    fill_up(small_disk)
    assert ta.take_grad("loss")[0].tolist() == [0]
    ta.drop_grad("loss")
    assert (ta.grad_sources(), free_bytes(small_disk) > 0) == ([], True)
