"""The outside tensors of a scan: which of them a step uses, and that it uses no others."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from tastore._model.errors import DTypeError, InvalidArgumentError
from tastore.torch import _internals

_Edge = tuple[Node, int]


class Params:
    def __init__(self, params: Any) -> None:
        items = list(_items(params))
        roots = [item for item in items if isinstance(item, torch.nn.Module)]
        self.modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        listed = [item for item in items if isinstance(item, Tensor)]
        listed += [tensor for root in roots for tensor in root.parameters()]
        # By identity: a tied weight that counted twice would get its gradient twice.
        self.tensors = list({id(tensor): tensor for tensor in listed}.values())
        self._needs = [tensor.requires_grad for tensor in self.tensors]
        self._numbers = {
            _edge(tensor): number
            for number, tensor in enumerate(self.tensors)
            if tensor.requires_grad and torch.is_grad_enabled()
        }

    def used_by(self, outputs: list[Tensor], inputs: list[Tensor], first_node: int) -> list[int]:
        """Follow one step's graph back, and return the numbers of the params that it ends in.

        Raises if it ends elsewhere than in those and `inputs`: a gradient would be lost there.
        """
        own, numbers = set(map(id, inputs)), self._numbers
        used: set[int] = set()
        seen: set[Node | None] = {None}
        edges: list[Any] = [_edge(tensor) for tensor in outputs]
        for edge in edges:  # It grows on the way.
            if edge in numbers:
                used.add(numbers[edge])
            elif (node := edge[0]) not in seen:
                seen.add(node)
                if (leaf := getattr(node, "variable", None)) is not None:
                    if id(leaf) not in own:
                        raise _not_listed(f"a tensor of shape {tuple(leaf.shape)}")
                elif _internals.node_number(node) < first_node:
                    raise _not_listed(f"a tensor from outside (its grad_fn is {node.name()})")
                else:
                    edges += node.next_functions
        return sorted(used)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Let single steps be differentiated, without their gradients going past the params."""
        with ExitStack() as undo:
            for tensor, needed in zip(self.tensors, self._needs, strict=True):
                if tensor.is_leaf and tensor.requires_grad != needed:  # Frozen or thawed since.
                    undo.callback(tensor.requires_grad_, tensor.requires_grad)
                    tensor.requires_grad_(needed)
                # A hook is for the whole gradient, and would also be applied to each step's.
                undo.enter_context(_internals.hooks_suspended(tensor))
                if tensor.grad_fn is not None:
                    # It may be computed from another param, which would get this share twice.
                    block = tensor.grad_fn.register_prehook(lambda grads: (None,) * len(grads))
                    undo.callback(block.remove)
            yield


def _items(params: Any) -> Iterator[Tensor | torch.nn.Module]:
    if isinstance(params, Tensor | torch.nn.Module):
        yield params
    elif isinstance(params, list | tuple | Mapping) or (
        isinstance(params, Iterable) and not hasattr(params, "__getitem__")
    ):
        for item in params.values() if isinstance(params, Mapping) else params:
            yield from _items(item)
    elif params is not None:
        raise DTypeError(f"The params of scan must be tensors or modules, got {params!r:.80}.")


def _edge(tensor: Tensor) -> _Edge:
    return tensor.grad_fn or get_gradient_edge(tensor).node, tensor.output_nr


def _not_listed(what: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"The step of scan uses {what} that needs a gradient, but is not in params. Add it, or "
        "its module, to params, or detach it. A TensorArray that needs a gradient goes in xs."
    )
