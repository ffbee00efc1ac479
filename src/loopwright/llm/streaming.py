"""What listeners hear of a request: a typed output as it grows, and nothing of a summary."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..core.kernel.call import Call
from ..core.layers import events
from ..core.layers.events.channels import add_channel, filter_events, post
from .output import OutputType

if TYPE_CHECKING:
    from ..core.values.events import Event

# Parsing all the text at every piece would take quadratic time. Waiting until it has grown by
# this share keeps the total at about 32 times its length.
_GROWTH = 1 + 1 / 32


@contextmanager
def announcing_output(call: Call, output: OutputType) -> Iterator[None]:
    """Send `PartialOutput` events for the text that `call` streams in this block."""
    scope = call.scope
    reader = _OutputReader(call, output)
    add_channel(call, reader)
    try:
        yield
    finally:
        call.scope = scope
    reader.announce()


def hide_text(call: Call) -> None:
    """Keep the text and the reasoning of the requests of `call` from its listeners."""
    filter_events(call, lambda event: event)  # a filter that drops nothing still stops the stream


class _OutputReader:
    wants_text = is_full = False

    def __init__(self, call: Call, output: OutputType) -> None:
        self._call = call
        self._output = output
        self._start_again()

    def _start_again(self) -> None:
        self._pieces: list[str] = []
        self._length = self._parsed = 0
        self._announced: object = ...

    def put(self, event: Event) -> None:
        if event.call_id != self._call.id:
            return
        if isinstance(event, events.RequestStarted):
            self._start_again()
        elif isinstance(event, events.TextDelta):
            self._pieces.append(event.text)
            self._length += len(event.text)
            if self._length >= self._parsed * _GROWTH:
                self.announce()

    def announce(self) -> None:
        self._pieces = ["".join(self._pieces)]
        self._parsed = self._length
        value = self._output.read_so_far(self._pieces[0])
        if value is not ... and value != self._announced:
            self._announced = value
            post(self._call, events.PartialOutput, output=value)

    async def room(self) -> None:
        pass
