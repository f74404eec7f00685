"""The Python variables that a step reads. They may be assigned anew before backward runs it."""

import dis
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from tastore.torch import _internals

_UNSET = object()
# Other attributes may hold an earlier scan's result, and keeping that would chain up all graphs.
_SETTINGS = bool | int | float | complex | str | torch.Generator | None


class _Variable(NamedTuple):
    home: dict[str, Any] | CellType
    name: str

    def get(self) -> Any:
        if isinstance(self.home, dict):
            return self.home.get(self.name, _UNSET)
        try:
            return self.home.cell_contents
        except ValueError:
            return _UNSET

    def set(self, value: Any) -> None:
        if isinstance(self.home, dict):
            self.home[self.name] = value
            if value is _UNSET:
                del self.home[self.name]
        elif value is _UNSET:
            del self.home.cell_contents
        else:
            self.home.cell_contents = value


class Variables:
    """Those of the step and of the functions beside it that it names, and modules' settings.

    Without this, ``for cell in layers: scan(lambda h, x: cell(x, h), ...)`` would run the last
    layer in every backward pass.
    """

    def __init__(self, step: Any, modules: list[torch.nn.Module]) -> None:
        self._all: list[_Variable] = []
        self._visited: set[int] = set()
        for start in (step, *modules):
            self._visit(start, None)
        self.remember()

    def remember(self) -> None:
        self._values = [variable.get() for variable in self._all]

    def generators(self) -> list[torch.Generator]:
        return [value for value in self._values if isinstance(value, torch.Generator)]

    @contextmanager
    def as_remembered(self) -> Iterator[None]:
        with ExitStack() as undo:
            for variable, value in zip(self._all, self._values, strict=True):
                if (now := variable.get()) is not value:
                    undo.callback(variable.set, now)
                    variable.set(value)
            yield

    def _visit(self, value: Any, scope: dict[str, Any] | None) -> None:
        """`scope` is the step's globals: the functions of libraries are not followed."""
        if id(value) in self._visited:
            return
        self._visited.add(id(value))
        if isinstance(value, partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self._visit(part, scope)
        elif isinstance(value, MethodType):
            for part in value.__func__, value.__self__:
                self._visit(part, scope)
        elif isinstance(value, torch.nn.Module):
            own, parameters = vars(value), _internals.parameter_table(value)
            self._all += [_Variable(own, name) for name in own if isinstance(own[name], _SETTINGS)]
            self._all += [_Variable(parameters, name) for name in parameters]
        elif isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):
            self._visit(value.__wrapped__, scope)
        elif isinstance(value, FunctionType) and (scope is None or value.__globals__ is scope):
            self._visit_function(value)

    def _visit_function(self, function: FunctionType) -> None:
        found = [_Variable(cell, "") for cell in function.__closure__ or ()]
        found += [_Variable(function.__globals__, name) for name in _globals(function.__code__)]
        self._all += found
        for variable in found:
            self._visit(variable.get(), function.__globals__)


@lru_cache(256)
def _globals(code: CodeType) -> frozenset[str]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    inner = (_globals(const) for const in code.co_consts if isinstance(const, CodeType))
    return frozenset(names).union(*inner)
