"""Values to JSON and back with no annotation at hand, by the classes that they have."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import Any

from ...values.snapshot import SCALARS
from .classes import class_name, loaded_class
from .codec import PLAIN, Codec, Unstorable, is_plain


def untyped_to_json(value: Any, depth: int = 0) -> Any:
    """Return a scalar as it is, and anything else as an object. Raises `Unstorable`."""
    kind = type(value)
    if is_plain(value):
        return value if kind in SCALARS else {"value": value}
    if depth > 20:
        raise Unstorable("it is nested too deeply")
    if kind is dict:
        return {"dict": [untyped_to_json(pair, depth + 1) for pair in value.items()]}
    if kind in (list, tuple):
        return {kind.__name__: [untyped_to_json(item, depth + 1) for item in value]}
    name = class_name(kind)
    if name.startswith("loopwright:"):
        with suppress(Unstorable):
            return PLAIN.encode(value, None)[0]
    return _codec_of(kind).encode(value, None)[0] | {"class": name}


def untyped_from_json(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    for kind in (dict, list, tuple):
        if kind.__name__ in data:
            return kind(map(untyped_from_json, data[kind.__name__]))
    if "class" not in data:
        return PLAIN.decode(data, None)
    if (found := loaded_class(data["class"], object)) is None:
        raise Unstorable(f"the class {data['class']} is no longer there")
    return _codec_of(found).decode(data, None)


@lru_cache(maxsize=64)
def _codec_of(kind: Any) -> Codec:
    return Codec(lambda: kind)
