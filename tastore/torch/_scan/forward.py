"""The forward pass of a scan. Each block builds its graph, to show what it uses, and drops it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, NoReturn

from torch import Tensor

from tastore._model.errors import UnimplementedError
from tastore._model.extras import progress_bar
from tastore.torch import _internals
from tastore.torch._scan.checkpoints import Checkpoint, Checkpoints
from tastore.torch._scan.implicit_inputs import ImplicitInputs
from tastore.torch._scan.loop import Loop
from tastore.torch._scan.nest import Nest, needing_gradient
from tastore.torch._scan.params import Dependencies
from tastore.torch._scan.xs import BlockXs, TensorInput


class Versions:
    """Some tensors, and how often each had been changed in place when this was made."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._noted = [(tensor, _internals.version(tensor)) for tensor in tensors]

    def first_changed(self) -> Tensor | None:
        return next((x for x, version in self._noted if _internals.version(x) != version), None)


class Recording(NamedTuple):
    """All that the forward pass leaves for the backward pass."""

    loop: Loop
    implicit_inputs: ImplicitInputs
    checkpoints: Checkpoints  # One for each block, and one for the last carry.
    used: list[int]  # The numbers of the params that any step has used.
    has_temporaries: bool  # Whether any step has made a leaf of its own.
    versions: Versions  # Of the tensors that must not change until backward.

    def sources(self) -> list[Tensor]:
        """Return what gets a gradient besides the first carry."""
        return [self.loop.params.tensors[number] for number in self.used] + self.loop.xs.sources()


def run_unrecorded(loop: Loop, carry: Nest) -> Nest:
    """Run a scan that needs no gradient, and return its last carry."""
    with progress_bar(loop.progress, "Forward", len(loop.order)) as advance:
        for indices in _blocks(loop):
            carry, _, _ = _run_block(loop, indices, carry, loop.xs.read(indices))
            advance(len(indices))
    return carry


def record(loop: Loop, carry: Nest, directory: str | None) -> tuple[Nest, Recording]:
    """Run a scan, and return its last carry and what backward needs."""
    params, checkpoints = loop.params, Checkpoints(directory)
    implicit = ImplicitInputs(loop.step, params.modules, params.tensors)
    frozen = Versions(params.frozen)
    used: set[int] = set()
    has_temporaries = needs_copies = False
    pass_before = _internals.new_pass_number()
    with implicit.settings(), progress_bar(loop.progress, "Forward", len(loop.order)) as advance:
        for block, indices in enumerate(_blocks(loop)):
            xs = loop.xs.read(indices)
            arguments = [leaf for leaf in carry.leaves if isinstance(leaf, Tensor)]
            arguments += [x for tensors in xs for x in tensors]
            for leaf in needing_gradient(arguments):
                leaf.register_hook(_refuse_escape)  # type: ignore[no-untyped-call]
            with implicit.recording(arguments, block == 0) as earlier:
                following, dependencies, touched = _run_block(loop, indices, carry, xs)
            checkpoints.append(Checkpoint(carry, loop.xs.vanishing(xs), earlier))
            used.update(dependencies.params)
            has_temporaries |= bool(dependencies.temporaries)
            needs_copies |= touched
            carry = following
            advance(len(indices))
    checkpoints.append(Checkpoint(carry, [], {}))
    implicit.finish()
    # A backward pass in between may have been a step's, by one of its arguments.
    needs_copies |= _internals.new_pass_number() > pass_before + 1
    loop = replace(loop, copies_carry=needs_copies)
    if (changed := frozen.first_changed()) is not None:
        raise UnimplementedError(
            f"A step of scan changes a param of shape {tuple(changed.shape)} in place, and "
            "backward would do so again. Make it a buffer of a module in params, or a part of the "
            "carry."
        )
    watched = [params.tensors[number] for number in used] + params.frozen
    watched += [one.tensor for one in loop.xs.inputs if isinstance(one, TensorInput)]
    versions = Versions(watched)
    return carry, Recording(loop, implicit, checkpoints, sorted(used), has_temporaries, versions)


def _blocks(loop: Loop) -> Iterator[range]:
    return map(loop.indices, range(loop.block_count))


def _run_block(
    loop: Loop, indices: range, carry: Nest, xs: BlockXs
) -> tuple[Nest, Dependencies, bool]:
    """Return the next carry without its graph, what the block used, and `has_touched_carry`."""
    result = loop.run(indices, carry, xs)
    dependencies = loop.trace(result)
    loop.ys.write(indices, result.ys)
    carry, has_touched = result.carry.cut_off(), result.has_touched_carry
    del result
    loop.params.check_temporaries_gone(dependencies)
    return carry, dependencies, has_touched


def _refuse_escape(gradient: Tensor) -> NoReturn:
    raise UnimplementedError(
        "Cannot differentiate a tensor that left the step of a scan by a side effect: its "
        "gradient would stop at that step. Return it in the carry or in y."
    )
