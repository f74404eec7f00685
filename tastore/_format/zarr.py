"""What stock Zarr readers use: ``zarr.json`` and the index at the start of each shard."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from tastore._format.codec import BLOSC_LEVEL, BLOSC_NAME, ZSTD_LEVEL
from tastore._format.geometry import Geometry
from tastore._format.manifest import Manifest, RecordsManifest, StoreManifest
from tastore._model.dtypes import Array, DType, is_small_float, is_text
from tastore._model.entries import DAMAGED, Entries, Header

ZARR_JSON = "zarr.json"
# The attributes that describe a store. Release 1.0 trusts the first, so records cannot use it.
ARRAY_KEY, RECORDS_KEY = "tastore", "tastore_records"
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_NO_CHUNK = 2**64 - 1


def _item_type(dtype: DType, ragged: bool) -> tuple[Any, Any, dict[str, Any]]:
    """Return Zarr's data type, its fill value and the codec that makes bytes of it."""
    if ragged or dtype.kind == "O":
        return "bytes", "", {"name": "vlen-bytes", "configuration": {}}
    if dtype.kind == "T":
        return "string", "", {"name": "vlen-utf8", "configuration": {}}
    if dtype.kind in "mM":
        unit, scale = np.datetime_data(dtype)
        name = "numpy.datetime64" if dtype.kind == "M" else "numpy.timedelta64"
        configuration = {"unit": unit, "scale_factor": scale}
        return {"name": name, "configuration": configuration}, 0, _LITTLE_ENDIAN
    if is_small_float(dtype):
        # Stock zarr fails to list a whole group that holds a type which it lacks.
        return f"uint{8 * dtype.itemsize}", 0, _LITTLE_ENDIAN
    return dtype.name, {"b": False, "f": 0.0, "c": [0.0, 0.0]}.get(dtype.kind, 0), _LITTLE_ENDIAN


def _compressors(manifest: Manifest) -> list[dict[str, Any]]:
    if manifest.compression == "zstd":
        return [{"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": False}}]
    if manifest.compression == "blosc":
        configuration = {
            "cname": BLOSC_NAME,
            "clevel": BLOSC_LEVEL,
            "shuffle": "shuffle",
            "typesize": 1 if is_text(manifest.dtype) else min(8, manifest.dtype.itemsize),
            "blocksize": 0,
        }
        return [{"name": "blosc", "configuration": configuration}]
    return []


def _array_node(manifest: Manifest, size: int, header: Header) -> dict[str, Any]:
    geometry = Geometry(manifest, header.element_shape)
    data_type, fill_value, serializer = _item_type(manifest.dtype, geometry.ragged)
    edges = [max(1, dim) for dim in geometry.shape]  # A chunk's edge cannot be 0.
    sharding = {
        "chunk_shape": [geometry.per_chunk, *edges],
        "codecs": [serializer, *_compressors(manifest)],
        "index_codecs": [_LITTLE_ENDIAN],
        # A half-written tail is harmless with the index at the start, and fatal at the end.
        "index_location": "start",
    }
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [size, *geometry.shape],
        "data_type": data_type,
        "fill_value": fill_value,
        "chunk_grid": {
            "name": "regular",
            "configuration": {"chunk_shape": [geometry.per_shard, *edges]},
        },
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }


def _field_nodes(manifest: RecordsManifest, size: int) -> dict[str, dict[str, Any]]:
    def unused(name: str) -> str:  # xarray takes a field that is named like an axis for its labels.
        return unused(name + "_") if name in manifest.fields else name

    nodes = {}
    for name, column in zip(manifest.fields, manifest.columns, strict=True):
        node = _array_node(column, size, Header(column.element_shape))
        axes = ["record", *(f"{name}_axis{axis}" for axis in range(1, len(node["shape"])))]
        nodes[name] = node | {"attributes": {}, "dimension_names": list(map(unused, axes))}
    return nodes


def zarr_documents(
    manifest: StoreManifest, size: int, headers: Sequence[Header], appended: int = 0
) -> dict[str, dict[str, Any]]:
    """Return each ``zarr.json`` by its path, the root's last."""
    # Enough to rescue the values if attrs.arrow or the log is lost.
    own: dict[str, Any] = manifest.to_row() | {"attrs": {}, "created_attrs": {}}
    if isinstance(manifest, Manifest):
        attributes = manifest.attrs | {ARRAY_KEY: own | {"flushed": headers[0]._asdict()}}
        return {ZARR_JSON: _array_node(manifest, size, headers[0]) | {"attributes": attributes}}
    nodes = _field_nodes(manifest, size)
    own["flushed"] = {"size": size, "appended": appended}
    group = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": manifest.attrs | {RECORDS_KEY: own},
        # Without it, zarr lists the folder and warns of the files that are not Zarr's.
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": nodes},
    }
    return {f"{name}/{ZARR_JSON}": node for name, node in nodes.items()} | {ZARR_JSON: group}


def encode_document(document: dict[str, Any]) -> bytes:
    return json.dumps(document).encode()


def holds_bytes(geometry: Geometry, entries: Entries) -> Array:
    """Tell which entries' bytes must be kept. A damaged entry's slot may hold a value."""
    return np.asarray((entries["length"] > 0) | ((entries["state"] == DAMAGED) & geometry.slotted))


def shard_index(geometry: Geometry, entries: Entries) -> Array:
    """Return the (offset, length) of each inner chunk, given all the entries of a shard."""
    chunks = np.full((geometry.chunks_per_shard, 2), _NO_CHUNK, "<u8")
    present = holds_bytes(geometry, entries).reshape(len(chunks), -1).any(axis=1)
    if geometry.slotted:
        chunk_bytes = geometry.per_chunk * geometry.nbytes
        chunks[present, 0] = geometry.data_start + np.flatnonzero(present) * chunk_bytes
        chunks[present, 1] = chunk_bytes
    else:
        chunks[present, 0] = entries["offset"][present] - geometry.prefix_bytes
        chunks[present, 1] = entries["length"][present] + geometry.prefix_bytes
    return chunks
