"""A loop whose backward pass needs the memory of one step."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from tastore._model.errors import DTypeError, UnimplementedError
from tastore._model.extras import uncompiled
from tastore._model.locations import PathLike, local_location
from tastore.torch import _internals
from tastore.torch._nodes import empty_token, refuse_second_order
from tastore.torch._scan.backward import Tape, Versions
from tastore.torch._scan.checkpoints import Frame, Frames
from tastore.torch._scan.implicit_inputs import Ambient
from tastore.torch._scan.loop import Step, run_step
from tastore.torch._scan.nest import Nest, arranged, needing_gradient
from tastore.torch._scan.params import Params
from tastore.torch._scan.xs import Feeds
from tastore.torch._scan.ys import Columns


@uncompiled
def scan(
    step: Step,
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    params: Any = (),
    directory: PathLike | None = None,
) -> tuple[Any, Any]:
    """Run ``carry, y = step(carry, x)`` for each `x` in `xs`, and return ``(carry, ys)``.

    The gradients are those of the plain loop, to first order. Each carry goes to a file under
    `directory`, and backward runs `step` again, with torch's random numbers, autocast, the step's
    variables and the state of the modules in `params` as they were. So memory is flat in the
    length, if `xs` is on disk and the loss is in the carry or in another `scan` over `ys`.

    Parameters
    ----------
    step
        It runs twice, so it should have no other effect than its result. Each tensor that it gets
        is a copy of its own.
    init
        The first carry: a tensor, a number or None, or a tuple of those.
    xs
        A tensor or a TensorArray, which is not cleared, or a tuple of those. Without it, `x` is
        None and `length` counts the steps.
    params
        The modules and outside tensors that `step` uses and that need a gradient.

    Returns
    -------
    carry, ys
        `ys` is a TensorArray that does not clear, a tuple of them if `y` is a tuple, or None if
        `y` is None. After no steps it is one empty TensorArray.

    Raises
    ------
    InvalidArgumentError
        If `step` uses a tensor that needs a gradient and is not in `params`. In backward, if
        `params` or `xs` have changed, or `step` gives another result than it did.
    """
    if not callable(step):
        raise DTypeError(f"The step of scan must be a function, got {step!r:.80}.")
    carry = Nest.of(init, "The init")
    location = None if directory is None else local_location(directory)
    feeds, declared = Feeds(xs, length, location), Params(params)
    columns = Columns(feeds.length, location)
    starts = needing_gradient(carry.leaves)
    if not feeds.length:
        return init, columns.results(None)
    is_differentiable = torch.is_grad_enabled() and (
        starts or needing_gradient(declared.tensors) or any(feed.sources for feed in feeds.all)
    )
    carry = carry.cut_off()
    if not is_differentiable:
        for number in range(feeds.length):
            x = feeds.nest([feed.at(number) for feed in feeds.all])
            carry, y, _ = run_step(step, carry, x, declared)
            columns.write(number, y)
        return carry.cut_off().tree(), columns.results(None)

    carry, tape = _record(step, carry, feeds, columns, declared, location)
    ends = needing_gradient(carry.leaves)
    if not ends and not any(column.tracked.any() for column in columns.all):
        return carry.tree(), columns.results(None)
    outputs = iter(_Scan.apply(tape, ends, *starts, *tape.sources()))  # type: ignore[no-untyped-call]
    leaves = [next(outputs) if needing_gradient([leaf]) else leaf for leaf in carry.leaves]
    return arranged(leaves, carry.structure), columns.results(list(outputs))


def _record(
    step: Step, carry: Nest, feeds: Feeds, columns: Columns, params: Params, directory: str | None
) -> tuple[Nest, Tape]:
    """Run the steps. Each builds its graph, to show what it depends on, and drops it."""
    ambient, frames = Ambient(step, params.modules, params.tensors), Frames(directory)
    frozen = Versions(params.frozen)
    used: set[int] = set()
    with ambient.autocast():
        for number in range(feeds.length):
            xs = [feed.at(number) for feed in feeds.all]
            arguments = [leaf for leaf in carry.leaves + xs if isinstance(leaf, Tensor)]
            for leaf in needing_gradient(arguments):
                leaf.register_hook(_refuse_escape)  # type: ignore[no-untyped-call]
            with ambient.recording(arguments, number == 0) as before:
                outcome = run_step(step, carry, feeds.nest(xs), params)
            kept = [x if feed.may_vanish else None for feed, x in zip(feeds.all, xs, strict=True)]
            frames.append(Frame(carry, kept, before))
            columns.write(number, outcome.y)
            used.update(outcome.used)
            carry = outcome.carry.cut_off()
            del outcome  # Or the graphs of two steps would be alive at once.
    frames.append(Frame(carry, [], {}))
    ambient.finish()
    if (changed := frozen.first_changed()) is not None:
        raise UnimplementedError(
            f"A step of scan changes a param of shape {tuple(changed.shape)} in place, and "
            "backward would do so again. Make it a buffer of a module in params, or a part of the "
            "carry."
        )
    return carry, Tape(step, feeds, columns, params, ambient, frames, sorted(used))


def _refuse_escape(gradient: Tensor) -> NoReturn:
    raise UnimplementedError(
        "Cannot differentiate a tensor that left the step of a scan by a side effect: its "
        "gradient would stop at that step. Return it in the carry or in y."
    )


class _Scan(torch.autograd.Function):
    """One node for the whole loop. Its outputs are the last carry, and a token for each column."""

    @staticmethod
    def forward(ctx: Any, tape: Tape, ends: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.tape, ctx.end_count = tape, len(ends)
        ctx.sums = [column.sums for column in tape.columns.all]
        # Copies: one tensor may be there twice, or be a param, and the caller may change it.
        return (*(end.clone() for end in ends), *(empty_token() for _ in ctx.sums))

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        carry_grads = list(grads[: ctx.end_count])
        if all(grad is None for grad in carry_grads) and all(sums.is_empty() for sums in ctx.sums):
            return (None,) * len(ctx.needs_input_grad)
        if ctx.tape is None:
            raise UnimplementedError(
                "Cannot run backward through a scan a second time: its carries have been freed. "
                "Pass retain_graph=True to the earlier backward."
            )
        found = ctx.tape.backward(carry_grads)
        if not _internals.pass_retains_graph():
            ctx.tape = None
        return (None, None, *found)
