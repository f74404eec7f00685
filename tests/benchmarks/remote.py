"""Time reads from an S3 server on loopback, behind a proxy that delays every request.

python -m tests.benchmarks.remote
"""

import argparse
import time
from statistics import median

import numpy as np
import pytest

import tastore
from tests.exchange.s3_server import s3_bucket, server_port

SHARDS, PER_SHARD = 40, 4096
ITERATED = 4 * PER_SHARD
FIRST_BATCH_TARGET = 3


def measure(s3, action):
    """Return the seconds and the requests that `action` takes."""
    s3.requests.clear()
    start = time.perf_counter()
    action()
    return time.perf_counter() - start, len(s3.requests)


def one_round(s3, random):
    first, later = (
        np.arange(SHARDS) * PER_SHARD + random.integers(PER_SHARD, size=SHARDS) for _ in range(2)
    )
    large = tastore.open(s3.url)
    iterated, sliced = (tastore.open(f"{s3.url}-small") for _ in range(2))
    return {
        "first batch": measure(s3, lambda: large.gather(first)),
        "later batch": measure(s3, lambda: large.gather(later)),
        "iteration": measure(s3, lambda: list(iterated)),
        "slice": measure(s3, lambda: sliced[:]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=0.05, help="in seconds, for each request")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with pytest.MonkeyPatch.context() as patch, s3_bucket(server_port(), patch) as s3:
        for url, count in ((s3.url, SHARDS * PER_SHARD), (f"{s3.url}-small", ITERATED)):
            ragged = tastore.TensorArray("int64", count, infer_shape=False, clear_after_read=False)
            tastore.copy(ragged.unstack(np.arange(count)), url)
        s3.intercept = lambda method, path: time.sleep(args.delay)
        random = np.random.default_rng(0)
        rounds = [one_round(s3, random) for _ in range(args.rounds)]

    seconds = {name: median(one[name][0] for one in rounds) for name in rounds[0]}
    print(f"A batch takes one element from each of {SHARDS} shards; the others take {ITERATED}.")
    print("\n| | ms | requests |\n|---|---:|---:|")
    for name, (_, requests) in rounds[-1].items():
        print(f"| {name} | {1000 * seconds[name]:.0f} | {requests} |")
    ratio = seconds["first batch"] / seconds["later batch"]
    print(f"\nfirst batch ÷ later batch: {ratio:.2f} (target {FIRST_BATCH_TARGET})")
    print(f"iteration ÷ slice: {seconds['iteration'] / seconds['slice']:.2f}")
    if ratio > FIRST_BATCH_TARGET:
        print("MISSED: the first batch")


if __name__ == "__main__":
    main()
