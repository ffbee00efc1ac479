"""Values to JSON and back with no annotation at hand, by the classes that they have."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from functools import lru_cache
from typing import Any

from .classes import class_name, loaded_class
from .codec import PLAIN, Codec, Unstorable, is_plain
from .errors import error_from_json, error_to_json
from .sets import kind_of, ordered_set

_DEEPEST = 20
_SHORT = 256  # characters
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}


class UntypedSeries:
    """Encodes values one after another, or decodes them in the same order.

    A loop's drafts often extend each other, so a plain value is stored as what it adds to the
    last one of its type.
    """

    def __init__(self) -> None:
        self._last: dict[str, Any] = {}

    def encode(self, value: Any, depth: int = 0) -> Any:
        """Return a scalar as it is, and anything else as an object. Raises `Unstorable`."""
        kind: Any = type(value)
        if is_plain(value):
            if kind not in (str, list, dict):
                return value
            if kind is str and len(value) < _SHORT:  # such as feedback, between two drafts
                return value
            name = kind.__name__
            fields, _ = PLAIN.encode(value, self._last.get(name))
            self._last[name] = value
            return value if kind is str and "shared" not in fields else fields | {"plain": name}
        if depth > _DEEPEST:
            raise Unstorable("it is nested too deeply")
        if kind is dict:
            return {"dict": [self.encode(pair, depth + 1) for pair in value.items()]}
        if kind in (list, tuple):
            return {kind.__name__: [self.encode(item, depth + 1) for item in value]}
        if isinstance(value, Exception):  # that a flow has collected, and a replay has a copy of
            return {"error": error_to_json(value)}
        name = class_name(kind)
        if name.startswith("loopwright:"):
            with suppress(Unstorable):
                return PLAIN.encode(value, None)[0]
        try:
            return _codec_of(kind).encode(value, None)[0] | {"class": name}
        except Unstorable:
            if (parts := _taken_apart(value)) is None:
                raise
        # Its class does not say what it holds, as with a set of UUIDs or a generic dataclass.
        return {"class": class_name(kind_of(value)), "parts": self.encode(parts, depth + 1)}

    def decode(self, data: Any) -> Any:
        if isinstance(data, str) and len(data) >= _SHORT:
            self._last["str"] = data
        if not isinstance(data, dict):
            return data
        if name := data.get("plain"):
            value = self._last[name] = PLAIN.decode(data, self._last.get(name))
            return value
        for kind in (dict, list, tuple):
            if kind.__name__ in data:
                return kind(map(self.decode, data[kind.__name__]))
        if "error" in data:
            return error_from_json(data["error"])
        if "class" not in data:
            return PLAIN.decode(data, None)
        if (found := loaded_class(data["class"], object)) is None:
            raise Unstorable(f"the class {data['class']} is no longer there")
        if "parts" in data:
            return _put_together(found, self.decode(data["parts"]))
        return _codec_of(found).decode(data, None)


def _taken_apart(value: Any) -> Any:
    """Return what `_put_together` makes the value from, or `None` if its class is none of these."""
    kind = kind_of(value)
    if kind is float:
        return repr(value)
    if kind in (set, frozenset):
        return list(value)
    if kind is deque:
        return [list(value), value.maxlen]
    if kind is OrderedDict:
        return dict(value)
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return [value.default_factory.__name__, dict(value)]
    if not dataclasses.is_dataclass(kind) or kind.__new__ is not object.__new__:
        return None
    names = {field.name for field in dataclasses.fields(kind)}
    own = getattr(value, "__dict__", {}).keys() - {"__orig_class__"}
    if own - names or not all(hasattr(value, name) for name in names):
        return None
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}


def _put_together(kind: Any, parts: Any) -> Any:
    if kind in (set, frozenset):
        return ordered_set(kind, parts)
    if kind is deque:
        return deque(*parts)
    if kind is defaultdict:
        return defaultdict(_FACTORIES[parts[0]], parts[1])
    if kind in (float, OrderedDict):
        return kind(parts)
    if not dataclasses.is_dataclass(kind):
        raise Unstorable(f"the class {class_name(kind)} is no longer a dataclass")
    value = object.__new__(kind)  # type: ignore[arg-type]
    for field in dataclasses.fields(kind):
        part = parts[field.name] if field.name in parts else _default_of(field, kind)
        object.__setattr__(value, field.name, part)
    return value


def _default_of(field: dataclasses.Field[Any], kind: Any) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    if field.default is dataclasses.MISSING:
        raise Unstorable(f"the class {class_name(kind)} has a new field with no default")
    return field.default


@lru_cache(maxsize=64)
def _codec_of(kind: Any) -> Codec:
    return Codec(lambda: kind)
