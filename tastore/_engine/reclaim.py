"""Giving back the disk space that no row points to. The caller holds the exclusive lock."""

import os
import re
from contextlib import suppress

import numpy as np

from tastore._engine.commit import check_present, local_folder, open_for_writing
from tastore._engine.snapshot import Snapshot
from tastore._format.geometry import PAGE, Geometry
from tastore._format.log import INTENT, decode_intent
from tastore._format.zarr import holds_bytes
from tastore._model.dtypes import Array
from tastore._model.rows import DAMAGED, Rows, runs
from tastore._platform import system
from tastore._platform.system import Descriptor

_SHARD_NAME = re.compile(r"c\.\d+(\.0)*(\.new)?")


def punch_unused(file: Descriptor, geometry: Geometry, rows: Rows, changed: Array) -> None:
    """Punch the gaps between the values of `rows`.

    On the slotted layout, `rows` are all the shard's, and only gaps with a `changed` slot count.
    """
    if geometry.slotted:
        empty = np.flatnonzero(~holds_bytes(geometry, rows))
        changed_before = np.concatenate(([0], np.cumsum(changed[empty])))
        for first, stop in runs(empty, empty + 1):
            if changed_before[stop] > changed_before[first]:
                offset = geometry.data_start + int(empty[first]) * geometry.nbytes
                system.punch(file, offset, (stop - first) * geometry.nbytes)
    elif not (rows["state"] == DAMAGED).any():  # A damaged row's value could be anywhere.
        kept = np.sort(rows[rows["length"] > 0][["offset", "length"]], order="offset")
        # Extents overlap once a shard has been cut short or lost, and then appended to.
        ends = np.maximum.accumulate(kept["offset"] + kept["length"])
        starts = np.append(geometry.data_start, ends)
        stops = np.append(kept["offset"] - geometry.prefix_bytes, system.file_size(file))
        starts, stops = -(-starts // PAGE) * PAGE, stops // PAGE * PAGE
        for at in np.flatnonzero(stops > starts).tolist():
            system.punch(file, int(starts[at]), int(stops[at] - starts[at]))


def wipe_abandoned_values(snapshot: Snapshot) -> None:
    """Wipe what an op that failed or died has written, which stock Zarr readers would see.

    The intent stays set if the op also left new shards: other writers may have those open, so
    only a flush can remove them.
    """
    check_present(snapshot)
    touched = decode_intent(snapshot.words[INTENT])
    geometry = snapshot.geometry
    unused = _unused_shards(snapshot)
    for name in unused:
        file = open_for_writing(snapshot, name)
        if system.file_size(file) > geometry.data_start:
            system.punch(file, geometry.data_start, system.file_size(file))
    first, last = touched.start // geometry.per_shard, touched.stop // geometry.per_shard
    logged = snapshot.all_logged_rows()
    logged = logged[logged["length"] > 0]
    for shard in snapshot.shards():
        if first <= shard <= last:
            indices = snapshot.shard_indices(shard)
            # Superseded values stay too: a power cut would bring their rows back, and a reader
            # that takes no lock may still be at them.
            rows = snapshot.flushed_rows(indices)
            later = logged[logged["index"] // geometry.per_shard == shard]
            if geometry.slotted:
                rows[later["index"] % geometry.per_shard] = later
            else:
                rows = np.concatenate((rows, later))
            changed = (indices >= touched.start) & (indices < touched.stop)
            with suppress(FileNotFoundError):
                name = geometry.shard_name(shard)
                punch_unused(local_folder(snapshot).open(name), geometry, rows, changed)
    if not unused:
        system.store_word(snapshot.words, INTENT, 0)


def remove_unused_shards(snapshot: Snapshot) -> None:
    for name in _unused_shards(snapshot):
        system.remove_file(local_folder(snapshot).path(name))


def _unused_shards(snapshot: Snapshot) -> list[str]:
    used = set(map(snapshot.geometry.shard_name, snapshot.shards()))
    names = os.listdir(snapshot.folder.location)
    return [name for name in names if _SHARD_NAME.fullmatch(name) and name not in used]
