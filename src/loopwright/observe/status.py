"""How a call ended, and why, in the words that every view uses."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from ..core.kernel.failure import mark_of
from ..core.values.errors import BudgetExceeded, OutcomeUnknown, Paused
from ..core.values.result import Result
from ..core.values.stops import (
    StoppedByAbort,
    StoppedByError,
    StoppedByLimit,
    StoppedByUntil,
)
from ..core.values.times import format_moment
from ..core.values.traits import Shape
from .formatting import format_count, format_error

Status = Literal["finished", "incomplete", "paused", "failed", "unfinished"]

REPLIED = StoppedByUntil("waiting_for_user")  # a model agent's usual stop, not worth showing
_BRANCHES = {Shape.MAP: "item", Shape.PARALLEL: "step"}  # what each calls its children
_LOOPS = (Shape.LOOP, Shape.GRAPH, Shape.MODEL)


class Conclusion(NamedTuple):
    """How a call ended. The `reason` may be empty, and is not yet escaped."""

    status: Status
    reason: str = ""


def ending(result: Result[Any] | None, error: Exception | None = None) -> Conclusion:
    """Return how a call ended. A flow that is no loop takes its reason from a loop inside it."""
    error = error or (result.error if result else None)
    if isinstance(error, Paused) and error.due is not None and not error.questions:
        return Conclusion("paused", f"sleeping until {format_moment(error.due)}")
    if isinstance(error, Paused):
        return Conclusion("paused", f"waiting for {format_count(len(error.questions), 'answer')}")
    if isinstance(error, OutcomeUnknown):
        return Conclusion("paused", f"the outcome of {error.path} is unknown")
    if isinstance(error, BudgetExceeded):
        return Conclusion("incomplete", "the budget was spent")
    if error is not None:
        path = mark_of(error).path
        return Conclusion("failed", format_error(error) + (f" (in {path})" if path else ""))
    if result is None or (result.interrupted and result.stopped != StoppedByAbort()):
        return Conclusion(
            "unfinished", "it was cancelled" if result is None else "it has not run to its end"
        )
    reasons = [*_shortfalls(result), _reason(result, top=True)]
    return Conclusion(
        "finished" if result.completed else "incomplete", "; ".join(filter(None, reasons))
    )


def _shortfalls(root: Result[Any]) -> Iterator[str]:
    """Count the failed and incomplete branches of each parallel flow in a call."""
    tallies: dict[tuple[str, str], Counter[Status]] = defaultdict(Counter)
    for call in _fan_outs(root):
        where = "" if call is root else f"in {call.name}, "
        tallies[where, _BRANCHES[call.shape]].update(map(_branch_status, call.steps))
    for (where, noun), tally in tallies.items():
        failed = tally["failed"]
        cut = tally["incomplete"]
        total = format_count(tally.total(), noun)
        incomplete = "is incomplete" if cut == 1 else "are incomplete"
        if failed:
            also = f" and {cut:,} {incomplete}" if cut else ""
            yield f"{where}{failed:,} of {total} failed{also}"
        elif cut:
            yield f"{where}{cut:,} of {total} {incomplete}"


def _fan_outs(call: Result[Any]) -> Iterator[Result[Any]]:
    """Yield the flows of parallel branches in a call, but not those of a loop's earlier rounds."""
    steps: Iterable[Result[Any]] = call.steps
    if call.shape in _BRANCHES:
        yield call
    elif call.shape in _LOOPS:
        steps = {step.name: step for step in steps}.values()
    for step in steps:
        if step.error is None:
            yield from _fan_outs(step)


def _branch_status(step: Result[Any]) -> Status:
    if step.error is not None:
        return ending(step).status
    if step.completed:
        return "finished"
    return "unfinished" if step.interrupted else "incomplete"


def _reason(result: Result[Any], *, top: bool = False) -> str:
    # A failed branch has been counted among the shortfalls, and must not hide another's reason.
    is_counted = result.shape in _BRANCHES and isinstance(result.stopped, StoppedByError)
    if result.stopped is None or is_counted:
        if result.shape is Shape.MAP and result.completed:
            return ""  # one item's reason is not the map's
        alike = (step for step in reversed(result.steps) if step.completed == result.completed)
        return next(filter(None, map(_reason, alike)), "")
    if result.stopped == REPLIED:
        return "the model gave its answer" if top else ""
    wraps = result.steps and result.shape not in _LOOPS
    if wraps and result.steps[-1].stopped == result.stopped:
        # Name the loop, not the branch or retry around it.
        return _reason(result.steps[-1], top=top and result.completed)
    why = str(result.stopped)
    if result.cycles and isinstance(result.stopped, StoppedByLimit):
        why = f"the limit of {format_count(result.cycles, 'cycle')} was reached"
        if result.cycles == 1 and result.feedback and not result.completed:  # the default limit
            why += ", so no cycle acted on the feedback"
    elif result.cycles:
        why += f" after {format_count(result.cycles, 'cycle')}"
    return why if top else f"in {result.name}, {why}"
