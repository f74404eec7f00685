"""A stored array as tensors, whose gradients may add up beside it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

import tastore
from tastore import gradients
from tastore._model.dtypes import Array
from tastore._model.errors import DTypeError, ReadOnlyError, UnimplementedError
from tastore._model.extras import uncompiled
from tastore._rules.arguments import as_text
from tastore.torch._array import TensorArray
from tastore.torch._nodes import attach, empty_token, token_for
from tastore.torch._sums import Sums
from tastore.torch._tensors import has_gradients
from tastore.torch._tracker import Cut, Tracker


@uncompiled
def wrap(stored: tastore.TensorArray, source: str | None = None) -> TensorArray:
    """Return `stored` as an array of CPU tensors, and a Dataset that pickles as its location.

    With a `source`, whatever is read needs a gradient, and ``backward()`` adds that into
    ``stored.grad(source)``, as it adds into a parameter's ``.grad``. ``torch.autograd.grad`` adds
    nothing. The sums stay until ``stored.drop_grad(source)``, and until then `stored` cannot grow.

    Raises
    ------
    InvalidArgumentError
        If PyTorch lacks the dtype, or a `source` is given for integers or a read-only handle.
    """
    if not isinstance(stored, tastore.TensorArray):
        raise DTypeError(
            f"wrap takes an array from tastore.open or tastore.create, got {stored!r:.80}."
        )
    return _Wrapped._of(_StoredTracker(stored, source))


class _StoredTracker(Tracker):
    """Gradients go to the stored array's gradient array, or nowhere."""

    def __init__(self, array: tastore.TensorArray, source: str | None) -> None:
        super().__init__(array, None)
        self.source = None if source is None else as_text(source, "source")
        if source is not None and not has_gradients(self.dtype):
            raise DTypeError(
                f"Cannot add up gradients for {self.where}: its dtype is {self.dtype}, and only "
                "floats and complex numbers have any. Wrap it without a source."
            )
        if source is not None and not array._handle.writable:
            raise ReadOnlyError(
                f"Cannot add up gradients for {self.where}: the handle is read-only. Open it with "
                'mode="r+", or wrap it without a source.'
            )

    def check_writable(self, value: Any) -> None:
        if self.needs_gradient(value):
            raise UnimplementedError(
                f"Cannot write a tensor that needs a gradient to {self.where}: a wrapped array "
                "passes none back. Write tensor.detach(), or use a tastore.torch.TensorArray."
            )

    def written(self, indices: Array, value: Any, take: Callable[[Sums], Tensor | None]) -> None:
        """Any handle may replace an element, so nothing is known of where it came from."""

    def is_active(self) -> bool:
        return self.source is not None and torch.is_grad_enabled()

    def tracked(self, indices: Array) -> Array:
        return np.full(len(indices), self.source is not None)

    def read(self, indices: Array, value: Tensor, cut: Cut) -> Tensor:
        array, source = self.array, self.source
        if source is None or not torch.is_grad_enabled():
            return value
        if get_worker_info() is not None:
            raise UnimplementedError(
                f"Cannot read {self.where} with a source in a DataLoader worker: gradients do not "
                "cross processes. Wrap it without a source, or load indices and gather them in "
                "the main process."
            )

        def send(upstream: Tensor) -> None:
            values = cut(upstream)
            if len(indices) == 1:
                gradients.read_grad(array, int(indices[0]), values[0], source)
            else:
                gradients.gather_grad(array, indices, values, source)

        return attach(value, [empty_token().requires_grad_()], send)

    def outlet(self, directory: str | None) -> tuple[list[Tensor], Sums]:
        array, source = self.array, self.source
        assert source is not None
        sums = Sums(array, directory)

        # A node of its own, which the engine skips when only other gradients are asked for.
        def deliver() -> None:
            for index in range(sums.size):
                if (gradient := sums.take(index)) is not None:
                    gradients.read_grad(array, index, gradient, source)

        return [token_for(empty_token().requires_grad_(), deliver)], sums


class _Wrapped(TensorArray):
    @uncompiled
    def grad(self, source: str, flow: Any = None, name: str | None = None) -> TensorArray:
        """Return the stored gradient array for `source`, as tensors."""
        return wrap(self._array.grad(source))

    @uncompiled
    def close(self, name: str | None = None) -> None:
        """Close the stored array."""
        self._array.close()

    def __reduce__(self) -> tuple[Any, ...]:
        tracker = self._tracker
        assert isinstance(tracker, _StoredTracker)
        return wrap, (tracker.array, tracker.source)
