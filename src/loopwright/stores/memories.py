"""Memories: each a log of rows, and the lock that its callers take."""

from __future__ import annotations

import json
from collections.abc import Sequence

from ..core.journal.store import Lease, LogPage
from ..core.values.errors import OwnershipError
from .database import Connection
from .encoding import check_ascii, checksum, decoding, digest, escape, unescape, verified
from .owner import Owner
from .pool import Pool
from .runs import refuse_if_superseded, tag_memories

# One statement, so that the rows and the revision are of one moment.
_PAGE = """
SELECT generation, revision, CASE WHEN logged = 0 AND ? = 0 THEN whole END, position, body, checksum
FROM loopwright_memories LEFT JOIN (
    SELECT position, body, checksum FROM loopwright_log
    WHERE memory = ? AND position > ? ORDER BY position LIMIT ?
) AS page ON 1 = 1 WHERE id = ? ORDER BY position
"""


class Memories:
    """The tables `loopwright_memories` and `loopwright_log`."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def read(self, memory_id: str, after: int, limit: int) -> LogPage:
        values = after, digest(memory_id), after, limit, escape(memory_id)
        if not (found := await self._pool.select(_PAGE, *values)):
            return LogPage("", 0, None, [])
        what = f"The memory {memory_id!r}"
        (generation, revision, whole) = found[0][:3]
        rows = [(row[3], verified(what, *row[3:])) for row in found if row[3] is not None]
        with decoding(what):
            return LogPage(generation, int(revision), whole and unescape(whole), rows)

    async def append(
        self,
        memory_id: str,
        seen: LogPage,
        rows: Sequence[str],
        remove: Sequence[int],
        generation: str,
        lease: Lease | None,
    ) -> bool:
        name = escape(memory_id)
        key = digest(memory_id)
        tried = False  # the pool repeats work whose commit it did not hear of
        check_ascii("A row of a memory", *rows)
        revision = seen.revision + len(rows)

        def work(db: Connection) -> bool:
            nonlocal tried
            if lease is not None:
                refuse_if_superseded(db, lease)
            if not _advance(db, name, seen, revision, generation):
                sql = "SELECT 1 FROM loopwright_log WHERE memory = ? AND position = ? AND body = ?"
                return tried and all(
                    db.execute(sql, (key, position, body)).fetchall()
                    for position, body in enumerate(rows, seen.revision + 1)
                )
            tried = True
            if lease is not None:
                link_memory(db, lease.before.position, memory_id)
            for position in remove:
                sql = "DELETE FROM loopwright_log WHERE memory = ? AND position = ?"
                db.execute(sql, (key, position))
            if remove and lease is None:  # it is being cleared, and no run takes back a turn
                db.drop_old_copies()
            for position, body in enumerate(rows, seen.revision + 1):
                db.execute(
                    "INSERT INTO loopwright_log (memory, position, body, checksum) "
                    "VALUES (?, ?, ?, ?)",
                    (key, position, body, checksum(position, body)),
                )
            return True

        return await self._pool.write(work)

    async def is_copied(self, memory_id: str) -> bool:
        """Say whether journals may hold copies of the memory, as those of format 1 do."""
        sql = "SELECT 1 FROM loopwright_memories WHERE id = ? AND copied = 1"
        return bool(await self._pool.select(sql, escape(memory_id)))

    async def mark_uncopied(self, memory_id: str) -> None:
        sql = "UPDATE loopwright_memories SET copied = 0 WHERE id = ?"
        name = escape(memory_id)
        await self._pool.write(lambda db: db.execute(sql, (name,)).rowcount)


def link_memory(db: Connection, run: int, memory_id: str) -> None:
    """Note that a run uses a memory, which takes the run's tags."""
    key = digest(memory_id)
    name = escape(memory_id)
    sql = "INSERT INTO loopwright_memory_runs (memory, run, name) VALUES (?, ?, ?)"
    if db.execute(f"{sql} ON CONFLICT DO NOTHING", (key, run, name)).rowcount:
        [(tags,)] = db.execute("SELECT tags FROM loopwright_runs WHERE number = ?", (run,))
        with decoding("The row of a run"):
            tag_memories(db, run, json.loads(tags))


def refuse_if_in_use(db: Connection, memory_id: str) -> None:
    if _live_holder(db, digest(memory_id)) is not None:
        raise OwnershipError(
            f"A call is using the memory {memory_id!r}. Wait for it to end, or abort its run."
        )


def remove_memory(db: Connection, memory_id: str) -> None:
    """Delete a memory, or raise `OwnershipError` if a live caller has its lock."""
    refuse_if_in_use(db, memory_id)
    db.execute("DELETE FROM loopwright_memories WHERE id = ?", (escape(memory_id),))
    db.drop_old_copies()
    for table in "loopwright_log", "loopwright_memory_runs", "loopwright_memory_tags":
        db.execute(f"DELETE FROM {table} WHERE memory = ?", (digest(memory_id),))


def _advance(db: Connection, name: str, seen: LogPage, revision: int, generation: str) -> bool:
    """Move a memory on to this revision and generation, if it is still as `seen`."""
    values = (revision, generation, name)
    if seen.revision == 0:
        sql = (
            "INSERT INTO loopwright_memories (revision, generation, id, whole, logged, copied, "
            "indexed, updated) VALUES (?, ?, ?, '', 1, 0, 1, {now}) ON CONFLICT DO NOTHING"
        )
        return bool(db.execute(sql, values).rowcount)
    sql = (
        "UPDATE loopwright_memories SET revision = ?, generation = ?, whole = '', logged = 1, "
        "updated = {now} WHERE id = ? AND revision = ? AND generation = ?"
    )
    return bool(db.execute(sql, (*values, seen.revision, seen.generation)).rowcount)


class RowLock:
    """A `MemoryLock`: one caller's row in `loopwright_turns`.

    The lock is free once its holder is seen to be dead, or has not renewed it for `seconds`.
    """

    def __init__(self, pool: Pool, memory_id: str, seconds: float) -> None:
        self.seconds = seconds
        self._pool = pool
        self._key = digest(memory_id)
        self._owner: Owner | None = None

    async def acquire(self) -> bool:
        self._owner = self._owner or Owner.new()
        key = self._key
        holder = self._owner.text()

        def work(db: Connection) -> bool:
            if _live_holder(db, key) not in (None, holder):
                return False
            sql = (
                "INSERT INTO loopwright_turns (memory, owner, expires) VALUES (?, ?, {now} + ?) "
                "ON CONFLICT (memory) DO UPDATE SET expires = excluded.expires "
                "WHERE loopwright_turns.owner = excluded.owner"
            )
            return bool(db.execute(sql, (key, holder, self.seconds)).rowcount)

        return await self._pool.write(work)

    async def release(self) -> None:
        if (owner := self._owner) is None:
            return
        self._owner = None
        sql = "DELETE FROM loopwright_turns WHERE memory = ? AND owner = ?"
        values = self._key, owner.text()
        try:
            await self._pool.submit(
                lambda db: db.execute(sql, values).rowcount, transaction=True
            ).wait()
        finally:
            owner.retire()


def _live_holder(db: Connection, key: str) -> str | None:
    """Return who has a memory's lock. A dead holder's row is deleted."""
    sql = "SELECT owner, expires - {now} FROM loopwright_turns WHERE memory = ? {lock}"
    for holder, seconds_left in db.execute(sql, (key,)).fetchall():
        with decoding("The lock of a memory"):
            if seconds_left > 0 and Owner.parse(holder).is_alive(lease_is_fresh=True):
                return str(holder)
        db.execute("DELETE FROM loopwright_turns WHERE memory = ?", (key,))
    return None
