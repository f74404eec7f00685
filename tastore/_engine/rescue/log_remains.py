"""Which elements the unreadable part of a damaged log may have changed."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from tastore._format.log import CHECKSUM, RECORD, Record, decode_record
from tastore._model.dtypes import Array
from tastore._model.rows import BLOCK_BYTES, CLEARED, Rows, row_dtype

_MAX_MENDED_ROWS = 128  # The search for a wrong byte takes the square of this.
# The start of a record, as RECORD packs it.
_RECORD_START = np.dtype(
    [("length", "<u8"), ("size", "<u4"), ("rows", "<u4"), ("notes", "<u4"), ("continues", "<u4")]
)


def named_elements(log: bytes, start: int, width: int, value_bytes: int) -> Array:
    """Return the elements that anything from `start` on may have changed.

    Checksums are no help past a broken record, since each seeds the next. So this goes by looks,
    and errs towards naming too many.
    """
    kind = row_dtype(width)
    counts = dict(_likely_records(log, start, kind.itemsize, value_bytes))
    # The start of a record may be what is damaged; it then begins where another ends.
    ends = {start, *(at + RECORD.unpack_from(log, at)[0] for at in counts)}
    named = [np.empty(0, np.int64)]
    for at in ends | set(counts):
        first = at + RECORD.size
        room = (len(log) - first) // kind.itemsize
        if room > 0:
            rows = np.frombuffer(log, kind, room, first)
            rows = rows[: counts.get(at) or _leading_rows(rows)]
            is_zeroed = (rows["index"] == 0) & (rows["state"] == 0) & (rows["checksum"] == 0)
            named.append(rows["index"][~is_zeroed])
    return np.unique(np.concatenate(named))


def _likely_records(
    log: bytes, start: int, row_bytes: int, value_bytes: int
) -> Iterator[tuple[int, int]]:
    """Yield each position that looks like the start of a record, with its number of rows."""
    stop = len(log) - RECORD.size + 1
    for first in range(start, stop, BLOCK_BYTES):
        found = np.ndarray(min(BLOCK_BYTES, stop - first), _RECORD_START, log, first, (1,))
        places = np.flatnonzero((found["continues"] <= 1) & (found["length"] < 2**40))
        found = found[places]
        rows, notes = found["rows"].astype(np.int64), found["notes"].astype(np.int64)
        logged = found["length"].astype(np.int64) - RECORD.size - CHECKSUM.size
        logged -= notes + rows * row_bytes
        # A record has rows or notes, and at most one value follows for each row.
        values, rest = np.divmod(logged, max(1, value_bytes))
        most = rows if value_bytes else 0
        is_likely = (rows * notes == 0) & (rest == 0) & (values >= 0) & (values <= most)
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


def misnamed_element(log: bytes, last: Record, width: int) -> list[int]:
    """If the record after `last` fails for one wrong byte in an index, return the right index."""
    first, row_bytes = RECORD.size, row_dtype(width).itemsize
    if last.end + first > len(log):
        return []
    length, _, count, *_ = RECORD.unpack_from(log, last.end)
    stop = first + count * row_bytes
    if count > _MAX_MENDED_ROWS or not stop < length <= len(log) - last.end:
        return []
    record = memoryview(bytearray(log[last.end : last.end + length]))
    for row, byte in product(range(first, stop, row_bytes), range(8)):
        found = record[row + byte]
        for guess in range(256):
            record[row + byte] = guess
            if decode_record(record, 0, length, last.checksum, width):
                return [int.from_bytes(record[row : row + 8], "little", signed=True)]
        record[row + byte] = found
    return []
