"""Values as data in a prompt, between markers that they cannot close."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ..core.values.messages import Message
from .content import content_of

_UNSEEN = r"\xad\u200b-\u200f\u2060-\u2064\ufeff"
# A self-hosted server reads these as its chat template's own, so they would end the whole message.
_TURN_TOKEN = r"[|\uff5c][\w\u2581]+[|\uff5c]>|(?:start|end)_of_turn>|\|turn>|turn\|>"


def marked(name: str, value: Any, *, beside: Iterable[str] = ()) -> Message:
    """Return `value` between `<name>` and `</name>`.

    Inside it, `&lt;` begins what a model could read as that marker, as one of those that stand
    `beside` it in the prompt, or as the end of the message.
    """
    content = content_of(value)
    text = _openings(name, *beside).sub("&lt;", content.text)
    return replace(content, text=f"<{name}>\n{text}\n</{name}>")


@lru_cache(maxsize=64)
def _openings(*markers: str) -> re.Pattern[str]:
    names = "|".join(f"[{_UNSEEN}]*+".join(each) for each in markers)
    marker = rf"[\s/\\\uff0f{_UNSEEN}]*+(?:{names})\b"
    return re.compile(rf"(?i)[<\uff1c](?={marker}|{_TURN_TOKEN})")


def joined(*pieces: Any) -> Message:
    """Return one user's message with the texts, pictures and files of all the pieces."""
    contents = list(map(content_of, pieces))
    return Message.user(
        "\n\n".join(content.text for content in contents),
        images=[image for content in contents for image in content.images],
        files=[file for content in contents for file in content.files],
    )
