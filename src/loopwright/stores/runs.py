"""The runs and their tags: who owns each, and how they are listed and removed."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any, get_args

import anyio

from ..core.journal.store import Lease, RunInfo, RunStatus, Signals, due_before, status_before
from ..core.runtime.background import start_in_background
from ..core.values.errors import OwnershipError, RunAbortedError, UnknownRunError
from ..core.values.times import moment_at
from ..core.values.usage import NOTHING_SPENT, Usage
from .database import Connection
from .encoding import decoding, digest, escape, unescape
from .owner import Owner
from .pool import Job, Pool, wait_briefly
from .schema import TABLES_OF_A_RUN

INFO = "id, flow, status, created, updated, tags, number, due, spent"
_RELEASE_WAITS = (0.1, 0.5, 1, 2, 5, 10, *[30] * 120)  # seconds; an hour in all
_STATUSES = {status: status for status in get_args(RunStatus)}


@dataclass(frozen=True, slots=True)
class SQLLease(Lease):
    """A lease as these stores issue it.

    Writes are fenced by `holder`, which unlike an epoch never recurs when a run id is reused.
    """

    holder: str = field(repr=False)
    signals: list[Signals] = field(repr=False, compare=False)  # one item, which appends replace

    @staticmethod
    def of(lease: Lease) -> SQLLease:
        if not isinstance(lease, SQLLease):
            raise ended(lease)
        return lease

    @property
    def fence(self) -> tuple[int, str]:
        """The `number` and `owner` that the run's row has while this claim lasts."""
        return self.before.position, self.holder


@dataclass(frozen=True, slots=True)
class LockedRun:
    """A run's row, which nobody else can change until the transaction ends."""

    info: RunInfo
    claims: int
    holder: str | None
    seconds_left: float
    signals: Signals
    taken: int

    def refuse_if_owned(self) -> None:
        if self.holder is None:
            return
        with decoding(f"The owner of run {self.info.run_id!r}"):
            owner = Owner.parse(self.holder)
            is_alive = owner.is_alive(lease_is_fresh=self.seconds_left > 0)
        if is_alive:
            raise OwnershipError(
                f"Run {self.info.run_id!r} is in use by process {owner.pid} on {owner.host!r}. "
                "Wait for it to stop, or abort the run. If that process has died, its lease runs "
                f"out in {max(self.seconds_left, 0):.0f} s."
            )


class Runs:
    """The tables `loopwright_runs` and `loopwright_tags`."""

    def __init__(self, pool: Pool, lease: float) -> None:
        self._pool = pool
        self._lease = lease

    async def claim(
        self, run_id: str, flow: str | None, force: bool, if_due: bool = False
    ) -> SQLLease:
        name = escape(run_id)
        flow_name = None if flow is None else escape(flow)
        owner = Owner.new()
        holder = owner.text()
        claim: SQLLease | None = None

        def work(db: Connection) -> SQLLease:
            nonlocal claim
            if (found := lock(db, name)) is None and flow_name is not None:
                db.execute(
                    "INSERT INTO loopwright_runs (id, flow, status, created, updated, claimed, "
                    "indexed) VALUES (?, ?, 'pending', {now}, {now}, 0, 1) ON CONFLICT DO NOTHING",
                    (name, flow_name),
                )
                found = lock(db, name)
            if found is None:
                raise self.unknown(run_id)
            if claim is not None and found.holder == holder:
                return claim
            if found.info.status == "aborted":
                raise aborted(run_id)
            if not force:
                found.refuse_if_owned()
            if if_due and not _is_due(db, found.info):
                raise OwnershipError(f"Run {run_id!r} is no longer due: another has resumed it.")
            db.execute(
                "UPDATE loopwright_runs SET claimed = claimed + 1, owner = ?, "
                "expires = {now} + ?, due = NULL, "
                "status = CASE status WHEN 'finished' THEN status ELSE 'running' END, "
                "updated = {now} WHERE number = ?",
                (holder, self._lease, found.info.position),
            )
            if found.info.status == "running":  # what its owner had started has no outcome
                db.execute(
                    "UPDATE loopwright_questions SET state = 'open' "
                    "WHERE run = ? AND state = 'started'",
                    (found.info.position,),
                )
            claim = SQLLease(run_id, found.claims + 1, found.info, holder, [found.signals])
            return claim

        def undo() -> Job[None] | None:
            if job.error is not None:
                return None
            before = job.value().before
            return self._start_release(job.value(), status_before(before), due_before(before))

        job = self._pool.submit(work, transaction=True)
        try:
            return await job.finish()
        except BaseException:  # if it was cancelled too late, nobody else can release the run
            owner.retire()
            if not job.done:
                job.then(undo)
            elif releasing := undo():
                await wait_briefly(releasing)
            raise

    async def release(self, claim: SQLLease, status: RunStatus, due: datetime | None) -> None:
        job = self._start_release(claim, status, due)
        again = partial(self._release_later, claim, status, due, self._pool.closings)
        job.then(lambda: _has_failed(job) and start_in_background(again))
        try:
            await job.get()  # a cancellation leaves it queued
        finally:
            Owner.parse(claim.holder).retire()

    async def _release_later(
        self, claim: SQLLease, status: RunStatus, due: datetime | None, closings: int
    ) -> None:
        """Go on trying a release that failed, so that the run shows how it ended."""
        for wait in _RELEASE_WAITS:
            await anyio.sleep(wait)
            if self._pool.closings != closings:
                return
            await (job := self._start_release(claim, status, due)).wait()
            if not _has_failed(job):
                return

    def _start_release(self, claim: SQLLease, status: RunStatus, due: datetime | None) -> Job[None]:
        tried = False
        # What is due already must be so by the database's clock too, which may be behind ours.
        is_due = due is not None and due <= datetime.now(UTC)
        new_due, when = ("{now}", []) if is_due else ("?", [due and due.timestamp()])
        if status == "paused":  # an answer may have come since it decided to pause
            new_due = f"COALESCE(due, {new_due})"

        def work(db: Connection) -> None:
            nonlocal tried
            changed = db.execute(
                "UPDATE loopwright_runs SET owner = NULL, expires = NULL, updated = {now}, "
                "status = CASE status WHEN 'aborted' THEN status ELSE ? END, "
                f"followed = 0, due = {new_due} WHERE number = ? AND owner = ?",
                (status, *when, *claim.fence),
            ).rowcount
            if not (changed or tried):
                raise ended(claim)
            tried = True

        return self._pool.submit(work, transaction=True)

    async def abort(self, run_id: str) -> list[str]:
        """Abort a run and the unfinished runs inside it, which nothing else would resume.

        Returns its id, and then theirs.
        """
        name = escape(run_id)

        def work(db: Connection) -> list[str]:
            runs = [run.info for run in lock_all(db, [name])]
            if not runs or runs[0].run_id != run_id:
                raise self.unknown(run_id)
            # Aborting a finished run is too late to stop anything inside it.
            ending = runs[:1] if runs[0].status == "finished" else runs
            for run in ending:
                db.execute(
                    "UPDATE loopwright_runs SET status = 'aborted', due = NULL, updated = {now} "
                    "WHERE number = ? AND status NOT IN ('finished', 'aborted')",
                    (run.position,),
                )
                db.execute(
                    "UPDATE loopwright_questions SET state = 'withdrawn' "
                    "WHERE run = ? AND state IN ('open', 'answered')",
                    (run.position,),
                )
            return [run_id, *(run.run_id for run in ending[1:] if run.status != "finished")]

        return await self._pool.write(work)

    async def ping(self, run_id: str) -> None:
        name = escape(run_id)

        def work(db: Connection) -> None:
            if (found := lock(db, name)) is None:
                raise self.unknown(run_id)
            sql = "UPDATE loopwright_runs SET pings = pings + 1 WHERE number = ?"
            db.execute(sql, (found.info.position,))

        await self._pool.write(work)

    async def tag(self, claim: SQLLease, tags: Mapping[str, str]) -> None:
        def work(db: Connection) -> None:
            info = lock_own(db, claim).info
            merged = {**info.tags, **tags}
            _untag(db, info)
            for pair in merged.items():
                sql = "INSERT INTO loopwright_tags (digest, run) VALUES (?, ?)"
                db.execute(sql, (digest(*pair), info.position))
            sql = "UPDATE loopwright_runs SET tags = ? WHERE number = ?"
            db.execute(sql, (json.dumps(merged), info.position))
            tag_memories(db, info.position, merged)

        await self._pool.write(work)

    async def delete(self, run_id: str) -> None:
        name = escape(run_id)
        tried = False

        def work(db: Connection) -> None:
            nonlocal tried
            if found := lock(db, name):
                found.refuse_if_owned()
                tried = True
                remove_run(db, found.info)
            elif not tried:
                raise self.unknown(run_id)

        await self._pool.write(work)

    def unknown(self, run_id: str) -> UnknownRunError:
        return UnknownRunError(
            f"There is no run {run_id!r} in {self._pool.database.name}. "
            "`await store.runs()` lists those that there are."
        )


def _has_failed(release: Job[None]) -> bool:
    return release.error is not None and not isinstance(release.error, OwnershipError)


def lock(db: Connection, name: str) -> LockedRun | None:
    """Read the run with this escaped id, and lock its row."""
    rows = db.execute(
        f"SELECT {INFO}, claimed, owner, expires - {{now}}, sent, pings, taken "
        "FROM loopwright_runs WHERE id = ? {lock}",
        (name,),
    ).fetchall()
    if not rows:
        return None
    *info, claims, holder, left, sent, pings, taken = rows[0]
    with decoding("The row of a run"):
        signals = Signals(int(sent), int(pings))
        return LockedRun(info_of(info), int(claims), holder, left or 0, signals, int(taken))


def lock_all(db: Connection, names: Iterable[str], *, with_inner: bool = True) -> list[LockedRun]:
    """Lock those of the runs that exist, and the runs inside them."""
    found: dict[str, LockedRun | None] = {}
    waiting = sorted(names, reverse=True)
    while waiting:
        if (name := waiting.pop()) not in found:
            found[name] = lock(db, name)
            if with_inner:
                sql = "SELECT id FROM loopwright_runs WHERE inside = ?"
                waiting += [inner for (inner,) in db.execute(sql, (name,)).fetchall()]
    return list(filter(None, found.values()))


def _is_due(db: Connection, info: RunInfo) -> bool:
    """Say whether a run that has no live owner was killed, or is due by the database's clock."""
    if info.status in ("running", "finished"):
        return info.status == "running"
    sql = "SELECT 1 FROM loopwright_runs WHERE number = ? AND due <= {now}"
    return bool(db.execute(sql, (info.position,)).fetchall())


def lock_own(db: Connection, claim: SQLLease) -> LockedRun:
    """Lock a run's row, or raise `OwnershipError` if the claim has ended."""
    found = lock(db, escape(claim.run_id))
    if found is None or found.holder != claim.holder:
        raise ended(claim)
    return found


def refuse_if_superseded(db: Connection, lease: Lease) -> None:
    """Lock a run's row, or raise `OwnershipError` if it has been claimed again or deleted."""
    sql = "SELECT claimed, created FROM loopwright_runs WHERE id = ? {lock}"
    for claims, created in db.execute(sql, (escape(lease.run_id),)).fetchall():
        # The time tells it from a later run that has been given the same id.
        if (claims, datetime.fromtimestamp(created, UTC)) == (lease.epoch, lease.before.created):
            return
    raise ended(lease)


def aborted(run_id: str) -> RunAbortedError:
    return RunAbortedError(f"Run {run_id!r} was aborted. Start again with a new run id.")


def ended(lease: Lease) -> OwnershipError:
    return OwnershipError(
        f"This process no longer owns run {lease.run_id!r}, so its write was refused. The run was "
        "taken over, released or deleted."
    )


def tag_memories(db: Connection, run: int, tags: Mapping[str, str]) -> None:
    """Give a run's tags to the memories that it uses, so that they can be found without it."""
    for pair in tags.items():
        db.execute(
            "INSERT INTO loopwright_memory_tags (digest, memory, name) SELECT ?, memory, name "
            "FROM loopwright_memory_runs WHERE run = ? ON CONFLICT DO NOTHING",
            (digest(*pair), run),
        )


def remove_run(db: Connection, info: RunInfo) -> None:
    _untag(db, info)
    for table in TABLES_OF_A_RUN:
        db.execute(f"DELETE FROM {table} WHERE run = ?", (info.position,))
    db.execute("DELETE FROM loopwright_runs WHERE number = ?", (info.position,))
    db.drop_old_copies()


def _untag(db: Connection, info: RunInfo) -> None:
    for pair in info.tags.items():
        sql = "DELETE FROM loopwright_tags WHERE digest = ? AND run = ?"
        db.execute(sql, (digest(*pair), info.position))


def info_of(row: Sequence[Any]) -> RunInfo:
    run_id, flow, status, created, updated, tags, number, due, spent = row
    with decoding("The row of a run"):
        return RunInfo(
            unescape(run_id),
            unescape(flow),
            _STATUSES[status],
            datetime.fromtimestamp(created, UTC),
            datetime.fromtimestamp(updated, UTC),
            dict(json.loads(tags)),
            number,
            moment_at(due),
            NOTHING_SPENT if spent is None else Usage(*json.loads(spent)),
        )
