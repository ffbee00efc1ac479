"""Keeping a call within its budgets.

The invariant: in every budget, what is spent plus what is reserved never passes the limit. So work
reserves the most that it can cost before it starts, spends what it did cost, and then releases the
reservation. How much it should ask for is its own business: see `models/spending.py`.
"""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import anyio.lowlevel

from ..kernel.call import ACCOUNTS, DEADLINE, Call, Lane
from ..kernel.scope import Handler, Key
from ..runtime.semaphore import Semaphore
from ..runtime.tasks import Future
from ..values.budget import Budget
from ..values.errors import BudgetExceeded, ConfigError
from ..values.usage import NOTHING_SPENT, Usage
from .abort import controller_of
from .deadline import within

T = TypeVar("T")


class Amounts(NamedTuple):
    """So much of each thing that a budget can count."""

    requests: float = 0
    tokens: float = 0
    usd: float = 0

    @classmethod
    def of(cls, usage: Usage) -> Amounts:
        return cls(usage.requests, usage.total_tokens, usage.cost or 0)

    def plus(self, other: Amounts, times: float = 1) -> Amounts:
        return Amounts(
            self.requests + times * other.requests,
            self.tokens + times * other.tokens,
            # Rounded as a cost is, so that reserving and releasing leave no dust behind.
            round(self.usd + times * other.usd, 12),
        )


NOTHING = Amounts()


class Meter:
    """One budget in one call."""

    def __init__(self, call: Call, budget: Budget) -> None:
        self.budget = budget
        self.depth = call.depth
        self.path = call.path
        self.recorder = call.recorder
        self.spent = call.recorder.spent_earlier if call.recorder else NOTHING_SPENT
        self.deadline = None if budget.seconds is None else anyio.current_time() + budget.seconds
        self.spenders: dict[int, object] = {}  # agents that report usage of their own, by id
        self.has_refused = False
        self.is_renewed = False  # in each call, so that what it once refused may be tried again
        self.longest_reply = 0  # in tokens: what later requests should expect to need
        self._limits = Amounts(*(getattr(budget, name) or math.inf for name in Amounts._fields))
        self._left = self._limits.plus(Amounts.of(self.spent), -1)
        self._reserved = NOTHING
        self._released: Future[None] = Future()
        self._line = Semaphore(1)

    def charge(self, usage: Usage, reporter: object | None) -> None:
        self.spent += usage
        self._left = self._limits.plus(Amounts.of(self.spent), -1)
        if reporter is not None:
            self.spenders[id(reporter)] = reporter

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
                ways *= max(each.running, 1)
        return Amounts(*(amount / ways for amount in self.left))

    def shortfall(self, wanted: Amounts = NOTHING) -> str | None:
        """Return the resource that is used up, or of which less than `wanted` is left."""
        return _lacking(self.left, wanted)

    def has_room(self, wanted: Amounts) -> bool:
        """Say whether `wanted` could be reserved now."""
        return _lacking(self.free, wanted) is None

    async def wait_for_room(self, wanted: Amounts) -> None:
        """Wait until reservations no longer stand in the way.

        Only the first in line watches them end, or each reply would wake every waiting request.
        """
        async with self._line:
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
        limit, need = getattr(self.budget, resource), ""
        if resource == "tokens" and wanted.tokens:
            need = f": the next request needs room for {wanted.tokens:,.0f} tokens"
        elif resource == "usd" and wanted.usd:
            need = f": the next request needs room for ${wanted.usd:.4f}"
        return BudgetExceeded(
            f"The budget of {self.path!r} ({resource}={limit}) allows no more work after "
            f"{self.spent}{need}. partial_result(error) has the work so far; "
            "a larger budget goes further.",
            resource,
            limit,
            depth=self.depth,
        )


def _lacking(available: Amounts, wanted: Amounts) -> str | None:
    for resource, there, more in zip(Amounts._fields, available, wanted, strict=True):
        if there <= 0 or more > there:
            return resource
    return None


METERS: Key[tuple[Meter, ...]] = Key(())


def open_meter(call: Call, budget: Budget) -> None:
    """Put the rest of the call under a budget."""
    meter = Meter(call, budget)
    METERS.set(call, (*METERS.of(call), meter))
    ACCOUNTS.set(call, (*ACCOUNTS.of(call), meter))
    if meter.deadline is not None:
        DEADLINE.set(call, min(meter.deadline, DEADLINE.of(call) or meter.deadline))


def budgeting(budget: Budget, proceed: Handler) -> Handler:
    """The layer of a call that was given a budget."""

    def run(call: Call) -> Awaitable[Any]:
        open_meter(call, budget)
        work = partial(proceed, call)
        return work() if call.traits.keeps_time else within_budget(call, work)

    return run


def within_budget(lane: Lane, work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    """Run `work` within the seconds of the call's own budgets, if they have any."""
    depth = lane.call.depth
    timed = [(m.deadline, m) for m in METERS.of(lane) if m.deadline and m.depth == depth]
    if not timed:
        return work()
    deadline, meter = min(timed, key=lambda pair: pair[0])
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


ONE_REQUEST = Demand(Amounts(requests=1))


@asynccontextmanager
async def reserve(call: Call, demand: Demand = ONE_REQUEST) -> AsyncIterator[Amounts]:
    """Reserve room in every budget of the call, or in none. Call `call.spend` before leaving.

    If only other reservations stand in the way, it waits for them, since they seldom cost all that
    they hold. It holds nothing while it waits, and never lets a cancelled call start anything.
    """
    meters = METERS.of(call)
    while True:
        await anyio.lowlevel.checkpoint_if_cancelled()
        if (controller := controller_of(call)) is not None and controller.fired:
            await controller.halt()
        if refusal := refusal_of(call, demand.least):
            raise refusal
        enough = demand.enough()
        full = next((meter for meter in meters if not meter.has_room(enough)), None)
        if full is None:
            break
        await full.wait_for_room(enough)
    amounts = demand.take()
    for meter in meters:
        meter.reserve(amounts)
    try:
        yield amounts
    finally:
        for meter in meters:
            meter.release(amounts)
