"""TensorArrays of PyTorch tensors, and backpropagation through more than fits in memory."""

from tastore._model.extras import require as _require

_require("torch", "torch")

from tastore.torch._array import TensorArray  # noqa: E402
from tastore.torch._collate import pad_collate  # noqa: E402
from tastore.torch._offload import offload  # noqa: E402
from tastore.torch._scan.scan import scan  # noqa: E402
from tastore.torch._wrap import wrap  # noqa: E402

__all__ = ["TensorArray", "offload", "pad_collate", "scan", "wrap"]
