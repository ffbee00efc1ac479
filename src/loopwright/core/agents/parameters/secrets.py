"""Which values are keys. They are never parameters, and never count in a fingerprint."""

from __future__ import annotations

import re
from typing import Any

from ...values.redaction import HIDDEN, names_a_secret, redact

_SECRET_NAME = re.compile(
    r"((api|access|private|auth|secret).?key|token|secret|passw(or)?d|passphrase|authorization"
    r"|^auth|credentials?|cookies?|(api|access|private|secret).?keys|access_key_id)$",
    re.IGNORECASE,
)
_MARKER = re.compile(r"(stop|end|eos|bos|pad|start|sep|mask|per).?token$", re.IGNORECASE)
_KEY_HOLDER = re.compile(r"(Auth|Credentials?|Cookies?|CookieJar|Secret(Str|Bytes)?)$")
_PRIVATE_KEY = re.compile(r"_(\w+_)?(key|secret|password|auth)(_\w+)?")
# One word with a digit, as keys are, perhaps after "Bearer". Prose is never taken for a key.
_KEY_LIKE = re.compile(r"(?:\w+ )?(?=\S{8})(?:sk-|\S*[\d@=])\S*\s*")


def is_secret(name: object, value: Any) -> bool:
    """Say whether a named value is a key, or the empty place for one."""
    if not isinstance(name, str) or not isinstance(value, str | bytes | None):
        return False
    if _SECRET_NAME.search(name):
        return not _MARKER.search(name)
    return isinstance(value, str) and names_a_secret(name, value) and _is_key_like(value)


def is_surely_secret(name: object, value: Any) -> bool:
    """Like `is_secret`, but not for a sentence, nor for a short word that is a `token`."""
    if not is_secret(name, value):
        return False
    if not isinstance(value, str):
        return True
    is_vague = re.fullmatch("_*(token|secret)", str(name), re.IGNORECASE) is not None
    return len(value.split()) <= 2 and not (is_vague and 0 < len(value) < 8)


def holds_a_key(cls: type) -> bool:
    """Say whether a library's class is there for that, as a `BasicAuth` or a `SecretStr` is."""
    return _KEY_HOLDER.search(cls.__name__) is not None


def is_secret_attribute(name: str, value: Any) -> bool:
    """Like `is_surely_secret`, for a library's object, which may keep a key in any form."""
    if isinstance(value, str | bytes):
        return is_surely_secret(name, value) or _PRIVATE_KEY.fullmatch(name) is not None
    return is_secret(name, None)


def is_header_with_key(value: Any) -> bool:
    """Say whether this is a name and a key, as libraries keep their headers in tuples."""
    if type(value) is not tuple or len(value) not in (2, 3):
        return False
    name = value[0].decode("latin-1") if isinstance(value[0], bytes) else value[0]
    return value[-1] is not None and is_surely_secret(name, value[-1])


def without_keys(text: str) -> str:
    """Hide a text that is a key, or the password in an address."""
    if not _is_key_like(text):
        return text
    return HIDDEN if text.startswith(("Bearer ", "Basic ")) else redact(text)


def _is_key_like(text: str) -> bool:
    return _KEY_LIKE.fullmatch(text) is not None
