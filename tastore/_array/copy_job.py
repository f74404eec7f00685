"""One call of `tastore.copy`: describing the new store, building it, and saying what was lost."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from tastore._array import building, compaction, copying
from tastore._array.attrs import as_attrs
from tastore._array.handle import Handle
from tastore._array.one_state import OneState
from tastore._array.opening import is_records
from tastore._array.options import ARRAY_OPTIONS, check_options, new_manifest
from tastore._array.records.columns import Columns
from tastore._array.streaming import Read
from tastore._engine.view import View
from tastore._format.manifest import RecordsManifest, StoreManifest
from tastore._model.errors import InvalidArgumentError, storage_error
from tastore._model.extras import progress_bar
from tastore._model.fields import Field
from tastore._model.locations import PathLike, StorageOptions, location_of
from tastore._publish.locking import run_without_writers


@dataclass(frozen=True)
class CopyJob:
    """A copy that is to be made, with the arguments of `tastore.copy`."""

    source: Handle | PathLike
    field_names: list[str] | None  # Those to copy, if the source is a handle on records.
    location: str
    if_exists: str
    skip_damaged: bool
    progress: bool
    storage_options: StorageOptions
    create_options: dict[str, Any]

    def run(self) -> list[str]:
        """Make the copy, and return a sentence for each thing that had to be left out."""
        source, replace = self.source, building.is_replacing(self.if_exists)
        origin = source.store.folder.location if isinstance(source, Handle) else location_of(source)
        losses: list[str] = []
        while replace and compaction.is_same_folder(origin, self.location):
            try:
                if run_without_writers(self.location, lambda: losses.extend(self._copy(True))):
                    return losses
            except OSError as error:
                raise storage_error(error, self.location) from None
        return self._copy(in_place=False)

    def _copy(self, in_place: bool) -> list[str]:
        source, losses = copying.open_source(self.source, self.skip_damaged, self.storage_options)
        store, build = source.store, partial(self._build, source, in_place)
        if is_records(source):
            # Blocks from different commits could hold a key twice, or belie a ring's count.
            return losses + store.read(lambda view: build(view, OneState(store, view).read))
        return losses + build(source.current(), store.read)

    def _build(self, source: Handle, in_place: bool, view: View, read: Read) -> list[str]:
        location, options, skip_damaged = self.location, self.create_options, self.skip_damaged
        if is_records(source):
            columns = Columns(source, self.field_names)
            handles = list(columns.fields.values())
            manifest = _manifest_of_records(columns, location, options)
        else:
            handles, manifest = [source], _manifest_of_array(source, view, location, options)
        if in_place:
            manifest = compaction.resumable_manifest(source, view, manifest, options)
        hidden = building.building(
            location, manifest, self.if_exists, self.storage_options, is_locked=in_place
        )
        losses: list[str] = []
        with hidden as target, progress_bar(self.progress, "Copying", view.size) as advance:
            if in_place:
                losses += compaction.keep_gradients(source, view, target, options, skip_damaged)
            skipped = copying.copy_elements(handles, target, view, read, skip_damaged, advance)
        if skipped:
            losses.append(
                f"{len(skipped)} damaged elements of {source.where} were left unwritten in "
                f"{location}; its missing() lists them."
            )
        return losses


def _manifest_of_array(
    source: Handle, view: View, where: str, options: dict[str, Any]
) -> StoreManifest:
    """Describe a copy that is like `source` at `view`, but for `options`."""
    check_options(where, options)
    manifest = source.manifest
    inherited = {name: getattr(manifest, name) for name in ARRAY_OPTIONS}
    inherited |= {"size": view.size, "attrs": source.attrs()}
    # Clearing is what a temporary array does by default, and a copy is made to be kept.
    inherited["clear_after_read"] &= not manifest.temporary
    if manifest.layout == "stacked":
        inherited["element_shape"] = view.header.element_shape
    if "element_shape" in options:  # Or a stacked array could not be made ragged by its shape.
        inherited["identical_element_shapes"] = False
    if options.get("size", 0) is None:
        options = options | {"size": view.size}
    copy = new_manifest(where, **inherited | options)
    if copy.size < view.size:
        raise InvalidArgumentError(
            f"Cannot copy {source.where} to {where}: size={copy.size} is less than its "
            f"{view.size} elements."
        )
    return copy


def _manifest_of_records(source: Columns, where: str, options: dict[str, Any]) -> StoreManifest:
    """Describe a copy of the fields that `source` shows."""
    if unknown := sorted(set(options) - {"compression", "attrs"}):
        raise InvalidArgumentError(
            f"Cannot make {where}: unknown options {unknown}. A copy of records takes compression, "
            "for all its fields, and attrs."
        )
    original = source.manifest
    key = original.key if original.key in source.fields else None
    fields = {name: original.fields[name] for name in source.fields}
    if "compression" in options:
        fields |= {
            name: Field(field.dtype, field.element_shape, compression=options["compression"])
            for name, field in fields.items()
            if name != key
        }
    attrs = as_attrs(options.get("attrs", source.handle.attrs()) or {}, where)
    return RecordsManifest(fields, original.size, key, original.capacity, attrs, attrs)
