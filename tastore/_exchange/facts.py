"""What there is to say about an array, for `tastore info` and for notebooks."""

import json
from typing import Any, cast

import numpy as np

from tastore._array import blocks
from tastore._array.tensor_array import TensorArray
from tastore._model.dtypes import Array, dtype_name
from tastore._model.entries import DAMAGED, STATE_NAMES, UNWRITTEN
from tastore._model.indices import as_index_array
from tastore._model.shapes import PartialShape

Facts = dict[str, Any]


def gather_facts(ta: TensorArray, max_shards: int | None = None) -> Facts:
    """Read no values. The index is left unread too if it has more than `max_shards` files."""
    shards = blocks.occupied_shards(ta, max_shards)
    size = len(ta)  # After the shards, so that it covers them whatever a writer adds.
    facts = {
        "path": str(ta.path),
        "tensor_array_name": ta.tensor_array_name,
        "dtype": dtype_name(ta.dtype),
        "layout": ta.layout,
        "size": size,
        "element_shape": ta.element_shape,
        "dynamic_size": ta.dynamic_size,
        "clear_after_read": ta.clear_after_read,
        "identical_element_shapes": ta.identical_element_shapes,
        "compression": blocks.compression_of(ta),
        "grad_sources": ta.grad_sources(),
        "flushed": blocks.is_flushed(ta),
    }
    if ta.parts is not None:
        facts |= {"version": ta.version, "parts": list(map(str, ta.parts))}
    if shards is not None:
        facts |= _census(ta, shards, size)
    return facts | {"attrs": attrs_of(ta)}


def attrs_of(ta: TensorArray) -> dict[str, Any]:
    """Read the attrs in one step; `dict` would read the file again for each key."""
    return cast(dict[str, Any], ta.attrs).copy()


def _census(ta: TensorArray, shards: list[range], size: int) -> Facts:
    counts = np.zeros(DAMAGED + 1, np.int64)
    nbytes = stored_bytes = 0
    ranges: dict[int, tuple[Array, Array]] = {}  # The least and the greatest dims of each rank.
    for shard in shards:
        found = blocks.describe(ta, as_index_array(shard), lenient=True)
        counts += np.bincount(found.states, minlength=len(counts))
        has_shape = (found.states != UNWRITTEN) & (found.states != DAMAGED)
        nbytes += int(found.nbytes[has_shape].sum())
        stored_bytes += int(found.stored_bytes[has_shape].sum())
        for rank in np.unique(found.ranks[has_shape]).tolist():
            own = found.dims[has_shape & (found.ranks == rank), :rank]
            dims = np.vstack([own, *ranges.get(rank, ())])
            ranges[rank] = dims.min(axis=0), dims.max(axis=0)
    counts[UNWRITTEN] += size - counts.sum()
    return {
        "states": dict(zip((*STATE_NAMES, "damaged"), counts.tolist(), strict=True)),
        "shapes": [
            {"min": low.tolist(), "max": high.tolist()} for _, (low, high) in sorted(ranges.items())
        ],
        "nbytes": nbytes,
        "stored_bytes": stored_bytes,
    }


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
    if "parts" in facts:
        lines += [("link version", str(facts["version"])), ("parts", f"{len(facts['parts']):,}")]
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
