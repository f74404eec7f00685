"""The fields that one `Records` shows, and reading them together from one commit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tastore._array import indexing, streaming
from tastore._array.handle import Handle
from tastore._array.records.keys import Keys
from tastore._engine.view import View
from tastore._format.geometry import Geometry
from tastore._format.manifest import RecordsManifest
from tastore._model.dtypes import Array
from tastore._model.errors import UnknownFieldError
from tastore._model.indices import Block, Indices
from tastore._rules import take

Record = dict[str, Any]

_LISTED_NAMES = 20


class Columns:
    """The fields that one `Records` shows, each with a read-only handle. `handle` is on all."""

    def __init__(self, handle: Handle, names: Sequence[str] | None = None) -> None:
        manifest = handle.store.manifest
        assert isinstance(manifest, RecordsManifest)
        self.handle, self.manifest, self.where = handle, manifest, handle.where
        numbers = {name: number for number, name in enumerate(manifest.fields)}
        self.is_selection = names is not None
        self.fields = {name: handle.on_field(numbers[name]) for name in names or numbers}
        self.keys = None if manifest.key is None else Keys(handle.on_field(numbers[manifest.key]))
        self.names = tuple(self.fields)
        self.are_raw = all(Geometry(f.manifest, None).raw for f in self.fields.values())
        self._texts = [name for name, f in self.fields.items() if f.manifest.is_scalar_text]

    def field(self, name: Any) -> Handle:
        if not isinstance(name, str) or name not in self.fields:
            names = list(self.fields)
            more = f" and {len(names) - _LISTED_NAMES} more" * (len(names) > _LISTED_NAMES)
            raise UnknownFieldError(
                f"{self.where} has no field {name!r:.200}; it has {names[:_LISTED_NAMES]}{more}."
            )
        return self.fields[name]

    def close(self) -> None:
        try:
            self.handle.close()
        finally:
            for field in [*self.fields.values(), *([self.keys.handle] if self.keys else [])]:
                field.close()

    def one(self, view: View, index: int) -> Record:
        record = view.read_record(self.names, index)
        return record or self.separate(self.many(view, self._position(view, index)))[0]

    def many(
        self, view: View, indices: Indices, streams: bool = False, stacked: str | None = None
    ) -> Record:
        """Return what each field's ``ta[indices]`` gives; but the field `stacked` as one array."""
        batch: Record = {}
        for name, field in self.fields.items():
            column = view.of(field.number)
            if (values := column.read(indices, not streams)) is not None:
                batch[name] = values
            elif name == stacked:
                batch[name] = streaming.read_stacked(column, field, indices)
            else:
                batch[name] = indexing.many(column, field, indices, streams)
        return self._with_plain_text(batch)

    def padded(
        self, view: View, indices: Indices, fills: Mapping[str, Array]
    ) -> tuple[Record, Record]:
        batch: Record = {}
        lengths: Record = {}
        for name, field in self.fields.items():
            column = view.of(field.number)
            if name in fills:
                batch[name], lengths[name] = indexing.padded(column, field, indices, fills[name])
            else:
                batch[name] = indexing.many(column, field, indices)
        return self._with_plain_text(batch), lengths

    def fills(self, fill: Any) -> dict[str, Array]:
        """Return what each ragged field is padded with."""
        for name in fill if isinstance(fill, Mapping) else ():
            self.field(name)
        return {
            name: indexing.as_fill(field, fill.get(name, 0) if isinstance(fill, Mapping) else fill)
            for name, field in self.fields.items()
            if field.manifest.layout == "ragged"
        }

    def separate(self, batch: Mapping[str, Block]) -> list[Record]:
        values = zip(*map(streaming.separate, batch.values()), strict=True)
        return [dict(zip(batch, record, strict=True)) for record in values]

    def _with_plain_text(self, batch: Record) -> Record:
        for name in self._texts:
            batch[name] = batch[name].tolist()
        return batch

    def _position(self, view: View, index: int) -> Array:
        if not -view.size <= index < view.size:
            raise take.out_of_range(self.where, index, view.size)
        return np.array([index % view.size])
