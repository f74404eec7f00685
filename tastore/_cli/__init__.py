"""The ``tastore`` command."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from types import FrameType

from tastore._cli.arguments import new_parser
from tastore._cli.commands import DAMAGED, FAILED
from tastore._cli.terminal import complain
from tastore._model.errors import CorruptionError

__all__ = ["main"]

_KILLED = 128  # Plus the signal's number, as shells report it.


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(message, "warning")
            return _run(argv)
    except KeyboardInterrupt:
        complain("Interrupted.")
        return _KILLED + signal.SIGINT
    except BrokenPipeError:
        # Or Python would complain at exit about what is left in the buffer.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _KILLED + signal.SIGPIPE
    except Exception as error:
        complain(error)
        return DAMAGED if isinstance(error, CorruptionError) else FAILED


def _run(argv: Sequence[str] | None) -> int:
    arguments = new_parser().parse_args(argv)
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    finally:
        signal.signal(signal.SIGTERM, previous)
    return status


def _terminate(number: int, frame: FrameType | None) -> None:
    """Leave by an exception, so that what was half made is removed on the way."""
    raise SystemExit(_KILLED + number)
