"""What the search may spend: the budget, less what the final test will need.

It counts what the work would have cost with no store and no cache. Otherwise a resumed tuning,
whose earlier work is free, would search further than the first and might choose another winner.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, stdev
from typing import TypeVar

import anyio

from ...core.layers.budget import NOTHING, Amounts
from ...core.values.budget import Budget
from ...core.values.errors import BudgetExceeded, ConfigError
from ...core.values.usage import Usage
from ...observe.formatting import format_cost

T = TypeVar("T")

_UNLIMITED = Amounts(math.inf, math.inf, math.inf)
_SHARE_OF_SECONDS = 0.5  # for the search. The time that a test will take cannot be foreseen
_MARGIN = 1.1


class OutOfRoom(Exception):
    """This part of the search has used its share of the budget."""


class Allowance:
    """A tuning's budget. `reserve` is what is now kept back for the final test."""

    def __init__(self, budget: Budget | None, spent: Callable[[], Usage]) -> None:
        self.budget = budget
        self.reserve = NOTHING
        self._total = spent
        self._limits = Amounts(*(getattr(budget, n, None) or math.inf for n in Amounts._fields))
        self._ceiling = _UNLIMITED  # on `spent`, for the present part of the search
        self._correction = NOTHING
        seconds = budget.seconds if budget and budget.seconds else math.inf
        self._deadline = anyio.current_time() + seconds * _SHARE_OF_SECONDS

    @property
    def spent(self) -> Amounts:
        return Amounts.of(self._total()).plus(self._correction)

    @property
    def room(self) -> Amounts:
        """What the present part of the search may still spend."""
        ceiling = Amounts(*map(min, self._ceiling, self._limits.minus(self.reserve)))
        return ceiling.minus(self.spent)

    @property
    def limits_amounts(self) -> bool:
        """Whether there is a limit on dollars, tokens or requests."""
        return self._limits != _UNLIMITED

    def left_after(self, paid: Usage) -> Amounts:
        """Return what the budget itself has left, which is all the final test's."""
        return self._limits.minus(Amounts.of(paid))

    def can_keep(self, reserve: Amounts) -> bool:
        return not _passed(self._limits, self.spent.plus(reserve))

    def require(self, reserve: Amounts, rows: int, how_much: str) -> None:
        """Raise `ConfigError` unless the budget has so much left for the final test."""
        needed = self.spent.plus(reserve)
        if (resource := _passed(self._limits, needed)) is None:
            return
        amount = getattr(needed, resource)
        shown = format_cost(amount) if resource == "usd" else f"{math.ceil(amount):,} {resource}"
        raise ConfigError(
            f"The budget ({resource}={getattr(self.budget, resource):g}) is too small for the "
            f"final test. With {rows:,} held-out rows it takes {how_much} {shown}, and the search "
            "needs more. Raise the budget, or give fewer rows."
        )

    @contextmanager
    def part(self, share: float) -> Iterator[None]:
        """Let the block spend only this share of the room, and of the search's time."""
        outer = self._ceiling, self._deadline
        now = anyio.current_time()
        self._ceiling = self.spent.plus(self.room, share)
        self._deadline = now + (self._deadline - now) * share
        try:
            yield
        finally:
            self._ceiling, self._deadline = outer

    async def spend(self, work: Callable[[Budget | None], Awaitable[T]]) -> T:
        """Run `work` under a cap. Raises `OutOfRoom` if it did not fit."""
        if self.budget is None:
            return await work(None)
        room = self.room
        before = self.spent
        seconds = self._deadline - anyio.current_time()
        if min(room.requests, room.tokens) < 1 or min(room.usd, seconds) <= 0:
            raise OutOfRoom
        cap = Budget(
            requests=int(room.requests) if self.budget.requests else None,
            tokens=int(room.tokens) if self.budget.tokens else None,
            usd=room.usd if self.budget.usd else None,
            seconds=seconds if self.budget.seconds else None,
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


def _passed(limits: Amounts, amounts: Amounts) -> str | None:
    """Return the first resource of which `amounts` has more than `limits`."""
    triples = zip(Amounts._fields, limits, amounts, strict=True)
    return next((name for name, limit, amount in triples if amount > limit + 1e-9), None)
