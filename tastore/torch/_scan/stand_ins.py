"""Stand-ins: leaves that a replayed step gets in the place of params computed from others."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from tastore.torch._internals import tree_flatten, tree_unflatten


class StandIns(TorchFunctionMode):
    """A mode in which PyTorch's ops get other tensors in the place of some.

    It sees the arguments of Python ops, and not those of a custom Function.
    """

    def __init__(self, by_id: dict[int, Tensor]) -> None:
        super().__init__()
        self._by_id = by_id

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        with self:
            return self._swapped(function(*args))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self._swapped((args, kwargs or {}))
        return func(*args, **kwargs)

    def _swapped(self, tree: Any) -> Any:
        leaves, structure = tree_flatten(tree)
        return tree_unflatten([self._by_id.get(id(leaf), leaf) for leaf in leaves], structure)
