"""The events that every watched call and cycle sends."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any

from ...kernel.call import Call
from ...kernel.scope import Handler
from ...values.events import CallFinished, CallStarted, CycleFinished, Event
from ...values.history import CycleRecord
from .channels import CHANNELS


def _thawed(kind: type[Event]) -> Any:
    """Return a subclass whose instances take assignments, until they are given the class `kind`.

    A frozen dataclass's constructor costs as much as a plain step, and every call has two events.
    """
    members = {name: getattr(object, name) for name in ("__init__", "__setattr__", "__delattr__")}
    return type(kind.__name__, (kind,), {"__slots__": (), **members})


_Started = _thawed(CallStarted)
_Finished = _thawed(CallFinished)
_CycleFinished = _thawed(CycleFinished)


def announcing(proceed: Handler) -> Handler:
    """The layer that sends `CallStarted` and `CallFinished`."""

    def run(call: Call) -> Awaitable[Any]:
        call.on_end += (_announce_end,)
        event = _Started()
        span = call.span
        parent = call.parent
        event.name = call.result.name
        event.message = None if call.traits.hides_message else call.message
        event.kind = span.kind
        event.parent_id = None if parent is None else parent.id
        event.label = span.label
        event.total = call.total
        event.shape = span.shape
        event.role = span.role
        event.parent_shape = None if parent is None else parent.span.shape
        event.run_id = call.result.run_id
        event.memory_id = getattr(call.options.get("memory"), "id", None) if call.options else None
        _send(call, event, CallStarted)
        return proceed(call)

    return run


def _announce_end(call: Call) -> None:
    event = _Finished()
    result = call.result
    event.name = result.name
    event.result = None if call.span.interrupted else result
    event.error = result.error
    event.usage = result.usage
    event.duration = result.duration
    _send(call, event, CallFinished)


def announce_cycle(call: Call, record: CycleRecord) -> None:
    """Send `CycleFinished`, without waiting for slow readers."""
    event = _CycleFinished()
    event.number = record.number
    event.draft = record.draft
    event.feedback = record.feedback
    event.score = record.score
    event.changes = record.changes
    _send(call, event, CycleFinished)


def _send(call: Call, event: Any, kind: type[Event]) -> None:
    event.path = call.path
    event.call_id = call.id
    event.position = 0
    event.replayed = call.recorder is not None and call.recorder.replaying
    event.__class__ = kind
    for channel in call.scope.get(CHANNELS, ()):
        channel.put(event)
