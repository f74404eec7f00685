"""The implicit inputs of a step, such as random numbers, autocast and the state of modules."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from tastore.torch._scan.buffers import Buffer, buffers_of
from tastore.torch._scan.variables import Variables
from tastore.torch._tensors import CPU

RandomSource = torch.device | torch.Generator  # A device stands for its default generator.
EarlierState = dict[RandomSource | Buffer, Tensor | None]  # What a block changed, as it was.


class ImplicitInputs:
    """All that the steps of a scan depend on without getting it as an argument.

    That is autocast, the default device, random generators, Python variables, and the modes and
    buffers of modules. Forward notes how each block changes them, and backward sets them back.
    """

    def __init__(self, step: Any, modules: list[torch.nn.Module], tensors: list[Tensor]) -> None:
        accelerator = torch.accelerator.current_accelerator()
        kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
        self._autocast = {kind: _autocast_state(kind) for kind in kinds}
        self._default_device = _default_device()
        self._modes = [(module, module.training) for module in modules]
        self.variables = Variables(step, modules, tensors)
        self._buffers = buffers_of(modules)
        copies = [buffer.copy for buffer in self._buffers if buffer.copy is not None]
        self._random: set[RandomSource] = {
            CPU,
            self._default_device,
            *(tensor.device for tensor in tensors + copies),
        }
        self._random.update(self.variables.generators)
        self._random.discard(torch.device("meta"))  # It has no generator.

    def autocast_dtype(self, device: torch.device) -> torch.dtype | None:
        """Return the dtype that autocast computes in on `device`, if it is on."""
        dtype, enabled = self._autocast.get(device.type, (None, False))
        return dtype if enabled else None

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Set autocast and the default device as they were when the scan began."""
        with ExitStack() as undo:
            if _default_device() != self._default_device:
                undo.enter_context(self._default_device)
            for kind, (dtype, enabled) in self._autocast.items():
                if _autocast_state(kind) != (dtype, enabled):
                    undo.enter_context(torch.autocast(kind, dtype, enabled))
            # Its cache would carry nodes from one block's graph into the next.
            undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            yield

    @contextmanager
    def recording(
        self, arguments: Iterable[Tensor], is_first_block: bool
    ) -> Iterator[EarlierState]:
        """Around a block. The dict is filled when that ends."""
        self._random.update(tensor.device for tensor in arguments)
        states = self._random_states()
        for source, state in states.items():
            # cuDNN's RNNs draw dropout from a state of their own, which cannot be read. They seed
            # it from the generator whenever that has been set, as backward will set it here.
            if source != CPU:
                _set_random_state(source, state)
        earlier: EarlierState = {}
        yield earlier
        for source, state in states.items():
            if not torch.equal(state, _random_state(source)):
                earlier[source] = state
        for buffer in self._buffers:
            value = buffer.copy
            if buffer.follow(is_first_block):
                earlier[buffer] = value
        if is_first_block:
            self.variables.note_assignments()

    def finish(self) -> None:
        """After the last step."""
        self.variables.finish()
        self._last_states = self._random_states()
        for buffer in self._buffers:
            buffer.check_followed()

    @contextmanager
    def rewinding(self) -> Iterator[dict[Buffer, Tensor | None]]:
        """Around a backward pass, which leaves no trace. It yields the state for `rewind`."""
        with ExitStack() as undo:
            for source, state in self._random_states().items():
                undo.callback(_set_random_state, source, state)
                _set_random_state(source, self._last_states[source])  # A step may fork them.
            for module, training in self._modes:
                undo.callback(setattr, module, "training", module.training)
                module.training = training
            for buffer in self._buffers:  # Or a BatchNorm would count every batch twice.
                undo.enter_context(buffer.borrowed())
            yield {buffer: buffer.copy for buffer in self._buffers if buffer.is_changing}

    def rewind(self, buffers: dict[Buffer, Tensor | None], earlier: EarlierState) -> None:
        """Go back over one block."""
        for key, value in earlier.items():
            if isinstance(key, Buffer):
                buffers[key] = value
            elif value is not None:
                _set_random_state(key, value)
        for buffer, value in buffers.items():
            buffer.set(value)

    def _random_states(self) -> dict[RandomSource, Tensor]:
        return {source: _random_state(source) for source in self._random}


def _default_device() -> torch.device:
    # Not `get_default_device`: during backward that may name one which is not in force.
    return torch.empty(0).device


def _autocast_state(kind: str) -> tuple[torch.dtype, bool]:
    return torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)


def _random_state(source: RandomSource) -> Tensor:
    if not isinstance(source, torch.device):
        return source.get_state()
    if source == CPU:
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(source).get_rng_state(source)
    return state


def _set_random_state(source: RandomSource, state: Tensor) -> None:
    if not isinstance(source, torch.device):
        source.set_state(state)
    elif source == CPU:
        torch.set_rng_state(state)
    else:
        torch.get_device_module(source).set_rng_state(state, source)
