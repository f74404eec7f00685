"""Train word vectors in a table that stays on disk, with its gradient.

    python examples/embedding_table.py [--rows 100000] [--updates 60]

Words are hashed to rows, and learn to tell their neighbours in Python's language reference from
random words. An update reads and writes only the rows of its batch, however large the table is.
"""

import argparse
import re
import tempfile
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch.nn.functional import logsigmoid

import tastore
from tastore.torch import wrap

WIDTH, BATCH, RATE = 32, 512, 0.1


def create_table(path, rows, rng):
    table = tastore.create(path, "float32", element_shape=[WIDTH])
    for start in range(0, rows, 50_000):
        table.extend(0.1 * rng.standard_normal((min(50_000, rows - start), WIDTH), np.float32))
    return table


def sample(words, rng, count):
    """Return rows: of some words, of the word after each, and of random words.

    A word has an even row for itself, and the next row for being a neighbour.
    """
    at, anywhere = rng.integers(len(words) - 1, size=(2, count))
    return np.stack([words[at], words[at + 1] + 1, words[anywhere] + 1])


def losses(vectors, rows):
    word, neighbour, stranger = vectors[rows]
    return -logsigmoid((word * neighbour).sum(1)) - logsigmoid(-(word * stranger).sum(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--updates", type=int, default=60)
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    text = re.findall(r"[a-z]+", " ".join(topics.values()).lower())
    words = np.array([zlib.crc32(word.encode()) % (options.rows // 2) * 2 for word in text])
    training, held_out = np.split(words, [len(words) * 9 // 10])
    test_rows = sample(held_out, rng, 4096)

    with (
        tempfile.TemporaryDirectory() as folder,
        create_table(Path(folder) / "vectors.tastore", options.rows, rng) as table,
    ):
        print(f"{len(words):,} words; a table of {len(table):,} rows")
        vectors = wrap(table, source="loss")
        for update in range(options.updates + 1):
            if update % 20 == 0 or update == options.updates:
                with torch.no_grad():
                    loss = losses(vectors, test_rows).mean()
                print(f"update {update:3}: held-out loss {loss:.3f}")
            if update == options.updates:
                break
            rows = sample(training, rng, BATCH)
            losses(vectors, rows).sum().backward()  # Adds into table.grad("loss").
            touched, gradient = table.take_grad("loss")  # And sets it to zero, as zero_grad does.
            table.scatter(touched, table[touched] - RATE * gradient, replace=True)


if __name__ == "__main__":
    main()
