"""The most input tokens that a request can have, which a budget must reserve.

A guess will not do here, and a tokenizer would serve only one provider. But no token is shorter
than a byte, in any language, and providers publish the largest picture that they take.
"""

from __future__ import annotations

import json
import logging
import re
import unicodedata
from base64 import b64decode
from collections.abc import Sequence
from io import BytesIO
from typing import Any, NamedTuple

import anyio.to_thread

from ..core.values.messages import File, Message
from .base import ModelBase, listing_of
from .estimate import is_text
from .protocol import Request
from .tally import tally

# What we do not see: a chat template's own system prompt, and a provider's explanation of tools.
_TEMPLATE = 128
_TOOL_PROMPT = 600
# The marks round a message, or a call, tool or file, and the words that we add to some of them.
_ROUND_MESSAGE = 24
_ROUND_PART = 32

# The dearest picture, by the first pattern that is in the model's name.
_PICTURES = {
    r"gpt-4o-mini": 48_200,  # 2,833 tokens, and 8 tiles of 5,667
    r"claude|gemini|gpt-4": 5_000,  # Claude's are the dearest, at 4,784
    r"gpt-([5-9]|\d\d)": 36_100,  # which need not scale it down: 30,000 patches at 1.2
    r"": 16_400,  # Qwen's count 16,384
}
_LONGEST_WINDOW = 1_000_000  # of a model that is not listed

# Sound and film are billed by the second. The size of a file bounds its length only in formats
# with a lowest bit rate: in any other, an hour of silence or of one slide is a few kilobytes.
_STEADY_SOUND = re.compile(r"audio/(x-|vnd\.)?(mpeg|mp3|wave?|aiff)")
_LEAST_BYTES_A_SECOND = 1_000  # MP3 at 8 kbit/s
_TOKENS_A_SECOND = 32  # of sound, which only Gemini takes

_MOST_REMEMBERED = 1_000
# Pages and bytes of text, by a hash of the file: a conversation sends it with every request.
_pdfs: dict[int, tuple[int, int] | None] = {}


async def most_input_tokens(model: ModelBase, request: Request) -> int:
    """Return a number of input tokens that `model` cannot bill more than for `request`."""
    # Not the window that a user gave, which may be less than the server takes.
    listed = listing_of(model).context_window
    picture = next(most for name, most in _PICTURES.items() if re.search(name, model.name))
    total = _TEMPLATE + _size(request.system or "")
    schemas = [request.output_schema, request.settings.get("response_format")]
    if request.tools or any(schemas):
        total += _TOOL_PROMPT + sum(map(_json_size, schemas))
    for tool in request.tools:
        total += _ROUND_PART + _json_size([tool.name, tool.description, tool.parameters])
    said = tally(request.messages, _add_messages, _Said())
    total += said.size + picture * said.images
    for file in said.files:
        tokens = await _file_tokens(file, picture)
        if tokens is None:  # it could fill the window
            tokens = listed or model.context_window or _LONGEST_WINDOW
        total += _ROUND_PART + _json_size(file.name) + tokens
    return min(total, listed or total)


def has_sound(request: Request) -> bool:
    """Say whether some of a request's input may be billed at the rate for sound."""
    files = tally(request.messages, _add_messages, _Said()).files
    return any(file.media_type.startswith(("audio/", "video/")) for file in files)


class _Said(NamedTuple):
    """What is in a conversation. The cost of its pictures and files depends on the model."""

    size: int = 0
    images: int = 0
    files: tuple[File, ...] = ()


def _add_messages(said: _Said, messages: Sequence[Message]) -> _Said:
    return _Said(
        said.size + sum(map(_message_size, messages)),
        said.images + sum(len(message.images) for message in messages),
        said.files + tuple(file for message in messages for file in message.files),
    )


def _size(text: str) -> int:
    if text.isascii():
        return len(text)
    # Some tokenizers normalise first, which makes eighteen letters of one Arabic ligature.
    forms = text, unicodedata.normalize("NFKC", text)
    return max(len(form.encode(errors="backslashreplace")) for form in forms)


def _json_size(value: Any) -> int:
    # With escapes, since a chat template may write them.
    return len(json.dumps(value, default=str)) if value else 0


def _message_size(message: Message) -> int:
    total = _ROUND_MESSAGE + _size(message.text) + len(message.call_id or "")
    for call in message.tool_calls:
        total += _ROUND_PART + _json_size([call.name, call.id, call.args, call.provider_data])
    if message.provider_data:  # which holds any reasoning that goes back
        total += _json_size(message.provider_data)
    return total


async def _file_tokens(file: File, picture: int) -> int | None:
    """Return the most tokens in a file, or `None` if that cannot be told from here."""
    head, _, data = file.url.partition(",")
    if not head.startswith("data:"):
        return None
    if is_text(file):
        from .documents import as_text

        return _size(as_text(file) or "")
    if _STEADY_SOUND.fullmatch(file.media_type):
        seconds = len(data) * 3 // 4 // _LEAST_BYTES_A_SECOND + 1
        return seconds * _TOKENS_A_SECOND
    if file.media_type != "application/pdf":
        return None
    key = hash(file.url)
    try:
        measures = _pdfs[key]
    except KeyError:
        measures = await anyio.to_thread.run_sync(_measure_pdf, data, abandon_on_cancel=True)
        if len(_pdfs) >= _MOST_REMEMBERED:
            _pdfs.clear()
        _pdfs[key] = measures
    if measures is None:
        return None
    pages, text = measures
    return pages * picture + text  # providers read each page both as a picture and as text


def _measure_pdf(data: str) -> tuple[int, int] | None:
    """Return a PDF's pages and bytes of text. It is compressed, so its size tells neither."""
    from pypdf import PdfReader

    logger = logging.getLogger("pypdf")
    if not logger.handlers:  # or Python would print what it has to say of an untidy file
        logger.addHandler(logging.NullHandler())
    try:
        pages = PdfReader(BytesIO(b64decode(data))).pages
        return len(pages), sum(_size(page.extract_text()) for page in pages)
    except Exception:  # locked or damaged: the provider may read it all the same
        return None
