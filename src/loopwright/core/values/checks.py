"""Checks of configuration, with errors that name the fix."""

from __future__ import annotations

import math
from collections.abc import Iterable
from inspect import signature
from types import CoroutineType, FunctionType
from typing import Any

from .errors import ConfigError

MAY_HOLD_COROUTINES = frozenset({CoroutineType, list, tuple, dict})
# A loop that passes a large value along must not scan it in every step. The items of a long list
# are alike, so its ends speak for them. A dict's may all differ, until it is more of a table.
_SHORT_LIST = 4
_SHORT_RECORD = 32
_MOST_CONTAINERS = 32


def count(name: str, value: Any, *, minimum: int = 1) -> int:
    """Return `value` if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ConfigError(
            f"{name} must be a whole number of {minimum} or more, such as {name}=3, not {value!r}."
        )
    return value


def amount(name: str, value: Any) -> float:
    """Return `value` if it is a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"{name} must be a number above 0, such as {name}=2.5, not {value!r}.")
    return value


def choice(name: str, value: Any, known: Iterable[str]) -> None:
    """Refuse a `value` that is not one of `known`."""
    known = list(known)
    if value not in known:
        listed = ", ".join(map(repr, known))
        raise ConfigError(f"{name} must be one of {listed}, not {value!r}.{nearest(value, known)}")


def function(name: str, value: Any) -> None:
    """Refuse a `value` that cannot be called."""
    if not callable(value):
        raise ConfigError(
            f"{name} must be a function, not {type(value).__name__}. "
            "Pass the function itself, without calling it."
        )


def nearest(word: object, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the closest of `known`, or nothing when none is close."""
    from difflib import get_close_matches

    found = get_close_matches(str(word), list(known), n=1)
    return f" Did you mean {found[0]!r}?" if found else ""


def takes_one_argument(name: str, value: Any) -> None:
    """Refuse a function that cannot be called with just a message."""
    if type(value) is FunctionType and not vars(value):  # nothing stands in for its signature
        code = value.__code__
        if (code.co_argcount, code.co_kwonlyargcount) == (1, 0):
            return
    try:
        found = signature(value)
    except (TypeError, ValueError):  # some built-ins have none
        return
    try:
        found.bind(None)
    except TypeError:
        raise ConfigError(
            f"{name} must take one argument, but it takes ({', '.join(found.parameters)}). "
            "Give the others defaults, or bind them with functools.partial."
        ) from None


def refuse_coroutines(output: Any, name: str) -> None:
    """Raise if an output is work that was never awaited, or has some in its lists and dicts."""
    found = [output]
    for number, value in enumerate(found):  # which grows, breadth first
        kind = type(value)
        if kind is CoroutineType:
            _close_coroutines(output, set())
            raise ConfigError(
                f"{name!r} returned a coroutine, whose work has not run. Add an `await`."
            )
        if number >= _MOST_CONTAINERS:
            continue
        items = value.values() if kind is dict else value
        if len(items) > (_SHORT_LIST if kind is list else _SHORT_RECORD):
            items = next(iter(items)), next(reversed(items))
        for item in items:
            if type(item) in MAY_HOLD_COROUTINES:
                found.append(item)


def _close_coroutines(value: Any, seen: set[int]) -> None:
    """Close every coroutine in a value, or Python would add a warning for each to our error."""
    if type(value) is CoroutineType:
        value.close()
    elif type(value) in MAY_HOLD_COROUTINES and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if type(value) is dict else value:
            _close_coroutines(item, seen)
