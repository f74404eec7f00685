"""Where an export goes: it appears whole or not at all, and replaces only its own kind."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tastore._model.errors import ArrayExistsError, storage_error
from tastore._platform import system

IsOwnKind = Callable[[Path], bool]


@contextmanager
def staged_target(target: Path, kind: str, is_own_kind: IsOwnKind, force: bool) -> Iterator[Path]:
    """Yield a hidden path beside `target`; what the block makes there then takes its place."""
    staged = target.with_name(f".tastore-{uuid.uuid4().hex}.tmp")
    try:
        _check_vacant(target, kind, is_own_kind, force)
        system.make_folder(str(target.parent))
        yield staged
        _check_vacant(target, kind, is_own_kind, force)  # An export can take hours.
        if staged.is_file():  # Or a power cut could leave neither the old file nor the new one.
            system.sync(system.Descriptor(str(staged)))
        if target.is_dir():
            system.exchange(str(staged), str(target))
        else:
            system.rename(str(staged), str(target))
    except OSError as error:
        raise storage_error(error, str(target)) from None
    finally:
        if os.path.isfile(staged):
            system.remove_file(str(staged))
        system.remove_folder(str(staged))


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
