"""The JSON forms of usage, stop reasons and exceptions in journal entries."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import astuple
from typing import Any, get_args

from ..errors import StoreError
from ..messages import ToolCall
from ..result import Result
from ..stops import Stopped
from ..text import to_plain
from ..usage import NOTHING_SPENT, Usage
from .codec import is_plain

Entry = dict[str, Any]
ROOT, HEADER, OUTCOME = "r", "run", "outcome"

dump = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_STOPS = {kind.__name__: kind for kind in get_args(Stopped)}
_SECRET = re.compile("key|token|secret|passw|auth|cred|header|cookie", re.IGNORECASE)


def load(run_id: str, key: str, body: str) -> Entry:
    with suppress(ValueError):
        if isinstance(entry := json.loads(body), dict):
            return entry
    raise StoreError(
        f"The entry {key!r} of run {run_id!r} is damaged. Restore the store from a backup, "
        "or start the work again under a new run_id."
    )


def usage_to_json(usage: Usage) -> list[Any]:
    return list(astuple(usage))


def usage_of(entry: Mapping[str, Any], field: str = "usage") -> Usage:
    return Usage(*entry[field]) if field in entry else NOTHING_SPENT


def ending_to_json(result: Result[Any]) -> Entry:
    """Return how a call ended, leaving out what is usual."""
    ending: Entry = {}
    if result.stopped is not None:
        ending["stopped"] = {"type": type(result.stopped).__name__, **to_plain(result.stopped)}
    if not result.completed:
        ending["completed"] = False
    if result.cycles:
        ending["cycles"] = result.cycles
    return ending


def restore_ending(result: Result[Any], entry: Entry) -> None:
    if "stopped" in entry:
        fields = dict(entry["stopped"])
        if "call" in fields:
            fields["call"] = ToolCall(**fields["call"])
        result.stopped = _STOPS[fields.pop("type")](**fields)
    result.completed = entry.get("completed", True)
    result.cycles = entry.get("cycles", 0)


def error_to_json(error: Exception) -> Entry:
    """Return an exception's classes, its text and its simple attributes."""
    attributes = {
        name: value
        for name, value in vars(error).items()
        if not name.startswith("__")
        and not isinstance(value, list | dict)
        and is_plain(value)
        and not (isinstance(value, str) and _SECRET.search(name))
    }
    return {
        "classes": [
            _full_name(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)
        ],
        "text": str(error),
        "args": list(error.args) if is_plain(list(error.args)) else [str(error)],
        "attributes": attributes,
    }


def error_from_json(data: Entry) -> Exception:
    """Make a likeness of a recorded exception, of the nearest class that is already loaded.

    Nothing is imported, and no constructor of the application's runs.
    """
    loaded = {_full_name(kind): kind for kind in _subclasses(Exception)}
    text = data["text"]
    for name in data["classes"]:
        if (kind := loaded.get(name)) is None:
            continue
        with suppress(Exception):
            if str(error := _instance(kind, data)) == text:
                return error
        with suppress(Exception):  # its __str__ needs more than was recorded
            members = {"__str__": lambda _: text, "__module__": __name__}
            return _instance(type(kind.__name__, (kind,), members), data)
    return Exception(text)


def _instance(kind: type[Exception], data: Entry) -> Exception:
    builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: Exception = builtin.__new__(kind, *data["args"])
    builtin.__init__(error, *data["args"])  # type: ignore[misc]
    vars(error).update(data["attributes"])
    return error


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for subclass in type.__subclasses__(kind):
        yield from _subclasses(subclass)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
