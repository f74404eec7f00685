"""The public class: a composite tensor, so that it can be a loop variable or an argument."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeVar, cast

import numpy as np
import tensorflow as tf

from tastore._array import tensor_array
from tastore._model.errors import DTypeError, TensorArrayError, UnimplementedError
from tastore._model.locations import PathLike
from tastore._model.shapes import as_partial_shape
from tastore.tensorflow._autodiff import FLOW_SPEC, Tensor, key_tensor, run, tie_read, tie_write
from tastore.tensorflow._kernels import Kernels, find
from tastore.tensorflow._spec import STAMP_SPEC, Known, Spec
from tastore.tensorflow._trail import Trail

Method = TypeVar("Method", bound=Callable[..., Any])

_RECEIPT_SPEC = tf.TensorSpec([None], tf.int64)


def _op(method: Method) -> Method:
    """Keep AutoGraph from rewriting a method, and from changing the class of its errors."""

    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except TensorArrayError as error:
            error.ag_pass_through = True  # type: ignore[attr-defined]
            raise

    return cast(Method, tf.autograph.experimental.do_not_convert(guarded))


class TensorArray(tf.__internal__.CompositeTensor):  # type: ignore[misc]
    """``tf.TensorArray`` with its elements in temporary files under `directory`.

    It is differentiable, to first order, eagerly and in ``tf.function``. Make and close it outside
    traced functions and pass it in. Use the array that each write returns: a stale one raises.
    An element is written once. As in TensorFlow 2, only an eager `read` ever clears one.

    A refused op raises a tastore error. In a running graph, TensorFlow turns that into one of
    ``tf.errors`` with the same message.
    """

    _key: Tensor
    _stamp: Tensor
    _flow: Tensor
    _kernels: Kernels | None  # None while the tensors are symbolic.
    _traced: Known
    _trail: Trail | None  # Likewise.

    @_op
    def __init__(
        self,
        dtype: Any,
        size: Any = None,
        dynamic_size: bool | None = None,
        clear_after_read: bool | None = None,
        tensor_array_name: str | None = None,
        *,
        infer_shape: bool = True,
        element_shape: Any = None,
        colocate_with_first_write_call: bool = True,
        name: str | None = None,
        directory: PathLike | None = None,
    ) -> None:
        _require_eager("make")
        array = tensor_array.TensorArray(
            dtype,
            size,
            dynamic_size,
            clear_after_read=False,
            tensor_array_name=tensor_array_name or name,
            infer_shape=infer_shape,
            element_shape=element_shape,
            directory=directory,
        )
        self._dtype = _tensor_dtype(array)
        self._dynamic_size = array.dynamic_size
        self._size = tf.TensorShape([None if array.dynamic_size else len(array)])
        self._kernels = Kernels(array, clear_after_read in (None, True), directory)
        self._key = key_tensor(self._kernels)
        self._stamp = tf.zeros(STAMP_SPEC.shape, STAMP_SPEC.dtype)
        self._flow = tf.zeros(FLOW_SPEC.shape, FLOW_SPEC.dtype)
        self._trail = self._kernels.trail
        self._trail.add(self._stamp, self._flow)

    @property
    def dtype(self) -> Any:
        return self._dtype

    @property
    def dynamic_size(self) -> bool:
        return self._dynamic_size

    @property
    def element_shape(self) -> Any:
        """A ``tf.TensorShape``: what was declared and, with `infer_shape`, written."""
        return self._known().element_shape

    @property
    def flow(self) -> Tensor:
        """The tensor through which gradients reach earlier writes. Its value means nothing."""
        return self._flow

    @property
    def handle(self) -> None:
        """None, as in TensorFlow 2."""
        return None

    @_op
    def write(self, index: Any, value: Any, name: str | None = None) -> Self:
        """Give element `index` its value, once."""
        value = self._tensor(value)
        return self._put(Kernels.write, [index], value, value.shape, name or "tastore_write")

    @_op
    def scatter(self, indices: Any, value: Any, name: str | None = None) -> Self:
        """Write ``value[k]`` at ``indices[k]``."""
        value = self._tensor(value)
        return self._put(Kernels.scatter, [indices], value, _row(value), name or "tastore_scatter")

    @_op
    def unstack(self, value: Any, name: str | None = None) -> Self:
        """Write ``value[k]`` at k."""
        value = self._tensor(value)
        return self._put(Kernels.unstack, [], value, _row(value), name or "tastore_unstack")

    @_op
    def split(self, value: Any, lengths: Any, name: str | None = None) -> Self:
        """Cut `value` along axis 0 into one piece per element. The lengths may differ."""
        value, lengths, known = self._tensor(value), _integers(lengths), self._known()
        static = tf.get_static_value(lengths)
        distinct = set() if static is None else set(static.ravel().tolist())
        length = distinct.pop() if len(distinct) == 1 and min(distinct) >= 0 else None
        shape = tf.TensorShape([length]).concatenate(_row(value))
        array = self._put(Kernels.split, [lengths], value, shape, name or "tastore_split", known)
        known.infers &= length is not None
        return array

    def identity(self) -> Self:
        return self

    @_op
    def read(self, index: Any, name: str | None = None) -> Tensor:
        """Return one element. An unwritten one gives zeros if `element_shape` is full."""
        shape, name = self.element_shape, name or "tastore_read"
        if tf.executing_eagerly():
            return self._take(Kernels.read, True, [index], shape, name)
        return self._take(Kernels.read_traced, as_partial_shape(shape), [index], shape, name)

    @_op
    def gather(self, indices: Any, name: str | None = None) -> Tensor:
        """Return the elements at `indices`, which may repeat, along a new first axis."""
        indices = _integers(indices)
        count = indices.shape if indices.shape.rank == 1 else tf.TensorShape([None])
        return self._take_stacked(Kernels.gather, [indices], count, name or "tastore_gather")

    @_op
    def stack(self, name: str | None = None) -> Tensor:
        """`gather` all elements."""
        return self._take_stacked(Kernels.stack, [], self._size, name or "tastore_stack")

    @_op
    def concat(self, name: str | None = None) -> Tensor:
        """Return all elements, joined along their first axis."""
        known = self.element_shape
        shape = tf.TensorShape([None, *known[1:]] if known.rank else None)
        name = name or "tastore_concat"
        return self._take(Kernels.concat, as_partial_shape(known), [], shape, name)

    @_op
    def size(self, name: str | None = None) -> Tensor:
        """Count the elements, as an int32 tensor."""
        results = [tf.TensorSpec([], tf.int32)]
        return run(Kernels.size, self._key, [self._stamp], results, name or "tastore_size")[0]

    @_op
    def grad(self, source: str, flow: Any = None, name: str | None = None) -> NoReturn:
        raise UnimplementedError(
            "grad is not supported, as in TensorFlow 2. Use tf.GradientTape, or the gradient "
            "arrays of tastore.TensorArray."
        )

    @_op
    def close(self, name: str | None = None) -> None:
        """Remove the elements, through any version of the array. Gradients can still be taken."""
        _require_eager("close")
        find(self._key).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        shape = self._size.concatenate(self.element_shape)
        return f"<tastore.tensorflow.TensorArray {self._dtype.name} shape={shape}>"

    # TensorFlow's protocol for composite tensors

    @property
    def _type_spec(self) -> Spec:
        known = self._known()
        array = self._dtype, self._size, self._dynamic_size
        shared = None if tf.executing_eagerly() else known
        return TensorArraySpec(*array, known.element_shape, known.infers, shared)

    def __tf_tracing_type__(self, context: Any) -> Spec:
        # Without the shared shape: a function's trace is used again for other arrays.
        return TensorArraySpec(*self._type_spec._serialize())

    def _shape_invariant_to_type_spec(self, shape: Any) -> Spec:
        return self._type_spec

    @classmethod
    def _of(
        cls,
        dtype: Any,
        size: Any,
        dynamic_size: bool,
        known: Known,
        key: Tensor,
        stamp: Tensor,
        flow: Tensor,
        trail: Trail | None = None,
    ) -> Self:
        array = cls.__new__(cls)
        array._dtype, array._size, array._dynamic_size = dtype, size, dynamic_size
        array._key, array._stamp, array._flow, array._traced = key, stamp, flow, known
        is_eager = all(tf.is_tensor(x) and not tf.is_symbolic_tensor(x) for x in (key, stamp))
        array._kernels = array._trail = None
        if is_eager:
            kernels = array._kernels = find(key)
            if trail is None:  # An eager loop rebuilds the array from the same tensors.
                trail = kernels.trail if kernels.trail.ends_in(flow) else Trail()
            array._trail = kernels.trail = trail
            array._trail.add(stamp, flow)
        return array

    def _known(self) -> Known:
        if self._kernels is None:
            return self._traced
        array = self._kernels.array
        return Known(tf.TensorShape(array.element_shape), array.identical_element_shapes)

    def _tensor(self, value: Any) -> Tensor:
        try:
            tensor = tf.convert_to_tensor(value, dtype_hint=self._dtype)
        except (TypeError, ValueError) as error:
            raise DTypeError(f"Cannot write this value to {self!r}: {error}") from error
        if tensor.dtype != self._dtype:
            raise DTypeError(
                f"Cannot write a value of dtype {tensor.dtype.name} to {self!r}. Use tf.cast."
            )
        return tensor

    def _put(
        self,
        op: Callable[..., Any],
        positions: list[Any],
        value: Tensor,
        element_shape: Any,
        name: str,
        known: Known | None = None,
    ) -> Self:
        def kernel(kernels: Kernels, *arrays: Any) -> Any:
            return kernels.put(op, *arrays)

        known = known or self._known()
        if not tf.executing_eagerly():
            known.learn(element_shape)
        inputs = [self._stamp, *map(_integers, positions), value]
        stamp, receipt = run(kernel, self._key, inputs, [STAMP_SPEC, _RECEIPT_SPEC], name)
        flow = tie_write(self._key, receipt, self._flow, value) if self._has_gradients() else None
        if flow is None:
            # A write that no tape saw must not cut the earlier ones off from later reads.
            stamp, flow = tf.stack([stamp[0], self._stamp[1]]), self._flow
        array = self._dtype, self._size, self._dynamic_size
        return self._of(*array, known, self._key, stamp, flow, self._trail)

    def _take(
        self, op: Callable[..., Any], option: Any, positions: list[Any], shape: Any, name: str
    ) -> Tensor:
        def kernel(kernels: Kernels, stamp: Any, *arrays: Any) -> Any:
            return kernels.take(op, stamp, option, *arrays)

        inputs = [self._stamp, *map(_integers, positions)]
        results = [tf.TensorSpec(shape, self._dtype), _RECEIPT_SPEC]
        value, receipt = run(kernel, self._key, inputs, results, name)
        if not self._has_gradients():
            return value
        links, flows = np.zeros(0, np.int64), list[Tensor]()
        if self._kernels and self._trail and tf.executing_eagerly():
            links, flows = self._trail.after(self._kernels.versions_of(receipt.numpy()))
        return tie_read(self._key, receipt, links, flows or [self._flow], value)

    def _take_stacked(
        self, op: Callable[..., Any], positions: list[Any], count: Any, name: str
    ) -> Tensor:
        known = self.element_shape
        return self._take(op, as_partial_shape(known), positions, count.concatenate(known), name)

    def _has_gradients(self) -> bool:
        return bool(self._dtype.is_floating or self._dtype.is_complex)


class TensorArraySpec(Spec):
    value_type = TensorArray


def _require_eager(verb: str) -> None:
    if not tf.executing_eagerly():
        raise UnimplementedError(
            f"Cannot {verb} a tastore TensorArray inside a tf.function or a graph: that would "
            f"happen once, at tracing, and not at each call. {verb.capitalize()} it outside, and "
            "pass it to the function as an argument."
        )


def _tensor_dtype(array: tensor_array.TensorArray) -> Any:
    try:
        return tf.as_dtype("string" if array.dtype.kind == "O" else array.dtype.name)
    except TypeError:
        raise DTypeError(
            f"TensorFlow has no dtype {array.dtype}. Use one of its own; for text, tf.string."
        ) from None


def _integers(value: Any) -> Tensor:
    # With the hint, an empty list does not become float32. The kernels refuse what is no integer.
    return tf.convert_to_tensor(value, dtype_hint=None if tf.is_tensor(value) else tf.int64)


def _row(value: Tensor) -> Any:
    """Return the static shape of one row. The kernels refuse a scalar."""
    return value.shape[1:] if value.shape.rank else tf.TensorShape(None)
