"""Checking the parts of an array that only other programs read."""

import json

import numpy as np

from tastore._engine.snapshot import Snapshot
from tastore._format.codec import VLEN_PREFIX
from tastore._format.geometry import index_name
from tastore._format.log import HEAD, encode_head
from tastore._format.manifest import read_manifest
from tastore._format.zarr import ZARR_JSON, encode_zarr_json, holds_bytes, shard_index
from tastore._model.errors import damage
from tastore._model.rows import Rows


def check_outside_view(snapshot: Snapshot) -> None:
    """Raise CorruptionError if stock Zarr would not see what tastore sees.

    Between flushes the two differ by design, so only a flushed array is checked.
    """
    folder, geometry = snapshot.folder, snapshot.geometry
    manifest = read_manifest(folder)
    # The head and not the tip, which stays behind it if a power cut has spoilt the first op.
    if snapshot.words[HEAD] != encode_head(snapshot.base_end):
        return
    expected = encode_zarr_json(manifest, snapshot.size, snapshot.header)
    try:
        is_intact = json.loads(folder.read(ZARR_JSON)) == json.loads(expected)
    except (FileNotFoundError, ValueError):
        is_intact = False
    if not is_intact:
        raise damage(folder.location, ZARR_JSON, "is missing or does not describe the array")
    for shard in snapshot.shards():
        rows = snapshot.rows(snapshot.shard_indices(shard))
        index = snapshot.index_file(shard)
        if index is not None and not index.is_whole():
            raise damage(folder.location, index_name(shard), "is no longer the Arrow file it was")
        if holds_bytes(geometry, rows).any():
            name, entries = geometry.shard_name(shard), shard_index(geometry, rows)
            found = np.empty_like(entries)
            folder.read_many([(name, 0, found)])
            end = int(entries[entries[:, 1] < 2**63].sum(axis=1).max())
            if not np.array_equal(found, entries) or folder.facts(name).size < end:
                raise damage(folder.location, name, "has a wrong Zarr index or is cut short")
            if geometry.prefix_bytes:
                _check_prefixes(snapshot, name, rows[rows["length"] > 0])


def _check_prefixes(snapshot: Snapshot, name: str, rows: Rows) -> None:
    found = np.empty((len(rows), VLEN_PREFIX.size), np.uint8)
    starts = (rows["offset"] - VLEN_PREFIX.size).tolist()
    snapshot.folder.read_many([(name, *request) for request in zip(starts, found, strict=True)])
    for (index, length), prefix in zip(rows[["index", "length"]].tolist(), found, strict=True):
        if prefix.tobytes() != VLEN_PREFIX.pack(1, length):
            raise damage(snapshot.folder.location, name, "has a wrong Zarr chunk header", index)
