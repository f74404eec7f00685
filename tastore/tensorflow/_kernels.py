"""What runs when an op does, eagerly or in a graph. Here all values are NumPy's.

Graphs name an array by a *key*, so that one trace serves many arrays, and its state by a *stamp*:
``[version, link]``. Every write makes a new version; `Receipt` says what a link is.
"""

import math
import secrets
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tastore import raw_ops
from tastore._array.tensor_array import TensorArray
from tastore._model.dtypes import Array
from tastore._model.errors import ClosedError, InvalidArgumentError, UnimplementedError
from tastore._model.locations import PathLike
from tastore._model.shapes import PartialShape, is_full
from tastore._rules.arguments import as_ints
from tastore.tensorflow._ledger import Ledger, Receipt
from tastore.tensorflow._trail import Trail

Touched = tuple[Any, Any]  # The indices of an op, and how many numbers each element has.

_by_key: "weakref.WeakValueDictionary[int, Kernels]" = weakref.WeakValueDictionary()


def find(key: Any) -> "Kernels":
    kernels = _by_key.get(int(key))
    if kernels is None:
        raise ClosedError(
            "This TensorArray no longer exists, or was made by another process. Keep a reference "
            "to it until the last gradient has been taken."
        )
    return kernels


class Kernels:
    """One array on disk, with its version and the gradients on their way through it."""

    def __init__(self, array: TensorArray, clears: bool, directory: PathLike | None) -> None:
        self.array = array
        self.key = secrets.randbits(63)
        self.trail = Trail()  # That of the newest eager array.
        self._clears = clears
        self._declared_shape = array.element_shape
        self._directory = directory
        self._version = 0
        self._written_in = np.zeros(0, np.int64)  # Each element's version; 0 if unwritten.
        self._ledger: Ledger | None = None
        self._lock = threading.Lock()
        _by_key[self.key] = self

    @property
    def where(self) -> str:
        return self.array._handle.where

    def put(self, op: Callable[..., Touched], stamp: Array, *args: Any) -> tuple[Array, Array]:
        """Run an op that writes. Return the new stamp and the receipt."""
        with self._lock:
            self._begin(stamp)
            touched = op(self, *args)
            self._version += 1
            self._versions()[np.asarray(touched[0], np.int64)] = self._version
            return np.full(2, self._version, np.int64), _receipt(self._version, touched)

    def take(
        self, op: Callable[..., tuple[Array, Touched]], stamp: Array, *args: Any
    ) -> tuple[Array, Array]:
        """Run an op that reads. Return its result and the receipt."""
        with self._lock:
            self._begin(stamp)
            value, touched = op(self, *args)
            return value, _receipt(int(stamp[1]), touched)

    def versions_of(self, receipt: Array) -> Array:
        """Return the version in which each of an op's elements was written."""
        with self._lock:
            versions: Array = self._versions()[Receipt.unpack(receipt).indices]
            return versions

    def size(self, stamp: Array) -> tuple[np.int32]:
        self._check_current(stamp)
        return (np.int32(len(self.array)),)

    def close(self) -> None:
        with self._lock:
            self._ledger = None
            self.array.close()

    # The ops for `put`

    def write(self, index: Any, value: Any) -> Touched:
        self.array.write(index, value)
        return [index], np.size(value)

    def scatter(self, indices: Any, value: Any) -> Touched:
        self.array.scatter(indices, value)
        return indices, _row_size(value)

    def unstack(self, value: Any) -> Touched:
        self.array.unstack(value)
        return np.arange(len(value)), _row_size(value)

    def split(self, lengths: Any, value: Any) -> Touched:
        array, lengths = self.array, as_ints(lengths, "lengths", self.where)
        is_uneven = len(np.unique(lengths)) > 1
        if is_uneven and array.identical_element_shapes and len(array.missing()) == len(array):
            # Unlike the V3 kernels, tf.TensorArray lets such a split through infer_shape.
            array = TensorArray(
                array.dtype,
                len(array),
                array.dynamic_size,
                clear_after_read=False,
                tensor_array_name=array.tensor_array_name,
                infer_shape=False,
                element_shape=self._declared_shape,
                directory=self._directory,
            )
        self.array = array.split(value, lengths)
        return np.arange(len(lengths)), lengths * _row_size(value)

    # The ops for `take`. A trace may know more of `element_shape` than has been written yet.

    def read(self, may_clear: bool, index: Any) -> tuple[Array, Touched]:
        value = self.array.read(index)
        if self._clears and may_clear:
            self.array.clear([index])
        return value, ([index], value.size)

    def read_traced(self, element_shape: PartialShape, index: Any) -> tuple[Array, Touched]:
        if is_full(element_shape) and self.array.element_shape != element_shape:
            self.array.gather([], element_shape)  # Teaches it the shape of unwritten elements.
        return self.read(False, index)

    def gather(self, element_shape: PartialShape, indices: Any) -> tuple[Array, Touched]:
        value = self.array.gather(indices, element_shape)
        return value, (indices, _row_size(value))

    def stack(self, element_shape: PartialShape) -> tuple[Array, Touched]:
        return self.gather(element_shape, np.arange(len(self.array)))

    def concat(self, element_shape: PartialShape) -> tuple[Array, Touched]:
        array, tail = self.array, element_shape[1:] if element_shape else None
        value, lengths = raw_ops.TensorArrayConcatV3(array, array.flow, array.dtype, tail)
        return value, (np.arange(len(lengths)), lengths * _row_size(value))

    # Backward. It needs no element, so it also works after `close`.

    def take_grad(self, receipt: Array, links: Array, upstream: Any) -> tuple[Array]:
        with self._lock:
            ledger = self._open_ledger()
            return (ledger.deposit(Receipt.unpack(receipt), links, np.asarray(upstream)),)

    def put_grad(self, receipt: Array, token: Array) -> tuple[Array, Array, bool]:
        with self._lock:
            return self._open_ledger().collect(Receipt.unpack(receipt), token)

    def refuse_second_order(self, upstream: Any) -> tuple[Any]:
        """Let only zeros through: a traced function sends them to results that nobody used."""
        if np.any(upstream != 0):
            raise UnimplementedError(
                f"Cannot differentiate a gradient of {self.where}: second derivatives and forward "
                "mode are not supported. Use tf.TensorArray for that part of the program."
            )
        return (np.float64(0),)

    def _versions(self) -> Array:
        if (held := len(self._written_in)) < len(self.array):
            grown = np.zeros(max(len(self.array), 2 * held), np.int64)
            grown[:held] = self._written_in
            self._written_in = grown
        return self._written_in

    def _open_ledger(self) -> Ledger:
        if self._ledger is None:
            self._ledger = Ledger(self.array.dtype, self._directory, self.where)
        return self._ledger

    def _begin(self, stamp: Array) -> None:
        self._check_current(stamp)
        # No backward pass is under way, so what the earlier ones left unclaimed can go.
        self._ledger = None

    def _check_current(self, stamp: Array) -> None:
        if stamp[0] != self._version:
            raise InvalidArgumentError(
                f"Cannot use a stale TensorArray: it is {self.where} as of {stamp[0]} writes, but "
                f"there have been {self._version}, and gradients would miss the others. Use the "
                "array that each op returns, as in `ta = ta.write(i, value)`, and give each call "
                "of a tf.function that writes a new array as an argument."
            )


def _row_size(value: Any) -> int:
    return math.prod(np.shape(value)[1:])


def _receipt(link: int, touched: Touched) -> Array:
    indices = np.asarray(touched[0], np.int64)
    return Receipt(link, indices, np.broadcast_to(touched[1], indices.shape)).pack()
