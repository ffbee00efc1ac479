"""Plain functions in worker threads, and their way back to the event loop."""

from __future__ import annotations

import os
import sys
from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from concurrent import futures
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from threading import Lock, Thread, get_ident
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import anyio.to_thread

from .semaphore import Semaphore
from .tasks import Future, Task, TaskStopped, current_task, scheduler, uninterrupted

T = TypeVar("T")

MAX_THREADS = 128
EXIT_WAITER = "loopwright-abandoned"  # the name of a thread that holds up Python's exit
_pool = Semaphore(MAX_THREADS)
BRIDGE: ContextVar[Bridge | None] = ContextVar("loopwright.bridge", default=None)
_ERRAND: ContextVar[Errand | None] = ContextVar("loopwright.errand", default=None)


class Errand(NamedTuple):
    """Work that a thread has handed to the event loop, and waits for.

    Attributes:
        task: The one that does the work.
        frame: Where the thread stands meanwhile.
        for_task: The one that waits for the thread in turn, unless the thread is the user's own.
    """

    task: object
    frame: FrameType
    for_task: object


def errand_of(task: object) -> Errand | None:
    """Return what the current task does for a thread, if that is why it was started."""
    errand = _ERRAND.get()
    return errand if errand is not None and errand.task is task else None


class Bridge:
    """Runs async work on the event loop for one worker thread, and owns the tasks that do it."""

    def __init__(self, *, in_pool: bool = True) -> None:
        self._schedule = scheduler()
        self._task = current_task()
        self._tasks: set[Task[None]] = set()
        self._has_left = Lock()
        if not in_pool:  # the thread is the application's
            self._has_left.acquire()
        self.abandoned = False
        self.closed = False
        self.thread: int | None = None
        self.must_finish = False

    def leave_pool(self) -> None:
        """Give up this thread's place. One that waits for a child must, lest it starve it."""
        if self._has_left.acquire(blocking=False):
            _pool.release()

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` on the loop and wait for it. Raises `TaskStopped` once cancelled."""
        outcome: futures.Future[T] = futures.Future()
        context = copy_context()
        frame = sys._getframe(1)
        for_task = self._task if self.thread == get_ident() else None

        async def perform() -> None:
            _ERRAND.set(Errand(current_task(), frame, for_task))
            try:
                outcome.set_result(await work())
            except Exception as error:
                outcome.set_exception(error)

        def start() -> None:
            if self.closed:
                outcome.set_exception(TaskStopped())
                return
            task = Task(perform, context)
            self._tasks.add(task)
            task.then(lambda: finish(task))

        def finish(task: Task[None]) -> None:
            self._tasks.discard(task)
            if not outcome.done():
                outcome.set_exception(task.error or TaskStopped())

        if self.closed:
            raise TaskStopped
        try:
            self._schedule(start)
        except RuntimeError:  # the loop has closed
            raise TaskStopped from None
        return outcome.result()

    def cancel(self) -> None:
        """Take no more work, and cancel what is running."""
        self.closed = True
        self.leave_pool()
        for task in list(self._tasks):
            task.cancel()

    async def close(self) -> None:
        self.cancel()
        while self._tasks:
            await next(iter(self._tasks)).wait_shielded()


class PlainCall(Bridge):
    """One call of a plain function, whose thread may outlast the wait for it."""

    def __init__(self) -> None:
        super().__init__()
        self.at_work = Lock()
        self.returned: list[Any] = []  # trio refuses a bare coroutine, which a lambda may return
        self.ended: Future[None] = Future()

    def abandon(self) -> bool:
        """Let it start no agent, nor itself if it has not yet. Say whether it is at work."""
        self.abandoned = True
        self.cancel()
        return self.at_work.locked()


def _start_afresh() -> None:
    """A forked child has none of its parent's threads, and no way back to their event loop."""
    global _pool
    _pool = Semaphore(MAX_THREADS)
    BRIDGE.set(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


def insist_on_finishing() -> None:
    """Have a cancellation wait for the plain function that calls this, rather than abandon it.

    Raises `TaskStopped` if it comes too late for that. In async code it does nothing.
    """
    bridge = BRIDGE.get()
    if bridge is None or bridge.thread != get_ident() or bridge.must_finish:
        return
    # Each side sets its own flag before it reads the other's, so at least one sees both.
    bridge.must_finish = True
    if bridge.abandoned:
        bridge.must_finish = False
        raise TaskStopped


async def in_own_thread(function: Callable[[], T], *, abandon_on_cancel: bool = False) -> T:
    """Run it under a limiter of its own. The application's may be full of threads that wait."""
    return await anyio.to_thread.run_sync(
        function, abandon_on_cancel=abandon_on_cancel, limiter=anyio.CapacityLimiter(1)
    )


async def in_thread(
    function: Callable[[], T],
    watching: Callable[[PlainCall], AbstractContextManager[object]] = nullcontext,
) -> T:
    """Run a plain function in a worker thread. A cancellation abandons it, unless it insists."""
    if (outer := BRIDGE.get()) is not None:
        outer.leave_pool()
    await _pool.acquire()
    bridge = PlainCall()
    at_work = bridge.at_work

    def run() -> None:
        BRIDGE.set(bridge)
        bridge.thread = get_ident()
        with at_work:
            try:
                if bridge.abandoned:
                    raise TaskStopped
                bridge.returned.append(function())
            finally:
                bridge.ended.resolve(None)

    def wait() -> None:
        with at_work:
            pass

    try:
        with watching(bridge):
            await in_own_thread(run, abandon_on_cancel=True)
        value: T = bridge.returned[0] if bridge.abandoned else bridge.returned.pop()
        return value
    except anyio.get_cancelled_exc_class() as cancellation:
        bridge.abandon()  # first, or it might wait for a child that nothing stops
        if bridge.must_finish:
            await uninterrupted(lambda: in_own_thread(at_work.acquire))
            raise
        if isinstance(cancellation, CancelledError) and at_work.locked():
            # From anyio 4.17 the worker is a daemon, which an exit would cut off halfway.
            with suppress(RuntimeError):  # a failed start must not replace the cancellation
                Thread(target=wait, name=EXIT_WAITER, daemon=False).start()
        raise
    finally:
        await bridge.close()
