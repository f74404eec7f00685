"""What there is to say about an array, for `tastore info` and for notebooks."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tastore._array.handle import Handle
from tastore._engine.snapshot import Snapshot
from tastore._folders.objects.folder import RemoteFolder
from tastore._model.dtypes import Array, dtype_name
from tastore._model.rows import DAMAGED, STATE_NAMES, UNWRITTEN, Rows
from tastore._model.shapes import PartialShape

Facts = dict[str, Any]


def gather_facts(handle: Handle, max_shards: int | None = None) -> Facts:
    """Read no values. The index is left unread too if it has more than `max_shards` files."""

    def gather(snapshot: Snapshot) -> Facts:
        manifest, header = handle.manifest, snapshot.header
        facts = {
            "path": handle.location,
            "tensor_array_name": manifest.tensor_array_name,
            "dtype": dtype_name(manifest.dtype),
            "layout": manifest.layout,
            "size": snapshot.size,
            "element_shape": handle.element_shape(header),
            "dynamic_size": handle.is_dynamic(header),
            "clear_after_read": manifest.clear_after_read,
            "identical_element_shapes": manifest.identical_element_shapes,
            "compression": manifest.compression,
            "grad_sources": list(header.sources),
            "flushed": snapshot.is_flushed(),
        }
        zeros = sum(stop - first for first, stop in manifest.zero_runs)
        at_least = max(snapshot.shard_count, zeros // snapshot.per_shard)
        if max_shards is None or at_least <= max_shards >= len(snapshot.occupied_shards()):
            facts |= _census(snapshot)
        return facts

    return handle.store.read(gather) | {"attrs": handle.store.read_attrs()}


def _census(snapshot: Snapshot) -> Facts:
    counts = np.zeros(DAMAGED + 1, np.int64)
    nbytes = stored_bytes = 0
    ranges: dict[int, tuple[Array, Array]] = {}
    for shard in snapshot.occupied_shards():
        indices = snapshot.shard_indices(shard)
        rows = snapshot.rows(indices[indices < snapshot.size], lenient=True)
        counts += np.bincount(rows["state"], minlength=len(counts))
        rows = rows[(rows["state"] != UNWRITTEN) & (rows["state"] != DAMAGED)]
        nbytes += int(rows["nbytes"].sum())
        stored_bytes += int(rows["length"].sum())
        if len(rows):
            _widen(ranges, snapshot, rows)
    counts[UNWRITTEN] += snapshot.size - counts.sum()
    return {
        "states": dict(zip((*STATE_NAMES, "damaged"), counts.tolist(), strict=True)),
        "shapes": [
            {"min": low.tolist(), "max": high.tolist()} for _, (low, high) in sorted(ranges.items())
        ],
        "nbytes": nbytes,
        "stored_bytes": stored_bytes,
    }


def _widen(ranges: dict[int, tuple[Array, Array]], snapshot: Snapshot, rows: Rows) -> None:
    """Keep, for each rank, the least and the greatest length of each axis."""
    if not snapshot.geometry.ragged:
        shape = np.array(snapshot.geometry.shape, np.int64)
        ranges[len(shape)] = shape, shape
        return
    for rank in np.unique(rows["ndim"]).tolist():
        dims = np.vstack([rows["shape"][rows["ndim"] == rank, :rank], *ranges.get(rank, ())])
        ranges[rank] = dims.min(axis=0), dims.max(axis=0)


def disk_bytes(handle: Handle) -> int:
    """Count what the files really take, gradients included: a hole in a shard takes nothing."""
    folder = handle.store.folder
    if isinstance(folder, RemoteFolder):
        replies = folder.perform(*(("head", folder.key(name)) for name in folder.names()))
        return sum(size for size, _ in replies)
    total = 0
    for entry in Path(folder.location).rglob("*"):
        with suppress(FileNotFoundError):  # A writer has renamed it since.
            total += 512 * entry.lstat().st_blocks if entry.is_file() else 0
    return total


def labelled(facts: Facts) -> list[tuple[str, str]]:
    """Put the facts into words. The text is the user's in part, and not yet escaped."""
    flags = ("dynamic_size", "clear_after_read", "identical_element_shapes")
    lines = [("path", facts["path"])]
    if facts["tensor_array_name"]:
        lines.append(("name", facts["tensor_array_name"]))
    lines += [
        ("dtype", facts["dtype"]),
        ("layout", facts["layout"]),
        ("size", f"{facts['size']:,}"),
        ("element shape", _shape_text(facts["element_shape"])),
        ("flags", ", ".join(flag for flag in flags if facts[flag]) or "none"),
        ("compression", facts["compression"] or "none"),
    ]
    if "states" in facts:
        states = [f"{count:,} {state}" for state, count in facts["states"].items() if count]
        lines += [
            ("elements", ", ".join(states) or "none"),
            ("shapes", "; ".join(map(_range_text, facts["shapes"])) or "none"),
            ("values", _bytes_text(facts["nbytes"])),
            ("stored", _bytes_text(facts["stored_bytes"])),
        ]
    if "disk_bytes" in facts:
        lines.append(("on disk", _bytes_text(facts["disk_bytes"])))
    if not facts["flushed"]:
        lines.append(("flushed", "no: stock Zarr readers do not see the latest changes"))
    lines.append(("gradients", ", ".join(map(repr, facts["grad_sources"])) or "none"))
    attrs = facts["attrs"]
    lines.append(("attrs", json.dumps(attrs, ensure_ascii=False) if attrs else "none"))
    return lines


def _shape_text(shape: PartialShape) -> str:
    return "unknown" if shape is None else str(shape)


def _range_text(shapes: dict[str, list[int]]) -> str:
    low, high = tuple(shapes["min"]), tuple(shapes["max"])
    return str(low) if low == high else f"{low} to {high}"


def _bytes_text(count: int) -> str:
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"
