"""A row's outcome as a line of a batch's output, and the lines that an earlier batch left."""

from __future__ import annotations

import csv
import json
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import fields
from typing import Any, TextIO

from ..core.kernel.failure import mark_of
from ..core.values.errors import ConfigError, Paused
from ..core.values.redaction import redact
from ..core.values.result import Result
from ..core.values.text import to_plain
from ..core.values.usage import Usage
from ..observe.formatting import format_error
from .delimited import allow_long_cells
from .formats import Line, text_of_cell
from .out_file import OutFile
from .runner import status_of

VERSION = 2  # version 1 had no input columns and no `flow_version`

_COUNTS = ("requests", "input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
_USAGE_COLUMNS = ("cost", *_COUNTS, "reasoning_tokens", "estimated")
_OUTCOME = ("status", "output", "stopped", "cycles", "score", "error")
COLUMNS = (*_OUTCOME, *_USAGE_COLUMNS, "run_id", "flow_version", "version")  # after the input's
FIELDS = frozenset((*COLUMNS, "usage"))

_USAGE_FIELDS = [each.name for each in fields(Usage)]
_NUMBERS = frozenset(("cycles", "score", *_USAGE_COLUMNS, "version"))
_REQUIRED = frozenset(("key", "status", "usage", "error", "run_id", "version"))


def outcome_of(result: Result[Any], run_id: str, flow_version: str) -> Line:
    """Return the fields of a line that follow the key and the input's columns."""
    error = result.error
    stopped = result.stopped
    return {
        "status": status_of(result),
        "output": to_plain(result.output),
        "stopped": stopped and redact(str(stopped)),
        "cycles": result.cycles,
        "score": to_plain(result.score),
        "usage": {name: getattr(result.usage, name) for name in _USAGE_FIELDS},
        "error": error and describe(error),
        "run_id": run_id,
        "flow_version": flow_version,
        "version": VERSION,
    }


def usage_in(line: Line) -> Usage:
    return Usage(**{name: line["usage"].get(name, 0) for name in _USAGE_FIELDS})


def describe(error: Exception) -> str:
    """Return a row's error in one text, with no keys in it."""
    if isinstance(error, Paused):
        return "Paused: " + "; ".join(f"{each.id}: {each.text}" for each in error.questions)
    path = mark_of(error).path.removeprefix("rows/")
    text = format_error(error)
    return redact(f"{text} (in {path})" if path else text)


def earlier_columns(out: OutFile) -> list[str]:
    """Return the columns of a table that are not a batch's own: the input's, or a person's."""
    if out.delimiter is None:
        return []
    allow_long_cells()
    with out.open_text() as file:
        header = next(csv.reader(file, delimiter=out.delimiter), [])
    return [text_of_cell(name) for name in header if name != "key" and name not in FIELDS]


def earlier_lines(out: OutFile, flow_version: str) -> Generator[Line]:
    """Yield the file's lines in today's format, but not a last one that a crash cut off.

    A line of version 1 does not say what made it, and is taken for `flow_version`'s.
    """
    count = 0
    with out.open_text() as file:
        lines = _json_lines(file) if out.delimiter is None else _table_lines(file, out.delimiter)
        try:
            for line in lines:
                if not isinstance(line, dict) or not line.keys() >= _REQUIRED:
                    raise ValueError("fields are missing")
                if (version := line.pop("version")) not in (1, VERSION):
                    raise ValueError("a later version of loopwright wrote it")
                if version != 1 and not line.get("flow_version"):
                    raise ValueError("it has no flow_version")
                line.setdefault("flow_version", flow_version)
                line["version"] = VERSION
                yield line
                count += 1
        except ValueError as error:
            raise ConfigError(
                f"{out.name} exists, and its row {count + 1} is not a batch's output ({error}). "
                "It is left as it is: name another file, or delete it."
            ) from None


def _json_lines(file: TextIO) -> Iterator[Any]:
    for text in filter(str.strip, file):
        try:
            yield json.loads(text)
        except ValueError:
            is_cut_off = not text.endswith("\n") and '{"key": '.startswith(text[:8])
            if not is_cut_off:
                raise


def _table_lines(file: TextIO, delimiter: str) -> Iterator[Line]:
    records = csv.reader(file, delimiter=delimiter)
    if (header := next(records, None)) is None:
        return
    header = list(map(text_of_cell, header))
    if not {"key", *COLUMNS} - {"flow_version"} <= set(header):
        raise ValueError("the header differs")
    if len(set(header)) < len(header):
        raise ValueError("two columns have one name")
    version = header.index("version")
    for cells in filter(any, records):
        if len(cells) != len(header) or not cells[version]:
            if next(records, None) is None:  # cut off
                return
            raise ValueError("a row has other columns")
        line = {name: _value(name, cell) for name, cell in zip(header, cells, strict=True)}
        line["usage"] = {name: line.pop(name) for name in _USAGE_COLUMNS}
        yield line


def _value(name: str, cell: str) -> Any:
    if name in _NUMBERS and cell and "inf" not in cell:
        return json.loads(cell.lower())  # a spreadsheet saves false as FALSE
    if cell.startswith("-"):  # a number, which must not get an apostrophe when it is written again
        with suppress(ValueError):
            if repr(number := json.loads(cell)) == cell:
                return number
    return text_of_cell(cell) or None
