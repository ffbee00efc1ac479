"""What an evaluation found: each flow's scores and costs, and comparisons between flows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from statistics import fmean
from typing import Any, Literal

from ..core.values import checks
from ..core.values.cached import cached_property
from ..core.values.changes import FileChanges
from ..core.values.errors import ConfigError
from ..core.values.history import CycleRecord
from ..core.values.usage import NOTHING_SPENT, Usage
from . import stats
from .trials import Example, Scored, Trial, as_returned


@dataclass(frozen=True, slots=True)
class Estimate:
    """A flow's score and cost under one stop rule.

    Attributes:
        mean: The mean of the rows' scores.
        interval: The 95% interval of that mean.
        usage: What all the rows and repeats cost, a cache's hits at their first price.
        observer_mean: The observer's mean score of the drafts returned, if it gave any.
        scores: Each row's score, in the order of the rows. Repeats are averaged.
    """

    mean: float
    interval: tuple[float, float]
    usage: Usage
    observer_mean: float | None
    scores: tuple[float, ...] = field(repr=False)

    @property
    def cost(self) -> float | None:
        """The dollars of `usage`, or `None` if a price is unknown."""
        return self.usage.cost


@dataclass(frozen=True, slots=True)
class CycleEstimate(Estimate):
    """What a cap of `number` cycles would have given.

    `improved` and `worsened` count the rows that score higher and lower than under the cap before.
    `unscored` counts the rows on whose draft the scorer failed. They have `failure_score` in the
    mean, and count as neither.
    """

    number: int
    improved: int
    worsened: int
    unscored: int = 0


@dataclass(frozen=True, slots=True)
class ScoredDraft:
    """One cycle of a row's loop.

    Attributes:
        number: Which cycle it was, from 1.
        draft: What the loop would have returned, had it ended there.
        score: The scorer's, or `None` if it failed.
        feedback: The observer's.
        observer_score: Likewise, if it gave one.
        approved: Whether the loop accepted the draft.
        error: Why the scorer failed.
        changes: Its files, if there is a workspace.
    """

    number: int
    draft: Any
    score: float | None
    feedback: Any
    observer_score: float | None
    approved: bool
    error: str | None
    changes: FileChanges | None = None


@dataclass(frozen=True, slots=True)
class RowEvaluation:
    """How one flow did on one row.

    With repeats, `score` and `metrics` are means, `usage` is a total, `passed` means that all did,
    and the rest is of the worst run.

    Attributes:
        key: The row's key.
        input: The row itself.
        output: What the flow returned, or its work so far.
        changes: What it did to its copy of the workspace, if it had one.
        score: The scorer's, or `failure_score`.
        passed: Whether the scorer's `Verdict` approved. For a number, whether it is full marks:
            1 if all the flow's scores are from 0 to 1, and otherwise its highest.
        metrics: The scores by name, if the scorer returns a dict.
        feedback: The scorer's, if it returns a `Verdict`.
        false_approval: Whether the flow's observer approved what a pass-or-fail scorer failed.
        drafts: The cycles of the flow's loop.
        error: The flow's failure, or else the scorer's.
        usage: What the row would cost this flow alone.
        run_id: Its run in the store, if there was one.
        repeats: Each run by itself, if there were several.
    """

    key: Any
    input: Mapping[str, Any] = field(repr=False)
    output: Any
    changes: FileChanges | None
    score: float
    passed: bool
    metrics: Mapping[str, float] = field(repr=False)
    feedback: str | None = field(repr=False)
    false_approval: bool = field(repr=False)
    drafts: tuple[ScoredDraft, ...] = field(repr=False)
    error: str | None
    usage: Usage = field(repr=False)
    run_id: str | None = field(repr=False)
    repeats: tuple[RowEvaluation, ...] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True)
class Confusion:
    """A loop's drafts, counted by what its observer and a pass-or-fail scorer said of each."""

    approved_passed: int
    approved_failed: int
    rejected_passed: int
    rejected_failed: int


@dataclass(frozen=True, slots=True)
class Comparison:
    """Two flows on the same rows.

    Attributes:
        difference: The first flow's mean less the second's.
        interval: The 95% interval of that difference.
        p_value: The chance of so large a difference, either way, between equally good flows.
        wins: The rows on which the first flow scored higher. `losses` and `ties` are the others.
        cycles: The cap that each flow was compared at, or `None` for the flow as it ran.
        usage: What each flow costs at that cap.
    """

    difference: float
    interval: tuple[float, float]
    p_value: float
    wins: int
    losses: int
    ties: int
    cycles: tuple[int | None, int | None]
    usage: tuple[Usage, Usage]


def paired(a: Estimate, b: Estimate) -> Comparison:
    changes = stats.differences(a.scores, b.scores)
    wins, losses = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    first, second = (each.number if isinstance(each, CycleEstimate) else None for each in (a, b))
    return Comparison(
        fmean(changes),
        stats.difference_interval(a.scores, b.scores),
        stats.p_value(a.scores, b.scores),
        wins,
        losses,
        len(changes) - wins - losses,
        (first, second),
        (a.usage, b.usage),
    )


class FlowEvaluation:
    """One flow's part of an `Evaluation`. A row that failed has `failure_score` in every figure."""

    def __init__(
        self, name: str, examples: Sequence[Example], trials: Sequence[Sequence[Trial]]
    ) -> None:
        self.name = name
        self._examples = examples
        self._keys = [example.key for example in examples]
        self._trials = trials  # by row, and then by repeat
        self._as_run = _estimate([[trial.ending for trial in row] for row in trials])

    @property
    def mean(self) -> float:
        """The mean of the rows' scores. Repeats are averaged within a row first."""
        return self._as_run.mean

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `mean`."""
        return self._as_run.interval

    @property
    def usage(self) -> Usage:
        """What all the rows and repeats would cost this flow alone, without the scorer."""
        return self._as_run.usage

    @property
    def cost(self) -> float | None:
        """The dollars of `usage`, or `None` if a price is unknown."""
        return self.usage.cost

    @property
    def scores(self) -> Mapping[Any, float]:
        """Each row's score, by key."""
        return dict(zip(self._keys, self._as_run.scores, strict=True))

    @property
    def errors(self) -> Mapping[Any, str]:
        """The first error of each row that failed, paused or could not be scored, by key."""
        rows = zip(self._keys, self._trials, strict=True)
        return {key: trial.error for key, row in rows for trial in row[::-1] if trial.error}

    @property
    def failed(self) -> int:
        """How many rows have an error."""
        return len(self.errors)

    @cached_property
    def rows(self) -> Mapping[Any, RowEvaluation]:
        """Each row's output, score and drafts, by key and in the order of the input."""
        rows = zip(self._examples, self._trials, strict=True)
        return {example.key: self._row(example, trials) for example, trials in rows}

    @cached_property
    def failures(self) -> list[RowEvaluation]:
        """The rows that did not pass, worst first."""
        return sorted((row for row in self.rows.values() if not row.passed), key=_badness)

    def paired_rows(self, other: FlowEvaluation) -> list[tuple[RowEvaluation, RowEvaluation]]:
        """Return each row that `compare` would pair, beside the other flow's.

        Raises `ConfigError` if the two have no row in common.
        """
        pairs = common_rows(self._examples, other._examples)
        return [(self.rows[self._keys[a]], other.rows[other._keys[b]]) for a, b in pairs]

    @cached_property
    def metrics(self) -> Mapping[str, float]:
        """The mean of each metric. The first is `mean`; the others leave out rows that failed."""
        means = _mean_metrics([row.metrics for row in self.rows.values()])
        return means and means | {next(iter(means)): self.mean}

    @property
    def false_approvals(self) -> int | None:
        """How many approved rows the scorer failed.

        It is `None` unless the flow has an observer, and the scorer passes or fails.
        """
        if not (self._is_pass_or_fail and self._has_observer):
            return None
        return sum(any(map(self._is_false_approval, row)) for row in self._trials)

    @cached_property
    def confusion(self) -> Confusion | None:
        """The observer's verdicts on all drafts against the scorer's, if that passes or fails."""
        counts = Counter(
            (record.done, self._passes(trial.drafts[record.number]))
            for trial in self._every_trial()
            for record in trial.records
            if not record.interrupted and not trial.drafts[record.number].scorer_error
        )
        if not (counts and self._is_pass_or_fail and self._has_observer):
            return None
        return Confusion(
            *(counts[done, passed] for done in (True, False) for passed in (True, False))
        )

    @cached_property
    def by_cycle(self) -> tuple[CycleEstimate, ...]:
        """What a cap of 1, 2, ... cycles would have given.

        It is empty for a flow with no loop, and for one whose loop runs more than once in a row.
        """
        if any(trial.has_many_loops for trial in self._every_trial()):
            return ()
        caps: list[CycleEstimate] = []
        was_unscored: set[int] = set()
        for number in range(1, max(trial.cycles_begun for trial in self._every_trial()) + 1):
            rows = [[trial.under({"cycles": number}) for trial in row] for row in self._trials]
            now = _estimate(rows)
            unscored = {n for n, row in enumerate(rows) if any(each.scorer_error for each in row)}
            changes = stats.differences(now.scores, caps[-1].scores) if caps else []
            known = [
                c for n, c in enumerate(changes) if n not in unscored and n not in was_unscored
            ]
            improved = sum(change > 0 for change in known)
            worsened = sum(change < 0 for change in known)
            figures = now.mean, now.interval, now.usage, now.observer_mean, now.scores
            caps.append(CycleEstimate(*figures, number, improved, worsened, len(unscored)))
            was_unscored = unscored
        return tuple(caps)

    def what_if(
        self,
        *,
        cycles: int | None = None,
        patience: int | None = None,
        returns: Literal["steps", "best"] | None = None,
    ) -> Estimate:
        """Return what a stricter stop rule would have given, with no new request.

        What is left out stays as the loop ran. Raises `ConfigError` for a flow with no loop, and
        for a rule that would have run cycles that were not recorded.
        """
        for name, value in (("cycles", cycles), ("patience", patience)):
            if value is not None:
                checks.count(name, value)
        if returns is not None:
            checks.choice("returns", returns, ("steps", "best"))
        if any(trial.has_many_loops for trial in self._every_trial()):
            raise ConfigError(
                f"The loop of {self.name!r} ran more than once in a row, so no one history shows "
                "what a rule would give. Name a loop that runs once, or evaluate it by itself."
            )
        if not any(trial.drafts for trial in self._every_trial()):
            raise ConfigError(
                f"No drafts of {self.name!r} were recorded. Evaluate a loop, or name the one "
                "inside the flow with loop=."
            )
        given = {"cycles": cycles, "patience": patience, "returns": returns}
        changes = {name: value for name, value in given.items() if value is not None}
        for trial in self._every_trial():
            trial.check_covers(changes)
        if not changes:
            return self._as_run
        return _estimate([[trial.under(changes) for trial in row] for row in self._trials])

    def __repr__(self) -> str:
        return f"FlowEvaluation(name={self.name!r}, mean={self.mean:.4g})"

    def _every_trial(self) -> Iterator[Trial]:
        return (trial for row in self._trials for trial in row)

    @cached_property
    def _real_scores(self) -> list[Scored]:
        """What the scorer gave, to outputs and to drafts."""
        outputs = [trial.ending for trial in self._every_trial() if not trial.error]
        drafts = [each for trial in self._every_trial() for each in trial.drafts.values()]
        return outputs + [each for each in drafts if not each.scorer_error]

    @cached_property
    def _is_pass_or_fail(self) -> bool:
        return all(each.passed is not None or each.score in (0, 1) for each in self._real_scores)

    @cached_property
    def _full_marks(self) -> float:
        scores = [each.score for each in self._real_scores]
        return 1 if all(0 <= score <= 1 for score in scores) else max(scores)

    @cached_property
    def _has_observer(self) -> bool:
        return any(
            trial.approved or any(each.rejected or each.feedback for each in trial.records)
            for trial in self._every_trial()
        )

    def _passes(self, scored: Scored) -> bool:
        return scored.score >= self._full_marks if scored.passed is None else scored.passed

    def _is_false_approval(self, trial: Trial) -> bool:
        if trial.approved is None or trial.approved.scorer_error or not self._is_pass_or_fail:
            return False
        return not self._passes(trial.approved)

    def _row(self, example: Example, trials: Sequence[Trial]) -> RowEvaluation:
        runs = tuple(self._run(example, trial) for trial in trials)
        if len(runs) == 1:
            return runs[0]
        return replace(
            min(runs, key=lambda run: (run.passed, run.error is None, run.score)),
            score=fmean(run.score for run in runs),
            metrics=_mean_metrics([run.metrics for run in runs]),
            false_approval=any(run.false_approval for run in runs),
            usage=sum((run.usage for run in runs), NOTHING_SPENT),
            repeats=runs,
        )

    def _run(self, example: Example, trial: Trial) -> RowEvaluation:
        return RowEvaluation(
            key=example.key,
            input=example.row,
            output=trial.output,
            changes=trial.changes,
            score=trial.ending.score,
            passed=trial.error is None and self._passes(trial.ending),
            metrics=dict(trial.metrics),
            feedback=trial.feedback,
            false_approval=self._is_false_approval(trial),
            drafts=tuple(_draft(record, trial.drafts[record.number]) for record in trial.records),
            error=trial.error,
            usage=trial.ending.usage,
            run_id=trial.run_id,
        )


def _draft(record: CycleRecord, scored: Scored) -> ScoredDraft:
    return ScoredDraft(
        number=record.number,
        draft=as_returned(record),
        score=None if scored.scorer_error else scored.score,
        feedback=record.feedback,
        observer_score=record.score,
        approved=record.done,
        error=scored.scorer_error,
        changes=record.changes,
    )


def _badness(row: RowEvaluation) -> tuple[float, bool]:
    return row.score, row.error is None


def _mean_metrics(metrics: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for each in metrics for name in each)
    return {name: fmean(each[name] for each in metrics if name in each) for name in names}


def _estimate(rows: Sequence[Sequence[Scored]]) -> Estimate:
    scores = tuple(row[0].score if len(row) == 1 else fmean(e.score for e in row) for row in rows)
    endings = [ending for row in rows for ending in row]
    rated = [each.observer_score for each in endings if each.observer_score is not None]
    rated = list(filter(math.isfinite, rated))
    usage = total_usage([ending.usage for ending in endings])
    interval = stats.mean_interval(scores)
    return Estimate(fmean(scores), interval, usage, fmean(rated) if rated else None, scores)


def total_usage(usages: Sequence[Usage]) -> Usage:
    """Add field by field: `sum` would build a `Usage` for each of thousands of rows."""
    costs = [usage.cost for usage in usages if usage.cost is not None]
    counts = {
        each.name: sum(map(attrgetter(each.name), usages))
        for each in fields(Usage)
        if each.name not in ("cost", "estimated")
    }
    return Usage(
        **counts,
        cost=round(math.fsum(costs), 12) if len(costs) == len(usages) else None,
        estimated=any(usage.estimated for usage in usages),
    )


def examples_of(flow: FlowEvaluation) -> Sequence[Example]:
    return flow._examples


def runs_by_row(flow: FlowEvaluation) -> Sequence[Sequence[Trial]]:
    return flow._trials


def without_rows(flow: FlowEvaluation, keys: Collection[Any]) -> FlowEvaluation:
    """Return the flow's figures on its other rows, of which there must be some."""
    if not keys:
        return flow
    return _on_rows(flow, [index for index, key in enumerate(flow._keys) if key not in keys])


def on_common_rows(a: FlowEvaluation, b: FlowEvaluation) -> tuple[FlowEvaluation, FlowEvaluation]:
    """Return two flows' figures on the rows that both have, in one order."""
    pairs = common_rows(a._examples, b._examples)
    return _on_rows(a, [first for first, _ in pairs]), _on_rows(b, [second for _, second in pairs])


def common_rows(a: Sequence[Example], b: Sequence[Example]) -> list[tuple[int, int]]:
    """Return where each row that both have is in either. Raises `ConfigError` if there is none."""
    places = {example.identity: index for index, example in enumerate(b)}
    pairs = [(n, places[each.identity]) for n, each in enumerate(a) if each.identity in places]
    if not pairs:
        raise ConfigError(
            "The two evaluations have no row in common. Give both the same key= (--key), or give "
            "neither a key and both the same messages."
        )
    return pairs


def _on_rows(flow: FlowEvaluation, indexes: list[int]) -> FlowEvaluation:
    if indexes == list(range(len(flow._keys))):
        return flow
    examples = [flow._examples[index] for index in indexes]
    return FlowEvaluation(flow.name, examples, [flow._trials[index] for index in indexes])


def as_run(flow: FlowEvaluation) -> Estimate:
    return flow._as_run


def trials_of(flow: FlowEvaluation) -> list[tuple[Any, Trial]]:
    """Return every run of the flow, with its row's key."""
    rows = zip(flow._keys, flow._trials, strict=True)
    return [(key, trial) for key, row in rows for trial in row]
