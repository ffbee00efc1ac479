"""The loop in progress, as its steps, judges and hooks see it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..journal.checked_notes import as_checked, count_task_change, note_checked
from ..kernel.call import CURRENT, Call
from ..values.assignment import Assignment, is_same
from ..values.errors import LoopwrightError
from ..values.history import CycleRecord
from ..values.traits import Shape
from ..values.value import Value
from ..values.withheld import TakenOut, with_both_changes
from .loop_tree import loops_round, with_children

Change = Callable[[Any], Awaitable[Any]]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class CycleInfo(Value):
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
            yield _as_checked(loop.assignment(child), loop.state.notes)
        if isinstance(call.local, Assignment):
            yield _as_checked(call.local, call.local.notes)
        elif call.local is not None:
            yield call.local


def notes_round(start: Call) -> Iterator[dict[str, Any]]:
    """Yield the notes of the flows round a call, the innermost first."""
    for call, child in with_children(start):
        yield from (loop.state.notes for loop in loops_round(call, child))
        if isinstance(call.local, Assignment):
            yield call.local.notes


async def replace_tasks(start: Call, change: Change) -> None:
    """See `FlowContext.replace_tasks`."""
    for call, child in with_children(start):
        if call.span.shape is Shape.TOOL:  # whose message is what a model chose to send
            return
        flows = [(loop.assignment(child), loop.state.notes) for loop in loops_round(call, child)]
        if isinstance(call.local, Assignment):
            flows.append((call.local, call.local.notes))
        for flow, notes in flows:
            for number, original in enumerate((flow.task, *flow.sent)):
                await _replace_task(start, notes, number, original, change)


async def _replace_task(
    guard: Call, notes: dict[str, Any], number: int, original: Any, change: Change
) -> None:
    """Guards in parallel branches may each be given the original, and none must undo another."""
    old = as_checked(notes, number, original)
    new = await change(old)
    if is_same(new, old) and old is not original and TakenOut(original, old).is_in(guard.given):
        old = original
        new = await change(old)
    if is_same(new, old):
        return
    if not is_same(latest := as_checked(notes, number, original), old):
        new = with_both_changes(old, latest, new)
        if is_same(new, latest):  # it has nothing to add
            return
    note_checked(notes, number, new)
    count_task_change(notes)


def replace_drafts(guard: Call, given: Any, checked: Any) -> None:
    """Have the loops that handed a guard their draft or feedback keep only what it has passed."""
    for call, child in with_children(guard):
        if call.starts_rounds_with_guard:
            for loop in loops_round(call, child):
                loop.note_checked(given, checked)


def _as_checked(flow: Assignment, notes: dict[str, Any]) -> Assignment:
    if not notes:
        return flow
    given = enumerate((flow.task, *flow.sent))
    task, *sent = (as_checked(notes, number, each) for number, each in given)
    return replace(flow, task=task, sent=tuple(sent))
