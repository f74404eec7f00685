"""Paths and URLs as users give them."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tastore._model.errors import DTypeError, InvalidArgumentError, storage_error

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://([^/]*)(.*)", re.DOTALL)
_SCHEMES = ("s3", "s3a", "gs", "az")
_MAX_PATH_LENGTH = 2**15  # Far past what a system takes; resolving a longer one takes long.
_BUCKET = re.compile(r"[\w.-]+", re.ASCII)
_PASSWORD = re.compile(r"(?<=://)[^/:]*:.*@|(?<=://)[^/]*@")


def is_url(path: object) -> bool:
    """Tell whether `path` is a URL other than ``file://``."""
    match = _URL.match(path) if isinstance(path, str) else None
    return match is not None and match[1].lower() != "file"


def local_location(path: PathLike) -> str:
    """Return the absolute path, so that a handle outlives a change of directory."""
    if is_url(path):
        raise InvalidArgumentError(
            f"Cannot write to {url_location(str(path))} element by element. Build the array on a "
            "local disk and upload it with tastore.copy, or write it with tastore.from_dask."
        )
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise DTypeError(f"A path must be a str or a Path, got {type(path).__name__}.") from None
    if text.lower().startswith("file://"):
        text = _file_url_path(text)
    if not _is_path(text):
        raise InvalidArgumentError(f"{text!r:.200} is not a path.")
    if text.startswith(tuple(f"{scheme}:/" for scheme in _SCHEMES)):
        raise InvalidArgumentError(
            f"{text!r} looks like a URL that has been through Path, which drops a slash. "
            "Pass a URL as a str."
        )
    try:
        return os.path.realpath(os.path.expanduser(text))
    except OSError as error:  # The working directory has been removed.
        raise storage_error(error, text) from None


def location_of(path: PathLike) -> str:
    """Return the name that an array at `path`, local or not, goes by."""
    return url_location(str(path)) if is_url(path) else local_location(path)


def url_location(url: str) -> str:
    return "/".join(split_url(url)).rstrip("/")


def split_url(url: str) -> tuple[str, str]:
    """Return the bucket's URL and the key prefix, which is taken literally, as S3 tools do."""
    match = _URL.match(url)
    assert match is not None
    scheme, bucket, prefix = match[1].lower(), match[2], match[3].strip("/")
    if scheme not in _SCHEMES:
        raise InvalidArgumentError(
            f"Cannot use a {scheme}:// URL. Give a local path, or a URL that starts with one of "
            f"{', '.join(f'{known}://' for known in _SCHEMES)}."
        )
    has_bad_part = prefix and any(part in ("", ".", "..") for part in prefix.split("/"))
    if not _BUCKET.fullmatch(bucket) or has_bad_part or not prefix.isprintable():
        raise InvalidArgumentError(
            f"{_PASSWORD.sub('***@', url)!r} is not of the form {scheme}://bucket/some/name. "
            "Keys and endpoints go in the AWS_* variables or in storage_options."
        )
    return f"{scheme}://{bucket}", prefix


def _is_path(text: str) -> bool:
    try:
        return 0 < len(text) <= _MAX_PATH_LENGTH and b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False


def _file_url_path(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url, allow_fragments=False)
        if parts.netloc in ("", "localhost") and not parts.query:
            # As `Path.as_uri` writes a name that is not UTF-8.
            return unquote(parts.path, errors="surrogateescape")
    raise InvalidArgumentError(f"{url!r:.200} is not of the form file:///absolute/path.")


def public_path(location: str) -> Path | str:
    """Return a location as users get it: a URL as it is, and a folder as a `Path`."""
    return location if is_url(location) else Path(location)
