"""TensorFlow and the stand-in. The tests here take both from this file, and so skip as one."""

import pytest

tf = pytest.importorskip("tensorflow")

from tastore.tensorflow import TensorArray, _internals, scope  # noqa: E402

__all__ = ["TensorArray", "_internals", "scope", "tf"]
