"""Where an export goes: it appears whole or not at all, and replaces only its own kind."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tastore._array import assembly
from tastore._model.errors import ArrayExistsError, storage_error

IsOwnKind = Callable[[Path], bool]


@contextmanager
def staged_target(target: Path, kind: str, is_own_kind: IsOwnKind, force: bool) -> Iterator[Path]:
    """Yield a hidden path beside `target`; what the block makes there then takes its place."""
    staged = target.with_name(f".tastore-{uuid.uuid4().hex}.tmp")
    try:
        _check_vacant(target, kind, is_own_kind, force)
        target.parent.mkdir(parents=True, exist_ok=True)
        yield staged
        _check_vacant(target, kind, is_own_kind, force)  # An export can take hours.
        assembly.put_in_place(str(staged), str(target))
    except OSError as error:
        raise storage_error(error, str(target)) from None
    finally:
        if os.path.isfile(staged):
            staged.unlink()
        shutil.rmtree(staged, ignore_errors=True)


def _check_vacant(target: Path, kind: str, is_own_kind: IsOwnKind, force: bool) -> None:
    if not os.path.lexists(target):
        return
    is_empty_folder = target.is_dir() and not any(target.iterdir())
    if is_empty_folder and is_own_kind is not Path.is_file:
        return
    if not is_own_kind(target):
        raise ArrayExistsError(
            f"{target} exists and is not {kind}, so it is never replaced. Choose another path, or "
            "remove it yourself."
        )
    if not force:
        raise ArrayExistsError(f"{target} exists. Choose another path, or pass --force.")
