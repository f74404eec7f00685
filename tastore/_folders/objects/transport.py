"""Every call into obstore. Its failures leave here as builtin errors.

Run as a program, this makes the calls for a forked process, where obstore would hang. It imports
nothing of tastore, so that it starts quickly and stays small.
"""

import errno
import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore import exceptions, open_writer
from obstore.store import from_url

Call = tuple[Any, ...]  # The name of one of the functions in _OPERATIONS, a key, and its arguments.

_CONCURRENT_CALLS = 16
_CONCURRENT_PARTS = 4
_PART_BYTES = 8 * 2**20
# S3 takes 10,000 parts to an object, and copies up to 5 GB by itself.
_MAX_PARTS = 9000
_MAX_SERVER_COPY_BYTES = 5 * 10**9
# obstore's own default keeps trying for three minutes.
_RETRIES = {"max_retries": 6, "retry_timeout": timedelta(seconds=30)}


def connect(root: str, options: dict[str, Any], prefix: str = "") -> Any:
    """Return a client for a bucket. It sends nothing yet."""
    options = dict(options)
    # Plain HTTP is only ever used for an endpoint that the user has spelled with http://.
    allow_http = options.pop("allow_http", os.environ.get("AWS_ALLOW_HTTP", True))
    with _builtin_errors(root):
        options["client_options"] = {"allow_http": allow_http, **options.get("client_options", {})}
        options["retry_config"] = {**_RETRIES, **options.get("retry_config", {})}
        return from_url(f"{root}/{prefix}", **options)


def perform(client: Any, calls: Sequence[Call]) -> list[Any]:
    """Make the calls concurrently. After a failure, those that have not begun are dropped."""

    def one(call: Call) -> Any:
        with _builtin_errors(call[1]):
            return _OPERATIONS[call[0]](client, *call[1:])

    if len(calls) < 2:
        return [one(call) for call in calls]
    with ThreadPoolExecutor(_CONCURRENT_CALLS, "tastore-request") as threads:
        return list(threads.map(one, calls))


def _get(client: Any, key: str, extent: tuple[int, int] | None = None) -> tuple[bytes, str]:
    """Return an object, or as much of a range as it has, with its version."""
    result = client.get(key, options={"range": extent} if extent else {})
    version = _version(result.meta)
    return result.bytes().to_bytes(), version


def _head(client: Any, key: str) -> tuple[int, str]:
    meta = client.head(key)
    return meta["size"], _version(meta)


def _version(meta: Any) -> str:
    return str(meta["e_tag"] or meta["last_modified"])


def _list(client: Any, prefix: str, limit: int | None = None) -> list[str]:
    keys: list[str] = []
    for page in client.list(prefix or None):
        keys += [meta["path"] for meta in page]
        if limit is not None and len(keys) >= limit:
            break
    return keys


def _put(client: Any, key: str, data: bytes | Path) -> None:
    size = len(data) if isinstance(data, bytes) else data.stat().st_size
    client.put(key, data, chunk_size=_part_bytes(size), max_concurrency=_CONCURRENT_PARTS)


def _copy(client: Any, key: str, source: str) -> None:
    size = client.head(source)["size"]
    if size <= _MAX_SERVER_COPY_BYTES:
        client.copy(source, key)
        return
    step = _part_bytes(size)
    writer = open_writer(client, key, buffer_size=step, max_concurrency=_CONCURRENT_PARTS)
    for start in range(0, size, step):
        writer.write(client.get_range(source, start=start, end=min(size, start + step)))
    writer.close()


def _delete(client: Any, key: str, *more: str) -> None:
    with suppress(FileNotFoundError):
        client.delete([key, *more])


def _part_bytes(size: int) -> int:
    return max(_PART_BYTES, -(-size // _MAX_PARTS))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "get": _get,
    "head": _head,
    "list": _list,
    "put": _put,
    "copy": _copy,
    "delete": _delete,
}


@contextmanager
def _builtin_errors(key: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # Some bad settings, such as an endpoint with no scheme, make obstore panic.
        is_panic = type(error).__name__ == "PanicException"
        if not is_panic and not isinstance(error, Exception):
            raise
        # What follows is a dump of Rust values and the server's reply, which may quote the keys.
        reason = str(error).partition("\n")[0].partition(": <")[0]
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError(errno.ENOENT, reason, key) from None
        if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
            raise PermissionError(errno.EACCES, reason) from None
        if "416 Range Not Satisfiable" in reason:
            raise EOFError(key) from None
        if is_panic or isinstance(
            error, TypeError | ValueError | exceptions.UnknownConfigurationKeyError
        ):
            raise ValueError(reason) from None
        raise OSError(errno.EIO, reason) from None


@functools.lru_cache(16)
def _client_for(settings: bytes) -> Any:
    root, options, environment = pickle.loads(settings)
    os.environ.clear()
    os.environ.update(environment)
    return connect(root, options)


def _serve() -> None:
    """Answer the process at the other end of the pipes, until it goes."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A credential provider may print.
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), replies:
        sys.path[:] = pickle.load(requests)
        while True:
            settings, calls = pickle.load(requests)
            try:
                reply: object = perform(_client_for(settings), calls)
            except Exception as error:
                reply = error
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()


if __name__ == "__main__":
    _serve()
