"""Every private PyTorch API that this package uses. Each has a test of its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

__all__ = ["TreeSpec", "tree_flatten", "tree_unflatten"]

_C: Any = torch._C


def current_pass() -> int:
    """Return a number that tells the running backward pass from all others, nested ones too."""
    return int(_C._current_graph_task_id())


def after_pass(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends. If that raises, it is only dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def pass_retains_graph() -> bool:
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def next_node_number() -> int:
    """Return the number of the next autograd node that this thread makes. They count up."""
    return int(_C._autograd._get_sequence_nr())


def node_number(node: Node) -> int:
    return node._sequence_nr()


def version(tensor: Tensor) -> int:
    """Count the in-place changes of `tensor` and its views."""
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


@contextmanager
def hooks_suspended(tensor: Tensor) -> Iterator[None]:
    """Keep what `register_hook` and `retain_grad` set up from seeing gradients."""
    # Emptied in place, because the engine holds this very dict.
    hooks: dict[int, Any] = tensor._backward_hooks or {}
    suspended = dict(hooks)
    retained = tensor.grad if tensor.retains_grad else None
    hooks.clear()
    try:
        yield
    finally:
        hooks.update(suspended)
        if tensor.retains_grad:
            tensor.grad = retained
