"""Turning what users pass into C-ordered arrays of one dtype, without losing more than rounding."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from tastore._model.dtypes import SMALL_FLOATS, Array, DType, dtype_name, is_small_float, is_text
from tastore._model.errors import DTypeError, ShapeError, TensorArrayError
from tastore._model.limits import MAX_ELEMENT_BYTES


def to_numpy(value: Any) -> Array:
    """Return any array-like as an array of its own dtype."""
    torch = sys.modules.get("torch")
    if torch is not None:
        if isinstance(value, torch.Tensor):
            tensor = value.detach().cpu().resolve_conj().resolve_neg()
            small = SMALL_FLOATS.get(str(tensor.dtype).removeprefix("torch."))
            if small is None:
                return np.asarray(tensor.numpy())
            bits = tensor.view(torch.int16 if small.itemsize == 2 else torch.int8)
            return np.asarray(bits.numpy()).view(small)
        if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
            value = [to_numpy(item) for item in value]
    if np.ma.is_masked(value):
        raise ValueError("it has masked entries; fill them first")
    return np.asarray(value)


def convert(value: Any, dtype: DType, where: str) -> Array:
    """Return `value` as a C-ordered array of `dtype`, which may share its memory."""
    # Text has to be looked at even when its dtype is right: an object array holds anything.
    is_ready = type(value) is np.ndarray and value.dtype is dtype and not dtype.hasobject
    if is_ready and value.flags.c_contiguous:
        return value  # type: ignore[no-any-return]
    # Before the copy, which a huge broadcast value would not survive.
    check_element_bytes(getattr(value, "shape", ()), dtype, where)
    try:
        with np.errstate(all="ignore"):
            return np.asarray(_cast(value, dtype), order="C")
    except TensorArrayError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise DTypeError(
            f"Cannot store this value in {where}, whose dtype is {dtype_name(dtype)}: {error}."
        ) from None


def check_element_bytes(shape: Iterable[int], dtype: DType, where: str) -> None:
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > MAX_ELEMENT_BYTES:
        raise ShapeError(
            f"An element of shape {tuple(shape)} takes {nbytes} bytes, but the limit for {where} "
            f"is {MAX_ELEMENT_BYTES}. Split it into several elements."
        )


def _cast(value: Any, dtype: DType) -> Array:
    if is_text(dtype):
        return _to_text(value, dtype)
    array = to_numpy(value)
    if array.dtype == dtype:
        return array
    if array.size == 0:
        return np.empty(array.shape, dtype)
    if dtype.kind in "mM":
        return _to_time(array, dtype)
    if dtype.kind in "iu" and array.dtype.kind == "f" and isinstance(value, list | tuple):
        # NumPy reads [2**64 - 1, 0] as floats, which drops the low bits.
        exact = np.array(value, object)
        if all(isinstance(item, int | float | np.number) for item in exact.flat):
            array = exact
    return _to_number(array, dtype)


def _to_text(value: Any, dtype: DType) -> Array:
    # Through objects, since NumPy's fixed-width strings drop trailing NULs.
    if isinstance(value, bytearray | memoryview):
        value = bytes(value)
    items = np.asarray(value).astype(object) if hasattr(value, "shape") else np.array(value, object)
    result = np.empty(items.size, dtype)
    for position, item in enumerate(items.flat):
        if isinstance(item, np.ndarray) and item.ndim == 0:
            item = item.item()
        if not isinstance(item, str | bytes):
            raise ValueError(f"it holds {type(item).__name__}, which is not text")
        if dtype.kind == "T":
            result[position] = item if isinstance(item, str) else item.decode()
        else:
            result[position] = item.encode() if isinstance(item, str) else bytes(item)
    return result.reshape(items.shape)


def _to_time(array: Array, dtype: DType) -> Array:
    if array.dtype.kind in "OUT":
        array = np.array(array.tolist(), f"{dtype.kind}8")
    if array.dtype.kind != dtype.kind:
        raise ValueError(f"it is {array.dtype}; cast it with astype({dtype.name!r}) if meant")
    result = array.astype(dtype)
    _refuse_changed(array, (result.astype(array.dtype) != array) & ~np.isnat(array))
    return result


def _to_number(array: Array, dtype: DType) -> Array:
    if is_small_float(array.dtype):
        array = array.astype(np.float32)
    if array.dtype.kind == "O":  # Python's integers, past 64 bits or beside floats.
        if not all(isinstance(item, int | float | np.number) for item in array.flat):
            raise ValueError("it holds objects that are not real numbers")
        if dtype.kind not in "biu":
            array = array.astype(np.complex128 if dtype.kind == "c" else np.float64)
    elif array.dtype.kind not in "biufc":
        raise ValueError(f"it is {array.dtype}, not a number")
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError("it is complex, and would lose its imaginary part")
    result = array.astype(dtype)
    if dtype.kind in "biu":
        changed = result != array
        if array.dtype.kind == "f" and dtype.kind != "b":
            # Where a cast saturates, 2.0**63 compares equal to the largest int64.
            changed |= array >= np.float64(np.iinfo(dtype).max + 1)
    else:
        changed = (np.isfinite(result) != np.isfinite(array)) | (
            np.isnan(result) != np.isnan(array)
        )
    _refuse_changed(array, changed)
    return result


def _refuse_changed(array: Array, changed: Any) -> None:
    if np.any(changed):
        first = array.flat[int(np.argmax(changed))]
        raise ValueError(f"{first} does not fit; cast it yourself if that loss is meant")
