"""How events reach an `on_event` function."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from inspect import isawaitable
from typing import TYPE_CHECKING

import anyio

from ...kernel.call import CURRENT
from ...runtime.tasks import Task
from ...values.text import name_of
from ...values.warnings import warn

if TYPE_CHECKING:
    from ...values.events import Event

logger = logging.getLogger("loopwright")
_GRACE = 1.0  # seconds that a cancelled run gives an async listener to hear the end


class Listener:
    """Calls a function with each event, one at a time and in order.

    An async function runs in a task of its own, so that it also hears how a cancelled run ends.
    """

    def __init__(self, function: Callable[[Event], object]) -> None:
        self.wants_text = bool(getattr(function, "wants_text", True))
        self._function = function
        self._backlog: deque[Event] = deque()
        self._task: Task[None] | None = None
        self.is_full = False  # while that task runs
        self._closed = False
        self._warned = False
        self._is_late = False  # a deadline has passed, and it has not caught up since

    def put(self, event: Event) -> None:
        if self._closed:
            return
        if self._task is not None:
            self._backlog.append(event)
        elif (pending := self._tell(event)) is not None:
            context = copy_context()
            context.run(CURRENT.set, None)  # an agent that the listener calls is no part of the run
            task = Task(lambda: self._catch_up(pending), context)
            self._task = None if task.done else task  # an eager task may have finished already
            self.is_full = not task.done

    async def room(self) -> None:
        if self._task is not None:
            await self._task.wait()

    def hurry(self) -> None:
        self._is_late = self._task is not None

    async def close(self, is_cut_short: Callable[[], bool]) -> None:
        """Wait until it has heard everything, but not for long once the run was cut short."""
        self._closed = True
        if (task := self._task) is None:
            return
        try:
            while not (task.done or self._is_late or is_cut_short()):
                with anyio.move_on_after(0.05):
                    await task.wait()
        finally:
            try:
                with anyio.move_on_after(_GRACE, shield=True):
                    await task.wait()
            finally:
                await task.stop()

    def _tell(self, event: Event) -> Awaitable[object] | None:
        try:
            outcome = self._function(event)
        except Exception as error:
            self._report(error)
            return None
        return outcome if outcome is not None and isawaitable(outcome) else None

    async def _catch_up(self, pending: Awaitable[object] | None) -> None:
        try:
            while pending is not None or self._backlog:
                if pending is None:
                    pending = self._tell(self._backlog.popleft())
                    continue
                try:
                    await pending
                except Exception as error:
                    self._report(error)
                pending = None
        finally:
            self._task = None
            self.is_full = False
            self._is_late = False

    def _report(self, error: Exception) -> None:
        name = name_of(self._function)
        logger.exception("The on_event listener %s failed; the run goes on", name)
        if not self._warned:
            self._warned = True
            warn(
                f"The on_event listener {name} raised {type(error).__name__}, and the run goes on. "
                "Mend the listener: logging.basicConfig() shows its traceback."
            )
