"""A tensor taken apart into its layout and its bytes, so that any tensor can go to disk."""

from typing import NamedTuple

import torch
from torch import Tensor

from tastore._model.shapes import Shape


class Layout(NamedTuple):
    """A description of a tensor: all but its values.

    Strides are part of it, since dropout draws its mask in memory order.
    """

    dtype: torch.dtype
    device: torch.device
    shape: Shape
    strides: Shape
    span: int  # The count of values from the first that the tensor uses to the last.

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        shape, strides, span = tuple(tensor.shape), tensor.stride(), tensor.numel()
        if span and not tensor.is_contiguous():
            span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        return cls(tensor.dtype, tensor.device, shape, strides, span)

    @property
    def nbytes(self) -> int:
        return self.span * self.dtype.itemsize

    def tensor_over(self, data: Tensor) -> Tensor:
        """Undo `take_apart`."""
        return data.to(self.device).view(self.dtype).as_strided(self.shape, self.strides)


def is_spillable(tensor: Tensor) -> bool:
    """Tell whether a layout and bytes say all that there is to this tensor."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


def take_apart(tensor: Tensor) -> tuple[Layout, Tensor]:
    """Return the layout, and the bytes as a vector on the tensor's device."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    layout = Layout.of(tensor)
    if layout.span > 2 * tensor.numel():  # A thin slice: leave out what lies in between.
        tensor = tensor.clone()
        layout = Layout.of(tensor)
    return layout, tensor.as_strided((layout.span,), (1,)).view(torch.uint8)
