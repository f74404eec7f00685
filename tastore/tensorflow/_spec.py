"""What a trace knows about an array, and how TensorFlow takes one apart and rebuilds it."""

from dataclasses import dataclass
from typing import Any, NoReturn

import tensorflow as tf

from tastore._model.errors import ShapeError, UnimplementedError
from tastore.tensorflow._autodiff import FLOW_SPEC

STAMP_SPEC = tf.TensorSpec([2], tf.int64)


@dataclass
class Known:
    """The static element shape. All versions of an array in one trace share this object.

    That is how a write in the body of a loop gives a shape to a `stack` after the loop.
    """

    element_shape: Any
    infers: bool

    def learn(self, shape: Any) -> None:
        """Take note of the static shape of an element that is being written."""
        if not self.element_shape.is_compatible_with(shape):
            raise ShapeError(
                f"Cannot write an element of shape {shape} to a TensorArray whose elements have "
                f"shape {self.element_shape}. To store varying shapes, leave those dimensions None "
                "in element_shape and pass infer_shape=False."
            )
        if self.infers:
            self.element_shape = self.element_shape.merge_with(shape)


class Spec(tf.TypeSpec):  # type: ignore[misc]
    """Arrays with equal specs share a trace. `size` is a shape, so that TensorFlow can relax it."""

    def __init__(
        self,
        dtype: Any,
        size: Any,
        dynamic_size: bool,
        element_shape: Any,
        infers: bool,
        shared: Known | None = None,
    ) -> None:
        self._dtype, self._size, self._dynamic_size = dtype, size, dynamic_size
        self._element_shape, self._infers = element_shape, infers
        self._shared = shared

    @property
    def _component_specs(self) -> tuple[Any, ...]:
        return tf.TensorSpec([], tf.int64), STAMP_SPEC, FLOW_SPEC

    def _serialize(self) -> tuple[Any, ...]:
        return self._dtype, self._size, self._dynamic_size, self._element_shape, self._infers

    def _to_legacy_output_types(self) -> NoReturn:
        raise UnimplementedError(
            "A tastore TensorArray cannot be the state of a tf.data loop, reduce or scan. Loop "
            "with `for x in iter(dataset)` instead."
        )

    def _to_components(self, value: Any) -> tuple[Any, ...]:
        return value._key, value._stamp, value._flow

    def _from_components(self, components: tuple[Any, ...]) -> Any:
        known = self._shared or Known(self._element_shape, self._infers)
        return self.value_type._of(self._dtype, self._size, self._dynamic_size, known, *components)
