"""What the search may spend: the budget, less what the final test will need.

It counts what the work would have cost with no store and no cache. Otherwise a resumed tuning,
whose earlier work is free, would search further than the first and might choose another winner.
For the same reason it goes by what an account, or a stored run round it, had spent when the tuning
first began, and not by their totals, which a resume finds raised by its own earlier work.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, stdev
from typing import TypeVar

from ...core.agents.functions import as_agent
from ...core.kernel.call import CURRENT
from ...core.layers.budget import METERS, NOTHING, Amounts, Meter
from ...core.values.budget import Budget, checked_budget
from ...core.values.errors import BudgetExceeded, ConfigError
from ...observe.formatting import format_cost
from ..evaluator import Evaluator

T = TypeVar("T")

_UNLIMITED = Amounts(math.inf, math.inf, math.inf)
_SHARE_OF_SECONDS = 0.5  # for the search. The time that a test will take cannot be foreseen
_MARGIN = 1.1


class OutOfRoom(Exception):
    """This part of the search has used its share of the budget."""


class Allowance:
    """All the budgets that bind a tuning. `reserve` is what is now kept back for the final test."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.reserve = NOTHING
        self._evaluator = evaluator
        self._runner = evaluator.runner
        self._runner.plans_by_budget = True
        self._budget = budget = checked_budget(evaluator.runner.budget)
        self._own = Amounts(*(getattr(budget, n, None) or math.inf for n in Amounts._fields))
        self._at_first = self._own  # the limits when the tuning first began
        self._ceiling = _UNLIMITED  # on `spent`, for the present part of the search
        self._correction = NOTHING
        now = self._runner.now()
        seconds = [each.deadline.at - now for each in self._runner.shared_meters if each.deadline]
        seconds.append(budget.seconds if budget and budget.seconds else math.inf)
        self._deadline = now + min(seconds) * _SHARE_OF_SECONDS

    async def open(self, identity: Callable[[], Awaitable[str]]) -> None:
        """Find out what other work has left of the budgets that it shares."""
        runner = self._runner
        before: dict[str, list[float]] = {}
        if (self._budget and self._budget.account) or any(map(_lasting_name, runner.shared_meters)):
            # It is a step, so that a resume is given the first answer.
            reading = await self._evaluator.call(as_agent(spent_before_tuning), await identity())
            before = reading.output or {}
        for meter in runner.shared_meters:
            at_first = _least(meter.used, Amounts(*before.get(_lasting_name(meter), meter.used)))
            self._at_first = _least(self._at_first, meter.left.plus(meter.used.minus(at_first)))

    @property
    def spent(self) -> Amounts:
        return Amounts.of(self._evaluator.spent_from_scratch).plus(self._correction)

    @property
    def left(self) -> Amounts:
        """What the budgets themselves have left, which in the end is all the final test's."""
        if (standing := self._runner.standing) is not None:
            return standing.left
        own = self._own.minus(Amounts.of(self._evaluator.spent))
        return _least(own, *(meter.left for meter in self._runner.shared_meters))

    @property
    def limits(self) -> Amounts:
        """What `spent` may come to."""
        if not self._runner.shared_meters or not self._runner.has_paid:
            return self._at_first
        # It has begun to pay, so any replay is over. What else has gone, other work has spent.
        now = self.left.plus(Amounts.of(self._evaluator.spent_from_scratch))
        return _least(self._at_first, now)

    @property
    def room(self) -> Amounts:
        """What the present part of the search may still spend."""
        return _least(self._ceiling, self.limits.minus(self.reserve)).minus(self.spent)

    @property
    def limits_amounts(self) -> bool:
        """Whether there is a limit on dollars, tokens or requests."""
        return self._at_first != _UNLIMITED

    @property
    def is_limited(self) -> bool:
        return self.limits_amounts or self._deadline < math.inf

    def can_keep(self, reserve: Amounts) -> bool:
        return not (self.limits_amounts and _passed(self.limits, self.spent.plus(reserve)))

    def require(self, reserve: Amounts, rows: int, how_much: str) -> None:
        """Raise `ConfigError` unless the budget has so much left for the final test."""
        needed = self.spent.plus(reserve)
        if (resource := _passed(self.limits, needed)) is None:
            return
        amount = getattr(needed, resource)
        shown = format_cost(amount) if resource == "usd" else f"{math.ceil(amount):,} {resource}"
        limit = f"{resource}={getattr(self.limits, resource):g}"
        if self._runner.shared_meters:
            limit += ", after what other work has spent"
        raise ConfigError(
            f"The budget ({limit}) is too small for the "
            f"final test. With {rows:,} held-out rows it takes {how_much} {shown}, and the search "
            "needs more. Raise the budget, or give fewer rows."
        )

    @contextmanager
    def part(self, share: float) -> Iterator[None]:
        """Let the block spend only this share of the room, and of the search's time."""
        outer = self._ceiling, self._deadline
        now = self._runner.now()
        self._ceiling = self.spent.plus(self.room, share)
        self._deadline = now + (self._deadline - now) * share
        try:
            yield
        finally:
            self._ceiling, self._deadline = outer

    async def spend(self, work: Callable[[Budget | None], Awaitable[T]]) -> T:
        """Run `work` under a cap. Raises `OutOfRoom` if it did not fit."""
        if not self.is_limited:
            return await work(None)
        room = self.room
        before = self.spent
        seconds = self._deadline - self._runner.now()
        if min(room.requests, room.tokens) < 1 or min(room.usd, seconds) <= 0:
            raise OutOfRoom
        cap = Budget(
            requests=int(room.requests) if room.requests < math.inf else None,
            tokens=int(room.tokens) if room.tokens < math.inf else None,
            usd=room.usd if room.usd < math.inf else None,
            seconds=seconds if seconds < math.inf else None,
        )
        try:
            outcome = await work(cap)
        except BudgetExceeded:
            pass
        else:
            if not _passed(before.plus(room), self.spent):  # as replayed work may have
                return outcome
        # How far the work got depends on timing and on what was replayed. Count all of its room.
        counted = zip(self.spent, before.plus(room), strict=True)
        self._correction = self._correction.plus(
            Amounts(*(0 if math.isinf(full) else full - spent for spent, full in counted))
        )
        raise OutOfRoom


def most_for(usages: Sequence[Amounts], runs: int) -> Amounts:
    """Return what so many more runs like these are unlikely to pass."""

    def most(values: Sequence[float]) -> float:
        error = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0
        return (fmean(values) + error) * runs * _MARGIN

    return Amounts(*map(most, zip(*usages, strict=True)))


async def spent_before_tuning(identity: str) -> dict[str, list[float]]:
    call = CURRENT.get()
    assert call is not None
    return {name: list(meter.used) for meter in METERS.of(call) if (name := _lasting_name(meter))}


def _lasting_name(meter: Meter) -> str:
    """Return the name of a budget whose spending outlasts the process, or "" for any other."""
    if meter.budget.account:
        return f"account {meter.budget.account}"
    return meter.path if meter.recorder else ""


def _least(*several: Amounts) -> Amounts:
    return Amounts(*map(min, zip(*several, strict=True)))


def _passed(limits: Amounts, amounts: Amounts) -> str | None:
    """Return the first resource of which `amounts` has more than `limits`."""
    triples = zip(Amounts._fields, limits, amounts, strict=True)
    return next((name for name, limit, amount in triples if amount > limit + 1e-9), None)
