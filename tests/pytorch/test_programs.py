"""Random programs give the values and gradients of the same program on a list of tensors."""

import random

import pytest
import torch

from tastore.torch import TensorArray
from tests.pytorch.support import assert_close, gradients, leaf

SIZE = 14


class Listed:
    """The reference."""

    def __init__(self):
        self.items = {}

    def write(self, index, value):
        self.items[index] = value

    def scatter(self, indices, values):
        self.items.update(zip(indices, values, strict=True))

    def unstack(self, values):
        self.items.update(enumerate(values))

    def split(self, value, lengths):
        self.unstack(value.split(lengths))

    def read(self, index):
        return self.items[index]

    def gather(self, indices):
        return torch.stack([self.items[index] for index in indices])

    def stack(self):
        return self.gather(range(len(self.items)))

    def concat(self):
        return torch.cat([self.items[index] for index in range(len(self.items))])


def run(seed, ta, inputs):
    """Return all that the program of this seed reads, and the gradients of each of its passes."""
    rng, ragged = random.Random(seed), seed % 2
    lengths, results, passes = {}, [], []

    def pick_length():
        return rng.randrange(4) if ragged else 2

    def value(*shape):
        """It depends on an input, and often on what has been read."""
        count = torch.Size(shape).numel()
        made = rng.choice(inputs)[:count].reshape(shape)
        if results and rng.random() < 0.7:
            made = made * rng.choice(results).sum().sin()
        return made.detach() if rng.random() < 0.15 else made

    def backward():
        terms = [result.cos().sum() for result in results if rng.random() < 0.6]
        loss = sum(terms, inputs[0][0])
        passes.append(gradients(loss, inputs, retain_graph=True))

    first = [pick_length() for _ in range(rng.randrange(1, 4))]
    if rng.random() < 0.5:
        ta.split(value(sum(first), 2), first)
    else:
        first = first[:1] * len(first)
        ta.unstack(value(len(first), first[0], 2))
    lengths.update(enumerate(first))
    for _ in range(25):
        op = rng.choice(["write", "scatter", "list", "read", "read", "gather", "join", "backward"])
        free = [index for index in range(SIZE) if index not in lengths]
        fresh = rng.sample(free[:3], min(len(free), rng.randrange(4)))
        index = rng.choice(sorted(lengths))
        if op == "write" and free:
            lengths[free[0]] = pick_length()
            ta.write(free[0], value(lengths[free[0]], 2))
        elif op == "scatter":
            length = pick_length()
            lengths.update(dict.fromkeys(fresh, length))
            ta.scatter(fresh, value(len(fresh), length, 2))
        elif op == "list":
            lengths.update({index: pick_length() for index in fresh})
            ta.scatter(fresh, [value(lengths[index], 2) for index in fresh])
        elif op == "read":
            results.append(ta.read(index))
        elif op == "gather":
            alike = [other for other in sorted(lengths) if lengths[other] == lengths[index]]
            results.append(ta.gather(rng.choices(alike, k=rng.randrange(1, 5))))
        elif op == "join" and max(lengths) == len(lengths) - 1:
            can_stack = len(set(lengths.values())) == 1
            results.append(ta.stack() if can_stack and rng.random() < 0.5 else ta.concat())
        elif op == "backward":
            backward()
    backward()
    return results, passes


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_has_the_gradients_of_a_list(seed):
    inputs = [leaf(18) for _ in range(4)]
    ta = TensorArray(torch.float64, 0, True, clear_after_read=False, infer_shape=not seed % 2)
    assert_close(run(seed, ta, inputs), run(seed, Listed(), inputs))
