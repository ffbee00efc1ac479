"""Ending a call from outside it: an abort, a pause or a lost lease."""

from __future__ import annotations

from collections.abc import Awaitable
from threading import get_ident
from typing import Any

import anyio.lowlevel

from ..kernel.call import CANCELLER, Call
from ..kernel.scope import Handler
from ..runtime.tasks import pace, scheduler
from ..values.errors import RunAbortedError
from ..values.stops import StoppedByAbort


class AbortController:
    """Cancels one call, which then returns its work so far or raises a chosen error."""

    def __init__(self, call: Call) -> None:
        self.depth = call.depth
        self._outer = controller_of(call)
        self._fired = False
        self._over = False
        self._error: Exception | None = None
        self._scope = anyio.CancelScope()
        self._schedule = scheduler()
        self._home = get_ident()

    @property
    def fired(self) -> bool:
        """Whether this call, or one above it, has been told to stop."""
        return self._fired or (self._outer is not None and self._outer.fired)

    @property
    def reason(self) -> StoppedByAbort | None:
        if self._fired:
            return StoppedByAbort() if self._error is None else None
        return self._outer.reason if self._outer else None

    def fire(self, error: Exception | None = None) -> None:
        """Abort the call, or make it raise `error`. Any thread may do so."""
        if not self._fired or error is None:  # an abort outranks a pause
            self._fired = True
            self._error = error
        if get_ident() == self._home:
            self._scope.cancel()
            pace.due = 0.0  # so that a replayed step, which passes no `halting`, meets it first
        else:
            self._schedule(self._scope.cancel)

    async def halt(self) -> None:
        """Let the cancellation arrive. A task that outlived the call is beyond it, and raises."""
        await anyio.lowlevel.checkpoint()
        if self._fired and self._over:
            raise RunAbortedError("The run that started this background task has been stopped.")
        if self._outer is not None:
            await self._outer.halt()

    def guarding(self, proceed: Handler) -> Handler:
        """The layer round the call that this controller can cancel."""

        async def run(call: Call) -> Any:
            try:
                with self._scope:
                    return await proceed(call)
            finally:
                self._over = True
            if self._error is not None:
                raise self._error
            call.interrupt(None)
            return call.result.output

        return run

    def halting(self, proceed: Handler) -> Handler:
        """The layer that lets no call start beneath a stopped one."""

        async def halt_first(call: Call) -> Any:
            await self.halt()
            return await proceed(call)

        def run(call: Call) -> Awaitable[Any]:
            return halt_first(call) if self.fired else proceed(call)

        return run


def controller_of(call: Call) -> AbortController | None:
    """Return the nearest controller that can cancel the call."""
    found = CANCELLER.of(call)
    return found if isinstance(found, AbortController) else None


def own_controller(call: Call) -> AbortController:
    """Return the controller of this very call, giving it one if it has none."""
    controller = controller_of(call)
    if controller is None or controller.depth != call.depth:
        CANCELLER.set(call, controller := AbortController(call))
    return controller


def is_aborted(call: Call) -> bool:
    controller = controller_of(call)
    return controller is not None and controller.reason is not None
