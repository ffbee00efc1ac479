"""Messages, prompts and tools as the attributes of OpenTelemetry's GenAI conventions."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from ..core.values.messages import File, Image, Message
from ..core.values.request import Request
from ..core.values.text import to_plain, to_text
from ..core.values.traits import Shape


def call_input(shape: Shape, message: Any) -> dict[str, str]:
    if shape is Shape.TOOL:
        return {"gen_ai.tool.call.arguments": encodable(to_text(message.args))}
    said = message if isinstance(message, Message) else Message.user(to_text(message))
    return {"gen_ai.input.messages": _json([_message(said)])}


def call_output(shape: Shape, output: Any) -> dict[str, str]:
    if shape is Shape.TOOL:
        return {"gen_ai.tool.call.result": encodable(to_text(output))}
    return reply_contents(Message("assistant", to_text(output)), "stop")


def request_contents(request: Request) -> dict[str, str]:
    contents = {"gen_ai.input.messages": _json(list(map(_message, request.messages)))}
    if request.system:
        contents["gen_ai.system_instructions"] = _json([_text(request.system)])
    if request.tools:
        tools = [{"type": "function", **to_plain(tool)} for tool in request.tools]
        contents["gen_ai.tool.definitions"] = _json(tools)
    return contents


def reply_contents(reply: Message, finish: str | None) -> dict[str, str]:
    return {"gen_ai.output.messages": _json([_message(reply) | {"finish_reason": finish}])}


def encodable(text: str) -> str:
    """An exporter drops a whole batch over one lone surrogate."""
    return text.encode(errors="replace").decode()


def _message(message: Message) -> dict[str, Any]:
    role = "user" if message.role == "notice" else message.role  # as providers are sent it
    return {"role": role, "parts": list(_parts(message))}


def _parts(message: Message) -> Iterator[dict[str, Any]]:
    if message.reasoning:
        yield {"type": "reasoning", "content": message.reasoning}
    if message.role == "tool":
        yield {"type": "tool_call_response", "id": message.call_id, "response": message.text}
    elif message.text or not message.tool_calls:
        yield _text(message.text)
    yield from map(_attachment, message.images)
    yield from map(_attachment, message.files)
    for call in message.tool_calls:
        arguments = call.args if call.malformed is None else call.malformed
        yield {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "content": text}


def _attachment(attached: Image | File) -> dict[str, Any]:
    modality = "image" if isinstance(attached, Image) else "document"
    if not attached.url.startswith("data:"):
        return {"type": "uri", "modality": modality, "uri": attached.url}
    header, _, data = attached.url.removeprefix("data:").partition(",")
    media_type = header.partition(";")[0]
    return {"type": "blob", "modality": modality, "mime_type": media_type, "content": data}


def _json(value: Any) -> str:
    return encodable(json.dumps(to_plain(value), ensure_ascii=False))
