"""Releasing a run's lease, on every path, and in time for a deadline.

The problem is that a store may be locked or hung just when the caller has run out of time. The
invariant is that the lease is always released, and that a cancellation or a deadline is held up
by about a second, and by less once a write has stalled. Cancelling the last write at once would
lose finished work in a healthy store, and waiting for the store's own timeout would break the
deadline. A write that is given up leaves the journal as a kill would, so the run can resume.

A busy process makes a healthy store look hung, because the store's thread waits for its turn. So
only idle time counts towards that second, and the write is given up after three in any case.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from time import process_time

import anyio

from ..kernel.call import Call
from ..kernel.deadlines import budget_deadline
from ..kernel.failure import attach
from ..runtime.tasks import Task, pace, uninterrupted
from ..values.errors import StoreError
from ..values.stops import StoppedByBudget
from ..values.warnings import warn
from .journal import Journal
from .store import RunStatus
from .writer import BUSY, BatchWriter

logger = logging.getLogger("loopwright")

GRACE = 1.0  # idle seconds that a store is given after a cancellation or a deadline
_MOST_GRACES = 3  # on the clock, however busy the process is
_SLICE = 0.05  # seconds that are judged idle or busy together
_OUTAGE_WAIT = timedelta(seconds=5)
_LAST_CHANCE = 0.1  # for a release to get under way; a store may finish it in the background


@contextmanager
def within_seconds(call: Call, run_id: str) -> Iterator[None]:
    """Bound a write that opens a run by the seconds of its budget, which have not begun yet."""
    budget = call.options.get("budget")
    seconds = None if budget is None else budget.seconds
    with nullcontext() if seconds is None else anyio.move_on_after(max(seconds, GRACE)):
        yield
        return
    raise _no_answer(run_id)


def _no_answer(run_id: str) -> StoreError:
    return StoreError(
        f"The store did not answer in time for the deadline of run {run_id!r}. It may be locked "
        "by another program. What it has recorded is safe: resume the run once it answers."
    )


async def close_in_time(
    call: Call, journal: Journal, error: BaseException | None, close: Callable[[], Awaitable[None]]
) -> bool:
    """Run `close()`, and say whether it ended before the store's grace ran out."""
    is_cancelled = error is not None and not isinstance(error, Exception)
    is_late = is_cancelled or journal.writer.is_overdue
    task = Task(close)
    try:
        deadline = -math.inf if is_late else budget_deadline(call)
        with anyio.CancelScope(deadline=deadline):
            await task.wait()
    finally:
        if not task.done:
            await uninterrupted(lambda: _wait_briefly(task, journal.writer))
        pace.due = 0.0  # so that the next step does not start ahead of a waiting cancellation
    if task.error is None or isinstance(task.error, Exception):
        task.value()
        return True
    if error is None and isinstance(call.result.stopped, StoppedByBudget):  # it may resume anyway
        warn(
            "A run's budget ran out of seconds while its store did not answer, so its end is not "
            "recorded. The store may be locked by another program: resume the run once it answers."
        )
    elif error is None:
        attach(refusal := _no_answer(journal.run_id), call)
        raise refusal
    return False


async def _wait_briefly(task: Task[None], writer: BatchWriter) -> None:
    idle = 0.0
    with anyio.move_on_after(GRACE * _MOST_GRACES):
        while not task.done and idle < (_LAST_CHANCE if writer.has_stalled(GRACE / 2) else GRACE):
            began = process_time()
            with anyio.move_on_after(_SLICE):
                await task.wait()
            if process_time() - began < _SLICE * BUSY:
                idle += _SLICE  # and no more if it ended late, as on a paused machine
    await task.stop()


async def release(
    journal: Journal,
    status: RunStatus,
    due: datetime | None,
    error: BaseException | None,
    *,
    again: bool,
) -> None:
    """Write what is left and release the lease. `error` is what the run has ended with.

    With `again`, a run whose end cannot be written is due again soon, as it would be after a kill.
    """
    writer = journal.writer
    soon = datetime.now(UTC) + _OUTAGE_WAIT if again else None
    try:
        await writer.close()
    except BaseException:
        with anyio.move_on_after(_LAST_CHANCE, shield=True):
            await _release(journal, "cancelled", soon, must=False)
        raise
    if writer.error is not None:
        status = "failed"
        due = soon
    await _release(journal, status, due, must=error is None)
    if writer.error is not None and error is None:
        raise writer.error


async def _release(
    journal: Journal, status: RunStatus, due: datetime | None, *, must: bool
) -> None:
    try:
        await journal.store.release(journal.lease, status, due=due)
    except StoreError:
        if must:
            raise
        logger.warning("Run %r could not be given up in its store", journal.run_id)
