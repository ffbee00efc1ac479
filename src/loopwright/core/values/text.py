"""Any value as text or JSON, for people and models to read. The conversion may lose detail."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from .messages import File, Image, Message
from .redaction import redact

_WIDEST_INT = 14_000  # bits; Python refuses to write a longer one in decimal


def to_text(value: Any) -> str:
    """Return JSON for models, dataclasses, dicts and lists, nothing for `None`, else `str`."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if type(value) in (int, float):
        return str(value)
    structured = isinstance(value, Mapping | list | tuple) or _is_record(value)
    if structured and not isinstance(value, Message):
        return json.dumps(to_plain(value), ensure_ascii=False)
    return error_text(value) if isinstance(value, BaseException) else str(value)


def error_text(error: BaseException) -> str:
    """Return an exception's text, with no keys in it."""
    return redact(_printed(error))


def _printed(value: Any) -> str:
    try:
        return str(value)
    except Exception:  # such as a row that has lost its database
        return f"<{type(value).__name__}>"


def to_plain(value: Any, depth: int = 0) -> Any:
    """Return the nearest plain JSON value. It never fails: what has no JSON form becomes text."""
    if value is None or type(value) in (str, bool):
        return value
    if type(value) is int:
        return value if value.bit_length() <= _WIDEST_INT else hex(value)
    try:
        return _nearest(value, depth)
    except Exception:
        return _printed(value)


def _nearest(value: Any, depth: int) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if depth > 60:  # probably a value that holds itself
        return "..."
    if isinstance(value, (dict, Mapping)):  # `dict` is much the quicker to check
        table = {}
        for key, item in value.items():
            name = key if type(key) is str else str(to_plain(key))
            table[name] = item if type(item) is str else to_plain(item, depth + 1)
        return table
    if isinstance(value, (list, tuple, set, frozenset)):
        return [to_plain(item, depth + 1) for item in value]
    if isinstance(value, BaseException):
        return {"type": type(value).__name__, "message": error_text(value)}
    if is_dataclass(value) and not isinstance(value, type):
        return {f.name: to_plain(getattr(value, f.name), depth + 1) for f in fields(value)}
    if hasattr(value, "__next__"):  # pydantic would use it up
        return _printed(value)
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, fallback=_fallback, by_alias=False, inf_nan_mode="strings")


def _fallback(value: Any) -> str:
    return error_text(value) if isinstance(value, BaseException) else _printed(value)


def room_after(value: Any, room: int) -> int:
    """Return about how many of `room` characters a plain value leaves. It gives up below 0."""
    if isinstance(value, str):
        return room - len(value)
    if isinstance(value, (list, tuple, dict)):
        room -= 20  # which also ends a value that holds itself
        for item in value.values() if isinstance(value, dict) else value:
            if room < 0:
                break
            room = room - 1 - len(item) if type(item) is str else room_after(item, room - 1)
    return room


def shorten(text: str, limit: int) -> str:
    """Cut a text to `limit` characters, saying how many are left out."""
    return text if len(text) <= limit else f"{text[:limit]}... ({len(text) - limit:,} more)"


def describe_task(task: Any) -> str:
    """Return the start of a message, with a word in place of each picture and file."""
    if isinstance(task, Image | File):
        return f"[{type(task).__name__.lower()}]"
    if isinstance(task, list | tuple) and any(isinstance(each, Image | File) for each in task):
        task = "\n".join(map(describe_task, task))
    text = to_text(task)
    return text if len(text) <= 2000 else f"{text[:1999]}…"


def name_of(function: Any) -> str:
    """Return a function's name, looking through partials and at the class of a callable object."""
    while not hasattr(function, "__name__") and hasattr(function, "func"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _is_record(value: Any) -> bool:
    return not isinstance(value, type) and (is_dataclass(value) or hasattr(value, "model_dump"))
