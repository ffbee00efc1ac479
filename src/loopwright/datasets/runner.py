"""Runs rows side by side beneath one call, which holds the options that they share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypedDict, TypeVar

import anyio.lowlevel

from ..core.agents.awaited import IndependentWork
from ..core.agents.base import BaseAgent
from ..core.agents.options import CONTEXT
from ..core.journal.basics import WANTS_HISTORY
from ..core.journal.replies import recall_from_stage, recall_replies
from ..core.journal.stages import Stage, Standing, naming
from ..core.journal.store import RunInfo, Store, checked_store, checked_tags
from ..core.journal.stored import read_run
from ..core.kernel.call import CURRENT, USAGE_LISTENERS, Call
from ..core.kernel.failure import partial_result, unless_stray
from ..core.kernel.results import met_budget, trim
from ..core.layers.accounts import BOOKKEEPER, Bookkeeper
from ..core.layers.budget import METERS, Meter, budgeting, open_meter, within_budget
from ..core.layers.cache import CACHE, Cache
from ..core.layers.memory.memory import NO_MEMORY
from ..core.layers.replies import RowReplies, RunReplies, row_sample
from ..core.runtime.tasks import undoing_cancel_requests
from ..core.values import checks
from ..core.values.budget import Budget
from ..core.values.errors import BudgetExceeded, ConfigError, OutcomeUnknown, UnknownRunError
from ..core.values.events import Event
from ..core.values.question import Question
from ..core.values.result import Result
from ..core.values.snapshot import fingerprint
from ..core.values.traits import Traits
from ..core.values.usage import NOTHING_SPENT, Usage, spent_since
from ..observe.status import ending
from .cases import Case
from .versions import ADOPTED_BY, can_adopt, run_id_of, version_of
from .workspaces import RowWorkspaces, WorkspaceOfRow

T = TypeVar("T")
RowStatus = Literal["completed", "incomplete", "paused", "failed"]

_OF_EACH_ROW = ("store", "retry_failed", "tags", "max_iterations")
_REFUSED = {
    "memory": "each row starts with no conversation, so that none sees another's",
    "run_id": "each row is a run of its own, whose id comes from its key and its message",
}


class RowOptions(TypedDict, total=False):
    """The options of a call, as a dataset takes them. `workspace` may be a function of the row."""

    budget: Budget | None
    cache: Cache | None
    context: Any
    on_event: Callable[[Event], object] | Sequence[Callable[[Event], object]] | None
    human: Callable[[Question], Any] | None
    answers: Mapping[str, Any] | None
    retry_failed: bool
    tags: Mapping[str, str] | None
    max_iterations: int | None
    store: Store | None
    workspace: WorkspaceOfRow


class Interrupted(Exception):
    """Stands in a row's result for the cancellation that cut it short."""


def status_of(result: Result[Any]) -> RowStatus:
    if result.error is None:
        return "completed" if result.completed else "incomplete"
    if isinstance(result.error, Interrupted):
        return "incomplete"
    status = ending(result).status
    return status if status in ("paused", "incomplete") else "failed"


class Runner(BaseAgent[Any, Any]):
    """The call above all the rows. Unlike a `MapFlow`, it keeps nothing of a row that has ended."""

    _call_traits = Traits(kind="rows", keeps_time=True)

    def __init__(
        self, concurrency: int, options: Mapping[str, Any], *, evaluates: bool = False
    ) -> None:
        super().__init__()
        self._evaluates = evaluates
        given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() & _REFUSED:
            raise ConfigError(f"{name}= does not apply to a dataset: {_REFUSED[name]}.")
        self._concurrency = checks.count("concurrency", concurrency)
        self._row_options = {name: given.pop(name) for name in _OF_EACH_ROW if name in given}
        self._store: Store | None = self._row_options.get("store")
        if self._store is not None:
            checked_store(self._store)
        self._tags = checked_tags(self._row_options.get("tags", {}))
        self._answers: Mapping[str, Any] = given.pop("answers", {})
        if self._store is None and (self._answers or self._row_options.get("retry_failed")):
            name = "answers" if self._answers else "retry_failed"
            raise ConfigError(f'{name} needs a store: add store=SQLiteStore("runs.db").')
        own_data = self._store, given.get("cache")
        self.workspaces = RowWorkspaces(given.pop("workspace", None), own_data)
        self._options = given
        self._versions: dict[BaseAgent[Any, Any], str] = {}
        self.refusal: BudgetExceeded | None = None  # why rows are no longer started
        self._deadline: float | None = None
        # Of the budgets that other work spends from too: those round this call, and an account's.
        self.shared_meters: Sequence[Meter] = METERS.of(caller) if (caller := CURRENT.get()) else ()
        self.model_marks: dict[Any, str] = {}  # see `RowReplies`
        self.total = 0  # jobs, once the rows have been read
        self.ended = self.failed = 0
        self.convert: Callable[[BaseAgent[Any, Any], Any], Any] = lambda _, message: message
        # Not counting what was replayed from the store. A stored run round it remembers this.
        self.spent = NOTHING_SPENT
        self.has_paid = False  # in this process, or by this point of a replay
        self.plans_by_budget = False  # whether other limits would lead to other stages
        self.standing: Standing | None = None  # in a stored run, after the latest stage
        self._stage: Stage | None = None
        self._stages = 0
        self._began = anyio.current_time()
        self._replayed_seconds = 0.0

    async def work_through(
        self,
        jobs: Iterator[T],
        work: Callable[[T], Awaitable[None]],
        total: int,
        cap: Budget | None = None,
    ) -> None:
        """Do `work` for each job. Jobs that the budget's seconds left over are refused in turn.

        It may be called again. The budget then holds for all the calls, and a `cap` for one.
        """
        self._jobs = jobs
        self._work = work
        self._cap = cap
        self.refusal = None
        self.total += total
        if self._store is not None:
            await self._stored("-")  # a store that is down is one error, not one for each row
        options = self._options_for_now()
        self._account_budget = None
        if self._store is not None and getattr(self.budget, "account", None):
            self._account_budget = options.pop("budget")
        self._stages += 1
        # A larger budget may lead to more stages, which must not move the caller's other children.
        name = self._stage and f"{self._stage.job} {self._stages}"
        try:
            with naming(CURRENT.get(), self, name) if name else nullcontext():
                await self.call(None, **options)
        except BudgetExceeded as error:
            self.refusal = error
            for job in jobs:
                await anyio.lowlevel.checkpoint()
                await work(job)
                self.ended += 1

    def version_of(self, flow: BaseAgent[Any, Any]) -> str:
        """Return a hash of the flow, the context and the tags, as they were before any row ran."""
        if flow not in self._versions:
            context = self._options.get("context")
            if context is None and (caller := CURRENT.get()) is not None:
                context = CONTEXT.of(caller)
            self._versions[flow] = version_of(flow, context, self._row_options)
        return self._versions[flow]

    async def run_row(
        self,
        flow: BaseAgent[Any, Any],
        case: Case,
        name: str,
        take: Callable[[Result[Any]], None],
        version: str | None = None,
        replies: RunReplies | None = None,
    ) -> None:
        """Run one row, and hand `take` its result however it ends, even in a cancellation.

        `name` tells this run from the others of the flow. With a store, its id has the `version`
        too, which is by default the flow's own. Without `replies`, it shares none but a cache's.
        """
        if self._store is not None:
            version = version or self.version_of(flow)
        try:
            if case.problem is not None:
                raise case.problem
            message = self.convert(flow, case.message)
            if replies is None and CACHE.of(self._call) is not None:
                row = RowReplies(row_sample(case.digest), self.model_marks)
                replies = await self.replies_for(flow, name, row, version=version)
            options = await self._options_for(name, version, replies)
            if case.workspace is not None:
                options["workspace"] = case.workspace
            in_force = replies.in_force(self._call) if replies else nullcontext()
            with in_force, self._naming(flow, name):
                result = await flow.call(message, **options)
            if not result.completed and self._is_out_of_budget(result):
                result.error = BudgetExceeded("The budget was spent.", "", 0)
        except BaseException as raised:
            error = unless_stray(raised)
            result = partial_result(raised) or Result(None)
            if result is self._call.result or error is case.problem:  # none of this row's work
                result = Result(None)
            result.completed = False
            if not isinstance(error, Exception):
                result.error = Interrupted("The row was cancelled.")
                take(result)
                raise
            result.error = error
            self.failed += status_of(result) == "failed"
        take(result)

    async def replies_for(
        self,
        flow: BaseAgent[Any, Any],
        name: str,
        row: RowReplies,
        *,
        version: str | None = None,
        scorer: RowReplies | None = None,
    ) -> RunReplies:
        """Return a run's account of its row's replies, having added those that a store holds."""
        replies = RunReplies(row, name, name, counts_hits=self._evaluates)
        if self._store is not None:
            run = await self._run_in_store(name, version or self.version_of(flow))
            replies.stored_in = self._store, run["run_id"]
            await recall_replies(replies, scorer)
        elif self._stage is not None:
            recall_from_stage(replies, self._stage)
        return replies

    async def scoring(
        self, scorer: BaseAgent[Any, Any], replies: RunReplies, output: Any
    ) -> AbstractContextManager[None] | None:
        """Return the context for a call of the scorer, or `None` if a replay has no time for it."""
        if (stage := self._stage) is None:
            return nullcontext()
        recall_from_stage(replies, stage)
        name = f"{replies.name} {fingerprint(output)}"
        if stage.was_late and not await stage.has_finished(name):
            return None
        if self._store is not None and not await stage.has_begun(name):
            stage.reopen()  # a row with a run of its own may have got further since
        return self._naming(scorer, name)

    def _naming(self, agent: BaseAgent[Any, Any], name: str) -> AbstractContextManager[None]:
        return nullcontext() if self._stage is None else naming(self._call, agent, name)

    def now(self) -> float:
        """Return the time, as if the replayed stages had taken as long as they first did."""
        return anyio.current_time() + self._replayed_seconds

    @property
    def keeps_replies(self) -> bool:
        """Whether the rows under way have a store or a cache."""
        return (self._store or self._stage) is not None or CACHE.of(self._call) is not None

    @property
    def budget(self) -> Budget | None:
        return self._options.get("budget")

    def _options_for_now(self) -> dict[str, Any]:
        """Return the options, with only those seconds that earlier calls have left."""
        budget = self.budget
        if not isinstance(budget, Budget) or budget.seconds is None:
            return dict(self._options)
        now = self.now()
        if self._deadline is None:
            self._deadline = now + budget.seconds
            return dict(self._options)
        return self._options | {"budget": replace(budget, seconds=max(self._deadline - now, 1e-9))}

    def charge(self, usage: Usage, reporter: object | None) -> None:
        self.spent += usage
        if usage != NOTHING_SPENT:
            self.has_paid = True
            if self._stage is not None:
                self._stage.note_paid(usage)

    def _is_out_of_budget(self, result: Result[Any]) -> bool:
        """Say whether the budget of all the rows stopped a loop in this one.

        A flow's own budget would stop it in the same place again, so that row has ended for good.
        """
        return met_budget(result) and any(meter.has_refused for meter in METERS.of(self._call))

    async def _options_for(
        self, name: str, version: str | None, replies: RunReplies | None
    ) -> dict[str, Any]:
        """Return a row's options, or raise `BudgetExceeded` if it should not start."""
        options = {**self._row_options, "memory": NO_MEMORY}
        if self._store is not None and version is not None:
            options |= await self._run_in_store(name, version)
            options["answers"] = await self._answers_for(self._store, options["run_id"])
        if self._stage is not None and self._stage.was_late:
            run = await self._stored(options.get("run_id", name))
            if not (run.status == "finished" if run else await self._stage.has_finished(name)):
                raise BudgetExceeded("The time ran out before this row ended.", "seconds", 0)
        stage = self._stage if self._store is None else None
        if stage is not None and not self._call.done and await stage.has_begun(name):
            return options  # its replay needs no money
        for meter in METERS.of(self._call):
            if self.refusal is None and (resource := meter.shortfall()):
                self.refusal = meter.exceeded(resource)
        if (refusal := self.refusal) is None:
            if stage is not None and stage.has_refused_rows:
                stage.reopen()
            return options
        # A row that is stored, or has replies to share, may need no more money. But once the call
        # has ended, nothing would bind it.
        is_shared = replies is not None and bool(replies.row.replies)
        has_ended = self._call.done or (stage is not None and stage.record.has_ended)
        if not has_ended and (is_shared or await self._stored(options.get("run_id", name))):
            return options
        raise BudgetExceeded(
            "The budget was spent before this row began.", refusal.resource, refusal.limit
        )

    async def _run_in_store(self, name: str, version: str) -> dict[str, Any]:
        """Return the options that name a row's run, which release 0.2 may have begun."""
        old = await self._stored(name)
        if old is not None and can_adopt(old, version, self._tags):
            return {"run_id": name, "tags": self._tags | {ADOPTED_BY: version}}
        return {"run_id": run_id_of(name, version)}

    async def _answers_for(self, store: Store, run_id: str) -> dict[str, Any]:
        if not self._answers or not await self._stored(run_id):
            return {}
        run = await read_run(run_id, store=store, steps=False)
        asked = [question.id for question in run.questions]
        if isinstance(run.result.error, OutcomeUnknown):
            asked.append(run.result.error.id)
        return {each: self._answers[each] for each in asked if each in self._answers}

    async def _stored(self, run_id: str) -> RunInfo | None:
        try:
            return None if self._store is None else await self._store.run(run_id)
        except UnknownRunError:
            return None

    async def _run(self, call: Call, message: Any) -> None:
        if self._account_budget is None or self._store is None:
            await self._run_stage(call)
            return
        # The account is in the rows' store, which this call is not given: it is no run itself.
        bookkeeper = Bookkeeper(self._store.reservation)
        BOOKKEEPER.set(call, bookkeeper)
        try:
            await budgeting(self._account_budget, self._run_stage)(call)
        finally:
            await bookkeeper.close()

    async def _run_stage(self, call: Call) -> None:
        previous = self._stage
        seconds = None if self.budget is None else self.budget.seconds
        stage = self._stage = await Stage.open(call, previous, seconds)
        run_rows = partial(self._run_rows, call)
        if stage is None:
            await within_budget(call, run_rows)
            return
        if previous is None:
            self.spent = stage.paid_earlier
        if stage.has_other_limits and self.plans_by_budget:
            stage.reopen()
        try:
            if stage.was_late:  # a replay of its deadline would skip the rows that were in time
                refusal = self.refusal = METERS.of(call)[-1].exceeded("seconds")
                await run_rows()
                raise refusal
            await within_budget(call, run_rows)
        except BudgetExceeded as error:
            self._close_stage(stage, is_late=error.resource == "seconds")
            raise
        self._close_stage(stage, is_late=False)

    def _close_stage(self, stage: Stage, *, is_late: bool) -> None:
        seconds = self.now() - self._began
        has_refused = self.refusal is not None
        self.standing = stage.close(
            has_paid=self.has_paid, seconds=seconds, has_refused=has_refused, is_late=is_late
        )
        self.has_paid = self.standing.has_paid
        self._replayed_seconds += self.standing.seconds - seconds

    async def _run_rows(self, call: Call) -> None:
        self._call = call
        self.shared_meters = [
            meter for meter in METERS.of(call) if meter.depth < call.depth or meter.budget.account
        ]
        call.held = IndependentWork()  # or each row would be searched for the others' drafts
        call.has_separate_children = True
        WANTS_HISTORY.set(call, self._evaluates)
        USAGE_LISTENERS.set(call, (*USAGE_LISTENERS.of(call), self))
        for meter in METERS.of(call):
            if meter.depth == call.depth and (meter.recorder is None or self._stage is not None):
                meter.charge(spent_since(meter.spent, self.spent), None)  # by other calls
        if self._cap is not None:
            open_meter(call, self._cap)
        for meter in METERS.of(call):
            if meter.depth == call.depth:  # a stored run round the batch remembers its spending
                meter.is_renewed |= meter.recorder is None
        try:
            async with anyio.create_task_group() as tasks:
                for _ in range(min(self._concurrency, self.total)):
                    tasks.start_soon(self._take_jobs)
        except BaseExceptionGroup as errors:  # such as a full disk
            raise errors.exceptions[0] from None

    async def _take_jobs(self) -> None:
        with undoing_cancel_requests():
            await anyio.lowlevel.checkpoint_if_cancelled()
            for job in self._jobs:
                try:
                    await self._work(job)
                except asyncio.CancelledError as error:
                    # From outside a row's run. It must not pass for the end of the rows.
                    if (stray := unless_stray(error)) is not error:
                        raise stray from error
                    raise
                self.ended += 1
                trim(self._call.result)
                await anyio.lowlevel.checkpoint()

    def _total(self, message: Any) -> int:
        return self.total

    def _work_so_far(self, call: Call) -> None:
        return None
