"""Reading an array whose ``log`` or ``attrs.arrow`` is damaged or lost, without changing a file."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np

from tastore._model.dtypes import Array
from tastore._model.errors import CorruptionError
from tastore._model.limits import MAX_SIZE
from tastore._model.rows import BLOCK_BYTES, CLEARED, DAMAGED, Header, Rows, blank_rows, row_dtype
from tastore._storage.folder import FileFacts, Folder, Request
from tastore._storage.geometry import Geometry, index_name
from tastore._storage.log import (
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
from tastore._storage.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    Manifest,
    encode_manifest,
    read_manifest,
)
from tastore._storage.store import Store
from tastore._storage.zarr_format import ZARR_JSON, encode_zarr_json

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
# The start of a record, as RECORD packs it.
_RECORD_START = np.dtype(
    [("length", "<u8"), ("size", "<u4"), ("rows", "<u4"), ("notes", "<u4"), ("continues", "<u4")]
)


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
    if base is not None and base.notes is not None:
        size, header, end = base.size, decode_header(base.notes), base.end
        shards = [shard for first, stop in base.notes["shards"] for shard in range(first, stop)]
        for op in _intact_ops(log, base, manifest.width):
            kind = row_dtype(manifest.width)
            rows += [np.frombuffer(log, kind, record.row_count, record.rows_at) for record in op]
            size, end = op[-1].size, op[-1].end
            header = header if op[-1].notes is None else decode_header(op[-1].notes)
    elif described is not None:
        size, header, end = described.size, described.header, FIRST_RECORD
        shards = list(_shards_with_files(folder, Geometry(manifest, header.element_shape), size))
    else:
        return None
    doubted = blank_rows(_named_elements(log, end, manifest.width, size), manifest.width)
    doubted["state"] = DAMAGED
    return _log_of(manifest, encode_log(manifest.seed, size, header, shards), [*rows, doubted], log)


def _word(log: bytes, position: int) -> int:
    return int(np.frombuffer(log, "<u8", 1, 8 * position)[0])


def _intact_ops(log: bytes, record: Record, width: int) -> Iterator[list[Record]]:
    op: list[Record] = []
    view = memoryview(log)
    while following := decode_record(view, record.end, len(log), record.checksum, width):
        record = following
        op.append(record)
        if not record.continues:
            yield op
            op = []


def _shards_with_files(folder: Folder, geometry: Geometry, size: int) -> Iterator[int]:
    for shard in range(-(-size // geometry.per_shard)):
        for name in (index_name(shard), geometry.shard_name(shard)):
            with suppress(*_ABSENT):
                folder.facts(name)
                yield shard
                break


def _named_elements(log: bytes, start: int, width: int, size: int) -> Array:
    """Return the elements that anything from `start` on may have changed.

    Checksums are no help past a broken record, since each seeds the next. So this goes by looks,
    and errs towards naming too many.
    """
    kind = row_dtype(width)
    counts = dict(_likely_records(log, start, kind.itemsize))
    # The start of a record may be what is damaged; it then begins where another ends.
    ends = {start, *(at + RECORD.unpack_from(log, at)[0] for at in counts)}
    named = [np.empty(0, np.int64)]
    for at in ends | set(counts):
        first = at + RECORD.size
        room = (len(log) - first) // kind.itemsize
        if room > 0:
            rows = np.frombuffer(log, kind, room, first)
            rows = rows[: counts.get(at) or _leading_rows(rows)]
            named.append(rows["index"][rows["state"] != 0])  # Zeros do not name element 0.
    indices = np.unique(np.concatenate(named))
    return indices[(indices >= 0) & (indices < size)]


def _likely_records(log: bytes, start: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Yield each position that looks like the start of a record, with its number of rows."""
    stop = len(log) - RECORD.size + 1
    for first in range(start, stop, BLOCK_BYTES):
        found = np.ndarray(min(BLOCK_BYTES, stop - first), _RECORD_START, log, first, (1,))
        places = np.flatnonzero((found["continues"] <= 1) & (found["length"] < 2**40))
        found = found[places]
        rows, notes = found["rows"].astype(np.int64), found["notes"].astype(np.int64)
        logged = found["length"].astype(np.int64) - RECORD.size - CHECKSUM.size
        logged -= notes + rows * row_bytes
        # A record has rows or notes, and only with rows may values follow.
        is_likely = np.where(rows > 0, (notes == 0) & (logged >= 0), logged == 0)
        yield from zip((first + places[is_likely]).tolist(), rows[is_likely].tolist(), strict=True)


def _leading_rows(rows: Rows) -> int:
    """Count the rows up to and including the first that does not look like one."""
    count = 1
    while count < len(rows):
        states = rows["state"][count - 1 : 2 * count]
        if (odd := (states == 0) | (states > CLEARED)).any():
            return count + int(odd.argmax())
        count *= 2
    return len(rows)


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
