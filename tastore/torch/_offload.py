"""`offload`, which keeps the tensors that autograd saves on disk."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tastore._model.errors import InvalidArgumentError, UnimplementedError
from tastore._model.extras import uncompiled
from tastore._model.locations import PathLike, local_location
from tastore._rules.arguments import as_int
from tastore.torch import _internals
from tastore.torch._heap import HeapTrimmer
from tastore.torch._layout import is_spillable
from tastore.torch._spill import Spill, Spilled


@contextmanager
def offload(directory: PathLike | None = None, *, min_bytes: int = 0) -> Iterator[None]:
    """Keep the tensors that autograd saves within this block in files under `directory`.

    Backward may run inside the block or after it, any number of times and to any order. The files
    go when autograd lets go of the tensors. Parameters, other leaves that need a gradient and
    views of either stay in memory, where they are anyway; so do sparse tensors, subclasses
    and tensors of fewer than `min_bytes` bytes. The graph itself takes some memory for every op.

    Raises
    ------
    InvalidArgumentError
        If `min_bytes` is not a count. In backward, if a saved tensor that stayed in memory has
        been changed in place.
    OSError
        If the disk is full, or `directory` cannot be written.
    """
    packer = _Packer(directory, min_bytes)
    with torch.autograd.graph.saved_tensors_hooks(packer.pack, packer.unpack):
        yield
    packer.spill_waiting()


class _Saved:
    """What autograd holds in place of a tensor: the tensor itself, until that is spilled."""

    def __init__(self, tensor: Tensor) -> None:
        self.held: Tensor | Spilled = tensor.detach()
        self.version = _internals.version(tensor)

    def load(self) -> Tensor:
        held = self.held
        if isinstance(held, Spilled):
            return held.load()
        # Autograd leaves this check to whoever hooks its saved tensors.
        if _internals.version(held) != self.version:
            raise UnimplementedError(
                f"A tensor of shape {tuple(held.shape)} that backward needs has been "
                "modified by an inplace operation since it was saved under offload. Call backward "
                "before the optimizer's step, or change a clone."
            )
        return held


class _Packer:
    """The pair of hooks that send autograd's saved tensors to disk, and fetch them back.

    It holds everything weakly, because autograd keeps the hooks as long as it likes.
    """

    @uncompiled
    def __init__(self, directory: PathLike | None, min_bytes: int) -> None:
        self._min_bytes = as_int(min_bytes, "min_bytes", "offload")
        if self._min_bytes < 0:
            raise InvalidArgumentError(
                f"min_bytes must be at least 0 for offload, got {min_bytes}."
            )
        self._directory = None if directory is None else local_location(directory)
        self._spills: weakref.WeakValueDictionary[int, Spill] = weakref.WeakValueDictionary()
        self._waiting: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self._last_node = -1
        self._heap = HeapTrimmer()

    @uncompiled
    def pack(self, tensor: Tensor) -> _Saved:
        if (node := _internals.next_node_number()) != self._last_node:
            self._last_node = node
            self.spill_waiting()
            self._heap.trim_if_grown()
        saved = _Saved(tensor)
        is_large = is_spillable(tensor) and tensor.nbytes >= max(1, self._min_bytes)
        if is_large and not _is_parameter(tensor):
            if tensor.requires_grad:
                self._spill(saved)
            else:
                # It may be a buffer that the op has yet to fill, like the noise of RReLU.
                self._waiting.add(saved)
        return saved

    @uncompiled
    def unpack(self, saved: _Saved) -> Tensor:
        self._heap.trim_if_grown()
        return saved.load()

    @uncompiled
    def spill_waiting(self) -> None:
        while self._waiting:
            self._spill(self._waiting.pop())

    def _spill(self, saved: _Saved) -> None:
        tensor = saved.held
        if isinstance(tensor, Spilled) or _internals.version(tensor) != saved.version:
            return  # A changed tensor stays, so that loading it raises.
        if (spill := self._spills.get(os.getpid())) is None:
            spill = self._spills[os.getpid()] = Spill(self._directory)
        saved.held = spill.put(tensor)


def _is_parameter(tensor: Tensor) -> bool:
    base = _internals.view_base(tensor)
    return isinstance(base, torch.nn.Parameter) or (base.is_leaf and base.requires_grad)
