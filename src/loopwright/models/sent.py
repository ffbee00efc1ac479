"""Keeping what a model was sent, for the call's result and its stored run."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from ..core.layers.withholding import WITHHELD
from ..core.values.request import SentRequest
from .exchange import Exchange, Handler
from .protocol import Reply

# Other settings can hold keys, in headers for example.
SAMPLING = ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
_HARMLESS = (
    *SAMPLING,
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "stop", "tool_choice"),
    *("parallel_tool_calls", "reasoning", "reasoning_effort", "thinking", "verbosity"),
)


def harmless(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that cannot hold a key."""
    return {name: value for name, value in settings.items() if name in _HARMLESS}


async def keep_request(proceed: Handler, exchange: Exchange) -> Reply:
    await note_request(exchange)
    return await proceed(exchange)


async def note_request(exchange: Exchange) -> None:
    call, request = exchange.call, exchange.request
    if WITHHELD.of(call):  # it may quote a reply that the guard has yet to check
        return
    sent = SentRequest(
        call.path,
        exchange.model.name,
        time.time(),
        request.system,
        request.messages,
        tuple(request.tools),
        request.output_schema,
        harmless(request.settings),
    )
    call.span.note_request(sent)
    if call.recorder is not None:
        await call.recorder.note_request(sent)
