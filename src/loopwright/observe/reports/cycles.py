"""The part of a report that says whether later cycles helped, and what they cost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...core.values.result import Result
from ...core.values.text import shorten
from ...core.values.traits import Shape
from ...core.values.usage import NOTHING_SPENT, Usage
from ...core.values.verdict import Verdict
from ..authors import author, lineage
from ..formatting import (
    format_cost,
    format_count,
    format_duration,
    format_score,
    format_usage,
    pretty_text,
)
from ..status import ending
from .candidates import candidate_list, check_list, task_line
from .diff import diff
from .markup import Html, tag

_FIRST, _LAST = 10, 40  # the cycles of a long loop whose drafts are shown, besides the best
_LONGEST = 100_000  # characters of a draft


@dataclass
class _Cycle:
    number: int
    usage: Usage
    duration: float
    drafted: bool
    draft: Any
    reply: Any
    writer: Result[Any]

    @property
    def score(self) -> float | None:
        score = self.reply.score if isinstance(self.reply, Verdict) else None
        return score if score is not None and math.isfinite(score) else None


def loop_section(path: str, loop: Result[Any], *, opened: bool) -> Html | None:
    """Describe one call of a loop."""
    if not (cycles := list(_cycles(loop))):
        return None
    scored = [cycle for cycle in cycles if cycle.score is not None]
    best = max(scored, key=lambda cycle: cycle.score or 0, default=None)
    reason = ending(loop).reason if "/" in path else ""  # the page opens with the root's
    note = None
    if cycles[0].number > 1:
        note = tag("p.note", f"The cycles before {cycles[0].number:,} were not kept in memory.")
    return tag(
        "details.card.loop",
        tag("summary", tag("h2", f"Cycles of {path}"), tag("span.note", reason)),
        task_line(loop) if "/" in path else None,
        tag("p.finding", _finding(cycles, best)),
        note,
        _plot(cycles, best) if len(cycles) > 1 else None,
        _drafts(cycles, best),
        open=opened,
    )


def _cycles(loop: Result[Any]) -> Iterator[_Cycle]:
    for draft in loop.drafts:
        writer = draft.writer
        reply = draft.judge.output if draft.judge else None
        duration = sum(step.time_taken for step in draft.steps)
        drafted = not writer.interrupted
        yield _Cycle(draft.number, draft.usage, duration, drafted, writer.output, reply, writer)


def _finding(cycles: Sequence[_Cycle], best: _Cycle | None) -> str:
    first = next((cycle for cycle in cycles if cycle.score is not None), cycles[0])
    if len(cycles) == 1:
        return f"One cycle, which took {_price(cycles)}."
    if best is None:
        drafts = [cycle for cycle in cycles if cycle.drafted] or [first]
        final = pretty_text(drafts[-1].draft)
        while len(drafts) > 1 and pretty_text(drafts[-2].draft) == final:
            drafts.pop()
        best = drafts[-1]
        gain, waste = f"The draft last changed in cycle {best.number:,}", "changed nothing"
    else:
        low, high = format_score(first.score), format_score(best.score)
        rise = f"from {low} to {high} in cycle {best.number:,}"
        gain, waste = f"The score rose {rise}", "did not beat it"
        if best is first:
            gain = f"The best score, {high}, came in cycle {best.number:,}"
    useful = [cycle for cycle in cycles if first.number < cycle.number <= best.number]
    later = [cycle for cycle in cycles if cycle.number > best.number]
    finding = f"{gain}, for a further {_price(useful)}." if useful else f"{gain}."
    if later:
        finding += f" {format_count(len(later), 'later cycle')} {waste}, and took {_price(later)}."
    return finding


def _price(cycles: Sequence[_Cycle]) -> str:
    usage = sum((cycle.usage for cycle in cycles), NOTHING_SPENT)
    time = format_duration(sum(cycle.duration for cycle in cycles))
    if usage.cost:
        return f"{format_cost(usage.cost)} and {time}"
    return f"{usage.total_tokens:,} tokens and {time}" if usage.total_tokens else time


def _plot(cycles: Sequence[_Cycle], best: _Cycle | None) -> Html:
    """Plot the scores as a line, above a bar for each cycle's cost."""
    left, width = 76, 940
    slot = width / len(cycles)
    floor = 190 if best else 70
    few = len(cycles) <= 14

    def x(index: int) -> float:
        return round(left + slot * (index + 0.5), 1)

    def text(style: str, words: str, across: float, down: float) -> Html:
        return tag(f"text.{style}", words, x=across, y=round(down, 1))

    measure, amounts, labels = _costs(cycles)
    marks = [text("axis", measure, 0, floor - 6)]
    marks.append(tag("line", x1=left, x2=left + width, y1=floor, y2=floor))
    bar, most = min(slot * 0.7, 56), max(amounts) or 1
    for index, cycle in enumerate(cycles):
        height = round(36 * amounts[index] / most, 1)
        tip = tag("title", f"cycle {cycle.number:,}: {labels[index]}")
        place = {"x": round(x(index) - bar / 2, 1), "y": floor - height}
        marks.append(tag("rect", tip, **place, width=round(bar, 2), height=height))
        if few:
            marks.append(text("", labels[index], x(index), floor - height - 5))
        if index % math.ceil(len(cycles) / 14) == 0:
            marks.append(text("", f"cycle {cycle.number:,}", x(index), floor + 17))
    if scores := {i: cycle.score for i, cycle in enumerate(cycles) if cycle.score is not None}:
        low, high = min(scores.values()), max(scores.values())
        y = {
            i: round(112 - 88 * (score - low) / (high - low), 1) if high > low else 68
            for i, score in scores.items()
        }
        marks.append(text("axis", "score", 0, 72))
        marks.append(tag("polyline", points=" ".join(f"{x(i)},{y[i]}" for i in scores)))
        for i, score in scores.items():
            if few or cycles[i] is best or i in (0, len(cycles) - 1):
                style = "best" if cycles[i] is best else ""
                marks.append(tag(f"circle.{style}", cx=x(i), cy=y[i], r=5))
                marks.append(text("score", format_score(score), x(i), y[i] - 11))
    about = f"Score and {measure} by cycle" if best else f"{measure} by cycle"
    size = f"0 0 {left + width + 20} {floor + 26}"
    return tag("svg.plot", marks, viewBox=size, role="img", aria_label=about)


def _costs(cycles: Sequence[_Cycle]) -> tuple[str, Sequence[float], list[str]]:
    costs = [cycle.usage.cost for cycle in cycles]
    if None not in costs and any(costs):
        return "cost", [cost or 0 for cost in costs], list(map(format_cost, costs))
    if any(tokens := [cycle.usage.total_tokens for cycle in cycles]):
        return "tokens", tokens, [f"{amount:,}" for amount in tokens]
    times = [cycle.duration for cycle in cycles]
    return "time", times, list(map(format_duration, times))


def _drafts(cycles: Sequence[_Cycle], best: _Cycle | None) -> Iterator[Html]:
    skipped = 0
    for index, cycle in enumerate(cycles):
        if _FIRST <= index < len(cycles) - _LAST and cycle is not best:
            skipped += 1
            continue
        if skipped:
            yield tag("p.note.gap", f"{format_count(skipped, 'cycle')} not shown here")
            skipped = 0
        figures = ", ".join(
            filter(None, [format_usage(cycle.usage), format_duration(cycle.duration)])
        )
        score = format_score(cycle.score)
        yield tag(
            "section.cycle",
            tag(
                "header",
                tag("h3", f"Cycle {cycle.number:,}"),
                tag("span.by", f"by {author(cycle.writer)}") if cycle.drafted else None,
                tag("span.pill", f"score {score}") if score else None,
                tag("span.pill.finished", "best") if cycle is best else None,
                tag("span.note", figures),
            ),
            tag(
                "div",
                _draft(cycle, cycles[index - 1] if index else None),
                (candidate_list(c) for c in lineage(cycle.writer) if c.shape is Shape.CONTEST),
            ),
            _feedback(cycle.reply),
        )


def _draft(cycle: _Cycle, before: _Cycle | None) -> Html:
    if not cycle.drafted:
        return tag("p.note", "It ended before there was a draft.")
    whole = pretty_text(cycle.draft)
    text = shorten(whole, _LONGEST)
    if before is None:
        return tag("div.text.draft", text)
    if (old := pretty_text(before.draft)) == whole:
        return tag("p.note", "The draft did not change.")
    return tag("div.text.draft", diff(shorten(old, _LONGEST), text))


def _feedback(reply: Any) -> Html | None:
    if reply is None:
        return None
    done = isinstance(reply, Verdict) and reply.done
    words = shorten(pretty_text(reply.feedback if isinstance(reply, Verdict) else reply), _LONGEST)
    title = tag("h4", "Observer: done" if done else "Observer")
    checks, said = check_list(reply), tag("div.text", words)
    if checks and words:  # which mostly repeats them
        said = tag("details.fold", tag("summary", "Feedback to the writer"), said)
    return tag("aside", title, checks, said)
