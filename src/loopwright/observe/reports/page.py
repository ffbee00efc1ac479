"""A run as one HTML page."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from ...core.values.errors import ConfigError, Paused
from ...core.values.result import Result
from ...core.values.text import shorten
from ...core.values.traits import Shape
from ..formatting import format_cost, format_count, format_duration, pretty_text
from ..notebook import Page
from ..status import ending
from ..templates import render
from .candidates import candidate_list, task_line
from .costs import cost_section
from .cycles import loop_section
from .markup import Content, Html, figure_list, tag
from .timeline import Timeline

_MOST_LOOPS = 20


@runtime_checkable
class Reportable(Protocol):
    """Makes its own page, as an `Evaluation` does."""

    def to_html(self) -> str: ...


def report(result: Result[Any] | Reportable, path: str | os.PathLike[str] | None = None) -> str:
    """Return the report of a run or an `Evaluation` as one HTML page, and write it to any `path`.

    The page has no scripts and loads nothing. It holds the steps' outputs, so share it as you
    would share those. Raises `ConfigError` without a `Result`, and `OSError` from writing.
    """
    if not isinstance(result, Result | Reportable):
        raise ConfigError(
            f"report() takes a Result, not {type(result).__name__}. Pass what call() returned, "
            "partial_result(error), `await read_result(run_id, store=store)` or an Evaluation."
        )
    page = _run_page(result) if isinstance(result, Result) else result.to_html()
    if path is not None:
        Path(path).write_text(page, encoding="utf-8")
    return Page(page)


def document(title: str, *body: Content) -> str:
    """Return a whole page that runs no script and loads nothing."""
    return render("base.html", title=title, content=tag("div", body))


def _run_page(result: Result[Any]) -> str:
    output = shorten(pretty_text(result.output), 200_000)
    return document(
        f"{result.name}: run report",
        _summary(result),
        _loops(result),
        _contests(result),
        cost_section(result),
        Timeline(result).section(),
        tag(
            "section.card",
            tag("h2", "Output" if result.completed else "Work so far"),
            tag("div.text.draft", output) if output else tag("p.note", "None."),
        ),
    )


def _summary(result: Result[Any]) -> Html:
    status, reason = ending(result)
    usage, about = result.usage, "~" if result.usage.estimated else ""
    figures = {
        "time": format_duration(result.time_taken),
        "cost": (about if usage.cost else "") + format_cost(usage.cost),
        "tokens": f"{about}{usage.total_tokens:,}",
        "requests": f"{usage.requests:,}",
        "steps": f"{sum(1 for _ in result.walk()) - 1:,}",
    }
    if failures := sum(_failed(call) for _, call in result.walk()):
        figures["failures"] = f"{failures:,}"
    asked = result.error.questions if isinstance(result.error, Paused) else ()
    return tag(
        "header",
        tag(
            "div.title",
            tag("h1", result.name),
            tag(f"span.pill.{status}", status),
            tag("span.note", f"run {result.run_id}") if result.run_id else None,
        ),
        tag("p.text.reason", shorten(reason, 2000)),
        (tag("p.text.note", f"{question.id}: {question.text}") for question in asked[:20]),
        task_line(result),
        figure_list(figures),
    )


def _failed(call: Result[Any]) -> bool:
    """Whether the call raised an error of its own, rather than passing on a child's."""
    began = call.error is not None and not any(step.error for step in call.steps)
    return began and ending(call).status == "failed"


def _loops(result: Result[Any]) -> Iterator[Html | None]:
    loops = [(path, call) for path, call in result.walk() if call.shape is Shape.LOOP]
    loops.sort(key=lambda pair: pair[0].count("/"))  # outer loops first
    for index, (path, loop) in enumerate(loops[:_MOST_LOOPS]):
        yield loop_section(path, loop, opened=index == 0 or len(loops) <= 3)
    if rest := loops[_MOST_LOOPS:]:
        yield tag("p.note", f"And {format_count(len(rest), 'more loop')}, in the timeline.")


def _contests(result: Result[Any]) -> Iterator[Html]:
    """Describe each contest that no loop's section shows."""
    loops = (call for _, call in result.walk() if call.shape is Shape.LOOP)
    inside = {id(call) for loop in loops for _, call in loop.walk()}
    found = [
        (path, call)
        for path, call in result.walk()
        if call.shape is Shape.CONTEST and id(call) not in inside
    ]
    for path, call in found[:_MOST_LOOPS]:
        task = None if call is result else task_line(call)
        title = tag("h2", f"Candidates of {path}")
        yield tag("section.card", title, task, candidate_list(call, opened=True))
