"""Following runs' events: first what is stored, then what is added.

Followers that have caught up do not query. They wait for one poll, which asks about all of their
runs at once, and reads each run's new events once. It runs on the background loop, since followers
may be on several, and ends when nobody waits.
"""

from __future__ import annotations

import json
import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from threading import Lock
from typing import Literal, NamedTuple

import anyio

from ..core.journal.format.entries import HEADER, ROOT
from ..core.journal.format.events import event_from_json, events_of_tree
from ..core.journal.store import Store
from ..core.journal.stored import find_entry, read_run
from ..core.runtime.background import start_in_background
from ..core.runtime.tasks import Future
from ..core.values.errors import StoreError
from ..core.values.events import Event
from .database import Connection
from .encoding import decoding, escape, verified
from .pool import Pool
from .questions import HAS_ANSWER
from .runs import Runs

POLL_SECONDS = 0.05
_ROWS = 100  # of events, in one query
_RUNS = 500  # in one query

# One statement, so a run that is seen to be over has no events after `last`. A finished run that
# goes on with a larger budget keeps its status, and an aborted one writes until it has stopped.
_HEADS = f"""
SELECT id, number, created,
    coalesce((SELECT max(position) FROM loopwright_events WHERE run = number), 0),
    status IN ('pending', 'running') OR coalesce(expires, 0) > {{now}}
        OR (status IN ('paused', 'failed') AND due IS NOT NULL AND {HAS_ANSWER}),
    followed
FROM loopwright_runs WHERE id IN
"""


class Head(NamedTuple):
    """How far a run has come."""

    name: str
    number: int
    created: float  # tells it from a later run with the same id and number
    last: int  # the position of its latest event
    is_live: bool  # whether more are to come
    is_followed: bool  # whether its owner has been asked to send them at once


class _Change(Future[list[Event]]):
    """The events after one head, for all who wait there. It is empty if something else changed."""

    waiters = 0
    head: Head | None = None


class Following:
    """The table `loopwright_events`, as followers read it."""

    def __init__(self, pool: Pool, runs: Runs) -> None:
        self._pool = pool
        self._runs = runs
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = Lock()
        self._waiting: dict[Head, _Change] = {}
        self._is_polling = False

    async def follow(
        self, store: Store, run_id: str, after: int | Literal["now"]
    ) -> AsyncIterator[Event]:
        head = await self._head(run_id)
        if after == "now":
            after = head.last
        elif after <= 0 and not head.last:
            for event in await _worked_out(store, run_id):
                if not after or event.position > after:
                    after = event.position
                    yield event
        # The first resume of an old run stores what it replays, which this follower has had.
        skips_replay = after == -1
        async with aclosing(self._events(run_id, head, max(after, 0))) as events:
            async for event in events:
                if not (skips_replay and event.replayed):
                    yield event

    async def _head(self, run_id: str, known: Head | None = None) -> Head:
        head = (await self._heads([escape(run_id)])).get(escape(run_id))
        if head is None or (known is not None and head.created != known.created):
            raise self._runs.unknown(run_id)
        return head

    async def _events(self, run_id: str, head: Head, after: int) -> AsyncGenerator[Event]:
        """Yield the events after a position, until the run is no longer live."""
        while True:
            if after < head.last:
                events = await self._read(head, after)
                if not events:  # they have been pruned
                    after = head.last
                    head = await self._head(run_id, head)
            elif head.is_live:
                change = await self._wait(head)
                events = [event for event in change.value() if event.position > after]
                # A poll may have begun before this follower did, so it cannot declare the end.
                is_live = change.head is not None and change.head.is_live
                head = change.head if change.head and is_live else await self._head(run_id, head)
            else:
                return
            for event in events:
                after = event.position
                yield event

    async def _wait(self, head: Head) -> _Change:
        if self._pid != os.getpid():  # a forked child has no poll
            self._reset()
        with self._lock:
            change = self._waiting.setdefault(head, _Change())
            change.waiters += 1
            if not self._is_polling:
                self._is_polling = True
                start_in_background(self._poll)
        try:
            await change.wait()
        finally:
            with self._lock:
                change.waiters -= 1
                if not change.waiters and self._waiting.get(head) is change:
                    del self._waiting[head]
        return change

    async def _poll(self) -> None:
        asked: set[Head] = set()
        while True:
            with self._lock:
                if not (waiting := dict(self._waiting)):
                    self._is_polling = False
                    return
            try:
                unfollowed = {head for head in waiting if not head.is_followed}
                await self._ask_for_events([head.number for head in unfollowed - asked])
                asked = unfollowed
                await self._look(waiting)
            except Exception as error:  # each follower is told, and may go on from its position
                for head, change in waiting.items():
                    if not change.done:
                        self._stop_waiting(head, change)
                        change.reject(error)
            await anyio.sleep(POLL_SECONDS)

    async def _look(self, waiting: dict[Head, _Change]) -> None:
        heads = await self._heads(list({head.name for head in waiting}))
        for known, change in waiting.items():
            if (head := heads.get(known.name)) == known:
                continue
            events = []
            if head is not None and head.created == known.created and head.last >= known.last:
                change.head = head
                events = await self._read(head, known.last) if head.last > known.last else []
            self._stop_waiting(known, change)
            change.resolve(events)

    def _stop_waiting(self, head: Head, change: _Change) -> None:
        with self._lock:
            if self._waiting.get(head) is change:
                del self._waiting[head]

    async def _ask_for_events(self, numbers: Sequence[int]) -> None:
        """Have the runs' owners stream their text, and write their events without delay."""

        def work(db: Connection) -> None:
            sql = "UPDATE loopwright_runs SET followed = 1, pings = pings + 1 WHERE number = ?"
            for number in sorted(numbers):
                db.execute(sql, (number,))

        if numbers:
            with suppress(StoreError):  # a reader that may not write gets them a second later
                await self._pool.write(work)

    async def _heads(self, names: Sequence[str]) -> dict[str, Head]:
        heads = {}
        for start in range(0, len(names), _RUNS):
            some = names[start : start + _RUNS]
            for row in await self._pool.select(f"{_HEADS} ({', '.join('?' * len(some))})", *some):
                heads[row[0]] = Head(*row)
        return heads

    async def _read(self, head: Head, after: int) -> list[Event]:
        # Joined, because SQLite may have given the number of a deleted run to another user's.
        sql = (
            "SELECT position, body, checksum FROM loopwright_events JOIN loopwright_runs r "
            "ON number = run WHERE run = ? AND r.created = ? AND r.id = ? AND position > ? "
            "ORDER BY position LIMIT ?"
        )
        what = f"An event of run {head.name!r}"
        events = []
        rows = await self._pool.select(sql, head.number, head.created, head.name, after, _ROWS)
        for last, body, stored in rows:
            with decoding(what):
                row = json.loads(verified(what, last, body, stored))["events"]
                for position, event in enumerate(row, last - len(row) + 1):
                    if position > after:
                        events.append(event_from_json(event, position))
        return events


async def _worked_out(store: Store, run_id: str) -> list[Event]:
    """Return the events of a run that an earlier release stored, at positions that end with -1."""
    header = await find_entry(store, run_id, HEADER)
    if header is None or header["format"] >= 3 or await store.find(run_id, ROOT) is None:
        return []
    stored = list(events_of_tree((await read_run(run_id, store=store)).result))
    return [event_from_json(event, at) for at, event in enumerate(stored, -len(stored))]
