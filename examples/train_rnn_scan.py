"""Train a byte-level GRU on a long text, backpropagating through all of it at every update.

    python examples/train_rnn_scan.py [FILE] [--steps 600] [--block 32] [--updates 8]

The default text is the language reference that comes with Python. It is cut into parallel streams
of `steps` bytes, and no gradient is truncated: `scan` keeps one state on disk for each `block`
steps, so the activations in memory are those of one block, however long the streams are.
"""

import argparse
import math
import resource
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

from tastore.torch import scan


class Model(nn.Module):
    def __init__(self, symbols, hidden):
        super().__init__()
        self.embed = nn.Embedding(symbols, 32)
        self.cell = nn.GRUCell(32, hidden)
        self.dropout = nn.Dropout(0.1)
        self.predict = nn.Linear(hidden, symbols)

    def forward(self, carry, pair):
        """One step. The loss is part of the carry, so there is no `y` to keep."""
        h, loss = carry
        h = self.cell(self.embed(pair[0]), h)
        return (h, loss + nn.functional.cross_entropy(self.predict(self.dropout(h)), pair[1])), None


def peak_mib():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2 ** (20 if sys.platform == "darwin" else 10)


def saved_mib_per_step(model, init, pair):
    """Measure what plain autograd saves for backward, by the difference that a third step makes."""
    storages, totals, carry = {}, [], init

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        for _ in range(3):
            carry, _ = model(carry, pair)
            totals.append(sum(storage.nbytes() for storage in storages.values()))
    return (totals[2] - totals[1]) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=600, help="the length of each stream")
    parser.add_argument("--block", type=int, default=32, help="the steps in one graph")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--updates", type=int, default=8)
    options = parser.parse_args()

    text = options.file.read_bytes() if options.file else "".join(topics.values()).encode()
    if len(text) < 2:
        parser.error("the text needs at least two bytes")
    steps = min(options.steps, len(text) - 1)
    symbols, codes = torch.frombuffer(bytearray(text), dtype=torch.uint8).unique(
        return_inverse=True
    )
    print(f"{len(text):,} bytes; each update covers {options.streams} streams of {steps:,} steps")

    torch.manual_seed(0)
    model = Model(len(symbols), options.hidden)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    init = torch.zeros(options.streams, options.hidden), torch.zeros(())
    plain_mib = steps * saved_mib_per_step(model, init, codes[:2, None].repeat(1, options.streams))
    before = peak_mib()

    for update in range(1, options.updates + 1):
        starts = torch.randint(len(text) - steps, (options.streams,))
        streams = codes[starts + torch.arange(steps + 1)[:, None]]
        pairs = streams[:-1], streams[1:]  # Each stream's byte, and the one that follows it.
        (_, total), _ = scan(model, init, pairs, params=model, block=options.block)
        loss = total / steps
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(f"update {update:2}: {loss.item() / math.log(2):.2f} bits per byte")

    print(
        f"Peak memory: {peak_mib():,.0f} MiB, of which training added {peak_mib() - before:,.0f}."
    )
    print(f"Plain autograd would add {plain_mib:,.0f} MiB for its saved tensors alone.")


if __name__ == "__main__":
    main()
