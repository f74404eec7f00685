"""A way to hand freed memory back to the system, which glibc does not do by itself.

Autograd's small nodes outlive the tensors around them, and cut the freed heap into holes that the
next tensors do not fit. So a loop grows by its tensors at every step, though it has freed them all.
Lowering glibc's mmap threshold would cure that too, but slows the whole process, for good.
"""

import ctypes
import mmap
import time
from pathlib import Path

_STATM = Path("/proc/self/statm")
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if _STATM.exists() else None

_SECONDS_BETWEEN_LOOKS = 0.005
_MIN_GROWTH_BYTES = 32 * 2**20
_MIN_GROWTH_SHARE = 1 / 16  # A trim visits every hole, so in a larger heap it has to be rarer.


class HeapTrimmer:
    """A watch on resident memory, which releases the heap's free pages when that has grown.

    With another C library than glibc it does nothing.
    """

    def __init__(self) -> None:
        self._next_look = 0.0
        self._lowest: int | None = None  # Resident bytes, since the last trim.

    def trim_if_grown(self) -> None:
        if _malloc_trim is None or time.monotonic() < self._next_look:
            return
        resident = _resident_bytes()
        lowest = self._lowest = min(resident, self._lowest or resident)
        if resident - lowest > max(_MIN_GROWTH_BYTES, _MIN_GROWTH_SHARE * lowest):
            _malloc_trim(ctypes.c_size_t(0))
            self._lowest = _resident_bytes()
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS


def _resident_bytes() -> int:
    return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE
