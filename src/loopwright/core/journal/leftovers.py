"""Keeping the work that is still under way when a run fails or is cancelled.

A plain function goes on in its thread, and `gather` does not even cancel its other jobs. Both have
their effects, so a resume would repeat them unless their values were recorded. The jobs need the
caller's event loop, so a failed run starts nothing new, and waits a while for them. A thread needs
nothing, and is left to `late_values.py`.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from inspect import isawaitable
from typing import TYPE_CHECKING, NamedTuple, cast

import anyio

from ..kernel.call import CURRENT, Call
from ..kernel.deadlines import budget_deadline, enforced_deadlines
from ..kernel.protocols import RunsFunction
from ..runtime.semaphore import Semaphore
from ..runtime.threads import PlainCall
from ..values.errors import RUN_ERRORS, BudgetExceeded, StoreError
from ..values.result import Result
from ..values.span import UNPLANNED
from ..values.stops import StoppedByBudget
from .format.entries import Entry, dump
from .late_values import LateStep, LateValues
from .record import WORKING

if TYPE_CHECKING:
    from .effect import RecordedEffect
    from .idle import Activity
    from .journal import Journal

PATIENCE = 30.0  # seconds from the moment at which the jobs were left
_MOST = 256  # which is twice the threads; an endless run must not keep them all
_LOOK = 0.01


class _Jobs(NamedTuple):
    """The children of a call that has failed before they ended. They record themselves."""

    call: Call
    activity: Activity
    until: float


class _Thread(NamedTuple):
    call: Call
    effect: RecordedEffect
    function: PlainCall

    def late_fields(self) -> Entry | None:
        """Return the step's new fields, if its function has returned what can be recorded."""
        for value in self.function.returned:
            if not (isawaitable(value) or isinstance(value, Result) or self.effect.children):
                with suppress(Exception):  # the resume will meet that error again
                    agent = cast(RunsFunction, self.call.agent)
                    entry = self.effect.late_fields(agent.value_of(self.call, value))
                    dump(entry)
                    return entry
        return None


class Leftovers:
    """What a run's cancelled and failed calls have left at work, in case the run stops too."""

    def __init__(self, journal: Journal) -> None:
        self.looking = Semaphore(1)  # see `late_values.py`
        self._journal = journal
        self._jobs: deque[_Jobs] = deque(maxlen=_MOST)
        self._awaited: dict[PlainCall, _Thread] = {}
        self._abandoned: deque[_Thread] = deque(maxlen=_MOST)

    @contextmanager
    def watching(self, function: PlainCall) -> Iterator[None]:
        """Know of a thread for as long as the present step waits for it, or has abandoned it."""
        effect = cast("RecordedEffect | None", WORKING.get())
        call = CURRENT.get()
        if effect is None or effect.record.call is not call or effect.key != effect.record.key:
            yield  # someone has used the agent's `handle` as a function
            return
        self._awaited[function] = thread = _Thread(effect.record.call, effect, function)
        try:
            yield
        except anyio.get_cancelled_exc_class():
            self._abandoned.append(thread)
            raise
        finally:
            del self._awaited[function]

    def add_children(self, activity: Activity) -> None:
        self._jobs.append(_Jobs(activity.call, activity, anyio.current_time() + PATIENCE))

    async def wait_for_jobs(self, root: Call, error: BaseException | None) -> None:
        """Wait for the jobs that the run's failure or spent budget has left."""
        if isinstance(error, RUN_ERRORS) or not isinstance(error, Exception | None):
            return
        journal = self._journal
        is_at_work = journal.idle.is_at_work
        cut = [jobs for jobs in self._jobs if _is_cut(jobs.call, root, error)]
        for call, activity, until in cut:
            journal.broken = journal.broken or StoreError(
                f"Run {journal.run_id!r} has stopped, so its other steps start no new work."
            )
            until = 0.0 if _is_overdue(call) else min(until, budget_deadline(root))
            while anyio.current_time() < until and any(map(is_at_work, activity.running)):
                await anyio.sleep(_LOOK)

    async def keep_threads(self, root: Call, error: BaseException | None) -> None:
        """Record what the threads of a run that stops have returned, now or once they have."""
        journal = self._journal
        if journal.writer.error is not None or "emptied" in journal.header:
            return
        # That of a run round this one, which has yet to raise its error.
        is_overdue = any(each.at <= anyio.current_time() for each in enforced_deadlines(root))
        late = []
        for thread in self._cut_threads(root, error):
            call, effect, function = thread
            is_at_work = function.abandon()
            if function.must_finish or effect.children:
                continue  # its files are rolled back, or it runs again round its agents
            if is_at_work:
                step = LateStep(
                    effect.key,
                    call.path,
                    effect.leave_to_thread(),
                    function.ended,
                    thread.late_fields,
                    is_overdue or _is_overdue(call),
                )
                late.append(step)
            elif fields := thread.late_fields():
                journal.note(effect.key, effect.leave_to_thread() | fields)
        if late:
            with suppress(StoreError):  # which the run's last write is about to meet too
                await LateValues(journal).keep(late)

    def _cut_threads(self, root: Call, error: BaseException | None) -> list[_Thread]:
        threads = [*self._abandoned, *self._awaited.values()]
        cut = [each for each in threads if _is_cut(each.call, root, error)]
        if error is None or not cut:
            return cut
        # A flow that has finished a later step has got over it too, as after its own timeout.
        latest_start = cache(_start_of_last_finished_step)
        return [
            thread
            for thread in cut
            if not any(
                each.span.started + each.result.duration <= latest_start(each.parent)
                for each in thread.call.lineage()
                if each.done and each.parent and each.span.place[2] != UNPLANNED
            )
        ]


def _is_cut(call: Call, root: Call, error: BaseException | None) -> bool:
    """Say whether a call has ended with its run. What the run got over must replay as it went."""
    if error is not None:
        return all(each.span.interrupted or not each.done for each in call.lineage())
    return isinstance(root.result.stopped, StoppedByBudget) and any(
        isinstance(each.result.error, BudgetExceeded) for each in call.lineage()
    )


def _start_of_last_finished_step(call: Call) -> float:
    starts = (step.span.started for step in call.result.steps if not step.span.interrupted)
    return max(starts, default=-math.inf)


def _is_overdue(call: Call) -> bool:
    """Say whether a deadline round the call has passed. Waiting for it would defeat that."""
    return any(
        isinstance(result.error, TimeoutError | BudgetExceeded)
        and all(step.error is not result.error for step in result.steps)
        for result in (each.result for each in call.lineage())
    )
