"""The store that SQLite and Postgres share. Each group of tables has a module of its own."""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from datetime import datetime, timedelta
from threading import Thread, current_thread
from typing import Any, Literal, Self, get_args

import anyio.lowlevel

from ..core.journal.format.entries import HEADER
from ..core.journal.inbox import send_to
from ..core.journal.late_values import late_writes, wait_for_late_writes
from ..core.journal.questions import StoredQuestion
from ..core.journal.store import (
    Lease,
    LogPage,
    MemoryLock,
    News,
    Row,
    RunInfo,
    RunStatus,
    Signals,
    checked_tags,
)
from ..core.journal.stored import find_entry
from ..core.journal.stored_memory import stored_memory, unload_memories
from ..core.journal.writer import ThreadedStore
from ..core.layers.accounts import Reservation
from ..core.layers.memory.memory import Memory
from ..core.runtime.tasks import Future, Running, in_event_loop
from ..core.values import checks
from ..core.values.errors import ConfigError
from ..core.values.events import Event
from ..core.values.times import seconds_in
from ..core.values.usage import Usage
from ..core.workspace import end_killed_run
from . import listing
from .accounts import RowReservation, spending
from .backfill import index_old_runs
from .database import Database
from .due import due_runs
from .encoding import escape
from .entries import Entries
from .following import Following
from .inbox import Inboxes
from .memories import Memories, RowLock
from .pool import Pool
from .questions import Questions
from .retention import Pruned, Retention
from .runs import Runs, SQLLease

_CLOSER = "loopwright-close"  # the thread in which `aclose` disconnects


class SQLStore(ThreadedStore):
    """What `SQLiteStore` and `PostgresStore` have in common; create one of those.

    A store serves any number of threads and event loops. It connects when it is used and lets go
    when it is idle, so closing it is optional. Every method raises `StoreError` when the database
    fails. A cancelled method never waits for a lock, and at most a second for its own commit.
    """

    def __init__(self, database: Database, connections: int, timeout: float, lease: float) -> None:
        self._pool = Pool(database, connections, checks.amount("timeout", timeout))
        self._lease = checks.amount("lease", lease)
        self._runs = Runs(self._pool, lease)
        self._entries = Entries(self._pool, lease)
        self._inbox = Inboxes(self._pool, self._runs)
        self._memories = Memories(self._pool)
        self._questions = Questions(self._pool, self._runs)
        self._following = Following(self._pool, self._runs)
        self._retention = Retention(self._pool)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._pool.database.name!r})"

    async def run(self, run_id: str) -> RunInfo:
        """Describe one run, or raise `UnknownRunError`."""
        if (info := await listing.describe(self._pool, run_id)) is None:
            raise self._runs.unknown(run_id)
        return info

    async def runs(
        self,
        *,
        flow: str | None = None,
        status: RunStatus | None = None,
        tags: Mapping[str, str] | None = None,
        limit: int | None = None,
        after: RunInfo | str | None = None,
        newest_first: bool = False,
    ) -> list[RunInfo]:
        """List runs: all, or those of this `flow`, with this `status` and all of these `tags`.

        For pages of `limit` runs, pass the last run of a page, or its id, as `after`.
        """
        if status is not None:
            checks.choice("status", status, get_args(RunStatus))
        if limit is not None:
            checks.count("limit", limit)
        if after is not None and not isinstance(after, RunInfo):
            after = await self.run(after)
        return await listing.page(
            self._pool,
            flow=flow,
            status=status,
            tags={} if tags is None else checked_tags(tags),
            limit=limit,
            after=None if after is None else after.position,
            newest_first=newest_first,
        )

    def follow(self, run_id: str, *, after: int | Literal["now"] = 0) -> AsyncIterator[Event]:
        """Yield a run's events, first the stored ones and then new ones, until it ends or pauses.

        To go on later with no gap or repeat, pass the last event's `position` as `after`. With
        `"now"`, only new events come. Raises `UnknownRunError`.
        """
        if after != "now" and type(after) is not int:
            raise ConfigError(f'after must be the position of an event, or "now", not {after!r}.')
        return self._following.follow(self, run_id, after)

    async def questions(
        self,
        *,
        tags: Mapping[str, str] | None = None,
        run_id: str | None = None,
        answered: bool = False,
        limit: int | None = None,
        after: StoredQuestion | None = None,
    ) -> list[StoredQuestion]:
        """List what runs wait for, oldest first: all, one run's, or those of runs with these tags.

        With `answered`, list instead those that `answer` has settled. For pages of `limit`, pass
        the last of a page as `after`.
        """
        if limit is not None:
            checks.count("limit", limit)
        if after is not None and not isinstance(after, StoredQuestion):
            raise ConfigError("after must be the last question of a page, as questions() gave it.")
        tags = {} if tags is None else checked_tags(tags)
        await index_old_runs(self._pool)
        return await self._questions.page(tags, run_id, answered, limit, after)

    async def answer(
        self, run_id: str, answers: Mapping[str, Any], *, by: str | None = None
    ) -> None:
        """Answer a run's questions, by id: all of these, or none. `by` says who answers.

        A live run takes them within about a second, and any other becomes due. Raises
        `AnswerError` for a wrong type, or a question that is unknown, expired or answered
        otherwise; or `UnknownRunError`, `RunAbortedError` or `RunFinishedError`.
        """
        await index_old_runs(self._pool)
        await self._questions.answer(run_id, answers, by)

    async def send(self, run_id: str, message: Any) -> None:
        """Leave a message for a run that has not ended: a text, a `Message` or a JSON value.

        Raises `UnknownRunError`, `RunFinishedError`, `RunAbortedError` or `InboxFullError`.
        """
        await send_to(self, run_id, message)

    async def abort(self, run_id: str) -> None:
        """End a run for good, even one that is live in another process. A finished one stays so.

        The unfinished runs inside it end too. Raises `UnknownRunError`.
        """
        for each in await self._runs.abort(run_id):
            if displaced := await end_killed_run(await find_entry(self, each, HEADER)):
                await self._entries.note_displaced(each, displaced)
            await self._retention.empty_aborted(each)

    async def delete(self, run_id: str) -> None:
        """Remove a run, with its journal, tags and messages.

        Raises `UnknownRunError`, or `OwnershipError` while a live owner has it.
        """
        await self._runs.delete(run_id)

    def memory(self, memory_id: str) -> Memory:
        """Return the `Memory` that is kept in this store under this id."""
        escape(memory_id)
        return stored_memory(self, memory_id)

    async def erase(
        self, memory_id: str | None = None, *, tags: Mapping[str, str] | None = None
    ) -> bool:
        """Remove a memory and its runs, or the runs with all these `tags` and their memories.

        Returns whether there was anything to remove. Raises `OwnershipError`, and removes nothing,
        while one of those runs is live or a call is using one of the memories.
        """
        if memory_id is not None and tags is None:
            was_there = await self._retention.erase_memory(self, memory_id)
            await self._forget([memory_id])
            return was_there
        if memory_id is not None or not tags:
            raise ConfigError('Say what to erase: erase("memory-id") or erase(tags={"user": "7"}).')
        was_there, memory_ids = await self._retention.erase_tagged(self, checked_tags(tags))
        await self._forget(memory_ids)
        return was_there

    async def prune(self, *, older_than: timedelta | float) -> Pruned:
        """Remove the ended runs, the conversations and the old cycles that are older than this.

        `older_than` is a `timedelta` or seconds. A run that is live or waits is never removed,
        nor is its conversation.
        """
        if not isinstance(older_than, timedelta):
            seconds_in("older_than", older_than)
            older_than = timedelta(seconds=older_than)
        if older_than < timedelta(0):
            raise ConfigError("older_than must not be negative. Pass timedelta(days=30), say.")
        pruned, memory_ids = await self._retention.prune(self, older_than.total_seconds())
        await self._forget(memory_ids)
        return pruned

    async def _forget(self, memory_ids: Sequence[str]) -> None:
        """Have this process drop what it has loaded of memories that were removed."""
        for memory_id in filter(None, memory_ids):
            await self.memory(memory_id).load()

    async def spending(self, account: str) -> Usage:
        """Return all that has been spent under budgets with this `account`, in any process.

        Deleting, pruning and erasing leave it as it is. An unknown account has spent nothing.
        """
        return await spending(self._pool, account)

    def close(self) -> None:
        """Finish the writes under way and disconnect. Using the store again reconnects.

        Outside an event loop, it first waits as `aclose` does.
        """
        # Such a function may itself be waiting for the loop, and `aclose` has done its waiting.
        if not in_event_loop() and current_thread().name != _CLOSER:
            wait_for_late_writes(self)
        self._pool.close()
        unload_memories(self)

    async def aclose(self) -> None:
        """Close the store without blocking the event loop.

        It first waits to record the plain functions that cancelled or failed runs have left at
        work. A cancellation ends that wait, but not the one for the writes under way.
        """
        closed: Future[None] = Future()

        def close() -> None:
            try:
                self.close()
            finally:
                closed.resolve(None)

        try:
            await anyio.lowlevel.checkpoint_if_cancelled()  # before it logs that it waits
            for write in late_writes(self):
                await write.wait()
        finally:
            # Not one of anyio's: started while a loop is torn down, they block exit for ever.
            Thread(target=close, name=_CLOSER, daemon=True).start()
            await closed.wait_shielded()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    # The rest is the library's side of `Store`, and is documented there.

    @property
    def identity(self) -> str:
        return self._pool.database.identity

    async def claim(
        self, run_id: str, *, flow: str | None = None, force: bool = False, if_due: bool = False
    ) -> Lease:
        return await self._runs.claim(run_id, flow, force, if_due)

    async def due_runs(self, flows: Collection[str], limit: int) -> list[RunInfo]:
        return await due_runs(self._pool, flows, checks.count("limit", limit))

    append = ThreadedStore.append

    def _begin_append(self, lease: Lease, entries: Sequence[tuple[str, str]]) -> Running[bool]:
        return self._entries.append(SQLLease.of(lease), entries)

    async def release(
        self, lease: Lease, status: RunStatus, *, due: datetime | None = None
    ) -> None:
        checks.choice("status", status, get_args(RunStatus))
        await self._runs.release(SQLLease.of(lease), status, due)

    async def amend(self, run_id: str, key: str, old: str, new: str) -> None:
        await self._entries.amend(run_id, key, old, new)

    async def read(self, run_id: str, *, after: int = 0, limit: int = 500) -> list[Row]:
        return await self._entries.read(run_id, after, checks.count("limit", limit))

    async def find(self, run_id: str, key: str) -> Row | None:
        return await self._entries.find(run_id, key)

    async def tag(self, lease: Lease, tags: Mapping[str, str]) -> None:
        await self._runs.tag(SQLLease.of(lease), checked_tags(tags))

    async def post(self, run_id: str, body: str) -> int:
        return await self._inbox.post(run_id, body)

    async def read_inbox(self, run_id: str, *, after: int = 0) -> list[tuple[int, str]]:
        return await self._inbox.read(run_id, after)

    async def acknowledge(self, lease: Lease, through: int) -> None:
        await self._inbox.acknowledge(SQLLease.of(lease), through)

    async def ping(self, run_id: str) -> None:
        await self._runs.ping(run_id)

    def signals(self, lease: Lease) -> Signals:
        return SQLLease.of(lease).signals[0]

    async def read_news(self, lease: Lease) -> News:
        return await self._questions.news(SQLLease.of(lease))

    async def read_log(self, memory_id: str, *, after: int = 0, limit: int = 200) -> LogPage:
        return await self._memories.read(memory_id, after, checks.count("limit", limit))

    async def write_log(
        self,
        memory_id: str,
        seen: LogPage,
        rows: Sequence[str],
        *,
        remove: Sequence[int],
        generation: str,
        lease: Lease | None = None,
    ) -> bool:
        return await self._memories.append(memory_id, seen, rows, remove, generation, lease)

    def reservation(self, account: str) -> Reservation:
        return RowReservation(self._pool, account, self._lease)

    def memory_lock(self, memory_id: str) -> MemoryLock:
        return RowLock(self._pool, memory_id, self._lease)

    async def clear_copies(self, memory_id: str, agent: str | None) -> None:
        if await self._memories.is_copied(memory_id):
            for run_id in await self._entries.runs_given(memory_id):
                await self._entries.clear_copy(run_id, agent)
            if agent is None:
                await self._memories.mark_uncopied(memory_id)
