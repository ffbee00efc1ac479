"""The loop in progress, as its steps, judges and hooks see it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..kernel.call import CURRENT
from ..values.assignment import Assignment
from ..values.errors import LoopwrightError
from ..values.history import CycleRecord
from .rounds import loops_round, with_children


@dataclass(frozen=True, slots=True)
class CycleInfo:
    """What `current_cycle()` gives.

    `number` counts from 1, and `task` is the loop's input. `draft` and `feedback` are the
    previous cycle's (with `revise="best"`, the best cycle's), and `None` in the first. `sent` holds
    the messages that the loop has taken from `run.send` so far, and `history` the latest 100
    cycles before this one, oldest first.
    """

    number: int
    task: Any
    draft: Any
    feedback: Any
    sent: tuple[Any, ...] = ()
    history: tuple[CycleRecord, ...] = field(default=(), repr=False, compare=False)


def current_cycle() -> CycleInfo:
    """Return the innermost cycle in progress, of a `CycleFlow` or of a flow's own `rounds`.

    A `BestOf` that is in no loop counts as a first cycle, so that its judge can read the task.
    Anywhere else it raises `LoopwrightError`.
    """
    contest = None
    for flow in surroundings():
        if not isinstance(flow, Assignment):
            continue
        if flow.is_loop:
            return _info(flow)
        contest = contest or flow
    if contest is not None:
        return _info(contest)
    raise LoopwrightError(
        "No cycle is in progress. current_cycle() works inside the steps, the observer and the "
        "cycle hooks of a CycleFlow, and in the rounds of a flow of your own."
    )


def _info(flow: Assignment) -> CycleInfo:
    return CycleInfo(flow.number, flow.task, flow.draft, flow.feedback, flow.sent, flow.history)


def surroundings() -> Iterator[object]:
    """Yield what the calls round this one share, and their loops' assignments, innermost first."""
    if (current := CURRENT.get()) is None:
        return
    for call, child in with_children(current):
        for loop in loops_round(call, child):
            yield loop.assignment(child)
        if call.local is not None:
            yield call.local
