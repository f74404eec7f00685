"""Rewording the errors of `tastore.TensorArray` that advise a method which the stand-in lacks."""

from tastore._model.errors import TensorArrayError

# What marks such advice, and what to say instead.
_INSTEAD = {
    "use replace": "To let the last write win, create the array with overwrite=True.",
    "use extend": "If that is several elements, use scatter or unstack.",
    "written() lists": "To read an element again, create the array with clear_after_read=False.",
    "[...]": "Ops do not count from the end.",
    "ta[indices]": "Get them one by one with read.",
    "out=": "Get it in parts with read or gather.",
    "identical_element_shapes": (
        "For varying shapes, create it with None for those dimensions in element_shape, and with "
        "infer_shape=False."
    ),
}


def adapt_advice(error: TensorArrayError, where: str) -> None:
    """Change the last sentence of an error about the array `where`, if it cannot be followed."""
    message = str(error)
    # The array's name is the user's text, and may look like anything.
    _, has_advice, advice = message.rpartition(where)[2].rpartition(". ")
    for mark, instead in _INSTEAD.items():
        if has_advice and mark in advice:
            error.args = (message.removesuffix(advice) + instead,)
