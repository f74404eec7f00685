"""As much of S3 as tastore uses, in memory. It answers several times as fast as moto's server.

It checks no signature. `test_remote.py` holds it against moto, and `--long` uses moto throughout.
"""

import re
import threading
import uuid
from html import escape, unescape
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from xxhash import xxh3_128_hexdigest

_DATE = "Wed, 01 Jan 2025 00:00:00 GMT"


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes = b""


class _Object:
    def __init__(self, data, headers):
        self.data, self.tag = data, f'"{xxh3_128_hexdigest(data)}"'
        self.metadata = {name: headers[name] for name in headers if name.startswith("x-amz-meta-")}


def _xml(root, content, status=200):
    return Reply(status, {}, f'<?xml version="1.0"?>\n<{root}>{content}</{root}>'.encode())


def _error(status, code):
    return _xml("Error", f"<Code>{code}</Code>", status)


class Model:
    """Buckets of objects."""

    def __init__(self):
        self._turn = threading.Lock()
        self._buckets = {}
        self._uploads = {}  # For each multipart upload, its first request's headers and its parts.

    def answer(self, method, target, body, headers):
        with self._turn:
            reply = self._answer(method, target, body, headers)
        return reply._replace(headers=reply.headers | {"Content-Length": len(reply.body)})

    def _answer(self, method, target, body, headers):
        path, _, query = target.partition("?")
        bucket, _, key = unquote(path[1:]).partition("/")
        query = dict(parse_qsl(query, keep_blank_values=True))
        if method == "PUT" and not key:
            self._buckets[bucket] = {}
            return Reply(200, {})
        if (objects := self._buckets.get(bucket)) is None:
            return _error(404, "NoSuchBucket")
        if "list-type" in query:
            return self._list(objects, query.get("prefix", ""))
        if "delete" in query:
            return self._delete(objects, re.findall("<Key>(.*?)</Key>", body.decode()))
        if "uploads" in query:
            self._uploads[upload := uuid.uuid4().hex] = headers, {}
            return _xml("InitiateMultipartUploadResult", f"<UploadId>{upload}</UploadId>")
        if "uploadId" in query:
            return self._go_on_with_upload(objects, key, method, query, body)
        if method == "PUT":
            return self._put(objects, key, body, headers)
        assert method in ("GET", "HEAD"), f"The model lacks {method} {target}."
        return self._get(objects.get(key), headers.get("range"))

    def _list(self, objects, prefix):
        listed = (
            f"<Contents><Key>{escape(key)}</Key><Size>{len(objects[key].data)}</Size>"
            "<LastModified>2025-01-01T00:00:00Z</LastModified></Contents>"
            for key in sorted(objects)
            if key.startswith(prefix)
        )
        return _xml("ListBucketResult", "".join(listed))

    def _delete(self, objects, escaped_keys):
        for key in escaped_keys:
            objects.pop(unescape(key), None)
        deleted = (f"<Deleted><Key>{key}</Key></Deleted>" for key in escaped_keys)
        return _xml("DeleteResult", "".join(deleted))

    def _go_on_with_upload(self, objects, key, method, query, body):
        if query["uploadId"] not in self._uploads:
            return _error(404, "NoSuchUpload")
        if method == "PUT":
            self._uploads[query["uploadId"]][1][int(query["partNumber"])] = body
            return Reply(200, {"ETag": _Object(body, {}).tag})
        headers, parts = self._uploads.pop(query["uploadId"])
        if method == "DELETE":
            return Reply(204, {})
        objects[key] = _Object(b"".join(parts[number] for number in sorted(parts)), headers)
        return _xml("CompleteMultipartUploadResult", f"<ETag>{objects[key].tag}</ETag>")

    def _put(self, objects, key, body, headers):
        if "if-none-match" in headers and key in objects:
            return _error(412, "PreconditionFailed")
        if "x-amz-copy-source" not in headers:
            objects[key] = _Object(body, headers)
            return Reply(200, {"ETag": objects[key].tag})
        source = unquote(headers["x-amz-copy-source"]).partition("/")[2]
        if source not in objects:
            return _error(404, "NoSuchKey")
        objects[key] = objects[source]
        return _xml("CopyObjectResult", f"<ETag>{objects[key].tag}</ETag>")

    def _get(self, found, extent):
        if found is None:
            return _error(404, "NoSuchKey")
        headers = {"ETag": found.tag, "Last-Modified": _DATE, **found.metadata}
        if extent is None:
            return Reply(200, headers, found.data)
        first, last = map(int, extent.removeprefix("bytes=").split("-"))
        if not (data := found.data[first : last + 1]):
            return _error(416, "InvalidRange")
        headers["Content-Range"] = f"bytes {first}-{first + len(data) - 1}/{len(found.data)}"
        return Reply(206, headers, data)
