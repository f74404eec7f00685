"""The backward pass of a scan: each step is run again, checked, and differentiated."""

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tastore._model.errors import UnimplementedError
from tastore.torch import _internals
from tastore.torch._scan.checkpoints import Frame, Frames
from tastore.torch._scan.implicit_inputs import Ambient
from tastore.torch._scan.loop import Step, run_step
from tastore.torch._scan.nest import Nest, needing_gradient
from tastore.torch._scan.params import Params
from tastore.torch._scan.xs import Feeds, TensorFeed
from tastore.torch._scan.ys import Columns, tensors_of
from tastore.torch._tensors import CPU, has_gradients, stream_one

Gradients = list[Tensor | None]

# A replay sets back what the whole process shares: random numbers, hooks and modules' state.
_replaying = threading.RLock()


class Versions:
    """Tells whether tensors have been changed in place since."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._noted = [(tensor, _internals.version(tensor)) for tensor in tensors]

    def first_changed(self) -> Tensor | None:
        return next((x for x, version in self._noted if _internals.version(x) != version), None)


@dataclass
class Tape:
    """All that the forward pass leaves for the backward pass."""

    step: Step
    feeds: Feeds
    columns: Columns
    params: Params
    ambient: Ambient
    frames: Frames  # One for each step, and one for the last carry.
    used: list[int]

    def __post_init__(self) -> None:
        in_memory = [feed.tensor for feed in self.feeds.all if isinstance(feed, TensorFeed)]
        used = [self.params.tensors[number] for number in self.used]
        self._versions = Versions(used + self.params.frozen + in_memory)

    def sources(self) -> list[Tensor]:
        """Return what gets a gradient besides the first carry, in the order of `backward`."""
        params = [self.params.tensors[number] for number in self.used]
        return params + [source for feed in self.feeds.all for source in feed.sources]

    def backward(self, carry_grads: Gradients) -> Gradients:
        """From the gradients of the last carry, return those of the first and of `sources`."""
        self._check_unchanged()
        following = self.frames[self.feeds.length].carry
        with (
            _replaying,
            # A device's thread could be waiting for that lock, so the steps run on this one.
            torch.autograd.set_multithreading_enabled(False),
            self.params.isolated(self.used) as params,
            self.ambient.rewinding() as buffers,
        ):
            current = _Pass(params, self.ambient.variables.changed(), _Totals(self))
            for number in reversed(range(self.feeds.length)):
                frame = self.frames[number]
                self.ambient.rewind(buffers, frame.before)
                grads = carry_grads + [column.sums.take(number) for column in self.columns.all]
                if all(grad is None for grad in grads):
                    carry_grads = [None] * len(needing_gradient(frame.carry.leaves))
                else:
                    carry_grads = self._step_back(number, frame, following, grads, current)
                following = frame.carry
        return carry_grads + current.totals.as_list()

    def _step_back(
        self, number: int, frame: Frame, following: Nest, grads: Gradients, current: "_Pass"
    ) -> Gradients:
        feeds, (carry, kept, _), (params, changed, totals) = self.feeds.all, frame, current
        xs = [feed.at(number) if x is None else x for feed, x in zip(feeds, kept, strict=True)]
        with (
            torch.enable_grad(),
            self.ambient.autocast(),
            # Only for the step itself: its hooks see the present, as in the plain loop.
            self.ambient.variables.set_back(changed, number == 0),
        ):
            outcome = run_step(self.step, carry, self.feeds.nest(xs), params)
        ys = tensors_of(outcome.y)
        self._check_repeated(number, outcome.carry.leaves + ys, following, outcome.used)

        # Outputs without a gradient are left out: zeros would turn an infinite slope into NaN.
        outputs = zip(needing_gradient(outcome.carry.leaves) + ys, grads, strict=True)
        pairs = [(output, grad.to(output.device)) for output, grad in outputs if grad is not None]
        carried = needing_gradient(carry.leaves)
        fed = [at for at, x in enumerate(xs) if x.requires_grad]
        found = iter(
            torch.autograd.grad(
                [output for output, _ in pairs],
                carried + [xs[at] for at in fed] + [params.tensors[at] for at in outcome.used],
                [grad for _, grad in pairs],
                allow_unused=True,
            )
        )
        carry_grads: Gradients = [next(found) for _ in carried]
        for at in fed:
            if (grad := next(found)) is not None:
                feeds[at].give(number, grad, totals.feeds[at])
        for at in outcome.used:
            if (grad := next(found)) is not None:
                totals.add(at, grad)
        return carry_grads

    def _check_unchanged(self) -> None:
        if (tensor := self._versions.first_changed()) is not None:
            raise UnimplementedError(
                f"A tensor of shape {tuple(tensor.shape)} in the params or xs of a scan has "
                "been modified by an inplace operation, but backward has to run the steps "
                "again. Call backward before the optimizer's step, or change a clone."
            )

    def _check_repeated(
        self, number: int, now: list[Any], following: Nest, used: list[int]
    ) -> None:
        """Catch all that cannot be rewound, from Python's random numbers to a changed mask."""
        then = following.leaves + [
            stream_one(column.array, number).requires_grad_(bool(column.tracked[number]))
            for column in self.columns.all
        ]
        if len(now) != len(then) or not all(map(self._agree, now, then)) or {*used} - {*self.used}:
            raise UnimplementedError(
                f"Step {number} of scan gave another result when backward ran it again, so its "
                "gradient would be wrong. A step may depend on its arguments, on the modules in "
                "params and on torch's random numbers; whatever else it uses, xs too, "
                "must stay as it is until backward. Put state that changes into the carry."
            )

    def _agree(self, now: Any, then: Any) -> bool:
        if not isinstance(now, Tensor) or not isinstance(then, Tensor):
            is_plain = not isinstance(now, Tensor) and not isinstance(then, Tensor)
            return is_plain and (now == then or (now != now and then != then))
        if (now.shape, now.dtype, now.requires_grad) != (
            then.shape,
            then.dtype,
            then.requires_grad,
        ):
            return False
        then = then.to(now.device)
        if torch.equal(now, then):
            return True
        if not has_gradients(now.dtype):
            return False
        # Kernels that add up in no fixed order differ by rounding.
        dtypes = (now.dtype, self.ambient.precision(now.device) or now.dtype)
        epsilon = max(torch.finfo(dtype).eps for dtype in dtypes)
        if now.device == CPU:  # Hardly any do here, and 16 bits' worth would hide real changes.
            epsilon = min(epsilon, torch.finfo(torch.float32).eps)
        tolerance = epsilon ** (2 / 3)
        scale = float(then.abs().nan_to_num(0, 0, 0).max())
        return torch.allclose(now, then, rtol=0, atol=tolerance * scale, equal_nan=True)


class _Totals:
    """The gradients of a tape's sources, over one backward pass."""

    def __init__(self, tape: Tape) -> None:
        self._params: dict[int, Tensor | None] = dict.fromkeys(tape.used)
        self.feeds: list[Gradients] = [[None] * len(feed.sources) for feed in tape.feeds.all]

    def add(self, number: int, grad: Tensor) -> None:
        total = self._params[number]
        if total is None:
            # In 16 bits, the terms of a long sum would vanish.
            total = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)
        elif not total.is_sparse:
            total += grad
        else:
            total = grad.to(total.dtype) + total
            total = total.coalesce() if total.is_sparse else total
        self._params[number] = total

    def as_list(self) -> Gradients:
        return [*self._params.values(), *(total for feed in self.feeds for total in feed)]


class _Pass(NamedTuple):
    """What all the steps of one backward pass share."""

    params: Params
    changed_scopes: list[int]
    totals: _Totals
