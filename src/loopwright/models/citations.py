"""Citations, from each provider's shape."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..core.values.messages import Citation


def read_citation(source: Any, start: int | None = None, end: int | None = None) -> Citation | None:
    """Read an annotation, a citation or a bare address. `start` and `end` are its place, if known.

    Returns `None` for what names no source: a citation is not worth failing a reply for.
    """
    if isinstance(source, str):
        return Citation(url=source)
    if not isinstance(source, dict):
        return None
    if isinstance(source.get("url_citation"), dict):
        source = source["url_citation"]
    citation = Citation(
        _first(source, str, "title", "document_title", "filename") or "",
        _first(source, str, "url", "uri") or "",
        _first(source, str, "cited_text", "content") or "",
        _first(source, int, "start_page_number"),
        _first(source, int, "start_index", "startIndex", "index") if start is None else start,
        _first(source, int, "end_index", "endIndex", "index") if end is None else end,
    )
    return citation if citation.title or citation.url or citation.quote else None


def _first(source: dict[str, Any], kind: type, *names: str) -> Any:
    return next((source[name] for name in names if type(source.get(name)) is kind), None)


def placed(citations: Iterable[Citation], written: str, text: str) -> tuple[Citation, ...]:
    """Return each citation once, with offsets into `text`, the answer at the end of `written`."""

    def offset(given: int) -> int:
        return min(max(given - (len(written) - len(text)), 0), len(text))

    return tuple(
        each
        if each.end is None
        else replace(each, start=offset(each.start or 0), end=offset(each.end))
        for each in dict.fromkeys(citations)
    )
