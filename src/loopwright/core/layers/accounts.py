"""Accounts: what many calls have spent under one name, kept in a store.

A budget with an account has the same invariant as any other, but only the store can keep it: work
starts once the store has taken its reservation, and what it cost is added as that is removed.
A reservation whose holder dies lapses: it counts as its `LapseCost`, and the rest is free again.
"""

from __future__ import annotations

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import anyio

from ..kernel.scope import Key
from ..runtime.tasks import Task, uninterrupted
from ..values.amounts import NOTHING, Amounts
from ..values.errors import StoreError
from ..values.usage import NOTHING_SPENT, Usage, spent_since

logger = logging.getLogger("loopwright")
_GRACE = 1.0  # seconds for which a cancelled call waits to have its spending recorded


class Balance(NamedTuple):
    """An account at one moment."""

    spent: Usage
    reserved: Amounts


class LapseCost(NamedTuple):
    """What a piece of work counts as, if its process dies before it can tell what it cost.

    Attributes:
        least: What it costs as soon as it has started.
        most: What it has cost after `seconds`, rising evenly until then.
        run_id: The stored run that does the work, if one does. That run outlives the process, so
            what it has really spent counts instead, wherever the store can see that.
        before: What that run had spent already.
    """

    least: Usage
    most: Usage
    seconds: float = 0
    run_id: str | None = None
    before: Usage = NOTHING_SPENT

    @classmethod
    def in_full(cls, amounts: Amounts) -> LapseCost:
        requests, tokens, usd = amounts
        usage = Usage(0, int(tokens), requests=int(requests), cost=usd, estimated=True)
        return cls(usage, usage)

    def after(self, seconds: float) -> Usage:
        """Return the cost of work that can have been under way for so long."""
        seconds = max(math.ceil(seconds), 0)  # any second that it has begun counts
        if seconds >= self.seconds:
            return self.most
        rise = spent_since(self.least, self.most)
        share = seconds / self.seconds
        output = round(rise.output_tokens * share)
        return self.least + Usage(0, output, cost=rise.cost and rise.cost * share)


class Reservation(Protocol):
    """One piece of work's room in an account. It lapses `seconds` after its last renewal."""

    @property
    def seconds(self) -> float: ...

    async def take(
        self, amounts: Amounts, cap: Amounts | None, estimate: LapseCost | None = None
    ) -> tuple[bool, Balance]:
        """Reserve `amounts` if they fit under `cap`, and say whether they did.

        To take nothing is to look at the balance. With no `estimate`, a lapse costs all of them.
        """
        ...

    async def take_over(self, run_id: str) -> tuple[Amounts, Usage] | None:
        """Become the reservation that was left for this run. Return its amounts and `before`."""
        ...

    async def renew(self) -> None: ...

    async def settle(self, usage: Usage) -> Balance:
        """Remove the reservation and add `usage` in its place, even if it has lapsed."""
        ...


class Bookkeeper:
    """Reaches a store's accounts for one call, which does not end before its writes have."""

    def __init__(self, new_reservation: Callable[[str], Reservation]) -> None:
        self.new_reservation = new_reservation
        self._writes: set[Task[None]] = set()

    def write(self, account: str, work: Callable[[], Awaitable[None]]) -> Task[None]:
        """Start a write that belongs to no step, so that no cancellation loses what was spent."""

        async def run() -> None:
            try:
                await work()
            except StoreError as error:
                logger.warning("Spending of account %r could not be recorded: %s", account, error)

        task = Task(run, Context())
        self._writes.add(task)
        task.then(partial(self._writes.discard, task))
        return task

    async def close(self) -> None:
        try:
            await self._wait()
        finally:
            if self._writes:
                await uninterrupted(self._give_up)

    async def _wait(self) -> None:
        while self._writes:
            await next(iter(self._writes)).wait()

    async def _give_up(self) -> None:
        with anyio.move_on_after(_GRACE):
            await self._wait()
        for task in list(self._writes):
            await task.stop()


BOOKKEEPER: Key[Bookkeeper | None] = Key(None)


@dataclass(slots=True, eq=False, repr=False)
class _Tab:
    """What has been spent under one reservation."""

    account: StoredAccount
    usage: Usage = NOTHING_SPENT
    is_open: bool = True
    was_refused: bool = False


_TABS: ContextVar[tuple[_Tab, ...]] = ContextVar("loopwright.tabs", default=())


class StoredAccount:
    """One call's view of an account. It hears of all that the call really spends."""

    def __init__(self, name: str, bookkeeper: Bookkeeper) -> None:
        self.name = name
        self.balance = Balance(NOTHING_SPENT, NOTHING)  # as last seen
        self.unwritten = NOTHING  # spent with no reservation, and on its way to the store
        self._bookkeeper = bookkeeper

    async def look(self) -> None:
        reservation = self._bookkeeper.new_reservation(self.name)
        _, self.balance = await reservation.take(NOTHING, None)

    @asynccontextmanager
    async def holding(
        self, amounts: Amounts, cap: Amounts, estimate: LapseCost
    ) -> AsyncIterator[bool]:
        """Yield whether `amounts` are reserved. What the block spends is then added."""
        reservation = self._bookkeeper.new_reservation(self.name)
        async with self._open_tab(reservation) as tab:
            is_taken, self.balance = await reservation.take(amounts, cap, estimate)
            tab.was_refused = not is_taken
            yield is_taken

    @asynccontextmanager
    async def taking_over(
        self, run_id: str, spent_by_run: Callable[[], Usage]
    ) -> AsyncIterator[Amounts | None]:
        """Hold what a dead process had reserved for a run, and yield that, if there is any.

        It is settled by the run's total, and not by what the block spends: the journal of the dead
        process and the account may have heard of different parts of that.
        """
        reservation = self._bookkeeper.new_reservation(self.name)
        if (left := await reservation.take_over(run_id)) is None:
            yield None
            return
        amounts, before = left
        async with self._open_tab(reservation) as tab:
            try:
                yield amounts
            finally:
                tab.usage = spent_since(before, spent_by_run())

    @asynccontextmanager
    async def _open_tab(self, reservation: Reservation) -> AsyncIterator[_Tab]:
        """Keep a reservation renewed, and settle it with what the block spends."""
        tab = _Tab(self)
        renewing = Task(partial(_keep_renewed, reservation), Context())
        token = _TABS.set((tab, *_TABS.get()))

        async def settle() -> None:
            await renewing.stop()
            if not tab.was_refused:  # which is unknown after a cancellation, so it settles then
                self.balance = await reservation.settle(tab.usage)

        try:
            yield tab
        finally:
            tab.is_open = False
            _TABS.reset(token)
            # Not waited for here, where a cancellation would lose the reply that was paid for.
            self._bookkeeper.write(self.name, settle)

    def charge(self, usage: Usage, reporter: object | None) -> None:
        for tab in _TABS.get():
            if tab.account is self and tab.is_open:
                tab.usage += usage
                return
        if (amounts := Amounts.of(usage)) != NOTHING:
            self.unwritten = self.unwritten.plus(amounts)
            self._bookkeeper.write(self.name, partial(self._add, usage))

    async def _add(self, usage: Usage) -> None:
        # By way of a reservation, whose removal makes a repeated write harmless.
        reservation = self._bookkeeper.new_reservation(self.name)
        await reservation.take(Amounts.of(usage), None)
        self.balance = await reservation.settle(usage)
        self.unwritten = self.unwritten.plus(Amounts.of(usage), -1)


async def _keep_renewed(reservation: Reservation) -> None:
    while True:
        await anyio.sleep(reservation.seconds / 3)
        with suppress(StoreError):
            await reservation.renew()
