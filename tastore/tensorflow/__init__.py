"""A stand-in for ``tf.TensorArray`` that keeps its elements on disk."""

from tastore._model.extras import require as _require

_require("tensorflow", "tensorflow")

from tastore.tensorflow._tensor_array import TensorArray  # noqa: E402

__all__ = ["TensorArray"]
