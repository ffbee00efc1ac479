"""Knowing whether a user's code has looked at how some work ended.

`await send.call(result.output)` sends a rejected draft by mistake, and the same line under
`if not result.completed:` escalates it on purpose. Only the look tells them apart. So the code that
awaited rejected work is given a stand-in for its result, or for the verdict on it, which notices.

A look must be the same in every run, watched or not. So the tree of results, events and hooks keep
the real objects, and a read counts only if the call's own code makes it.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from ..kernel.call import CURRENT
from ..values.result import Result
from ..values.verdict import Verdict, stand_in_for

_ENDING = {"completed", "rejected", "stopped", "feedback", "score", "history"}
_WORK = {"output", "text", "history", "steps", "drafts", "source", "state", "walk"}
_FOR_THEIR_CALLER = ("__bool__", "__str__", "__getitem__")  # as in `if verdict:`


class Look:
    """What the code of the call in progress has read of one piece of work.

    Attributes:
        at_ending: Whether it has read how the work ended, or the verdict on it.
        at_work: Whether it may have the work itself in hand.
    """

    __slots__ = ("_call_id", "at_ending", "at_work")

    def __init__(self, *, at_work: bool) -> None:
        self._call_id = _current_id()  # and not the call, which a stand-in would keep alive
        self.at_ending = False
        self.at_work = at_work

    def notice(self) -> None:
        """Take note of a read of the ending. Only a stand-in's own hook may call this."""
        if not self.at_ending and _current_id() == self._call_id:
            self.at_ending = _is_users_read(sys._getframe(2))


def _current_id() -> int:
    call = CURRENT.get()
    return 0 if call is None else call.id


def _is_users_read(reader: FrameType) -> bool:
    if reader.f_code.co_name in _FOR_THEIR_CALLER and reader.f_back is not None:
        reader = reader.f_back
    if _is_ours(reader):
        return False
    # Code may `emit` a stand-in, and a plain listener then reads it inside a channel's `put`.
    caller = reader.f_back
    while caller is not None and not (caller.f_code.co_name == "put" and _is_ours(caller)):
        caller = caller.f_back
    return caller is None


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("loopwright.")


class _StandIn(Result[Any]):
    """Passes everything on to the real result, which a guard may still empty."""

    __slots__ = ("_behind",)

    def __init__(self, real: Result[Any], look: Look, endings: set[str], output: Any) -> None:
        object.__setattr__(self, "_behind", (real, look, endings, output))

    def __getattribute__(self, name: str) -> Any:
        real, look, endings, output = object.__getattribute__(self, "_behind")
        if name in endings:
            look.notice()
        if name in _WORK:
            look.at_work = True
        value = getattr(real, name)
        is_replaced = name == "output" and output is not None and isinstance(value, Verdict)
        return output if is_replaced else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "_behind")[0], name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or other is object.__getattribute__(self, "_behind")[0]

    def __hash__(self) -> int:
        return hash(object.__getattribute__(self, "_behind")[0])


def noticing_ending(step: Result[Any], look: Look) -> Result[Any]:
    """Return a stand-in for the result of unfinished work."""
    return _StandIn(step, look, _ENDING, None)


def noticing_reply(judge: Result[Any], look: Look) -> Result[Any]:
    """Return a stand-in for the result of a judge."""
    reply = judge.output
    if isinstance(reply, Verdict) and not hasattr(reply, "__dict__"):
        return _StandIn(judge, look, {"text"}, stand_in_for(reply, look.notice))
    # Nothing can stand in for a bool, or for a subclass's own fields. To take them is to look.
    return _StandIn(judge, look, {"text", "output"}, None)
