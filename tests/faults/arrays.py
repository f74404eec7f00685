"""The arrays that faults are aimed at, and how their state is observed."""

import functools
import shutil
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import zarr

import tastore
from tastore._format import geometry
from tastore._platform import system

WIDTH = 300  # Makes a value span several sectors.
PER_SHARD = 8


@contextmanager
def miniature():
    """Make shards so small that a few elements fill several, and skip the wait for the disk."""
    with ExitStack() as patches:
        for name in ("_MAX_SLOTTED_PER_SHARD", "_MAX_APPENDED_PER_SHARD"):
            patches.enter_context(mock.patch.object(geometry, name, PER_SHARD))
        patches.enter_context(mock.patch.object(geometry, "_CHUNK_BYTES", 8192))
        for name in ("sync", "start_sync"):
            patches.enter_context(mock.patch.object(system, name, lambda *args: None))
        yield


def create(form, path, size=None, **options):
    shape = (None if form.ragged else 2, WIDTH)
    return tastore.create(
        path, "float32", size, element_shape=shape, compression=form.compression, **options
    )


@functools.lru_cache(1024)
def value(form, tag, like=None):
    """Whole numbers, so that sums are exact. The first is `tag`, and `like` sets the shape."""
    length = 1 + (tag if like is None else like) % 3 if form.ragged else 2
    numbers = np.arange(length * WIDTH) ** 2 * (2 * tag + 1) % 4093
    return (tag + numbers).astype(np.float32).reshape(length, WIDTH)


def values(form, tags):
    return [value(form, tag) for tag in tags]


def tag_of(form, element):
    """Return the tag of an element, which must be whole."""
    tag = int(element.flat[0])
    assert np.array_equal(element, value(form, tag)), f"The element tagged {tag} is torn."
    return tag


def populate(form, path, gradient=False, flushed=False, **options):
    """Make 12 elements in two shards, with a hole at 2 and a cleared one at 3.

    Unless `flushed`, some of them are only in the log.
    """
    ta = create(form, path, attrs={"step": 0}, **options)
    ta.scatter([0, 1, 3, 4, 5, 8], values(form, [0, 1, 3, 4, 5, 8]))
    ta.clear(3).flush()
    ta.scatter([6, 7, 9, 10], values(form, [6, 7, 9, 10]))
    ta.append(value(form, 11))
    ta.replace(4, value(form, 40, like=4))
    if gradient:
        ta.grad("loss").scatter([0, 8], values(form, [0, 8])).flush()
        ta.grad("loss").scatter([1, 8], values(form, [1, 8]))
    if flushed:
        ta.flush()
    return ta


class Element(NamedTuple):
    state: str
    shape: tuple | None
    data: bytes | None

    def __repr__(self):
        first = np.frombuffer(self.data, np.float32)[:1].tolist() if self.data else ""
        return f"{self.state}{first}"


def written(array):
    return Element("written", array.shape, array.tobytes())


def elements_of(ta):
    table = ta.index()
    states, shapes = table["state"].to_pylist(), table["shape"].to_pylist()
    return tuple(
        written(ta[index]) if state == "written" else Element(state, shape and tuple(shape), None)
        for index, (state, shape) in enumerate(zip(states, shapes, strict=True))
    )


def state_of(ta):
    """All that a handle shows, in parts that each change as a whole."""
    sources = ta.grad_sources()
    state = {"array": (elements_of(ta), ta.element_shape, sources), "attrs": dict(ta.attrs)}
    return state | {f"grad {source}": elements_of(ta.grad(source)) for source in sources}


def state_at(path):
    """What a new read-only handle shows: nothing, if there is no array."""
    return state_of(tastore.open(path)) if path.exists() else {}


def check_stock_zarr(path, elements):
    stored = zarr.open_array(path, mode="r")[...]
    assert len(stored) == len(elements)
    for index, (element, found) in enumerate(zip(elements, stored, strict=True)):
        if element.data is not None:
            found = found if isinstance(found, bytes) else found.tobytes()
            assert found == element.data, f"Stock Zarr misreads element {index}."


def check_work_goes_on(form, ta, with_zarr=False):
    """Write, flush and reopen: nothing else may change, and no damage may show."""
    expected = list(elements_of(ta))
    new = value(form, 999)
    if ta.dynamic_size:
        assert ta.append(new) == len(expected)
        expected.append(written(new))
    if expected:
        ta.replace(0, new)
        expected[0] = written(new)
    ta.flush()
    reopened = tastore.open(ta.path)
    assert list(elements_of(reopened)) == expected, "Writing on changed other elements."
    assert reopened.verify() == []
    if with_zarr:
        check_stock_zarr(ta.path, expected)


def fresh_copy(template, place):
    """Make the folder `place` a copy of `template`, and return the path of its array."""
    shutil.rmtree(place, ignore_errors=True)
    shutil.copytree(template, place, copy_function=shutil.copyfile)
    return place / "array"
