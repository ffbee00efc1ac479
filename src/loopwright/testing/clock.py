"""An event loop whose clock skips every wait, so that deadlines and back-offs cost no time."""

from __future__ import annotations

import asyncio
import selectors
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from threading import Thread
from time import perf_counter
from typing import Any, TypeVar

import anyio

T = TypeVar("T")
_SHORT_WAIT = 0.05  # simulated seconds
_GRACE = 0.002  # real seconds


class Clock:
    """Simulated time. It also has the three methods of a trio clock."""

    def __init__(self) -> None:
        self.now = 0.0
        self._idle_since: float | None = None

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return self.now

    def deadline_to_sleep_time(self, deadline: float) -> float:
        """Skip to the idle loop's next timer, and return how long the loop should really wait.

        A long wait is skipped only after a moment, in which a worker thread can finish.
        """
        if deadline - self.now > _SHORT_WAIT:
            self._idle_since = self._idle_since or perf_counter()
            if deadline == float("inf") or perf_counter() - self._idle_since < _GRACE:
                return _GRACE
        self.now = max(self.now, deadline)
        self._idle_since = None
        return 0


def run_simulated(work: Callable[[Clock], Awaitable[T]], backend: str) -> T:
    """Run `work` in a thread of its own, because the caller's may have an event loop already."""
    clock = Clock()
    outcome = Future[T]()
    options = {"clock": clock} if backend == "trio" else {"loop_factory": lambda: _loop(clock)}

    def run() -> None:
        try:
            outcome.set_result(anyio.run(work, clock, backend=backend, backend_options=options))
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=run, name="loopwright check_flow", daemon=True).start()
    return outcome.result()


def _loop(clock: Clock) -> asyncio.AbstractEventLoop:
    class Selector(selectors.DefaultSelector):
        def select(self, timeout: float | None = None) -> Any:
            return super().select(timeout and clock.deadline_to_sleep_time(clock.now + timeout))

    class Loop(asyncio.SelectorEventLoop):
        def time(self) -> float:
            return clock.now

    return Loop(Selector())
