"""Telling listeners of a request."""

from __future__ import annotations

from typing import Any

from ..core.layers import events
from ..core.layers.events.channels import CHANNELS, post, publish, room, takes_text
from ..core.values.messages import Message
from ..core.values.request import frozen
from .base import provider_of
from .errors import ModelError
from .estimate import output_limit
from .exchange import Exchange, Handler
from .protocol import Reply, Request
from .sent import SAMPLING, harmless


async def report(proceed: Handler, exchange: Exchange) -> Reply:
    """Publish the start and the end of one attempt, and between them a reply that came whole."""
    call = exchange.call
    model = exchange.model
    if not CHANNELS.of(call):  # nobody listens
        return await proceed(exchange)
    await room(call)
    post(
        call,
        events.RequestStarted,
        model=model.name,
        provider=provider_of(model),
        sampling=_sampling(exchange.request),
        request=_for_listeners(exchange.request),
        server=_server(model.server_url()),
    )
    failure = None
    try:
        reply = await proceed(exchange)
        if takes_text(call):
            await publish_whole(exchange, reply.message)
        return reply
    except Exception as error:
        failure = error
        raise
    finally:
        ending = _ending(exchange.reply)
        post(
            call,
            events.RequestFinished,
            model=model.name,
            usage=exchange.usage,
            error=failure,
            **ending,
        )


def _sampling(request: Request) -> dict[str, Any]:
    if not request.settings:
        return {}
    chosen = {name: request.settings.get(name) for name in SAMPLING}
    chosen["max_tokens"] = output_limit(request)
    return {name: value for name, value in chosen.items() if value is not None}


def _server(url: str) -> tuple[str, int] | None:
    """Return a URL's host and port. The rest may hold a password."""
    if not url:
        return None
    from urllib.parse import urlsplit

    parts = urlsplit(url)
    usual_port = 443 if parts.scheme == "https" else 80
    return (parts.hostname, parts.port or usual_port) if parts.hostname else None


def _for_listeners(request: Request) -> Request:
    """Return a request without its callbacks, and without settings that may hold a key."""
    settings = harmless(request.settings)
    messages = frozen(request.messages)
    return Request(messages, request.system, request.tools, request.output_schema, settings)


def _ending(reply: Reply | None) -> dict[str, Any]:
    if reply is None:
        return {}
    finish = "tool_calls" if reply.finish == "stop" and reply.message.tool_calls else reply.finish
    return {
        "finish": finish,
        "response_id": reply.id,
        "response_model": reply.model,
        "reply": reply.message,
    }


async def publish_whole(exchange: Exchange, message: Message) -> None:
    """Give listeners the reasoning and the text that did not stream, in one piece each."""
    streamed = exchange.streamed
    if "".join(streamed.get(events.TextDelta, [message.text])) != message.text:
        # A chat template can open a thought in the prompt, and only its closing tag gives it away.
        mistake = ModelError(f"The text that {exchange.model.name} streamed was not its answer.")
        await publish(exchange.call, events.Retrying, attempt=1, error=mistake)
        streamed = {}
    for event, text in (events.ReasoningDelta, message.reasoning), (events.TextDelta, message.text):
        if text and event not in streamed:
            await publish(exchange.call, event, text=text)
