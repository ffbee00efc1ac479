"""Refusing JSON that Python reads, but that is ambiguous or that no store could keep."""

from __future__ import annotations

import math
from typing import Any, TypeVar

T = TypeVar("T")
_DEEPEST = 90  # a store takes 100 levels, and a conversation needs some of them itself


def flaw(value: Any, depth: int = 0) -> str:
    """Say why `value` is no JSON that a store could keep, or return nothing."""
    if isinstance(value, float) and not math.isfinite(value):
        return f"with {value}, which is not a finite number"
    if not isinstance(value, (dict, list)):
        return ""
    if depth >= _DEEPEST:
        return f"nested over {_DEEPEST} deep"
    for item in value.values() if isinstance(value, dict) else value:
        if found := flaw(item, depth + 1):
            return found
    return ""


def storable(value: T) -> T:
    """Return `value`, or raise `ValueError` with its flaw."""
    if found := flaw(value):
        raise ValueError(found)
    return value


def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that raises `ValueError` if a key has two different values."""
    found = dict(pairs)
    if len(found) < len(pairs) and any(found[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return found
