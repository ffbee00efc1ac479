"""The value of a plain function that a cancellation has left running in its thread.

The cancellation unwinds the code that would have made a step's value of it. So the cancellation
carries the thread's outcome up, and that code says on the way how to finish it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_ATTRIBUTE = "_loopwright_abandoned"


@dataclass(slots=True)
class Abandoned:
    """`returned` is where the thread puts the function's value, if it comes to one."""

    is_running: Callable[[], bool]
    returned: list[Any]
    finish: Callable[[Any], Any] | None = None

    def travel_with(self, cancellation: BaseException) -> None:
        vars(cancellation)[_ATTRIBUTE] = self


def finish_if_abandoned(error: BaseException, finish: Callable[[Any], Any]) -> None:
    """Say what makes the step's value of the function's, should that yet come."""
    if (abandoned := vars(error).get(_ATTRIBUTE)) is not None:
        abandoned.finish = finish


def take_abandoned(error: BaseException) -> Abandoned | None:
    abandoned: Abandoned | None = vars(error).pop(_ATTRIBUTE, None)
    return abandoned if abandoned is not None and abandoned.finish is not None else None
