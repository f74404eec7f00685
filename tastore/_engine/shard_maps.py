"""Maps of shards. A mapped read saves a system call, but its pages count as resident memory."""

import weakref

from tastore._folders.folder import Folder, LocalFolder
from tastore._format.geometry import Geometry
from tastore._model.dtypes import Array
from tastore._platform import system
from tastore._platform.pools import MAPS, Cache

# What all the arrays of a process may keep mapped for ordinary reads. An array that is larger by
# itself is not mapped at all.
MAPPED_BYTES = 256 * 2**20


class _Budget:
    def __init__(self) -> None:
        self._holders: weakref.WeakKeyDictionary[ShardMaps, int] = weakref.WeakKeyDictionary()

    def claim(self, holder: "ShardMaps", nbytes: int) -> bool:
        # A copy of the values: another thread may claim meanwhile.
        claimed = sum(list(self._holders.data.values()))  # type: ignore[attr-defined]
        if claimed + nbytes > MAPPED_BYTES:
            return False
        self._holders[holder] = self._holders.get(holder, 0) + nbytes
        return True


_budget = _Budget()


class ShardMaps:
    """The maps of one array's shards, each cut to what the file held when last measured."""

    def __init__(self, folder: Folder, geometry: Geometry, shard_count: int) -> None:
        self.windows: Cache[int, Array] = Cache()
        self.allowed = isinstance(folder, LocalFolder)
        self._folder = folder
        self._geometry = geometry
        self._shard_count = shard_count
        self._maps: Cache[int, Array] = Cache()
        self._claimed: dict[int, int] = {}

    def for_reading(self, shard: int, end: int) -> Array | None:
        """Return at least `end` bytes of a shard, or None if it is not to be mapped."""
        window = self.windows.get(shard)
        if window is not None and end <= len(window):
            return window
        if not self.allowed or not isinstance(self._folder, LocalFolder):
            return None
        size = self._folder.facts(self._geometry.shard_name(shard)).size
        growth = size - self._claimed.get(shard, 0)
        if size * self._shard_count > 2 * MAPPED_BYTES or not _budget.claim(self, growth):
            self.allowed = False
            return None
        self._claimed[shard] = size
        window = self._window(self._folder, shard, end)
        if shard in self.windows:
            self.windows[shard] = window
            return window
        return MAPS.keep(self.windows, shard, window)

    def for_viewing(self, shard: int, end: int) -> Array | None:
        """Like `for_reading`, but outside the budget: who asks for a view asks for its pages."""
        if not isinstance(self._folder, LocalFolder):
            return None
        return self._window(self._folder, shard, end)

    def _window(self, folder: LocalFolder, shard: int, end: int) -> Array:
        file = folder.open(self._geometry.shard_name(shard))
        size = system.file_size(file)
        if size < end:
            raise EOFError(file.path)
        data = self._maps.get(shard)
        if data is None or len(data) < size:
            # With room to grow, or reading what was just appended would map anew each time.
            data = MAPS.keep(self._maps, shard, system.map_file(file, 2 * size))
        return data[:size]
