"""Accounts, and the room that work under way has reserved in them.

Every change locks the account's row first, so what is spent and reserved is of one moment.

A reservation whose owner seems dead has *lapsed*: it holds no room, and counts as its estimate. Its
row stays, and is added to the account at each reading. An owner that was only frozen can then renew
it, or settle it at its true cost, with nothing to take back.
"""

from __future__ import annotations

import json
import os
from dataclasses import replace
from typing import NamedTuple

from ..core.journal.format.entries import usage_of, usage_to_json
from ..core.layers.accounts import Balance, LapseCost
from ..core.values.amounts import NOTHING, Amounts, lacking
from ..core.values.usage import NOTHING_SPENT, Usage, spent_since
from .database import Connection
from .encoding import decoding, digest, escape, unescape
from .owner import Owner
from .pool import Pool

# For how many seconds a lapsed request keeps its row. Its estimate is then final.
KEPT_LAPSED = 24 * 3600

_SPENT = "SELECT spent FROM loopwright_accounts WHERE account = ?"
_THE_ROW = "WHERE account = ? AND token = ?"
_REMOVE = f"DELETE FROM loopwright_reservations {_THE_ROW}"
# One statement, so that a reader which takes no lock still sees one moment.
_ACCOUNT = (
    "SELECT spent, token, owner, expires - {now}, expires - taken, estimate, run, "
    "requests, tokens, usd FROM loopwright_accounts LEFT JOIN loopwright_reservations "
    "USING (account) WHERE account = ?"
)


class _Lapsed(NamedTuple):
    token: str
    usage: Usage  # what it counts as
    seconds_left: float  # of its lease
    estimate: LapseCost


class _Account:
    """An account as it is now, without the reservation that has the token `but`."""

    def __init__(self, db: Connection, key: str, but: str = "") -> None:
        rows = db.execute(_ACCOUNT, (key,)).fetchall()
        self.settled = _usage(rows[0][0]) if rows else NOTHING_SPENT
        self.reserved = NOTHING
        self.lapsed: list[_Lapsed] = []
        self._alive: dict[object, bool] = {}  # by process, since asking the system takes a while
        for _, token, owner, seconds_left, lease, text, run, *amounts in rows:
            if token in (None, but):
                continue
            usage = None
            if not self._is_alive(owner, lease_is_fresh=seconds_left > 0):
                estimate = _estimate(text, run)
                # It was dead by the end of its lease, or by now if that is sooner.
                usage = _lapsed_usage(db, estimate, lease - max(seconds_left, 0))
            if usage is None:
                self.reserved = self.reserved.plus(Amounts(*amounts))
            else:
                self.lapsed.append(_Lapsed(token, _with_cost(usage), seconds_left, estimate))

    @property
    def spent(self) -> Usage:
        return sum((each.usage for each in self.lapsed), self.settled)

    def _is_alive(self, text: str, *, lease_is_fresh: bool) -> bool:
        with decoding("A reservation"):
            owner = Owner.parse(text)
        process = owner if owner.pid == os.getpid() else owner[:4]
        if (process, lease_is_fresh) not in self._alive:
            self._alive[process, lease_is_fresh] = owner.is_alive(lease_is_fresh=lease_is_fresh)
        return self._alive[process, lease_is_fresh]


def _lapsed_usage(db: Connection, estimate: LapseCost, seconds: float) -> Usage | None:
    """Return what a dead owner's work counts as, or `None` for a run that is still at work."""
    if estimate.run_id is not None:
        sql = "SELECT status, spent FROM loopwright_runs WHERE id = ?"
        for status, spent in db.execute(sql, (escape(estimate.run_id),)).fetchall():
            if status in ("pending", "running"):
                return None
            with decoding("A run"):
                total = Usage(*json.loads(spent)) if spent else estimate.before
            return spent_since(estimate.before, total)
    return estimate.after(seconds)


async def spending(pool: Pool, account: str) -> Usage:
    job = pool.submit(lambda db: _Account(db, digest(account)).spent, transaction=False)
    return await job.finish()


class RowReservation:
    """A `Reservation`: one row in `loopwright_reservations`."""

    def __init__(self, pool: Pool, account: str, seconds: float) -> None:
        self.seconds = seconds
        self._pool = pool
        self._name = escape(account)
        self._key = digest(account)
        self._owner = Owner.new()

    async def take(
        self, amounts: Amounts, cap: Amounts | None, estimate: LapseCost | None = None
    ) -> tuple[bool, Balance]:
        def work(db: Connection) -> tuple[bool, Balance]:
            account = self._lock(db)
            spent = account.spent
            db.execute(_REMOVE, (self._key, self._owner.token))  # left by a try that did commit
            free = cap and cap.plus(Amounts.of(spent), -1).plus(account.reserved, -1)
            if amounts == NOTHING or (free is not None and lacking(free, amounts)):
                return False, Balance(spent, account.reserved)
            self._insert(db, amounts, estimate or LapseCost.in_full(amounts))
            return True, Balance(spent, account.reserved.plus(amounts))

        is_taken, balance = await self._pool.write(work)
        if not is_taken:
            self._owner.retire()
        return is_taken, balance

    async def take_over(self, run_id: str) -> tuple[Amounts, Usage] | None:
        of_the_run = "FROM loopwright_reservations WHERE account = ? AND run = ?"
        values = self._key, escape(run_id)

        def work(db: Connection) -> tuple[Amounts, Usage] | None:
            self._lock(db)
            sql = f"SELECT estimate, run, requests, tokens, usd {of_the_run} ORDER BY taken"
            if not (rows := db.execute(sql, values).fetchall()):
                return None
            # There are two if the kill came between a new share and the settling of the last.
            estimate = _estimate(*rows[0][:2])
            amounts = Amounts(*rows[-1][2:])
            db.execute(f"DELETE {of_the_run}", values)
            self._insert(db, amounts, estimate)
            return amounts, estimate.before

        left = None
        try:
            return (left := await self._pool.write(work))
        finally:
            if left is None:
                self._owner.retire()

    async def renew(self) -> None:
        sql = f"UPDATE loopwright_reservations SET expires = {{now}} + ? {_THE_ROW}"
        values = self.seconds, self._key, self._owner.token
        await self._pool.write(lambda db: db.execute(sql, values).rowcount)

    async def settle(self, usage: Usage) -> Balance:
        def work(db: Connection) -> Balance:
            account = self._lock(db)
            self._replace(db, account, self._owner.token, _with_cost(usage))
            return Balance(account.spent, account.reserved)

        try:
            return await self._pool.submit(work, transaction=True).get()  # it stays queued
        finally:
            self._owner.retire()

    def _insert(self, db: Connection, amounts: Amounts, estimate: LapseCost) -> None:
        owner = self._owner
        run = estimate.run_id and escape(estimate.run_id)
        db.execute(
            "INSERT INTO loopwright_reservations "
            "(account, token, owner, taken, expires, estimate, run, requests, tokens, usd) "
            "VALUES (?, ?, ?, {now}, {now} + ?, ?, ?, ?, ?, ?)",
            (self._key, owner.token, owner.text(), self.seconds, _json(estimate), run, *amounts),
        )

    def _lock(self, db: Connection) -> _Account:
        """Return the account without this reservation, and keep what is known of lapsed ones."""
        if not db.execute(_SPENT + " {lock}", (self._key,)).fetchall():
            db.execute(
                "INSERT INTO loopwright_accounts (account, name, spent) VALUES (?, ?, ?) "
                "ON CONFLICT DO NOTHING",
                (self._key, self._name, _text(NOTHING_SPENT)),
            )
            db.execute(_SPENT + " {lock}", (self._key,)).fetchall()
        account = _Account(db, self._key, but=self._owner.token)
        for lapsed in list(account.lapsed):
            token, usage, seconds_left, estimate = lapsed
            if estimate.run_id is not None:
                # Its caller may come back for it at any time, and its run may be erased.
                if usage != estimate.most:
                    known = _json(estimate._replace(least=usage, most=usage))
                    sql = f"UPDATE loopwright_reservations SET estimate = ? {_THE_ROW}"
                    db.execute(sql, (known, self._key, token))
            elif seconds_left > 0:  # it is known to be dead, so its time stops here
                sql = f"UPDATE loopwright_reservations SET expires = {{now}} {_THE_ROW}"
                db.execute(sql, (self._key, token))
            elif seconds_left < -KEPT_LAPSED:
                account.lapsed.remove(lapsed)
                self._replace(db, account, token, usage)
        return account

    def _replace(self, db: Connection, account: _Account, token: str, usage: Usage) -> None:
        """Add usage in place of a reservation. If that is gone, it has been counted already."""
        if db.execute(_REMOVE, (self._key, token)).rowcount:
            account.settled += usage
            sql = "UPDATE loopwright_accounts SET spent = ? WHERE account = ?"
            db.execute(sql, (_text(account.settled), self._key))


def _with_cost(usage: Usage) -> Usage:
    """Count an unpriced request as free, or it would hide the cost of all the others."""
    return replace(usage, cost=0.0, estimated=True) if usage.cost is None else usage


def _json(estimate: LapseCost) -> str:
    fields = {name: usage_to_json(getattr(estimate, name)) for name in ("least", "most", "before")}
    return json.dumps(fields | {"seconds": estimate.seconds})


def _estimate(text: str, run: str | None) -> LapseCost:
    with decoding("A reservation"):
        fields = json.loads(text)
        least, most, before = (usage_of(fields, name) for name in ("least", "most", "before"))
        return LapseCost(least, most, fields["seconds"], run and unescape(run), before)


def _text(usage: Usage) -> str:
    return json.dumps({"usage": usage_to_json(usage)})


def _usage(text: str) -> Usage:
    with decoding("An account"):
        return usage_of(json.loads(text))
