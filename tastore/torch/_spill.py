"""Tensors of any dtype, rank and size, put aside in one temporary array of bytes."""

from typing import NamedTuple

import torch
from torch import Tensor

import tastore
from tastore._model.shapes import Shape
from tastore.torch._tensors import stream_one

PIECE_BYTES = 64 * 2**20  # Bounds the copies on the way, and stays under an element's limit.


class Layout(NamedTuple):
    """All of a tensor but its values. Strides count: dropout draws its mask in memory order."""

    dtype: torch.dtype
    device: torch.device
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.dtype, tensor.device, tuple(tensor.shape), tensor.stride())

    @property
    def span(self) -> int:
        """Count the values from the first that the tensor uses to the last."""
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else reach + 1

    @property
    def pieces(self) -> int:
        return -(-self.span * self.dtype.itemsize // PIECE_BYTES)


def is_spillable(tensor: Tensor) -> bool:
    """Tell whether a layout and bytes say all that there is to this tensor."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


class Spill:
    """Its files go with the last reference to it."""

    def __init__(self, directory: str | None) -> None:
        self.array = tastore.TensorArray(
            "uint8",
            dynamic_size=True,
            clear_after_read=False,
            infer_shape=False,
            element_shape=[None],
            directory=directory,
        )

    def put(self, tensor: Tensor) -> tuple[Layout, list[int]]:
        """Store a tensor, and return what `get` needs."""
        tensor = tensor.detach().resolve_conj().resolve_neg()
        layout = Layout.of(tensor)
        if layout.span > 2 * tensor.numel():  # A thin slice: leave out what lies in between.
            tensor = tensor.clone()
            layout = Layout.of(tensor)
        if not layout.span:
            return layout, []
        data = tensor.as_strided((layout.span,), (1,)).view(torch.uint8)
        return layout, [
            self.array.append(data[start : start + PIECE_BYTES].cpu().numpy())
            for start in range(0, len(data), PIECE_BYTES)
        ]

    def get(self, layout: Layout, indices: list[int] | range) -> Tensor:
        tensor = torch.empty_strided(
            layout.shape, layout.strides, dtype=layout.dtype, device=layout.device
        )
        for number, index in enumerate(indices):
            data = tensor.as_strided((layout.span,), (1,)).view(torch.uint8)
            start = number * PIECE_BYTES
            data[start : start + PIECE_BYTES] = stream_one(self.array, index)
        return tensor
