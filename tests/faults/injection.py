"""Standing in for the calls of `tastore._platform.system` that change a file."""

import errno
import functools
import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np

from tastore._kernel import kernel
from tastore._platform import system
from tests.faults.processes import die

CALLS = (
    "create_file",
    "write_at",
    "extend",
    "truncate",
    "reserve",
    "punch",
    "sync",
    "store_word",
    "rename",
    "exchange",
    "make_folder",
    "remove_file",
    "remove_folder",
)
CANNOT_FAIL = ("store_word", "remove_folder")  # A store to memory, and a call that never raises.
_NEED_SPACE = ("create_file", "write_at", "extend", "reserve", "make_folder")


@contextmanager
def intercepted(handler, names=CALLS):
    """Send each call to ``handler(name, real_function, *args)``, the compiled kernel's too."""
    with ExitStack() as patches:
        patches.callback(kernel.route_io, kernel.route_io(system))
        for name in names:
            stand_in = functools.partial(handler, name, getattr(system, name))
            patches.enter_context(mock.patch.object(system, name, stand_in))
        yield


def calls_of(action):
    """Run `action`, and list the calls that it makes."""
    names = []

    def note(name, real, *args):
        names.append(name)
        return real(*args)

    with intercepted(note):
        action()
    return names


class Fault:
    """Strikes at the call numbered `position`; a write is half done by then.

    "die" is a SIGKILL. "EIO" fails that call alone. After "ENOSPC" the disk stays full.
    """

    def __init__(self, kind, position):
        self._kind, self._countdown = kind, position

    def __call__(self, name, real, *args):
        self._countdown -= 1
        is_full = self._countdown < -1 and self._kind == "ENOSPC" and name in _NEED_SPACE
        if self._countdown != -1 and not is_full:
            return real(*args)
        if name == "write_at" and not is_full:
            file, data, offset, length = args
            real(file, np.frombuffer(data, np.uint8)[: length // 2], offset, length // 2)
        if self._kind == "die":
            die()
        if name in CANNOT_FAIL:
            return real(*args)
        raise os_error(self._kind)


def os_error(name):
    code = getattr(errno, name)
    return OSError(code, os.strerror(code))
