"""What there is to say about an array or records, for `tastore info` and for notebooks."""

import json
from typing import Any

import numpy as np

from tastore._array import blocks
from tastore._array.blocks import Records, Stored
from tastore._array.tensor_array import TensorArray
from tastore._exchange.exporting import arrays_of, attrs_of
from tastore._exchange.source import UNNAMED
from tastore._model.dtypes import Array, dtype_name
from tastore._model.entries import DAMAGED, STATE_NAMES, UNWRITTEN
from tastore._model.indices import as_index_array
from tastore._model.shapes import PartialShape

Facts = dict[str, Any]
_FLAGS = ("dynamic_size", "clear_after_read", "identical_element_shapes")


def gather_facts(stored: Stored, max_shards: int | None = None) -> Facts:
    """Read no values. The index is left unread too if it has more than `max_shards` files."""
    arrays = arrays_of(stored)
    limit = None if max_shards is None else max(1, max_shards // len(arrays))
    shards = {name: blocks.occupied_shards(ta, limit) for name, ta in arrays.items()}
    size = len(stored)  # After the shards, so that it covers them whatever a writer adds.
    columns = {name: _column_facts(ta) for name, ta in arrays.items()}
    for name, ta in arrays.items() if None not in shards.values() else ():
        columns[name] |= _census(ta, shards[name] or [], size)
    facts = {"path": str(stored.path), "size": size, "flushed": blocks.is_flushed(stored)}
    if stored.parts is not None:
        facts |= {"version": stored.version, "parts": list(map(str, stored.parts))}
    if isinstance(stored, Records):
        facts |= _records_facts(stored, columns)
    else:
        facts |= _array_facts(stored) | columns[UNNAMED]
    return facts | {"attrs": attrs_of(stored)}


def _column_facts(ta: TensorArray) -> Facts:
    return {
        "dtype": dtype_name(ta.dtype),
        "layout": ta.layout,
        "element_shape": ta.element_shape,
        "compression": blocks.compression_of(ta),
    }


def _array_facts(ta: TensorArray) -> Facts:
    flags = {flag: getattr(ta, flag) for flag in _FLAGS}
    return {"tensor_array_name": ta.tensor_array_name, **flags, "grad_sources": ta.grad_sources()}


def _records_facts(records: Records, fields: dict[str, Facts]) -> Facts:
    facts: Facts = {"key": records.key, "capacity": records.capacity, "appended": records.appended}
    if states := [field["states"] for field in fields.values() if "states" in field]:
        facts["states"] = max(states, key=lambda counts: counts["damaged"])  # Else all agree.
        for total in ("nbytes", "stored_bytes"):
            facts[total] = sum(field[total] for field in fields.values())
    return facts | {"fields": fields}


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
    is_records = "fields" in facts
    lines = [("path", facts["path"]), *(_records_lines if is_records else _array_lines)(facts)]
    if "parts" in facts:
        lines += [("link version", str(facts["version"])), ("parts", f"{len(facts['parts']):,}")]
    if "states" in facts:
        states = [f"{count:,} {state}" for state, count in facts["states"].items() if count]
        lines.append(("records" if is_records else "elements", ", ".join(states) or "none"))
        if not is_records:
            lines.append(("shapes", _ranges_text(facts["shapes"]) or "none"))
        lines.append(("values", _bytes_text(facts["nbytes"])))
        lines.append(("stored", _bytes_text(facts["stored_bytes"])))
    if "disk_bytes" in facts:
        lines.append(("on disk", _bytes_text(facts["disk_bytes"])))
    if not facts["flushed"]:
        lines.append(("flushed", "no: stock Zarr readers do not see the latest changes"))
    if not is_records:
        lines.append(("gradients", ", ".join(map(repr, facts["grad_sources"])) or "none"))
    attrs = facts["attrs"]
    lines.append(("attrs", json.dumps(attrs, ensure_ascii=False) if attrs else "none"))
    return lines


def _array_lines(facts: Facts) -> list[tuple[str, str]]:
    return [
        *([("name", facts["tensor_array_name"])] if facts["tensor_array_name"] else []),
        ("dtype", facts["dtype"]),
        ("layout", facts["layout"]),
        ("size", f"{facts['size']:,}"),
        ("element shape", _shape_text(facts["element_shape"])),
        ("flags", ", ".join(flag for flag in _FLAGS if facts[flag]) or "none"),
        ("compression", facts["compression"] or "none"),
    ]


def _records_lines(facts: Facts) -> list[tuple[str, str]]:
    lines = [("size", f"{facts['size']:,}"), ("key", facts["key"] or "none")]
    if facts["capacity"]:
        lines.append(("ring", f"capacity {facts['capacity']:,}, {facts['appended']:,} appended"))
    for name, field in facts["fields"].items():
        parts = [
            field["dtype"],
            f"shape {_shape_text(field['element_shape'])}",
            _ranges_text(field.get("shapes", [])) if field["layout"] == "ragged" else "",
            field["compression"],
            _bytes_text(field["nbytes"]) if "nbytes" in field else "",
        ]
        lines.append(("field", f"{name}: {', '.join(filter(None, parts))}"))
    return lines


def _ranges_text(shapes: list[dict[str, list[int]]]) -> str:
    return "; ".join(map(_range_text, shapes))


def _shape_text(shape: PartialShape) -> str:
    return "unknown" if shape is None else str(shape)


def _range_text(shapes: dict[str, list[int]]) -> str:
    low, high = tuple(shapes["min"]), tuple(shapes["max"])
    return str(low) if low == high else f"{low} to {high}"


def _bytes_text(count: int) -> str:
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"
