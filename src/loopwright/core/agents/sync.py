"""Running an agent from synchronous code."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Coroutine
from concurrent import futures
from contextlib import suppress
from contextvars import Context, copy_context
from threading import Thread
from typing import Any, TypeVar

from ..kernel.call import CURRENT
from ..runtime.background import TEMPORARY_LOOP
from ..runtime.tasks import in_event_loop, scheduler
from ..runtime.threads import BRIDGE
from ..values.errors import ConfigError

T = TypeVar("T")


def run_from_sync(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run async work from wherever synchronous code may be."""
    call = CURRENT.get()
    bridge = BRIDGE.get()
    on_loop = in_event_loop()
    if not on_loop and bridge is not None and (bridge.abandoned or not bridge.closed):
        bridge.leave_pool()
        return bridge.run(work)
    if call is not None and not call.done:
        harm = "block the event loop of its flow" if on_loop else "escape its flow's limits"
        raise ConfigError(
            f"call_sync() in {call.path!r} would {harm}. Use `await agent.call(message)` in an "
            "async step, or make the function a plain step of its own."
        )
    return _beside_running_loop(work) if on_loop else _on_new_loop(work, _fresh_context())


def _fresh_context() -> Context:
    context = copy_context()
    context.run(CURRENT.set, None)  # a parent would be on another event loop
    context.run(TEMPORARY_LOOP.set, True)
    if sniffio := sys.modules.get("sniffio"):
        context.run(sniffio.current_async_library_cvar.set, None)
    return context


def _on_new_loop(work: Callable[[], Coroutine[Any, Any, T]], context: Context) -> T:
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(work(), context=context)


def _beside_running_loop(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run the work in another thread, because a notebook's loop is busy running the cell."""
    outcome: futures.Future[T] = futures.Future()
    cancel: futures.Future[Callable[[], object]] = futures.Future()

    async def main() -> T:
        if not cancel.set_running_or_notify_cancel():
            raise asyncio.CancelledError
        task = asyncio.current_task()
        schedule = scheduler()
        assert task is not None
        cancel.set_result(lambda: schedule(task.cancel))
        return await work()

    def run(context: Context) -> None:
        try:
            outcome.set_result(_on_new_loop(main, context))
        except BaseException as error:
            outcome.set_exception(error)

    thread = Thread(target=run, args=(_fresh_context(),), name="loopwright call_sync")
    try:
        thread.start()  # the work can be well under way before this returns
        while not outcome.done():
            futures.wait([outcome], 0.1)  # a signal just before an endless wait would not end it
    except BaseException as interrupt:  # the user interrupted the cell
        if cancel.cancel():  # the work has not begun, and now never will
            raise
        with suppress(RuntimeError):
            cancel.result()()
        thread.join()
        raise interrupt from outcome.exception()
    thread.join()
    return outcome.result()
