"""Write an array larger than the machine's memory, read it back shuffled, check it, delete it."""

import argparse
import os
import resource
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

import tastore

WORDS = 2**13  # 64 KiB an element


def main():
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=1.1 * memory / 2**30)
    parser.add_argument("--directory", default=tempfile.gettempdir())
    args = parser.parse_args()
    count = int(args.gib * 2**30 / (8 * WORDS))
    if shutil.disk_usage(args.directory).free < 1.2 * args.gib * 2**30:
        parser.error(f"{args.directory} has too little room for {args.gib:.1f} GiB")

    pattern = np.random.default_rng(0).integers(2**62, size=WORDS)
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        started = time.perf_counter()
        with tastore.create(Path(folder, "a"), "int64", element_shape=[WORDS]) as ta:
            for index in range(count):
                ta.append(pattern + index)
        written = time.perf_counter()
        seen = np.zeros(count, bool)
        for indices, batch in tastore.open(ta.path).batches(256, shuffle=True, with_indices=True):
            assert np.array_equal(batch, pattern + indices[:, None])
            seen[indices] = True
        assert seen.all()
        read = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{count:,} elements of 64 KiB, {args.gib:.1f} GiB, memory {memory / 2**30:.1f} GiB")
    print(
        f"written in {written - started:.0f} s, read shuffled and checked in {read - written:.0f} s"
    )
    print(f"peak resident memory {peak:.0f} MiB")


if __name__ == "__main__":
    main()
