"""One scored run of a flow on a row, and how it would have ended under stricter rules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..core.values.changes import FileChanges
from ..core.values.errors import ConfigError
from ..core.values.history import CycleRecord
from ..core.values.loop_rules import LoopRules, idle_cycles
from ..core.values.stops import Stopped, StoppedByLimit, StoppedByStall
from ..core.values.usage import NOTHING_SPENT, Usage


def as_returned(record: CycleRecord) -> Any:
    """Return a cycle's draft as the loop would give it out, which is after any hook."""
    return record.amended[0] if record.amended else record.draft


class Example(NamedTuple):
    """A row of the dataset. Two evaluations pair rows of one `identity`."""

    key: Any
    identity: str
    row: Mapping[str, Any]


class Scored(NamedTuple):
    """The scorer's and the observer's scores of what a run returned, and what the run cost.

    `passed` is the scorer's own word, if it gave a `Verdict`. `scorer_error` is why it gave no
    score, in which case `score` is `failure_score`.
    """

    score: float
    observer_score: float | None
    usage: Usage
    passed: bool | None = None
    scorer_error: str | None = None

    def with_score_of(self, other: Scored) -> Scored:
        return other._replace(observer_score=self.observer_score, usage=self.usage)


@dataclass(frozen=True, slots=True)
class Trial:
    """One run, with its scores.

    Attributes:
        ending: What it came to.
        error: Why it has `failure_score`: the flow's failure, or else the scorer's.
        is_out_of_budget: Whether the evaluation's budget cut it short.
        exception: The class of what the flow itself raised. A saved evaluation does not keep it.
        output: What it returned, or its work so far.
        changes: What it did to its copy of the workspace.
        feedback: What the scorer said of the output, if it gave a `Verdict`.
        metrics: The output's scores by name, if the scorer gave several.
        run_id: Its run in a store.
        scorer_usage: What scoring it cost, or would have cost had nothing been shared.
        records: Its loop's history.
        drafts: By cycle number, the draft's scores and what the run would have cost to there.
            The files at the start are 0, if `returns="best"` could choose them.
        reply_scores: By cycle number, the score of the feedback, in a loop that returns that.
        stopped: Why its loop stopped, unless that raised an error.
        rules: What its loop returned by. Its limits need no rule, since the records end there.
        is_whole_flow: Whether the loop's output is the flow's.
        has_many_loops: Whether the loop ran more than once, so that no one history is the run's.
        approved: The scores of what an observer or a condition accepted, if one did.
    """

    ending: Scored
    error: str | None = None
    is_out_of_budget: bool = False
    exception: type[Exception] | None = None
    output: Any = None
    changes: FileChanges | None = None
    feedback: str | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    run_id: str | None = None
    scorer_usage: Usage = NOTHING_SPENT
    records: tuple[CycleRecord, ...] = ()
    drafts: Mapping[int, Scored] = field(default_factory=dict)
    reply_scores: Mapping[int, Scored] = field(default_factory=dict)
    stopped: Stopped | None = None
    rules: LoopRules = field(default_factory=LoopRules)
    is_whole_flow: bool = True
    has_many_loops: bool = False
    approved: Scored | None = None

    @property
    def scored(self) -> list[Scored]:
        """All that was given to the scorer, or would have been."""
        return [self.ending, *self.drafts.values(), *self.reply_scores.values()]

    @property
    def setback(self) -> tuple[CycleRecord, CycleRecord] | None:
        """The best of the earlier cycles and the one that was returned, if that scores lower."""
        if self.error or not self.records:
            return None
        final = self.rules.to_return(self.records)
        known = [
            record
            for record in self.records
            if record.number <= final.number and not self.drafts[record.number].scorer_error
        ]
        if not known or known[-1] is not final:
            return None
        best = max(reversed(known), key=lambda record: self.drafts[record.number].score)
        return None if best is final else (best, final)

    @property
    def cycles_begun(self) -> int:
        """How many cycles a cap must allow for the run to end as it did."""
        if not self.records:
            return 0
        failed_in_next = self.stopped is None and not self.records[-1].interrupted
        return self.records[-1].number + failed_in_next

    def under(self, changes: Mapping[str, Any]) -> Scored:
        """Return how the run would have ended with these changes to its loop's rules."""
        rules = replace(self.rules, **changes)
        for so_far in self._after_each_review():
            if (reason := rules.stop_reason(so_far)) is None:
                continue
            last = so_far[-1]
            is_real_end = last is self.records[-1]
            has_stalled = StoppedByStall() in (reason, self.stopped if is_real_end else None)
            if rules.returns == "observer" and last.number in self.reply_scores:
                scored = self.drafts[last.number]
                reply_score = self.reply_scores[last.number]
                return scored if has_stalled else scored.with_score_of(reply_score)
            usage = self.drafts[last.number].usage
            return self._returning(rules, so_far, usage)
        if not self.records or self.stopped is None:
            return self.ending
        return self._returning(rules, list(self.records), self.ending.usage)

    def check_covers(self, changes: Mapping[str, Any]) -> None:
        """Raise `ConfigError` if the records cannot show what the changes would have given."""
        if not self.records:
            return
        first = self.records[0]
        lacks_score = first.score is None and not (first.done or first.interrupted)
        if changes.get("returns") == "best" and lacks_score:
            raise ConfigError(
                'returns="best" needs scores, and the loop gave its first draft none. '
                "Evaluate a loop whose judge returns Verdict(done, feedback, score)."
            )
        lacks_start = any(each.start and each.start.interrupted for each in self.records)
        if changes.get("returns") == "best" and lacks_start:
            raise ConfigError(
                'returns="best" would pay the observer to score the files before the first cycle, '
                'and this loop did not. Evaluate a loop that has returns="best".'
            )
        count = self.records[-1].number
        if isinstance(self.stopped, StoppedByLimit) and changes.get("cycles", 0) > count:
            raise ConfigError(
                f"The loop ran with cycles={count}, so nothing is known of cycle {count + 1}. "
                "what_if takes only a stricter rule: evaluate a loop with more cycles."
            )
        idle = idle_cycles(self.records)
        if self.stopped == StoppedByStall() and changes.get("patience", 0) > idle > 0:
            raise ConfigError(
                f"The loop ran with patience={idle}, so nothing is known of later "
                "cycles. what_if takes only a stricter rule: evaluate a loop with more patience."
            )

    def _after_each_review(self) -> Iterator[list[CycleRecord]]:
        """Yield the records as the loop had them each time that it asked its rules."""
        so_far: list[CycleRecord] = []
        for record in self.records:
            if not record.interrupted:
                so_far.append(record)
                yield so_far

    def _returning(self, rules: LoopRules, records: list[CycleRecord], usage: Usage) -> Scored:
        scored = self.drafts[rules.to_return(records).number]._replace(usage=usage)
        is_alike = rules.returns == self.rules.returns and records[-1] is self.records[-1]
        if is_alike and self.is_whole_flow and self.stopped is not None:
            # The real run ended so, and its own output counts, which a hook may have changed.
            return scored.with_score_of(self.ending)
        return scored
