"""Copying a store onto itself to give back space. In all else it must stay what it was."""

import dataclasses
import os
from typing import Any

from tastore._array import copying
from tastore._array.building import Draft
from tastore._array.gradient_arrays import folder_name
from tastore._array.handle import Handle
from tastore._array.opening import start_store
from tastore._engine.transaction import Transaction
from tastore._engine.view import View
from tastore._folders.local import LocalFolder
from tastore._format.manifest import Manifest, StoreManifest, new_uuid
from tastore._model.errors import ArrayNotFoundError, CorruptionError, InvalidArgumentError
from tastore._model.locations import is_url
from tastore._platform import system
from tastore._publish.locking import GRADIENT_FOLDER

# The options that leave every element's dtype and shape, and the size, as they are.
_HARMLESS_OPTIONS = {"compression", "attrs", "tensor_array_name", "clear_after_read"}


def is_same_folder(first: str, second: str) -> bool:
    """Compare by identity: a bind mount, or a filesystem that ignores case, gives more names."""
    are_folders = all(not is_url(one) and os.path.isdir(one) for one in (first, second))
    try:
        return are_folders and os.path.samefile(first, second)
    except FileNotFoundError:
        return False


def resumable_manifest(
    source: Handle, view: View, copy: StoreManifest, options: dict[str, Any]
) -> StoreManifest:
    """Return `copy` as the call that made `source` would describe it, but for `options`."""
    original = source.store.manifest
    if isinstance(original, Manifest) and isinstance(copy, Manifest):
        if set(options) <= _HARMLESS_OPTIONS:
            kept = {name: getattr(copy, name) for name in (*_HARMLESS_OPTIONS, "uuid", "temporary")}
            copy = dataclasses.replace(original, **kept)
        elif view.header.sources:
            raise InvalidArgumentError(
                f"Cannot copy {source.where} onto itself with "
                f"{sorted(set(options) - _HARMLESS_OPTIONS)}: its gradients for "
                f"{list(view.header.sources)} would no longer fit. Drop them with drop_grad, or "
                "copy it to another path."
            )
    created = copy.attrs if "attrs" in options else original.created_attrs
    return dataclasses.replace(copy, created_attrs=created)


def keep_gradients(
    source: Handle, view: View, target: Draft, options: dict[str, Any], skip_damaged: bool
) -> list[str]:
    """Give an empty `target` the header and the gradients of `source`. Say what had to be lost."""
    if not isinstance(source.store.manifest, Manifest) or set(options) - _HARMLESS_OPTIONS:
        return []
    losses, kept = [], []
    for name in view.header.sources:
        subfolder = folder_name(source, name)
        try:
            gradient, lost = copying.open_source(
                os.path.join(source.location, subfolder), skip_damaged, None
            )
        except (CorruptionError, ArrayNotFoundError):
            if not skip_damaged:
                raise
            losses.append(f"The gradient of {source.where} for {name!r} is lost.")
            continue
        place = os.path.join(target.location, folder_name(target, name))
        if skipped := _copy_gradient(gradient, place, target, skip_damaged):
            lost.append(f"{len(skipped)} damaged elements of {gradient.where} were left out.")
        losses += lost
        kept.append(name)
    if kept:
        LocalFolder(target.location).sync_entries(GRADIENT_FOLDER)
    header = view.header._replace(sources=tuple(kept))
    target.store.change(lambda empty: Transaction(empty, header).commit())
    return losses


def _copy_gradient(gradient: Handle, place: str, target: Draft, skip_damaged: bool) -> list[int]:
    view = gradient.current()
    manifest = dataclasses.replace(
        gradient.manifest,
        uuid=new_uuid(),
        attrs=gradient.attrs(),
        compression=target.manifest.compression,
        temporary=False,
    )
    system.make_folder(place)
    draft = Draft(start_store(place, manifest, view.header), gradient.where)
    skipped = copying.copy_elements(
        [gradient], draft, view, gradient.read, skip_damaged, lambda count: None
    )
    draft.close()
    return skipped
