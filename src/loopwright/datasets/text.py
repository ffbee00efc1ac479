"""Reads a user's file as text, for `read_rows` and for the command's messages."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Generator, Iterator

from ..core.values.errors import ConfigError

PIECE = 1 << 16  # characters
LONGEST_ROW = 10_000_000  # characters. Reading a row takes several times its size in memory
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that could not be decoded


def read_pieces(file: io.BufferedReader, source: str, encoding: str | None) -> Generator[str]:
    """Yield a file's lines, which end in `\\n`, and a very long line in several pieces.

    UTF-8, UTF-16 and UTF-32 are told apart by their first bytes. Any other encoding could only be
    guessed, so it must be named.
    """
    found = json.detect_encoding(file.peek(4))
    chosen = found if encoding is None or found in ("utf-8-sig", "utf-16", "utf-32") else encoding
    try:
        text = io.TextIOWrapper(file, chosen, errors="surrogateescape")
    except LookupError:
        raise ConfigError(f"There is no text encoding {encoding!r}. Try utf-8 or cp1252.") from None
    line = 1
    name = chosen.removesuffix("-sig").upper()
    with text:
        try:
            while piece := text.readline(PIECE):
                if bad := _NOT_TEXT.search(piece):
                    what = f"byte {ord(bad[0]) & 0xFF:#04x}" if ord(bad[0]) else "a NUL character"
                    raise _not_text(source, name, f"line {line}, {what}")
                yield piece.lstrip("\ufeff") if line == 1 else piece
                line += piece.endswith("\n")
        except UnicodeError:
            raise _not_text(source, name, f"line {line} or later") from None


def whole_lines(pieces: Iterator[str], source: str) -> Iterator[str]:
    """Join the pieces of each line."""
    line = 1
    held: list[str] = []
    for piece in pieces:
        if not piece.endswith("\n"):
            held.append(piece)
            if (len(held) - 1) * PIECE > LONGEST_ROW:
                raise too_long(source, line)
            continue
        if held:
            piece = "".join([*held, piece])
            held.clear()
        yield piece
        line += 1
    if held:
        yield "".join(held)


def too_long(source: str, line: int, hint: str = "") -> ConfigError:
    return ConfigError(
        f"{source}, line {line}: this row is longer than {LONGEST_ROW:,} characters. Put a large "
        f"text in a file of its own, and its path in the row. {hint}".rstrip()
    )


def _not_text(source: str, encoding: str, where: str) -> ConfigError:
    return ConfigError(
        f"{source} is not valid {encoding} text ({where}). Save it as UTF-8, or name its "
        'encoding: --encoding cp1252 in a command, encoding="cp1252" in read_rows.'
    )
