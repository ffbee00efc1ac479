"""Children that wait for their turn in a replay, while one of them looks out for a standstill."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import anyio

from ..kernel.call import Call
from .idle import Activity

if TYPE_CHECKING:
    from .record import CallRecord

_FIRST_LOOK = 0.002  # seconds, which double while nothing moves
_LAST_LOOK = 0.1


@dataclass(slots=True)
class _Waiter:
    task: object
    woken: anyio.Event = field(default_factory=anyio.Event)
    is_over: bool = False


class Waiters:
    """`look` is told, now and then, for how many seconds nothing has moved, or else 0."""

    def __init__(self, record: CallRecord, look: Callable[[float], Awaitable[None]]) -> None:
        self._record = record
        self._look = look
        self._waiting: dict[Call, _Waiter] = {}
        self._lookout: _Waiter | None = None  # if all looked, a thousand would take quadratic time
        self._has_moved = False

    def __contains__(self, call: Call) -> bool:
        return call in self._waiting

    def tasks(self) -> set[object]:
        return {waiter.task for waiter in self._waiting.values()}

    def note_progress(self) -> None:
        self._has_moved = True

    def wake(self, call: Call) -> None:
        waiter = self._waiting.pop(call)
        waiter.is_over = True
        waiter.woken.set()
        self._has_moved = True

    async def wait(self, call: Call) -> None:
        """Wait for `wake`. Raises if the run is refused meanwhile."""
        journal = self._record.journal
        journal.check()
        waiter = self._waiting[call] = _Waiter(journal.current_task())
        activity = Activity(call, self._record.activity)  # or the run could pause without it
        self._has_moved = True
        try:
            while not waiter.is_over:
                if self._lookout is None:
                    self._lookout = waiter
                    await self._look_out(waiter)
                else:
                    await waiter.woken.wait()
                    waiter.woken = anyio.Event()
                journal.check()
        finally:
            activity.leave()
            self._waiting.pop(call, None)
            if self._lookout is waiter:
                self._lookout = None
            if self._lookout is None and self._waiting:
                next(reversed(self._waiting.values())).woken.set()

    async def _look_out(self, waiter: _Waiter) -> None:
        delay = _FIRST_LOOK
        still_since = anyio.current_time()
        while not waiter.is_over:
            self._has_moved = False
            with anyio.move_on_after(delay):
                await waiter.woken.wait()
            if waiter.is_over:
                return
            waiter.woken = anyio.Event()
            self._record.journal.check()
            began = anyio.current_time()
            if self._has_moved:
                still_since = began
            seconds = began - still_since
            await self._look(seconds)
            # A look takes in every task, so it must leave time for the work.
            delay = max(min(_FIRST_LOOK + seconds, _LAST_LOOK), anyio.current_time() - began)
