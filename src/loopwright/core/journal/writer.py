"""Writing entries in batches that no cancellation reaches.

With one of our stores, a write is a job for one of its pool's threads, whose end is a callback on
the event loop. With any other, or ours with `append` replaced, it is a task that awaits `append`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from functools import partial
from time import perf_counter, process_time
from types import MethodType
from typing import Protocol

import anyio

from ..runtime.doorbell import frequent_scheduler
from ..runtime.tasks import Flag, Running, Task, flag_class, pace
from ..values.errors import OwnershipError, StoreError
from .store import Lease, Store

HEARTBEAT = 1.0  # seconds
FOLLOWED_DELAY = 0.05  # seconds for which events wait while someone follows the run
BUSY = 0.2  # the share of a core from which this process may itself be what holds up a store
_CPU_READINGS = 0.01  # seconds for which quick writes share one, since each is a system call
Batch = Sequence[tuple[str, str]]  # keys and bodies


class EventSource(Protocol):
    def take(self, *, at_once: bool, is_last: bool = False) -> tuple[str, str] | None:
        """Return the notice of the events that wait, if it is time for one."""

    def hurry(self) -> None:
        """Have the events that wait go with the next write."""


class ThreadedStore:
    """The base of stores that write on threads of their own, so that a write needs no task."""

    def _begin_append(self, lease: Lease, entries: Batch) -> Running[bool]:
        raise NotImplementedError

    async def append(self, lease: Lease, entries: Batch) -> bool:
        return await self._begin_append(lease, entries).finish()


def _begin_append(store: Store, lease: Lease, entries: Batch) -> Running[bool]:
    append = store.append
    # Only if nobody has replaced it. A proxy for the method has the same `__func__`.
    if type(append) is MethodType and append.__func__ is ThreadedStore.append:
        owner: ThreadedStore = append.__self__  # type: ignore[assignment]
        return owner._begin_append(lease, entries)
    return Task(lambda: append(lease, entries), Context())


class BatchWriter:
    """Writes in batches, keeps the lease alive, and reports an abort or a failure to `on_end`.

    One write is under way at a time, so that an older body never lands on a newer one. It belongs
    to no step, because a cancelled step must not take its siblings' entries with it. A task that
    did the writing would serve, but it doubles the turns of the event loop that each step takes.
    """

    def __init__(
        self, store: Store, lease: Lease, on_end: Callable[[Exception | None], object]
    ) -> None:
        self.after_beat: Callable[[], Awaitable[None]] | None = None
        self.events: EventSource | None = None
        self.is_followed = False
        self.error: Exception | None = None
        self.is_overdue = False  # a deadline has passed, and the store has not answered since
        self._store = store
        self._lease = lease
        self._on_end = on_end
        self._unsent: list[tuple[str, str]] = []  # events that no write has been seen to store
        self._timer: Task[None] | None = None
        self._queue: dict[str, str] = {}
        self._new_flag = flag_class()
        self._schedule = frequent_scheduler()
        self._write: Running[bool] | None = None  # the one under way
        self._began = self._cpu_began = self._cpu_due = 0.0
        self._is_heartbeat = False
        self._written = self._new_flag()  # set when that write ends
        self._next: Flag | None = None  # for the write after it, if someone has asked for one
        self._closed = False
        self._heart = Task(self._beat, Context())  # a timer on each wait would cost more

    def put(self, key: str, body: str) -> None:
        """Queue an entry. It is written at the next flush, or within a second."""
        self._queue[key] = body

    def put_last(self, key: str, body: str) -> None:
        """Like `put`, but behind all that is queued, even if this key is among it."""
        self._queue.pop(key, None)
        self._queue[key] = body

    def write_soon(self) -> None:
        """See to it that the events which wait are written shortly."""
        if not self._closed and (self._timer is None or self._timer.done):
            self._timer = Task(self._write_after_delay, Context())

    async def _write_after_delay(self) -> None:
        await anyio.sleep(FOLLOWED_DELAY)
        self._request_if_open()

    def hurry(self) -> None:
        """Write at once what is queued, because a deadline has passed."""
        self.is_overdue = True
        self._request_if_open()

    def has_stalled(self, seconds: float) -> bool:
        """Say whether the write under way has gone unanswered that long, in an idle process."""
        waited = perf_counter() - self._began
        computed = process_time() - self._cpu_began
        return self._write is not None and waited >= seconds and computed < waited * BUSY

    async def flush(self) -> None:
        """Wait until all that is queued is stored. Cancelling the wait does not stop the write."""
        if self.error is None:
            if self._closed:
                raise StoreError(
                    f"Run {self._lease.run_id!r} has ended, but one of its steps is still at work. "
                    "Await every task that a step starts before the step returns."
                )
            await self._request().wait()
            pace.due = perf_counter() + 0.001  # other tasks have just had their turn
        if self.error is not None:
            raise self.error

    async def close(self) -> None:
        """Write what is left. Cancelling this gives up the write."""
        self._heart.cancel()
        events, self.events, self.is_followed = self.events, None, False
        if self._timer is not None:
            self._timer.cancel()
        try:
            self._queue = dict(self._unsent) | self._queue
            if events and (notice := events.take(at_once=True, is_last=True)):
                self.put(*notice)
            while self.error is None and (self._queue or self._write):
                await (self._request() if self._queue else self._written).wait()
        finally:
            self._closed = True
            try:
                if (write := self._write) is not None:
                    self._end(self._given_up())
                    await write.stop()
            finally:
                await self._heart.wait_shielded()
                if self._timer is not None:
                    await self._timer.wait_shielded()

    async def _beat(self) -> None:
        while True:
            await anyio.sleep(HEARTBEAT)
            self._request_if_open()  # a sleep that has just ended does not notice `close`
            if self.after_beat is not None:
                await self._written.wait()
                await self.after_beat()

    def _request_if_open(self) -> None:
        if self.error is None and not self._closed:
            self._request()

    def _request(self) -> Flag:
        """Have the queue written as soon as may be, and return the flag that says it has been."""
        if self._write is None:
            self._begin(self._new_flag())
            return self._written
        if self._next is None:
            self._next = self._new_flag()
        return self._next

    def _begin(self, written: Flag) -> None:
        batch, self._queue = self._queue, {}
        self._written = written
        self._is_heartbeat = not batch
        self._began = perf_counter()
        if self._began >= self._cpu_due:
            self._cpu_began = process_time()
            self._cpu_due = self._began + _CPU_READINGS
        try:
            if self.events and (notice := self.events.take(at_once=self.is_followed or not batch)):
                self._unsent.append(notice)
            self._write = _begin_append(self._store, self._lease, [*batch.items(), *self._unsent])
        except Exception as error:
            self._fail(error)
        else:
            self._write.then(partial(self._schedule, self._take_outcome))

    def _take_outcome(self) -> None:
        if (write := self._write) is None:  # it was given up
            return
        if (error := write.error) is None:
            self._unsent.clear()
            if write.value():
                self._on_end(None)
            self._end(None)
        elif isinstance(error, Exception):
            self._fail(error)
        else:
            self._end(self._given_up())

    def _fail(self, error: Exception) -> None:
        if self._is_heartbeat and not isinstance(error, OwnershipError):  # the next makes up
            self._end(None)
        else:
            self._on_end(error)
            self._end(error)

    def _end(self, error: Exception | None) -> None:
        following, self._next, self._write = self._next, None, None
        self.error = error
        self.is_overdue = False
        self._written.set()
        if following is not None:
            if error is None:
                self._begin(following)
            else:
                following.set()

    def _given_up(self) -> StoreError:
        return StoreError(f"A write of run {self._lease.run_id!r} was given up.")
