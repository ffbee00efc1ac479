"""Sets that iterate as they did in an earlier process, whose hash seed was another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...values.snapshot import fingerprint


def label_of(member: Any) -> str:
    """Return a name for a set's member or a dict's key that is the same in every process."""
    return fingerprint(member)[:12]


def in_order(members: Iterable[Any], labels: Sequence[str]) -> list[Any]:
    """Sort members as their labels are listed. Those that are not listed come last."""
    places = {label: place for place, label in enumerate(labels)}
    return sorted(members, key=lambda member: places.get(label_of(member), len(places)))


def ordered_set(kind: Any, members: list[Any]) -> Any:
    """Return a set of this class that iterates in this order, and is a plain one if that does."""
    plain = kind(members)
    return _ORDERED[kind](members) if kind in _ORDERED and list(plain) != members else plain


def kind_of(value: Any) -> type:
    """Return a value's class. An ordered set counts as the built-in one."""
    return type(value).__bases__[1] if isinstance(value, _Ordered) else type(value)


class _Ordered:
    _order: dict[Any, None]

    def __iter__(self) -> Iterator[Any]:
        members: Any = self
        yield from (member for member in self._order if member in members)
        added = kind_of(self).__iter__(members)  # type: ignore[attr-defined]
        yield from (member for member in added if member not in self._order)

    def __repr__(self) -> str:
        members = ", ".join(map(repr, self))
        if isinstance(self, frozenset):
            return f"frozenset({{{members}}})"
        return f"{{{members}}}" if members else "set()"


class _Set(_Ordered, set[Any]):
    def __init__(self, members: Iterable[Any] = ()) -> None:
        self._order = dict.fromkeys(members)
        super().__init__(self._order)

    def pop(self) -> Any:
        for member in self:
            self.remove(member)
            self._order.pop(member, None)
            return member
        return super().pop()


class _Frozenset(_Ordered, frozenset[Any]):
    def __new__(cls, members: Iterable[Any] = ()) -> _Frozenset:
        order = dict.fromkeys(members)
        self = super().__new__(cls, order)
        self._order = order
        return self


_ORDERED: dict[type, type] = {set: _Set, frozenset: _Frozenset}
_Set.__name__ = "set"
_Frozenset.__name__ = "frozenset"
