"""Waits that outlast a process: their deadlines are recorded, so a resume waits for the rest."""

from __future__ import annotations

import time
from dataclasses import dataclass

import anyio.lowlevel

from ..kernel.call import Call, Lane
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


async def recorded_due(timer: Decision, wait: Wait) -> float:
    """Return the deadline that an earlier run recorded for a wait, or record it now."""
    due = wait.due()
    if timer.made is not None:
        # More can be left than its whole length only if the clock has been put back.
        seconds = timer.made["seconds"]
        if seconds is None or timer.made["due"] <= time.time() + seconds:
            return float(timer.made["due"])
        wait = Wait(seconds)
        due = wait.due()
    await timer.record(None, NOTHING_SPENT, due=due, seconds=wait.seconds)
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
    due = await recorded_due(timer, wait)
    record.go_live()
    if _must_not_stop(record):
        await wait.elapse(due)
    else:
        await _sleep_idly(record, wait, due, is_resumed=timer.made is not None)
    await timer.record(None, NOTHING_SPENT, due=due, seconds=wait.seconds, over=True)


async def sleep_unrecorded(call: Call, due: float) -> None:
    """Wait inside an effect, which learns its deadline anew whenever a resume performs it again."""
    wait = Wait(until=due)
    record = record_of(call)
    if record is None or _must_not_stop(record):
        await wait.elapse(due)
    else:
        await _sleep_idly(record, wait, due, is_resumed=False)


async def _sleep_idly(record: CallRecord, wait: Wait, due: float, *, is_resumed: bool) -> None:
    is_beneath_function = any(each.calls_agents for each in _records_above(record.call))
    sleeper = Sleeper(due, _SHORT_BENEATH_A_FUNCTION if is_beneath_function else SHORT_WAIT)
    if is_resumed and due <= time.time():
        # Timers that ran out while the run was down ring in order, so a race keeps its winner.
        sleeper.may_ring = anyio.Event()
    with record.journal.idle.sleeping(record.activity, sleeper):
        if sleeper.may_ring is None:
            await wait.elapse(due)
        else:
            with anyio.move_on_after(_OVERDUE_WAIT):
                await sleeper.may_ring.wait()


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
