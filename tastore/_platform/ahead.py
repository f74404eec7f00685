"""Computing the next item of a stream on a thread, while the caller works on this one."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_WORTH_A_THREAD = 300e-6  # Seconds.


class _Task(Generic[K, V]):
    """One call, which may run on a thread of its own that nobody has to stop.

    An executor would have to be shut down, which hangs if the garbage collector does it at a bad
    moment, and it takes no work in a forked child or once the main thread has ended.
    """

    def __init__(self, compute: Callable[[K], V], key: K, threaded: bool) -> None:
        self._compute, self.key, self._pid = compute, key, os.getpid()
        self._outcome: list[V] = []
        self.seconds = 0.0
        self._thread = (
            threading.Thread(target=self._try, name="tastore-ahead") if threaded else None
        )
        try:
            if self._thread:
                self._thread.start()
        except RuntimeError:  # The interpreter is exiting, or there are too many threads.
            self._thread = None

    def result(self) -> V:
        if self._thread and self._pid == os.getpid():
            self._thread.join()
        if not self._outcome:
            self._run()  # Also after a failure, which is then raised in the caller's own thread.
        return self._outcome.pop()

    def _run(self) -> None:
        start = time.perf_counter()
        self._outcome.append(self._compute(self.key))
        self.seconds = time.perf_counter() - start

    def _try(self) -> None:
        with suppress(Exception):
            self._run()


def computed_ahead(compute: Callable[[K], V], keys: Iterable[K]) -> Iterator[tuple[K, V]]:
    """Yield each key with ``compute(key)``, which must be safe to call again."""
    remaining = iter(keys)
    tasks = [_Task(compute, key, threaded=False) for key in islice(remaining, 1)]
    while tasks:
        task = tasks.pop()
        result = task.result()
        threaded = task.seconds >= _WORTH_A_THREAD
        tasks = [_Task(compute, key, threaded) for key in islice(remaining, 1)]
        yield task.key, result
        del result
