"""Train a small sparse autoencoder on the tokens that cache_activations.py has cached.

    python examples/sparse_autoencoder.py lines.tastore [--layer middle] [--epochs 10]

The cache holds lines, and training needs shuffled tokens. `row_batches` reads whole lines, and
mixes their tokens in a buffer of bounded size.
"""

import argparse
import sys

import numpy as np
import torch

import tastore
from tastore import records
from tastore.torch import wrap


class Autoencoder(torch.nn.Module):
    """It rebuilds a vector from the few of its features that are most active."""

    def __init__(self, mean, features, active):
        super().__init__()
        directions = torch.nn.functional.normalize(torch.randn(features, len(mean)))
        self.encoder = torch.nn.Parameter(directions.T.clone())
        self.decoder = torch.nn.Parameter(directions)
        self.mean, self.active = torch.nn.Parameter(mean), active

    def forward(self, states):
        scores = (states - self.mean) @ self.encoder
        top = scores.topk(self.active)
        code = torch.zeros_like(scores).scatter(1, top.indices, top.values.relu())
        return code @ self.decoder + self.mean


@torch.no_grad()
def unexplained(model, tokens, lines, mean):
    """Return the share of those lines' variance that the model does not rebuild."""
    error = variance = 0.0
    for states in tokens.row_batches(4096, indices=lines):
        error += (model(states) - states).square().sum()
        variance += (states - mean).square().sum()
    return error / variance


def train(tokens, options):
    lines = np.random.default_rng(0).permutation(len(tokens))
    held_out, training = np.split(lines, [1 + len(lines) // 10])
    torch.manual_seed(0)
    mean = next(tokens.row_batches(4096, indices=training, shuffle=True, seed=0)).mean(0)
    model = Autoencoder(mean.clone(), 4 * len(mean), max(1, len(mean) // 24))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    print(
        f"at first: held-out unexplained variance {unexplained(model, tokens, held_out, mean):.3f}"
    )
    for epoch in range(1, options.epochs + 1):
        for states in tokens.row_batches(256, indices=training, shuffle=True, seed=epoch):
            optimizer.zero_grad()
            (model(states) - states).square().mean().backward()
            optimizer.step()
        share = unexplained(model, tokens, held_out, mean)
        print(f"epoch {epoch:2}: held-out unexplained variance {share:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cache", help="what cache_activations.py has made")
    parser.add_argument("--layer", choices=["middle", "last"], default="middle")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    try:
        with records.open(options.cache) as cache:
            if len(cache) < 2:
                sys.exit(f"{options.cache} needs a line to train on, and one to hold out.")
            train(wrap(cache)[options.layer], options)
    except tastore.TensorArrayError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
