"""The calls in progress, as a tree that fits a terminal. Importing this module loads rich."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from time import perf_counter
from typing import NamedTuple

from rich.table import Table
from rich.text import Text

from ..core.values.errors import Paused
from ..core.values.events import QuestionAsked, Retrying
from ..core.values.traits import Shape
from ..core.values.verdict import Check, Review
from .formatting import (
    changed_lines,
    escape_controls,
    format_count,
    format_duration,
    format_error,
    format_retry,
    format_score,
    format_usage,
    one_line,
)
from .status import ending
from .tracker import Cycle, TrackedCall

MARKS = {
    "finished": ("✓", "green"),
    "incomplete": ("!", "yellow"),
    "paused": ("?", "yellow"),
    "failed": ("✗", "red"),
    "unfinished": ("-", "yellow"),
}
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_BAR = 20


class _Line(NamedTuple):
    text: Text
    figures: str = ""


def render_tree(roots: Iterable[TrackedCall], width: int, height: int) -> Table:
    """Draw the trees in as much detail as fits."""
    # Short of the edge, because an echoed ^C that wrapped would leave a stale line behind.
    width = min(width - 3, 120)
    roots = list(islice(roots, height))
    for detail in (5, 3, 1):
        drawn = (row for root in roots for row in _lines(root, "", "", width, detail))
        if len(rows := list(islice(drawn, height + 1))) <= height:
            break
    table = Table.grid(padding=(0, 0, 0, 2))
    figures = min(max((len(row.figures) for row in rows), default=0), width // 2)
    table.add_column(no_wrap=True, overflow="ellipsis", width=max(width - figures - 3, 1))
    table.add_column(no_wrap=True, justify="right", style="dim")
    for row in rows[:height]:
        table.add_row(row.text, Text(row.figures))
    return table


def _lines(call: TrackedCall, lead: str, indent: str, width: int, detail: int) -> Iterator[_Line]:
    took = call.end.duration if call.end else perf_counter() - call.began
    figures = "  ".join(filter(None, [format_usage(call.usage), format_duration(took).rjust(6)]))
    yield _Line(Text.assemble((lead, "dim"), _headline(call)), figures)
    review = call.end.result.output if call.end and call.end.result else None
    if call.parent is None and isinstance(review, Review):
        yield from (_Line(Text.assemble("  ", _check(check))) for check in review.checks)
    if call.end is not None and call.parent is not None and not (call.cycles or call.recent):
        return
    if task := call.task:
        yield _Line(Text.assemble((f"{indent}│ task: ", "dim"), task))
    if call.text:
        room = max(width - len(indent) - 36, 20)
        tail = escape_controls(" ".join(call.text.split()))
        tail = tail if len(tail) < room else "…" + tail[-room:]
        yield _Line(Text.assemble((indent + "  ", "dim"), (tail, "italic")))
    running = list(islice(call.running.values(), detail))
    below: list[TrackedCall | Cycle | Text] = [
        *call.cycles[-detail:],
        *list(call.recent)[-detail:],
        *running,
    ]
    if more := len(call.running) - len(running):
        below.append(Text(f"and {more:,} more running", "dim"))
    for number, child in enumerate(below, 1):
        twig, stem = ("└ ", "  ") if number == len(below) else ("├ ", "│ ")
        if isinstance(child, Text):
            yield _Line(Text.assemble((indent + twig, "dim"), child))
        elif isinstance(child, Cycle):
            yield _Line(Text.assemble((indent + twig, "dim"), _cycle(child)))
            for line in map(_check, child.checks) if child is call.cycles[-1] else ():
                yield _Line(Text.assemble((indent + stem, "dim"), line))
            for text in changed_lines(child.event.changes, 8) if child is call.cycles[-1] else ():
                color = {"+": "green", "-": "red"}.get(text[:1], "dim")
                yield _Line(Text.assemble((indent + stem, "dim"), (text, color)))
        else:
            yield from _lines(child, indent + twig, indent + stem, width, detail)


def _headline(call: TrackedCall) -> Text:
    start = call.start
    end = call.end
    if call.paused or isinstance(call.waiting_on, QuestionAsked):
        mark = MARKS["paused"]
    elif end is not None:
        mark = MARKS["incomplete" if call.tool_error else ending(end.result, end.error).status]
    else:
        mark = _SPINNER[int(perf_counter() * 10) % len(_SPINNER)], "cyan"
    if call.judged:
        return Text.assemble(mark, " ", one_line(call.judged))
    label = "" if start.parent_shape is Shape.LOOP else start.label  # the loop's line has it
    line = Text.assemble(mark, " ", (one_line(start.name, 60), "" if end else "bold"))
    for note in ((label, "dim"), _position(call), _news(call)):
        if (text := Text.assemble(note)).plain:
            line.append("  ").append(text)
    return line


def _position(call: TrackedCall) -> Text:
    total = call.start.total
    if call.shape is Shape.CONTEST:
        return Text(format_count(total, "candidate") if total else "", "cyan")
    if call.shape is not Shape.MAP:
        counts = call.end is None and call.shape is not Shape.PARALLEL
        of = f" of {total:,}" if total and call.label else ""
        return Text(call.label + of if counts else "", "cyan")
    failed = (f", {call.failed:,} failed" if call.failed else "", "red")
    if not total:
        return Text.assemble(format_count(call.finished, "item"), failed)
    full = _BAR * min(call.finished, total) // total
    bar = ("━" * full, "cyan"), ("─" * (_BAR - full), "dim")
    return Text.assemble(*bar, f" {call.finished:,} of {total:,}", failed)


def _news(call: TrackedCall) -> tuple[str, str]:
    news = call.waiting_on
    end = call.end
    if isinstance(news, Retrying):
        return one_line(format_retry(news)), "yellow"
    if isinstance(news, QuestionAsked):
        return one_line(news.question.text), "yellow"
    if call.tool_error:
        return one_line(call.tool_error), "yellow"
    if call.shape is Shape.TOOL and not (end and end.error):
        return one_line(call.start.message.args), "dim"
    if end is None or call.parent is None or isinstance(end.error, Paused):
        return "", ""
    if end.error is not None:
        return one_line(format_error(end.error)), "red"
    if end.result and end.result.stopped and (end.result.cycles or not end.result.completed):
        return one_line(str(end.result.stopped)), "dim"
    return "replayed" if end.replayed else "", "dim"


def _cycle(cycle: Cycle) -> Text:
    event = cycle.event
    passes = [check.passed for check in cycle.checks]
    score = "" if event.score is None else f"  score {format_score(event.score)}"
    marks = [MARKS["finished" if passed else "failed"] for passed in passes]
    by = cycle.author and f"  by {one_line(cycle.author, 60)}"
    feedback = one_line(event.feedback) if isinstance(event.feedback, str) else ""
    return Text.assemble(
        MARKS["finished"],
        f" cycle {event.number:,}",
        (score, "magenta"),
        "  " if marks else "",
        *marks,
        (f"{by}  {feedback}", "dim"),
    )


def _check(check: Check) -> Text:
    return Text.assemble(MARKS["finished" if check.passed else "failed"], " ", one_line(check.name))
