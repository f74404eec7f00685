"""The two autograd nodes that carry a gradient across the disk.

A write gives a token: an empty tensor that depends on the value. A read depends on the tokens of
its elements, so the engine runs every read's backward before the write's. The gradient itself goes
from one to the other through files. With one token for the whole array, the values that nobody
read would get zeros, and from a ``sqrt(0)`` NaN.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tastore._model.errors import UnimplementedError
from tastore._model.extras import uncompiled
from tastore.torch._tensors import CPU

Send = Callable[[Tensor], None]
Fetch = Callable[[], Tensor | None]


def empty_token() -> Tensor:
    return torch.empty(0, dtype=torch.float32, device=CPU)


def token_for(value: Tensor, fetch: Fetch) -> Tensor:
    """Return a token whose backward gives `value` the gradient that `fetch` returns."""
    token: Tensor = _Write.apply(fetch, value)  # type: ignore[no-untyped-call]
    return token


def attach(value: Tensor, tokens: Sequence[Tensor], send: Send) -> Tensor:
    """Return `value` as a result of `tokens`, whose gradient is handed to `send`."""
    attached: Tensor = _Read.apply(send, value, *tokens)  # type: ignore[no-untyped-call]
    return attached


def refuse_second_order() -> None:
    # once_differentiable would not do: where no incoming gradient needs one itself, it lets a
    # wrong second derivative through.
    if torch.is_grad_enabled():
        raise UnimplementedError(
            "Gradients through tastore.torch are first order only, but this backward pass has "
            "create_graph=True. For higher orders, keep the tensors in a list, under "
            "tastore.torch.offload if memory is short."
        )


class _Write(torch.autograd.Function):
    """The node from a written value to its token."""

    @staticmethod
    def forward(ctx: Any, fetch: Fetch, value: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.fetch, ctx.device, ctx.dtype = fetch, value.device, value.dtype
        return empty_token()

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *_: Any) -> tuple[None, Tensor | None]:
        refuse_second_order()
        gradient = ctx.fetch()
        if gradient is None:
            return None, None
        if gradient.is_complex() and not ctx.dtype.is_complex:
            gradient = gradient.real
        return None, gradient.to(ctx.device, ctx.dtype)


class _Read(torch.autograd.Function):
    """The node from the tokens of some elements to what was read of them."""

    @staticmethod
    def forward(ctx: Any, send: Send, value: Tensor, *tokens: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.send = send
        return value.detach()  # An input itself would come back as a view that cannot be changed.

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[None, ...]:
        refuse_second_order()
        if upstream[0] is not None:
            ctx.send(upstream[0].to_dense())
        return (None,) * len(ctx.needs_input_grad)
