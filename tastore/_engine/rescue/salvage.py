"""Reading an array whose ``log`` or ``attrs.arrow`` is damaged or lost, without changing a file."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np

from tastore._engine.rescue.log_remains import misnamed_element, named_elements
from tastore._engine.store import Store
from tastore._folders.folder import FileFacts, Folder, Request
from tastore._format.geometry import Geometry, index_name
from tastore._format.log import (
    CHECKSUM,
    FIRST_RECORD,
    HEAD,
    LOG,
    RECORD,
    Record,
    decode_head,
    decode_header,
    decode_record,
    encode_head,
    encode_log,
    encode_record,
)
from tastore._format.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    Manifest,
    encode_manifest,
    read_manifest,
)
from tastore._format.zarr import ZARR_JSON, encode_zarr_json
from tastore._model.dtypes import Array
from tastore._model.errors import CorruptionError
from tastore._model.limits import MAX_SIZE
from tastore._model.rows import DAMAGED, Header, Rows, blank_rows, row_dtype

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class _Described(NamedTuple):
    """The array as of the last flush, according to zarr.json."""

    manifest: Manifest
    size: int
    header: Header


class _PatchedFolder:
    """A folder with some files served from memory."""

    def __init__(self, folder: Folder, patches: dict[str, bytes]) -> None:
        self._folder = folder
        self._patches = patches
        self.location = folder.location
        self.piece_bytes = folder.piece_bytes
        self.map_pool = folder.map_pool

    def reopened(self) -> Self:
        return type(self)(self._folder.reopened(), self._patches)

    def child(self, name: str) -> Self:
        return type(self)(self._folder.child(name), {})

    def read(self, name: str) -> bytes:
        return self._patches[name] if name in self._patches else self._folder.read(name)

    def facts(self, name: str) -> FileFacts:
        if name in self._patches:
            return FileFacts(len(self._patches[name]), 0)
        return self._folder.facts(name)

    def map(self, name: str, growing: bool = False) -> tuple[Array, FileFacts]:
        if name in self._patches:
            return np.frombuffer(self._patches[name], np.uint8), self.facts(name)
        return self._folder.map(name, growing)

    def read_many(self, requests: Sequence[Request]) -> None:
        self._folder.read_many(requests)


def salvage(folder: Folder) -> tuple[Store, list[str]] | None:
    """Open what is left of an array, and say what is lost. None if too little is left."""
    described = _read_zarr_json(folder)
    patches, losses = {}, []
    try:
        manifest = read_manifest(folder)
    except (CorruptionError, *_ABSENT):
        if described is None:
            return None
        manifest = described.manifest
        patches[MANIFEST] = encode_manifest(manifest)
        losses.append(
            f"The file {MANIFEST!r} of {folder.location} is damaged or lost, so its attrs are "
            "those of the last flush."
        )
    with suppress(CorruptionError):
        return Store(_PatchedFolder(folder, patches), manifest), losses
    if described is not None and described.manifest.uuid != manifest.uuid:
        described = None
    log = _rebuilt_log(folder, manifest, described)
    if log is None:
        return None
    losses.append(
        f"The file {LOG!r} of {folder.location} is damaged or lost, so changes since the last "
        "flush may be lost: elements written since then may be missing, and those replaced or "
        "cleared may have their earlier values, unless what is left of the log names them."
    )
    return Store(_PatchedFolder(folder, patches | {LOG: log}), manifest), losses


def _read_zarr_json(folder: Folder) -> _Described | None:
    """It has no checksum, but says most things twice: it counts only if it agrees with itself."""
    with suppress(*_ABSENT, ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
        document = json.loads(folder.read(ZARR_JSON))
        attrs = dict(document["attributes"])
        fields = attrs.pop("tastore")
        manifest = Manifest.from_fields(fields | {"attrs": attrs})
        size, header = document["shape"][0], decode_header(fields["flushed"])
        is_usable = fields["format_version"] <= FORMAT_VERSION and size in range(MAX_SIZE + 1)
        is_usable &= len(bytes.fromhex(manifest.uuid)) == 16
        if is_usable and json.loads(encode_zarr_json(manifest, size, header)) == document:
            encode_manifest(manifest)  # Raises unless the fields have the right types.
            return _Described(manifest, size, header)
    return None


def _rebuilt_log(folder: Folder, manifest: Manifest, described: _Described | None) -> bytes | None:
    """Return a log with the ops before the damage, and with what came later marked as damaged."""
    log = b""
    with suppress(*_ABSENT):
        log = folder.read(LOG)
    if len(log) >= FIRST_RECORD and (head := decode_head(_word(log, HEAD))):
        log = log[: head[0]]  # What follows was never committed.
    base = decode_record(memoryview(log), FIRST_RECORD, len(log), manifest.seed, 0)
    rows: list[Rows] = []
    misnamed: list[int] = []
    if base is not None and base.notes is not None:
        size, header, end = base.size, decode_header(base.notes), base.end
        shards = [shard for first, stop in base.notes["shards"] for shard in range(first, stop)]
        last, op, kind = base, [], row_dtype(manifest.width)
        for last in _intact_records(log, base, manifest.width):
            op.append(np.frombuffer(log, kind, last.row_count, last.rows_at))
            if not last.continues:
                rows += op
                size, end, op = last.size, last.end, []
                header = header if last.notes is None else decode_header(last.notes)
        misnamed = misnamed_element(log, last, manifest.width)
    elif described is not None:
        size, header, end = described.size, described.header, FIRST_RECORD
        shards = list(_shards_with_files(folder, Geometry(manifest, header.element_shape), size))
    else:
        return None
    geometry = Geometry(manifest, header.element_shape)
    named = named_elements(log, end, manifest.width, geometry.nbytes * geometry.slotted)
    named = np.union1d(named, np.array(misnamed, np.int64))
    doubted = blank_rows(named[(named >= 0) & (named < size)], manifest.width)
    doubted["state"] = DAMAGED
    return _log_of(manifest, encode_log(manifest.seed, size, header, shards), [*rows, doubted], log)


def _word(log: bytes, position: int) -> int:
    return int(np.frombuffer(log, "<u8", 1, 8 * position)[0])


def _intact_records(log: bytes, record: Record, width: int) -> Iterator[Record]:
    view = memoryview(log)
    while following := decode_record(view, record.end, len(log), record.checksum, width):
        yield (record := following)


def _shards_with_files(folder: Folder, geometry: Geometry, size: int) -> Iterator[int]:
    for shard in range(-(-size // geometry.per_shard)):
        for name in (index_name(shard), geometry.shard_name(shard)):
            with suppress(*_ABSENT):
                folder.facts(name)
                yield shard
                break


def _log_of(manifest: Manifest, empty: bytes, blocks: list[Rows], old: bytes) -> bytes:
    """Add one record to an empty log. The `old` log follows it, for the values in that."""
    base = decode_record(memoryview(empty), FIRST_RECORD, len(empty), manifest.seed, 0)
    assert base is not None
    rows = np.concatenate(blocks)
    shift = len(empty) + RECORD.size + rows.nbytes + CHECKSUM.size
    rows["offset"][rows["offset"] < 0] -= shift
    record, _ = encode_record(base.checksum, base.size, rows.tobytes(), len(rows), logged=len(old))
    start = np.frombuffer(empty[:FIRST_RECORD], "<u8").copy()
    start[HEAD] = encode_head(shift + len(old))
    return b"".join((start.tobytes(), empty[FIRST_RECORD:], record, old))
