"""Running a request on the background event loop, for a caller on any other.

There litellm's slow first uses stall no caller, litellm works for callers on trio, and connections
outlive the callers' loops.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent import futures
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar

from ..core.runtime.background import at_exit, start_in_background
from ..core.runtime.tasks import Future
from .protocol import Reply, Request

T = TypeVar("T")
Piece = TypeVar("Piece")
# A piece of the reply, the reader's receipt for it, and what follows. None is the end.
_Delivery: TypeAlias = "tuple[Any, Future[None], Future[_Delivery]] | None"

_LISTENERS = ("on_text", "on_reasoning", "on_arguments")

inside: ContextVar[bool] = ContextVar("loopwright_background", default=False)
_thread_jobs: ContextVar[_ThreadJobs | None] = ContextVar("loopwright_thread_jobs", default=None)


async def run(
    work: Callable[[Callable[[Piece], Awaitable[None]]], Awaitable[T]],
    on_piece: Callable[[Piece], Awaitable[None]] | None = None,
) -> T:
    """Run `work` on the background loop, passing each piece that it emits to `on_piece` here.

    Cancelling cancels the work, and waits until it has cleaned up.
    """
    incoming: Future[_Delivery] = Future()
    outgoing = incoming

    async def emit(piece: Piece) -> None:
        nonlocal outgoing
        receipt: Future[None] = Future()
        current = outgoing
        outgoing = Future()
        current.resolve((piece, receipt, outgoing))
        await receipt.wait()

    async def perform() -> T:
        _watch_threads(asyncio.get_running_loop())
        inside.set(True)
        _thread_jobs.set(jobs := _ThreadJobs())
        try:
            return await work(emit)
        finally:
            jobs.close()

    task = start_in_background(perform)
    task.then(lambda: outgoing.resolve(None))
    async with task.stopped_on_error():
        while delivery := await incoming.get():
            piece, receipt, incoming = delivery
            if on_piece:
                await on_piece(piece)
            receipt.resolve(None)
    return task.value()


async def complete(attempt: Callable[[Request], Awaitable[Reply]], request: Request) -> Reply:
    """Make an attempt on the background loop, with the request's listeners called here."""

    def work(emit: Callable[[Callable[[], Awaitable[None]]], Awaitable[None]]) -> Awaitable[Reply]:
        def here(listener: Callable[..., Awaitable[None]] | None) -> Any:
            return listener and (lambda *piece: emit(partial(listener, *piece)))

        listeners = {name: here(getattr(request, name)) for name in _LISTENERS}
        return attempt(replace(request, **listeners))

    return await run(work, lambda call_listener: call_listener())


def close_at_exit(close: Callable[[], Awaitable[None]]) -> None:
    """Have `close` awaited on the background loop, as our requests are, when the process exits."""

    async def close_inside() -> None:
        inside.set(True)
        await close()

    at_exit(close_inside)


class _ThreadJobs:
    """What one request gave to worker threads.

    litellm builds a request's coroutine in a thread. If the request is cancelled meanwhile, nobody
    awaits that coroutine, and Python prints a warning unless it is closed.
    """

    def __init__(self) -> None:
        self.futures: list[futures.Future[Any]] | None = []

    def close(self) -> None:
        futures = self.futures or []
        self.futures = None
        for future in futures:
            future.add_done_callback(self._close_unstarted)

    @staticmethod
    def _close_unstarted(future: futures.Future[Any]) -> None:
        made = None if future.cancelled() or future.exception() else future.result()
        if inspect.iscoroutine(made) and inspect.getcoroutinestate(made) == inspect.CORO_CREATED:
            made.close()


class _Executor(futures.ThreadPoolExecutor):
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        future = super().submit(fn, *args, **kwargs)
        jobs = _thread_jobs.get()
        if jobs is not None and jobs.futures is not None:
            jobs.futures.append(future)
        return future


@cache
def _watch_threads(loop: asyncio.AbstractEventLoop) -> None:
    loop.set_default_executor(_Executor(thread_name_prefix="loopwright-background"))
