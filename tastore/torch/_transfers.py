"""Copies between a GPU and the host that do not wait for the GPU.

The GPU then works through its queue while this thread reads or writes the disk. A large copy also
runs beside that work, on a stream of its own. Only CUDA is treated so: other devices block.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tastore.torch._tensors import CPU

Store = Callable[[list[Tensor]], object]

SIDE_STREAM_MIN_BYTES = 2**20  # A smaller copy takes less time than changing streams does.
MAX_BYTES_UNDER_WAY = 64 * 2**20  # Besides the newest copy. It bounds pinned and GPU memory.


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Like ``tensor.to(device)``, for a CPU tensor that nobody else holds."""
    if device.type != "cuda":
        return tensor.to(device)
    if tensor.nbytes < SIDE_STREAM_MIN_BYTES:
        return tensor.to(device, non_blocking=True)
    return _side_streams(device).upload(tensor)


class Downloads:
    """A queue of tensors on their way to the host, each batch with the function that stores it."""

    def __init__(self) -> None:
        self._queue: deque[_Batch] = deque()
        self._bytes = 0
        self._lock = threading.RLock()  # Each device has a backward thread of its own.

    def add(self, tensors: Sequence[Tensor], store: Store) -> None:
        """Have `store` called with the present values on the CPU: now or later, but in order."""
        with self._lock:
            if not self._queue and not any(tensor.is_cuda for tensor in tensors):
                store([tensor.detach().cpu() for tensor in tensors])
                return
            copies = [_start_download(tensor.detach()) for tensor in tensors]
            streams = {stream for _, stream in copies if stream is not None}
            events = [stream.record_event() for stream in streams]
            batch = _Batch([copy for copy, _ in copies], events, store)
            # The newest stays, so that the GPU is given its next work before that is written.
            while self._queue and (self._bytes > MAX_BYTES_UNDER_WAY or self._queue[0].is_there()):
                self._store_oldest()
            self._queue.append(batch)
            self._bytes += batch.nbytes

    def finish(self) -> None:
        """Wait for all copies, and store them."""
        with self._lock:
            while self._queue:
                self._store_oldest()

    def _store_oldest(self) -> None:
        batch = self._queue[0]  # If the disk fails, it stays for the next try.
        for event in batch.events:
            event.synchronize()
        batch.store(batch.copies)
        self._bytes -= self._queue.popleft().nbytes


class _Batch(NamedTuple):
    """Some tensors on the host, which have their values once the events have happened."""

    copies: list[Tensor]
    events: list[torch.cuda.Event]
    store: Store

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for copy in self.copies)

    def is_there(self) -> bool:
        return all(event.query() for event in self.events)  # type: ignore[no-untyped-call]


def _start_download(tensor: Tensor) -> tuple[Tensor, torch.cuda.Stream | None]:
    """Return a tensor on the host, and the stream that is yet to fill it."""
    if not tensor.is_cuda:
        return tensor.to(CPU, copy=True), None
    if tensor.nbytes < SIDE_STREAM_MIN_BYTES:
        return tensor.to(CPU, non_blocking=True), torch.cuda.current_stream(tensor.device)
    return _side_streams(tensor.device).download(tensor)


class _SideStreams:
    """The two streams of one GPU for large copies, one for each direction.

    `record_stream` keeps PyTorch's allocator from reusing memory that another stream still needs.
    Its allocator of pinned memory sees to that by itself.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._up, self._down = map(torch.cuda.Stream, [device, device])
        self._uploads: deque[tuple[torch.cuda.Event, int]] = deque()
        self._lock = threading.Lock()

    def download(self, tensor: Tensor) -> tuple[Tensor, torch.cuda.Stream]:
        snapshot = tensor.clone()  # The next op may change the tensor while it is being copied.
        snapshot.record_stream(self._down)
        self._down.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._down):
            return snapshot.to(CPU, non_blocking=True), self._down

    def upload(self, tensor: Tensor) -> Tensor:
        pinned, compute = tensor.pin_memory(), torch.cuda.current_stream(self._device)
        with self._lock:
            # A disk that is faster than the GPU's work would otherwise fill the GPU.
            while sum(nbytes for _, nbytes in self._uploads) > MAX_BYTES_UNDER_WAY:
                self._uploads.popleft()[0].synchronize()
            with torch.cuda.stream(self._up):
                copy = pinned.to(self._device, non_blocking=True)
            copy.record_stream(compute)
            compute.wait_stream(self._up)
            self._uploads.append((compute.record_event(), copy.nbytes))
        return copy


_side_streams = cache(_SideStreams)
