"""Results, errors and tool calls with all that was said taken out."""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from typing import Any

from .errors import LoopwrightError, is_catchable
from .messages import ToolCall
from .result import Result, copy_with_span, span_of
from .stops import StoppedByError, StoppedByFinish, StoppedByPermission

_OF_A_RESULT = frozenset(
    {"usage", "stopped", "completed", "rejected", "error", "cycles", "score", "run_id"}
)
_OF_A_SPAN = frozenset(
    {"outer", "model", "rivals_since", "interrupted", "is_step", "is_work", "is_branch"}
)


class WithheldError(LoopwrightError):
    """Stands for an exception beneath a guard, whose text may quote what was said."""


def without_text(error: Exception) -> Exception:
    if isinstance(error, WithheldError) or not is_catchable(error):  # a pause, a spent budget
        return error
    return WithheldError(f"a {type(error).__name__}, whose text a guard withholds")


def without_arguments(call: ToolCall) -> ToolCall:
    return ToolCall(call.name, {}, call.id)


def emptied(result: Result[Any]) -> Result[Any]:
    """Return an empty copy of a result, with no steps."""
    span = copy(span_of(result))
    span.children = None
    empty(copied := copy_with_span(result, span))
    return copied


def empty(result: Result[Any]) -> None:
    """Leave of a result, and of all beneath it, only how it ended and what it cost."""
    span, result.output = span_of(result), None
    # Listed is what stays, so that a new field cannot leak.
    for own, stays in ((vars(result), _OF_A_RESULT), (vars(span), _OF_A_SPAN)):
        for name in own.keys() - stays:
            del own[name]
    if result.error is not None:
        result.error = without_text(result.error)
    match result.stopped:
        case StoppedByFinish():
            result.stopped = StoppedByFinish(None)
        case StoppedByError(error):
            result.stopped = StoppedByError(without_text(error))
        case StoppedByPermission(call) as stopped:
            result.stopped = replace(stopped, call=without_arguments(call))
    for step in span.children or ():
        empty(step)
