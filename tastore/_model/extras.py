"""Optional dependencies, imported on use."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType

from tastore._model.errors import MissingExtraError

Advance = Callable[[int], object]


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which could not be imported ({error}). "
            f'Install tastore with its extra {extra!r}; in a clone, run: pip install ".[{extra}]"'
        ) from error


@contextmanager
def progress_bar(shown: bool, label: str, total: int | None) -> Iterator[Advance]:
    """Yield a function that counts finished elements."""
    if not shown:
        yield lambda count: None
        return
    with require("tqdm.auto", "progress").tqdm(desc=label, total=total, unit=" elements") as bar:
        yield bar.update
