"""A stored array as tensors. Pickles of release 1.0 name this module, so `wrap` stays in it."""

from tastore._array.tensor_array import TensorArray as PlainArray
from tastore._model.errors import DTypeError
from tastore._model.extras import uncompiled
from tastore.torch._array import TensorArray, Wrapped


@uncompiled
def wrap(stored: PlainArray, source: str | None = None) -> TensorArray:
    """Return `stored` as an array of CPU tensors, and a Dataset that pickles as its location.

    With a `source`, whatever is read needs a gradient, and ``backward()`` adds that into
    ``stored.grad(source)``, as it adds into a parameter's ``.grad``. ``torch.autograd.grad`` adds
    nothing. The sums stay until ``stored.drop_grad(source)``, and until then `stored` cannot grow.

    Raises
    ------
    InvalidArgumentError
        If PyTorch lacks the dtype, or a `source` is given for integers or a read-only handle.
    """
    if not isinstance(stored, PlainArray):
        raise DTypeError(
            f"wrap takes an array from tastore.open or tastore.create, got {stored!r:.80}."
        )
    return Wrapped(stored, source)
