"""Reads JSON Lines and JSON arrays, one object at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from ..core.values.errors import ConfigError
from .columns import ONLY_COLUMN
from .text import LONGEST_ROW, PIECE, too_long

_SPACE = re.compile(r"\s*")
_NAMES_OF_ROWS = ("data", "rows", "records", "items", "results", "examples", "cases")
_decode = json.JSONDecoder().raw_decode


def read_json(pieces: Iterator[str], source: str, *, is_lines: bool) -> Iterator[dict[str, Any]]:
    """Yield the rows. Unless the file's name says that it `is_lines`, one object may hold them."""
    text = _Text(pieces, source)
    if text.take("["):
        yield from _array(text)
        return
    is_first = True
    while text.peek():
        row = text.row()
        text.take(",")
        if is_first and not is_lines and not text.peek():
            yield from _rows_in(row, source)
        else:
            yield row
        is_first = False


def _array(text: _Text) -> Iterator[dict[str, Any]]:
    is_of_texts = text.peek() == '"'
    while not text.take("]"):
        if not text.peek():
            raise text.error("the file ends before the array is closed with ]")
        yield {ONLY_COLUMN: text.value()} if is_of_texts and text.peek() == '"' else text.row()
        if not text.take(",") and text.peek() not in ("]", ""):
            raise text.error("a comma is missing before this row")
    if text.peek():
        raise text.error("there is more after the array. Each row must be an object")


def _rows_in(whole: dict[str, Any], source: str) -> list[dict[str, Any]]:
    """Return the rows of a file that is one object: a row, or a wrapping such as an API's."""
    nested = [name for name, value in whole.items() if isinstance(value, list | dict)]
    if not nested:
        return [whole]
    lists = [name for name in nested if isinstance(whole[name], list)]
    if len(lists) == 1 and lists[0].lower() in _NAMES_OF_ROWS:
        items: list[Any] = whole[lists[0]]
        if all(isinstance(item, dict) for item in items):
            return items
        if all(isinstance(item, str) for item in items):
            return [{ONLY_COLUMN: item} for item in items]
    raise ConfigError(
        f"{source} is one object, which could be a row or hold the rows in {nested[0]!r}. Save the "
        'rows as an array of objects, as pandas does with orient="records". If it is one row, put '
        "it between [ and ]."
    )


class _Text:
    """The part of a file that has been read and not yet parsed."""

    def __init__(self, pieces: Iterator[str], source: str) -> None:
        self._pieces = pieces
        self._source = source
        self._text = ""
        self._at = 0
        self._line = 1  # of the start of `_text`

    def peek(self) -> str:
        """Return the next character that is not a space, or nothing at the end of the file."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def row(self) -> dict[str, Any]:
        if self.peek() in ("#", "/", "`"):
            raise self.error("JSON has no comments or Markdown fences. Delete them")
        if self.peek() != "{":
            raise self.error('each row must be a JSON object, such as {"question": "Why?"}')
        row: dict[str, Any] = self.value()
        return row

    def value(self) -> Any:
        while True:
            try:
                value, self._at = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so with a line end after it, more text would not mend it.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    stop = self._line + error.lineno - 1
                    raise self.error(
                        f"this row is not valid JSON ({error.msg.removesuffix(' at')} "
                        f"at line {stop}, column {error.colno})"
                    ) from None
            except (RecursionError, ValueError):
                raise self.error("this row is nested too deeply, or a number is too long") from None
            else:
                return value

    def error(self, cause: str) -> ConfigError:
        return ConfigError(f"{self._source}, line {self._line_here()}: {cause}.")

    def _line_here(self) -> int:
        return self._line + self._text.count("\n", 0, self._at)

    def _read_more(self) -> bool:
        """At least double what is held, so that a long row is parsed only a few times."""
        held = len(self._text) - self._at
        if held > LONGEST_ROW:
            hint = "If this object holds the rows, save them as an array."
            raise too_long(self._source, self._line_here(), hint)
        more = []
        wanted = max(PIECE, min(held, LONGEST_ROW - held))
        while wanted > 0 and (piece := next(self._pieces, None)) is not None:
            more.append(piece)
            wanted -= len(piece)
        if more:
            self._line += self._text.count("\n", 0, self._at)
            self._text = self._text[self._at :] + "".join(more)
            self._at = 0
        return bool(more)
