"""Reading all of another library's table or array, whose `repr` would leave rows out."""

from __future__ import annotations

from typing import Any

# pandas', polars', Arrow's and numpy's.
_EXPORTS = ("to_csv", "write_csv", "to_pylist", "tolist", "to_list")


def is_table(value: Any) -> bool:
    return any(hasattr(type(value), export) for export in _EXPORTS)


def exported(table: Any) -> Any:
    """Return a table or an array as a text or a list."""
    if getattr(getattr(table, "dtype", None), "char", "") in ("M", "m"):
        table = table.astype(str)  # numpy would list times as counts of nanoseconds
    export = next(name for name in _EXPORTS if hasattr(type(table), name))
    return getattr(table, export)()
