"""A tool's docstring, divided into its description and what it says of each parameter."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from functools import partial
from inspect import cleandoc, getdoc, isroutine
from typing import Any

_HEADING = re.compile(r"(?:Args|Arguments|Parameters|Params|Other Parameters|Attributes):?|-{3,}")
_ENTRY = re.compile(r"(\w+) *(?:\(.*\))? *(?::|$)")  # Google and NumPy
_FIELD = re.compile(r"[:@](?:param|parameter|arg|argument|keyword|key|type) [^:]*?(\w+) *:")


def documentation(source: Any) -> tuple[str, dict[str, str]]:
    """Return all that a docstring says apart from the parameters, and what it says of each."""
    while isinstance(source, partial):
        source = source.func
    text = getdoc(source) if isroutine(source) else source.__doc__
    if not text and not isroutine(source) and "__call__" in vars(type(source)):
        text = type(source).__call__.__doc__
    if not text:
        return "", {}
    from docstring_parser import parse

    docs = {each.arg_name: each.description or "" for each in parse(text).params}
    # The parser's own description ends at the first section, and so loses notes and warnings.
    rest = "\n".join(_without_entries(cleandoc(text), docs))
    return re.sub(r"\n{3,}", "\n\n", rest).strip(), docs


def _without_entries(text: str, names: Container[str]) -> Iterator[str]:
    in_section = False
    entry_indent = None
    for line in text.splitlines():
        words = line.strip()
        indent = len(line) - len(line.lstrip())
        if not words:
            yield ""
        elif entry_indent is None or indent <= entry_indent:
            entry = _FIELD.match(words) or (_ENTRY.match(words) if in_section else None)
            entry_indent = indent if entry and entry[1] in names else None
            if names and _HEADING.fullmatch(words) and (in_section or words[0] != "-"):
                in_section = True
            elif entry_indent is None:
                in_section &= indent > 0
                yield line
