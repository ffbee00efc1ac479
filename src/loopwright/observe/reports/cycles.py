"""The part of a report that says whether later cycles helped, and what they cost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...core.values.history import CycleRecord
from ...core.values.loop_rules import best_cycle, idle_cycles
from ...core.values.provenance import Draft
from ...core.values.result import Result
from ...core.values.text import shorten
from ...core.values.traits import Shape
from ...core.values.usage import NOTHING_SPENT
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
from .diff import diff, file_diff
from .markup import Html, tag

_FIRST, _LAST = 10, 40  # the cycles of a long loop whose drafts are shown, besides the best
_LONGEST = 100_000  # characters of a draft


def loop_section(path: str, loop: Result[Any], *, opened: bool) -> Html | None:
    """Describe one call of a loop."""
    drafts = {draft.number: draft for draft in loop.drafts}
    if not (cycles := _cycles(loop, drafts)):
        return None
    best = best_cycle(cycles)
    reason = ending(loop).reason if "/" in path else ""  # the page opens with the root's
    note = None
    if cycles[0].number > 1:
        note = tag("p.note", f"The cycles before {cycles[0].number:,} were not kept in memory.")
    written = [cycle for cycle in cycles if not _is_unwritten(cycle, drafts)]
    return tag(
        "details.card.loop",
        tag("summary", tag("h2", f"Cycles of {path}"), tag("span.note", reason)),
        task_line(loop) if "/" in path else None,
        tag("p.finding", _finding(cycles, written)),
        note,
        _plot(cycles, best) if len(cycles) > 1 else None,
        _sections(cycles, drafts, best),
        open=opened,
    )


def _cycles(loop: Result[Any], drafts: Mapping[int, Draft]) -> list[CycleRecord]:
    """Return the loop's history, and any other cycles that its steps still show."""
    cycles = {number: draft.to_record() for number, draft in drafts.items()}
    cycles |= {record.number: record for record in loop.history}
    return [cycles[number] for number in sorted(cycles)]


def _is_unwritten(cycle: CycleRecord, drafts: Mapping[int, Draft]) -> bool:
    return cycle.number in drafts and drafts[cycle.number].writer.interrupted


def _finding(cycles: Sequence[CycleRecord], written: Sequence[CycleRecord]) -> str:
    if len(cycles) == 1 or not written:
        return f"One cycle, which took {_price(cycles)}."
    scored = [cycle for cycle in written if cycle.score is not None]
    compared = scored or written
    first = compared[0]
    last_gain = compared[-1 - idle_cycles(compared)]
    high = format_score(last_gain.score)
    if last_gain.score is None:
        gain = f"The draft last changed in cycle {last_gain.number:,}"
    elif last_gain is first:
        gain = f"The best score, {high}, came in cycle {first.number:,}"
    elif any(cycle.sent for cycle in compared):  # a message changed the goal, and so the scale
        gain = f"The score came to {high} in cycle {last_gain.number:,}"
    else:
        low = format_score(first.score)
        gain = f"The score rose from {low} to {high} in cycle {last_gain.number:,}"
    useful = [cycle for cycle in cycles if first.number < cycle.number <= last_gain.number]
    later = [cycle for cycle in cycles if cycle.number > last_gain.number]
    finding = f"{gain}, for a further {_price(useful)}." if useful else f"{gain}."
    if later:
        waste = "did not beat it" if scored else "changed nothing"
        finding += f" {format_count(len(later), 'later cycle')} {waste}, and took {_price(later)}."
    return finding


def _price(cycles: Sequence[CycleRecord]) -> str:
    usage = sum((cycle.usage for cycle in cycles), NOTHING_SPENT)
    time = format_duration(sum(cycle.duration for cycle in cycles))
    if usage.cost:
        return f"{format_cost(usage.cost)} and {time}"
    return f"{usage.total_tokens:,} tokens and {time}" if usage.total_tokens else time


def _plot(cycles: Sequence[CycleRecord], best: CycleRecord | None) -> Html:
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
    scored = {i: cycle.score for i, cycle in enumerate(cycles) if cycle.score is not None}
    if scores := {i: score for i, score in scored.items() if math.isfinite(score)}:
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


def _costs(cycles: Sequence[CycleRecord]) -> tuple[str, Sequence[float], list[str]]:
    costs = [cycle.usage.cost for cycle in cycles]
    if None not in costs and any(costs):
        return "cost", [cost or 0 for cost in costs], list(map(format_cost, costs))
    if any(tokens := [cycle.usage.total_tokens for cycle in cycles]):
        return "tokens", tokens, [f"{amount:,}" for amount in tokens]
    times = [cycle.duration for cycle in cycles]
    return "time", times, list(map(format_duration, times))


def _sections(
    cycles: Sequence[CycleRecord], drafts: Mapping[int, Draft], best: CycleRecord | None
) -> Iterator[Html]:
    skipped = 0
    for index, cycle in enumerate(cycles):
        if _FIRST <= index < len(cycles) - _LAST and cycle is not best:
            skipped += 1
            continue
        if skipped:
            yield tag("p.note.gap", f"{format_count(skipped, 'cycle')} not shown here")
            skipped = 0
        calls = drafts.get(cycle.number)  # a loop's history may reach further back than its steps
        writer = None if calls is None or calls.writer.interrupted else calls.writer
        if _is_unwritten(cycle, drafts):
            text = tag("p.note", "It ended before there was a draft.")
        else:
            text = _text(cycle, cycles[index - 1] if index else None)
        figures = [format_usage(cycle.usage), format_duration(cycle.duration)]
        score = format_score(cycle.score)
        contests = (call for call in lineage(writer) if call.shape is Shape.CONTEST)
        yield tag(
            "section.cycle",
            tag(
                "header",
                tag("h3", f"Cycle {cycle.number:,}"),
                tag("span.by", f"by {author(writer)}") if writer else None,
                tag("span.pill", f"score {score}") if score else None,
                tag("span.pill.finished", "best") if cycle is best else None,
                tag("span.note", ", ".join(filter(None, figures))),
            ),
            tag("div", text, _files(cycle), map(candidate_list, contests)),
            _feedback(cycle, calls),
        )


def _text(cycle: CycleRecord, before: CycleRecord | None) -> Html:
    whole = pretty_text(cycle.draft)
    text = shorten(whole, _LONGEST)
    if before is None:
        return tag("div.text.draft", text)
    if (old := pretty_text(before.draft)) == whole:
        return tag("p.note", "The draft did not change.")
    return tag("div.text.draft", diff(shorten(old, _LONGEST), text))


def _files(cycle: CycleRecord) -> Html | None:
    if cycle.changes is None:
        return None
    title = f"{format_count(len(cycle.changes.files), 'file')} changed since the start"
    return tag("details.fold", tag("summary", title), file_diff(cycle.changes), open=True)


def _feedback(cycle: CycleRecord, calls: Draft | None) -> Html | None:
    if cycle.feedback is None:
        return None
    words = shorten(pretty_text(cycle.feedback), _LONGEST)
    title = tag("h4", "Observer: done" if cycle.done else "Observer")
    checks = check_list(calls.judgement) if calls else None
    said = tag("div.text", words)
    if checks and words:  # which mostly repeats them
        said = tag("details.fold", tag("summary", "Feedback to the writer"), said)
    return tag("aside", title, checks, said)
