"""A client for one bucket that also works after a fork, and whose errors give no secret away."""

import errno
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from tastore._model.errors import AccessError, DTypeError, InvalidArgumentError, StorageError
from tastore._model.extras import require
from tastore._model.locations import StorageOptions

_SHORTEST_SECRET = 6  # Blanking out shorter values would only garble the message.


class Bucket:
    """It pickles as its URL and options. A missing object is a FileNotFoundError."""

    def __init__(self, root: str, options: StorageOptions) -> None:
        require("obstore", "remote")
        if not isinstance(options, Mapping | None):
            raise DTypeError(f"storage_options must be a dict, got {type(options).__name__}.")
        self.root = root
        self._options = dict(options or {})
        self._client: Any = None
        _buckets.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.root, self._options)

    def perform(self, where: str, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Make calls of `transport` concurrently, for the array at `where`."""
        from tastore._folders.objects import transport

        with self._own_errors(where):
            if _relay is not None:
                return _relay.perform((self.root, self._options, dict(os.environ)), calls)
            if self._client is None:
                self._client = transport.connect(self.root, self._options)
            return transport.perform(self._client, calls)

    def obstore_client(self, where: str, prefix: str) -> Any:
        """Return obstore's own client for the objects under `prefix`, for another library."""
        from tastore._folders.objects import transport

        with self._own_errors(where):
            return transport.connect(self.root, self._options, prefix)

    @contextmanager
    def _own_errors(self, where: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise FileNotFoundError(error.errno, "No such object", error.filename) from None
        except PermissionError as error:
            raise AccessError(
                error.errno,
                f"The object store denied access to {where} ({self._reason(error.strerror)}). "
                "Check the keys in the AWS_* variables or storage_options, and their rights.",
            ) from None
        except OSError as error:
            raise StorageError(
                error.errno,
                f"The object store failed for {where} ({self._reason(error.strerror)}). Check "
                "the bucket, the region, the endpoint and the network, and try again.",
            ) from None
        except ValueError as error:
            raise InvalidArgumentError(
                f"Cannot use {where} with these settings ({self._reason(error)}). storage_options "
                "takes obstore's keywords, such as endpoint (with its http:// or https://), "
                "region, access_key_id and secret_access_key."
            ) from None

    def _reason(self, cause: object) -> str:
        text = str(cause)
        for secret in sorted(_texts_in(self._options), key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return text


def _texts_in(options: Mapping[str, Any]) -> Iterator[str]:
    for value in options.values():
        if isinstance(value, Mapping):
            yield from _texts_in(value)
        elif isinstance(value, str):
            yield value


class _Relay:
    """A fresh interpreter that makes this process's calls. It ends when its pipe closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None

    def perform(self, settings: tuple[Any, ...], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        try:
            request = pickle.dumps((pickle.dumps(settings), calls))
        except (pickle.PicklingError, AttributeError, TypeError):
            raise ValueError("in a forked process, they must be picklable") from None
        with self._lock:
            try:
                reply = self._exchange(request)
            except BaseException as error:
                self._stop()  # Or the next call would get this one's reply.
                if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                    raise OSError(errno.EIO, "the process that makes the requests died") from None
                raise
        if isinstance(reply, Exception):
            raise reply
        return list(reply)

    def _exchange(self, request: bytes) -> Any:
        if self.process is None:
            self.process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("transport.py"))],
                bufsize=0,  # A buffer has a lock and unsent bytes, which a fork would inherit.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for this process to act on.
            )
            request = pickle.dumps(sys.path) + request
        assert self.process.stdin and self.process.stdout
        unsent = memoryview(request)
        while unsent:
            unsent = unsent[self.process.stdin.write(unsent) :]
        replies: BufferedReader
        with open(self.process.stdout.fileno(), "rb", closefd=False) as replies:
            return pickle.load(replies)

    def _stop(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            with process:
                process.kill()


_buckets: weakref.WeakSet[Bucket] = weakref.WeakSet()
_relay: _Relay | None = None
_inherited: list[object] = []


def _after_fork() -> None:
    # obstore has one runtime for the process, whose threads a child lacks: there, even a new
    # client waits for ever. Freeing an old one would use that runtime too, so they are kept.
    global _relay
    _inherited.extend(bucket._client for bucket in _buckets)
    if _relay is not None and (process := _relay.process) is not None:
        _inherited.append(process)
        for pipe in filter(None, (process.stdin, process.stdout)):
            pipe.close()
    if "obstore" in sys.modules:
        _relay = _Relay()


os.register_at_fork(after_in_child=_after_fork)
