"""Running a call's children side by side, so that a replay ends in the same way.

Which branch fails or succeeds first depends on timing, and in a replay every recorded step ends at
once. Simply running all the branches again could pick another winner, and would restart work that
was cancelled. So the outcome is recorded, and a replay runs only the branches that decided it.
"""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio

from ..kernel.call import Lane
from ..kernel.effects import decision
from ..layers.replies import RACING
from ..values.errors import BudgetExceeded
from ..values.result import Result
from ..values.stops import StoppedByBudget
from ..values.usage import NOTHING_SPENT
from .branches import Branch, BranchGroup, Job

Keep = Callable[[list[Any]], int | None]
_BARRED = object()  # the value of a job that may not win its race


async def fan_out(
    lane: Lane,
    jobs: Iterable[Job] | AsyncIterable[Job],
    *,
    concurrency: int | None = None,
    collect: bool = False,
    fresh: bool = False,
    keep: Keep | None = None,
) -> list[Any]:
    """Run the jobs concurrently, reading them lazily, and return their values in order.

    The first failure cancels the others and is raised once they have cleaned up; with `collect`
    it takes its job's place instead. `fresh` branches start with no conversations, and `keep`
    picks the one branch whose conversations go on. A branch that waits for a person gives up its
    place, so that a pause brings all the questions at once.
    """
    cancellation = await decision(lane, "branches")
    group = BranchGroup(lane, jobs, concurrency=concurrency, collect=collect, fresh=fresh)
    async with _joining(group, keep):
        if (made := cancellation.made) is not None:
            # Only the branches that ended are run again: the others were cancelled half-way.
            await group.run(upto=made["started"], skip=set(made["cut"]), fail_fast=False)
            if group.failure is None:
                cancellation.withdraw()
            else:
                cancellation.replay(group.failure)
        if group.failure is None:
            await group.run()
            if group.failure is not None and group.started > 1:
                spent = sum((branch.usage for branch in group.cut.values()), NOTHING_SPENT)
                await cancellation.record(
                    group.failure, spent, started=group.started, cut=sorted(group.cut)
                )
    if group.failure is not None:
        for branch in group.cut.values():
            branch.disown(only_unfinished=True)  # a replay has none to leave the flow incomplete
        raise group.failure
    return group.values


async def first_success(lane: Lane, jobs: Sequence[Job], stagger: float) -> Any:
    """Return the value of the first job to succeed, having cancelled the others.

    A result that was cut short wins only if nothing succeeds. If every job fails, the first
    one's failure is raised. A replay runs the winner alone.

    A job that the budget stops has not lost: with more money it might have won. So from then on
    no job starts, and only one that has paid for a request can win. Otherwise a canned reply would
    pass for the answer. A job that finished but was barred would replay at once on a resume, and
    win after all, so it is recorded and then waits until the others have lost.
    """
    RACING.set(lane, True)
    win = await decision(lane, "race")
    barring = await decision(lane, "barred")
    if barring.made is not None:
        barring.replay(None)
    starts = _Starts(len(jobs), stagger, last=barring.made["jobs"] if barring.made else ())
    if win.made is not None:
        group = BranchGroup(lane, iter(jobs))
        winner: int = win.made["winner"]
        async with _joining(group, None):
            win.replay(None)
            await group.run(upto=winner + 1, skip=range(winner))
        if group.failure is not None:
            raise group.failure
        return group.values[winner]
    paced = [partial(starts.run, job) for job in jobs]
    group = BranchGroup(lane, paced, collect=True, wins=_is_success)

    def losers() -> list[Branch]:
        return [branch for branch in starts.branches if branch.index != group.winner]

    def keep_winner(_: list[Any]) -> int | None:
        # A replay will not have the losers' results. And if an abort comes while they clean up,
        # the work that is reported must be the winner's, whose state is kept.
        for branch in () if group.winner is None else losers():
            branch.disown()
        return group.winner

    async with _joining(group, keep_winner):
        await group.run()
        if group.failure is not None:
            raise group.failure
        if group.winner is None:
            for value in group.values:
                if isinstance(value, BudgetExceeded):
                    if starts.barred and barring.made is None:
                        await barring.record(None, NOTHING_SPENT, jobs=sorted(starts.barred))
                    raise value
            failed = [isinstance(value, Exception) or value is _BARRED for value in group.values]
            if all(failed):
                raise group.values[0]
            group.winner = failed.index(False)
        spent = sum((branch.usage for branch in losers()), NOTHING_SPENT)
        await win.record(None, spent, winner=group.winner)
    return group.values[group.winner]


def map_lazily(
    make: Callable[[Any], Job], items: Iterable[Any] | AsyncIterable[Any]
) -> Iterable[Job] | AsyncIterable[Job]:
    """Make a job of each item, when a fan-out has room for it."""
    return _MappedAsync(make, items) if isinstance(items, AsyncIterable) else map(make, items)


class _MappedAsync(AsyncIterator[Job]):
    """`map` for an async iterable. A generator here would need closing after a failure."""

    def __init__(self, make: Callable[[Any], Job], items: AsyncIterable[Any]) -> None:
        self._make = make
        self._items = aiter(items)

    async def __anext__(self) -> Job:
        return self._make(await anext(self._items))


def _is_success(value: Any) -> bool:
    return value.completed if isinstance(value, Result) else value is not _BARRED


class _Starts:
    """Starts each job of a race `stagger` seconds after the one before, or when that has ended."""

    def __init__(self, jobs: int, stagger: float, last: Sequence[int]) -> None:
        self.branches: list[Branch] = []
        self.barred: list[int] = []
        self._last = last
        self._stagger = stagger
        self._has_met_budget = False
        self._started = [anyio.Event() for _ in range(jobs)]
        self._lost = [anyio.Event() for _ in range(jobs)]

    async def run(self, job: Job, branch: Branch) -> Any:
        index = branch.index
        if index and self._stagger:
            await self._started[index - 1].wait()
            with anyio.move_on_after(self._stagger):
                await self._lost[index - 1].wait()
        self.branches.append(branch)
        self._started[index].set()
        if index in self._last:
            with branch.idle():
                for other, lost in enumerate(self._lost):
                    if other not in self._last:
                        await lost.wait()
        try:
            if self._has_met_budget:
                self._lost[index].set()
                return _BARRED
            value = await job(branch)
        except Exception as error:
            self._has_met_budget |= isinstance(error, BudgetExceeded)
            self._lost[index].set()
            raise
        if isinstance(value, Result) and isinstance(value.stopped, StoppedByBudget):
            self._has_met_budget = True
        elif self._has_met_budget and not branch.usage.requests:
            value = _BARRED
            self.barred.append(index)
        if not _is_success(value):
            self._lost[index].set()
        return value


@asynccontextmanager
async def _joining(group: BranchGroup, keep: Keep | None) -> AsyncIterator[None]:
    """However the branches end, put their results and merge their forks in order."""
    steps = group.lane.call.result.steps
    first = len(steps)
    has_ended = False
    try:
        yield
        has_ended = group.failure is None
    finally:
        kept = keep(group.values) if keep else None
        steps[first:] = sorted(steps[first:], key=lambda step: step.span.order)
        await group.join(kept, is_undecided=keep is not None and kept is None and not has_ended)
