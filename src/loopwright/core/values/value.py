"""Equality, a hash and a repr for frozen dataclasses, written once.

`dataclass` compiles those three for each class, which is half of what the class adds to the import.
These give the same answers more slowly, so a class that steps compare keeps its own `eq`.
"""

from __future__ import annotations

from dataclasses import Field, fields
from reprlib import recursive_repr
from typing import Any, ClassVar


class Value:
    """The base of a `@dataclass(frozen=True, repr=False)`, most often with `eq=False`."""

    __slots__ = ()
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return _compared(self) == _compared(other)

    def __hash__(self) -> int:
        return hash(_compared(self))

    @recursive_repr()
    def __repr__(self) -> str:
        shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"


def _compared(value: Any) -> tuple[Any, ...]:
    return tuple(getattr(value, each.name) for each in fields(value) if each.compare)
