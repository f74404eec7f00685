"""``attrs.arrow``: what an array was created with, and the user's attrs."""

import dataclasses
import json
import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from tastore._folders.folder import Folder, LocalFolder
from tastore._model.dtypes import DType, as_dtype, dtype_name
from tastore._model.errors import UnimplementedError, damage
from tastore._model.shapes import PartialShape

FORMAT_VERSION = 1
MANIFEST = "attrs.arrow"

_MARK = b"xxh3:"
_BLANK_DIGEST = b"0" * 16
_JSON_FIELDS = ("created_attrs", "attrs")
_SCHEMA = pa.schema(
    {
        "format_version": pa.int32(),
        "uuid": pa.string(),
        "dtype": pa.string(),
        "layout": pa.string(),
        "compression": pa.string(),
        "size": pa.int64(),
        "dynamic_size": pa.bool_(),
        "element_shape": pa.list_(pa.int64()),
        "identical_element_shapes": pa.bool_(),
        "clear_after_read": pa.bool_(),
        "tensor_array_name": pa.string(),
        "max_rank": pa.int32(),
        "temporary": pa.bool_(),
        "is_gradient": pa.bool_(),
        "zero_bounds": pa.list_(pa.int64()),
        "created_attrs": pa.string(),
        "attrs": pa.string(),
        "checksum": pa.string(),
    }
)


@dataclass(frozen=True)
class Manifest:
    dtype: DType
    layout: str
    compression: str | None
    size: int
    dynamic_size: bool
    element_shape: PartialShape
    identical_element_shapes: bool
    clear_after_read: bool
    tensor_array_name: str
    max_rank: int
    temporary: bool = False
    is_gradient: bool = False
    # First, stop, first, stop...: in these runs an unwritten element is zero, and needs no row.
    zero_bounds: tuple[int, ...] = ()
    created_attrs: dict[str, Any] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    uuid: str = field(default_factory=lambda: uuid.uuid4().hex)

    if TYPE_CHECKING:  # Derived, so not fields.
        # Goes into the checksums, so that another array's files do not pass for this one's.
        seed: int = field(init=False)
        width: int = field(init=False)  # How many dimensions each row has room for.

    def __post_init__(self) -> None:
        # Not cached properties: in Python 3.11 those take a lock, which a fork may inherit held.
        width = max(1, self.max_rank) if self.layout == "ragged" else 0
        object.__setattr__(self, "seed", int(self.uuid[:16], 16))
        object.__setattr__(self, "width", width)

    @property
    def zero_runs(self) -> list[tuple[int, int]]:
        return list(zip(self.zero_bounds[::2], self.zero_bounds[1::2], strict=True))

    def to_fields(self) -> dict[str, Any]:
        fields = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        return {"format_version": FORMAT_VERSION, **fields, "dtype": dtype_name(self.dtype)}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        known = {item.name: fields[item.name] for item in dataclasses.fields(cls)}
        shape = known["element_shape"]
        known["element_shape"] = None if shape is None else tuple(shape)
        known["zero_bounds"] = tuple(known["zero_bounds"])
        known["dtype"] = as_dtype(known["dtype"])
        return cls(**known)


def encode_manifest(manifest: Manifest) -> bytes:
    fields = manifest.to_fields() | {"checksum": (_MARK + _BLANK_DIGEST).decode()}
    fields |= {name: json.dumps(fields[name]) for name in _JSON_FIELDS}
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, _SCHEMA) as writer:
        writer.write_batch(pa.RecordBatch.from_pylist([fields], _SCHEMA))
    return _with_digest(sink.getvalue().to_pybytes())


def _with_digest(data: bytes) -> bytes:
    """Fill in the last column with the hash of the whole file, that column being zeros."""
    before, mark, rest = data.rpartition(_MARK)
    after = rest[len(_BLANK_DIGEST) :]
    digest = xxh3_64_hexdigest(before + mark + _BLANK_DIGEST + after)
    return before + mark + digest.encode() + after


def write_manifest(folder: LocalFolder, manifest: Manifest) -> None:
    folder.put(MANIFEST, encode_manifest(manifest))


def read_manifest(folder: Folder) -> Manifest:
    data = folder.read(MANIFEST)
    # Before pyarrow sees it: Arrow's own validation lets some damage through.
    if data != _with_digest(data):
        raise damage(folder.location, MANIFEST, "fails its checksum")
    (fields,) = pa.ipc.open_file(pa.py_buffer(data)).get_batch(0).to_pylist()
    if fields["format_version"] > FORMAT_VERSION:
        raise UnimplementedError(
            f"Cannot open {folder.location}: it has format version {fields['format_version']}, but "
            f"this tastore reads up to version {FORMAT_VERSION}. Upgrade tastore."
        )
    return Manifest.from_fields(fields | {name: json.loads(fields[name]) for name in _JSON_FIELDS})
