"""Where in the log each element's latest row lies."""

from collections.abc import Iterator
from itertools import repeat

import numpy as np

from tastore._model.dtypes import Array

# A record of this many consecutive elements is kept as one run: a dict would cost a hundred bytes
# an element, which an op on millions cannot afford.
_MIN_RUN = 4096


class Overlay:
    """Maps element indices to log positions; 0 means that the log has no row for it."""

    def __init__(self, row_bytes: int) -> None:
        self.singles: dict[int, int] = {}
        self.runs: dict[int, range] = {}  # By the position of the first row.
        self._row_bytes = row_bytes

    def __bool__(self) -> bool:
        return bool(self.singles or self.runs)

    def add(self, indices: Array, position: int) -> None:
        """Note the rows of one record. Adding it again does no harm."""
        if len(indices) >= _MIN_RUN and (np.diff(indices) == 1).all():
            self.runs = self.runs | {position: range(int(indices[0]), int(indices[-1]) + 1)}
        else:
            positions = range(position, position + len(indices) * self._row_bytes, self._row_bytes)
            self.singles.update(zip(indices.tolist(), positions, strict=True))

    def position(self, index: int) -> int:
        latest = self.singles.get(index, 0)
        for start, run in self.runs.items():
            if index in run:
                latest = max(latest, start + (index - run.start) * self._row_bytes)
        return latest

    def positions(self, indices: Array) -> Array:
        found = map(self.singles.get, indices.tolist(), repeat(0))
        return self._with_runs(indices, np.fromiter(found, np.int64, len(indices)))

    def by_shard(self, per_shard: int) -> Iterator[tuple[int, Array]]:
        """Yield each shard that the log names, with the positions of its rows in index order."""
        pairs = np.array(sorted(self.singles.items()), np.int64).reshape(-1, 2)
        singles = np.ascontiguousarray(pairs[:, 0])
        for shard in self.shards(per_shard):
            first = shard * per_shard
            start, stop = singles.searchsorted((first, first + per_shard))
            latest = np.zeros(per_shard, np.int64)
            latest[singles[start:stop] - first] = pairs[start:stop, 1]
            latest = self._with_runs(np.arange(first, first + per_shard), latest)
            yield shard, latest[latest > 0]

    def shards(self, per_shard: int) -> list[int]:
        named = {index // per_shard for index in self.singles}
        for run in self.runs.values():
            named.update(range(run.start // per_shard, run[-1] // per_shard + 1))
        return sorted(named)

    def _with_runs(self, indices: Array, latest: Array) -> Array:
        if self.runs and len(indices):
            lowest, highest = int(indices.min()), int(indices.max())
            for start, run in self.runs.items():
                if run.start <= highest and lowest < run.stop:
                    inside = (indices >= run.start) & (indices < run.stop)
                    positions = start + (indices - run.start) * self._row_bytes
                    np.maximum(latest, positions * inside, out=latest)
        return latest
