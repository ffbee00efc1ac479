"""Accounts: what many calls have spent under one name, kept in a store.

A budget with an account has the same invariant as any other, but only the store can keep it: work
starts once the store has taken its reservation, and what it cost is added as that is removed.
A reservation whose holder dies is charged in full, because its request may have been billed.
"""

from __future__ import annotations

import logging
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
from ..values.usage import NOTHING_SPENT, Usage

logger = logging.getLogger("loopwright")
_GRACE = 1.0  # seconds for which a cancelled call waits to have its spending recorded


class Balance(NamedTuple):
    """An account at one moment."""

    spent: Usage
    reserved: Amounts


class Reservation(Protocol):
    """One piece of work's room in an account. It lapses `seconds` after its last renewal."""

    @property
    def seconds(self) -> float: ...

    async def take(self, amounts: Amounts, cap: Amounts | None) -> tuple[bool, Balance]:
        """Reserve `amounts` if they fit under `cap`, and say whether they did.

        Lapsed reservations are charged first. To take nothing is to look at the balance.
        """
        ...

    async def renew(self) -> None: ...

    async def settle(self, usage: Usage) -> Balance:
        """Remove the reservation and add `usage`, unless it has lapsed or was never taken."""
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
    async def holding(self, amounts: Amounts, cap: Amounts) -> AsyncIterator[bool]:
        """Yield whether `amounts` are reserved. What the block spends is then added."""
        reservation = self._bookkeeper.new_reservation(self.name)
        tab = _Tab(self)
        renewing = Task(partial(_keep_renewed, reservation), Context())
        token = _TABS.set((tab, *_TABS.get()))
        is_taken = None  # unknown if it is cancelled, and then it is settled to be sure

        async def settle() -> None:
            await renewing.stop()
            if is_taken is not False:
                self.balance = await reservation.settle(tab.usage)

        try:
            is_taken, self.balance = await reservation.take(amounts, cap)
            yield is_taken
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
