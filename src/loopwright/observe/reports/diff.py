"""A word-by-word diff of two drafts, and a diff of files, as HTML."""

from __future__ import annotations

import re
from collections.abc import Iterator
from difflib import SequenceMatcher

from ...core.values.changes import FileChanges
from ..formatting import classified, format_count
from .markup import Html, tag

_MOST_PAIRS = 25_000_000  # difflib's time grows with the product of the two lengths
_CONTEXT = 3  # unchanged lines that show on each side of a change
_WORDS = re.compile(r"\s*(?:[\u3000-\u9fff]|\w+|\S)|\s+")


def diff(before: str, after: str) -> Iterator[str]:
    """Yield `after` in pieces, with `del` and `ins` elements for what differs from `before`."""
    old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    for kind, i, j, k, m in SequenceMatcher(None, old, new).get_opcodes():
        if kind != "equal":
            yield from _by_word("".join(old[i:j]), "".join(new[k:m]))
        elif m - k > _CONTEXT * 2 + 4:
            folded = new[k + _CONTEXT : m - _CONTEXT]
            yield "".join(new[k : k + _CONTEXT])
            yield tag(
                "details.fold", tag("summary", format_count(len(folded), "unchanged line")), folded
            )
            yield "".join(new[m - _CONTEXT : m])
        else:
            yield "".join(new[k:m])


def file_diff(changes: FileChanges) -> Html:
    elements = {"added": "ins", "removed": "del", "file": "b", "same": "span"}
    lines = classified(changes.excerpt(100_000))
    marked = (tag(elements.get(kind, "span.note"), f"{line}\n") for kind, line in lines)
    return tag("pre.text.draft", marked)


def _by_word(before: str, after: str) -> Iterator[str]:
    old, new = _WORDS.findall(before), _WORDS.findall(after)
    matcher = SequenceMatcher(None, old, new)
    # Show a rewrite whole: a diff around the few words that both share is hard to read.
    if len(old) * len(new) > _MOST_PAIRS or matcher.ratio() < 0.4:
        yield from _replaced(before, after)
        return
    for kind, i, j, k, m in matcher.get_opcodes():
        removed, added = "".join(old[i:j]), "".join(new[k:m])
        yield from [added] if kind == "equal" else _replaced(removed, added)


def _replaced(removed: str, added: str) -> Iterator[str]:
    if removed[:1] == added[:1] == " ":
        yield " "
        removed, added = removed[1:], added[1:]
    if removed:
        yield tag("del", removed)
    if added:
        yield tag("ins", added)
