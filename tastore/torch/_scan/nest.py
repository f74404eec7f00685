"""A carry, an x or a y, taken apart into its leaves."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tastore._model.errors import DTypeError
from tastore.torch._internals import TreeSpec, tree_flatten, tree_unflatten
from tastore.torch._layout import is_spillable
from tastore.torch._tensors import refuse_tangent

# PyTorch's walk over containers costs as much as a small step, so the two usual forms go without:
# None is a lone leaf, and a number is the length of a plain tuple of leaves.
Structure = TreeSpec | int | None

_LEAF_TYPES = {Tensor, type(None), int, float}


class Nest(NamedTuple):
    """A tree of tuples, lists and dicts, as a flat list of leaves and how they are arranged."""

    leaves: list[Any]
    structure: Structure

    def check_storable(self, name: str) -> None:
        for leaf in self.leaves:
            if isinstance(leaf, Tensor) and is_spillable(leaf):
                refuse_tangent(leaf, "scan")
            elif not (
                isinstance(leaf, float | complex | None)
                or (isinstance(leaf, int) and abs(leaf) < 2**63)
            ):
                raise DTypeError(
                    f"{name} of scan may hold dense tensors, None and Python's numbers up to 64 "
                    f"bits, in tuples, lists and dicts, but got {leaf!r:.80}."
                )

    def tree(self) -> Any:
        return arranged(self.leaves, self.structure)

    def cut_off(self) -> "Nest":
        """Cut the tensors off their graph, but keep whether they need a gradient."""
        enabled = torch.is_grad_enabled()
        leaves = [
            leaf.detach().requires_grad_(enabled and leaf.requires_grad)
            if isinstance(leaf, Tensor)
            else leaf
            for leaf in self.leaves
        ]
        return Nest(leaves, self.structure)


def flattened(tree: Any, lists_are_leaves: bool = False) -> Nest:
    if type(tree) in _LEAF_TYPES:
        return Nest([tree], None)
    if type(tree) is tuple and _LEAF_TYPES.issuperset(map(type, tree)):
        return Nest(list(tree), len(tree))
    leaves, structure = tree_flatten(tree, lambda node: lists_are_leaves and isinstance(node, list))
    # Other leaves, such as a Parameter, must not make one form look like two.
    if structure.is_leaf():
        return Nest(leaves, None)
    is_flat = type(tree) is tuple and structure.num_nodes == len(leaves) + 1
    return Nest(leaves, len(leaves) if is_flat else structure)


def arranged(leaves: list[Any], structure: Structure) -> Any:
    if structure is None:
        return leaves[0]
    return tuple(leaves) if isinstance(structure, int) else tree_unflatten(leaves, structure)


def needing_gradient(leaves: Iterable[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
