"""Making a reply fit to keep and act on, whichever model wrote it."""

from __future__ import annotations

import os
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..core.values.messages import Message, ToolCall
from ..core.values.text import to_plain
from ..models.json_values import flaw

_NAMESPACES = ("functions", "default_api")  # under which OpenAI and Gemini show a model its tools


def well_formed(reply: Message, tools: Container[str]) -> Message:
    """Return a reply that can be stored, in which each tool call has an id of its own."""
    if reply.role == "assistant" and not (reply.tool_calls or reply.provider_data):
        return reply
    calls = tuple([_mended(call, tools) for call in reply.tool_calls])
    if len({call.id for call in calls if call.id}) < len(calls):
        calls = tuple(replace(call, id=f"call_{os.urandom(12).hex()}") for call in calls)
    data = _storable(reply.provider_data)
    if reply.role == "assistant" and data is reply.provider_data and calls == reply.tool_calls:
        return reply
    return replace(reply, role="assistant", tool_calls=calls, provider_data=data)


def _mended(call: ToolCall, tools: Container[str]) -> ToolCall:
    name = call.name
    args = call.args
    malformed = call.malformed
    namespace, _, bare = name.strip().rpartition(".")
    if bare in tools and namespace in ("", *_NAMESPACES):
        name = bare
    if malformed is not None:
        from . import lenient

        with suppress(ValueError):
            value = lenient.parse(malformed)
            value = lenient.parse(value) if isinstance(value, str) else value
            if value is None or isinstance(value, dict):
                args = value or {}
                malformed = None
    if found := flaw(args):
        args = {}
        malformed = f"(arguments {found})"
    data = _storable(call.provider_data)
    if name == call.name and args is call.args and data is call.provider_data:
        return call
    return ToolCall(name, args, call.id, malformed, data)


def _storable(data: dict[str, Any]) -> dict[str, Any]:
    return to_plain(data) if data and flaw(data) else data
