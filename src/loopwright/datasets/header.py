"""Which record of a table is its header.

A wrong answer loses rows unseen: those that are taken for titles, or the one that is taken for the
header. So each answer needs evidence, and a file that gives none is refused.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from ..core.values.errors import ConfigError
from ..core.values.text import shorten
from .columns import column_name
from .records import NAME_THE_HEADER, Record

SAMPLE_LINES = 200
_MOST_TITLES = 10
_MOST_WORDS = 5  # in a name
_LETTER = re.compile(r"[^\W\d_]")
_DIGITS = re.compile(r"\d+")
_USUAL_NAME = re.compile(
    r"(\S+ )?(q|text|question|prompt|message|input|task|query|topic|name|title|id|url|word|comment"
    r"|review|feedback|description|content|sentence)s?|\w+_\w+"
)
_ADDRESS = re.compile(
    r"\w@\w|://|\.(pdf|txt|md|csv|docx?|png|jpe?g|html?|py|com|org)$", re.IGNORECASE
)
_GREETINGS = ("hi", "hello", "hey")


class HeaderHints(NamedTuple):
    """What the caller knows: the header's `line` (`False` for none), or `columns` that it has."""

    line: int | Literal[False] | None = None
    columns: tuple[str, ...] = ()


def widest_start(sample: Sequence[Record]) -> int:
    """Return the place of a record that could be a header beneath narrower titles, or else 0."""
    above = 0
    for index, record in enumerate(sample[: _MOST_TITLES + 1]):
        width = len(record.filled)
        below = sample[index + 1 :]
        if _most([_fits(row, record) for row in below]):
            if index == 0 and width > 1:
                return 0
            if width > max(above, 1) and all(map(_is_name, record.filled)):
                return index
        above = max(above, width)
    return 0


def find_header(sample: Sequence[Record], source: str, columns: Sequence[str]) -> Record:
    """Return the header among a table's first records, or raise `ConfigError` if in doubt."""
    index = widest_start(sample)
    for record in (sample[index], *sample[: _MOST_TITLES + 1]):
        has_columns = set(map(column_name, columns)) <= set(map(column_name, record.cells))
        if columns and has_columns and _are_titles(sample[: sample.index(record)], record):
            return record
    header, *below = sample[index:]
    if index:
        titles = sample[:index]
        is_set_off = any(a.next_line < b.line for a, b in pairwise([*titles, header]))
        are_lone = all(len(title.filled) == 1 for title in titles)
        if not (is_set_off or (are_lone and _names_numbers(header, below))):
            if _heads_a_list(sample[0], header):
                return sample[0]
            raise _two_headers(source, sample[0], header)
    elif _could_be_title(header, below):
        raise _two_headers(source, header, below[0])
    if _could_be_row(header, below):
        raise ConfigError(
            f"{source}, line {header.line}: {shorten(', '.join(header.filled), 60)!r} could be the "
            f"header or the first row. If it is the header, pass --header {header.line} in a "
            f"command, header={header.line} in read_rows. If there is none, pass --no-header or "
            "header=False."
        )
    return header


def form_of(cell: str) -> str:
    """Return what ids, amounts or dates of one column have in common: all but their digits."""
    return _DIGITS.sub("0", cell.strip())


def _fits(row: Record, header: Record) -> bool:
    """Say whether a row has the header's cells, and nothing to the right of its last name."""
    named = max(number for number, cell in enumerate(header.cells, 1) if cell.strip())
    return len(row.cells) >= named and not "".join(row.cells[named:]).strip()


def _are_titles(records: Sequence[Record], header: Record) -> bool:
    """Say whether records above a header are narrower than it, or set off by an empty line."""
    are_narrower = all(len(record.filled) < len(header.filled) for record in records)
    return are_narrower or records[-1].next_line < header.line


def _heads_a_list(first: Record, rival: Record) -> bool:
    """Say whether it is one word in lower case, as `sql` is above `select a;select b`."""
    is_word = len(first.cells) == 1 and first.cells[0].isalpha() and first.cells[0].islower()
    return is_word and not any(_USUAL_NAME.fullmatch(column_name(each)) for each in rival.filled)


def _could_be_title(first: Record, below: Sequence[Record]) -> bool:
    """Say whether it stands above names, and has gaps as merged cells leave, or is set off."""
    if len(below) < 2 or not all(map(_is_name, below[0].filled)):
        return False
    if len(first.filled) < len(below[0].filled) and _names_numbers(below[0], below[1:]):
        return True
    return first.next_line < below[0].line and below[0].next_line == below[1].line


def _could_be_row(header: Record, below: Sequence[Record]) -> bool:
    first, beneath = next(_columns(header, below))
    if _most([form_of(cell) == form_of(first) for cell in beneath]):  # an id among ids
        return True
    if _names_numbers(header, below):
        return False
    for name, cells in _columns(header, below):
        is_like_its_cells = _most([form_of(cell) == form_of(name) for cell in cells])
        is_a_label = name in cells and len(header.filled) > 1
        if not _is_name(name) or is_like_its_cells or is_a_label:
            return True
    if any(_USUAL_NAME.fullmatch(column_name(name)) for name in header.filled):
        return False
    if len(header.filled) > 1:
        is_wordy = any(len(name.split()) > 2 for name in header.filled)
        return is_wordy or all(_is_among_its_like(*column) for column in _columns(header, below))
    # In a list, any short line has the form of a name. One word in lower case, above lines of
    # another sort, is believed.
    is_word = first.isalpha() and first.islower() and first not in _GREETINGS
    return not is_word or _most([cell.isalpha() and cell.islower() for cell in beneath])


def _is_among_its_like(name: str, cells: Sequence[str]) -> bool:
    """Say whether the cells could be names too, in the same case, as "Rome" is beneath "Oslo"."""
    return _most([_is_name(cell) and cell[0].isupper() == name[0].isupper() for cell in cells])


def _names_numbers(header: Record, below: Sequence[Record]) -> bool:
    """Say whether a word stands above a column of numbers or dates, as only a header's does."""
    return any(
        cells and _LETTER.search(name) and not any(map(_LETTER.search, cells))
        for name, cells in _columns(header, below)
    )


def _columns(header: Record, below: Sequence[Record]) -> Iterator[tuple[str, list[str]]]:
    """Yield each name with the filled cells beneath it."""
    rows = [row.cells for row in below if row.cells != header.cells]
    for number, name in enumerate(header.cells):
        if name.strip():
            cells = (row[number].strip() for row in rows if number < len(row))
            yield name.strip(), list(filter(None, cells))


def _is_name(cell: str) -> bool:
    """Say whether it is short, has a letter, and is no sentence or address. "No." is a name."""
    words = len(cell[:200].split())
    is_sentence = cell[-1] in "?!\uff1f\uff01\u3002" or (cell[-1] == "." and words > 2)
    is_short = len(cell) <= 60 and words <= _MOST_WORDS
    return is_short and not (is_sentence or _ADDRESS.search(cell)) and bool(_LETTER.search(cell))


def _most(answers: Sequence[bool]) -> bool:
    return sum(answers) * 2 > len(answers)


def _two_headers(source: str, first: Record, second: Record) -> ConfigError:
    return ConfigError(
        f"{source}: line {first.line} could be the header, or a title above the header in line "
        f"{second.line}. Delete what stands above the header, or {NAME_THE_HEADER}."
    )
