"""One scored run of a flow on a row, and how it would have ended under stricter rules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..core.values.errors import ConfigError
from ..core.values.history import CycleRecord
from ..core.values.loop_rules import LoopRules, idle_cycles
from ..core.values.stops import Stopped, StoppedByLimit, StoppedByStall
from ..core.values.usage import Usage


class Scored(NamedTuple):
    """The scorer's and the observer's scores of what a run returned, and what the run cost."""

    score: float
    observer_score: float | None
    usage: Usage


class Setback(NamedTuple):
    """A run that had a better draft than the one that it returned."""

    cycle: int
    score: float
    draft: str
    feedback: str
    final_cycle: int
    final_score: float
    final_draft: str


@dataclass(frozen=True, slots=True)
class Trial:
    """One run, with its scores.

    Attributes:
        ending: What it came to.
        error: Why it has `failure_score`.
        is_out_of_budget: Whether the evaluation's budget cut it short.
        records: Its loop's history. A number stands for each draft, and changes when that did.
        drafts: By cycle number, the draft's scores and what the run would have cost to there.
        reply_scores: By cycle number, the score of the feedback, in a loop that returns that.
        stopped: Why its loop stopped, unless that raised an error.
        rules: What its loop returned by. Its limits need no rule, since the records end there.
        is_whole_flow: Whether the loop's output is the flow's.
    """

    ending: Scored
    error: str | None = None
    is_out_of_budget: bool = False
    records: tuple[CycleRecord, ...] = ()
    drafts: Mapping[int, Scored] = field(default_factory=dict)
    reply_scores: Mapping[int, float] = field(default_factory=dict)
    stopped: Stopped | None = None
    rules: LoopRules = field(default_factory=LoopRules)
    is_whole_flow: bool = True
    is_false_approval: bool = False
    setback: Setback | None = None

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
                return scored if has_stalled else scored._replace(score=reply_score)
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
            return scored._replace(score=self.ending.score)
        return scored
