"""Conversations to and from the messages of OpenAI's chat completions, for import and export."""

from __future__ import annotations

import json
from base64 import b64decode
from collections.abc import Iterable, Mapping
from typing import Any

from ..core.values.errors import ConfigError
from ..core.values.messages import File, Image, Message, ToolCall
from .encode import Json, arguments_text

_ROLES: dict[str, Any] = {
    "system": "notice",
    "developer": "notice",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}


def messages_from_openai(messages: Iterable[Any]) -> list[Message]:
    """Read chat-completions messages, as dicts or the SDK's objects, for `memory.extend`.

    A system or developer message becomes a notice. Raises `ConfigError`, naming the message, for
    anything that would be lost, such as audio or the id of an uploaded file.
    """
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise ConfigError(
            f"messages_from_openai takes a list of messages, not a {type(messages).__name__}. "
            'Pass, say, json.loads(text) or request["messages"].'
        )
    found = []
    for index, each in enumerate(messages):
        try:
            found.append(_message(each.model_dump() if hasattr(each, "model_dump") else each))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            cause = f"it lacks the field {error}" if isinstance(error, KeyError) else error
            raise ConfigError(
                f"Message {index} is not in the format of chat completions: "
                f"{str(cause).rstrip('.')}. Mend it, or leave it out."
            ) from None
    return found


def messages_to_openai(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Return messages as chat-completions dicts. A notice becomes a system message.

    The format has no place for reasoning, citations or a tool result's error flag. A tool's
    pictures and files follow the results of its turn, in a user message.
    """
    encoded: list[Json] = []
    attached: list[Json] = []  # of the results since the last other message
    for index, message in enumerate(messages):
        if not isinstance(message, Message):
            raise ConfigError(
                f"Item {index} is a {type(message).__name__}, not a Message. "
                'Pass memory["name"], or [entry.message for entry in transcript].'
            )
        if message.role == "tool":
            result = {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
            encoded.append(result)
            attached += _attachments(message)
            continue
        if attached:
            encoded.append({"role": "user", "content": attached})
            attached = []
        encoded.append(_encoded(message))
    if attached:
        encoded.append({"role": "user", "content": attached})
    return encoded


def _encoded(message: Message) -> Json:
    text = message.text
    role = "system" if message.role == "notice" else message.role
    content: str | list[Json] = text
    if parts := _attachments(message):  # which only a user's message can hold
        role = "user"
        content = [{"type": "text", "text": text}, *parts] if text else parts
    if not message.tool_calls:
        return {"role": role, "content": content}
    calls = [
        {"id": call.id, "type": "function", "function": _function(call)}
        for call in message.tool_calls
    ]
    return {"role": "assistant", "content": text or None, "tool_calls": calls}


def _function(call: ToolCall) -> Json:
    arguments = arguments_text(call) if call.malformed is None else call.malformed
    return {"name": call.name, "arguments": arguments}


def _attachments(message: Message) -> list[Json]:
    return [{"type": "image_url", "image_url": {"url": image.url}} for image in message.images] + [
        {"type": "file", "file": {"filename": file.name, "file_data": file.url}}
        for file in message.files
    ]


def _message(data: Any) -> Message:
    if not isinstance(data, Mapping):
        raise TypeError(f"it is a {type(data).__name__}, not a dict")
    if data["role"] not in _ROLES:
        raise ValueError(f"its role {data['role']!r} is none of {', '.join(_ROLES)}")
    for field in "function_call", "audio":
        if data.get(field):
            raise ValueError(f"its {field} cannot be imported")
    calls = tuple(map(_call, data.get("tool_calls") or ()))
    content = data.get("content") if calls or data.get("refusal") else data["content"]
    if content is None:
        content = data.get("refusal") or ""
    if not isinstance(content, str | list):
        raise TypeError("its content is neither a text nor a list of parts")
    parts = [content] if isinstance(content, str) else list(map(_part, content))
    return Message(
        _ROLES[data["role"]],
        "\n\n".join(part for part in parts if isinstance(part, str)),
        tuple(part for part in parts if isinstance(part, Image)),
        calls,
        data["tool_call_id"] if data["role"] == "tool" else None,
        files=tuple(part for part in parts if isinstance(part, File)),
        reasoning=data.get("reasoning_content") or "",
    )


def _part(part: Mapping[str, Any]) -> str | Image | File:
    kind = part["type"]
    if kind in ("text", "refusal") and isinstance(text := part[kind], str):
        return text
    if kind == "image_url":
        return Image(part[kind] if isinstance(part[kind], str) else part[kind]["url"])
    if kind == "file" and (data := part[kind].get("file_data")):
        name = part[kind].get("filename") or ""
        if ":" in data[:6]:
            return File(data, name)
        return File.from_bytes(b64decode(data, validate=True), name=name)
    raise ValueError(f"its {kind!r} part holds no text, picture or file data")


def _call(call: Mapping[str, Any]) -> ToolCall:
    name = call["function"]["name"]
    given = call["function"].get("arguments") or "{}"
    try:
        args = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        args = None
    if isinstance(args, dict):
        return ToolCall(name, args, call["id"])
    return ToolCall(name, {}, call["id"], malformed=str(given))
