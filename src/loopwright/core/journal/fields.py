"""Letting a class gain a field with a default while a run that uses it waits.

Hashes tell whether a step or a question is the one that was recorded, and the new field would
change them all. So a run notes the fields that each class has when it first hashes one of its
objects. A field that is not among them counts only where it differs from its default.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from .format.classes import class_name
from .format.entries import Entry


class KnownFields:
    """The `fields` in a run's header. If they `have_changed`, it goes with the next entry."""

    def __init__(self, header: Callable[[], Entry]) -> None:
        self.have_changed = False
        self._header = header
        self._gained: dict[type, dict[str, Any]] = {}  # with their defaults

    def __call__(self, value: Any, names: list[str]) -> list[str]:
        """Return those of a record's fields that count in its hash."""
        kind = type(value)
        if kind not in self._gained:
            self._gained[kind] = self._gained_by(kind)
        if not (gained := self._gained[kind]):
            return names
        return [name for name in names if not _is_default(value, name, gained)]

    def _gained_by(self, kind: Any) -> dict[str, Any]:
        module, _, name = class_name(kind).partition(":")  # a script's module changes its name
        if module == "loopwright":
            return {}
        defaults = _defaults(kind)
        header = self._header()
        if name not in header.get("fields", {}):
            header["fields"] = header.get("fields", {}) | {name: list(defaults)}
            self.have_changed = True
        return {key: each for key, each in defaults.items() if key not in header["fields"][name]}


def _defaults(kind: Any) -> dict[str, Any]:
    """Return a class's fields, each with its default or else `MISSING`."""
    if is_dataclass(kind):
        found = [(each.name, each.default, each.default_factory) for each in fields(kind)]
    else:
        found = [
            (name, each.default, each.default_factory or MISSING)
            for name, each in kind.model_fields.items()
        ]
    return {name: _Made(make) if make is not MISSING else default for name, default, make in found}


class _Made:
    """A default that a factory makes. It is called only for a field that a class has gained."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self.make = make


def _is_default(value: Any, name: str, gained: dict[str, Any]) -> bool:
    if name not in gained:
        return False
    try:
        default = gained[name].make() if isinstance(gained[name], _Made) else gained[name]
        return bool(getattr(value, name) == default)
    except (TypeError, ValueError):  # a factory that takes arguments, or an array
        return False
