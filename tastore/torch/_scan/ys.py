"""The `ys` of a scan: a temporary array for each tensor in `y`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import tastore
from tastore._model.errors import DTypeError, ShapeError
from tastore._model.limits import MAX_UNDECLARED_RAGGED_RANK
from tastore.torch._array import TensorArray
from tastore.torch._scan.nest import Nest, Structure, arranged
from tastore.torch._sums import Sums
from tastore.torch._tensors import CPU, stream_one
from tastore.torch._tracker import Devices, Tracker


class Column:
    """It is stacked until two shapes differ."""

    def __init__(self, first: Tensor, length: int, directory: str | None) -> None:
        self._dtype, self._length, self._directory = first.dtype, length, directory
        self._shape: torch.Size | None = first.shape
        self._devices = Devices()
        self.array = self._new_array(first.shape)
        self.tracked = np.zeros(length, bool)
        self.sums = Sums(self.array, directory)

    def write(self, step: int, value: Tensor) -> None:
        if value.dtype != self._dtype:
            raise DTypeError(
                f"Step {step} of scan gave a y of {value.dtype}, but the first gave "
                f"{self._dtype}. Cast it, so that all steps agree."
            )
        if self._shape is not None and value.shape != self._shape:
            is_deep = value.ndim > MAX_UNDECLARED_RAGGED_RANK
            ragged = self._new_array([None] * value.ndim if is_deep else None)
            for index in range(step):
                ragged.write(index, stream_one(self.array, index))
            self.array, self._shape = ragged, None
        self.array.write(step, value)
        self._devices.record(np.array([step]), value.device)
        self.tracked[step] = value.requires_grad

    def result(self, token: Tensor | None) -> TensorArray:
        tracker = Tracker(self.array, self._directory)
        tracker.devices, tracker.sums = self._devices, self.sums
        result = TensorArray._of(tracker)
        if token is not None and self.tracked.any():
            tracker.link(np.flatnonzero(self.tracked), token)
        result._is_lent = token is not None
        return result

    def _new_array(self, element_shape: Any) -> tastore.TensorArray:
        return tastore.TensorArray(
            self._dtype,
            self._length,
            clear_after_read=False,
            tensor_array_name="ys",
            infer_shape=False,
            element_shape=element_shape,
            directory=self._directory,
        )


class Columns:
    def __init__(self, length: int, directory: str | None) -> None:
        self._length, self._directory = length, directory
        self._form: tuple[Structure, list[bool]] | None = None
        self.all: list[Column] = []

    def write(self, step: int, y: Nest) -> None:
        form, tensors = (y.structure, [leaf is not None for leaf in y.leaves]), tensors_of(y)
        if self._form is None:
            self._form = form
            self.all = [Column(tensor, self._length, self._directory) for tensor in tensors]
        if form != self._form:
            raise ShapeError(
                f"Step {step} of scan gave y as {_describe(*form)}, but the first gave "
                f"{_describe(*self._form)}. Every step must give the same form."
            )
        for column, tensor in zip(self.all, tensors, strict=True):
            column.write(step, tensor)

    def results(self, tokens: list[Tensor] | None) -> Any:
        """Return the arrays, arranged as `y` is. Without `tokens` they have no gradients."""
        if self._form is None:  # No step has shown what y is.
            dtype = torch.get_default_dtype()
            return TensorArray(dtype, 0, clear_after_read=False, directory=self._directory)
        structure, present = self._form
        arrays = (
            column.result(tokens[at] if tokens else None) for at, column in enumerate(self.all)
        )
        return arranged([next(arrays) if x else None for x in present], structure)


def tensors_of(y: Nest) -> list[Tensor]:
    present = (leaf for leaf in y.leaves if leaf is not None)
    return [
        leaf if isinstance(leaf, Tensor) else torch.tensor(leaf, device=CPU) for leaf in present
    ]


def _describe(structure: Structure, present: list[bool]) -> str:
    return repr(arranged(["tensor" if x else None for x in present], structure))
