"""The folder of a temporary array and its gradients."""

import os
import tempfile
from contextlib import suppress
from multiprocessing.util import Finalize

from tastore._model.errors import storage_error
from tastore._model.extras import uncompiled
from tastore._platform import system
from tastore._publish.locking import warn_handles


class Scratch:
    """A temporary folder. The process that made it removes it with this object, or at exit."""

    def __init__(self, directory: str | None) -> None:
        try:
            if directory is not None:
                system.make_folder(directory)
            self.location = os.path.realpath(tempfile.mkdtemp(prefix="tastore-", dir=directory))
        except OSError as error:
            raise storage_error(error, directory or tempfile.gettempdir()) from None
        self.pid = os.getpid()
        # Unlike weakref.finalize, this also runs when a multiprocessing worker ends, and never in
        # a forked child. A negative priority lets child processes finish first.
        Finalize(self, _remove, (self.location,), exitpriority=-1)


@uncompiled  # The last reference may go within a compiled function.
def _remove(location: str) -> None:
    with suppress(OSError):
        for name in os.listdir(location):
            warn_handles(os.path.join(location, name))
    system.remove_folder(location)
