"""Rows of results as JSON Lines, CSV or TSV, beside the columns that they came from."""

from __future__ import annotations

import csv
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from ..core.values.snapshot import snapshot
from ..core.values.text import to_plain, to_text
from .columns import column_name

Line = dict[str, Any]

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# Text that begins with apostrophes gets one more, so that reading it back is unambiguous.
_FORMULA = re.compile("'*(?:[\t\r\n]|[\\s\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(?:[.,][0-9]+)*")


class InputColumns:
    """The input's columns as an output names them. One whose name is taken gets `input.` first."""

    def __init__(self, columns: Iterable[Any], result_fields: Iterable[str]) -> None:
        taken = {"key", *result_fields}
        self._names: dict[Any, str] = {}
        for column in columns:
            name = str(column)
            while column_name(name) in taken:  # as `read_rows` would compare them
                name = f"input.{name}"
            taken.add(column_name(name))
            self._names[column] = name

    @property
    def names(self) -> list[str]:
        return list(self._names.values())

    def of(self, row: Mapping[Any, Any]) -> Line:
        """Return a row's values as plain data. An object shows its class, and no key in it."""
        return {
            self._names[column]: value if type(value) is str else to_plain(snapshot(value))
            for column, value in row.items()
            if column in self._names  # a step may have added to a row that is not copied
        }


class Format(Protocol):
    start: str  # what a file begins with

    def write(self, line: Line) -> str: ...


class JsonLines:
    start = ""
    # JSON allows these in a text, but terminals obey some, and some readers end a line at others.
    _UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
    _encode = json.JSONEncoder(ensure_ascii=False).encode

    def write(self, line: Line) -> str:
        return self._UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", self._encode(line)) + "\n"


class Delimited:
    """CSV or TSV, in which an apostrophe goes before any text that could become a formula.

    The fields of a line's `usage` are columns of their own.
    """

    def __init__(self, delimiter: str, inputs: Sequence[str], fields: Sequence[str]) -> None:
        self._inputs = inputs
        self._fields = fields
        self._writer = csv.writer(_Echo(), delimiter=delimiter, quoting=csv.QUOTE_ALL)
        header = csv.writer(_Echo(), delimiter=delimiter).writerow(
            map(_cell, ["key", *inputs, *fields])
        )
        self.start = f"\ufeff{header}"  # Excel needs the mark

    def write(self, line: Line) -> str:
        values = line | line.get("usage", {})
        cells = [_cell(line["key"])]
        cells += [_input_cell(line.get(name)) for name in self._inputs]
        cells += [_cell(values.get(name)) for name in self._fields]
        return str(self._writer.writerow(cells))


class _Echo:
    """A file for `csv.writer`, whose `writerow` then returns the text."""

    def write(self, text: str) -> str:
        return text


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if type(value) is bool:
        return "true" if value else "false"
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return repr(value)
    text = to_text(value).replace("\0", "\\x00")
    return f"'{text}" if _FORMULA.match(text) else text


def _input_cell(value: Any) -> str:
    """A table's cells are all read as text, so its negative amounts are known by their form."""
    is_amount = type(value) is str and _NEGATIVE_NUMBER.fullmatch(value)
    return value if is_amount else _cell(value)


def text_of_cell(cell: str) -> str:
    """Return the text that a cell was written for."""
    is_guarded = cell.startswith("'") and _FORMULA.match(cell)
    return cell[1:] if is_guarded else cell


def delimiter_for(suffix: str) -> str | None:
    """Return the delimiter of a file with this suffix, or `None` for JSON Lines."""
    return _DELIMITERS.get(suffix.lower())
