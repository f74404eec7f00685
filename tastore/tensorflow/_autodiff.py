"""The gradients of reads and writes, which are tied to the tape through the array's flow."""

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tastore.tensorflow._calls import Tensor, run
from tastore.tensorflow._internals import keep_with_graph
from tastore.tensorflow._kernels import Kernels
from tastore.tensorflow._ledger import TOKEN_LENGTH

FLOW_SPEC = tf.TensorSpec([TOKEN_LENGTH], tf.float64)


def tie_read(
    key: Tensor, receipt: Tensor, flow_versions: Any, flows: list[Tensor], value: Tensor
) -> Tensor:
    """Return `value`, whose gradient is deposited for the writes before `flows`.

    `flow_versions` tells the flow of each element, as in `Ledger.deposit`.
    """
    key = _in_this_graph(key)
    results = [tf.TensorSpec([len(flows), TOKEN_LENGTH], FLOW_SPEC.dtype)]

    def backward(upstream: Tensor) -> list[Tensor]:
        inputs = [receipt, tf.constant(flow_versions, tf.int64), upstream]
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
    # Only a tape that has recorded the write still holds its gradient function.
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
            keep_with_graph(result.graph, rule)
            rule = weakref.proxy(rule)
        return result, lambda upstream: [None, *rule(tf.convert_to_tensor(upstream))]

    return tf.custom_gradient(identity)(result, *origins)


def _refusing_default_gradient(result: Tensor, origin: Tensor) -> Tensor:
    """Return `result`, which raises where vectorizing has dropped its custom gradient.

    Otherwise its gradient would silently be zeros.
    """
    # IdentityN makes `result` depend on `origin` without copying it.
    return tf.raw_ops.PreventGradient(
        input=tf.identity_n([result, origin])[0],
        message="A tastore TensorArray is not differentiable inside tf.vectorized_map, nor to "
        "second order. Use gather or tf.map_fn.",
    )


def _in_this_graph(tensor: Tensor) -> Tensor:
    """Return a copy, since the gradient of a ``tf.cond`` branch can use only its own tensors."""
    return tensor if tf.executing_eagerly() else tf.identity(tensor)
