"""Threads that each hold one database connection, so that no event loop ever waits on one."""

from __future__ import annotations

import atexit
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from queue import Empty, SimpleQueue
from threading import Condition, RLock, Thread, current_thread
from typing import Any, TypeVar
from weakref import WeakSet

import anyio

from ..core.runtime.tasks import Running, uninterrupted
from ..core.values.errors import LoopwrightError, StoreError
from .database import Connection, Database

T = TypeVar("T")

IDLE_SECONDS = 3.0  # longer than the gap between a live run's renewals
RETRY_SECONDS = 0.05
GRACE_SECONDS = 1.0  # for which a cancelled call waits for a statement under way
LARGEST_GROUP = 256

Bell = SimpleQueue[None]  # wakes one thread, at half the cost of a `Condition`


class Job(Running[T]):
    """Work for a connection.

    The work may refuse with a `LoopwrightError`, but only before it has written. It must bear being
    run again, because a connection can break between a commit and the news of it.

    A job that has the connection to itself first tries its `shortcut`, which needs no transaction.
    That gives the job's value, or `None` if it has written nothing.
    """

    __slots__ = ("_pool", "deadline", "shortcut", "started", "transaction", "work")

    def __init__(
        self,
        pool: Pool,
        work: Callable[[Connection], T],
        transaction: bool,
        shortcut: Callable[[Connection], T | None] | None,
        deadline: float,
    ) -> None:
        super().__init__()
        self._pool = pool
        self.work = work
        self.transaction = transaction
        self.shortcut = shortcut
        self.deadline = deadline
        self.started = False  # in the present attempt

    async def stop(self) -> None:
        """Withdraw the job, or wait for its commit.

        Only a database that hangs in mid-statement for `GRACE_SECONDS` is left to write later.
        """
        self._pool.withdraw(self)
        await wait_briefly(self)


class Pool:
    """Up to `size` connections, opened when there is work and closed when there is none."""

    def __init__(self, database: Database, size: int, timeout: float) -> None:
        self.database = database
        self._size = size
        self._timeout = timeout
        self.closings = 0
        self.reset()
        _pools.add(self)

    def reset(self) -> None:
        """Start with no threads and no jobs, as a forked child must."""
        self._lock = RLock()
        self._changed = Condition(self._lock)  # for forks
        self._jobs: deque[Job[Any]] = deque()
        self._threads: set[Thread] = set()  # those that still take jobs
        self._started: WeakSet[Thread] = WeakSet()  # also those that are closing their connection
        self._dismissed: set[Thread] = set()
        self._connected: set[Thread] = set()  # those that have a connection, or may open one
        self._suspended = False
        self._idle: dict[Bell, None] = {}  # of the threads that wait, and have not been woken

    async def write(self, work: Callable[[Connection], T]) -> T:
        """Do work in a transaction."""
        return await self.submit(work, transaction=True).finish()

    async def select(self, sql: str, *values: object) -> list[Any]:
        """Return the rows of one query."""
        job = self.submit(lambda db: list(db.execute(sql, values).fetchall()), transaction=False)
        return await job.finish()

    def submit(
        self,
        work: Callable[[Connection], T],
        *,
        transaction: bool,
        shortcut: Callable[[Connection], T | None] | None = None,
    ) -> Job[T]:
        job = Job(self, work, transaction, shortcut, time.monotonic() + self._timeout)
        with self._lock:
            if self._idle:
                self._idle.popitem()[0].put(None)
            elif len(self._threads) < self._size:
                thread = Thread(target=self._serve, name="loopwright-store", daemon=True)
                thread.start()
                self._threads.add(thread)
                self._started.add(thread)
            self._jobs.append(job)
        return job

    def _wake_all(self) -> None:
        while self._idle:
            self._idle.popitem()[0].put(None)

    def withdraw(self, job: Job[Any]) -> None:
        """Drop a job that has not started, and let one that has be tried no more."""
        with self._lock:
            job.deadline = 0
            if not (job.started or job.done):
                job.reject(StoreError("The call was cancelled."))

    def close(self, timeout: float | None = None) -> None:
        """Finish the waiting work and close every connection. More work opens them again."""
        with self._lock:
            self.closings += 1
            self._dismissed |= self._threads
            threads = list(self._started)
            self._wake_all()
        deadline = None if timeout is None else time.monotonic() + timeout
        for thread in threads:
            thread.join(None if deadline is None else max(0, deadline - time.monotonic()))

    def suspend(self) -> None:
        """Close every connection, and open none until `resume`. Jobs wait meanwhile."""
        with self._lock:
            self._suspended = True
            self._wake_all()
            self._changed.wait_for(lambda: not self._connected, self.database.fork_patience)

    def resume(self) -> None:
        with self._lock:
            self._suspended = False
            self._changed.notify_all()

    def _serve(self) -> None:
        me = current_thread()
        bell = Bell()
        connection = None
        while (group := self._wait_for_jobs(me, bell)) is not None:
            connection = self._attempt(connection, group) if group else self._hang_up(connection)
            del group  # an idle thread must not keep anyone's data alive
        self._hang_up(connection)

    def _hang_up(self, connection: Connection | None) -> Connection | None:
        _close(connection)
        with self._lock:
            self._connected.discard(current_thread())
            self._changed.notify_all()
        return None

    def _wait_for_jobs(self, me: Thread, bell: Bell) -> list[Job[Any]] | None:
        """Return the next jobs. An empty list means to disconnect, and `None` to end."""
        has_waited_enough = False
        while True:
            with self._lock:
                if self._jobs or self._suspended or me in self._dismissed or has_waited_enough:
                    self._idle.pop(bell, None)
                    return self._take(me)
                self._idle[bell] = None
            try:
                bell.get(timeout=IDLE_SECONDS)
            except Empty:
                has_waited_enough = True

    def _take(self, me: Thread) -> list[Job[Any]] | None:
        if self._suspended:
            if me not in self._connected:
                self._changed.wait_for(lambda: not self._suspended)
            return []
        if not self._jobs:
            self._threads.remove(me)
            self._dismissed.discard(me)
            return None
        self._connected.add(me)
        group = [self._jobs.popleft()]
        if self._jobs and group[0].transaction and self.database.groups_writes:
            while self._jobs and self._jobs[0].transaction and len(group) < LARGEST_GROUP:
                group.append(self._jobs.popleft())
        return group

    def _attempt(self, connection: Connection | None, group: list[Job[Any]]) -> Connection | None:
        """Settle or requeue each job, and return the connection if it is still good."""
        if group[0].done and all(job.done for job in group):  # withdrawn
            return connection
        try:
            connection = connection or self.database.connect()
            self._commit(connection, group)
            return connection
        except Exception as error:
            if self.database.is_transient(error):
                kept = self._after_transient(connection, error)
                self._retry(group, error)
                if kept is None:
                    time.sleep(RETRY_SECONDS)
                return kept
            _close(connection)
            if len(group) == 1 or connection is None:
                with self._lock:
                    self._fail(group, error)
                return None
        connection = None
        for job in group:  # one job's fault must not fail those that shared its transaction
            connection = self._attempt(connection, [job])
        return connection

    def _commit(self, connection: Connection, group: list[Job[Any]]) -> None:
        """Run the jobs, and tell nobody anything until the commit has succeeded."""
        if len(group) == 1 and self._take_shortcut(connection, group[0]):
            return
        transaction = group[0].transaction
        if transaction:
            connection.begin()
        with self._lock:
            group = [job for job in group if not job.done]
            for job in group:
                job.started = True
        outcomes: list[tuple[Callable[[Any], None], object]] = []
        for job in group:
            try:
                outcomes.append((job.resolve, job.work(connection)))
            except LoopwrightError as refusal:
                outcomes.append((job.reject, refusal.with_traceback(None)))
        if transaction:
            connection.execute("COMMIT")
        for settle, outcome in outcomes:
            settle(outcome)
        if transaction:
            connection.after_commit()

    def _take_shortcut(self, connection: Connection, job: Job[Any]) -> bool:
        with self._lock:
            if job.shortcut is None or job.done:
                return False
            job.started = True
        if (value := job.shortcut(connection)) is None:
            return False
        job.resolve(value)
        connection.after_commit()
        return True

    def _after_transient(
        self, connection: Connection | None, error: Exception
    ) -> Connection | None:
        if connection is not None and self.database.is_locked(error):
            with suppress(Exception):
                connection.rollback()
                return connection
        _close(connection)
        return None

    def _retry(self, group: list[Job[Any]], error: Exception) -> None:
        now = time.monotonic()
        with self._lock:
            for job in group:
                job.started = False
            waiting = [*self._jobs, *group]
            self._jobs = deque(job for job in waiting if job.deadline > now)
            self._fail([job for job in waiting if job.deadline <= now], error)
            self._wake_all()

    def _fail(self, jobs: list[Job[Any]], error: Exception) -> None:
        # The driver's error is not chained: it can hold a password.
        text = str(error) if isinstance(error, StoreError) else self.database.explain(error)
        for job in jobs:
            if not job.done:
                job.reject(StoreError(text))


async def wait_briefly(job: Job[Any]) -> None:
    """Give a job `GRACE_SECONDS` to end, even in a task that is cancelled."""

    async def wait() -> None:
        with anyio.move_on_after(GRACE_SECONDS):
            await job.wait()

    if not job.done:
        await uninterrupted(wait)


def _close(connection: Connection | None) -> None:
    if connection is not None:
        with suppress(Exception):
            connection.close()


class _Pools:
    """Every pool of this process, for its exit and its forks.

    A forked child inherits SQLite's record of the parent's file locks, but not the locks. So it
    would write without them, even on a new connection. Closing the connections before a fork is
    not enough, because another thread can open one at once: they must stay closed until it is over.
    """

    def __init__(self) -> None:
        self._pools: WeakSet[Pool] = WeakSet()
        self._lock = RLock()  # held through a fork

    def add(self, pool: Pool) -> None:
        with self._lock:
            self._pools.add(pool)

    def close(self) -> None:
        with self._lock:
            pools = list(self._pools)
        for pool in pools:
            pool.close(timeout=2)

    def before_fork(self) -> None:
        self._lock.acquire()
        for pool in self._pools:
            pool.suspend()

    def after_fork_in_parent(self) -> None:
        for pool in self._pools:
            pool.resume()
        self._lock.release()

    def after_fork_in_child(self) -> None:
        self._lock = RLock()
        for pool in self._pools:
            pool.reset()


# Python leaves a child that is forked during another thread's import waiting for that module for
# ever. So what a store's first use would import is imported now, before any thread can use one.
for _name in ("encodings.unicode_escape", "anyio._backends._asyncio", "decimal", "uuid"):
    with suppress(ImportError):
        import_module(_name)
for _name in (
    "journal.recorder",
    "layers.events.announcements",
    "agents.fanout",
    "agents.given_parameters",
    "agents.run",
):
    import_module(f"..core.{_name}", __package__)

_pools = _Pools()
atexit.register(_pools.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pools.before_fork,
        after_in_parent=_pools.after_fork_in_parent,
        after_in_child=_pools.after_fork_in_child,
    )
