"""Reads CSV and TSV: finds the delimiter, and splits the lines into records."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, takewhile
from typing import Literal

from ..core.values.errors import ConfigError
from .columns import TableRow
from .header import SAMPLE_LINES, HeaderHints, find_header, form_of, widest_start
from .records import Record, numbered_header, rows_under
from .text import LONGEST_ROW, too_long

_DELIMITERS = ",;\t|"
_WHOLE_LINES = "\x1f"  # a delimiter that no text has
_SAMPLE_CHARACTERS = 1_000_000
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_FENCE = re.compile(r"```\w*\s*")
_COMMENT = re.compile(r"(# (?!of )[^,;\t|]*)?\s*")  # "# of tickets" names a column
_NO_QUOTES = "If quotation marks are plain text here, pass --no-quotes or quotes=False."


def allow_long_cells() -> None:
    """Lift the csv module's limit of 128 KiB on a cell, which can only be set for the process."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))


def read_delimited(
    lines: Iterator[str],
    source: str,
    delimiter: str | None,
    hints: HeaderHints,
    quotes: bool | None,
) -> Iterator[TableRow]:
    allow_long_cells()
    start = _first_lines(lines)
    if start and (excel_hint := _EXCEL_HINT.fullmatch(start[0])):
        delimiter = delimiter or excel_hint[1]
        start[0] = "\n"
    if start and _FENCE.fullmatch(start[0]):
        raise ConfigError(
            f"{source}, line 1: this is a Markdown fence. Delete it, and the last one."
        )
    if hints.line is None:
        start = _without_comments(start)
    if not any(line.strip(_DELIMITERS + ' "\n') for line in start):
        return
    samples = {
        each: sample
        for each in delimiter or _DELIMITERS
        if (sample := _sample(start, each, hints.line or 1, quotes))
    }
    if not samples:
        raise ConfigError(f"{source} has no header in line {hints.line or 1} or below it.")
    chosen = delimiter or _choose_delimiter(samples, source, hints)
    top = samples[chosen][0]
    if hints.line is None:
        top = find_header(samples[chosen], source, hints.columns)
    is_list = len(top.cells) == 1 or (hints.line is False and not _is_even(samples[chosen]))
    if is_list and delimiter is None:
        chosen = _WHOLE_LINES
    is_spaced = {cell[:1] for cell in top.cells[1:]} == {" "} and chosen != _WHOLE_LINES
    reader = _Reader(source, chosen, top.line, is_spaced, quotes)
    if quotes is None and (chosen == "\t" or (is_list and hints.line is False)):
        reader.settle_quotes(start)
    records = reader.records(chain(start, lines))
    header = next(records)
    if hints.line is False:
        records = chain([header], records)
        header = numbered_header(len(header.cells))
    yield from rows_under(header, records, source)


class _Reader:
    """Reads strictly, from line `first` on. `is_spaced` is for a table typed as `a, "b, c"`."""

    def __init__(
        self, source: str, delimiter: str, first: int, is_spaced: bool, quotes: bool | None
    ) -> None:
        self._source = source
        self._delimiter = delimiter
        self._first = first
        self._is_spaced = is_spaced
        self._quotes = quotes

    def settle_quotes(self, start: list[str]) -> None:
        """Take quotation marks for text if the first lines break the rules of quoting.

        Spreadsheets quote the cells of a TSV file, and most other programs do not.
        """
        is_whole_file = len(start) < SAMPLE_LINES and sum(map(len, start)) < _SAMPLE_CHARACTERS
        # The added quotation mark closes a cell that goes on beyond these lines.
        for lines in [start] if is_whole_file else [start, [*start, '"\n']]:
            with suppress(_Misquoted):
                list(self.records(lines))
                return
        self._quotes = False

    def records(self, lines: Iterable[str]) -> Iterator[Record]:
        line = self._first  # where the record in hand starts
        size = 0  # of the record in hand

        def measured() -> Iterator[str]:
            nonlocal size
            for text in islice(lines, self._first - 1, None):
                size += len(text)
                if size > LONGEST_ROW:
                    raise too_long(self._source, line, "A quotation mark may be left open.")
                yield text

        reader = csv.reader(
            measured(),
            delimiter=self._delimiter,
            skipinitialspace=self._is_spaced,
            quoting=_quoting(self._quotes),
            strict=True,
        )
        try:
            for cells in reader:
                next_line = self._first + reader.line_num
                if next_line > line + 1 and self._quotes is None and self._is_merged(cells):
                    raise _Misquoted(
                        f"{self._source}, line {line}: a quotation mark joins lines {line} to "
                        f"{next_line - 1} into one row, though each looks like a row. {_NO_QUOTES} "
                        "If it is one row, pass --quotes or quotes=True."
                    )
                if any(map(str.strip, cells)):
                    yield Record(line, cells, next_line)
                line = next_line
                size = 0
        except csv.Error as error:
            is_open = "end of data" in str(error)
            cause = "is never closed" if is_open else "closes before its cell ends"
            raise _Misquoted(
                f"{self._source}, line {line}: a quotation mark {cause}. Put the whole cell in "
                'quotation marks, and double those inside it, as in "She said ""no""". '
                + _NO_QUOTES
            ) from None

    def _is_merged(self, cells: list[str]) -> bool:
        """Say whether each line of a record would be a row, as between two stray marks."""
        lines = self._delimiter.join(cells).split("\n")
        if len(cells) == 1 or any(line.count(self._delimiter) != len(cells) - 1 for line in lines):
            return False
        rows = [line.split(self._delimiter) for line in lines]
        if not all(row[0].strip() and row[-1].strip() for row in rows):
            return False
        if form_of(rows[0][0]) != rows[0][0].strip() or rows[0][0] == "0":  # it begins with an id
            return len({form_of(row[0]) for row in rows}) == 1
        return not any(cell.startswith(" ") for row in rows for cell in row)  # as in prose


class _Misquoted(ConfigError):
    """The quotation marks of a record break the rules, or leave it in doubt."""


def _quoting(quotes: bool | None) -> Literal[0, 3]:
    return csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL


def _first_lines(lines: Iterator[str]) -> list[str]:
    start: list[str] = []
    size = 0
    for line in lines:
        start.append(line)
        size += len(line)
        if len(start) == SAMPLE_LINES or size >= _SAMPLE_CHARACTERS:
            break
    return start


def _without_comments(start: list[str]) -> list[str]:
    """Empty the comments that exports put above a table, so that the lines keep their numbers."""
    count = sum(1 for _ in takewhile(_COMMENT.fullmatch, start))
    return ["\n"] * count + start[count:]


def _sample(start: list[str], delimiter: str, first: int, quotes: bool | None) -> list[Record]:
    """Read leniently, since the delimiter may be the wrong one and the last cell cut off."""
    lines = (line[:_SAMPLE_CHARACTERS] for line in start[first - 1 :])
    reader = csv.reader(lines, delimiter=delimiter, quoting=_quoting(quotes))
    line = first
    records = []
    with suppress(csv.Error):
        for cells in reader:
            if any(map(str.strip, cells)):
                records.append(Record(line, cells, first + reader.line_num))
            line = first + reader.line_num
    return records


def _choose_delimiter(samples: dict[str, list[Record]], source: str, hints: HeaderHints) -> str:
    """Return the one that splits the top of the table, and the most rows likewise."""
    tops = {}
    ranks = {}
    for delimiter, sample in samples.items():
        top, *rows = sample[widest_start(sample) if hints.line is None else 0 :]
        width = len(top.cells)
        fitting = [len(row.cells) > 1 and not "".join(row.cells[width:]).strip() for row in rows]
        share = sum(fitting) / len(rows) if rows else 1
        tops[delimiter] = top
        ranks[delimiter] = (width > 1, share > 0.5, -top.line, share)
    best, *others = sorted(ranks, key=ranks.__getitem__, reverse=True)
    for other in others if len(tops[best].cells) > 1 else ():
        if ranks[other] == ranks[best]:
            raise ConfigError(
                f"{source}, line {tops[best].line}: the columns could be separated by {best!r} or "
                f"by {other!r}. Name the right one: --delimiter in a command, delimiter= in "
                "read_rows."
            )
    return best


def _is_even(sample: list[Record]) -> bool:
    """Say whether lines with no header are a table: all split alike, and not at punctuation."""
    is_prose = all(cell.startswith(" ") for row in sample for cell in row.cells[1:])
    return not is_prose and all(len(row.cells) == len(sample[0].cells) for row in sample)
