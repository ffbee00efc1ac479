"""The few things that anyio leaves to each event loop: unowned tasks and waking across threads."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from threading import Lock, active_count, get_ident
from time import perf_counter, sleep
from types import FrameType
from typing import Any, Generic, Protocol, TypeVar

import anyio

T = TypeVar("T")
EVENT_LOOPS = ("asyncio", "anyio", "trio", "uvloop")  # their packages


def package_of(frame: FrameType) -> str:
    name: str = frame.f_globals.get("__name__", "")
    return name.partition(".")[0]


def running_trio() -> Any:
    """Return the trio module when it is running this task."""
    trio = sys.modules.get("trio")
    # It has no `lowlevel` yet while another thread imports it, as a model's SDK does.
    if trio is None or not hasattr(trio, "lowlevel"):
        return None
    return trio if trio.lowlevel.in_trio_task() else None


def in_event_loop() -> bool:
    """Say whether this thread is running asyncio or trio."""
    return asyncio._get_running_loop() is not None or running_trio() is not None


def current_task() -> object:
    """Return the running task, for comparison only."""
    trio = running_trio()
    return trio.lowlevel.current_task() if trio else asyncio.current_task()


def task_finder() -> Callable[[], object]:
    """Return a `current_task` for this event loop alone, which costs a third as much."""
    if trio := running_trio():
        return trio.lowlevel.current_task  # type: ignore[no-any-return]
    return partial(asyncio.current_task, asyncio.get_running_loop())


def has_ended(task: Any) -> bool:
    """Say whether a task that `current_task` gave has finished."""
    return task.done() if isinstance(task, asyncio.Future) else task.coro.cr_frame is None


def is_own_task(task: Any) -> bool:
    """Say whether a task that `current_task` gave is that of a `Task`."""
    coroutine = task.get_coro() if isinstance(task, asyncio.Task) else task.coro
    return getattr(coroutine, "cr_code", None) is Task._main.__code__


class _Pace:
    """The time at which a call must next yield, so that other tasks and cancellations get a turn.

    Yielding costs several steps' worth of time, so it happens about once a millisecond. The
    clock is shared: a thousand runs that all wait anyway then pay for almost no extra yields.

    Other threads need a turn too. Each yield lets go of the GIL, too briefly for one to take it,
    but so often that Python never forces a switch. Steps that never wait would starve a store.
    """

    __slots__ = ("_threads_due", "due")

    def __init__(self) -> None:
        self.due = self._threads_due = 0.0

    async def rest(self) -> None:
        if (now := perf_counter()) > self._threads_due and active_count() > 1:
            self._threads_due = now + sys.getswitchinterval()
            sleep(0.00002)
        self.due = perf_counter() + 0.001
        trio = running_trio()
        await (trio.lowlevel.checkpoint() if trio else asyncio.sleep(0))


pace = _Pace()


def scheduler() -> Callable[[Callable[[], object]], object]:
    """Return a function that any thread can call to run a callback on this event loop.

    It raises `RuntimeError` once the loop has closed.
    """
    trio = running_trio()
    if trio:
        return trio.lowlevel.current_trio_token().run_sync_soon  # type: ignore[no-any-return]
    return asyncio.get_running_loop().call_soon_threadsafe


class Flag(Protocol):
    """An event of the running loop's own, which costs a fraction of anyio's."""

    def set(self) -> object: ...

    def wait(self) -> Awaitable[object]: ...


class _AsyncioFlag:
    """Half the work of `asyncio.Event`. A cancelled waiter stays listed until the flag is set."""

    __slots__ = ("_loop", "_waiters")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiters: list[asyncio.Future[None]] | None = []  # `None` once it is set

    def set(self) -> None:
        for waiter in self._waiters or ():
            if not waiter.done():
                waiter.set_result(None)
        self._waiters = None

    def wait(self) -> Awaitable[None]:
        waiter = self._loop.create_future()
        if self._waiters is None:
            waiter.set_result(None)
        else:
            self._waiters.append(waiter)
        return waiter


def flag_class() -> Callable[[], Flag]:
    """Return what makes a `Flag` on this event loop."""
    trio = running_trio()
    return trio.Event if trio else partial(_AsyncioFlag, asyncio.get_running_loop())


class Future(Generic[T]):
    """An outcome that any thread can settle, once, and tasks of any event loop can wait for."""

    __slots__ = ("_error", "_lock", "_value", "_wakers", "done")
    _value: T

    def __init__(self) -> None:
        self.done = False
        self._error: BaseException | None = None
        self._lock = Lock()
        self._wakers: list[Callable[[], object]] = []

    def resolve(self, value: T) -> None:
        self._value = value
        self._settle()

    def reject(self, error: BaseException) -> None:
        self._error = error
        self._settle()

    def _settle(self) -> None:
        with self._lock:
            self.done = True
            wakers, self._wakers = self._wakers, []
        for wake in wakers:
            try:  # noqa: SIM105 - three calls fewer, in every stored step
                wake()
            except RuntimeError:  # the waiter's loop has closed
                pass

    def then(self, callback: Callable[[], object]) -> None:
        """Call `callback` once the future is settled, in the thread that settles it."""
        with self._lock:
            if not self.done:
                self._wakers.append(callback)
                return
        callback()

    @property
    def error(self) -> BaseException | None:
        return self._error

    def value(self) -> T:
        """Return the settled value, or raise the settled error."""
        if self._error is not None:
            raise self._error
        return self._value

    async def wait(self) -> None:
        """Wait until the future is settled. Cancelling the wait changes nothing else."""
        if self.done:
            return
        event = flag_class()()
        schedule = scheduler()
        home = get_ident()

        def wake() -> None:
            if get_ident() == home:
                event.set()
            else:
                schedule(event.set)

        with self._lock:
            if self.done:
                return
            self._wakers.append(wake)
        try:
            await event.wait()
        except BaseException:
            with self._lock, suppress(ValueError):
                self._wakers.remove(wake)
            raise

    async def wait_shielded(self) -> None:
        """Wait until the future is settled, whatever cancels this task meanwhile.

        `Task.cancel()` cuts through anyio's shields, so it is caught and raised afterwards.
        """
        if self.done:
            return
        cancelled = None
        with anyio.CancelScope(shield=True):
            while not self.done:
                try:
                    await self.wait()
                except asyncio.CancelledError as error:
                    cancelled = error
        if cancelled is not None:
            raise cancelled

    async def get(self) -> T:
        await self.wait()
        return self.value()


class Running(Future[T]):
    """The outcome of work that is under way, and that can be stopped."""

    __slots__ = ()

    async def stop(self) -> None:
        """Cancel the work and wait until it has cleaned up."""
        raise NotImplementedError

    async def finish(self) -> T:
        """Return the work's value. A cancellation stops the work too."""
        try:
            await self.wait()
        except GeneratorExit:  # a coroutine that is dropped cannot wait
            raise
        except BaseException:
            await self.stop()
            raise
        return self.value()


class Task(Running[T]):
    """A task outside the caller's cancel scopes. Whoever starts it must `wait_shielded` or `stop`.

    A task group cannot serve: one held open across a `yield` corrupts the consumer's scopes.
    """

    __slots__ = ("_cancelled", "_native", "_scope")

    def __init__(self, work: Callable[[], Awaitable[T]], context: Context | None = None) -> None:
        super().__init__()
        self._scope: anyio.CancelScope | None = None
        self._cancelled = False
        if trio := running_trio():
            context = copy_context() if context is None else context
            self._native = trio.lowlevel.spawn_system_task(self._main, work, context=context)
        else:
            self._native = asyncio.get_running_loop().create_task(self._main(work), context=context)
            self._native.add_done_callback(self._stopped)  # as when a shutdown cancels all tasks

    async def _main(self, work: Callable[[], Awaitable[T]]) -> None:
        try:
            with anyio.CancelScope() as self._scope:
                if not self._cancelled:
                    self.resolve(await work())
        except BaseException as error:
            self.reject(error)
        self._stopped(None)

    def _stopped(self, _: object) -> None:
        if not self.done:
            self.reject(TaskStopped())

    def cancel(self) -> None:
        """Cancel the work. Call it on the task's own event loop."""
        self._cancelled = True
        if self._scope is not None and not self.done:
            self._scope.cancel()

    async def stop(self) -> None:
        self.cancel()
        await self.wait_shielded()


class TaskStopped(BaseException):
    """The outcome of a `Task` that was cancelled. Like a cancellation, it is no `Exception`."""


class Droppable:
    """An awaitable that gives no warning when it is dropped, so plain code can call its maker."""

    def __init__(self, wait: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._wait = wait

    def __await__(self) -> Generator[Any, None, None]:
        return self._wait().__await__()


async def uninterrupted(work: Callable[[], Awaitable[T]]) -> T:
    """Run `work` to its end, and only then let a cancellation through."""
    task = Task(work)
    await task.wait_shielded()
    pace.due = 0.0  # so that the next step does not start ahead of a waiting cancellation
    return task.value()


class undoing_cancel_requests:
    """Keep the cancel scopes opened inside from making another task lose a `Task.cancel()`.

    On asyncio, a scope that is cancelled along with its parent leaves the parent to undo its
    cancel requests, even if the parent is another task's. That task's count then comes out too
    low, and anyio swallows a `Task.cancel()` that arrived at the same moment.
    """

    __slots__ = ("_scope",)

    def __enter__(self) -> None:
        self._scope = anyio.CancelScope().__enter__()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        scope = self._scope
        if kind is not None:
            scope.shield = True  # a scope that is cancelled by itself undoes them in its own task
            scope.cancel()
        scope.__exit__(None, None, None)  # told of no exception, it swallows none
