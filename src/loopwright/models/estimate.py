"""Guessing token counts without a tokenizer, and a request's limit on its output."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..core.values.messages import File, Message
from .protocol import Request
from .tally import tally

_BYTES_PER_TOKEN = 4
_BYTES_PER_PAGE = 50_000
_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _json_size(value: Any) -> int:
    return _size(_to_json(value))


def _message_size(message: Message) -> int:
    total = _size(message.text)
    for call in message.tool_calls:
        total += len(call.name) + len(call.id) + _json_size(call.args)
        total += _json_size(call.provider_data) if call.provider_data else 0
    for file in message.files:
        total += len(file.name) + (_file_size(file) if is_text(file) else 0)
    # Reasoning that goes back to the provider is in its data.
    return total + _json_size(message.provider_data) if message.provider_data else total


def is_text(file: File) -> bool:
    """Whether a file is sent as its text, which every model can read."""
    return file.url.startswith("data:") and bool(
        re.fullmatch(r"text/.+|application/(.+\+)?(json|xml|yaml)", file.media_type)
    )


def _file_size(file: File) -> int:
    return len(file.url) * 3 // 4 if ";base64," in file.url else _size(file.url)


def _pictures(message: Message) -> int:
    """Count a message's pictures and its documents' pages, which providers read as pictures."""
    count = len(message.images)
    for file in message.files:
        count += 0 if is_text(file) else 1 + _file_size(file) // _BYTES_PER_PAGE
    return count


def message_tokens(message: Message) -> int:
    """Guess the tokens in one message."""
    return 4 + _message_size(message) // _BYTES_PER_TOKEN + 1_000 * _pictures(message)


def conversation_tokens(messages: Sequence[Message]) -> int:
    """Guess the tokens in a conversation."""
    return tally(messages, _add_tokens, 0)


def _add_tokens(total: int, messages: Sequence[Message]) -> int:
    return total + sum(map(message_tokens, messages))


def reply_tokens(message: Message) -> int:
    """Guess the output tokens that a reply took, its reasoning included."""
    unsent = 0 if message.provider_data else _size(message.reasoning)
    return message_tokens(message) + unsent // _BYTES_PER_TOKEN


def pieces_tokens(parts: Iterable[list[str]]) -> int:
    """Guess the tokens in a reply so far, from the pieces of each of its parts."""
    total = sum(_size("".join(pieces)) for pieces in parts)
    return total and 4 + total // _BYTES_PER_TOKEN


def request_tokens(request: Request) -> int:
    """Guess a request's input tokens."""
    size = _size(request.system or "")
    for tool in request.tools:
        size += len(tool.name) + _size(tool.description) + _json_size(tool.parameters)
    if request.output_schema is not None:
        size += _json_size(request.output_schema)
    return size // _BYTES_PER_TOKEN + conversation_tokens(request.messages)


def output_limit(request: Request) -> int | None:
    """Return the request's cap on output tokens, if its settings have one."""
    if not request.settings:
        return None
    sent = {**request.settings, **(request.settings.get("extra_body") or {})}
    # Providers differ on which of them wins, and some take -1 to mean no limit.
    caps = map(sent.get, _LIMITS)
    return max((cap for cap in caps if isinstance(cap, int) and cap > 0), default=None)


def with_output_limit(request: Request, limit: int) -> Request:
    """Return the request with this cap on output tokens, under the names that it already uses."""
    settings = request.settings
    extra = settings.get("extra_body") or {}
    changes: dict[str, Any] = _lowered(settings, limit)
    if in_extra := _lowered(extra, limit):
        changes["extra_body"] = {**extra, **in_extra}
    return replace(request, settings={**settings, **(changes or {"max_tokens": limit})})


def _lowered(settings: Mapping[str, Any], limit: int) -> dict[str, int]:
    caps = {name: settings[name] for name in _LIMITS if isinstance(settings.get(name), int)}
    return {name: cap if 0 < cap < limit else limit for name, cap in caps.items()}
