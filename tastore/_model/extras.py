"""Optional dependencies: importing one on use, progress bars, and ``torch.compile``."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import ParamSpec, TypeVar

from tastore._model.errors import MissingExtraError

Advance = Callable[[int], object]
P = ParamSpec("P")
T = TypeVar("T")


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which could not be imported ({error}). "
            f'Install tastore with its extra {extra!r}; in a clone, run: pip install ".[{extra}]"'
        ) from error


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """Keep ``torch.compile`` from tracing `function`: it would turn NumPy's ops into its own."""
    chosen = function

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        nonlocal chosen
        # Only once someone else has imported the compiler, which takes seconds.
        if chosen is function and hasattr(compiler := sys.modules.get("torch._dynamo"), "disable"):
            chosen = compiler.disable(function)  # type: ignore[union-attr]
        return chosen(*args, **kwargs)

    return wrapper


@contextmanager
def progress_bar(shown: bool, label: str, total: int | None) -> Iterator[Advance]:
    """Yield a function that counts finished elements."""
    if not shown:
        yield lambda count: None
        return
    with require("tqdm.auto", "progress").tqdm(desc=label, total=total, unit=" elements") as bar:
        yield bar.update
