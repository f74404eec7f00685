"""What the tests of object storage share."""

import numpy as np
import pytest

import tastore

pytest.importorskip("obstore")  # Here, so that all these tests give one line when skipped.

ROOT_FILES = {"attrs.arrow", "log", "zarr.json"}


def local(values, **options):
    values = np.asarray(values)
    return tastore.TensorArray(
        values.dtype, len(values), clear_after_read=False, **options
    ).unstack(values)


@pytest.fixture
def small_shards(monkeypatch):
    """Put 8 elements in a shard, in this process."""
    for name in ("_MAX_SLOTTED_PER_SHARD", "_MAX_APPENDED_PER_SHARD"):
        monkeypatch.setattr(f"tastore._format.geometry.{name}", 8)


def ragged(count, start=0):
    """Scalars, 4096 to a shard unless `small_shards` is in use."""
    return local(np.arange(start, start + count), infer_shape=False)


def assert_storage_error(action, match="object store failed"):
    with pytest.raises(tastore.TensorArrayError, match=match) as caught:
        action()
    assert isinstance(caught.value, OSError)
    assert not isinstance(caught.value, tastore.CorruptionError | FileNotFoundError)
    return caught.value
