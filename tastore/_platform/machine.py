"""What the machine, or the container, has to offer."""

import os
import sys
from contextlib import suppress
from pathlib import Path


def memory_limit() -> int:
    """Return the bytes of memory that the machine has to spare, or the container's if less."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, KeyError):
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        limit = 1024 * (int(fields["MemAvailable:"]) + int(fields["SwapFree:"]))
    with suppress(OSError, ValueError):
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
