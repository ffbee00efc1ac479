"""Runs rows side by side beneath one call, which holds the options that they share."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeVar

import anyio.lowlevel

from ..core.agents.base import BaseAgent
from ..core.journal.history import WANTS_HISTORY
from ..core.journal.store import Store
from ..core.journal.stored import read_run
from ..core.kernel.call import ACCOUNTS, Call
from ..core.kernel.failure import partial_result
from ..core.kernel.results import trim
from ..core.layers.budget import METERS
from ..core.layers.cache import CACHE, Cache, for_sample
from ..core.layers.memory.memory import NO_MEMORY
from ..core.runtime.tasks import undoing_cancel_requests
from ..core.values import checks
from ..core.values.errors import BudgetExceeded, ConfigError, OutcomeUnknown, UnknownRunError
from ..core.values.result import Result
from ..core.values.stops import StoppedByBudget
from ..core.values.traits import Traits
from ..core.values.usage import NOTHING_SPENT, Usage
from ..observe.status import ending
from .cases import Case

T = TypeVar("T")
RowStatus = Literal["completed", "incomplete", "paused", "failed"]

_OF_EACH_ROW = ("store", "retry_failed", "tags", "max_iterations")
_REFUSED = {
    "memory": "each row starts with no conversation, so that none sees another's",
    "run_id": "each row is a run of its own, whose id comes from its key and its message",
}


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

    _call_traits = Traits(kind="rows")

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
        if self._store is not None and not hasattr(self._store, "claim"):
            raise ConfigError('store must be a store, such as store=SQLiteStore("runs.db").')
        self._answers: Mapping[str, Any] = given.pop("answers", {})
        if self._store is None and (self._answers or self._row_options.get("retry_failed")):
            name = "answers" if self._answers else "retry_failed"
            raise ConfigError(f'{name} needs a store: add store=SQLiteStore("runs.db").')
        self._options = given
        self._refusal: BudgetExceeded | None = None
        self.total = 0  # jobs, once the rows have been read
        self.ended = self.failed = 0
        self.convert: Callable[[BaseAgent[Any, Any], Any], Any] = lambda _, message: message
        self.spent = NOTHING_SPENT  # not counting what was replayed from the store

    async def work_through(
        self, jobs: Iterator[T], work: Callable[[T], Awaitable[None]], total: int
    ) -> None:
        """Do `work` for each job. Jobs that the budget's seconds left over are refused in turn."""
        self._jobs, self._work, self.total = jobs, work, total
        if self._store is not None:
            await self._is_stored("-")  # a store that is down is one error, not one for each row
        try:
            await self.call(None, **self._options)
        except BudgetExceeded as error:
            self._refusal = error
            for job in jobs:
                await anyio.lowlevel.checkpoint()
                await work(job)
                self.ended += 1

    async def run_row(
        self,
        flow: BaseAgent[Any, Any],
        case: Case,
        run_id: str,
        take: Callable[[Result[Any]], None],
    ) -> None:
        """Run one row, and hand `take` its result however it ends, even in a cancellation."""
        result: Result[Any] | None
        try:
            if case.problem is not None:
                raise case.problem
            message = self.convert(flow, case.message)
            result = await flow.call(message, **await self._options_for(run_id))
            if not result.completed and self._is_out_of_budget(result):
                result.error = BudgetExceeded("The budget was spent.", "", 0)
        except Exception as error:
            result = partial_result(error)
            if result is None or result is self._call.result or error is case.problem:
                result = Result(None)
            result.error, result.completed = error, False
            self.failed += status_of(result) == "failed"
        except BaseException as error:
            result = partial_result(error) or Result(None)
            result.error, result.completed = Interrupted("The row was cancelled."), False
            take(result)
            raise
        take(result)

    def cache_for(self, sample: str) -> Cache | None:
        """Return the cache in force, for a call whose replies must not depend on its place."""
        cache = CACHE.of(self._call)
        return cache and for_sample(cache, sample, counts_hits=self._evaluates)

    def charge(self, usage: Usage, reporter: object | None) -> None:
        self.spent += usage

    def _is_out_of_budget(self, result: Result[Any]) -> bool:
        """Say whether the budget of all the rows stopped a loop in this one.

        A flow's own budget would stop it in the same place again, so that row has ended for good.
        """
        if isinstance(result.stopped, StoppedByBudget) or result.span.hides_refusal:
            return any(meter.has_refused for meter in METERS.of(self._call))
        return any(map(self._is_out_of_budget, result.steps))

    async def _options_for(self, run_id: str) -> dict[str, Any]:
        """Return a row's options, or raise `BudgetExceeded` if it should not start."""
        for meter in METERS.of(self._call):
            if self._refusal is None and (resource := meter.shortfall()):
                self._refusal = meter.exceeded(resource)
        # A stored row may need no more money, but once the call has ended nothing would bind it.
        if (refusal := self._refusal) and (self._call.done or not await self._is_stored(run_id)):
            raise BudgetExceeded(
                "The budget was spent before this row began.", refusal.resource, refusal.limit
            )
        options = {**self._row_options, "memory": NO_MEMORY, "cache": self.cache_for(run_id)}
        if self._store is not None:
            options |= {"run_id": run_id, "answers": await self._answers_for(self._store, run_id)}
        return options

    async def _answers_for(self, store: Store, run_id: str) -> dict[str, Any]:
        if not self._answers or not await self._is_stored(run_id):
            return {}
        run = await read_run(run_id, store=store, steps=False)
        asked = [question.id for question in run.questions]
        if isinstance(run.result.error, OutcomeUnknown):
            asked.append(run.result.error.id)
        return {each: self._answers[each] for each in asked if each in self._answers}

    async def _is_stored(self, run_id: str) -> bool:
        with suppress(UnknownRunError):
            return self._store is not None and bool(await self._store.run(run_id))
        return False

    async def _run(self, call: Call, message: Any) -> None:
        self._call = call
        WANTS_HISTORY.set(call, self._evaluates)
        ACCOUNTS.set(call, (*ACCOUNTS.of(call), self))
        for meter in METERS.of(call):
            if meter.depth == call.depth:  # a stored run round the batch remembers its spending
                meter.is_renewed = meter.recorder is None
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
                await self._work(job)
                self.ended += 1
                trim(self._call.result)
                await anyio.lowlevel.checkpoint()

    def _total(self, message: Any) -> int:
        return self.total

    def _work_so_far(self, call: Call) -> None:
        return None
