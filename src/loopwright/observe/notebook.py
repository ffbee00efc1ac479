"""Flows, results and reports as a notebook shows them."""

from __future__ import annotations

from html import escape
from typing import Any

from ..core.agents.base import BaseAgent
from ..core.values.history import CycleRecord
from ..core.values.result import Result
from ..core.values.text import shorten
from ..core.values.verdict import Review
from .diagram import as_markdown, draw
from .formatting import format_duration, format_score, format_usage, pretty_text
from .status import ending
from .templates import render


class Page(str):
    """A whole HTML page, which a notebook shows in a frame, so that its style stays inside."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        size = "width:100%;height:720px;border:0"
        return f'<iframe sandbox title="report" style="{size}" srcdoc="{escape(self)}"></iframe>'

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(f"<a report of {len(self):,} characters of HTML>")


def forms_of(value: Result[Any] | BaseAgent[Any, Any]) -> dict[str, str]:
    """Return a result as tables, or an agent as a diagram, by media type."""
    if isinstance(value, Result):
        return {"text/html": _tables(value)}
    return {"text/markdown": as_markdown(draw(value))}


def _tables(result: Result[Any]) -> str:
    status, reason = ending(result)
    output = result.output
    history = result.history
    facts = {
        result.name or "result": ": ".join(filter(None, [status, shorten(reason, 1000)])),
        "output": _text(output.feedback if isinstance(output, Review) else output, 20_000),
        "score": format_score(output.score if isinstance(output, Review) else result.score),
        "spent": _spent(result),
    }
    titles: tuple[str, ...]
    rows: list[tuple[str, ...]]
    if isinstance(output, Review):
        titles = ("check", "result", "reason")
        rows = [
            (each.name, "pass" if each.passed else "fail", each.reason) for each in output.checks
        ]
    elif history:
        titles = ("cycle", "draft", "score", "feedback", "spent")
        rows = [
            (
                f"{each.number:,}",
                _text(each.draft, 500),
                format_score(each.score),
                "accepted" if each.done else _text(each.feedback, 500),
                _spent(each),
            )
            for each in history
        ]
    else:
        titles = ("step", "status", "output", "spent")
        rows = [
            (each.name, ending(each).status, _text(each.output, 500), _spent(each))
            for each in result.steps
        ]
    return render("notebook.html", facts=facts, titles=titles, rows=rows)


def _text(value: Any, limit: int) -> str:
    return shorten(pretty_text(value), limit)


def _spent(work: Result[Any] | CycleRecord) -> str:
    return ", ".join(filter(None, [format_usage(work.usage), format_duration(work.duration)]))
