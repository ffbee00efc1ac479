"""Stored exceptions: to JSON without their secrets, and back as copies.

An error has `classes`, each `module:name` and its own first. The library's are `loopwright:name`,
whatever follows `loopwright` there. It has `text`, and as needed `repr`, `attributes`, `details`
and, for a group, `args` and `members`. `attributes` holds scalars. `details` holds the others,
among them `args`, `__notes__` and `__cause__`, each as [tag, content]. The tags are `list`,
`tuple`, `set`, `frozenset`, `dict` (as pairs), `bytes` (as UTF-8 with surrogate escapes), `enum`
(class and value), `error` and, as text, `float`, `decimal`, `date`, `datetime`, `uuid`, `path` and
`posix`.

Any text that quotes a key from one of a run's errors is hashed and stored with `[hidden]` there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

from ...values.errors import LoopwrightError
from ...values.redaction import HIDDEN, names_a_secret, redact
from .classes import StandIn, class_name, loaded_class
from .details import NotKept, detail_from_json, detail_to_json

_DEEPEST = 3  # exceptions that an exception holds, or was raised from
_VALIDATION = "pydantic_core._pydantic_core:ValidationError"


def error_to_json(
    error: Exception, hide: Callable[[str], str] = redact, depth: int = 0
) -> dict[str, Any]:
    """Return all that a copy of an exception needs. Every text passes through `hide`."""

    def nested(inner: Exception) -> dict[str, Any]:
        if depth >= _DEEPEST:
            raise NotKept
        return error_to_json(inner, hide, depth + 1)

    kinds = [kind for kind in type(error).__mro__ if issubclass(kind, Exception)]
    classes = list(dict.fromkeys(map(class_name, kinds)))
    data: dict[str, Any] = {"classes": classes, "text": type(error).__name__}
    with suppress(Exception):
        data["text"] = hide(str(error))
        if (shown := hide(repr(error))) != f"{type(error).__name__}({data['text']!r})":
            data["repr"] = shown
    if isinstance(error, ExceptionGroup):
        data["args"] = [hide(error.message)]
        data["members"] = [error_to_json(member, hide, depth) for member in error.exceptions]
    for name, value in _parts(error, is_validation=_VALIDATION in classes):
        with suppress(NotKept):
            kept = HIDDEN if names_a_secret(name, value) else detail_to_json(value, hide, nested)
            data.setdefault("details" if type(kept) is list else "attributes", {})[name] = kept
    return data


def _parts(error: Exception, *, is_validation: bool) -> Iterator[tuple[str, Any]]:
    """Yield the attributes that an `except` block might read."""
    if not isinstance(error, ExceptionGroup):
        if not _has_only_its_text(error):
            yield "args", error.args
        slots = ((name, getattr(error, name, None)) for name in _slots(type(error)))
        yield from ((name, value) for name, value in slots if value is not None)
    yield from ((name, value) for name, value in vars(error).items() if not name.startswith("__"))
    notes = getattr(error, "__notes__", ())
    if notes := [note for note in notes if not str(note).startswith("in step ")]:
        yield "__notes__", notes
    # The cause of one of ours is a provider's or a driver's, with keys that only its adapter knows.
    if error.__cause__ is not None and not isinstance(error, LoopwrightError):
        yield "__cause__", error.__cause__
    if is_validation:
        validation: Any = error
        yield "_recorded", (validation.title, list(map(_complaint, validation.errors())))


def _has_only_its_text(error: Exception) -> bool:
    return list(map(type, error.args)) == [str] and type(error).__str__ is BaseException.__str__


def _slots(kind: type) -> list[str]:
    """Return the attributes that lie outside `__dict__`, such as an OSError's filename."""
    members = (item for base in kind.__mro__ for item in vars(base).items())
    slots = (name for name, member in members if isinstance(member, MemberDescriptorType))
    # An AttributeError's `obj` is whatever the step was working on, and no part of the error.
    return [name for name in slots if not name.startswith("__") and name != "obj"]


def _complaint(complaint: dict[str, Any]) -> dict[str, Any]:
    """Return one of pydantic's errors, with a mere name for an input that cannot be kept."""
    given = complaint["input"]
    try:
        detail_to_json(given, str, str)
    except NotKept:
        given = f"<{type(given).__name__}>"
    is_secret = any(names_a_secret(str(name), given) for name in complaint["loc"])
    return complaint | {"input": HIDDEN if is_secret else given}


def error_from_json(data: dict[str, Any]) -> Exception:
    """Make a copy of a recorded exception, of the nearest class that is already loaded.

    Nothing is imported, and no constructor of the application's runs.
    """
    text = data["text"]
    shown = data.get("repr")
    for name in data["classes"]:
        if (kind := loaded_class(name, Exception)) is None:
            continue
        with suppress(Exception):
            error = _instance(kind, data)
            if str(error) == text and shown in (None, repr(error)):
                return error
        with suppress(Exception):  # its text needs more than was recorded
            return _instance(_stand_in(kind, text, shown), data)
    return Exception(text)


def _stand_in(kind: type[Exception], text: str, shown: str | None) -> type[Exception]:
    members: dict[str, Any] = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    members["__str__"] = lambda _: text
    if shown is not None:
        members["__repr__"] = lambda _: shown
    if class_name(kind) == _VALIDATION:
        members |= _VALIDATION_MEMBERS
    return type(kind.__name__, (kind, StandIn), members)


def _instance(kind: Any, data: dict[str, Any]) -> Exception:
    parts = dict(data.get("attributes", {}))
    for name, detail in data.get("details", {}).items():
        with suppress(NotKept):
            parts[name] = detail_from_json(detail, error_from_json)
    args = parts.pop("args", data.get("args", [data["text"]]))
    if "members" in data:
        args = [*args, list(map(error_from_json, data["members"]))]
    if _VALIDATION in data["classes"] and hasattr(kind, "from_exception_data"):
        quote = {"type": "recorded", "loc": (), "msg": data["text"], "input": None}
        title, _ = parts.setdefault("_recorded", ("an earlier run", [quote]))  # as in format 1
        error: Exception = kind.from_exception_data(title, [])
    else:
        builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        error = builtin.__new__(kind, *args)
        with suppress(TypeError):  # such as a UnicodeDecodeError whose bytes were not kept
            builtin.__init__(error, *args)
    for name, value in parts.items():
        if name == "__cause__" or isinstance(getattr(kind, name, None), MemberDescriptorType):
            with suppress(AttributeError, TypeError):
                BaseException.__setattr__(error, name, value)
        else:
            vars(error)[name] = value
    return error


def _errors(error: Any, **included: bool) -> list[dict[str, Any]]:
    options = {"include_url": "url", "include_context": "ctx", "include_input": "input"}
    dropped = {options[name] for name, is_wanted in included.items() if not is_wanted}
    _, complaints = vars(error)["_recorded"]
    return [
        {name: item for name, item in each.items() if name not in dropped} for each in complaints
    ]


def _errors_as_json(error: Any, *, indent: int | None = None, **included: bool) -> str:
    from pydantic_core import to_json

    return to_json(_errors(error, **included), indent=indent, fallback=str).decode()


# pydantic's class can be made in one way only, which would give other texts.
_VALIDATION_MEMBERS = {
    "errors": _errors,
    "json": _errors_as_json,
    "error_count": lambda error: len(_errors(error)),
}
