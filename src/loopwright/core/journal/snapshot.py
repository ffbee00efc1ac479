"""A value's canonical form and hash. Both are part of the stored format: never change them."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from operator import is_
from typing import Any

from ..messages import Message, message_to_json

SCALARS = frozenset({str, int, float, bool, type(None)})
_LONG = 16  # items in a list whose hash is worth resuming
_DEEPEST = 100
_dumps = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode

# Hashing all of a growing list at every step would take quadratic time, so the hashers of the
# latest long lists are kept, to be continued by a list that extends one.
_recent: deque[tuple[list[Any], Any]] = deque(maxlen=4)


def snapshot(value: Any, depth: int = 0) -> Any:
    """Return a copy in plain JSON values that is the same in every process.

    An object with no such form counts by its class name alone.
    """
    kind = type(value)
    if kind in SCALARS:
        return value
    if depth > _DEEPEST:
        return "<nested too deeply>"
    depth += 1
    if isinstance(value, list | tuple):
        if SCALARS.issuperset(map(type, value)):
            return list(value)
        return [snapshot(item, depth) for item in value]
    if isinstance(value, Mapping):
        return {
            key if type(key) is str else _dumps(snapshot(key, depth)): snapshot(item, depth)
            for key, item in value.items()
        }
    if isinstance(value, set | frozenset):
        return sorted((snapshot(item, depth) for item in value), key=_dumps)
    return _object(value, depth)


def _object(value: Any, depth: int) -> Any:
    if isinstance(value, BaseException):  # as a replayed one would be
        return {"error": str(value)}
    if isinstance(value, Enum):
        return snapshot(value.value, depth)
    if isinstance(value, Message):
        return snapshot(message_to_json(value), depth)
    if isinstance(value, bytes | bytearray):
        return value.hex()
    if is_dataclass(value) and not isinstance(value, type):
        return {f.name: snapshot(getattr(value, f.name), depth) for f in fields(value)}
    if hasattr(type(value), "model_fields"):
        return snapshot(dict(value), depth)
    if hasattr(value, "__next__"):  # pydantic would use it up
        return "<iterator>"
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, fallback=lambda other: f"<{type(other).__name__}>")


def same(a: Any, b: Any) -> bool:
    """Compare plain values strictly: unlike `==`, it tells 1 from 1.0 and from True."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is list:
        return len(a) == len(b) and starts_with(a, b)
    if type(a) is dict:
        return a.keys() == b.keys() and all(map(same, a.values(), map(b.get, a)))
    return bool(a == b)


def starts_with(items: list[Any], start: list[Any]) -> bool:
    return len(items) >= len(start) and (
        all(map(is_, items, start)) or all(map(same, items, start))
    )


def digest(tree: Any) -> str:
    """Hash a snapshot, which must not be changed afterwards."""
    from hashlib import sha256

    return sha256(_dumps(_condensed(tree, 0)).encode()).hexdigest()[:32]


def fingerprint(value: Any) -> str:
    return digest(snapshot(value))


def _condensed(tree: Any, depth: int) -> Any:
    """Replace the long lists near the top with their hashes."""
    if depth < 4 and type(tree) is dict:
        return {key: _condensed(item, depth + 1) for key, item in tree.items()}
    if depth < 4 and type(tree) is list:
        if len(tree) >= _LONG:
            return {"<list>": _list_digest(tree)}
        return [_condensed(item, depth + 1) for item in tree]
    return tree


def _list_digest(items: list[Any]) -> str:
    from hashlib import sha256

    hasher, done = sha256(), 0
    for earlier, state in tuple(_recent):
        if starts_with(items, earlier):
            hasher, done = state.copy(), len(earlier)
            break
    if done < len(items):
        hasher.update(f"{_dumps(items[done:])[1:-1]},".encode())
        _recent.appendleft((items, hasher))
    return hasher.hexdigest()
