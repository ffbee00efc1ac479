"""Sending a call's events to whoever listens."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Protocol

import anyio

from ...kernel.call import Call
from ...kernel.deadlines import BUDGET_DEADLINES, budget_deadline
from ...kernel.scope import Handler, Key, Scoped
from .listeners import Listener

if TYPE_CHECKING:
    from ...values.events import Event


class Channel(Protocol):
    """Somewhere that events go."""

    @property
    def wants_text(self) -> bool:
        """Whether requests should stream for it."""

    @property
    def is_full(self) -> bool:
        """Whether `room` would wait."""

    def put(self, event: Event) -> None:
        """Take an event without waiting."""

    async def room(self) -> None:
        """Wait until the reader has caught up enough for the run to go on."""


CHANNELS: Key[tuple[Channel, ...]] = Key(())


def add_channel(call: Call, channel: Channel) -> None:
    CHANNELS.set(call, (*CHANNELS.of(call), channel))


def filter_events(lane: Scoped, change: Callable[[Event], Event | None]) -> None:
    """Give the lane's listeners each event as `change` leaves it, and stream no text for them."""
    if channels := CHANNELS.of(lane):
        CHANNELS.set(lane, tuple(_Filtered(channel, change) for channel in channels))


class _Filtered:
    wants_text = False

    def __init__(self, channel: Channel, change: Callable[[Event], Event | None]) -> None:
        self._channel = channel
        self._change = change

    @property
    def is_full(self) -> bool:
        return self._channel.is_full

    def put(self, event: Event) -> None:
        if (changed := self._change(event)) is not None:
            self._channel.put(changed)

    async def room(self) -> None:
        await self._channel.room()


def wants_text(call: Call) -> bool:
    """Whether anyone listens for a model's text as it is written."""
    return any(channel.wants_text for channel in CHANNELS.of(call))


def takes_text(call: Call) -> bool:
    """Whether anyone takes a model's text, if only in one piece, as a store does."""
    return any(each.wants_text or getattr(each, "keeps_text", False) for each in CHANNELS.of(call))


def post(call: Call, kind: Callable[..., Event], /, **fields: Any) -> None:
    """Send an event without waiting for slow readers. For use while being cancelled."""
    _post(call, kind, fields)


def _post(call: Call, kind: Callable[..., Event], fields: dict[str, Any]) -> None:
    if channels := call.scope.get(CHANNELS):
        fields.setdefault("replayed", call.replaying)
        fields["path"] = call.path
        fields["call_id"] = call.id
        event = kind(**fields)
        for channel in channels:
            channel.put(event)


async def publish(call: Call, kind: Callable[..., Event], /, **fields: Any) -> None:
    """Send an event, if anyone listens, and wait for slow readers."""
    _post(call, kind, fields)
    for channel in call.scope.get(CHANNELS, ()):
        if channel.is_full:
            await room(call)
            break


async def room(call: Call) -> None:
    """Wait for slow readers, but no longer than the call's budgets have seconds."""
    for channel in CHANNELS.of(call):
        if channel.is_full:
            if not BUDGET_DEADLINES.of(call):
                await channel.room()
            else:
                with anyio.CancelScope(deadline=budget_deadline(call)):
                    await channel.room()


def hurry(call: Call) -> None:
    """Tell listeners that a deadline has passed, so that a stalled one cannot hold up the end."""
    for channel in CHANNELS.of(call):
        if isinstance(channel, Listener):
            channel.hurry()


def backpressure(proceed: Handler) -> Handler:
    """The layer that holds a call back until slow readers have caught up.

    A flow that may set a deadline is let through, so that its parts wait under that deadline.
    """

    async def wait_first(call: Call) -> Any:
        await room(call)
        return await proceed(call)

    def run(call: Call) -> Awaitable[Any]:
        for channel in call.scope.get(CHANNELS, ()):
            if channel.is_full and not (call.traits.keeps_time or call.traits.wraps):
                return wait_first(call)
        return proceed(call)

    return run
