"""Files and pictures on their way to a provider, which may not be able to read them."""

from __future__ import annotations

import json
import re
from base64 import b64decode
from collections.abc import Sequence
from dataclasses import replace
from io import BytesIO, TextIOWrapper
from typing import Any
from urllib.parse import unquote_to_bytes

from ..core.values.messages import File, Message
from ..core.values.warnings import warn
from .errors import ModelError
from .estimate import is_text
from .profiles import PDF, Profile


def readable(messages: Sequence[Message], profile: Profile, model: str) -> list[Message]:
    """Return the messages without what the model cannot read, and with a note in its place.

    Raises `ModelError` if that belongs to the task in hand: the user's latest message, or a tool's
    result since. A fallback model then gets its turn. What an earlier task had must not break the
    conversation for good, and the model is told what it cannot see.
    """
    fitted = list(messages)
    is_earlier = False
    for index in range(len(messages) - 1, -1, -1):
        message = messages[index]
        is_current = not is_earlier
        is_earlier = is_earlier or message.role == "user"
        if not (message.files or message.images):
            continue
        files = tuple(file for file in message.files if takes(profile, file))
        lost = [_kind(file) for file in message.files if not takes(profile, file)]
        lost += () if profile.pictures or not message.images else ("pictures",)
        if not lost:
            continue
        advice = "Send the content as text, or use another model."
        if is_current:
            raise ModelError(f"{model} cannot read {lost[0]}. {advice}")
        warn(f"{model} cannot read {lost[0]} of an earlier message, and is told so. {advice}")
        text = f"{message.text}\n[Left out here, as you cannot read them: {', '.join(lost)}.]"
        images = message.images if profile.pictures else ()
        fitted[index] = replace(message, text=text.lstrip(), images=images, files=files)
    return fitted


def takes(profile: Profile, file: File) -> bool:
    """Whether a provider can be sent this file."""
    if is_text(file):
        return True
    reachable = profile.document_urls or file.url.startswith("data:")
    return reachable and re.fullmatch(profile.documents, file.media_type) is not None


def _kind(file: File) -> str:
    return f"{file.media_type} files{'' if file.url.startswith('data:') else ' at a web address'}"


def _text_of(file: File) -> str:
    head, _, data = file.url.partition(",")
    content = b64decode(data) if head.endswith(";base64") else unquote_to_bytes(data)
    return TextIOWrapper(BytesIO(content), "utf-8-sig", errors="replace").read()


def as_text(file: File) -> str | None:
    """Return a text file between tags that it cannot close, or `None` for any other kind."""
    if not is_text(file):
        return None
    text = re.sub(r"(?i)<(?=/file\b)", "&lt;", _text_of(file))
    return f"<file name={json.dumps(file.name, ensure_ascii=False)}>\n{text}\n</file>"


def file_name(file: File) -> str:
    """Return a name to send. OpenAI requires one."""
    return file.name or ("document.pdf" if file.media_type == PDF else "document")


def chat_parts(file: File, profile: Profile, *, cite: bool) -> list[dict[str, Any]]:
    """Return a file as parts of a chat message. With `cite`, Claude is asked for citations."""
    if profile.document_part == "claude":
        return [_claude_document(file, cite)]
    if (text := as_text(file)) is not None:
        return [{"type": "text", "text": text}]
    if profile.document_part == "mistral":
        return [
            {"type": "document_url", "document_url": file.url, "document_name": file_name(file)}
        ]
    if profile.document_part == "file":
        return [{"type": "file", "file": {"filename": file_name(file), "file_data": file.url}}]
    # litellm passes on no name. Bedrock also refuses a document with no text beside it.
    source = "file_data" if file.url.startswith("data:") else "file_id"
    return [
        {"type": "text", "text": f"The file {json.dumps(file_name(file), ensure_ascii=False)}:"},
        {"type": "file", "file": {source: file.url, "format": file.media_type}},
    ]


def _claude_document(file: File, cite: bool) -> dict[str, Any]:
    if is_text(file):
        source = {"type": "text", "media_type": "text/plain", "data": _text_of(file)}
    elif file.url.startswith("data:"):
        source = {"type": "base64", "media_type": PDF, "data": file.url.partition(",")[2]}
    else:
        source = {"type": "url", "url": file.url}
    document: dict[str, Any] = {"type": "document", "source": source, "title": file_name(file)}
    return document | {"citations": {"enabled": True}} if cite else document
