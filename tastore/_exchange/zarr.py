"""An array as stock Zarr sees it."""

from typing import Any

import zarr

from tastore._array.tensor_array import TensorArray


def to_zarr(ta: TensorArray) -> "zarr.Array[Any]":
    ta.flush()
    return zarr.open_array(ta.path, mode="r")
