"""The time of looking up rows of a wrapped table, and of backward, against `nn.Embedding`.

    python tests/benchmarks/wrap_lookup.py

The table is in the page cache. The exit status is 1 if the gradients differ.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import tastore
from tastore.torch import wrap


def milliseconds(table, ids, weights):
    """Return the time of the lookup, and that of backward."""
    start = time.perf_counter()
    rows = table(ids)
    between = time.perf_counter()
    rows.backward(weights)
    return 1e3 * (between - start), 1e3 * (time.perf_counter() - between)


def compare(stored, embedding, options):
    """Print the table, and return whether the last batch's gradients agree."""
    tables = {"`nn.Embedding`, sparse": embedding, "`wrap`": wrap(stored, "loss").__getitem__}
    times = {title: [] for title in tables}
    batches = torch.randint(options.rows, (options.rounds, *options.batch))
    weights = torch.randn(options.rounds, *options.batch, options.width)
    for ids, upstream in zip(batches, weights, strict=True):
        embedding.zero_grad()
        stored.drop_grad("loss")
        for title, table in tables.items():
            times[title].append(milliseconds(table, ids, upstream))
    print("| | Lookup, ms | Backward, ms |\n|---|---:|---:|")
    for title, rounds in times.items():
        lookup, backward = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {title} | {lookup:.2f} | {backward:.2f} |")
    expected = embedding.weight.grad.coalesce()
    found = wrap(stored.grad("loss")).gather(expected.indices()[0])
    return torch.allclose(found, expected.values(), atol=1e-5)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--batch", type=int, nargs="+", default=[24, 100], help="the ids' shape")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--directory", help="a folder on a real disk, for the table")
    options = parser.parse_args()
    torch.manual_seed(0)
    embedding = torch.nn.Embedding(options.rows, options.width, sparse=True)
    print(
        f"{options.rows:,} rows of {options.width}, ids of shape {options.batch}; "
        f"the median of {options.rounds}.\n"
    )
    with (
        tempfile.TemporaryDirectory(dir=options.directory) as folder,
        tastore.create(Path(folder) / "table", "float32", element_shape=[options.width]) as stored,
    ):
        stored.extend(embedding.weight.detach())
        stored.grad("loss")
        agree = compare(stored, embedding, options)
    print(f"\n- The gradients agree: {'yes' if agree else 'NO'}")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
