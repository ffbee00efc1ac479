"""Copying and comparing drafts, which may be values of any type."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

from .messages import File, Image, Message
from .snapshot import LONG_LIST, SCALARS, are_flat, fingerprint

_IMMUTABLE = SCALARS | {bytes, Message, Image, File}


def copy_of(draft: Any) -> Any:
    """Return a copy that no change to the draft can reach.

    A value that Python cannot copy, such as an open file, is returned as it is.
    """
    kind = type(draft)
    if kind in _IMMUTABLE:
        return draft
    try:
        return _copied(draft, {})
    except Exception:
        return draft


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """Like `deepcopy`, which takes many times as long over a chat's history, in every cycle."""
    kind = type(value)
    if kind is not list and kind is not dict:
        return deepcopy(value, memo)
    if id(value) in memo:
        return memo[id(value)]
    made = memo[id(value)] = value.copy()
    if len(value) >= LONG_LIST:  # these take no Python call for each item
        if _IMMUTABLE.issuperset(map(type, value if kind is list else value.values())):
            return made
        if kind is list and are_flat(value, _IMMUTABLE):
            # The memo keeps a dict that is there twice as one.
            made[:] = map(memo.setdefault, map(id, value), map(dict.copy, value))
            return made
    for key, item in enumerate(value) if kind is list else value.items():
        if type(item) not in _IMMUTABLE:
            made[key] = _copied(item, memo)
    return made


def can_be_copied(draft: Any) -> bool:
    try:
        deepcopy(draft)
    except Exception:
        return False
    return True


def is_unchanged(before: Any, after: Any) -> bool:
    """Say whether two drafts have the same content."""
    if type(before) in SCALARS or type(after) in SCALARS:
        return type(before) is type(after) and before == after
    if fingerprint(before) != fingerprint(after):
        return False
    # A fingerprint knows an object with no JSON form only by its class. `==` sees into arrays and
    # tables, and a pickle into objects that define no equality, whose copies are never equal.
    return _are_equal(before, after) or _pickle_alike(before, after)


def _are_equal(a: Any, b: Any) -> bool:
    try:
        equal = a == b
        return bool(equal.all() if hasattr(equal, "all") else equal)  # arrays compare by item
    except ValueError:  # tables, and arrays of other shapes or inside a list
        return False


def _pickle_alike(a: Any, b: Any) -> bool:
    import pickle

    try:
        return pickle.dumps(a) == pickle.dumps(b)
    except Exception:  # such as a class that is defined in a function
        return type(a) is type(b) and hasattr(a, "__dict__") and _are_equal(vars(a), vars(b))
