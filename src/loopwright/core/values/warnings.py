"""Warnings about likely mistakes."""

from __future__ import annotations

import sys
import warnings
from types import FrameType


class LoopwrightWarning(UserWarning):
    """A likely mistake that does not stop the run. The message names the fix."""


def warn(message: str) -> None:
    """Issue a `LoopwrightWarning` at the nearest line outside the library.

    Python shows each text once for a line, so leave out what varies from call to call.
    """
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] == "loopwright":
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, LoopwrightWarning, stacklevel=level)
