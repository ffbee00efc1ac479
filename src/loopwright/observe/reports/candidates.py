"""The parts of a report that say who wrote a draft, and how it fared with its judges."""

from __future__ import annotations

from typing import Any

from ...core.values.provenance import Draft, winner_among
from ...core.values.result import Result
from ...core.values.text import describe_task, shorten
from ...core.values.verdict import Review, Verdict
from ..authors import author
from ..formatting import (
    format_error,
    format_score,
    format_usage,
    pretty_text,
)
from ..status import ending
from .markup import Html, tag

_MOST = 20  # candidates that are shown, besides the winner


def check_list(reply: Any) -> Html | None:
    """Return each criterion's result, if the reply has any."""
    if not isinstance(reply, Review):
        return None
    return tag(
        "ul.checks",
        (
            tag(
                f"li.{'finished' if check.passed else 'failed'}",
                tag("span.pill", "pass" if check.passed else "fail"),
                tag("span", shorten(check.name, 300), tag("span.note", shorten(check.reason, 600))),
            )
            for check in reply.checks
        ),
    )


def task_line(call: Result[Any]) -> Html | None:
    """Return what the call was asked to do, if its result knows."""
    if not (task := describe_task(call.task)):
        return None
    return tag("div.task", tag("h4", "Task"), tag("div.text", task))


def candidate_list(call: Result[Any], *, opened: bool = False) -> Html:
    """Return a line for each candidate of a contest, which opens to show its text."""
    candidates = call.drafts
    winner = winner_among(candidates, call.output)
    shown = [each for each in candidates if each.number <= _MOST or each is winner]
    rest = len(candidates) - len(shown)
    return tag(
        "div.candidates",
        (_line(each, won=each is winner, opened=opened and each is winner) for each in shown),
        tag("p.note", f"And {rest:,} more, in the timeline.") if rest else None,
    )


def _line(candidate: Draft, *, won: bool, opened: bool) -> Html:
    work, judge = candidate.writer, candidate.judge
    judgement = candidate.judgement
    score = judgement.score if isinstance(judgement, Verdict) else judgement
    last = judge or work
    status = ending(last).status if last.interrupted else ""
    text = format_error(last.error) if status == "failed" and last.error else ""
    text = pretty_text(work.output) or text
    return tag(
        "details",
        tag(
            "summary",
            tag("b", f"Candidate {candidate.number:,}"),
            tag("span.note", f"by {author(work)}"),
            None if score is None else tag("span.pill", f"score {format_score(score)}"),
            tag("span.pill.finished", "chosen") if won else None,
            tag(f"span.pill.{status}", f"judge {status}" if judge else status) if status else None,
            tag("span.excerpt", shorten(text, 200)),
            tag("span.note.n", format_usage(candidate.usage)),
        ),
        tag("div.pair", tag("div.text.draft", shorten(text, 20_000)), check_list(judgement)),
        open=opened,
    )
