"""The flows that an array has had in eager code, so that a read can go straight to its writes."""

from bisect import bisect_left
from typing import Any, NamedTuple

import numpy as np

from tastore._model.dtypes import Array


class _Stop(NamedTuple):
    version: int
    link: int
    flow: Any


class Trail:
    """Through the last flow alone, a tape that missed one write would lose all those before it.

    It starts anew at a flow that TensorFlow has made, since that may be a ``tf.stop_gradient``.
    """

    def __init__(self) -> None:
        self._stops: list[_Stop] = []

    def ends_in(self, flow: Any) -> bool:
        return bool(self._stops) and flow is self._stops[-1].flow

    def add(self, stamp: Any, flow: Any) -> None:
        if not self.ends_in(flow):
            version, link = stamp.numpy().tolist()
            self._stops.append(_Stop(version, link, flow))

    def after(self, versions: Array) -> tuple[Array, list[Any]]:
        """Return the link of each element written in `versions`, and those links' flows."""
        last = len(self._stops) - 1
        distinct, positions = np.unique(versions, return_inverse=True)
        stops = [
            self._stops[min(last, bisect_left(self._stops, version, key=lambda stop: stop.version))]
            for version in distinct.tolist()
        ]
        links = np.array([stop.link for stop in stops], np.int64)[positions]
        return links, list({stop.link: stop.flow for stop in stops}.values())
