"""The parts of a report that say who wrote a draft, and how it fared with its judges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.values.provenance import Draft, winner_among
from ...core.values.result import Result
from ...core.values.usage import Usage
from ...core.values.verdict import Check, Review, Verdict
from ..authors import author
from ..formatting import format_error, pretty_text
from ..status import ending

_MOST = 20  # candidates that are shown, besides the winner


class CandidateView(NamedTuple):
    number: int
    author: str
    text: str
    score: float | None
    checks: Sequence[Check]
    usage: Usage
    is_chosen: bool
    status: str  # of its writer or its judge, if that did not return
    is_judged: bool


class Contest(NamedTuple):
    candidates: list[CandidateView]
    left_out: int


def checks_of(reply: Any) -> Sequence[Check]:
    """Return each criterion's result, if the reply has any."""
    return reply.checks if isinstance(reply, Review) else ()


def contest_of(call: Result[Any]) -> Contest:
    drafts = call.drafts
    winner = winner_among(drafts, call.output)
    shown = [each for each in drafts if each.number <= _MOST or each is winner]
    return Contest([_candidate(each, each is winner) for each in shown], len(drafts) - len(shown))


def _candidate(draft: Draft, is_chosen: bool) -> CandidateView:
    judgement = draft.judgement
    last = draft.judge or draft.writer
    status = ending(last).status if last.interrupted else ""
    failure = format_error(last.error) if status == "failed" and last.error else ""
    return CandidateView(
        number=draft.number,
        author=author(draft.writer),
        text=pretty_text(draft.writer.output) or failure,
        score=judgement.score if isinstance(judgement, Verdict) else judgement,
        checks=checks_of(judgement),
        usage=draft.usage,
        is_chosen=is_chosen,
        status=status,
        is_judged=draft.judge is not None,
    )
