"""Any value as the text, pictures and files of a message."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..core.kernel.call import CURRENT
from ..core.values.messages import File, Image, Message
from ..core.values.text import to_text


def content_of(value: Any, *, tool: str | None = None) -> Message:
    """Return the whole of a value as a user's message, or raise `ConfigError`.

    A list with pictures or files is taken piece by piece. `tool` names one that returned the value.
    """
    if isinstance(value, (str, int, float)):
        return Message("user", to_text(value))
    if isinstance(value, Message):
        return Message("user", value.text, value.images, files=value.files)
    from .legible import IllegibleError, Legible

    pieces = value if isinstance(value, list | tuple) else [value]
    if not any(isinstance(each, Image | File) for each in pieces):
        pieces = [value]
    legible = Legible(tool)
    texts = []
    for piece in pieces:
        try:
            shown = legible.of(piece)
        except IllegibleError:
            if not _was_sent_before():
                raise
            shown = piece
        if not isinstance(piece, Image | File):
            texts.append(to_text(shown))
    return Message.user(
        "\n\n".join(texts),
        images=[each for each in legible.attached if isinstance(each, Image)],
        files=[each for each in legible.attached if isinstance(each, File)],
    )


def _was_sent_before() -> bool:
    """Say whether a replay is going over work that a release with no such refusal recorded."""
    call = CURRENT.get()
    return call is not None and call.recorder is not None and not call.recorder.has_caught_up


def is_blank(content: Message) -> bool:
    return not (content.images or content.files or content.text.strip())


def as_message(value: Any) -> Message:
    """Return what the user says with `value`. Providers refuse a blank message."""
    content = content_of(value)
    if is_blank(content):
        content = replace(content, text="(no text)")
    is_notice = isinstance(value, Message) and value.role == "notice"
    return replace(content, role="notice") if is_notice else content


def cut(text: str, limit: int) -> str:
    """Keep `limit` characters, from both ends: a log's verdict comes last."""
    if not text.isascii():  # a file name can hold a lone surrogate, which no request could carry
        text = text.encode(errors="backslashreplace").decode()
    if len(text) <= limit:
        return text
    tail = limit // 4
    return (
        f"{text[: limit - tail]}\n[This result was cut from {len(text):,} characters to "
        f"{limit:,}. The middle is missing here; ask for less to see it.]\n"
        f"{text[len(text) - tail :]}"
    )
