"""`read_rows`: the rows of a CSV, TSV, Excel or JSON file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from ..core.values import checks
from ..core.values.errors import ConfigError
from .delimited import read_delimited
from .header import HeaderHints
from .json_rows import read_json
from .text import read_pieces, whole_lines

_JSON_LINES = (".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{\s*("|$)|"|$))')
_WORKBOOKS = (".xlsx", ".xlsm")
_UNREADABLE = (".xls", ".ods", ".numbers", ".parquet", ".gz", ".zip")
NOT_TEXT = (*_WORKBOOKS, *_UNREADABLE)


def read_rows(
    path: str | os.PathLike[str],
    *,
    encoding: str | None = None,
    delimiter: str | None = None,
    header: int | Literal[False] | None = None,
    quotes: bool | None = None,
    sheet: str | None = None,
) -> Iterable[dict[str, Any]]:
    """Return the rows of a CSV, TSV, Excel, JSON Lines or JSON file, as dicts.

    The file is read lazily, and again on each iteration. A table's cells stay text, and its
    column names are trimmed and put in lower case. What is ambiguous raises `ConfigError` with
    the line, and the other arguments settle it. Raises `OSError` if the file cannot be read.

    Args:
        encoding: Of a text that is not Unicode.
        header: The number of the header's line, from 1, or `False` if there is none.
        quotes: Whether quotation marks enclose cells, or are plain text.
        sheet: The name of a workbook's sheet.
    """
    path = Path(path)
    path.stat()
    suffix = path.suffix.lower()
    if suffix in _UNREADABLE:
        raise ConfigError(f"{path} cannot be read. Save it as CSV, .xlsx or JSON Lines.")
    if sheet is not None and suffix not in _WORKBOOKS:
        raise ConfigError(f"{path} has no sheets, since it is not an .xlsx file. Name none.")
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ConfigError(f'delimiter must be one character, such as ";", not {delimiter!r}.')
    if header is not None and header is not False:
        checks.count("header", header)
    hints = HeaderHints(header)
    return RowFile(path.absolute(), str(path), encoding, delimiter, hints, quotes, sheet)


@dataclass(frozen=True)
class RowFile:
    path: Path
    source: str
    encoding: str | None
    delimiter: str | None
    hints: HeaderHints
    quotes: bool | None
    sheet: str | None

    def with_columns(self, *columns: str) -> RowFile:
        """Return the file with columns that the user has named, which show where its header is."""
        return replace(self, hints=self.hints._replace(columns=columns))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.path.suffix.lower() in _WORKBOOKS:
            from .workbook import read_workbook

            return read_workbook(self.path, self.source, self.sheet, self.hints)
        return self._read_text()

    def _read_text(self) -> Iterator[dict[str, Any]]:
        suffix = self.path.suffix.lower()
        with (
            self.path.open("rb") as file,
            closing(read_pieces(file, self.source, self.encoding)) as rest,
        ):
            start = []
            for piece in rest:
                start.append(piece)
                if piece.strip():
                    break
            pieces = chain(start, rest)
            if suffix in (".json", *_JSON_LINES) or _JSON_START.match("".join(start)):
                yield from read_json(pieces, self.source, is_lines=suffix in _JSON_LINES)
            else:
                lines = whole_lines(pieces, self.source)
                yield from read_delimited(
                    lines, self.source, self.delimiter, self.hints, self.quotes
                )
