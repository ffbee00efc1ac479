"""Getting a reply from the model: its pieces, its timeout, and whether it is whole."""

from __future__ import annotations

import math
from collections.abc import Awaitable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import anyio

from ..core.layers import events
from ..core.layers.events.channels import CHANNELS, post, room, wants_text
from ..core.values.errors import ConfigError
from ..core.values.messages import Message
from ..core.values.usage import Usage
from . import estimate
from .errors import FilteredError, TruncatedReplyError, UnavailableError
from .exchange import Exchange, Handler
from .protocol import Reply, Request

if TYPE_CHECKING:
    from ..core.values.events import Event

# A server that ignores max_tokens may never stop. Text has about four characters to a token, so no
# honest reply comes near this bound. Some providers do not count reasoning against max_tokens.
_CHARACTERS_PER_TOKEN = 16
_SPARE_CHARACTERS = 10_000
_SPARE_REASONING = 1_000_000
_TIMEOUT_STEP = 0.01  # the share of its timeout by which a stream may wait longer


async def reject_incomplete(proceed: Handler, exchange: Exchange) -> Reply:
    """Raise a reply that was cut off or filtered as an error."""
    reply = await proceed(exchange)
    name = exchange.model.name
    if reply.finish == "length":
        assert reply.usage is not None
        raise TruncatedReplyError(
            f"The reply of {name} was truncated at {reply.usage.output_tokens:,} tokens. "
            "Raise the limit with settings={'max_tokens': ...}, or ask for less.",
            usage=reply.usage,
            reply=reply.message,
        )
    if reply.finish == "filtered":
        said = f" It said: {reply.message.text[:300]!r}." if reply.message.text else ""
        raise FilteredError(
            f"{name} refused, or its content filter stopped the reply.{said} "
            "Reword the request, or use another model.",
            usage=reply.usage,
        )
    return reply


async def receive(exchange: Exchange) -> Reply:
    """Make the request, streamed if someone listens. Cancelling hangs up."""
    model = exchange.model
    receiver = _Receiver(exchange)
    request = receiver.streamed_request() if wants_text(exchange.call) else exchange.request
    if model.timeout is None:
        return receiver.checked(await model.complete(request))
    with anyio.move_on_after(model.timeout) as receiver.timer:
        return receiver.checked(await model.complete(request))
    exchange.timed_out = True
    raise UnavailableError(
        f"{model.name} timed out: it sent nothing for {model.timeout:g} s. "
        "Try again later, or give the model a longer timeout=.",
        usage=Usage(estimated=True),
    )


class _Receiver:
    """Passes a reply's pieces to the listeners, and cuts off a reply that runs away."""

    def __init__(self, exchange: Exchange) -> None:
        self.timer: anyio.CancelScope | None = None
        self._exchange = exchange
        self._limit = limit = estimate.output_limit(exchange.request)
        self._bound = limit * _CHARACTERS_PER_TOKEN + _SPARE_CHARACTERS if limit else math.inf
        self._written = self._reasoned = 0  # characters

    def streamed_request(self) -> Request:
        return replace(
            self._exchange.request,
            on_text=self._on_text,
            on_reasoning=self._on_reasoning,
            on_arguments=self._on_arguments,
        )

    def checked(self, reply: object) -> Reply:
        """Return what the model returned, if it is a reply within the bound."""
        if not (isinstance(reply, Reply) and isinstance(reply.message, Message)):
            raise ConfigError(
                f"The complete() of model {self._exchange.model.name!r} must return "
                f"Reply(Message('assistant', text)), not {reply!r:.100}."
            )
        if self._limit:  # as for a stream, so that listening changes no outcome
            message = reply.message
            arguments = sum(len(each.malformed or str(each.args)) for each in message.tool_calls)
            if self._is_runaway(len(message.text) + arguments, len(message.reasoning)):
                raise self._cut_off(message.text, estimate.reply_tokens(message), reply.usage)
        return reply

    def _on_text(self, text: str) -> Awaitable[None]:
        self._written += len(text)
        return self._pass_on(events.TextDelta, text)

    def _on_reasoning(self, text: str) -> Awaitable[None]:
        self._reasoned += len(text)
        return self._pass_on(events.ReasoningDelta, text)

    def _on_arguments(self, id: str, name: str, text: str) -> Awaitable[None]:
        self._written += len(text)
        return self._pass_on(events.ToolArgumentsDelta, text, id=id, name=name)

    async def _pass_on(self, event: type[Event], text: str, **fields: Any) -> None:
        exchange = self._exchange
        timer = self.timer
        if text:  # an empty piece is only a sign of life
            exchange.streamed.setdefault(event, []).append(text)
            if self._is_runaway(self._written, self._reasoned):
                written = "".join(exchange.streamed.get(events.TextDelta, ()))
                raise self._cut_off(written, estimate.pieces_tokens(exchange.streamed.values()))
            post(exchange.call, event, text=text, **fields)
            if any(channel.is_full for channel in CHANNELS.of(exchange.call)):
                if timer:  # the time that a slow reader takes is not the provider's
                    timer.deadline = math.inf
                await room(exchange.call)
        if timer and (timeout := exchange.model.timeout):
            # Moving a deadline costs more than reading a piece, so it moves in steps.
            earliest = anyio.current_time() + timeout
            if not earliest <= timer.deadline < math.inf:
                timer.deadline = earliest + timeout * _TIMEOUT_STEP

    def _is_runaway(self, written: int, reasoned: int) -> bool:
        return written > self._bound or reasoned > self._bound + _SPARE_REASONING

    def _cut_off(self, text: str, tokens: int, usage: Usage | None = None) -> TruncatedReplyError:
        given = estimate.request_tokens(self._exchange.request)
        return TruncatedReplyError(
            f"{self._exchange.model.name} ran on far past its limit of {self._limit:,} tokens, "
            "and was cut off. Check which setting its server reads: max_tokens or "
            "max_completion_tokens.",
            usage=usage or Usage(given, tokens, estimated=True),
            reply=Message("assistant", text[: int(self._bound)]),
        )
