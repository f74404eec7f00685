"""Folding the log into the index and the Zarr files. The caller holds the exclusive lock.

1. Sync what the log names, and the log.
2. Seal the log, and sync it. From here on, any writer finishes the job.
3. Apply the rows. This overwrites flushed data, but can be done again from the sealed log.
4. Rename a fresh log in.
"""

import os

import numpy as np

from tastore._engine.commit import check_present, local_folder, open_for_writing
from tastore._engine.reclaim import punch_unused, remove_unused_shards
from tastore._engine.snapshot import Snapshot
from tastore._format.codec import VLEN_PREFIX
from tastore._format.geometry import INDEX_FOLDER, index_name
from tastore._format.log import (
    FIRST_RECORD,
    HEAD,
    INTENT,
    LOG,
    SEALED,
    SYNCING,
    encode_head,
    encode_log,
    head_with,
)
from tastore._format.manifest import read_manifest
from tastore._format.zarr import ZARR_JSON, encode_zarr_json, holds_bytes, shard_index
from tastore._model.errors import CorruptionError
from tastore._model.rows import BLOCK_BYTES, DAMAGED, WRITTEN, Rows
from tastore._platform import system


def flush(snapshot: Snapshot) -> None:
    """Make all that is committed durable. The snapshot is spent afterwards."""
    folder = local_folder(snapshot)
    check_present(snapshot)
    if not snapshot.flags & SEALED:
        _sync_committed(snapshot)
        system.store_word(snapshot.words, HEAD, encode_head(snapshot.tip[0], SEALED))
    else:
        # Whoever sealed it may have died before this sync, or seen it fail.
        system.store_word(snapshot.words, HEAD, snapshot.words[HEAD])
    folder.sync(LOG)

    if snapshot.words[INTENT] or snapshot.from_other_boot:
        remove_unused_shards(snapshot)
    for shard, positions in snapshot.overlay.by_shard(snapshot.per_shard):
        logged = snapshot.logged_rows(positions)
        _apply_to_shard(snapshot, shard, logged)
        _apply_to_index(snapshot, shard, logged)
        system.drop_pages(snapshot.log)
    manifest = read_manifest(folder)  # For its attrs, which any handle may have changed.
    folder.put(ZARR_JSON, encode_zarr_json(manifest, snapshot.size, snapshot.header))
    if snapshot.overlay:
        folder.sync_entries(INDEX_FOLDER)
    folder.sync_entries()

    folder.put(LOG, encode_log(manifest.seed, snapshot.size, snapshot.header, snapshot.shards()))
    folder.sync_entries()


def sync_log(snapshot: Snapshot) -> None:
    """Sync the log alone, in such a way that the next flush learns of a failure."""
    check_present(snapshot)
    head = snapshot.words[HEAD]
    system.store_word(snapshot.words, HEAD, head_with(head, SYNCING))
    local_folder(snapshot).sync(LOG)
    system.store_word(snapshot.words, HEAD, head)


def _sync_committed(snapshot: Snapshot) -> None:
    folder = local_folder(snapshot)
    if not folder.durable:
        return
    # After a failed sync the system forgets which pages it owes the disk, and reports the next
    # sync as a success. Only writing them again makes that true.
    rewrite = snapshot.flags & SYNCING
    end = snapshot.tip[0]
    system.store_word(snapshot.words, HEAD, encode_head(end, SYNCING))
    for shard, positions in snapshot.overlay.by_shard(snapshot.per_shard):
        name = snapshot.geometry.shard_name(shard)
        if os.path.exists(folder.path(name)):
            if rewrite or snapshot.from_other_boot:
                _write_values_again(snapshot, folder.open(name), snapshot.logged_rows(positions))
            folder.sync(name)
    if rewrite:
        _write_again(folder.open(LOG), FIRST_RECORD, end)
    folder.sync_entries()
    folder.sync(LOG)


def _write_values_again(snapshot: Snapshot, file: system.Descriptor, rows: Rows) -> None:
    rows = rows[(rows["offset"] > 0) & (rows["length"] > 0)]
    prefix = snapshot.geometry.prefix_bytes
    for offset, length in rows[["offset", "length"]].tolist():
        if prefix:  # No checksum covers it, so a power cut may have kept the value without it.
            system.write_at(file, VLEN_PREFIX.pack(1, length), offset - prefix, prefix)
        if snapshot.flags & SYNCING:
            _write_again(file, offset, offset + length)


def _write_again(file: system.Descriptor, start: int, stop: int) -> None:
    stop = min(stop, system.file_size(file))
    for offset in range(start, stop, BLOCK_BYTES):
        data = np.empty(min(BLOCK_BYTES, stop - offset), np.uint8)
        system.read_at(file, data, offset)
        system.write_at(file, data, offset, len(data))


def _apply_to_shard(snapshot: Snapshot, shard: int, logged: Rows) -> None:
    folder, geometry = local_folder(snapshot), snapshot.geometry
    name = geometry.shard_name(shard)
    rows = snapshot.rows(snapshot.shard_indices(shard), lenient=True)
    if not holds_bytes(geometry, rows).any() and not (rows["state"] == DAMAGED).any():
        system.remove_file(folder.path(name))
        return
    file = open_for_writing(snapshot, name, geometry)
    slots = logged["index"] % geometry.per_shard
    in_log = logged["offset"] < 0
    for slot, offset in zip(slots[in_log].tolist(), logged["offset"][in_log].tolist(), strict=True):
        value = snapshot.log[-offset : geometry.nbytes - offset]
        system.write_at(file, value, geometry.data_start + slot * geometry.nbytes, len(value))
    entries = shard_index(geometry, rows)
    if geometry.slotted:
        # Zarr readers fail on a file that ends in mid-chunk.
        present = entries[entries[:, 1] == geometry.per_chunk * geometry.nbytes]
        system.extend(file, int(present.sum(axis=1).max(initial=0)))
    system.write_at(file, entries, 0, entries.nbytes)
    emptied = np.zeros(len(rows), bool)
    emptied[slots] = logged["state"] != WRITTEN
    punch_unused(file, geometry, rows, emptied)
    folder.sync(name)


def _apply_to_index(snapshot: Snapshot, shard: int, logged: Rows) -> None:
    folder, form = local_folder(snapshot), snapshot.index_format
    slots = logged["index"] % snapshot.per_shard
    try:
        file = snapshot.index_file(shard)
    except CorruptionError:
        columns = form.invalid()  # The other rows stay damaged, but writing can go on.
    else:
        if file is not None:
            file.update(folder, shard, slots, logged)
            return
        columns = form.unwritten(shard)
    form.fill(columns, slots, logged)
    system.make_folder(folder.path(INDEX_FOLDER))
    folder.put(index_name(shard), form.encode(columns))
