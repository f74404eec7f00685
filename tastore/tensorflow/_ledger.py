"""Carries gradients from an array's reads back to its writes, on disk, one backward pass apart.

TensorFlow does not tell a gradient function which pass it runs in, and it skips the writes that a
pass does not need. One array of sums would thus leak what a pass left unclaimed into the next.
So each read deposits its gradient separately and hands TensorFlow a *token* as the gradient of the
array's flow. TensorFlow adds up the tokens of the pass, and the sum tells the write before those
reads which deposits are its own. A sum that matches none raises.

A token is ``[pass, count, tag, tag]``. A read gives ``[0, 1, random, random]``, and a write hands
``[pass, 0, 0, 0]`` on to the write before it.
"""

import secrets
from collections import defaultdict
from itertools import chain
from typing import NamedTuple

import numpy as np

from tastore._array.tensor_array import TensorArray
from tastore._model.dtypes import Array, DType
from tastore._model.errors import UnimplementedError
from tastore._model.indices import groups
from tastore._model.locations import PathLike

TOKEN_LENGTH = 4
_TAG_BITS = 28  # So float64 adds the tags of 2**25 reads exactly.


class Receipt(NamedTuple):
    """What an op touched: its value, flattened, holds `sizes` numbers for each of `indices`."""

    link: int  # The version made by the last write that gradients can reach.
    indices: Array
    sizes: Array

    def pack(self) -> Array:
        return np.concatenate([[self.link], self.indices, self.sizes]).astype(np.int64)

    @classmethod
    def unpack(cls, packed: Array) -> "Receipt":
        indices, sizes = packed[1:].reshape(2, -1)
        return cls(int(packed[0]), indices, sizes)

    def cut(self, flat: Array) -> list[Array]:
        """Return a view of each element's part."""
        return np.split(flat, self.sizes.cumsum())[:-1]


class _Deposit(NamedTuple):
    token: Array
    indices: Array
    slots: Array


class Ledger:
    def __init__(self, dtype: DType, directory: PathLike | None, where: str) -> None:
        self._where = where
        self._parts = TensorArray(
            dtype, 0, True, infer_shape=False, element_shape=[None], directory=directory
        )
        self._unclaimed: defaultdict[int, list[_Deposit]] = defaultdict(list)  # By link.
        self._passes: dict[int, defaultdict[int, list[int]]] = {}  # Each index's slots.

    def deposit(self, receipt: Receipt, links: Array, upstream: Array) -> Array:
        """Keep the gradient of what an op read, and return a token for each distinct link.

        `links` has one for each element. If it is empty, all have the receipt's.
        """
        if upstream.size != receipt.sizes.sum():
            raise self._unsupported()
        slots, tokens = np.array(self._parts.extend(receipt.cut(upstream.ravel()))), {}
        for link, chosen in groups(links) if len(links) else [(receipt.link, slice(None))]:
            tags = secrets.randbits(_TAG_BITS), secrets.randbits(_TAG_BITS)
            token = tokens[link] = np.array([0, 1, *tags], float)
            deposit = _Deposit(token, receipt.indices[chosen].copy(), slots[chosen])
            self._unclaimed[link].append(deposit)
        return np.stack([tokens[link] for link in sorted(tokens)])

    def collect(self, receipt: Receipt, token: Array) -> tuple[Array, Array, bool]:
        """Return the flat gradient of what an op wrote, the next token, and if any was read."""
        number, slots_of = self._claim(receipt.link, token)
        dtype = self._parts.dtype
        # Narrow floats are rounded once, or many small terms would vanish.
        total = np.zeros(receipt.sizes.sum(), np.promote_types(dtype, np.float32))
        was_read = False
        with np.errstate(all="ignore"):
            for index, part in zip(receipt.indices.tolist(), receipt.cut(total), strict=True):
                for slot in slots_of.pop(index, ()):
                    part += self._parts.read(slot)
                    was_read = True
            gradient = total.astype(dtype, copy=False)
        if slots_of:
            self._passes[number] = slots_of
        return gradient, np.array([number if slots_of else 0, 0, 0, 0], float), was_read

    def _claim(self, link: int, token: Array) -> tuple[int, defaultdict[int, list[int]]]:
        """Add the deposits that `token` stands for to its pass, and take that out of the books."""
        if token.shape != (TOKEN_LENGTH,) or (token[0] and token[0] not in self._passes):
            raise self._unsupported()
        deposits = self._take_deposits(link, token)
        number = int(token[0]) or 1 + secrets.randbits(52)
        slots_of = self._passes.pop(number, defaultdict(list))
        for deposit in deposits:
            for index, slot in zip(deposit.indices.tolist(), deposit.slots.tolist(), strict=True):
                slots_of[index].append(slot)
        return number, slots_of

    def _take_deposits(self, link: int, token: Array) -> list[_Deposit]:
        if not token[1:].any():
            return []
        waiting = self._unclaimed.pop(link, [])
        if 1 <= token[1] <= len(waiting):
            count, total = int(token[1]), len(waiting)
            # Passes run one after another or, in a vectorized Jacobian, take turns at each op,
            # perhaps behind what an earlier pass has left.
            turns = (slice(at, None, (total - at) // count) for at in range(total - count + 1))
            for chosen in chain([slice(-count, None)], turns):
                deposits = waiting[chosen]
                if np.array_equal(sum(deposit.token[1:] for deposit in deposits), token[1:]):
                    del waiting[chosen]
                    if waiting:
                        self._unclaimed[link] = waiting
                    return deposits
        raise self._unsupported()

    def _unsupported(self) -> UnimplementedError:
        return UnimplementedError(
            f"Cannot differentiate {self._where}: the gradients that reached it are not those of "
            "one whole backward pass. Forward mode, and using the array while a backward pass "
            "runs, are not supported. Call tape.gradient, one call at a time, or tape.jacobian "
            "with experimental_use_pfor=False."
        )
