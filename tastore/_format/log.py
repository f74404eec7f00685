"""The bytes of ``log``: what was committed since the last flush.

Three words (magic, head, intent) are followed by a base record and then the ops' records. An op
is committed once the head has been moved past its last record.
"""

import functools
import json
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tastore._model.dtypes import Array
from tastore._model.rows import Header, runs
from tastore._platform import system

LOG = "log"
MAGIC = b"tastore\n"
HEAD, INTENT = 1, 2  # Positions, in words.
FIRST_RECORD = 24

# Flags in the head.
SYNCING = 1  # A flush has begun to sync, and has not said that it succeeded.
SEALED = 2  # All is synced and no more will be added; the index may be half updated.
MOVED = 4  # The folder is being, or has been, deleted or replaced.

# The length with logged values, the array's size, the number of rows, the length of the JSON,
# whether the op goes on in the next record, and the bytes that it frees.
RECORD = struct.Struct("<QIIIIQ")
CHECKSUM = struct.Struct("<Q")

ShardRuns = list[tuple[int, int]]


class Record(NamedTuple):
    end: int
    size: int
    row_count: int
    rows_at: int
    notes: dict[str, Any] | None
    continues: bool
    freed: int
    checksum: int


@functools.cache
def row_struct(width: int) -> struct.Struct:
    return struct.Struct(f"<qIQqIII{width}I")


def encode_head(end: int, flags: int = 0) -> int:
    payload = end << 4 | flags
    return payload << 16 | (payload % 65521) ^ 0xA5A5


def flags_of(head: int) -> int:
    return head >> 16 & 15


def head_with(head: int, flags: int) -> int:
    return encode_head(head >> 20, flags_of(head) | flags)


def decode_head(head: int) -> tuple[int, int] | None:
    """Return the committed length and the flags, or None if the word fails its own check."""
    end, flags = head >> 20, flags_of(head)
    return (end, flags) if encode_head(end, flags) == head else None


def encode_intent(first: int, last: int) -> int:
    """Name the elements whose values are being written, for whoever finds the op unfinished."""
    return first << 32 | last + 1


def decode_intent(intent: int) -> range:
    return range(intent >> 32, intent & 0xFFFFFFFF)


def encode_record(
    chain: int,
    size: int,
    rows: bytes = b"",
    row_count: int = 0,
    notes: bytes = b"",
    continues: bool = False,
    freed: int = 0,
    logged: int = 0,
) -> tuple[bytes, int]:
    """Return a record and its checksum; `logged` bytes of values are to follow it.

    Each checksum seeds the next, so the leftovers of an abandoned op never continue a log.
    """
    length = RECORD.size + len(notes) + len(rows) + CHECKSUM.size + logged
    body = RECORD.pack(length, size, row_count, len(notes), continues, freed) + notes + rows
    checksum = xxh3_64_intdigest(body, chain)
    return body + CHECKSUM.pack(checksum), checksum


def decode_record(log: memoryview, start: int, limit: int, chain: int, width: int) -> Record | None:
    """Return the record at `start`, or None unless a whole and intact one ends by `limit`."""
    if start + RECORD.size > limit:
        return None
    length, size, row_count, notes_length, continues, freed = RECORD.unpack_from(log, start)
    rows_at = start + RECORD.size + notes_length
    checksum_at = rows_at + row_count * row_struct(width).size
    if not checksum_at + CHECKSUM.size <= start + length <= limit:
        return None
    checksum = xxh3_64_intdigest(log[start:checksum_at], chain)
    if checksum != CHECKSUM.unpack_from(log, checksum_at)[0]:
        return None
    notes = json.loads(bytes(log[start + RECORD.size : rows_at])) if notes_length else None
    return Record(start + length, size, row_count, rows_at, notes, continues, freed, checksum)


def encode_notes(header: Header, **more: Any) -> bytes:
    return json.dumps(header._asdict() | more).encode()


def decode_header(notes: dict[str, Any]) -> Header:
    shape = notes["element_shape"]
    return Header(
        None if shape is None else tuple(shape), notes["split_count"], tuple(notes["sources"])
    )


def encode_log(seed: int, size: int, header: Header, shards: Sequence[int] | Array) -> bytes:
    """Return an empty log. It lists the shards that have an index, so that a lost one is damage."""
    numbers = np.unique(np.asarray(shards, np.int64))
    listed = [(int(numbers[a]), int(numbers[b - 1]) + 1) for a, b in runs(numbers, numbers + 1)]
    notes = encode_notes(header, shards=listed, boot=system.boot_id())
    base, _ = encode_record(seed, size, notes=notes)
    return MAGIC + struct.pack("<QQ", encode_head(FIRST_RECORD + len(base)), 0) + base
