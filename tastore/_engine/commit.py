"""Writing values and committing ops. The caller holds the exclusive lock.

Nothing that a committed row points to is ever overwritten here: a value goes to a slot that holds
none, to the end of its shard, or into the log. So an op that dies has changed nothing.
"""

from typing import cast

import numpy as np
from xxhash import xxh3_64_intdigest

from tastore._engine.bulk import checksums_of
from tastore._engine.snapshot import ROW_BACKLOG, Snapshot
from tastore._folders.folder import LocalFolder
from tastore._format.codec import VLEN_PREFIX
from tastore._format.geometry import ZARR_ENTRY_BYTES, Geometry
from tastore._format.log import (
    CHECKSUM,
    HEAD,
    INTENT,
    LOG,
    RECORD,
    encode_head,
    encode_intent,
    encode_notes,
    encode_record,
)
from tastore._model.dtypes import Array
from tastore._model.errors import ArrayNotFoundError, InvalidArgumentError
from tastore._model.limits import MAX_ELEMENT_BYTES
from tastore._model.rows import (
    CLEARED,
    DAMAGED,
    INDEX,
    LENGTH,
    NDIM,
    STATE,
    WRITTEN,
    Block,
    Header,
    Row,
    Rows,
    blank_rows,
    elements_of,
    groups,
    runs,
    set_shapes,
)
from tastore._platform import system
from tastore._platform.pools import run_all
from tastore._platform.system import Buffer, Descriptor

_ALIGNMENT = 64  # Of uncompressed ragged values, so that views of them suit vector code.
_JOINED_BYTES = 256 * 2**10  # Copying less than this is cheaper than another system call.
_THREADED_BYTES = 2**20


def local_folder(snapshot: Snapshot) -> LocalFolder:
    return cast(LocalFolder, snapshot.folder)


def gone(location: str) -> ArrayNotFoundError:
    return ArrayNotFoundError(
        f"The array that this handle opened at {location} has been deleted, moved or replaced. "
        "Open it again."
    )


def check_present(snapshot: Snapshot) -> None:
    """A folder removed by hand may since hold another array, whose files must not be touched."""
    if not snapshot.is_current():
        raise gone(snapshot.folder.location)


def open_for_writing(snapshot: Snapshot, name: str, geometry: Geometry | None = None) -> Descriptor:
    """Open the log, or a shard; with a `geometry`, a missing shard is made."""
    folder: LocalFolder = snapshot.folder  # type: ignore[assignment]
    if file := folder.files.get(name):
        return file
    check_present(snapshot)
    try:
        return folder.open(name)
    except FileNotFoundError:
        if geometry is None:
            raise
    empty_index = b"\xff" * (geometry.chunks_per_shard * ZARR_ENTRY_BYTES)
    # Recovery from a power cut removes the shards that have no rows, but not an emptied one that
    # has been made anew; stock Zarr readers would fail on its half-saved index.
    folder.put(name, empty_index, synced=snapshot.is_listed(int(name.split(".")[1])))
    return folder.open(name)


def commit_one(snapshot: Snapshot, value: Array, previous: Row) -> None:
    """Commit one value that leaves the header as it is: `Commit` without NumPy's overhead."""
    geometry, index = snapshot.geometry, previous[INDEX]
    if geometry.raw:
        stored: Buffer = value
        length = nbytes = value.nbytes
    else:
        stored, nbytes = snapshot.reader.codec.encode(value)
        length = _checked_length(snapshot, stored)
    offset, logged = 0, None
    if geometry.slotted and (previous[STATE] in (WRITTEN, DAMAGED) or _is_logged(snapshot, index)):
        logged = value
        offset = -(snapshot.tip[0] + RECORD.size + snapshot.row_struct.size + CHECKSUM.size)
    elif length:
        shard, slot = divmod(index, geometry.per_shard)
        system.store_word(snapshot.words, INTENT, encode_intent(index, index))
        file = open_for_writing(snapshot, geometry.shard_name(shard), geometry)
        if geometry.slotted:
            offset = geometry.data_start + slot * length
            system.write_at(file, stored, offset, length)
        else:
            (offset,) = _append(file, geometry, [(stored, length)])
    dims: tuple[int, ...] = (0,)
    if geometry.ragged:
        dims = (value.ndim, *value.shape, *(0,) * (snapshot.manifest.width - value.ndim))
    row = (index, WRITTEN, xxh3_64_intdigest(stored), offset, length, nbytes, *dims)
    _commit_row(snapshot, row, 0 if geometry.slotted else previous[LENGTH], logged)


def clear_one(snapshot: Snapshot, previous: Row) -> None:
    """Commit the clearing of one element that has a shape."""
    row = (previous[INDEX], CLEARED, 0, 0, 0, 0, *previous[NDIM:])
    _commit_row(snapshot, row, previous[LENGTH], None)


def _commit_row(snapshot: Snapshot, row: Row, freed: int, logged: Array | None) -> None:
    index, (start, chain) = row[INDEX], snapshot.tip
    size = snapshot.size if index < snapshot.size else index + 1
    nbytes = 0 if logged is None else logged.nbytes
    packed = snapshot.row_struct.pack(*row)
    record, chain = encode_record(chain, size, packed, 1, b"", False, freed, nbytes)
    log = open_for_writing(snapshot, LOG)
    system.write_at(log, record, start, len(record))
    if nbytes:
        system.write_at(log, logged, start + len(record), nbytes)
    end = start + len(record) + nbytes
    head = encode_head(end)
    system.store_word(snapshot.words, HEAD, head)
    system.store_word(snapshot.words, INTENT, 0)
    # What replaying the record would do. Past the map's end, the next use maps the log anew.
    if end <= len(snapshot.log):
        snapshot.overlay.singles[index] = start + RECORD.size
        snapshot.size = size
        snapshot.backlog += ROW_BACKLOG + freed + end - start
        snapshot.tip = end, chain
        snapshot.seen = head


def _is_logged(snapshot: Snapshot, index: int) -> bool:
    overlay = snapshot.overlay
    return bool(overlay.position(index)) if overlay.runs else index in overlay.singles


class Commit:
    """An op on many elements. It streams them to disk, and takes effect at `finish`."""

    def __init__(self, snapshot: Snapshot, header: Header) -> None:
        self._snapshot = snapshot
        self._header = header
        self._geometry = snapshot.geometry
        if header.element_shape != snapshot.header.element_shape:
            self._geometry = Geometry(snapshot.manifest, header.element_shape)
        self._end, self._chain = snapshot.tip
        self._touched: list[int] = []

    def put(self, previous: Rows, values: Block) -> None:
        """Give values to the distinct elements whose present rows are `previous`."""
        indices = previous["index"]
        self._touched += [int(indices.min()), int(indices.max())]
        self._touched = [min(self._touched), max(self._touched)]
        system.store_word(self._snapshot.words, INTENT, encode_intent(*self._touched))
        rows = blank_rows(indices, self._snapshot.manifest.width)
        rows["state"] = WRITTEN
        if self._geometry.slotted:
            self._put_slotted(rows, previous, np.asarray(values))
        else:
            self._put_appended(rows, values)
            self._record(rows, int(previous["length"].sum()))

    def mark(self, rows: Rows, freed: int = 0) -> None:
        """Store rows that have no values."""
        if len(rows):
            self._record(rows, freed)

    def finish(self, size: int, noted: bool = False) -> None:
        """Commit. With `noted`, the next flush has work to do even if nothing else changed."""
        snapshot = self._snapshot
        notes = encode_notes(self._header) if self._header != snapshot.header else b""
        if notes or noted or size != snapshot.size or self._end != snapshot.tip[0]:
            self._write(*encode_record(self._chain, size, notes=notes))
            system.store_word(snapshot.words, HEAD, encode_head(self._end))
            system.store_word(snapshot.words, INTENT, 0)

    def _put_slotted(self, rows: Rows, previous: Rows, values: Array) -> None:
        geometry, snapshot = self._geometry, self._snapshot
        nbytes = geometry.nbytes
        if not nbytes:
            rows["checksum"] = xxh3_64_intdigest(b"")
            self._record(rows)
            return
        values = np.ascontiguousarray(values).reshape(len(rows), -1)
        rows["checksum"] = checksums_of(values)
        rows["length"] = rows["nbytes"] = nbytes
        shards, slots = np.divmod(rows["index"], geometry.per_shard)
        offsets = geometry.data_start + slots * nbytes
        # A slot that the log names may still hold a value that a power cut would bring back.
        taken = (previous["state"] == WRITTEN) | (previous["state"] == DAMAGED)
        if snapshot.overlay:
            taken |= snapshot.overlay.positions(rows["index"]) > 0
        # Gaps keep a run from crossing into another shard, or into or out of taken slots.
        places = rows["index"] + shards + taken * 2**33
        for first, stop in runs(places, places + 1):
            if not taken[first]:
                name = geometry.shard_name(int(shards[first]))
                file = open_for_writing(snapshot, name, geometry)
                run = values[first:stop]
                system.write_at(file, run, int(offsets[first]), run.nbytes)
        logged = values[taken]
        values_at = self._end + RECORD.size + rows.nbytes + CHECKSUM.size
        offsets[taken] = -(values_at + np.arange(len(logged)) * nbytes)
        rows["offset"] = offsets
        self._record(rows, logged=logged)

    def _put_appended(self, rows: Rows, values: Block) -> None:
        snapshot, geometry = self._snapshot, self._geometry
        elements = elements_of(values)
        set_shapes(rows, [element.shape for element in elements])
        encode = snapshot.reader.codec.encode
        total = sum(element.nbytes for element in elements)
        if snapshot.manifest.compression and total >= max(_THREADED_BYTES, 4096 * len(rows)):
            encoded = run_all(encode, elements)
        else:
            encoded = [encode(element) for element in elements]
        chunks = [(stored, _checked_length(snapshot, stored)) for stored, _ in encoded]
        rows["checksum"] = [xxh3_64_intdigest(stored) for stored, _ in chunks]
        rows["length"] = [length for _, length in chunks]
        rows["nbytes"] = [nbytes for _, nbytes in encoded]
        filled = np.flatnonzero(rows["length"])
        for shard, chosen in groups(rows["index"][filled] // geometry.per_shard):
            file = open_for_writing(snapshot, geometry.shard_name(shard), geometry)
            members = filled[chosen]
            rows["offset"][members] = _append(file, geometry, [chunks[k] for k in members.tolist()])

    def _record(self, rows: Rows, freed: int = 0, logged: Array | None = None) -> None:
        nbytes = 0 if logged is None else logged.nbytes
        self._write(
            *encode_record(self._chain, 0, rows.tobytes(), len(rows), b"", True, freed, nbytes)
        )
        if nbytes:
            system.write_at(open_for_writing(self._snapshot, LOG), logged, self._end, nbytes)
            self._end += nbytes

    def _write(self, record: bytes, checksum: int) -> None:
        system.write_at(open_for_writing(self._snapshot, LOG), record, self._end, len(record))
        self._end += len(record)
        self._chain = checksum


def _checked_length(snapshot: Snapshot, stored: Buffer) -> int:
    """The size of text is known only once it is encoded."""
    if snapshot.manifest.dtype.hasobject and len(stored) > MAX_ELEMENT_BYTES:
        raise InvalidArgumentError(
            f"Cannot store {len(stored)} bytes of text as one element of "
            f"{snapshot.folder.location}: the limit is {MAX_ELEMENT_BYTES}. Split the value."
        )
    return len(stored)


def _append(file: Descriptor, geometry: Geometry, chunks: list[tuple[Buffer, int]]) -> list[int]:
    """Write (bytes, length) pairs at the end of a shard, and return their offsets."""
    start = end = max(system.file_size(file), geometry.data_start)
    offsets = []
    pending: list[Buffer] = []
    for stored, length in chunks:
        if geometry.prefix_bytes:
            padding = -(end + geometry.prefix_bytes) % _ALIGNMENT
            pending.append(bytes(padding) + VLEN_PREFIX.pack(1, length))
            end += padding + geometry.prefix_bytes
        offsets.append(end)
        if length < _JOINED_BYTES:
            pending.append(stored)
        else:
            if pending:
                system.write_at(file, b"".join(pending), start, end - start)
            system.write_at(file, stored, end, length)
            start, pending = end + length, []
        end += length
    if pending:
        system.write_at(file, b"".join(pending), start, end - start)
    return offsets
