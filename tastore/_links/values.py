"""The values of one column of a link, fetched from all its parts' shards in one call.

Entries that are kept may be out of date. A value that passes its checksum is right all the same,
and for one that does not, the part itself is asked.
"""

import dataclasses
import functools
from contextlib import suppress

import numpy as np

from tastore._engine.column import ValueReader
from tastore._engine.files import Mappings, ShardMaps
from tastore._engine.view import View
from tastore._folders.local import LocalFolder
from tastore._folders.objects.folder import RemoteFolder
from tastore._format.codec import Codec
from tastore._format.geometry import Geometry
from tastore._format.index import IndexFormat
from tastore._format.log import FIRST_RECORD
from tastore._format.manifest import Manifest
from tastore._format.notes import record_format
from tastore._kernel import kernel
from tastore._links.parts import PartError
from tastore._links.segments import Segments
from tastore._model.dtypes import Array
from tastore._model.entries import Entries, entry_dtype
from tastore._model.errors import CorruptionError
from tastore._model.indices import Block, groups
from tastore._platform import machine
from tastore._platform.pools import DESCRIPTORS, Cache, descriptor_limit
from tastore._platform.system import Descriptor


class _Readers(Cache[int, Descriptor | None]):
    """The open shard of each segment; None for one that is lost, or may be another array's."""

    def __init__(self, segments: Segments) -> None:
        self._segments = segments

    def __missing__(self, segment: int) -> Descriptor | None:
        shard = self._segments.shards[segment]
        with suppress(FileNotFoundError, NotADirectoryError, PartError):
            file = LocalFolder(shard.folder.location).open(shard.name)
            if self._segments.read(segment, lambda view, _: view.log.file.is_current()):
                return DESCRIPTORS.keep(self, segment, file)
        return None


class LinkValues(ValueReader):
    """The reader of those segments of a column that have one `compression`."""

    def __init__(self, segments: Segments, manifest: Manifest, compression: str | None) -> None:
        self.manifest = manifest = dataclasses.replace(manifest, compression=compression)
        self.geometry = geometry = Geometry(manifest, manifest.element_shape)
        self.codec = None if geometry.raw else Codec(manifest)
        self.folder = folder = segments.parts.folder
        self._segments = segments
        readers = maps = self._bucket = None
        if isinstance(folder, RemoteFolder):
            self._bucket = RemoteFolder(folder.bucket, "")
        else:
            readers = _Readers(segments)
            maps = ShardMaps(LocalFolder(folder.location), readers, Mappings(), segments.count)
        # It only copies. It is given entries whose index is their segment, as a shard of one.
        self._kernel = kernel.Column(
            log=_empty_log(manifest),
            number=0,
            seed=0,
            dtype=manifest.dtype,
            shape=None if geometry.ragged else geometry.shape,
            raw=geometry.raw,
            compressed=compression is not None,
            slotted=geometry.slotted,
            per_shard=1,
            data_start=geometry.data_start,
            prefix_bytes=geometry.prefix_bytes,
            entry_dtype=entry_dtype(manifest.width),
            field_starts=IndexFormat(manifest, geometry).field_starts,
            zero_bounds=np.empty(0, np.int64),
            indexes={},
            readers=readers,
            maps=maps,
            writers=None,
            decode=None,
            threads=machine.core_count(),
            open_files=descriptor_limit(),
        )

    def read(self, segment: int, entry: Entries, mapped: bool) -> Array | None:
        """Like `View.read`, given a written element's entry, which this overwrites."""
        if self._bucket is not None:
            return None
        shape = self.geometry.shapes(entry)[0]
        entry["index"] = segment
        if self.codec is None:
            value = np.empty(shape, self.manifest.dtype)
            return None if self._kernel.copy(entry, value, 0, mapped, True) else value
        stored = np.empty(entry["length"][0], np.uint8)
        if self._kernel.copy(entry, stored, 0, mapped, True):
            return None
        return self.codec.decode(stored.tobytes(), shape)

    def fetch(self, entries: Entries, out: Block, mapped: bool, stride: int = 0) -> list[int]:
        failed = self.copy(entries, out, mapped, stride, checked=True)
        if not failed:
            return failed
        places, lost = np.array(failed), []
        for segment, group in groups(self._segments.holding(entries["index"][places])):
            self._segments.relocated.add(segment)
            at = places[group]
            targets = self._targets(entries, out, stride, at)
            fetch = functools.partial(_fetch_from_part, entries["index"][at], targets)
            with suppress(PartError):
                at = at[self._segments.read(segment, fetch)]
            lost += at.tolist()
        return sorted(lost)

    def copy(
        self, entries: Entries, out: Block, mapped: bool, stride: int, checked: bool
    ) -> list[int]:
        """Like `fetch`, but only from where the entries say."""
        located = np.frombuffer(bytearray(entries.tobytes()), entries.dtype)  # Quicker than copy().
        located["index"] = self._segments.holding(entries["index"])
        if self._bucket is not None:
            try:
                self._download(self._bucket, located, out, stride)
            except (EOFError, FileNotFoundError):
                self._kernel.copy(located, out, stride, False, False)  # For the zero elements.
                return np.flatnonzero(entries["length"]).tolist()
        return self._kernel.copy(located, out, stride, mapped, checked)

    def value_damage(self, entry: Entries) -> CorruptionError:
        def describe(view: View, shift: int) -> CorruptionError:
            return view.column.value_damage(view.entries(indices + shift)[0])

        segments, indices = self._segments, np.array([entry["index"]])
        segment = int(segments.holding(indices)[0])
        try:
            cause = segments.read(segment, describe)
        except PartError as error:
            return error
        return segments.parts.damaged(segments.part_of(segment), cause)

    def _download(self, bucket: RemoteFolder, located: Entries, out: Block, stride: int) -> None:
        at = np.flatnonzero((located["length"] > 0) & (located["offset"] >= 0))
        requests, root = [], len(bucket.location)
        for (segment, offset), target in zip(
            located[["index", "offset"]][at].tolist(),
            self._targets(located, out, stride, at),
            strict=True,
        ):
            shard = self._segments.shards[segment]
            requests.append((f"{shard.folder.location[root:]}/{shard.name}"[1:], offset, target))
        bucket.read_many(requests)

    def _targets(self, entries: Entries, out: Block, stride: int, at: Array) -> list[Array]:
        """Return the bytes of `out` that the entries at those positions go to."""
        if isinstance(out, list):
            return [np.frombuffer(out[position], np.uint8) for position in at.tolist()]
        sizes = entries["length"].astype(np.int64)
        if self.codec is None:
            sizes = np.where(sizes > 0, sizes, self.geometry.bytes_in_memory(entries))
        starts = at * stride if stride else (sizes.cumsum() - sizes)[at]
        pairs = zip(sizes[at].tolist(), starts.tolist(), strict=True)
        return [np.frombuffer(out, np.uint8, size, start) for size, start in pairs]


def _fetch_from_part(indices: Array, targets: list[Array], view: View, shift: int) -> list[int]:
    failed = view.column.fetch(view.entries(indices + shift), targets, mapped=False)
    if failed:
        view.check_is_to_blame()
    return failed


def _empty_log(manifest: Manifest) -> kernel.Log:
    form, start = record_format(manifest), kernel.Point(FIRST_RECORD, 0, 0, 0)
    data = np.zeros(FIRST_RECORD, np.uint8)
    return kernel.Log(data, len(data), False, form.header.size, form.widths, start)
