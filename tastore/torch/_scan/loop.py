"""Running one step of a scan on a graph of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tastore._model.errors import InvalidArgumentError
from tastore.torch._internals import next_node_number
from tastore.torch._scan.nest import Nest, needing_gradient
from tastore.torch._scan.params import Params

Step = Callable[[Any, Any], tuple[Any, Any]]


class Outcome(NamedTuple):
    carry: Nest
    y: Nest
    used: list[int]  # The numbers of the params that the two depend on.


def run_step(step: Step, carry: Nest, x: Nest, params: Params) -> Outcome:
    """Call `step` on a carry and an x whose tensors are leaves."""
    first_node = next_node_number()
    # Clones, so that the step may change its arguments in place.
    result = params.call(step, carry.cloned_tree(), x.cloned_tree())
    if not isinstance(result, tuple | list) or len(result) != 2:
        count = f" of {len(result)}" if isinstance(result, tuple | list) else ""
        raise InvalidArgumentError(
            f"The step of scan must return (carry, y), got a {type(result).__name__}{count}. "
            "If there is no y, return (carry, None)."
        )
    following, y = Nest.of(result[0], "The carry"), Nest.of(result[1], "The y")
    outputs = needing_gradient(following.leaves + y.leaves) if torch.is_grad_enabled() else []
    used = params.used_by(outputs, needing_gradient(carry.leaves + x.leaves), first_node)
    return Outcome(following, y, used)
