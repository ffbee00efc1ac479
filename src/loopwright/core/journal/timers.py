"""Waits that outlast a process: their deadlines are recorded, so a resume waits for the rest.

A resume starts timeouts and budgets' seconds afresh, so a sleep that pauses could outlast them.
Each sleep therefore records when those round it began, and the resume that comes back to it has
them count from then. A resume that is late adds its delay, which the plain run would not have had.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import anyio.lowlevel

from ..kernel.call import Call, Lane
from ..kernel.deadlines import BUDGET_DEADLINES, Deadline, enforced_deadlines, foreign_deadline
from ..kernel.effects import decision
from ..kernel.protocols import Decision
from ..values.usage import NOTHING_SPENT
from .idle import Sleeper, can_pause
from .record import CallRecord, record_of

# A supervised run keeps its task through a wait that is no longer than this, in seconds. The
# second is for a wait beneath a function of the user's, whose own code a resume runs again.
SHORT_WAIT = 1.0
_SHORT_BENEATH_A_FUNCTION = 60.0
_LOOK_AT_CLOCK = 10.0  # seconds between the last looks at a wall clock that may be set
_OVERDUE_WAIT = 1.0  # the most seconds that an overdue timer waits for those due before it


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Wait:
    """So many `seconds`, or else `until` a time in seconds since 1970."""

    seconds: float | None = None
    until: float | None = None

    def due(self) -> float:
        """Return when the wait would end, if it began now."""
        return (self.until or 0.0) if self.seconds is None else time.time() + self.seconds

    async def elapse(self, due: float | None = None) -> None:
        """Wait it out, or until `due`. Only a wait for a date follows a clock that is set."""
        if due is None and self.seconds is not None:
            return await anyio.sleep(self.seconds)
        end = anyio.current_time() + (due or self.due()) - time.time()
        if self.seconds is not None:
            return await anyio.sleep_until(end)
        # The event loop's clock may be a test's, so a jump is measured against the system's own.
        offset = time.time() - time.monotonic()
        while True:
            jump = time.time() - time.monotonic() - offset
            left = end - jump - anyio.current_time()
            if left <= _LOOK_AT_CLOCK:
                return await anyio.sleep(max(left, 0))
            await anyio.sleep(max(_LOOK_AT_CLOCK, left / 16))


async def recorded_due(timer: Decision, wait: Wait, **more: Any) -> float:
    """Return the deadline that an earlier run recorded for a wait, or record it now."""
    due = wait.due()
    if timer.made is not None:
        # More can be left than its whole length only if the clock has been put back.
        seconds = timer.made["seconds"]
        if seconds is None or timer.made["due"] <= time.time() + seconds:
            return float(timer.made["due"])
        wait = Wait(seconds)
        due = wait.due()
    await timer.record(None, NOTHING_SPENT, due=due, seconds=wait.seconds, **more)
    return due


async def sleep_in(lane: Lane, wait: Wait, *, is_flow: bool = False) -> None:
    """Wait as a part of a call's work. `is_flow` says that the call is a flow, between steps."""
    call = lane.call
    record = record_of(lane.call)
    if record is None:
        await wait.elapse()
        return
    timer = await decision(lane, "timer")
    if is_flow and timer.made is None and call.replaying and _has_more_to_replay(record):
        return  # an earlier run got past this point, and formats 1 and 2 recorded no timers
    if is_flow and lane is call and not call.replaying:
        timer.made = None  # the step before it has run again, as an attempt does after a failure
    if timer.made is None and wait.due() <= time.time():
        if wait.seconds is None:  # a date may lie ahead again, if the clock is put back
            await timer.record(None, NOTHING_SPENT, due=wait.due(), seconds=None, over=True)
        await anyio.lowlevel.checkpoint()
        return
    if timer.made is not None and "over" in timer.made:
        return
    deadlines = _deadlines_round(lane)
    due = await recorded_due(timer, wait, **_beginnings(deadlines))
    record.go_live()
    # A step with no agents that has slept before does its own work in between, such as a reminder
    # after each sleep. A pause would have it do all that again.
    has_own_effects = not (is_flow or record.calls_agents) and record.keys.counts["timer"] > 1
    if has_own_effects or _must_not_stop(record):
        await wait.elapse(due)
    else:
        await _sleep_under(deadlines, record, timer, wait, due)
    await timer.record(None, NOTHING_SPENT, due=due, seconds=wait.seconds, over=True)


async def sleep_unrecorded(call: Call, due: float) -> None:
    """Wait inside an effect, which learns its deadline anew whenever a resume performs it again."""
    wait = Wait(until=due)
    record = record_of(call)
    if record is None or _must_not_stop(record):
        await wait.elapse(due)
    else:
        sleeper = Sleeper(due, _short_wait(record), anyio.current_effective_deadline())
        with record.journal.idle.sleeping(record.activity, sleeper):
            await wait.elapse(due)


async def _sleep_under(
    deadlines: dict[str, Deadline], record: CallRecord, timer: Decision, wait: Wait, due: float
) -> None:
    """Sleep so that the run may pause, and leave the deadlines as the plain run would."""
    earlier = {} if timer.made is None else timer.made.get("began", {})
    began = {each: earlier.get(name, each.began) for name, each in deadlines.items()}
    carried = [each for name, each in deadlines.items() if name in earlier]
    for each in began:
        each.starts_afresh = False
    enforced = (each for each in enforced_deadlines(record.call) if each in began)
    ends = {each: began[each] + each.seconds for each in enforced}
    sleeper = Sleeper(due, _short_wait(record), foreign_deadline(record.call), ends)
    wakes = sleeper.wakes

    def note(kept: list[Deadline]) -> None:
        names = {name: began[each] for name, each in deadlines.items() if each in kept}
        seconds = wait.seconds if timer.made is None else timer.made["seconds"]
        timer.revise(due=due, seconds=seconds, began=names)

    if timer.made is not None and len(carried) < len(deadlines):
        note(list(began))
    if timer.made is not None and wakes <= time.time():
        # Timers that ran out while the run was down ring in order, so a race keeps its winner.
        sleeper.may_ring = anyio.Event()
    try:
        with record.journal.idle.sleeping(record.activity, sleeper):
            if sleeper.may_ring is not None:
                with anyio.move_on_after(_OVERDUE_WAIT):
                    await sleeper.may_ring.wait()
            delay = max(time.time() - wakes, 0)
            for each in carried:
                each.carry_on(began[each] + delay)
            if carried and wakes < due:  # however much another sleep's delay has added
                await anyio.sleep(max(wakes - time.time(), 0))
                min(ends, key=ends.__getitem__).expire()
                await anyio.lowlevel.checkpoint()
            if sleeper.may_ring is None or wakes < due:
                await wait.elapse(due)
    except anyio.get_cancelled_exc_class():
        if any(each.at <= anyio.current_time() for each in ends):
            note([])  # if that fails the run, a resume tries again with new seconds
        elif any(each.starts_afresh for each in began):
            note([each for each in began if not each.starts_afresh])
        raise


def _deadlines_round(lane: Lane) -> dict[str, Deadline]:
    """Return the lane's deadlines, by names that say how many calls above it each one is."""
    named: dict[str, Deadline] = {}
    for each in dict.fromkeys([*BUDGET_DEADLINES.of(lane), *enforced_deadlines(lane.call)]):
        if not each.is_stored:  # such as a batch's, which no resume of this run begins again
            continue
        name = f"{each.kind} {lane.call.depth - each.depth}"
        while name in named:  # a call may have several budgets
            name += "+"
        named[name] = each
    return named


def _beginnings(deadlines: dict[str, Deadline]) -> dict[str, Any]:
    return {"began": {name: each.began for name, each in deadlines.items()}} if deadlines else {}


def _short_wait(record: CallRecord) -> float:
    is_beneath_function = any(each.calls_agents for each in _records_above(record.call))
    return _SHORT_BENEATH_A_FUNCTION if is_beneath_function else SHORT_WAIT


def _has_more_to_replay(record: CallRecord) -> bool:
    return (
        record.has_ended or record.is_in_the_past or bool(record.journal.unreached_of(record.key))
    )


def _must_not_stop(record: CallRecord) -> bool:
    """Say whether an effect that starts only once is under way round the call."""
    entries = (each.entry for each in (record, *_records_above(record.call)))
    has_started = any(entry is not None and entry["state"] == "started" for entry in entries)
    return has_started or not can_pause(record.call)


def _records_above(call: Call) -> list[CallRecord]:
    return [record for each in call.lineage() if each is not call and (record := record_of(each))]
