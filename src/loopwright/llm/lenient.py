"""Reading JSON as models write it. A form is forgiven only if it can mean one thing."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from ..models.json_values import storable, without_conflicts
from .errors import Invalid, Location

T = TypeVar("T")

_MOST_LAYERS = 8  # of JSON text within JSON text
_FENCE = r"(?is)(```|~~~|`)(?:json\b|\w*[ \t]*\r?\n)?(.*?)\1?"
_OPENING = re.compile(r"[{\[]")
_INTRODUCED = r"(?:[:\n]|(?:```|~~~)\w*)\Z"
_CONCLUDED = re.compile(r"[ \t.]*(?:[\r\n]|```|~~~|\Z)")
# Strings come first, so that nothing inside one is touched.
_TOKEN = (
    r"""(?s)"(?:[^"\\]|\\.)*+"?|'((?:[^'\\]|\\.)*+)('?)|\b(?:True|False|None)\b|,(?=\s*+[}\]])"""
)
_AS_JSON = {"True": "true", "False": "false", "None": "null", ",": ""}
_REQUOTED = {"\\'": "'", '"': '\\"'}


def parse(text: str) -> Any:
    """Return the one JSON value that `text` stands for, or raise `ValueError`.

    It may have a code fence, a line of introduction or conclusion, trailing commas, raw line
    breaks in its strings, or Python's quotes and constants. What was cut off is never completed.
    """
    text = text.strip().removeprefix("\ufeff")
    if fenced := re.fullmatch(_FENCE, text):
        text = fenced[2]
    try:
        return _loads(text)
    except ValueError:
        if (alone := _set_apart(text)) is None:
            raise
    return _loads(alone)


def _set_apart(text: str) -> str | None:
    """Return all from the first bracket to the last, unless that is a part of a sentence."""
    opening = _OPENING.search(text)
    end = max(text.rfind("}"), text.rfind("]")) + 1
    if opening is None or _OPENING.search(text, end):  # a second value was begun
        return None
    before = f"\n{text[: opening.start()]}".rstrip(" \t")[-20:]
    is_apart = re.search(_INTRODUCED, before) and _CONCLUDED.match(text, end)
    return text[opening.start() : end] if is_apart else None


def _loads(text: str) -> Any:
    try:
        value = json.loads(
            re.sub(_TOKEN, _as_json, text), strict=False, object_pairs_hook=without_conflicts
        )
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return storable(value)


def _as_json(token: re.Match[str]) -> str:
    if token[2]:
        inner = re.sub(r'\\.|"', lambda each: _REQUOTED.get(each[0], each[0]), token[1])
        return f'"{inner}"'
    return _AS_JSON.get(token[0], token[0])


def validated(validate: Callable[[Any], T], value: Any) -> T:
    """Return `validate(value)`, reading JSON text as the list or object that is expected there.

    Only the places that `validate` refuses are read, so a text stays text wherever it may.
    """
    for _ in range(_MOST_LAYERS):
        try:
            return validate(value)
        except Invalid as invalid:
            decoded = _decoded(value, invalid.mistyped)
            if decoded == value:
                raise
            value = decoded
    return validate(value)


def _decoded(value: Any, paths: list[Location]) -> Any:
    if isinstance(value, str):
        try:
            inner = _loads(value)
        except ValueError:
            return value
        return inner if isinstance(inner, list | dict) else value
    if not isinstance(value, list | dict):
        return value
    copy: Any = value.copy()
    keys = value if isinstance(value, dict) else range(len(value))
    below: dict[str | int, list[Location]] = {}
    for path in paths:
        # pydantic puts the names of a union's members among the keys.
        if (at := next((n for n, key in enumerate(path) if key in keys), None)) is not None:
            below.setdefault(path[at], []).append(path[at + 1 :])
    for key, rest in below.items():
        copy[key] = _decoded(copy[key], rest)
    return copy
