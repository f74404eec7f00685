"""Warnings about results that are allowed, but seldom meant."""

import sys
import warnings
from types import FrameType

# PyTorch's wrappers stand between the user and the methods that must not be compiled.
_INNER_MODULES = ("tastore.", "contextlib.", "torch._dynamo.", "torch._compile.")


def warn_user(message: str) -> None:
    """Warn at the line that called tastore. Python shows each distinct message once per line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(_INNER_MODULES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
