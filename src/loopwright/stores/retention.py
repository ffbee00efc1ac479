"""Forgetting: what is old, and all that belongs to one user."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..core.journal.checkpoints import LATEST, prunable
from ..core.journal.format.entries import HEADER, dump, load
from ..core.journal.store import Row, Store
from ..core.journal.stored_log import StoredLog
from ..core.journal.unchecked import UncheckedText
from ..core.values.errors import OwnershipError
from .backfill import index_old_runs
from .copies import empty_copies
from .database import Connection
from .encoding import checksum, digest, escape, unescape
from .memories import link_memory, refuse_if_in_use, remove_memory
from .pool import Pool
from .runs import LockedRun, lock, lock_all, remove_run

_BATCH = 200  # runs or memories in one transaction, so that live runs get their turn

_HAS_ENDED = """
    {run}.status IN ('finished', 'aborted', 'failed', 'cancelled') AND {run}.due IS NULL
    AND coalesce({run}.expires, 0) < {{now}} AND NOT EXISTS (
        SELECT 1 FROM loopwright_questions
        WHERE run = {run}.number AND state IN ('open', 'answered'))
"""
_ENDED = _HAS_ENDED.format(run="r")
# A run inside another stays as long as its step does, whose replay would otherwise repeat it.
# Earlier releases did not note which run that was, so theirs stay if any may have been.
_IS_OLD = f"""
    r.updated <= ? AND {_ENDED}
    AND NOT EXISTS (SELECT 1 FROM loopwright_runs o WHERE o.id = r.inside)
    AND (r.indexed = 1 OR NOT EXISTS (
        SELECT 1 FROM loopwright_runs o
        WHERE o.status IN ('running', 'paused', 'failed', 'cancelled') AND o.number < r.number
        AND o.indexed = 2 AND o.updated >= r.created
        AND NOT (o.updated <= ? AND {_HAS_ENDED.format(run="o")})))
"""


@dataclass(frozen=True, slots=True)
class Pruned:
    """How many `runs` and `memories` were removed, and how many `entries` of old cycles."""

    runs: int
    memories: int
    entries: int


class Retention:
    """Removes runs together with their conversations."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def prune(self, store: Store, seconds: float) -> tuple[Pruned, list[str]]:
        """Return what was removed, and the ids of the memories among it."""
        await self._index(store)
        [(before,)] = await self._pool.select("SELECT {now} - ?", seconds)
        runs = await self._prune_runs(before)
        if entries := await self._prune_cycles(store, before):
            runs += await self._prune_runs(before)  # that were inside those cycles
        memories = await self._prune_memories(before)
        return Pruned(runs, len(memories), entries), memories

    async def _prune_cycles(self, store: Store, before: float) -> int:
        """Remove what the runs' checkpoints have made needless, with its events."""

        def remove(
            db: Connection, name: str, created: float, ranges: Sequence[tuple[int, int]]
        ) -> int:
            sql = "SELECT number FROM loopwright_runs WHERE id = ? AND created = ?"
            count = 0
            for (run,) in db.execute(sql, (name, created)).fetchall():
                self._let_inner_runs_go(db, run, name, ranges)
                for after, through in ranges:
                    count += db.execute(
                        "DELETE FROM loopwright_entries "
                        "WHERE run = ? AND position > ? AND position <= ?",
                        (run, after, through),
                    ).rowcount
                # The last row stays, for it says where positions go on.
                db.execute(
                    "DELETE FROM loopwright_events WHERE run = ? AND created < ? "
                    "AND position < (SELECT max(position) FROM loopwright_events WHERE run = ?)",
                    (run, before, run),
                )
            return count

        with_checkpoint = (
            "SELECT id, created FROM loopwright_runs r WHERE created < ? AND EXISTS (SELECT 1 FROM "
            f"loopwright_entries WHERE run = r.number AND {self._pool.database.same_key})"
        )
        removed = 0
        for name, created in await self._pool.select(with_checkpoint, before, LATEST):
            if ranges := await prunable(store, unescape(name), before):
                work = partial(remove, name=name, created=created, ranges=ranges)
                removed += await self._pool.write(work)
        return removed

    def _let_inner_runs_go(
        self, db: Connection, outer: int, name: str, ranges: Sequence[tuple[int, int]]
    ) -> None:
        """Untie from a run the ended runs of the steps in these ranges, so that they are pruned."""
        entry = f"FROM loopwright_entries WHERE run = ? AND {self._pool.database.same_key}"
        inner = f"SELECT number, id FROM loopwright_runs r WHERE inside = ? AND {_ENDED}"
        for number, inner_name in db.execute(inner, (name,)).fetchall():
            for (body,) in db.execute(f"SELECT body {entry}", (number, HEADER)).fetchall():
                step = load(unescape(inner_name), HEADER, body).get("inside_at", "")
                found = db.execute(f"SELECT position {entry}", (outer, step)).fetchall()
                if any(after < at <= through for (at,) in found for after, through in ranges):
                    sql = "UPDATE loopwright_runs SET inside = NULL WHERE number = ?"
                    db.execute(sql, (number,))

    async def _prune_runs(self, before: float) -> int:
        sql = f"SELECT number, id FROM loopwright_runs r WHERE number > ? AND {_IS_OLD}"

        def remove(db: Connection, rows: list[Any]) -> int:
            count = 0
            for number, name in rows:
                # It may have been resumed or answered since.
                again = f"{sql} AND number = ?"
                if (run := lock(db, name)) and db.execute(
                    again, (0, before, before, number)
                ).fetchall():
                    remove_run(db, run.info)
                    count += 1
            return count

        # A run inside another has a higher number, so it is looked at after that one has gone.
        removed = after = 0
        page = f"{sql} ORDER BY number LIMIT {_BATCH}"
        while rows := await self._pool.select(page, after, before, before):
            count = await self._pool.write(partial(remove, rows=rows))
            removed += count
            after = rows[0][0] if count else rows[-1][0]
        return removed

    async def _prune_memories(self, before: float) -> list[str]:
        def remove(db: Connection, names: list[str]) -> list[str]:
            removed = []
            for name in names:
                sql = "SELECT 1 FROM loopwright_memories WHERE id = ? AND updated <= ? {lock}"
                if db.execute(sql, (name, before)).fetchall() and not _runs_of(db, unescape(name)):
                    try:
                        remove_memory(db, unescape(name))
                    except OwnershipError:  # a call has just taken it up
                        continue
                    removed.append(unescape(name))
            return removed

        rows = await self._pool.select(
            "SELECT id FROM loopwright_memories WHERE updated <= ?", before
        )
        removed: list[str] = []
        for start in range(0, len(rows), _BATCH):
            names = [name for (name,) in rows[start : start + _BATCH]]
            removed += await self._pool.write(partial(remove, names=names))
        # A run may have been given a memory to which nothing was ever written.
        unused = (
            "DELETE FROM loopwright_memory_tags AS t "
            "WHERE NOT EXISTS (SELECT 1 FROM loopwright_memories WHERE id = t.name) "
            "AND NOT EXISTS (SELECT 1 FROM loopwright_memory_runs r WHERE r.memory = t.memory)"
        )
        await self._pool.write(lambda db: db.execute(unused).rowcount)
        return removed

    async def empty_aborted(self, run_id: str) -> None:
        """Empty what the guards of an aborted run have left. A live owner does so itself."""
        entries = "loopwright_entries"
        same_key = f"run = ? AND {self._pool.database.same_key}"

        def work(db: Connection) -> None:
            run = lock(db, escape(run_id))
            if run is None or run.info.status != "aborted":
                return
            number = run.info.position
            found = db.execute(f"SELECT body FROM {entries} WHERE {same_key}", (number, HEADER))
            header = next((load(run_id, HEADER, body) for (body,) in found.fetchall()), {})
            if "guards" not in header or "emptied" in header:
                return
            run.refuse_if_owned()
            sql = f"SELECT position, key, body FROM {entries} WHERE run = ? ORDER BY position"
            rows = [Row(*row) for row in db.execute(sql, (number,)).fetchall()]
            if not (unchecked := UncheckedText(run_id, header, rows)):
                return
            for key, entry in unchecked.replacements(is_aborted=True).items():
                body = dump(entry)
                sql = f"UPDATE {entries} SET body = ?, checksum = ? WHERE {same_key}"
                db.execute(sql, (body, checksum(key, body), number, key))
            empty_copies(db, number, dump(unchecked.copies()))

        with suppress(OwnershipError):
            await self._pool.write(work)

    async def erase_memory(self, store: Store, memory_id: str) -> bool:
        await index_old_runs(self._pool)
        name = escape(memory_id)
        if await self._pool.select(f"{_UNINDEXED_MEMORIES} AND id = ?", name):
            await self._index_memory(store, memory_id)

        def work(db: Connection) -> bool:
            sql = "SELECT 1 FROM loopwright_memories WHERE id = ?"
            exists = bool(db.execute(sql, (name,)).fetchall())
            runs = lock_all(db, _runs_of(db, memory_id))
            _remove_all(db, runs, [memory_id])
            return exists or bool(runs)

        return await self._pool.write(work)

    async def erase_tagged(self, store: Store, tags: Mapping[str, str]) -> tuple[bool, list[str]]:
        """Return whether there was anything to remove, and the ids of the memories among it."""
        await self._index(store)
        digests = [digest(*pair) for pair in tags.items()]
        runs_with_tag = (
            "SELECT id FROM loopwright_tags JOIN loopwright_runs ON number = run WHERE digest = ?"
        )
        memories_with_tag = "SELECT name FROM loopwright_memory_tags WHERE digest = ?"

        def work(db: Connection) -> tuple[bool, list[str]]:
            def with_all_tags(sql: str) -> set[str]:
                found = db.execute(" INTERSECT ".join([sql] * len(digests)), digests).fetchall()
                return {name for (name,) in found}

            memories = sorted(map(unescape, with_all_tags(memories_with_tag)))
            names = with_all_tags(runs_with_tag)
            # The other turns of those conversations go too, unless they are tagged as another's.
            for memory_id in memories:
                for run in lock_all(db, _runs_of(db, memory_id), with_inner=False):
                    if all(run.info.tags.get(name, value) == value for name, value in tags.items()):
                        names.add(escape(run.info.run_id))
            runs = lock_all(db, names)
            _remove_all(db, runs, memories)
            return bool(runs or memories), memories

        return await self._pool.write(work)

    async def _index(self, store: Store) -> None:
        await index_old_runs(self._pool)
        for (name,) in await self._pool.select(_UNINDEXED_MEMORIES):
            await self._index_memory(store, unescape(name))

    async def _index_memory(self, store: Store, memory_id: str) -> None:
        """Link a memory of an earlier release to the runs that added to it. It ages from now."""
        log = StoredLog(store, memory_id)
        await log.load()
        entries = log.contents.transcript
        run_ids = {entry.run_id for entry in entries if entry.run_id}

        def work(db: Connection) -> None:
            for run in lock_all(db, map(escape, run_ids), with_inner=False):
                link_memory(db, run.info.position, memory_id)
            sql = (
                "UPDATE loopwright_memories SET indexed = 1, updated = coalesce(updated, {now}) "
                "WHERE id = ?"
            )
            db.execute(sql, (escape(memory_id),))

        await self._pool.write(work)


_UNINDEXED_MEMORIES = "SELECT id FROM loopwright_memories WHERE indexed = 0"


def _runs_of(db: Connection, memory_id: str) -> list[str]:
    sql = (
        "SELECT id FROM loopwright_memory_runs JOIN loopwright_runs ON number = run "
        "WHERE memory = ?"
    )
    return [name for (name,) in db.execute(sql, (digest(memory_id),)).fetchall()]


def _remove_all(db: Connection, runs: Sequence[LockedRun], memories: Sequence[str]) -> None:
    """Remove all of these or, if one is in use, none."""
    for run in runs:
        run.refuse_if_owned()
    for memory_id in memories:
        refuse_if_in_use(db, memory_id)
    for memory_id in memories:
        remove_memory(db, memory_id)
    for run in runs:
        remove_run(db, run.info)
