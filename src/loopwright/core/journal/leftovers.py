"""Keeping the work that is still under way when a run fails.

A failure cancels the steps beside it, but a plain function goes on in its thread. `gather` does not
even cancel its other jobs. Both have their effects, so a resume would repeat them unless their
values were recorded. A failed run therefore starts nothing new, and waits a while for those.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio

from ..kernel.call import DEADLINE, Call
from ..runtime.abandoned import Abandoned
from ..values.errors import RUN_ERRORS, BudgetExceeded, StoreError
from ..values.result import Result
from ..values.stops import StoppedByBudget

if TYPE_CHECKING:
    from .idle import Activity
    from .journal import Journal

PATIENCE = 30.0  # seconds from the moment at which the work was left
_MOST = 256  # which is twice the threads; an endless run must not keep them all
_LOOK = 0.01


class _Leftover(NamedTuple):
    call: Call
    until: float
    is_at_work: Callable[[], bool]
    record: Callable[[], None]


class Leftovers:
    """What a run's cancelled and failed calls have left at work, in case the run fails."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._left: deque[_Leftover] = deque(maxlen=_MOST)

    def add_thread(self, call: Call, thread: Abandoned, record: Callable[[Any], None]) -> None:
        def record_if_plain() -> None:
            for value in thread.returned:
                if thread.finish and not (isawaitable(value) or isinstance(value, Result)):
                    with suppress(Exception):  # the resume will meet that error again
                        record(thread.finish(value))

        until = anyio.current_time() + PATIENCE
        self._left.append(_Leftover(call, until, thread.is_running, record_if_plain))

    def add_children(self, activity: Activity) -> None:
        """Take note of a call that has failed before its children ended. They record themselves."""

        def is_at_work() -> bool:
            return any(map(self._journal.idle.is_at_work, activity.running))

        until = anyio.current_time() + PATIENCE
        self._left.append(_Leftover(activity.call, until, is_at_work, lambda: None))

    async def keep(self, root: Call, error: BaseException | None) -> None:
        """Wait for the work that the run's failure or spent budget has left, and record it."""
        journal = self._journal
        # What the run has got over, such as a timeout, must be replayed as it went.
        left = []
        if isinstance(error, Exception) and not isinstance(error, RUN_ERRORS):
            left = [each for each in self._left if _never_recovered(each.call)]
        elif error is None and isinstance(root.result.stopped, StoppedByBudget):
            left = [each for each in self._left if _was_cut_off_by_budget(each.call)]
        if not left:
            return
        journal.broken = journal.broken or StoreError(
            f"Run {journal.run_id!r} has stopped, so its other steps start no new work."
        )
        try:
            in_time = [each for each in left if not _has_run_out_of_time(each.call)]
            await _wait_for(in_time, DEADLINE.of(root) or math.inf)
        finally:
            for each in left:
                each.record()


def _never_recovered(call: Call) -> bool:
    return all(each.span.interrupted or not each.done for each in call.lineage())


def _was_cut_off_by_budget(call: Call) -> bool:
    return any(isinstance(each.result.error, BudgetExceeded) for each in call.lineage())


def _has_run_out_of_time(call: Call) -> bool:
    """Say whether a deadline round the call has passed. Waiting for it would defeat that."""
    return any(
        isinstance(result.error, TimeoutError | BudgetExceeded)
        and all(step.error is not result.error for step in result.steps)
        for result in (each.result for each in call.lineage())
    )


async def _wait_for(left: list[_Leftover], deadline: float) -> None:
    for each in left:
        while each.is_at_work() and anyio.current_time() < min(each.until, deadline):
            await anyio.sleep(_LOOK)
