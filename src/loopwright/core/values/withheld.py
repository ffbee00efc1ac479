"""Results, errors and tool calls with all that was said taken out."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import replace
from typing import Any

from .approval import Deny
from .errors import LoopwrightError, is_catchable
from .messages import ToolCall
from .result import Result
from .stops import StoppedByError, StoppedByFinish, StoppedByPermission
from .text import to_plain, to_text

_GAP = "[withheld]"
_SHORT = 5  # letters, which longer words and numbers often hold by chance
_OF_A_RESULT = frozenset(
    {"_started", "duration", "usage", "stopped", "rejected", "error", "cycles", "score", "run_id"}
)


class WithheldError(LoopwrightError):
    """Stands for an exception beneath a guard, whose text may quote what was said."""


class TakenOut:
    """The words that checks have taken out of a message. It is false if they only reshaped it."""

    def __init__(self, given: Any, checked: Any) -> None:
        kept = [] if isinstance(checked, Deny) else _words(checked)
        self.words = set(Counter(_words(given)) - Counter(kept))

    def __bool__(self) -> bool:
        return bool(self.words)

    def is_in(self, value: Any) -> bool:
        """Say whether a value may hold any of them, however it is spaced or capitalised."""
        if isinstance(value, list) and len(value) > 100:  # each of its items may have a guard
            return True
        letters = "".join(_words(value))
        return any(word in letters for word in self.words)

    def is_quoted_in(self, value: Any) -> bool:
        """Like `is_in`, for a value that would be missed: a short word must stand by itself."""
        words = _words(value)
        letters = "".join(words)
        return any(word in (letters if len(word) > _SHORT else words) for word in self.words)


class HoldsValues(ABC):
    """A call's own state, in which there are values that a guard beneath it may be given."""

    @abstractmethod
    def note_taken_out(self, taken_out: TakenOut, step: int | None) -> None:
        """Hear of a guard in the step with this index. It is `None` for a replay's estimate."""


def with_both_changes(original: Any, one: Any, other: Any) -> Any:
    """Return a value less the words that either of two guards' versions of it has lost.

    That is a version which has lost them all, or else the original with gaps. So the order in
    which any number of guards come makes no difference.
    """
    lost = [TakenOut(original, version).words for version in (one, other)]
    gone = lost[0] | lost[1]
    if whole := [each for each, words in zip((one, other), lost, strict=True) if words == gone]:
        return min(whole, key=lambda each: (to_text(each).count(_GAP), to_text(each)))

    def hide(word: re.Match[str]) -> str:
        return _GAP if word[0].casefold() in gone else word[0]

    def cleaned(value: Any) -> Any:
        if gone.isdisjoint(_words(value)):
            return value
        if type(value) is dict:
            return {key: cleaned(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(cleaned, value))
        return re.sub(r"\w+", hide, to_text(value))

    return cleaned(original)


def _words(value: Any) -> list[str]:
    plain = to_plain(value)
    if isinstance(plain, dict | list):  # without its keys, and without JSON's escapes
        items = plain.values() if isinstance(plain, dict) else plain
        return [word for item in items for word in _words(item)]
    return re.findall(r"\w+", to_text(plain).casefold())


def without_text(error: Exception) -> Exception:
    if isinstance(error, WithheldError) or not is_catchable(error):  # a pause, a spent budget
        return error
    return WithheldError(f"a {type(error).__name__}, whose text a guard withholds")


def without_arguments(call: ToolCall) -> ToolCall:
    return ToolCall(call.name, {}, call.id)


def emptied(result: Result[Any]) -> Result[Any]:
    """Return an empty copy of a result, with no steps."""
    copied = Result.with_span(result.span.without_steps(), like=result)
    empty(copied)
    return copied


def empty(result: Result[Any]) -> None:
    """Leave of a result, and of all beneath it, only how it ended and what it cost."""
    result.output = None
    # Listed is what stays, so that a new field cannot leak.
    for name in vars(result).keys() - _OF_A_RESULT:
        delattr(result, name)
    result.span.withhold()
    if result.error is not None:
        result.error = without_text(result.error)
    match result.stopped:
        case StoppedByFinish():
            result.stopped = StoppedByFinish(None)
        case StoppedByError(error):
            result.stopped = StoppedByError(without_text(error))
        case StoppedByPermission(call) as stopped:
            result.stopped = replace(stopped, call=without_arguments(call))
    for step in result.span.children or ():
        empty(step)
