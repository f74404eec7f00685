"""Autograd's saved tensors, on disk."""

import os
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from tastore._model.errors import UnimplementedError
from tastore._storage.location import PathLike, local_location
from tastore.torch import _internals
from tastore.torch._layout import Layout, is_spillable
from tastore.torch._spill import Spill

_CLEAR_AFTER_TENSORS = 256
_CLEAR_AFTER_BYTES = 16 * 2**20


@contextmanager
def offload(directory: PathLike | None = None) -> Iterator[None]:
    """Keep the tensors that autograd saves within this block in files under `directory`.

    Backward may run inside the block or after it, any number of times and to any order. The files
    go when autograd lets go of the tensors. Parameters, other leaves that need a gradient and
    views of either stay in memory, where they are anyway; so do sparse tensors and subclasses.
    The graph itself still takes some memory for every op.
    """
    packer = _Packer(None if directory is None else local_location(directory))
    with torch.autograd.graph.saved_tensors_hooks(packer.pack, _Saved.load):
        yield
    packer.spill_waiting()


class _Saved:
    """What autograd holds in place of a tensor: the tensor itself, until that is spilled."""

    def __init__(self, tensor: Tensor) -> None:
        self.held: Tensor | _Spilled = tensor.detach()
        self.version = _internals.version(tensor)

    def load(self) -> Tensor:
        held = self.held
        if isinstance(held, _Spilled):
            return held.load()
        # Autograd leaves this check to whoever hooks its saved tensors.
        if _internals.version(held) != self.version:
            raise UnimplementedError(
                f"A tensor of shape {tuple(held.shape)} that backward needs has been "
                "modified by an inplace operation since it was saved under offload. Call backward "
                "before the optimizer's step, or change a clone."
            )
        return held


class _Files(Spill):
    """A spill that gives back the space of tensors that are no longer needed."""

    def __init__(self, directory: str | None) -> None:
        super().__init__(directory)
        self.pid = os.getpid()
        self.released: deque[int] = deque()
        self.released_bytes = 0

    def tidy(self) -> None:
        is_due = (
            len(self.released) >= _CLEAR_AFTER_TENSORS or self.released_bytes >= _CLEAR_AFTER_BYTES
        )
        if is_due and self.pid == os.getpid():  # What a forked child drops, its parent may need.
            indices, self.released_bytes = [], 0
            with suppress(IndexError):
                while True:
                    indices.append(self.released.popleft())
            self.array.clear(indices)


class _Spilled:
    """A saved tensor on disk. It has the values of that moment, whatever happens to the tensor."""

    def __init__(self, files: _Files, layout: Layout, indices: list[int]) -> None:
        self._files, self._layout, self._indices = files, layout, indices

    def load(self) -> Tensor:
        self._files.tidy()
        return self._files.get(self._layout, self._indices)

    def __del__(self) -> None:
        # Only noted, since the collector may run this while the array's lock is held.
        self._files.released.extend(self._indices)
        self._files.released_bytes += self._layout.nbytes


class _Packer:
    """It holds everything weakly, because autograd keeps the hooks as long as it likes."""

    def __init__(self, directory: str | None) -> None:
        self._directory = directory
        self._files: weakref.WeakValueDictionary[int, _Files] = weakref.WeakValueDictionary()
        # Many ops save the same tensor, and a loop saves a computed weight at every step.
        self._known: weakref.WeakKeyDictionary[
            torch.UntypedStorage, weakref.WeakValueDictionary[Any, _Spilled]
        ] = weakref.WeakKeyDictionary()
        self._waiting: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self._last_node = -1

    def pack(self, tensor: Tensor) -> _Saved:
        if (node := _internals.next_node_number()) != self._last_node:
            self._last_node = node
            self.spill_waiting()
        saved = _Saved(tensor)
        if is_spillable(tensor) and tensor.numel() and not _is_parameter(tensor):
            if tensor.requires_grad:
                self._spill(saved)
            else:
                # It may be a buffer that the op has yet to fill, like the noise of RReLU.
                self._waiting.add(saved)
        return saved

    def spill_waiting(self) -> None:
        while self._waiting:
            self._spill(self._waiting.pop())

    def _spill(self, saved: _Saved) -> None:
        tensor = saved.held
        if isinstance(tensor, _Spilled) or _internals.version(tensor) != saved.version:
            return  # A changed tensor stays, so that loading it raises.
        known = self._known.setdefault(tensor.untyped_storage(), weakref.WeakValueDictionary())
        signs = tensor.is_conj(), tensor.is_neg()
        key = (Layout.of(tensor), tensor.storage_offset(), signs, saved.version)
        if (spilled := known.get(key)) is None:
            if (files := self._files.get(os.getpid())) is None:
                files = self._files[os.getpid()] = _Files(self._directory)
            files.tidy()
            spilled = known[key] = _Spilled(files, *files.put(tensor))
        saved.held = spilled


def _is_parameter(tensor: Tensor) -> bool:
    base = _internals.view_base(tensor)
    return isinstance(base, torch.nn.Parameter) or (base.is_leaf and base.requires_grad)
