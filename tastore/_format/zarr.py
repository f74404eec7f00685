"""What stock Zarr readers use: ``zarr.json`` and the index at the start of each shard."""

import json
from typing import Any

import numpy as np

from tastore._format.codec import BLOSC_LEVEL, BLOSC_NAME, ZSTD_LEVEL
from tastore._format.geometry import Geometry
from tastore._format.manifest import Manifest
from tastore._model.dtypes import Array, DType, is_small_float, is_text
from tastore._model.rows import DAMAGED, Header, Rows

ZARR_JSON = "zarr.json"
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


def encode_zarr_json(manifest: Manifest, size: int, header: Header) -> bytes:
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
    # Enough to rescue the values if attrs.arrow or the log is lost.
    own = manifest.to_fields() | {"attrs": {}, "created_attrs": {}, "flushed": header._asdict()}
    document = {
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
        "attributes": manifest.attrs | {"tastore": own},
    }
    return json.dumps(document).encode()


def holds_bytes(geometry: Geometry, rows: Rows) -> Array:
    """Tell which rows' bytes must be kept. A damaged row's slot may hold a value."""
    return np.asarray((rows["length"] > 0) | ((rows["state"] == DAMAGED) & geometry.slotted))


def shard_index(geometry: Geometry, rows: Rows) -> Array:
    """Return the (offset, length) of each inner chunk, given all the rows of a shard."""
    entries = np.full((geometry.chunks_per_shard, 2), _NO_CHUNK, "<u8")
    present = holds_bytes(geometry, rows).reshape(len(entries), -1).any(axis=1)
    if geometry.slotted:
        chunk_bytes = geometry.per_chunk * geometry.nbytes
        entries[present, 0] = geometry.data_start + np.flatnonzero(present) * chunk_bytes
        entries[present, 1] = chunk_bytes
    else:
        entries[present, 0] = rows["offset"][present] - geometry.prefix_bytes
        entries[present, 1] = rows["length"][present] + geometry.prefix_bytes
    return entries
