"""What a scan keeps of each step, on disk."""

from array import array
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tastore.torch._layout import Layout, take_apart
from tastore.torch._scan.buffers import Buffer
from tastore.torch._scan.implicit_inputs import Before, RandomSource
from tastore.torch._scan.nest import Nest, Structure
from tastore.torch._scan.pages import Pages
from tastore.torch._tensors import CPU


class Frame(NamedTuple):
    """All that it takes to run a step again."""

    carry: Nest
    kept: list[Tensor | None]  # Those of its xs that may vanish.
    before: Before


class _Slot(NamedTuple):
    layout: Layout
    requires_grad: bool
    is_number: bool  # A Python number, which comes back as one.


class _Plan(NamedTuple):
    """A frame without its values."""

    structure: Structure
    carry_count: int
    changed: tuple[RandomSource | Buffer, ...]
    slots: tuple[_Slot | None, ...]


class Frames:
    """A list that takes 16 bytes of memory a frame, as long as their shapes repeat."""

    def __init__(self, directory: str | None) -> None:
        self._pages = Pages(directory)
        self._starts = array("q")
        self._plans: list[_Plan] = []
        self._distinct: dict[_Plan, _Plan] = {}

    def append(self, frame: Frame) -> None:
        self._starts.append(self._pages.size)
        leaves = [*frame.carry.leaves, *frame.before.values(), *frame.kept]
        slots = tuple(None if leaf is None else self._put(leaf) for leaf in leaves)
        plan = _Plan(frame.carry.structure, len(frame.carry.leaves), tuple(frame.before), slots)
        self._plans.append(self._distinct.setdefault(plan, plan))

    def __getitem__(self, number: int) -> Frame:
        """Return a frame whose tensors are leaves, and need a gradient if the originals did."""
        structure, carry_count, changed, slots = self._plans[number]
        start = self._starts[number]
        leaves: list[Any] = []
        for slot in slots:
            leaves.append(None if slot is None else self._get(slot, start))
            start += 0 if slot is None else slot.layout.nbytes
        carry, rest = leaves[:carry_count], leaves[carry_count:]
        before = dict(zip(changed, rest, strict=False))
        return Frame(Nest(carry, structure), rest[len(changed) :], before)

    def _put(self, leaf: Any) -> _Slot:
        is_number = not isinstance(leaf, Tensor)
        tensor = torch.from_numpy(np.array(leaf)) if is_number else leaf
        layout, data = take_apart(tensor)
        self._pages.append(data.cpu().numpy())
        return _Slot(layout, tensor.requires_grad, is_number)

    def _get(self, slot: _Slot, start: int) -> Any:
        data = torch.empty(slot.layout.nbytes, dtype=torch.uint8, device=CPU)
        self._pages.read_into(data.numpy(), start)
        tensor = slot.layout.tensor_over(data)
        return tensor.item() if slot.is_number else tensor.requires_grad_(slot.requires_grad)
