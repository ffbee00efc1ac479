"""The records of a table, from a text file or a sheet, and the rows that they make."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..core.values.errors import ConfigError
from .columns import ONLY_COLUMN, TableRow, column_name

NAME_THE_HEADER = "name the header's line: --header N in a command, header=N in read_rows"
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum)\b.{0,20}", re.IGNORECASE)
_AMOUNT = re.compile(r"(\W*\d[\W\d]*|=.*)")
_UNIT = re.compile(
    r"[(\[][^\d()\[\]]{1,12}[)\]]|[-%$€£]|°[CF]|EUR|USD|GBP|[kmµ]?g|[kcm]?m|m?[ls]|min|h|days|years"
    r"|km/h|m/s|k?Wh?|[kMG]B"
)


class Record(NamedTuple):
    """A line of a table that is not empty. With line breaks in its cells, it spans several."""

    line: int
    cells: list[str]
    next_line: int

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]


def rows_under(header: Record, records: Iterator[Record], source: str) -> Iterator[TableRow]:
    """Yield a row for each record below the header, or raise `ConfigError` for one that is none."""
    names = _names(header, source)
    width = len(names)
    is_regular = all(names)
    first: Record | None = None
    last: Record | None = None
    gaps: list[int] = []  # the lines of the first rows that an empty line sets off
    for record in records:
        cells = record.cells
        if cells == header.cells and width > 1:  # as where two files were joined
            continue
        if len(cells) < width or (len(cells) > width and "".join(cells[width:]).strip()):
            raise _misfit(record, header, width, source)
        if last is not None and last is first and _is_units(first, record):
            raise ConfigError(
                f"{source}, line {first.line}: this looks like a line of units. Delete it or, if "
                "it is a row like the others, move it down."
            )
        if last is not None and last.next_line < record.line and len(gaps) < 2:
            gaps.append(record.line)
        first = first or record
        last = record
        if is_regular:
            yield TableRow(zip(names, cells, strict=False))
        else:
            yield TableRow(
                (name or f"column {number}", cell)
                for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1)
                if name or cell.strip()
            )
    if last is None or width == 1:
        return
    is_note = gaps == [last.line] and len(last.filled) == 1
    if is_note or _is_totals(last):
        what = "a note" if is_note else "a line of totals"
        raise ConfigError(
            f"{source}, line {last.line}: this looks like {what}. Delete it or, if it is a row "
            "like the others, move it up."
        )


def numbered_header(width: int) -> Record:
    """Return a header for a table that has none."""
    names = [f"column {number}" for number in range(1, width + 1)]
    return Record(0, names if width > 1 else [ONLY_COLUMN], 1)


def _names(header: Record, source: str) -> list[str]:
    names = [column_name(cell) for cell in header.cells]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise ConfigError(
                f"{source}, line {header.line}: {count} columns are named {name!r}. Rename them, "
                f"or if this is not the header, {NAME_THE_HEADER}."
            )
    while not names[-1]:
        names.pop()
    return names


def _misfit(record: Record, header: Record, width: int, source: str) -> ConfigError:
    above = f"the header in line {header.line}" if header.line else "the first row"
    return ConfigError(
        f"{source}, line {record.line}: {above} has {width} {'column' if width == 1 else 'columns'}"
        f", and this row has {len(record.cells)}. Give each column a name and each row all its "
        "cells, even empty ones. Put a cell that holds the delimiter or a line break in quotation "
        f"marks, and delete any notes. If that line is not the header, {NAME_THE_HEADER}."
    )


def _is_units(record: Record, below: Record) -> bool:
    """Say whether it has nothing but units, each above a number."""
    pairs = zip(record.cells, below.cells, strict=False)
    filled = [(cell.strip(), beneath.strip()) for cell, beneath in pairs if cell.strip()]
    return all(_UNIT.fullmatch(cell) and _AMOUNT.fullmatch(beneath) for cell, beneath in filled)


def _is_totals(record: Record) -> bool:
    label, *amounts = record.filled
    if not _TOTAL.fullmatch(label):
        return False
    # "Sum of 2 and 3,5" is a question with its answer, unless it leaves other cells empty.
    is_bare = len(label.split()) == 1 or label.lower().startswith("grand ")
    has_gaps = len(record.filled) < len(record.cells)
    return (is_bare or (has_gaps and bool(amounts))) and all(map(_AMOUNT.fullmatch, amounts))
