"""A word-by-word diff of two drafts."""

from __future__ import annotations

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Literal

Piece = tuple[Literal["same", "folded", "removed", "added"], str]

_MOST_PAIRS = 25_000_000  # difflib's time grows with the product of the two lengths
_CONTEXT = 3  # unchanged lines that show on each side of a change
_WORDS = re.compile(r"\s*(?:[\u3000-\u9fff]|\w+|\S)|\s+")


def diff(before: str, after: str) -> Iterator[Piece]:
    """Yield both texts in pieces. The middle of a long run of unchanged lines is `folded`."""
    old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    for kind, i, j, k, m in SequenceMatcher(None, old, new).get_opcodes():
        if kind != "equal":
            yield from _by_word("".join(old[i:j]), "".join(new[k:m]))
        elif m - k > _CONTEXT * 2 + 4:
            yield "same", "".join(new[k : k + _CONTEXT])
            yield "folded", "".join(new[k + _CONTEXT : m - _CONTEXT])
            yield "same", "".join(new[m - _CONTEXT : m])
        else:
            yield "same", "".join(new[k:m])


def _by_word(before: str, after: str) -> Iterator[Piece]:
    old, new = _WORDS.findall(before), _WORDS.findall(after)
    matcher = SequenceMatcher(None, old, new)
    # Show a rewrite whole: a diff around the few words that both share is hard to read.
    if len(old) * len(new) > _MOST_PAIRS or matcher.ratio() < 0.4:
        yield from _replaced(before, after)
        return
    for kind, i, j, k, m in matcher.get_opcodes():
        removed, added = "".join(old[i:j]), "".join(new[k:m])
        if kind == "equal":
            yield "same", added
        else:
            yield from _replaced(removed, added)


def _replaced(removed: str, added: str) -> Iterator[Piece]:
    if removed[:1] == added[:1] == " ":
        yield "same", " "
        removed = removed[1:]
        added = added[1:]
    if removed:
        yield "removed", removed
    if added:
        yield "added", added
