"""Running one step of a scan on a graph of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tastore._model.errors import DTypeError, InvalidArgumentError
from tastore.torch._internals import next_node_number, tree_leaves, tree_map
from tastore.torch._params import Params
from tastore.torch._spill import is_spillable
from tastore.torch._tensors import refuse_tangent

Step = Callable[[Any, Any], tuple[Any, Any]]


class Outcome(NamedTuple):
    carry: Any
    y: Any
    used: list[int]  # The numbers of the params that the two depend on.


def run_step(step: Step, carry: Any, x: Any, params: Params) -> Outcome:
    """Call `step` on a carry and an x whose tensors are leaves."""
    first_node = next_node_number()
    # Clones, so that the step may change its arguments in place.
    result = step(*tree_map(_on_tensors(torch.clone), (carry, x)))
    if not isinstance(result, tuple | list) or len(result) != 2:
        count = f" of {len(result)}" if isinstance(result, tuple | list) else ""
        raise InvalidArgumentError(
            f"The step of scan must return (carry, y), got a {type(result).__name__}{count}. "
            "If there is no y, return (carry, None)."
        )
    check_leaves(result, "The carry and y")
    outputs = needing_gradient(result) if torch.is_grad_enabled() else []
    used = params.used_by(outputs, needing_gradient((carry, x)), first_node)
    return Outcome(result[0], result[1], used)


def check_leaves(tree: Any, name: str) -> None:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor) and is_spillable(leaf):
            refuse_tangent(leaf, "scan")
        elif not (
            isinstance(leaf, float | complex | None)
            or (isinstance(leaf, int) and abs(leaf) < 2**63)
        ):
            raise DTypeError(
                f"{name} of scan may hold dense tensors, 64-bit numbers and None, in tuples, "
                f"lists and dicts, but got {leaf!r:.80}."
            )


def needing_gradient(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.requires_grad]


def as_leaves(tree: Any) -> Any:
    """Cut the tensors off their graph, but keep whether they need a gradient."""
    enabled = torch.is_grad_enabled()
    cut = _on_tensors(lambda leaf: leaf.detach().requires_grad_(enabled and leaf.requires_grad))
    return tree_map(cut, tree)


def _on_tensors(change: Callable[[Tensor], Tensor]) -> Callable[[Any], Any]:
    return lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf
