"""Runs kernels as TensorFlow ops, and ties their results to the tape through the array's flow."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tastore.tensorflow._kernels import Kernels, find
from tastore.tensorflow._ledger import TOKEN_LENGTH

Tensor = Any

FLOW_SPEC = tf.TensorSpec([TOKEN_LENGTH], tf.float64)
_ALIGNMENT = 64  # What TensorFlow demands of a tensor's memory.


class _KeyMemory(np.ndarray[Any, Any]):
    kernels: Kernels


def key_tensor(kernels: Kernels) -> Tensor:
    """Return the key in a tensor whose memory keeps the array alive.

    A tape over a traced function holds tensors but none of our objects, and the caller may well
    have dropped the array by the time of the backward pass.
    """
    memory = np.full(_ALIGNMENT, kernels.key, np.int64)
    key = memory[-memory.ctypes.data % _ALIGNMENT // memory.itemsize, ...].view(_KeyMemory)
    key.kernels = kernels
    return tf.experimental.dlpack.from_dlpack(key.__dlpack__())


def run(
    kernel: Callable[..., Sequence[Any]],
    key: Tensor,
    inputs: Sequence[Tensor],
    results: Sequence[Any],
    name: str,
) -> list[Tensor]:
    """Call ``kernel(kernels, *inputs)`` now or, while tracing, each time the graph runs."""

    def call(key: Any, *arrays: Any) -> Sequence[Any]:
        return kernel(find(key), *arrays)

    if tf.executing_eagerly():  # Directly, so that errors keep their classes.
        arrays = call(*(tensor.numpy() for tensor in (key, *inputs)))
        return [tf.constant(array, spec.dtype) for array, spec in zip(arrays, results, strict=True)]
    # Stateful, so a tf.function never prunes or merges these ops, and runs them in program order.
    tensors = tf.numpy_function(
        call, [key, *inputs], [spec.dtype for spec in results], stateful=True, name=name
    )
    return [
        tf.ensure_shape(tensor, spec.shape) for tensor, spec in zip(tensors, results, strict=True)
    ]


def tie_read(
    key: Tensor, receipt: Tensor, links: Any, flows: list[Tensor], value: Tensor
) -> Tensor:
    """Return `value`, whose gradient is deposited for the writes before `flows`.

    `links` tells the flow of each element, as in `Ledger.deposit`.
    """
    key = _in_this_graph(key)
    results = [tf.TensorSpec([len(flows), TOKEN_LENGTH], FLOW_SPEC.dtype)]

    def backward(upstream: Tensor) -> list[Tensor]:
        inputs = [receipt, tf.constant(links, tf.int64), upstream]
        (tokens,) = run(Kernels.take_grad, key, inputs, results, "tastore_grad")
        return list(tf.unstack(_first_order_only(key, tokens, upstream)))

    return _tie(value, flows, backward)


def tie_write(key: Tensor, receipt: Tensor, flow: Tensor, value: Tensor) -> Tensor | None:
    """Return the flow after writing `value`, or None if no tape has recorded the write."""
    key = _in_this_graph(key)
    static_shape, shape = value.shape, tf.shape(value, tf.int64)
    results = [tf.TensorSpec([None], value.dtype), FLOW_SPEC, tf.TensorSpec([], tf.bool)]

    def backward(token: Tensor) -> list[Tensor]:
        flat, onward, was_read = run(
            Kernels.put_grad, key, [receipt, token], results, "tastore_grad"
        )
        onward = _first_order_only(key, onward, token)
        if tf.executing_eagerly() and not was_read:
            return [onward, None]  # Zeros would become NaN behind an unread sqrt(0).
        gradient = tf.ensure_shape(tf.reshape(flat, shape), static_shape)
        return [onward, _first_order_only(key, gradient, token)]

    new_flow = _tie(tf.zeros_like(flow), [flow, value], backward)
    held_by_a_tape = weakref.ref(backward)
    del backward
    return None if tf.executing_eagerly() and held_by_a_tape() is None else new_flow


def _first_order_only(key: Tensor, gradient: Tensor, origin: Tensor) -> Tensor:
    """Return `gradient`, which raises if differentiated; otherwise it would pass for a constant."""
    key = _in_this_graph(key)

    def backward(upstream: Tensor) -> list[Tensor]:
        results = [tf.TensorSpec([], tf.float64)]
        (zero,) = run(Kernels.refuse_second_order, key, [upstream], results, "tastore_grad")
        return [tf.zeros_like(origin) + tf.cast(zero, origin.dtype)]

    return _tie(gradient, [origin], backward)


def _tie(result: Tensor, origins: list[Tensor], backward: Callable[[Tensor], list[Any]]) -> Tensor:
    """Return `result` as a function of `origins`, whose gradients `backward` gives."""
    # tf.custom_gradient leaves its function in a reference cycle, which must not hold `backward`.
    handed_over = [backward]

    def identity(result: Tensor, *origins: Tensor) -> tuple[Tensor, Callable[[Tensor], list[Any]]]:
        rule = handed_over.pop()
        if not tf.executing_eagerly():
            result = _refusing_default_gradient(result, origins[0])
            # TensorFlow registers a graph's rules for good, and with them the array's files.
            result.graph._tastore_rules = getattr(result.graph, "_tastore_rules", [])
            result.graph._tastore_rules.append(rule)
            rule = weakref.proxy(rule)
        return result, lambda upstream: [None, *rule(tf.convert_to_tensor(upstream))]

    return tf.custom_gradient(identity)(result, *origins)


def _refusing_default_gradient(result: Tensor, origin: Tensor) -> Tensor:
    """Vectorizing a graph drops its custom gradients, which would silently give zeros."""
    blocked = tf.raw_ops.PreventGradient(
        input=tf.math.real(tf.reduce_sum(origin)),
        message="A tastore TensorArray is not differentiable inside tf.vectorized_map, nor to "
        "second order. Use gather or tf.map_fn.",
    )
    chosen = tf.where(True, result, tf.cast(blocked, result.dtype))
    return tf.ensure_shape(chosen, result.shape)


def _in_this_graph(tensor: Tensor) -> Tensor:
    """The gradient of a branch of ``tf.cond`` can only use tensors that the branch made."""
    return tensor if tf.executing_eagerly() else tf.identity(tensor)
