"""Hiding keys in text that is about to be shown, logged or stored."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

HIDDEN = "[hidden]"

_SECRET_NAME = re.compile("key|token$|secret|passw|authoriz|credential|cookie", re.IGNORECASE)
# These are left for `re` to compile at their first use, which many programs never come to.
_SURELY_SECRET_NAME = (
    "(?i)(api|access|private|auth).?key|token$|secret|passw|authoriz|credential|cookie"
)
_TOKEN = r"[\w+/=.:-]{16,}"
_SECRET_TEXT = (  # each alternative has one group, which is the secret
    r"\b((?:sk-|AIza|gsk_|xai-)[\w*-]{8,})"
    r"|Bearer ([\w.~+/=-]{8,})"
    r"|://([^\s:/@]{16,}(?::[^\s/@]*)?)@"  # a token in the place of a user
    r'|://[^\s:/@]*:(?!\d+/)([^\s"]{1,500})@'  # a password, which may hold / and @, but no port
    r"|(?i:key|token|secret)=([^\s&'\"]{8,})"
    r"|(?i:password) ?= ?(?:'([^'\n]+)'|\"([^\"\n]+)\"|([^\s&'\"]+))"
)
_SHORTEST_IN_ENVIRONMENT = 12  # a shorter value of a variable such as KEYMAP is an ordinary word


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide these `secrets`, the keys in the environment, and whatever looks like a key."""
    pieces = list[str]()
    done = 0
    for start, end in secret_spans(text, secrets):
        pieces += text[done:start], HIDDEN
        done = end
    return "".join([*pieces, text[done:]])


def secret_spans(text: str, secrets: Iterable[str] = ()) -> list[tuple[int, int]]:
    """Return where the parts that `redact` hides start and end, in order and apart."""
    known = {secret for secret in secrets if secret}
    if len(text) >= _SHORTEST_IN_ENVIRONMENT:
        known.update(
            value
            for name, value in os.environ.items()
            if len(value) >= _SHORTEST_IN_ENVIRONMENT
            and value in text
            and _SECRET_NAME.search(name)
        )
    found = [match.span(match.lastindex or 0) for match in re.finditer(_SECRET_TEXT, text)]
    found += [match.span() for secret in known for match in re.finditer(re.escape(secret), text)]
    spans: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if spans and start <= spans[-1][1]:
            spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
        else:
            spans.append((start, end))
    return spans


def _redact_traceback(record: logging.LogRecord) -> bool:
    """A logging filter that hides keys in the traceback which a formatter will show."""
    if record.exc_info:
        record.exc_text = redact(logging.Formatter().formatException(record.exc_info))
    return True


logging.getLogger("loopwright").addFilter(_redact_traceback)


def secrets_in(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the values of settings that are named like secrets, at any depth."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from secrets_in(value)
        elif isinstance(value, str) and len(value.strip()) >= 6 and _SECRET_NAME.search(str(name)):
            yield value.strip().removeprefix("Bearer ")


def redact_plain(value: Any) -> Any:
    """Redact every text in a plain JSON value, and the fields that are named like secrets."""
    if isinstance(value, list):
        return list(map(redact_plain, value))
    if isinstance(value, dict):
        return {
            name: HIDDEN if names_a_secret(name, item) else redact_plain(item)
            for name, item in value.items()
        }
    return redact(value) if isinstance(value, str) else value


def names_a_secret(name: str, value: Any) -> bool:
    """Say whether a field is a secret. A plain `key` is one only if it looks like a token."""
    if not isinstance(value, str) or not _SECRET_NAME.search(name):
        return False
    return bool(re.search(_SURELY_SECRET_NAME, name) or re.fullmatch(_TOKEN, value))
