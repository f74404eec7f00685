"""An array as one log shows it: the flushed index with the log's records laid over it."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from tastore._engine.bulk import BulkReader
from tastore._engine.overlay import Overlay
from tastore._folders.folder import Folder
from tastore._format.geometry import Geometry, index_name
from tastore._format.index import IndexFile, IndexFormat
from tastore._format.log import (
    FIRST_RECORD,
    HEAD,
    LOG,
    MAGIC,
    MOVED,
    SEALED,
    Record,
    ShardRuns,
    decode_head,
    decode_header,
    decode_record,
    row_struct,
)
from tastore._format.manifest import Manifest
from tastore._model.dtypes import Array
from tastore._model.errors import CorruptionError, damage
from tastore._model.rows import (
    BLOCK_BYTES,
    DAMAGED,
    STATE,
    UNWRITTEN,
    ZERO,
    Header,
    Row,
    Rows,
    blank_rows,
    groups,
    row_dtype,
)
from tastore._platform import system
from tastore._platform.pools import Cache

# A flush is due at this backlog. Logged and freed bytes count as they are, and each row as
# ROW_BACKLOG, which bounds what opening has to replay to some 57,000 rows.
FLUSH_BACKLOG = 32 * 2**20
ROW_BACKLOG = 512

# Fewer rows than this from one shard are quicker to fetch one by one than through NumPy.
_MIN_VECTOR_ROWS = 12
# A bulk lookup drops the index pages behind it once the array has more shards than this.
_RESIDENT_INDEX_FILES = 64


class Snapshot:
    """It follows its log until a flush replaces that; then `Store` makes a new one."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.log, (self.log_size, self._identity) = folder.map(LOG, growing=True)
        self.log_bytes = self.log.data
        base = None
        if self.log_size >= FIRST_RECORD and self.log_bytes[: len(MAGIC)] == MAGIC:
            base = decode_record(self.log_bytes, FIRST_RECORD, self.log_size, manifest.seed, 0)
        if base is None or base.notes is None:
            raise self._damage("has no intact first record")
        self.words = self.log_bytes[:FIRST_RECORD].cast("Q")
        self.row_struct = row_struct(manifest.width)
        self.overlay = Overlay(self.row_struct.size)
        self.listed: ShardRuns = [(first, stop) for first, stop in base.notes["shards"]]
        self.shard_count = sum(stop - first for first, stop in self.listed)
        self.from_other_boot: bool = base.notes["boot"] != system.boot_id()
        self.size = base.size
        self.base_end = base.end
        # Where the last applied op ends, and its checksum: one tuple, so that Ctrl-C cannot part
        # them.
        self.tip = base.end, base.checksum
        self.backlog = 0
        self.flags = 0
        self.seen = -1  # The head when last caught up; -1 if every use must look again.
        self._replayed_head: int | None = None
        self._indexes: Cache[int, IndexFile] = Cache()
        self._zero_bounds = np.array(manifest.zero_bounds, np.int64)
        self._blank = (0,) * (5 + manifest.width)
        self.flushed_header = decode_header(base.notes)
        self._set_header(self.flushed_header, force=True)

    def catch_up(self) -> bool:
        """Apply what others have committed. Return False if a new snapshot is needed instead."""
        head = self.words[HEAD]
        decoded = decode_head(head)
        if decoded is None:
            raise self._damage("has a head that fails its check")
        end, flags = decoded
        leaving = flags & (SEALED | MOVED)
        if (leaving or end > self.log_size) and not self.is_current():
            return False
        if min(end, self.log_size) > len(self.log):
            return False
        if self.from_other_boot and not flags & SEALED:
            if self._replayed_head is None:
                self._replay(min(end, self.log_size), suspicious=True)
                self._replayed_head = head
            if self.words[HEAD] != self._replayed_head:
                return False
        elif end > self.log_size:
            raise self._damage("is cut short")
        else:
            self._replay(end, suspicious=False)
            if self.tip[0] != end:
                raise self._damage(f"has a broken record at byte {self.tip[0]}")
        self.flags = flags
        self.seen = -1 if leaving else head
        return True

    def is_flushed(self) -> bool:
        return self.tip[0] == self.base_end

    def is_current(self) -> bool:
        """Tell whether the array's log is still the file that this snapshot maps."""
        try:
            size, identity = self.folder.facts(LOG)
        except (FileNotFoundError, NotADirectoryError):
            return False
        if identity == self._identity:
            self.log_size = size
        return identity == self._identity

    def row(self, index: int) -> Row:
        overlay = self.overlay
        position = overlay.position(index) if overlay.runs else overlay.singles.get(index)
        if position:
            return self.row_struct.unpack_from(self.log_bytes, position)
        shard, slot = divmod(index, self.per_shard)
        file = self._indexes.get(shard) or self.index_file(shard, index)
        row = file.row(index, slot) if file else (index, UNWRITTEN, *self._blank)
        if row is None:
            raise self.row_damage(index)
        if row[STATE] == UNWRITTEN and bisect_right(self.manifest.zero_bounds, index) % 2:
            return (index, ZERO, *self._blank)
        return row

    def rows(self, indices: Array, lenient: bool = False) -> Rows:
        """Return the rows of int64 `indices`. If `lenient`, damage is a state and not an error."""
        positions = self.overlay.positions(indices) if self.overlay else None
        if positions is not None and positions.all():
            return self.logged_rows(positions)
        rows = self.flushed_rows(indices)
        if positions is not None:
            logged = positions > 0
            rows[logged] = self.logged_rows(positions[logged])
        states = rows["state"]
        if not lenient and len(states) and states.max() == DAMAGED:
            raise self.row_damage(int(indices[states.argmax()]))
        if len(self._zero_bounds):
            is_zero = self._zero_bounds.searchsorted(indices, "right") % 2 == 1
            states[(states == UNWRITTEN) & is_zero] = ZERO
        return rows

    def logged_rows(self, positions: Array) -> Rows:
        size = self.row_struct.size
        at_every_byte = np.ndarray(positions.max(initial=0) + 1, f"V{size}", self.log, 0, (1,))
        return at_every_byte[positions].view(row_dtype(self.manifest.width))

    def all_logged_rows(self) -> Rows:
        """Return every row that the log has committed, those since superseded too."""
        width, parts = self.manifest.width, []
        position, chain = FIRST_RECORD, self.manifest.seed
        while record := decode_record(self.log_bytes, position, self.tip[0], chain, width):
            position, chain = record.end, record.checksum
            parts.append(self._rows_of(record).tobytes())
        return np.frombuffer(b"".join(parts), row_dtype(width))

    def flushed_rows(self, indices: Array) -> Rows:
        """Return rows as the index files have them, DAMAGED where those fail."""
        width = self.manifest.width
        rows = blank_rows(indices, width)
        whole = rows.view(f"V{rows.itemsize}")  # Copies rows at once, not field by field.
        shards, slots = np.divmod(indices, self.per_shard)
        for shard, chosen in groups(shards):
            try:
                file = self._indexes.get(shard) or self.index_file(shard)
            except CorruptionError:
                rows["state"][chosen] = DAMAGED
                continue
            if file is None:
                continue
            if isinstance(chosen, slice) or len(chosen) >= _MIN_VECTOR_ROWS:
                whole[chosen] = file.rows(indices[chosen], slots[chosen]).view(whole.dtype)
            else:
                for at in chosen.tolist():
                    index = int(indices[at])
                    row = file.row(index, int(slots[at])) or (index, DAMAGED, *self._blank)
                    whole[at] = self.row_struct.pack(*row)
            if self.shard_count > _RESIDENT_INDEX_FILES:
                system.drop_pages(file.data)
        return rows

    def is_listed(self, shard: int) -> bool:
        position = bisect_right(self.listed, shard, key=lambda run: run[0])
        return position > 0 and shard < self.listed[position - 1][1]

    def shards(self) -> list[int]:
        """Return the shards that have any row, flushed or logged."""
        listed = (shard for first, stop in self.listed for shard in range(first, stop))
        return sorted({*listed, *self.overlay.shards(self.per_shard)})

    def occupied_shards(self) -> list[int]:
        """Return the shards in which any element is not unwritten."""
        shards = set(self.shards())
        for first, stop in self.manifest.zero_runs:
            shards.update(range(first // self.per_shard, (stop - 1) // self.per_shard + 1))
        return sorted(shards)

    def shard_indices(self, shard: int) -> Array:
        return np.arange(shard * self.per_shard, (shard + 1) * self.per_shard)

    def scan(self, lenient: bool = False) -> Iterator[Rows]:
        """Yield, in order, the rows of each shard that has any. The rest were never written."""
        for shard in self.shards():
            indices = self.shard_indices(shard)
            yield self.rows(indices[: self.size - int(indices[0])], lenient)

    def index_file(self, shard: int, index: int | None = None) -> IndexFile | None:
        """Map a shard's index, if it has one. `index` is the element to name in an error."""
        if not self.listed or not self.is_listed(shard):
            return None
        name = index_name(shard)
        try:
            file = IndexFile(self.index_format, self.folder.map(name)[0])
        except FileNotFoundError:
            raise damage(self.folder.location, name, "is missing", index) from None
        except ValueError:
            raise damage(self.folder.location, name, "is cut short or garbled", index) from None
        return self.folder.map_pool.keep(self._indexes, shard, file)

    def row_damage(self, index: int) -> CorruptionError:
        shard = index // self.per_shard
        try:
            self.index_file(shard, index)
        except CorruptionError as error:
            return error
        return damage(
            self.folder.location, index_name(shard), "has a row that fails its guard", index
        )

    def _set_header(self, header: Header, force: bool = False) -> None:
        if force or header.element_shape != self.header.element_shape:
            self.geometry = Geometry(self.manifest, header.element_shape)
            self.per_shard = self.geometry.per_shard
            self.index_format = IndexFormat(self.manifest, self.geometry)
            self.reader = self._reader(self.geometry)
        self.header: Header = header

    def _reader(self, geometry: Geometry) -> BulkReader:
        return BulkReader(self.folder, self.manifest, geometry, self.log, max(1, self.shard_count))

    def _replay(self, limit: int, suspicious: bool) -> None:
        """Apply whole ops up to `limit`, stopping before the first that is not intact.

        If `suspicious`, a power cut may have saved a record without its values, so those are
        checked too. Applying an op twice does no harm, so this may be interrupted anywhere.
        """
        position, chain = self.tip
        op: list[Record] = []
        while record := decode_record(self.log_bytes, position, limit, chain, self.manifest.width):
            position, chain = record.end, record.checksum
            op.append(record)
            self._shed_pages(record)
            if not record.continues:
                header = self.header if record.notes is None else decode_header(record.notes)
                if suspicious and not self._values_intact(op, header):
                    return
                self._apply(op, header)
                op = []

    def _apply(self, op: list[Record], header: Header) -> None:
        self._set_header(header)
        for record in op:
            if record.row_count == 1:
                index = self.row_struct.unpack_from(self.log_bytes, record.rows_at)[0]
                self.overlay.singles[index] = record.rows_at
            elif record.row_count:
                self.overlay.add(self._rows_of(record)["index"], record.rows_at)
            self.backlog += record.row_count * ROW_BACKLOG + record.freed
        self.backlog += op[-1].end - self.tip[0]
        self.size = op[-1].size
        self.tip = op[-1].end, op[-1].checksum

    def _values_intact(self, op: list[Record], header: Header) -> bool:
        reader = self.reader
        if header != self.header:
            reader = self._reader(Geometry(self.manifest, header.element_shape))
        return not any(reader.damaged(self._rows_of(record)) for record in op if record.row_count)

    def _rows_of(self, record: Record) -> Rows:
        self._shed_pages(record)
        dtype = row_dtype(self.manifest.width)
        return np.frombuffer(self.log, dtype, record.row_count, record.rows_at)

    def _shed_pages(self, record: Record) -> None:
        """The log of one huge op must not fill the memory."""
        if record.end > BLOCK_BYTES and record.row_count > _MIN_VECTOR_ROWS:
            system.drop_pages(self.log)

    def _damage(self, problem: str) -> CorruptionError:
        return damage(self.folder.location, LOG, problem)
