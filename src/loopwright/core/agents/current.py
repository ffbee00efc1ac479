"""The call in progress, as steps, hooks and tools see it."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial, wraps
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from ..journal.basics import CLIENT
from ..journal.lines import LINE
from ..journal.record import record_of
from ..kernel.call import CURRENT, Call
from ..kernel.idempotency import idempotency_key
from ..layers import events
from ..layers.events.channels import CHANNELS, post, publish, room
from ..runtime.tasks import Droppable, in_event_loop
from ..runtime.threads import BRIDGE, Bridge, insist_on_finishing
from ..values import checks
from ..values.errors import BudgetExceeded, ConfigError, LoopwrightError, holder_depth
from ..values.snapshot import fingerprint
from ..workspace import files_of
from . import features
from .loop_tree import loops_round, with_children
from .options import CONTEXT

if TYPE_CHECKING:
    from pathlib import Path

P = ParamSpec("P")
T = TypeVar("T")


class CallInfo:
    """What `current_call()` gives."""

    def __init__(self, call: Call) -> None:
        self._call = call

    @property
    def path(self) -> str:
        """The call's place in the call tree, such as `refine/cycle 3/writer`."""
        return self._call.path

    @property
    def context(self) -> Any:
        """The `context=` of the nearest call that was given one."""
        return CONTEXT.of(self._call)

    @property
    def client(self) -> features.Client:
        """The call's `client=`, or else an empty one."""
        return CLIENT.of(self._call) or features.Client()

    @property
    def workspace(self) -> Path:
        """The folder to work in: that of `workspace=`, or in a parallel branch its own copy."""
        files = files_of(self._call)
        if files is None:
            raise ConfigError(
                f'{self.path!r} works on files, and the call has no folder. Pass workspace="repo".'
            )
        insist_on_finishing()  # an abandoned thread could write after the rollback
        return files.path()

    @property
    def key(self) -> str:
        """An idempotency key: the same after a resume, and in every attempt of a `Retry`."""
        return idempotency_key(self._call)

    @property
    def replaying(self) -> bool:
        """Whether this code is running again, over work that the journal already has."""
        return self._call.replaying

    def emit(self, data: Any) -> Awaitable[None]:
        """Send an `Emitted` event. In async code, await it to wait for a slow reader."""
        call = self._call
        if CHANNELS.of(call):
            bridge = BRIDGE.get()
            if bridge is None or in_event_loop():
                post(call, events.Emitted, data=data)
            else:
                bridge.run(lambda: publish(call, events.Emitted, data=data))
        return Droppable(partial(room, call))

    def bind(self, function: Callable[P, T]) -> Callable[P, T]:
        """Return a plain function that is part of this call in whatever thread it runs.

        The agents that it calls with `call_sync` are then this call's children, under its
        budgets, permissions, listeners and store. Wait for it before the step returns.
        """
        checks.function("bind's argument", function)
        if iscoroutinefunction(function):
            raise ConfigError(
                "bind is for a plain function that runs in a thread of your own. An async "
                "function is part of the call already: await it, or start it as a task."
            )
        bridge = _bridge_for(self._call) if in_event_loop() else BRIDGE.get()
        if bridge is None:
            raise ConfigError("Call bind in the step itself, and give its result to the thread.")
        context = copy_context()
        process = os.getpid()
        context.run(CURRENT.set, self._call)
        context.run(BRIDGE.set, bridge)
        record = record_of(self._call)
        binding = None if record is None else record.keys.tasks.start_line("bind")

        @wraps(function)
        def bound(*args: P.args, **kwargs: P.kwargs) -> T:
            if os.getpid() != process:  # a forked child cannot reach the call's event loop
                return function(*args, **kwargs)
            own = context.copy()
            if binding is None:
                return own.run(function, *args, **kwargs)
            # Any thread may take any item, so a journal knows this call by its arguments.
            line = binding.for_arguments(fingerprint([args, kwargs])[:16])
            own.run(LINE.set, line)
            try:
                return own.run(function, *args, **kwargs)
            finally:
                line.has_returned = True

        return bound

    def shared(self, kind: type[T], *, under: BudgetExceeded | None = None) -> list[T]:
        """Return what the flows round this call share of this class, the innermost first.

        A loop shares its `Rounds`. With `under`, only the flows that this spent budget binds are
        asked.
        """
        depth = 0 if under is None else holder_depth(under)
        found: list[object] = []
        for call, child in with_children(self._call):
            if call.depth >= depth:
                found += [*loops_round(call, child), call.local]
        return [each for each in found if each is not None and isinstance(each, kind)]

    def __repr__(self) -> str:
        return f"CallInfo(path={self.path!r})"


def _bridge_for(call: Call) -> Bridge:
    """Return a way from the application's threads to this event loop, until the call ends."""
    bridge = Bridge(in_pool=False)

    def close(call: Call) -> None:
        bridge.abandoned = call.span.interrupted
        bridge.cancel()

    if call.done:
        close(call)
    else:
        call.on_end += (close,)
    return bridge


def current_call() -> CallInfo:
    """Return the call in progress. Raises `LoopwrightError` outside a step, hook or tool."""
    call = CURRENT.get()
    if call is None:
        raise LoopwrightError(
            "No call is in progress. current_call() works inside a step, hook or tool, while an "
            "agent's call() runs it."
        )
    return CallInfo(call)
