"""Tensors of any dtype, rank and size, put aside in one temporary array of bytes."""

import torch
from torch import Tensor

import tastore
from tastore.torch._layout import Layout, take_apart
from tastore.torch._tensors import stream_one

PIECE_BYTES = 64 * 2**20  # Bounds the copies on the way, and stays under an element's limit.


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
        layout, data = take_apart(tensor)
        pieces = torch.split(data, PIECE_BYTES)
        return layout, [self.array.append(piece.cpu().numpy()) for piece in pieces]

    def get(self, layout: Layout, indices: list[int]) -> Tensor:
        data = torch.empty(layout.nbytes, dtype=torch.uint8, device=layout.device)
        for piece, index in zip(torch.split(data, PIECE_BYTES), indices, strict=True):
            piece.copy_(stream_one(self.array, index))
        return layout.tensor_over(data)
