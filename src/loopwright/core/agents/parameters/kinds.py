"""Plain data, and which kinds of it a parameter takes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from ...values.hints import resolve

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a text"}
_LISTS = (list, tuple, Sequence, Iterable, Collection)
_TABLES = (dict, Mapping)
_resolve = lru_cache(maxsize=1024)(resolve)
ANY_DATA = bool | int | float | str | list[Any] | dict[str, Any] | None


def is_plain(value: Any) -> bool:
    """Say whether a value is made only of what a file can hold."""
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(type(name) is str and is_plain(item) for name, item in value.items())
    return value is None or type(value) in _WORDS


def as_plain(value: Any) -> Any:
    """Return a copy of plain data, with lists for tuples. Anything else stays as it is."""
    if type(value) in (list, tuple):
        return list(map(as_plain, value))
    if type(value) is dict:
        return {name: as_plain(item) for name, item in value.items()}
    return value


def is_unchanged(old: Any, new: Any) -> bool:
    if not (is_plain(old) and is_plain(new)):
        return old is new
    # Python has True == 1, and a constructor may refuse one of them.
    return as_plain(old) == as_plain(new) and isinstance(old, bool) == isinstance(new, bool)


def hint_for(function: Any, annotation: Any, value: Any, *, is_annotated: bool = True) -> Any:
    """Return a parameter's type: its annotation, or else what its value suggests."""
    hint = _resolve(function, annotation) if isinstance(annotation, str) else annotation
    hint = hint if is_annotated else Any
    if is_annotated and value in ((), []) and Any in _alternatives(hint):
        return Any  # the place for a step or a list of them
    if describe(hint) and accepts(hint, value):
        return hint
    if value is None:  # an annotation with no plain data in it is the place for a function
        return hint if is_annotated else ANY_DATA
    if is_annotated and value in ((), [], {}) and hint is not Any:
        return hint
    suggested = {int: float, tuple: list}.get(type(value), type(value))
    return suggested | None if accepts(hint, None) else suggested


def accepts(hint: Any, value: Any) -> bool:
    """Say whether plain data is of a type."""
    return any(_is_of(each, value) for each in _alternatives(hint))


def describe(hint: Any) -> str:
    """Name the plain data that a type takes, apart from `None`. Empty if it takes none."""
    return " or ".join(dict.fromkeys(filter(None, map(_words, _alternatives(hint)))))


def _alternatives(hint: Any) -> list[Any]:
    hint = getattr(hint, "__value__", hint)  # an alias made by a `type` statement
    if get_origin(hint) is Annotated:
        return _alternatives(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return [each for part in get_args(hint) for each in _alternatives(part)]
    return [hint]


def _is_of(hint: Any, value: Any) -> bool:
    origin = get_origin(hint) or hint
    inner = [each for each in get_args(hint) if each is not ...]
    if origin is Literal:
        return any(is_unchanged(each, value) for each in inner)
    if origin in _LISTS:
        return type(value) in (list, tuple) and all(_is_item(inner, item) for item in value)
    if origin in _TABLES:
        return type(value) is dict and all(_is_item(inner[1:], item) for item in value.values())
    return type(value) is origin or (origin is float and type(value) is int)


def _is_item(hints: list[Any], item: Any) -> bool:
    return not hints or any(hint is Any or accepts(hint, item) for hint in hints)


def _words(hint: Any) -> str:
    origin = get_origin(hint) or hint
    inner = get_args(hint)
    if origin is Literal:
        return " or ".join(f'"{each}"' if type(each) is str else str(each) for each in inner)
    if origin in _LISTS:
        if not inner or inner[0] is Any:
            return "a list"
        items = describe(inner[0])
        return {"": "", "a text": "a list of texts"}.get(items, "a list")
    if origin in _TABLES:
        return "a table"
    return _WORDS.get(origin, "") if isinstance(origin, type) else ""
