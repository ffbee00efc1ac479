"""The branches of a fan-out, and the task group that runs them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Container,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import anyio.lowlevel

from ..journal.format.entries import segment_of
from ..journal.lines import LINE, Line
from ..kernel.call import Call, Callee, Lane, new_call
from ..kernel.failure import FAILS_ALONE
from ..layers.deadline import protecting_cancel
from ..layers.forks import Fork
from ..runtime.tasks import undoing_cancel_requests
from ..values.errors import RUN_ERRORS
from ..values.result import Result, is_unfinished_work, work_so_far
from ..values.span import Place, Role
from ..values.usage import NOTHING_SPENT, Usage

_REPLAYED_AT_ONCE = 200  # branches


class Branch:
    """One lane of a fan-out, with its own fork of the conversations and other such state."""

    prefix = ""
    on_idle: tuple[Callable[[], object], ...] = ()  # told once it waits for a person

    def __init__(self, group: BranchGroup, index: int) -> None:
        self.index = index
        self.call = group.lane.call
        self.fork: Fork | None = None  # until its job starts
        self.scope = group.lane.scope
        if group.collecting_since:
            FAILS_ALONE.set(self, True)
        self._group = group
        self.results: list[Result[Any]] = []

    @property
    def usage(self) -> Usage:
        return sum((result.usage for result in self.results), NOTHING_SPENT)

    async def start_from(self, earlier: Sequence[Fork] = ()) -> None:
        """Give the branch its fork, with the changes of any branches that it has waited for."""
        base = self._group.fork
        if earlier:  # in a fork between the two, so that those do not count as this branch's own
            base = await base.branch()
            await base.merge(earlier)
        self.fork = await base.branch(fresh=self._group.fresh)
        self.scope = self.fork.within(self.scope)

    async def run(self, job: Job) -> Any:
        is_cut_short = True
        try:
            value = await job(self)
            is_cut_short = False
            return value
        finally:
            if self.fork is not None:
                await self.fork.end_branch(is_cut_short=is_cut_short)

    def has_given(self, work: Any) -> bool:
        return work is not None and any(result.output is work for result in self.results)

    def locate(self, *places: Place) -> None:
        """Give the branch a prefix for the journal keys of its own decisions and effects."""
        self.prefix = f"{segment_of(*places)}+"
        if not self._group.runs_alone:  # so it has a task, and a context, of its own
            LINE.set(Line(self.call, self.prefix))

    def step(self, agent: Callee, message: Any, place: Place) -> Awaitable[Result[Any]]:
        """Like `Call.step`, in this branch."""
        child = new_call(agent, message, self.call, place, self.scope)
        self.admit(child)
        return child.begin()

    def admit(self, child: Call) -> None:
        """Count a child as this branch's, and as that of the branches round it."""
        group = self._group
        if isinstance(group.lane, Branch):
            group.lane.admit(child)
        else:
            self.call.count_side_by_side(child)
        self.results.append(child.result)
        child.span.join_branch(group.collecting_since)
        if self.call.recorder is not None:
            child.on_idle = (self.rest,)

    def rest(self) -> None:
        """Let go of what other branches may be waiting for, since this one waits for a person."""
        for callback in self.on_idle:
            callback()
        self._group.vacate(self)

    def disown(self, *, only_unfinished: bool = False) -> None:
        """Keep the results of a branch that lost or was cut from counting as the flow's work."""
        for result in self.results:
            if not only_unfinished or is_unfinished_work(result):
                result.span.take_role(Role.HELPER)

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Mark the branch as only waiting for others, so that their questions can pause the run."""
        self._group.count_busy(-1)
        try:
            yield
        finally:
            self._group.count_busy(1)


Job = Callable[[Branch], Awaitable[Any]]


class BranchGroup:
    """Runs jobs in branches, until all have ended, one has failed, or one `wins`.

    A stored run may pause only when nothing can go on, and it judges that from the call tree. But
    a branch between two steps, or a job that is still being read, has no call in that tree. So the
    group tells the recorder how many branches are busy, and the flow counts as idle only once it
    has as many waiting children.
    """

    def __init__(
        self,
        lane: Lane,
        jobs: Iterable[Job] | AsyncIterable[Job],
        *,
        concurrency: int | None = None,
        collect: bool = False,
        fresh: bool = False,
        wins: Callable[[Any], bool] | None = None,
    ) -> None:
        self.lane = lane
        self.fresh = fresh
        self.collecting_since = perf_counter() if collect else 0.0
        self.fork = Fork.of(lane)
        self.values: list[Any] = []
        self._changed: dict[int, Branch] = {}  # the branches that succeeded and changed something
        self._failed: dict[int, Branch] = {}  # likewise, those whose failure was collected
        self.cut: dict[int, Branch] = {}  # running, or never finished
        self.failure: Exception | None = None
        self.winner: int | None = None
        self._recorder = lane.call.recorder
        self.runs_alone = isinstance(jobs, list) and len(jobs) == 1
        self._jobs = aiter(jobs) if isinstance(jobs, AsyncIterable) else iter(jobs)
        self._skipped: deque[tuple[int, Job]] = deque()
        self._concurrency = concurrency or math.inf
        self._wins = wins
        self._is_exhausted = False  # whether every job has been read
        self._placed: set[Branch] = set()
        self._vacancy: anyio.Event | None = None
        self._scope: anyio.CancelScope | None = None
        self._stray: BaseException | None = None

    @property
    def started(self) -> int:
        return len(self.values)

    @property
    def _is_decided(self) -> bool:
        return self.failure is not None or self.winner is not None

    async def run(
        self, *, upto: float = math.inf, skip: Container[int] = (), fail_fast: bool = True
    ) -> None:
        """Run the first `upto` jobs, holding back those in `skip` for the next run."""
        is_nested = isinstance(self.lane, Branch)
        self.count_busy(-is_nested)  # the branch round these only waits for them
        try:
            if not self.runs_alone:
                with protecting_cancel(self.lane):
                    await self._in_tasks(upto, skip, fail_fast)
            elif found := await self._next():  # not worth a task
                await self._perform(found[1], self._admit(found[0]))
        except BaseExceptionGroup as errors:  # such as a KeyboardInterrupt in a branch
            raise errors.exceptions[0] from None
        finally:
            self.count_busy(is_nested)
        if self.cut and not self._is_decided and self._stray is not None:
            raise self._stray  # a branch awaited something that was cancelled

    async def _in_tasks(self, upto: float, skip: Container[int], fail_fast: bool) -> None:
        async with anyio.create_task_group() as tasks:
            self._scope = tasks.cancel_scope if fail_fast else None
            held_back = []
            while self.started < upto and not (fail_fast and self._is_decided):
                if len(self._placed) >= self._concurrency:
                    self._vacancy = anyio.Event()
                    await self._vacancy.wait()
                elif (found := await self._next()) is None:
                    break
                elif found[0] in skip:
                    held_back.append(found)
                else:
                    tasks.start_soon(self._perform_in_task, found[1], self._admit(found[0]))
                    if not self.started % _REPLAYED_AT_ONCE:
                        await self._let_replays_end()
            self._skipped.extend(held_back)

    async def _let_replays_end(self) -> None:
        """In a replay, let the branches so far read their entries, and so mostly end.

        Otherwise all of a wide map's tasks would stand in line for the store at once. It does not
        wait for their ends, since one may be waiting for a branch that has yet to start.
        """
        if self._recorder is None or not self._recorder.replaying:
            return
        with self._busy():
            await anyio.lowlevel.checkpoint()
            await self._recorder.wait_for_reads()

    async def _next(self) -> tuple[int, Job] | None:
        if self._skipped:
            return self._skipped.popleft()
        try:
            jobs = self._jobs
            job = await self._read(jobs) if isinstance(jobs, AsyncIterator) else next(jobs, None)
        except Exception as error:
            self._fail(error)
            return None
        if job is None:
            self._is_exhausted = True
            self._rest_if_all_do()
            return None
        self.values.append(None)
        return self.started - 1, job

    async def _read(self, jobs: AsyncIterator[Job]) -> Job | None:
        with self._busy():
            return await anext(jobs, None)

    @contextmanager
    def _busy(self) -> Iterator[None]:
        """Keep the run from pausing while the group itself waits, with jobs still to start."""
        self.count_busy(1)
        try:
            yield
        finally:
            self.count_busy(-1)

    def _admit(self, index: int) -> Branch:
        branch = self.cut[index] = Branch(self, index)
        self._placed.add(branch)
        self.count_busy(1)
        return branch

    async def _perform_in_task(self, job: Job, branch: Branch) -> None:
        with undoing_cancel_requests():
            await self._perform(job, branch)

    async def _perform(self, job: Job, branch: Branch) -> None:
        try:
            if not self.runs_alone:  # a task can start after its group was cancelled
                await anyio.lowlevel.checkpoint_if_cancelled()
            await branch.start_from()
            value = self.values[branch.index] = await branch.run(job)
            if branch.fork and branch.fork.has_changes:
                self._changed[branch.index] = branch
            del self.cut[branch.index]
            if self._wins is not None and not self._is_decided and self._wins(value):
                self.winner = branch.index
                self._cancel_the_rest()
        except Exception as error:
            if self.collecting_since and not isinstance(error, RUN_ERRORS):
                self.values[branch.index] = error
                if self._recorder is not None:
                    self._recorder.collect(error)
                if branch.fork and branch.fork.has_changes:
                    self._failed[branch.index] = branch
                del self.cut[branch.index]
            elif self._fail(error):
                del self.cut[branch.index]
        except BaseException as error:
            self._stray = error
            raise
        finally:
            self.count_busy(-1)
            self.vacate(branch)

    async def join(self, kept: int | None, *, is_undecided: bool) -> None:
        """Merge the fork of the branch that is `kept`, or else those of all that did not fail.

        Branches that were rivals, and were stopped before one had won, are undecided.
        """
        branches = self._changed | (self.cut if self.failure is None else {})
        if kept is not None:
            # A candidate may win although its judge has failed, as when the budget ran out.
            winner = branches.get(kept) or self._failed.get(kept)
            branches = {} if winner is None else {kept: winner}
        ordered = [branches[index] for index in sorted(branches)]
        forks = [branch.fork for branch in ordered if branch.fork]
        if not is_undecided:
            await self.fork.merge(forks)
            return
        work = work_so_far(self.lane.call.result)
        leaders = [branch.fork for branch in ordered if branch.fork and branch.has_given(work)]
        await self.fork.merge_rivals(forks, leaders[-1:])

    def _fail(self, error: Exception) -> bool:
        """Make `error` the group's failure, unless it has one, and say whether it did."""
        if self.failure is not None:
            return False
        self.failure = error
        self._cancel_the_rest()
        return True

    def _cancel_the_rest(self) -> None:
        if self._scope is not None:
            self._scope.cancel()

    def vacate(self, branch: Branch) -> None:
        self._placed.discard(branch)
        if self._vacancy is not None:
            self._vacancy.set()
        self._rest_if_all_do()

    def _rest_if_all_do(self) -> None:
        """Let the branch round these rest, once all that are left of them wait for a person."""
        all_rest = self._is_exhausted and self.cut and not self._placed
        if all_rest and not self._is_decided and isinstance(self.lane, Branch):
            self.lane.rest()

    def count_busy(self, change: int) -> None:
        if change and self._recorder is not None:
            self._recorder.count_branches(change)
