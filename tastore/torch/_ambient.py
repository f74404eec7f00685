"""What a step depends on besides its arguments: random numbers, autocast, and modules' state."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from tastore.torch import _internals
from tastore.torch._tensors import CPU

# What one step changed, as it was before: generators by their device, and buffers by their number.
Before = dict[torch.device | int, Tensor]


class Ambient:
    def __init__(self, modules: list[torch.nn.Module], tensors: list[Tensor]) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
        self._autocast = {kind: _autocast_state(kind) for kind in kinds}
        self._modes = [(module, module.training) for module in modules]
        self._places = [
            (module, name)
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
            if not buffer.requires_grad
        ]
        self._stamps = [_stamp(buffer) for buffer in self._buffers()]
        self._copies = [buffer.clone() for buffer in self._buffers()]
        self._changing: set[int] = set()
        self._devices = {CPU, *(tensor.device for tensor in tensors + self._copies)}

    def precision(self, device: torch.device) -> torch.dtype | None:
        """Return the dtype that autocast computes in on `device`, if it is on."""
        dtype, enabled = self._autocast.get(device.type, (None, False))
        return dtype if enabled else None

    @contextmanager
    def autocast(self) -> Iterator[None]:
        # Its cache would carry nodes from one step's graph into the next.
        with ExitStack() as stack:
            for kind, (dtype, enabled) in self._autocast.items():
                if enabled or _autocast_state(kind) != (dtype, enabled):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield

    @contextmanager
    def recording(self, arguments: Iterable[Tensor]) -> Iterator[Before]:
        """Around a step. The dict is filled when that ends."""
        self._devices.update(tensor.device for tensor in arguments)
        states = self._random_states()
        before: Before = {}
        yield before
        for device, state in states.items():
            if not torch.equal(state, _random_state(device)):
                before[device] = state
        for number, buffer in enumerate(self._buffers()):
            held, version = self._stamps[number]
            if buffer is not held or _internals.version(buffer) != version:
                before[number] = self._copies[number]
                self._copies[number] = buffer.detach().clone()
                self._stamps[number] = _stamp(buffer)
                self._changing.add(number)

    @contextmanager
    def rewinding(self) -> Iterator[dict[int, Tensor]]:
        """Around a backward pass, which leaves no trace. It yields the state for `rewind`."""
        with ExitStack() as undo:
            for device, state in self._random_states().items():
                undo.callback(_set_random_state, device, state)
            for module, training in self._modes:
                undo.callback(setattr, module, "training", module.training)
                module.training = training
            # Stand-ins, or a BatchNorm would count every batch twice.
            for (module, name), copy in zip(self._places, self._copies, strict=True):
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, copy.clone())
            yield {number: self._copies[number] for number in self._changing}

    def rewind(self, buffers: dict[int, Tensor], before: Before) -> None:
        """Go back over one step."""
        for key, value in before.items():
            if isinstance(key, int):
                buffers[key] = value
            else:
                _set_random_state(key, value)
        for number, value in buffers.items():
            setattr(*self._places[number], value.clone())

    def _buffers(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._places]

    def _random_states(self) -> dict[torch.device, Tensor]:
        return {device: _random_state(device) for device in self._devices}


def _autocast_state(kind: str) -> tuple[torch.dtype, bool]:
    return torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)


def _stamp(buffer: Tensor) -> tuple[Tensor, int]:
    return buffer, _internals.version(buffer)


def _random_state(device: torch.device) -> Tensor:
    if device == CPU:
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_random_state(device: torch.device, state: Tensor) -> None:
    if device == CPU:
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
