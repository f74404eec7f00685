"""Paths and URLs as users give them."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from tastore._model.errors import DTypeError, InvalidArgumentError

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://([^/]*)(.*)", re.DOTALL)
_SCHEMES = ("s3", "s3a", "gs", "az")
_BUCKET = re.compile(r"[\w.-]+", re.ASCII)
_PASSWORD = re.compile(r"(?<=://)[^/:]*:.*@|(?<=://)[^/]*@")


def is_url(path: object) -> bool:
    """Tell whether `path` is anywhere but on this machine."""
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
    if not text or "\0" in text:
        raise InvalidArgumentError(f"{text!r} is not a path.")
    if text.startswith(tuple(f"{scheme}:/" for scheme in _SCHEMES)):
        raise InvalidArgumentError(
            f"{text!r} looks like a URL that has been through Path, which drops a slash. "
            "Pass a URL as a str."
        )
    return os.path.realpath(os.path.expanduser(text))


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


def _file_url_path(url: str) -> str:
    parts = urlsplit(url, allow_fragments=False)
    if parts.netloc not in ("", "localhost") or parts.query:
        raise InvalidArgumentError(f"{url!r} is not of the form file:///absolute/path.")
    return unquote(parts.path)
