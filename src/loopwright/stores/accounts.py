"""Accounts, and the room that work under way has reserved in them.

Every change locks the account's row first, so what is spent and reserved is of one moment.
"""

from __future__ import annotations

import json
from dataclasses import replace

from ..core.journal.format.entries import usage_of, usage_to_json
from ..core.layers.accounts import Balance
from ..core.values.amounts import NOTHING, Amounts, lacking
from ..core.values.usage import NOTHING_SPENT, Usage
from .database import Connection
from .encoding import decoding, digest, escape
from .owner import Owner
from .pool import Pool

_SPENT = "SELECT spent FROM loopwright_accounts WHERE account = ?"
_REMOVE = "DELETE FROM loopwright_reservations WHERE account = ? AND token = ?"


async def spending(pool: Pool, account: str) -> Usage:
    rows = await pool.select(_SPENT, digest(account))
    return _usage(rows[0][0]) if rows else NOTHING_SPENT


class RowReservation:
    """A `Reservation`: one row in `loopwright_reservations`."""

    def __init__(self, pool: Pool, account: str, seconds: float) -> None:
        self.seconds = seconds
        self._pool = pool
        self._name = escape(account)
        self._key = digest(account)
        self._owner = Owner.new()

    async def take(self, amounts: Amounts, cap: Amounts | None) -> tuple[bool, Balance]:
        def work(db: Connection) -> tuple[bool, Balance]:
            spent, others = self._lock(db)
            db.execute(_REMOVE, (self._key, self._owner.token))  # left by a try that did commit
            free = cap and cap.plus(Amounts.of(spent), -1).plus(others, -1)
            if amounts == NOTHING or (free is not None and lacking(free, amounts)):
                return False, Balance(spent, others)
            db.execute(
                "INSERT INTO loopwright_reservations "
                "(account, token, owner, expires, requests, tokens, usd) "
                "VALUES (?, ?, ?, {now} + ?, ?, ?, ?)",
                (self._key, self._owner.token, self._owner.text(), self.seconds, *amounts),
            )
            return True, Balance(spent, others.plus(amounts))

        is_taken, balance = await self._pool.write(work)
        if not is_taken:
            self._owner.retire()
        return is_taken, balance

    async def renew(self) -> None:
        sql = (
            "UPDATE loopwright_reservations SET expires = {now} + ? WHERE account = ? AND token = ?"
        )
        values = self.seconds, self._key, self._owner.token
        await self._pool.write(lambda db: db.execute(sql, values).rowcount)

    async def settle(self, usage: Usage) -> Balance:
        if usage.cost is None:  # or one unpriced request would hide the cost of all the others
            usage = replace(usage, cost=0.0, estimated=True)

        def work(db: Connection) -> Balance:
            spent, others = self._lock(db)
            if db.execute(_REMOVE, (self._key, self._owner.token)).rowcount:
                spent = self._add(db, spent, usage)
            return Balance(spent, others)

        try:
            return await self._pool.submit(work, transaction=True).get()  # it stays queued
        finally:
            self._owner.retire()

    def _lock(self, db: Connection) -> tuple[Usage, Amounts]:
        """Charge the lapsed reservations, and return what is spent, and what others hold."""
        if not (rows := db.execute(_SPENT + " {lock}", (self._key,)).fetchall()):
            db.execute(
                "INSERT INTO loopwright_accounts (account, name, spent) VALUES (?, ?, ?) "
                "ON CONFLICT DO NOTHING",
                (self._key, self._name, _text(NOTHING_SPENT)),
            )
            rows = db.execute(_SPENT + " {lock}", (self._key,)).fetchall()
        spent = _usage(rows[0][0])
        others = NOTHING
        reservations = db.execute(
            "SELECT token, owner, expires - {now}, requests, tokens, usd "
            "FROM loopwright_reservations WHERE account = ? AND token <> ?",
            (self._key, self._owner.token),
        ).fetchall()
        alive: dict[object, bool] = {}  # by process, since asking the system takes a while
        for token, holder, seconds_left, requests, tokens, usd in reservations:
            with decoding("A reservation"):
                owner = Owner.parse(holder)
            process = (token if owner[:4] == self._owner[:4] else owner[:4], seconds_left > 0)
            if process not in alive:
                alive[process] = owner.is_alive(lease_is_fresh=seconds_left > 0)
            if alive[process]:
                others = others.plus(Amounts(requests, tokens, usd))
            else:
                db.execute(_REMOVE, (self._key, token))
                lost = Usage(0, int(tokens), requests=int(requests), cost=usd, estimated=True)
                spent = self._add(db, spent, lost)
        return spent, others

    def _add(self, db: Connection, spent: Usage, more: Usage) -> Usage:
        sql = "UPDATE loopwright_accounts SET spent = ? WHERE account = ?"
        db.execute(sql, (_text(spent + more), self._key))
        return spent + more


def _text(usage: Usage) -> str:
    return json.dumps({"usage": usage_to_json(usage)})


def _usage(text: str) -> Usage:
    with decoding("An account"):
        return usage_of(json.loads(text))
