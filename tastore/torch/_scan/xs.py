"""The `xs` of a scan: each gives one tensor a step, and takes its gradient back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import tastore
from tastore._model.errors import DTypeError, InvalidArgumentError, ShapeError
from tastore._rules.arguments import as_size
from tastore.torch._array import TensorArray
from tastore.torch._layout import is_spillable
from tastore.torch._scan.nest import Nest, flattened
from tastore.torch._tensors import refuse_tangent, stream_one
from tastore.torch._wrap import wrap


class TensorFeed:
    may_vanish = False

    def __init__(self, tensor: Tensor) -> None:
        if not tensor.ndim:
            raise ShapeError("Cannot scan over a scalar: a tensor in xs needs a first axis.")
        refuse_tangent(tensor, "scan")
        self.tensor, self.length = tensor.detach(), len(tensor)
        self.sources = [tensor] if tensor.requires_grad and torch.is_grad_enabled() else []

    def at(self, step: int) -> Tensor:
        return self.tensor[step].detach().requires_grad_(bool(self.sources))

    def give(self, step: int, gradient: Tensor, totals: list[Tensor | None]) -> None:
        """Put one step's gradient among `totals`, the gradients of `sources`."""
        whole = totals[0] = torch.zeros_like(self.tensor) if totals[0] is None else totals[0]
        whole[step] = gradient.to_dense()


class ArrayFeed:
    """It does not hold the array of tensors: what is written to that later may lead back here."""

    def __init__(self, array: TensorArray, directory: str | None) -> None:
        tracker = array._tracker
        self._array, self._devices, self.length = tracker.array, tracker.devices, len(array)
        # Any read could clear an element before backward needs it again.
        self.may_vanish = tracker.array._handle.clears
        array._is_lent |= torch.is_grad_enabled() and not self.may_vanish
        self.sources: list[Tensor] = []
        if tracker.is_active():
            self.sources, self._sums = tracker.outlet(directory)
            self._tracked = tracker.tracked(np.arange(self.length))

    def at(self, step: int) -> Tensor:
        tensor = stream_one(self._array, step).to(self._devices.of(np.array([step])))
        return tensor.requires_grad_(bool(self.sources) and bool(self._tracked[step]))

    def give(self, step: int, gradient: Tensor, totals: list[Tensor | None]) -> None:
        self._sums.add(np.array([step]), [gradient.to_dense()])


class Feeds:
    def __init__(self, xs: Any, length: Any, directory: str | None) -> None:
        leaves, self._structure = flattened(xs, lists_are_leaves=True)
        self._present = [leaf is not None for leaf in leaves]
        self.all = [_feed(leaf, directory) for leaf in leaves if leaf is not None]
        lengths = [feed.length for feed in self.all]
        given = [] if length is None else [as_size(length, "a scan")]
        if not lengths + given:
            raise InvalidArgumentError("scan needs xs or a length, but got neither.")
        if len({*lengths, *given}) > 1:
            also = f", and length is {given[0]}" if given else ""
            raise ShapeError(f"The lengths of a scan must agree, but xs has {lengths}{also}.")
        self.length = (lengths + given)[0]

    def nest(self, tensors: list[Tensor]) -> Nest:
        """Arrange one tensor from each feed as `xs` is arranged."""
        rest = iter(tensors)
        return Nest([next(rest) if x else None for x in self._present], self._structure)


def _feed(leaf: Any, directory: str | None) -> TensorFeed | ArrayFeed:
    if isinstance(leaf, tastore.TensorArray):
        leaf = wrap(leaf)
    if isinstance(leaf, TensorArray):
        return ArrayFeed(leaf, directory)
    if isinstance(leaf, Tensor) and is_spillable(leaf):
        return TensorFeed(leaf)
    raise DTypeError(
        f"The xs of scan must be a dense tensor, a TensorArray or a tuple of them, got "
        f"{type(leaf).__name__}. Turn a list or a NumPy array into one of those first."
    )
