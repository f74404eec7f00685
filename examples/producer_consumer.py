"""A queue on disk: two producers append, and three consumers share the elements out.

With clear_after_read, a read takes its element, so each goes to exactly one consumer and its disk
space comes back. There is no server, and no lock in this file.

    python examples/producer_consumer.py
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import tastore

PRODUCERS, CONSUMERS, CLIPS_EACH = 2, 3, 100


def produce(queue: tastore.TensorArray, seed: int) -> int:
    """Append sound clips of differing lengths, and return the sum of their samples."""
    rng, total = np.random.default_rng(seed), 0
    for _ in range(CLIPS_EACH):
        clip = rng.integers(-1000, 1000, rng.integers(16_000, 64_000), np.int16)
        queue.append(clip)
        total += int(clip.sum())
    return total


def consume(queue: tastore.TensorArray) -> dict[int, int]:
    """Try for each element in turn, and return the sums of those that this process got."""
    sums = {}
    for index in range(PRODUCERS * CLIPS_EACH):
        queue.wait(index, timeout=120)
        try:
            clip = queue.read(index)
        except tastore.ClearedError:
            continue  # Another consumer was first.
        sums[index] = int(clip.sum())
    return sums


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        tastore.create(Path(folder, "queue.tastore"), "int16", clear_after_read=True) as queue,
        ProcessPoolExecutor(PRODUCERS + CONSUMERS, multiprocessing.get_context("spawn")) as pool,
    ):
        # A handle pickles as its location, so it can be passed like any argument.
        consumers = [pool.submit(consume, queue) for _ in range(CONSUMERS)]
        producers = [pool.submit(produce, queue, seed) for seed in range(PRODUCERS)]
        produced = sum(producer.result() for producer in producers)
        shares = [consumer.result() for consumer in consumers]

        taken = sorted(index for share in shares for index in share)
        consumed = sum(sum(share.values()) for share in shares)
        queue.flush()
        on_disk = sum(file.stat().st_blocks * 512 for file in Path(queue.path).rglob("*"))
        print(f"{len(queue)} clips, shared out as {[len(share) for share in shares]}")
        print(f"each taken exactly once: {taken == list(range(len(queue)))}")
        print(f"all samples arrived: {consumed == produced}")
        print(f"left on disk: {on_disk // 1024} KiB")


if __name__ == "__main__":
    main()
