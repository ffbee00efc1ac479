"""What a remote run has spent, and may still spend, of its caller's budgets."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio.lowlevel

from ..core.journal.format.entries import OUTCOME, load, usage_of
from ..core.journal.reader import each_entry
from ..core.journal.store import Store
from ..core.kernel.call import Call
from ..core.layers.accounts import LapseCost
from ..core.layers.budget import METERS, NOTHING, Amounts, Demand, Meter, reserve
from ..core.values.budget import Budget
from ..core.values.errors import BudgetExceeded, deepen, holder_depth
from ..core.values.usage import NOTHING_SPENT, Usage, spent_since

_SMALLEST = Amounts(requests=1, tokens=1, usd=1e-9)
# With a share below this, a run waits for others to end: it could hardly make one request.
_USUAL = Amounts(requests=1, tokens=10_000, usd=0.10)


class _RunDemand(Demand):
    """A run's share of each thing that its caller's budgets count."""

    def __init__(self, call: Call, run_id: str, more_than: Amounts) -> None:
        self._call = call
        self._run_id = run_id
        self._more_than = more_than
        self._meters = meters = METERS.of(call)
        # For each thing that is counted, the budget that has the least of it.
        self.tightest = {
            name: min(counting, key=lambda meter: getattr(meter.left, name))
            for name in Amounts._fields
            if (counting := [each for each in meters if getattr(each.budget, name) is not None])
        }
        least = more_than.plus(_SMALLEST)
        super().__init__(Amounts(**{name: getattr(least, name) for name in self.tightest}))

    def enough(self) -> Amounts:
        amounts = {}
        for name in self.tightest:
            share = min(getattr(meter.share(self._call), name) for meter in self._meters)
            left = min(getattr(meter.left, name) for meter in self._meters)
            # A run that comes back for more gets at least twice what it could not use.
            wanted = max(share, getattr(_USUAL, name), 2 * getattr(self._more_than, name))
            amounts[name] = min(round(wanted, 12) if name == "usd" else math.floor(wanted), left)
        return Amounts(**amounts)

    def take(self) -> Amounts:
        return self.enough()

    def estimate(self, taken: Amounts) -> LapseCost:
        return LapseCost.in_full(taken)._replace(run_id=self._run_id, before=self._call.usage)


class RemoteSpending:
    """Charges one call for one run.

    A worker cannot ask its caller before each request. So the run is given a budget of its own,
    which is reserved here for as long as it runs. Runs side by side each get a share.
    """

    def __init__(self, call: Call, store: Store, run_id: str) -> None:
        self._call = call
        self._store = store
        self._run_id = run_id
        self._position = 0
        self._tallied = NOTHING_SPENT
        self._limits: dict[str, tuple[float, Meter]] = {}  # as the run was last told
        self._ran_out_of: str | None = None  # since it was told
        self._went_on = False  # after it ran out

    def charge(self, total: Usage) -> None:
        """Bring the call's usage up to the run's total."""
        owed = spent_since(self._call.result.usage, total)
        if owed != NOTHING_SPENT and min(owed.requests, owed.total_tokens, owed.cost or 0) >= 0:
            self._call.spend(owed)

    async def tally(self) -> None:
        """Charge for the entries that are new in the run's journal."""
        while rows := await self._store.read(self._run_id, after=self._position):
            self._position = rows[-1].position
            for _, key, body in rows:
                if key == OUTCOME:
                    continue
                if '"usage":' in body:
                    self._tallied += usage_of(load(self._run_id, key, body))
                if '"refusal":' in body:
                    refusal = load(self._run_id, key, body).get("refusal")
                    self._ran_out_of = self._resource_behind(refusal) or self._ran_out_of
                elif self._ran_out_of and '"value":' in body:
                    self._went_on = True
        self.charge(self._tallied)

    @asynccontextmanager
    async def allowance(self) -> AsyncIterator[Budget | None]:
        """Reserve the run's share, and yield its budget, in which its earlier spending counts.

        A run that `needs_more` gets more than it had left. Raises if there is not that much.
        """
        await anyio.lowlevel.checkpoint()  # so that the runs that start with this one are counted
        own = Amounts.of(self._call.result.usage)
        more_than = NOTHING
        if name := self._ran_out_of:
            more_than = Amounts(**{name: max(self._limits[name][0] - getattr(own, name), 0)})
        share = _RunDemand(self._call, self._run_id, more_than)
        async with reserve(self._call, share) as amounts:
            total = own.plus(amounts)
            self._limits = {
                name: (getattr(total, name), meter) for name, meter in share.tightest.items()
            }
            self._ran_out_of = None
            self._went_on = False
            limits: dict[str, Any] = {name: limit for name, (limit, _) in self._limits.items()}
            yield Budget(**limits) if limits else None

    @property
    def needs_more(self) -> bool:
        """Whether the run has stopped at the end of its share, and could go on with more.

        Not if a step has built on the work that was cut short, since that step would run again.
        """
        return self._ran_out_of is not None and not self._went_on

    def refusal(self, error: BudgetExceeded) -> BudgetExceeded:
        """Return a refusal in the run as its caller knows it."""
        limit, meter = self._limits.get(error.resource, (None, None))
        if meter is not None and holder_depth(error) == 0 and error.limit == limit:
            return meter.exceeded(error.resource)
        deepen(error, self._call.depth + 1)  # a budget of the flow's own
        return error

    async def caught_refusal(self) -> BudgetExceeded | None:
        """Return a refusal by the caller's budget that the run has caught, as a loop does.

        A limit of the flow's own counts too if it is no lower, since both were then reached.
        """
        refusals = []

        def take(key: str, body: str) -> None:
            if '"refusal":' in body:
                refusals.append(load(self._run_id, key, body).get("refusal"))

        if self._limits:
            await each_entry(self._store, self._run_id, take)
        for resource in filter(None, map(self._resource_behind, refusals)):
            return self._limits[resource][1].exceeded(resource)
        return None

    def _resource_behind(self, refusal: Any) -> str | None:
        """Return what a recorded refusal lacked, if it was at the limit that the run was told."""
        if not refusal:
            return None
        resource, limit, _ = refusal
        is_ours = resource in self._limits and limit >= self._limits[resource][0]
        return str(resource) if is_ours else None
