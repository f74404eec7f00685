"""Lookup, checked copy, replay and commit: in C, and once more in plain Python.

The kernel knows the format but none of TensorFlow's rules, and words no message. It opens no file
either: it asks the tables that it is given. compiled.pyi describes it.
"""

import importlib.util
import os
from typing import TYPE_CHECKING

_CHOICE = os.environ.get("TASTORE_KERNEL", "")
if _CHOICE not in ("", "python"):
    raise ImportError(f"TASTORE_KERNEL must be 'python' or unset, but is {_CHOICE!r}.")

IS_COMPILED = not _CHOICE and importlib.util.find_spec(f"{__name__}.compiled") is not None

if TYPE_CHECKING or IS_COMPILED:
    from tastore._kernel import compiled as kernel
else:
    from tastore._kernel import twin as kernel

DESCRIPTION = f"compiled kernel, {kernel.INSTRUCTIONS}" if IS_COMPILED else "Python kernel"

__all__ = ["DESCRIPTION", "IS_COMPILED", "kernel"]
