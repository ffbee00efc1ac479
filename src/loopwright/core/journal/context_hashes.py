"""Whose a stored conversation is: a hash of its `context=`, which is itself never stored."""

from __future__ import annotations

import os
from typing import Any

from ..kernel.call import Call
from ..layers.memory.forks import is_same_context
from ..values.snapshot import fingerprint, snapshot
from .format.classes import class_name
from .format.codec import Unstorable
from .format.untyped import UntypedSeries


class _HashedContext:
    """Stands for a `context=`, which a store does not keep. It is equal to those of its hash."""

    def __init__(self, salt: str, digest: str) -> None:
        self.salt = salt
        self.digest = digest

    def __eq__(self, other: object) -> bool:
        return self.digest == _hash_of(other, self.salt)

    __hash__ = None  # type: ignore[assignment]


def _hash_of(context: Any, salt: str) -> str | None:
    """Hash a context that is equal to its copies. No hash can tell who another stands for."""
    try:
        copy = UntypedSeries().decode(UntypedSeries().encode(context))
    except (Unstorable, TypeError, ValueError):
        return None
    if not is_same_context(copy, context):
        return None
    return fingerprint([salt, class_name(type(context)), snapshot(context)])[:32]


def context_to_json(context: Any, flow: Call) -> list[str] | None:
    """Return a salt and a hash, nothing for the flow's own context, or `None` if neither fits."""
    if isinstance(context, _HashedContext):
        return [context.salt, context.digest]
    salt = os.urandom(8).hex()
    if (digest := _hash_of(context, salt)) is not None:
        return [salt, digest]
    return [] if context is _context_of(flow) else None


def context_from_json(saved: list[str] | None, flow: Call) -> Any:
    """Return what stands for the context. If nothing fitted it, that is equal to no other."""
    if saved:
        return _HashedContext(*saved)
    context = None if saved is None else _context_of(flow)
    return object() if context is None else context  # which no call without one may go on with


def _context_of(flow: Call) -> Any:
    given = (call.options["context"] for call in flow.lineage() if "context" in call.options)
    return next(given, None)
