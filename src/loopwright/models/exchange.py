"""One request on its way to one model, and the shape of the wrappers around it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from ..core.values.usage import Usage
from .base import ModelBase
from .protocol import Reply, Request

if TYPE_CHECKING:
    from ..core.kernel.call import Call
    from ..core.values.events import Event


@dataclass(slots=True, eq=False, repr=False)
class Exchange:
    """A `request` of `call` to `model`. Each attempt has an exchange of its own.

    `request.settings` already includes the model's. `streamed` holds the pieces that have arrived,
    by the event that carried them. `reply` and `usage` are set once the request has been made;
    `usage` however it ended.
    """

    call: Call
    model: ModelBase
    request: Request
    streamed: dict[type[Event], list[str]] = field(default_factory=dict)
    reply: Reply | None = None
    usage: Usage | None = None
    reserved: Usage | None = None  # the most that it can use, if a budget has reserved that
    timed_out: bool = False
    # What earlier attempts found out about the output limit that a budget sends:
    outgrown: int = 0  # the reply needs more than this
    server_maximum: int | None = None  # the server writes no more than this

    def next_attempt(self) -> Exchange:
        """Return the exchange for another attempt at the same request."""
        return Exchange(
            self.call,
            self.model,
            self.request,
            outgrown=self.outgrown,
            server_maximum=self.server_maximum,
        )


Handler: TypeAlias = Callable[[Exchange], Awaitable[Reply]]
# A wrapper is given the handler inside it, which it may await once, again or not at all.
Wrapper: TypeAlias = Callable[[Handler, Exchange], Awaitable[Reply]]
