"""Casts to datetime64 and timedelta64, which NumPy lets wrap around without a word."""

import datetime
import re
from typing import Any

import numpy as np

from tastore._model.casting.containers import UnfitValueError, to_numpy
from tastore._model.casting.numbers import refuse_changed
from tastore._model.dtypes import Array, DType

_HUGE_YEAR = re.compile(r"\s*[-+]?0*[1-9]\d{11}")  # Its seconds would overflow 64 bits.
_MICROSECOND = datetime.timedelta(microseconds=1)


def is_time(kind: type) -> bool:
    """Tell whether this is one of Python's types for a time, or for a missing one."""
    return issubclass(kind, datetime.date | datetime.timedelta | None)


def from_plain(value: Any, dtype: DType) -> Array | None:
    """Cast one NumPy time in the right unit, quickly. Return None for anything else."""
    return np.array(value) if type(value) is dtype.type and value.dtype == dtype else None


def from_scalars(items: list[Any], kinds: set[type], dtype: DType) -> Array:
    # A bare number has no unit, and beside a time NumPy would lend it that one's.
    for kind in kinds:
        if not is_time(kind) and not issubclass(kind, (str, dtype.type)):
            raise _not_a_time(kind.__name__, dtype)
    return _from_items(items, dtype)


def from_array(array: Array, dtype: DType) -> Array:
    if array.dtype.kind in "OUT":
        return _from_items(array.ravel().tolist(), dtype).reshape(array.shape)
    if array.dtype.kind != dtype.kind:
        raise _not_a_time(array.dtype, dtype)
    if array.dtype == dtype:
        return array
    result = array.astype(dtype)
    if np.datetime_data(array.dtype)[0] != "generic":
        refuse_changed(array, (result.astype(array.dtype) != array) & ~np.isnat(array))
    return result


def _from_items(items: list[Any], dtype: DType) -> Array:
    given = [_exact(item, dtype) for item in items]
    # Unit by unit, since NumPy would count them all in the finest one.
    by_unit: dict[Any, list[int]] = {}
    for position, item in enumerate(given):
        # Text of one length has one unit.
        unit = len(item) if isinstance(item, str) else getattr(item, "dtype", None)
        by_unit.setdefault(unit, []).append(position)
    result = np.empty(len(given), dtype)
    for positions in by_unit.values():
        result[positions] = _from_one_unit([given[position] for position in positions], dtype)
    return result


def _from_one_unit(given: list[Any], dtype: DType) -> Array:
    if isinstance(given[0], np.datetime64 | np.timedelta64):
        return from_array(np.array(given), dtype)
    if dtype.kind == "m":  # Text that is a span of time is a bare count, or "NaT".
        return np.array(given, dtype)
    seconds = np.array(given, "M8[s]")
    if np.isnat(seconds).all():  # These would parse as of no unit, which NumPy deprecates.
        return np.array(given, dtype)
    parsed = np.array(given, "M8")
    if isinstance(given[0], str):
        wrapped = (_whole_seconds(parsed) != seconds) & ~np.isnat(seconds)
        if wrapped.any():
            raise UnfitValueError(
                f"{given[int(wrapped.argmax())]} does not fit {parsed.dtype}, the finest unit "
                "that the text uses"
            )
    return from_array(parsed, dtype)


def _whole_seconds(parsed: Array) -> Array:
    finer = ["ms", "us", "ns", "ps", "fs", "as"]
    if (unit := np.datetime_data(parsed.dtype)[0]) not in finer:
        return parsed
    # NumPy's own cast overflows at the ends of the range.
    seconds: Array = parsed.view(np.int64) // 1000 ** (1 + finer.index(unit))
    return seconds.view("M8[s]")


def _exact(item: Any, dtype: DType) -> Any:
    """Return the item in a form that NumPy reads without loss."""
    if isinstance(item, str):
        if _HUGE_YEAR.match(item) and (dtype.kind == "M" or abs(int(item)) >= 2**63):
            raise UnfitValueError(f"{item:.80} does not fit")
        return item
    if isinstance(item, np.ndarray):
        return to_numpy(item)[()]
    if is_time(type(item)) and hasattr(item, "to_numpy"):  # pandas counts nanoseconds.
        return None if item != item else item.to_numpy()
    if isinstance(item, datetime.timedelta):
        count = item // _MICROSECOND
        if abs(count) < 2**63:
            return np.timedelta64(count, "us")
        if count % 1000 == 0:
            return np.timedelta64(count // 1000, "ms")
        raise UnfitValueError(f"{item} does not fit")
    return item


def _not_a_time(found: object, dtype: DType) -> UnfitValueError:
    return UnfitValueError(f"it is {found}; cast it with astype({dtype.name!r}) if meant")
