"""Reading what a judge or an observer returned, which is not always a `Verdict`."""

from __future__ import annotations

from typing import Any

from ..core.values.errors import ConfigError
from ..core.values.loop_rules import looks_like_verdict, unclear_reply
from ..core.values.result import Result
from ..core.values.stops import StoppedByGuard
from ..core.values.verdict import Verdict, is_bool


def judgement_of(result: Result[Any]) -> Any:
    """Return a judge's output, with a bool as a `Verdict`. One that a guard stopped rejects."""
    if result.output is None and isinstance(result.stopped, StoppedByGuard):
        return Verdict(False, result.stopped.reason)
    return Verdict(bool(result.output)) if is_bool(result.output) else result.output


def refuse_unclear_judgement(flow: str, reply: Any) -> None:
    """Raise if an observer's reply could be meant as a verdict or as the next cycle's input."""
    if is_bool(reply):
        raise ConfigError(
            f"The observer of {flow!r} returned {reply}, which would be the next cycle's "
            "input. Return Verdict(done, feedback), or pass a test of the draft as until=."
        )
    if looks_like_verdict(reply):
        raise unclear_reply(f"The observer of {flow!r}", reply)
