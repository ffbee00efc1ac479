"""Keeping a call within its budgets.

The invariant: in every budget, what is spent plus what is reserved never passes the limit. So work
reserves the most that it can cost before it starts, spends what it did cost, and then releases the
reservation. How much it should ask for is its own business: see `models/spending.py`.
"""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

import anyio.lowlevel

from ..kernel.call import USAGE_LISTENERS, Call, Lane
from ..kernel.deadlines import BUDGET_DEADLINES, Deadline
from ..kernel.scope import Handler, Key
from ..runtime.semaphore import Semaphore
from ..runtime.tasks import Future
from ..values.amounts import NOTHING as NOTHING
from ..values.amounts import Amounts as Amounts
from ..values.amounts import lacking
from ..values.budget import Budget
from ..values.errors import BudgetExceeded, ConfigError
from ..values.usage import NOTHING_SPENT, Usage
from .abort import controller_of
from .deadline import within

if TYPE_CHECKING:
    from .accounts import LapseCost, StoredAccount

T = TypeVar("T")
_OTHER_CALLS = 8  # that a request leaves room for in an account, since it cannot count them
# An account outlasts its calls, so it must know before a call's first step which agents spend.
_ACCOUNT_SPENDERS: MutableMapping[int, object] = WeakValueDictionary()


class Meter:
    """One budget in one call."""

    def __init__(self, call: Call, budget: Budget) -> None:
        self.budget = budget
        self.depth = call.depth
        self.path = call.path
        self.recorder = call.recorder
        self.spent = call.recorder.spent_earlier if call.recorder else NOTHING_SPENT
        self.deadline = None if budget.seconds is None else Deadline(call, "budget", budget.seconds)
        self.spenders: MutableMapping[int, object] = {}  # agents that report usage, by id
        self.has_refused = False
        self.is_renewed = False  # in each call, so that what it once refused may be tried again
        self.longest_reply = 0  # in tokens: what later requests should expect to need
        self._limits = Amounts(*(getattr(budget, name) or math.inf for name in Amounts._fields))
        self._left = self._limits.plus(Amounts.of(self.spent), -1)
        self._reserved = NOTHING
        self._released: Future[None] = Future()
        self._queue = Semaphore(1)

    def charge(self, usage: Usage, reporter: object | None) -> None:
        self.spent += usage
        self._left = self._limits.plus(Amounts.of(self.spent), -1)
        if reporter is not None:
            self.spenders[id(reporter)] = reporter

    @property
    def used(self) -> Amounts:
        """All that counts against the limits."""
        return Amounts.of(self.spent)

    @property
    def left(self) -> Amounts:
        """What is not yet spent. A thing that the budget does not count is infinite."""
        if self.spent.cost is None and self.budget.usd is not None:
            raise ConfigError(
                f"The budget of {self.path!r} is in dollars, but a step reported usage with "
                "no cost. Have it return Usage(..., cost=dollars), or give its model a price=."
            )
        return self._left

    @property
    def free(self) -> Amounts:
        """What is neither spent nor reserved."""
        return self.left.plus(self._reserved, -1)

    def share(self, call: Call) -> Amounts:
        """Return `call`'s part of what is left, if each call above it splits its own part evenly
        among the children that it has running."""
        ways = 1
        for each in call.lineage():
            if each is not call and each.depth >= self.depth:
                ways *= max(each.side_by_side, 1)
        return Amounts(*(amount / ways for amount in self.left))

    def shortfall(self, wanted: Amounts = NOTHING) -> str | None:
        """Return the resource that is used up, or of which less than `wanted` is left."""
        return lacking(self.left, wanted)

    def has_room(self, wanted: Amounts) -> bool:
        """Say whether `wanted` could be reserved now."""
        return lacking(self.free, wanted) is None

    async def wait_for_room(self, wanted: Amounts) -> None:
        """Wait until reservations no longer stand in the way.

        Only the first in line watches them end, or each reply would wake every waiting request.
        """
        async with self._queue:
            while not self.has_room(wanted) and not self.shortfall(wanted):
                await self._released.wait()

    def reserve(self, amounts: Amounts) -> None:
        self._reserved = self._reserved.plus(amounts)

    def release(self, amounts: Amounts) -> None:
        self._reserved = self._reserved.plus(amounts, -1)
        released, self._released = self._released, Future()
        released.resolve(None)

    def exceeded(self, resource: str, wanted: Amounts = NOTHING) -> BudgetExceeded:
        self.has_refused = True
        limit = getattr(self.budget, resource)
        need = ""
        if resource == "tokens" and wanted.tokens:
            need = f": the next request needs room for {wanted.tokens:,.0f} tokens"
        elif resource == "usd" and wanted.usd:
            need = f": the next request needs room for ${wanted.usd:.4f}"
        return BudgetExceeded(
            f"{self._describe(f'{resource}={limit}')}{need}. partial_result(error) has the work "
            "so far; a larger budget goes further.",
            resource,
            limit,
            depth=self.depth,
        )

    def _describe(self, limit: str) -> str:
        return f"The budget of {self.path!r} ({limit}) allows no more work after {self.spent}"


class AccountMeter(Meter):
    """A budget whose limits are on an account. It knows the balance as the store last gave it."""

    def __init__(self, call: Call, budget: Budget, account: StoredAccount) -> None:
        super().__init__(call, budget)
        self.account = account
        self.spenders = _ACCOUNT_SPENDERS
        self.is_renewed = True  # a resume may name another account, with the same limits

    @property
    def used(self) -> Amounts:
        return Amounts.of(self.account.balance.spent).plus(self.account.unwritten)

    @property
    def left(self) -> Amounts:
        _ = super().left  # which refuses a cost that is unknown
        return self._limits.plus(self.used, -1)

    @property
    def free(self) -> Amounts:
        return self.left.plus(self.account.balance.reserved, -1)

    def share(self, call: Call) -> Amounts:
        return Amounts(*(amount / _OTHER_CALLS for amount in super().share(call)))

    def holding(self, amounts: Amounts, estimate: LapseCost) -> AbstractAsyncContextManager[bool]:
        return self.account.holding(amounts, self._limits, estimate)

    async def wait_for_room(self, wanted: Amounts) -> None:
        async with self._queue:
            delay = 0.0
            while not self.has_room(wanted) and not self.shortfall(wanted):
                await anyio.sleep(delay)
                await self.account.look()
                delay = min(2 * delay or 0.005, 0.5)

    def _describe(self, limit: str) -> str:
        spent = self.account.balance.spent
        return f"The account {self.account.name!r} ({limit}) allows no more work after {spent}"


METERS: Key[tuple[Meter, ...]] = Key(())


def open_meter(call: Call, budget: Budget) -> Meter:
    """Put the rest of the call under a budget."""
    meter = (
        Meter(call, budget)
        if budget.account is None
        else _account_meter(call, budget, budget.account)
    )
    METERS.set(call, (*METERS.of(call), meter))
    USAGE_LISTENERS.set(call, (*USAGE_LISTENERS.of(call), meter))
    if meter.deadline is not None:
        BUDGET_DEADLINES.set(call, (*BUDGET_DEADLINES.of(call), meter.deadline))
    return meter


def _account_meter(call: Call, budget: Budget, name: str) -> AccountMeter:
    from .accounts import BOOKKEEPER, StoredAccount

    bookkeeper = BOOKKEEPER.of(call)
    if bookkeeper is None:
        raise ConfigError(
            f"The account {name!r} is kept in a store, and this call has none. "
            'Add store=SQLiteStore("runs.db").'
        )
    for outer in METERS.of(call):
        if isinstance(outer, AccountMeter) and outer.account.name == name:
            # One meter stands for both, or each request would reserve and be charged twice.
            METERS.set(call, tuple(meter for meter in METERS.of(call) if meter is not outer))
            for resource in Amounts._fields:
                limits = filter(None, (getattr(each, resource) for each in (budget, outer.budget)))
                budget = replace(budget, **{resource: min(limits, default=None)})
            return AccountMeter(call, budget, outer.account)
    account = StoredAccount(name, bookkeeper)
    USAGE_LISTENERS.set(call, (*USAGE_LISTENERS.of(call), account))
    return AccountMeter(call, budget, account)


def budgeting(budget: Budget, proceed: Handler) -> Handler:
    """The layer of a call that was given a budget."""

    async def look_first(call: Call, account: StoredAccount) -> Any:
        await account.look()
        return await proceed(call)

    def run(call: Call) -> Awaitable[Any]:
        work: Callable[[], Awaitable[Any]] = partial(proceed, call)
        if isinstance(meter := open_meter(call, budget), AccountMeter):
            work = partial(look_first, call, meter.account)
        return work() if call.traits.keeps_time else within_budget(call, work)

    return run


def within_budget(lane: Lane, work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    """Run `work` within the seconds of the call's own budgets, if they have any."""
    depth = lane.call.depth
    timed = [(m.deadline, m) for m in METERS.of(lane) if m.deadline and m.depth == depth]
    if not timed:
        return work()
    deadline, meter = min(timed, key=lambda pair: pair[0].at)
    return within(lane, deadline, work, lambda: meter.exceeded("seconds"))


def refuse_if_spent(call: Call) -> None:
    """Stop an agent that does its own spending, as a model would be stopped."""
    for meter in METERS.of(call):
        if id(call.agent) in meter.spenders and (resource := meter.shortfall()):
            raise meter.exceeded(resource)


def refusal_of(call: Call, wanted: Amounts) -> BudgetExceeded | None:
    """Return the error of the first budget that can never afford `wanted`, if there is one."""
    for meter in METERS.of(call):
        if resource := meter.shortfall(wanted):
            return meter.exceeded(resource, wanted)
    return None


class Demand:
    """What a piece of work asks of its budgets. This one asks for exactly `least`."""

    def __init__(self, least: Amounts) -> None:
        self.least = least  # it is refused if less is left

    def enough(self) -> Amounts:
        """Return what is worth waiting for. It is no more than any budget has left."""
        return self.least

    def take(self) -> Amounts:
        """Return what to reserve, now that `enough` is free. It is no more than is free."""
        return self.least

    def estimate(self, taken: Amounts) -> LapseCost:
        """Return what an account should count for the work, if this process dies during it."""
        from .accounts import LapseCost

        return LapseCost.in_full(taken)


ONE_REQUEST = Demand(Amounts(requests=1))


@asynccontextmanager
async def reserve(call: Call, demand: Demand = ONE_REQUEST) -> AsyncIterator[Amounts]:
    """Reserve room in every budget of the call, or in none. Call `call.spend` before leaving.

    If only other reservations stand in the way, it waits for them, since they seldom cost all that
    they hold. It holds nothing while it waits, and never lets a cancelled call start anything.
    """
    meters = METERS.of(call)
    accounts = [meter for meter in meters if isinstance(meter, AccountMeter)]
    while True:
        await _wait_for_room(call, demand)
        amounts = demand.take()
        for meter in meters:
            meter.reserve(amounts)
        try:
            if not accounts:
                yield amounts
                return
            # Only its store knows whether an account still has that room.
            estimate = demand.estimate(amounts)
            async with AsyncExitStack() as held:
                for meter in accounts:
                    if not await held.enter_async_context(meter.holding(amounts, estimate)):
                        break
                else:
                    yield amounts
                    return
        finally:
            for meter in meters:
                meter.release(amounts)


@asynccontextmanager
async def taking_over(call: Call, run_id: str) -> AsyncIterator[bool]:
    """Hold what a dead process had reserved in accounts for this call's run, and say if it had.

    The block must bring the call's usage up to the run's.
    """
    meters = METERS.of(call)
    async with AsyncExitStack() as held:
        found = None
        for meter in meters:
            if isinstance(meter, AccountMeter):
                taking = meter.account.taking_over(run_id, lambda: call.usage)
                found = await held.enter_async_context(taking) or found
        if found is not None:
            for meter in meters:
                meter.reserve(found)
                held.callback(meter.release, found)
        yield found is not None


async def halt_if_stopped(call: Call) -> None:
    """Keep a call that is cancelled or aborted from starting anything that costs money."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    if (controller := controller_of(call)) is not None and controller.fired:
        await controller.halt()


async def _wait_for_room(call: Call, demand: Demand) -> None:
    while True:
        await halt_if_stopped(call)
        if refusal := refusal_of(call, demand.least):
            raise refusal
        enough = demand.enough()
        full = next((meter for meter in METERS.of(call) if not meter.has_room(enough)), None)
        if full is None:
            return
        await full.wait_for_room(enough)
