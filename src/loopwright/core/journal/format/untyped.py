"""Values to JSON and back with no annotation at hand, by the classes that they have."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import Any

from .classes import class_name, loaded_class
from .codec import PLAIN, Codec, Unstorable, is_plain

_DEEPEST = 20
_SHORT = 256  # characters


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
        name = class_name(kind)
        if name.startswith("loopwright:"):
            with suppress(Unstorable):
                return PLAIN.encode(value, None)[0]
        return _codec_of(kind).encode(value, None)[0] | {"class": name}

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
        if "class" not in data:
            return PLAIN.decode(data, None)
        if (found := loaded_class(data["class"], object)) is None:
            raise Unstorable(f"the class {data['class']} is no longer there")
        return _codec_of(found).decode(data, None)


@lru_cache(maxsize=64)
def _codec_of(kind: Any) -> Codec:
    return Codec(lambda: kind)
