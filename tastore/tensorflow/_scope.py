"""Scopes, which free the arrays that graphs make. A graph cannot tell which use is its last."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import tensorflow as tf

from tastore._model.errors import UnimplementedError
from tastore.tensorflow._internals import unconverted
from tastore.tensorflow._kernels import Kernels

_lock = threading.Lock()
_open_scopes: list["_Scope"] = []  # Oldest first.


class _Scope:
    """One open `scope` block, and the arrays that may belong to it."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.arrays: set[Kernels] = set()


@unconverted
def scope() -> AbstractContextManager[None]:
    """Let the ``tf.function`` calls within this ``with`` block make and close arrays.

    A constructor in a traced function makes a new array each time it runs. Their files are removed
    when the block ends, also by an error, so put it around one step and not around a whole training
    loop. Gradients can still be taken afterwards. Arrays made by eager code are left alone.

    Scopes nest, and an array goes with the innermost. If other threads have scopes open when an
    array is made, it stays until those have ended too.

    Raises
    ------
    InvalidArgumentError
        If it is called within a traced function.
    """
    if tf.inside_function():
        raise UnimplementedError(
            "Cannot open a scope inside a tf.function: it would end with the tracing, before the "
            "function runs. Put `with tastore.tensorflow.scope():` around the call."
        )
    return _opened()


@contextmanager
def _opened() -> Iterator[None]:
    this = _Scope()
    with _lock:
        _open_scopes.append(this)
    try:
        yield
    finally:
        with _lock:
            _open_scopes.remove(this)
            unshared = this.arrays.difference(*(other.arrays for other in _open_scopes))
        with ExitStack() as closing:  # If one fails, the others still go.
            for kernels in unshared:
                closing.callback(kernels.close)


def require_scope(verb: str) -> None:
    """Refuse to "make" or "close" an array in a graph while no scope is open."""
    if not _open_scopes:
        raise UnimplementedError(
            f"Cannot {verb} a tastore TensorArray inside a tf.function while no scope is open. "
            "Trace and call the function within `with tastore.tensorflow.scope():`, which frees "
            f"the arrays that it makes. Or: {verb.capitalize()} it outside, and pass it to the "
            "function as an argument."
        )


def close_with_scope(kernels: Kernels) -> None:
    """Give an array that a running graph has made to the scope of that graph's caller."""
    with _lock:
        require_scope("make")
        # Ops run on TensorFlow's threads, so the caller may be any thread that is in a scope.
        for innermost in {each.thread: each for each in _open_scopes}.values():
            innermost.arrays.add(kernels)
