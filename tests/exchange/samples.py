"""Values of every dtype, for round trips."""

import numpy as np

from tastore._model.dtypes import SMALL_FLOATS, as_dtype

NUMBERS = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
NUMBERS += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
UNITS = ["Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as", "10s"]
TIMES = [f"{kind}64[{unit}]" for kind in ("datetime", "timedelta") for unit in UNITS]
DTYPES = [*NUMBERS, *SMALL_FLOATS, *TIMES, "str", "bytes"]


def sample(name, shape, seed=0):
    """Random bit patterns, so NaN payloads too; times have NaT, and text is not ASCII."""
    dtype, random, count = as_dtype(name), np.random.default_rng(seed), int(np.prod(shape))
    if dtype.kind in "TO":
        words = [f"{'né😀' * (at % 3)}\0{seed}"[: at * 5] for at in range(count)]
        items = words if dtype.kind == "T" else [b"\xff" + word.encode() + b"." for word in words]
        return np.array(items, dtype).reshape(shape)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind in "mM":
        counts = random.integers(-(10**6), 10**6, count)
        counts[seed % 2 :: 2] = np.iinfo(np.int64).min
        return counts.view(dtype).reshape(shape)
    return np.frombuffer(random.bytes(count * dtype.itemsize), dtype).reshape(shape)
