"""A disk that is full, fails, or must not be written."""

import errno
import os
import resource
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import tastore
from tastore._platform import system
from tests.faults.injection import Fault, calls_of, intercepted
from tests.faults.processes import Child, isolated
from tests.support import assert_all_same, assert_same, disk_bytes, file_bytes


@contextmanager
def files_limited_to(nbytes):
    """The system itself then cuts a write short, and fails the next, as on a full disk."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def fill_the_disk(form, path):
    data = np.random.default_rng(0).integers(0, 256, (40, 2**15), np.uint8)
    shape = None if form.ragged else data.shape[1:]
    ta = tastore.create(path, "uint8", element_shape=shape, compression=form.compression)
    ta.extend(data[:4])
    used = disk_bytes(path)
    with files_limited_to(2**20 + 1000):
        with pytest.raises(OSError, match=str(path)) as caught:
            ta.extend(data[4:])
        assert caught.value.errno == errno.EFBIG
        assert isinstance(caught.value, tastore.TensorArrayError)
        assert_all_same(tastore.open(path), data[:4])
        assert disk_bytes(path) <= used + 2**14, "The failed op kept its space."
    with files_limited_to(0):
        for op in (ta.flush, lambda: ta.clear(0), lambda: ta.replace(0, data[9])):
            with pytest.raises(OSError):
                op()
        with pytest.raises(OSError):
            form.create(path.with_name("other"))
        assert_all_same(ta, data[:4])
    assert ta.extend(data[4:]) == range(4, 40)
    ta.close()
    assert_all_same(tastore.open(path), data)


def test_a_full_disk_raises_and_keeps_earlier_commits_and_a_retry_works(form, path):
    isolated(fill_the_disk, form, path)
    assert tastore.open(path).verify() == []
    assert list(path.parent.iterdir()) == [path]


def test_a_flush_after_a_failed_sync_writes_the_values_again(form, path):
    ta = form.create(path).write(0, form.value(0))
    with pytest.raises(OSError, match="Input/output"), intercepted(Fault("EIO", 0), ["sync"]):
        ta.flush()
    calls = calls_of(tastore.open(path, "r+").flush)
    assert calls.index("write_at") < calls.index("sync")
    assert ta.verify() == []


def test_a_close_that_fails_to_flush_closes_and_keeps_what_was_committed(form, path):
    ta = form.create(path).write(0, form.value(0))
    with pytest.raises(OSError, match="Input/output"), intercepted(Fault("EIO", 0), ["sync"]):
        ta.close()
    with pytest.raises(tastore.InvalidArgumentError, match="closed"):
        len(ta)
    ta.close()
    assert_same(tastore.open(path)[0], form.value(0))


def look_at_everything(path):
    with tastore.open(path) as ta:
        ta.gather([0, 0], element_shape=(2, 3))
        ta.wait(0)
        seen = ta.read(0), ta.view(0), ta.concat()[:2], ta.grad("loss").read(0), next(iter(ta))
        assert (ta.verify(), len(ta.missing()), dict(ta.attrs)) == ([], 0, {})
        return [np.array(one) for one in seen]


def unflushed_queue(form, path):
    ta = form.create(path, clear_after_read=True).write(0, form.value(1))
    ta.grad("loss").write(0, form.value(1))
    ta.replace(0, form.value(1))


def test_a_read_only_handle_changes_no_file(form, path):
    unflushed_queue(form, path)
    files = file_bytes(path)
    stamps = {entry: entry.stat().st_mtime_ns for entry in [path, *path.rglob("*")]}
    assert calls_of(lambda: look_at_everything(path)) == []
    assert file_bytes(path) == files
    assert {entry: entry.stat().st_mtime_ns for entry in stamps} == stamps


def without_write_permission(path):
    def as_a_stranger():
        look_at_everything(path)  # Loads the modules, which a stranger may be unable to read.
        if os.getuid() == 0:  # Permissions do not bind root.
            os.setuid(65534)
        with pytest.raises(PermissionError) as caught:
            tastore.open(path, "r+")
        assert isinstance(caught.value, tastore.TensorArrayError)
        return look_at_everything(path)

    return Child(as_a_stranger).result()


def test_reading_needs_no_write_permission(form):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Others cannot enter pytest's own.
        path = Path(folder, "array")
        unflushed_queue(form, path)
        for entry in [*path.parent.rglob("*"), path.parent]:
            entry.chmod(0o555)
        assert_all_same(isolated(without_write_permission, path), [form.value(1)] * 5)


def test_a_flush_syncs_what_the_maker_of_an_array_or_a_gradient_could_not(path, monkeypatch):
    synced, failing = [], set()
    sync = system.sync

    def sync_or_fail(file, *args):
        if file.path in failing:
            raise OSError(errno.EIO, "injected")
        synced.append(file.path)
        sync(file, *args)

    monkeypatch.setattr(system, "sync", sync_or_fail)
    failing.add(str(path.parent))
    pytest.raises(OSError, tastore.create, path, "float32", 1)
    failing.clear()
    tastore.create(path, "float32", 1, if_exists="open").write(0, 1).close()
    assert str(path.parent) in synced

    failing.add(str(path / "log"))
    pytest.raises(OSError, tastore.open(path, "r+").grad, "loss")
    failing.clear()
    synced.clear()
    tastore.open(path, "r+").grad("loss")
    assert str(path / "log") in synced
