"""Column names, in which case and stray spaces do not count."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

ONLY_COLUMN = "text"  # of a list, which names none


def column_name(text: str) -> str:
    return " ".join(text.split()).lower()


def find_column(row: Mapping[Any, Any], name: str) -> Any:
    """Return the row's own spelling of a column, or `None` if it has no such column."""
    if name in row:
        return name
    wanted = column_name(name)
    found = [own for own in row if isinstance(own, str) and column_name(own) == wanted]
    return found[0] if len(found) == 1 else None


class TableRow(dict[str, Any]):
    """A row of a table. Its columns are in lower case, and any other spelling finds them too."""

    __slots__ = ()

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self[column_name(name)]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (
            isinstance(name, str) and super().__contains__(column_name(name))
        )

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401
