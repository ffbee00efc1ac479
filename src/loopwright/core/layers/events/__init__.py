"""Events: sending them, and getting them to listeners and streams.

The events' classes are slow to make, and a run that nobody watches or stores may need none. So the
code that every run loads names them as `events.TextDelta`, which imports them when it gets there.
"""

from typing import TYPE_CHECKING

from ...values.lazy import lazy_exports

if TYPE_CHECKING:
    from ...values.events import (
        CallFinished,
        CallStarted,
        CycleFinished,
        Emitted,
        Event,
        PartialOutput,
        QuestionAsked,
        ReasoningDelta,
        RequestFinished,
        RequestStarted,
        Retrying,
        TextDelta,
        ToolArgumentsDelta,
        ToolCalled,
        ToolReturned,
    )
    from .announcements import announce_cycle, announcing

__all__ = [
    "CallFinished",
    "CallStarted",
    "CycleFinished",
    "Emitted",
    "Event",
    "PartialOutput",
    "QuestionAsked",
    "ReasoningDelta",
    "RequestFinished",
    "RequestStarted",
    "Retrying",
    "TextDelta",
    "ToolArgumentsDelta",
    "ToolCalled",
    "ToolReturned",
    "announce_cycle",
    "announcing",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        **{"..values.events": " ".join(name for name in __all__ if name[0].isupper())},
        announcements="announce_cycle announcing",
    )
