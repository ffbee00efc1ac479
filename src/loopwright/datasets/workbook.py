"""Reads a sheet of an Excel workbook as a table of text."""

from __future__ import annotations

import datetime
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import python_calamine as calamine

from ..core.values import checks
from ..core.values.errors import ConfigError
from .columns import TableRow
from .header import SAMPLE_LINES, HeaderHints, find_header
from .records import Record, numbered_header, rows_under

_LARGEST = 500_000_000  # bytes, unpacked. A sheet is held in memory whole


def read_workbook(
    path: Path, source: str, sheet: str | None, hints: HeaderHints
) -> Iterator[TableRow]:
    records = _records(_load(path, source, sheet))
    if hints.line:
        records = dropwhile(lambda record: record.line < (hints.line or 1), records)
    if not (sample := list(islice(records, SAMPLE_LINES))):
        if hints.line:
            raise ConfigError(f"{source} has no header in line {hints.line} or below it.")
        return
    if hints.line is False:
        header = numbered_header(len(sample[0].cells))
    else:
        header = sample[0] if hints.line else find_header(sample, source, hints.columns)
    below = (record for record in chain(sample, records) if record.line > header.line)
    yield from rows_under(header, below, source)


def _load(path: Path, source: str, name: str | None) -> calamine.CalamineSheet:
    try:
        with ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > _LARGEST:
                raise ConfigError(
                    f"{source} unpacks to over {_LARGEST // 10**6} MB. Save the sheet as CSV."
                )
        with calamine.CalamineWorkbook.from_path(path) as book:
            return _only_sheet(book, source, name)
    except (BadZipFile, calamine.CalamineError) as error:
        raise ConfigError(
            f"{source} cannot be read as a workbook ({error}). Save it again as .xlsx, with no "
            "password and no cells far from the table, or as CSV."
        ) from None


def _only_sheet(
    book: calamine.CalamineWorkbook, source: str, name: str | None
) -> calamine.CalamineSheet:
    """Return the named sheet, or else the only visible one that holds anything."""
    if name is not None:
        checks.choice(f"The sheet of {source}", name, book.sheet_names)
        return book.get_sheet_by_name(name, load_merged_cells=False)
    sheets = [
        book.get_sheet_by_name(each.name, load_merged_cells=False)
        for each in book.sheets_metadata
        if each.visible == calamine.SheetVisibleEnum.Visible
        and each.typ == calamine.SheetTypeEnum.WorkSheet
    ]
    filled = [sheet for sheet in sheets if sheet.start is not None]
    if len(filled) > 1 or not sheets:
        names = [sheet.name for sheet in filled] or book.sheet_names
        raise ConfigError(
            f"{source} has the sheets {', '.join(map(repr, names))}. Name one: --sheet in a "
            "command, sheet= in read_rows."
        )
    return (filled or sheets)[0]


def _records(sheet: calamine.CalamineSheet) -> Iterator[Record]:
    if sheet.start is None:
        return
    rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True)
    for line, values in enumerate(rows, 1):
        cells = [value if type(value) is str else _text(value) for value in values]
        if any(map(str.strip, cells)):
            yield Record(line, cells, line + 1)


def _text(value: Any) -> str:
    """Return a value as Excel shows it in a cell of no format, but with ISO dates."""
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, float):
        # Excel keeps 15 digits, so 0.1 + 0.2 is 0.3 there.
        return str(int(value)) if value.is_integer() and abs(value) < 1e21 else f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return value.value if isinstance(value, calamine.CellError) else str(value)
