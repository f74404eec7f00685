"""The *manifest*, ``attrs.arrow``: what a store was created with, and the user's attrs."""

import dataclasses
import json
import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pyarrow as pa
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from tastore._format.arrow import encode_batch
from tastore._model.dtypes import DType, as_dtype, dtype_name, is_text
from tastore._model.errors import ReadOnlyError, UnimplementedError, damage
from tastore._model.fields import Field, as_fields
from tastore._model.limits import MAX_UNDECLARED_RAGGED_RANK
from tastore._model.shapes import PartialShape, is_full

NEWEST_VERSION = 2
MANIFEST = "attrs.arrow"
ARRAY_LOG, RECORDS_LOG = "log", "commits.log"  # A field may be called "log".

_MARK = b"xxh3:"
_BLANK_DIGEST = b"0" * 16
_JSON_COLUMNS = ("created_attrs", "attrs")
_FIRST_COLUMNS = {"format_version": pa.int32(), "uuid": pa.string()}
_LAST_COLUMNS = {"created_attrs": pa.string(), "attrs": pa.string(), "checksum": pa.string()}


class IsLinkError(ReadOnlyError):
    """The folder holds a link. As an error, it makes code that knows no links leave it alone."""

    uuid: str


def new_uuid() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Manifest:
    """The description of an array, or of one field of records."""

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
    # First, stop, first, stop...: in these runs an unwritten element is zero, and needs no entry.
    zero_bounds: tuple[int, ...] = ()
    created_attrs: dict[str, Any] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    uuid: str = field(default_factory=new_uuid)

    version: ClassVar[int] = 1
    log_name: ClassVar[str] = ARRAY_LOG
    column_folders: ClassVar[tuple[str, ...]] = ("",)
    schema: ClassVar[dict[str, pa.DataType]] = {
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
    }

    @property
    def seed(self) -> int:
        """What goes into the checksums, so that another array's files do not pass for its own."""
        return int(self.uuid[:16], 16)

    @property
    def width(self) -> int:
        """How many dimensions each entry has room for."""
        return max(1, self.max_rank) if self.layout == "ragged" else 0

    @property
    def is_scalar_text(self) -> bool:
        return is_text(self.dtype) and self.element_shape == ()

    @property
    def columns(self) -> tuple["Manifest", ...]:
        return (self,)

    @property
    def zero_runs(self) -> list[tuple[int, int]]:
        return list(zip(self.zero_bounds[::2], self.zero_bounds[1::2], strict=True))

    def to_row(self) -> dict[str, Any]:
        return {"format_version": self.version, **vars(self), "dtype": dtype_name(self.dtype)}

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Self:
        known = {item.name: row[item.name] for item in dataclasses.fields(cls)}
        shape = known["element_shape"]
        known["element_shape"] = None if shape is None else tuple(shape)
        known["zero_bounds"] = tuple(known["zero_bounds"])
        known["dtype"] = as_dtype(known["dtype"])
        return cls(**known)


@dataclass(frozen=True)
class RecordsManifest:
    """The description of records. Each field is a column, in a folder of its name."""

    fields: dict[str, Field]
    size: int
    key: str | None
    capacity: int | None
    created_attrs: dict[str, Any] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    uuid: str = field(default_factory=new_uuid)

    version: ClassVar[int] = 2
    log_name: ClassVar[str] = RECORDS_LOG
    temporary: ClassVar[bool] = False
    schema: ClassVar[dict[str, pa.DataType]] = {
        "kind": pa.string(),
        "fields": pa.list_(
            pa.struct(
                {
                    "name": pa.string(),
                    "dtype": pa.string(),
                    "element_shape": pa.list_(pa.int64()),
                    "layout": pa.string(),
                    "compression": pa.string(),
                }
            )
        ),
        "size": pa.int64(),
        "key": pa.string(),
        "capacity": pa.int64(),
    }

    if TYPE_CHECKING:
        columns: tuple[Manifest, ...] = field(init=False)

    def __post_init__(self) -> None:
        # Not a cached property: in Python 3.11 those take a lock, which a fork may inherit held.
        columns = tuple(self._column(*item) for item in enumerate(self.fields.values()))
        object.__setattr__(self, "columns", columns)

    @property
    def seed(self) -> int:
        return int(self.uuid[:16], 16)

    @property
    def column_folders(self) -> tuple[str, ...]:
        return tuple(self.fields)

    def _column(self, number: int, spec: Field) -> Manifest:
        shape = spec.element_shape
        return Manifest(
            dtype=spec.dtype,
            layout="stacked" if is_full(shape) else "ragged",
            compression=spec.compression,
            size=self.size,
            dynamic_size=True,
            element_shape=shape,
            identical_element_shapes=False,
            clear_after_read=False,
            tensor_array_name="",
            max_rank=MAX_UNDECLARED_RAGGED_RANK if shape is None else len(shape),
            uuid=xxh3_128_hexdigest(f"{self.uuid}/{number}".encode()),
        )

    def to_row(self) -> dict[str, Any]:
        row = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        row["fields"] = [
            {"name": name}
            | {
                key: column.to_row()[key]
                for key in ("dtype", "element_shape", "layout", "compression")
            }
            for name, column in zip(self.fields, self.columns, strict=True)
        ]
        return {"format_version": self.version, "kind": "records", **row}

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Self:
        known = {item.name: row[item.name] for item in dataclasses.fields(cls)}
        known["fields"] = as_fields(
            {
                one["name"]: Field(
                    one["dtype"], one["element_shape"], compression=one["compression"]
                )
                for one in row["fields"]
            }
        )
        return cls(**known)


StoreManifest = Manifest | RecordsManifest


def encode_manifest(manifest: StoreManifest) -> bytes:
    row = manifest.to_row() | {"checksum": (_MARK + _BLANK_DIGEST).decode()}
    row |= {name: json.dumps(row[name]) for name in _JSON_COLUMNS}
    schema = pa.schema(_FIRST_COLUMNS | manifest.schema | _LAST_COLUMNS)
    return _with_digest(encode_batch(pa.RecordBatch.from_pylist([row], schema)))


def encode_link_manifest(uuid: str) -> bytes:
    """Return a link's ``attrs.arrow``, which only names it: each version has its own manifest."""
    version = pa.array([2], _FIRST_COLUMNS["format_version"])
    columns = {"uuid": pa.array([uuid]), "kind": pa.array(["link"])}
    return encode_checked_row({"format_version": version, **columns})


def encode_checked_row(columns: dict[str, pa.Array]) -> bytes:
    """Return an Arrow file of one row, with the file's own checksum as its last column."""
    checksum = pa.array([(_MARK + _BLANK_DIGEST).decode()])
    return _with_digest(encode_batch(pa.record_batch(columns | {"checksum": checksum})))


def decode_checked_row(data: bytes) -> pa.RecordBatch | None:
    """Return the one row of a file, or None if the file fails its checksum."""
    # Before pyarrow sees it: Arrow's own validation lets some damage through.
    return pa.ipc.open_file(pa.py_buffer(data)).get_batch(0) if data == _with_digest(data) else None


def decode_manifest(data: bytes, location: str) -> StoreManifest:
    """Return what an ``attrs.arrow`` describes. Raises IsLinkError if that is a link."""
    if (batch := decode_checked_row(data)) is None:
        raise damage(location, MANIFEST, "fails its checksum")
    (row,) = batch.to_pylist()
    if row["format_version"] > NEWEST_VERSION:
        raise UnimplementedError(
            f"Cannot open {location}: it has format version {row['format_version']}, but "
            f"this tastore reads up to version {NEWEST_VERSION}. Upgrade tastore."
        )
    if row.get("kind") == "link":
        error = IsLinkError(
            f'{location} is a link, which is read-only. Open it with mode="r", add parts with '
            "tastore.link, or make an ordinary array of it with tastore.copy."
        )
        error.uuid = row["uuid"]
        raise error
    return manifest_of_row(row | {name: json.loads(row[name]) for name in _JSON_COLUMNS})


def manifest_of_row(row: dict[str, Any]) -> StoreManifest:
    return (Manifest if row["format_version"] == 1 else RecordsManifest).from_row(row)


def _with_digest(data: bytes) -> bytes:
    """Fill in the last column with the hash of the whole file, that column being zeros."""
    before, mark, rest = data.rpartition(_MARK)
    after = rest[len(_BLANK_DIGEST) :]
    digest = xxh3_64_hexdigest(before + mark + _BLANK_DIGEST + after)
    return before + mark + digest.encode() + after
