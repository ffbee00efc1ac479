"""Reading what a judge or an observer returned, which is not always a `Verdict`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..core.values.errors import ConfigError
from ..core.values.result import Result
from ..core.values.stops import StoppedByGuard
from ..core.values.verdict import Verdict, is_bool

_APPROVAL_FIELDS = ("done", "is_done", "approved", "is_approved", "accepted", "passed")


def judgement_of(result: Result[Any]) -> Any:
    """Return a judge's output, with a bool as a `Verdict`. One that a guard stopped rejects."""
    if result.output is None and isinstance(result.stopped, StoppedByGuard):
        return Verdict(False, result.stopped.reason)
    return Verdict(bool(result.output)) if is_bool(result.output) else result.output


def refuse_unclear_judgement(flow: str, reply: Any) -> None:
    """Raise if an observer's reply could be meant as a verdict or as the next cycle's input.

    Other structured replies, such as a list of problems, are ordinary feedback.
    """
    if isinstance(reply, str | Verdict):
        return
    if is_bool(reply):
        raise ConfigError(
            f"The observer of {flow!r} returned {reply}, which would be the next cycle's "
            "input. Return Verdict(done, feedback), or pass a test of the draft as until=."
        )
    if _holds_judgement(reply):
        raise ConfigError(
            f"The observer of {flow!r} returned a {type(reply).__name__} that looks like a "
            "verdict, but could never end the loop. Return one Verdict(done, feedback): give a "
            "model output_type=Verdict, and join several judges with Panel([...]). If it is only "
            "advice, return it as text."
        )


def _holds_judgement(reply: Any) -> bool:
    if isinstance(reply, list | tuple):
        return any(isinstance(item, bool) or _is_judgement(item) for item in reply)
    if isinstance(reply, Mapping) and any(map(_is_judgement, reply.values())):
        return True
    return _is_judgement(reply)


def _is_judgement(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(isinstance(value.get(field), bool) for field in _APPROVAL_FIELDS)
    return isinstance(value, Verdict) or any(
        isinstance(getattr(value, field, None), bool) for field in _APPROVAL_FIELDS
    )
