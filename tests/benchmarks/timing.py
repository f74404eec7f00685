"""What the benchmarks share."""

import gc
import os
import time
from pathlib import Path


def microseconds(work, count):
    """Run `work`, and return its time per element."""
    gc.collect()
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) / count * 1e6


def each(function, items):
    for item in items:
        function(item)


def evict(folder, but=()):
    """Drop these files from the page cache, `but` for those with such suffixes."""
    for file in Path(folder).rglob("*"):
        if file.is_file() and file.suffix not in but:
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report(checks):
    """Print whether each claim holds, and return the exit status."""
    print()
    for claim, holds in checks.items():
        print(f"- {claim}: {'yes' if holds else 'NO'}")
    return int(not all(checks.values()))
