"""A request in the chat-completions shape, which both adapters speak."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..core.values.messages import Message, ToolCall
from .dialect import Fitted
from .documents import chat_parts
from .profiles import Profile

Json = dict[str, Any]

ORDER = "order"  # the key, in provider data, of a Claude reply's blocks: [kind, length of text]
_MARKER = {"type": "ephemeral"}
_dumps = json.JSONEncoder(ensure_ascii=False).encode  # json.dumps would make one for each call


def encode(request: Fitted, *, mark_cache: bool = False) -> Json:
    """Return the body of a request, but for `model` and `stream`."""
    messages: list[Json] = [{"role": "system", "content": request.system}] if request.system else []
    for message in request.messages:
        if message.role == "tool":
            messages.append(
                {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
            )
        elif message.role == "assistant":
            messages += _assistant(message, request.origin, request.profile)
        else:
            messages.append({"role": "user", "content": _content(message, request)})
    if mark_cache:
        for marked in _cache_points(messages, request):
            content = marked["content"]
            (content[-1] if isinstance(content, list) else marked)["cache_control"] = _MARKER
    body: Json = {"messages": messages}
    if request.tools:
        body["tools"] = [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters,
                },
            }
            for tool in request.tools
        ]
    return body | request.settings


def arguments_text(call: ToolCall) -> str:
    """Return a call's arguments as JSON, without the half characters that a model can write."""
    return _dumps(call.args).encode(errors="replace").decode()


def _content(message: Message, request: Fitted) -> str | list[Json]:
    if not (message.images or message.files):
        return message.text
    parts: list[Json] = []
    for file in message.files:  # first, where models make the best use of them
        # Claude refuses citations together with a response format.
        parts += chat_parts(file, request.profile, cite=not request.typed)
    parts += [{"type": "text", "text": message.text}] if message.text else []
    if not message.images and all(part["type"] == "text" for part in parts):
        return "\n\n".join(part["text"] for part in parts)  # some servers take only a string
    parts += ({"type": "image_url", "image_url": {"url": image.url}} for image in message.images)
    return parts


def _assistant(message: Message, origin: str, profile: Profile) -> Iterator[Json]:
    encoded: Json = {"role": "assistant", "content": message.text}
    if not message.text or message.text.isspace():
        encoded["content"] = profile.no_text if message.tool_calls else "(no reply)"
    if message.tool_calls:
        calls = encoded["tool_calls"] = [_call(call, origin) for call in message.tool_calls]
        if profile.unsigned_call and origin not in message.tool_calls[0].provider_data:
            calls[0] |= profile.unsigned_call
    kept = message.provider_data.get(origin, {})
    for field, value in kept.items():
        if field in ("reasoning", "reasoning_content"):
            field = profile.reasoning_field or field
        if field in profile.reasoning_fields:
            encoded[field] = value
    if profile.needs_reasoning and profile.reasoning_field:
        encoded.setdefault(profile.reasoning_field, "")
    if profile.reasons_in_content and (thought := encoded.pop(profile.reasoning_field or "", "")):
        said = [{"type": "text", "text": encoded["content"]}] if encoded["content"] else []
        thinking = [{"type": "text", "text": thought}]
        encoded["content"] = [{"type": "thinking", "thinking": thinking}, *said]
    if ORDER in kept and "thinking_blocks" in encoded:
        yield from _in_order(encoded, kept[ORDER])
    else:
        yield encoded


def _in_order(encoded: Json, order: list[list[Any]]) -> list[Json]:
    """Return a message for each block of a reply.

    litellm puts one message's thoughts before its text and calls, but joins messages as they come.
    """
    thoughts = encoded["thinking_blocks"]
    calls = encoded.get("tool_calls", [])
    text = encoded["content"] or ""
    kinds = [kind for kind, _ in order]
    counts = kinds.count("thinking"), kinds.count("call"), sum(length for _, length in order)
    if counts != (len(thoughts), len(calls), len(text)):  # the message has been edited
        return [encoded]
    sources = {"thinking": ("thinking_blocks", iter(thoughts)), "call": ("tool_calls", iter(calls))}
    blocks: list[Json] = []
    for kind, length in order:
        blocks.append({"role": "assistant", "content": None})
        if kind == "text":
            blocks[-1]["content"] = text[:length]
            text = text[length:]
        else:
            field, source = sources[kind]
            blocks[-1][field] = list(islice(source, 1))
    return [block for block in blocks if not (block["content"] or "").isspace()]  # as is required


def _call(call: ToolCall, origin: str) -> Json:
    function = {"name": call.name, "arguments": arguments_text(call)}
    encoded = {"id": call.id, "type": "function", "function": function}
    encoded.update(call.provider_data.get(origin, ()))
    return encoded


def mark_cache_in_parts(messages: list[Json], request: Fitted) -> None:
    """Add Claude's cache markers as OpenRouter takes them, on a part of a message's content."""
    for marked in _cache_points(messages, request):
        if isinstance(marked["content"], str):
            marked["content"] = [{"type": "text", "text": marked["content"]}]
        if marked["content"]:
            marked["content"][-1]["cache_control"] = _MARKER


def _cache_points(messages: list[Json], request: Fitted) -> list[Json]:
    """Return the system prompt, where the last request ended, and where this one does."""
    continues = bool(request.tools) or len(request.messages) > 1
    marked = [message for message in messages[:1] if message["role"] == "system"]
    if continues:  # writing to the cache costs extra, which a lone question never earns back
        marked.append(messages[-1])
        # The provider looks back only 20 blocks from a marker; a batch of tools can be longer.
        for index in range(len(messages) - 1, 0, -1):
            if messages[index]["role"] == "assistant" != messages[index - 1]["role"]:
                marked.append(messages[index - 1])
                break
    return marked
