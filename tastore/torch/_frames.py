"""What a scan keeps of each step: a nest of tensors and numbers, on disk."""

from array import array
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tastore.torch._internals import TreeSpec, tree_flatten, tree_unflatten
from tastore.torch._spill import Layout, Spill


class _Slot(NamedTuple):
    layout: Layout
    requires_grad: bool
    is_number: bool  # A Python number, which comes back as one.


_Plan = tuple[TreeSpec, tuple[_Slot | None, ...]]


class Frames:
    """A list that takes 16 bytes of memory a frame, as long as their shapes repeat."""

    def __init__(self, directory: str | None) -> None:
        self._spill = Spill(directory)
        self._starts = array("q")
        self._plans: list[_Plan] = []
        self._distinct: dict[_Plan, _Plan] = {}

    def append(self, frame: Any) -> None:
        self._starts.append(len(self._spill.array))
        leaves, structure = tree_flatten(frame)
        plan = (structure, tuple(None if leaf is None else self._put(leaf) for leaf in leaves))
        self._plans.append(self._distinct.setdefault(plan, plan))

    def __getitem__(self, number: int) -> Any:
        """Return a frame whose tensors are leaves, and need a gradient if the originals did."""
        structure, slots = self._plans[number]
        start = self._starts[number]
        leaves: list[Any] = []
        for slot in slots:
            if slot is None:
                leaves.append(None)
                continue
            indices = range(start, start + slot.layout.pieces)
            tensor = self._spill.get(slot.layout, indices).requires_grad_(slot.requires_grad)
            leaves.append(tensor.item() if slot.is_number else tensor)
            start = indices.stop
        return tree_unflatten(leaves, structure)

    def _put(self, leaf: Any) -> _Slot:
        is_number = not isinstance(leaf, Tensor)
        tensor = torch.from_numpy(np.array(leaf)) if is_number else leaf
        return _Slot(self._spill.put(tensor)[0], tensor.requires_grad, is_number)
