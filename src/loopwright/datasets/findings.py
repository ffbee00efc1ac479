"""An evaluation in sentences, which the report, the command and `str()` share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..core.values.cached import cached_property
from ..core.values.usage import Usage
from ..observe.formatting import format_count
from .results import (
    Comparison,
    CycleEstimate,
    FlowEvaluation,
    as_run,
    at_equal_cost,
    paired,
    trials_of,
    unit_of,
)

_SIGNIFICANCE = 0.05
_UNITS = {"cost": "cost", "total_tokens": "tokens", "requests": "requests", None: "cost"}


class Contest(NamedTuple):
    """The first flow against another: at equal cost, or as they ran if an `obstacle` bars that."""

    names: tuple[str, str]
    comparison: Comparison
    obstacle: str | None

    @property
    def sides(self) -> list[str]:
        return [
            name if cap is None else f"{name} capped at {format_count(cap, 'cycle')}"
            for name, cap in zip(self.names, self.comparison.cycles, strict=True)
        ]


class LoopFinding(NamedTuple):
    sentence: str
    enough: int | None  # the cap beyond which no gain is clear, for a loop that clearly helps


def is_clear(comparison: Comparison, tests: int = 1) -> bool:
    """Say whether both the test and the interval rule out chance, among this many comparisons."""
    low, high = comparison.interval
    return comparison.p_value < _SIGNIFICANCE / tests and not low <= 0 <= high


class Findings:
    def __init__(
        self, flows: Sequence[FlowEvaluation], rows: int, repeats: int, scorer_usage: Usage
    ) -> None:
        self.flows = flows
        self.rows = rows
        self.repeats = repeats
        self.scorer_usage = scorer_usage
        self.unit = unit_of(*(flow.usage for flow in flows))
        self.unit_name = _UNITS[self.unit]

    @cached_property
    def is_share(self) -> bool:
        """Whether every score is from 0 to 1, and so reads best as a percentage."""
        trials = (trial for flow in self.flows for _, trial in trials_of(flow))
        scores = ([t.ending.score, *(draft.score for draft in t.drafts.values())] for t in trials)
        return all(min(each) >= 0 and max(each) <= 1 for each in scores)

    @cached_property
    def loops(self) -> dict[str, LoopFinding]:
        return {flow.name: self._of_loop(flow) for flow in self.flows if len(flow.by_cycle) > 1}

    @cached_property
    def contests(self) -> list[Contest]:
        first, *others = self.flows
        contests = []
        for other in others:
            sides, obstacle = at_equal_cost([first, other], None)
            sides = sides if obstacle is None else [as_run(first), as_run(other)]
            contests.append(Contest((first.name, other.name), paired(*sides), obstacle))
        return contests

    @cached_property
    def answers(self) -> list[str]:
        """Whether each loop helps, and how the first flow fares against each of the others."""
        first = self.flows[0]
        answers = [each.sentence for name, each in self.loops.items() if name == first.name]
        answers += map(self._of_contest, self.contests)
        answers += [each.sentence for name, each in self.loops.items() if name != first.name]
        span = f"95% interval {self.interval(first.interval)}"
        return answers or [f"{first.name} scores {self.score(first.mean)} ({span})."]

    @cached_property
    def problems(self) -> list[str]:
        """What makes the figures lower than the flows deserve."""
        problems = []
        for flow in self.flows:
            trials = trials_of(flow)
            if dry := len({key for key, trial in trials if trial.is_out_of_budget}):
                problems.append(
                    f"The budget cut {format_count(dry, 'row')} of {flow.name} short, so its "
                    "score is too low. Evaluate it with a larger budget."
                )
            if failed := len({key for key, t in trials if t.error and not t.is_out_of_budget}):
                problems.append(
                    f"{flow.name} has an error on {failed:,} of {format_count(self.rows, 'row')}, "
                    "and each counts as a failure. Its errors say why."
                )
        return problems

    @cached_property
    def cautions(self) -> list[str]:
        return [*self.problems, *(text for flow in self.flows for text in self._of_observer(flow))]

    def score(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else _number(value)

    def interval(self, interval: tuple[float, float]) -> str:
        return " to ".join(map(self.score, interval)) if math.isfinite(interval[0]) else "unknown"

    def change(self, value: float) -> str:
        return f"{value * 100:+.1f}" if self.is_share else f"{'+' * (value >= 0)}{_number(value)}"

    def difference(self, comparison: Comparison) -> str:
        """Return a difference with its interval, such as `+4.0 points (+1.2 to +6.8)`."""
        low, high = comparison.interval
        span = f" ({self.change(low)} to {self.change(high)})" if math.isfinite(low) else ""
        return f"{self.change(comparison.difference)}{' points' * self.is_share}{span}"

    def per_run(self, usage: Usage) -> float:
        """Return the mean spending of one run, in `unit`."""
        return getattr(usage, self.unit) / self.rows / self.repeats if self.unit else 0

    def spending(self, amount: float) -> str:
        """Return a run's spending, with as many decimals as the cheapest flow needs."""
        if self.unit in ("total_tokens", "requests"):
            return _number(amount)
        least = min(filter(None, (self.per_run(flow.usage) for flow in self.flows)), default=1)
        return f"${amount:,.{max(2, 2 - math.floor(math.log10(abs(least))))}f}"

    def _of_loop(self, flow: FlowEvaluation) -> LoopFinding:
        caps, name = flow.by_cycle, flow.name
        first, last, peak = caps[0], caps[-1], max(caps, key=lambda cap: cap.mean)
        overall = paired(last, first)
        span = f"from {self.score(first.mean)} to {self.score(last.mean)} by cycle {last.number}"
        # The peak was picked by its score from all the caps, so it must pass a stricter test.
        if _gains(last, first) or is_clear(paired(peak, first), tests=len(caps) - 1):
            enough = next(
                (
                    cap
                    for cap in caps[1:]
                    if _gains(cap, first) and not (_gains(peak, cap) or _gains(last, cap))
                ),
                last,
            )
            return LoopFinding(self._of_gain(name, first, enough, last), enough.number)
        if is_clear(overall):
            return LoopFinding(f"Revising makes {name} worse: its score falls {span}.", None)
        if not any(cap.improved or cap.worsened for cap in caps):
            text = f"Revising changed no row's score in {name}: it is {self.score(first.mean)}."
            return LoopFinding(text, None)
        return LoopFinding(
            f"{format_count(self.rows, 'row')} cannot tell whether revising helps {name}: its "
            f"score goes {span}, a change of {self.difference(overall)}.",
            None,
        )

    def _of_gain(
        self, name: str, first: CycleEstimate, enough: CycleEstimate, last: CycleEstimate
    ) -> str:
        gain = (
            f"Revising lifts {name} from {self.score(first.mean)} to {self.score(enough.mean)} "
            f"by cycle {enough.number}"
        )
        if enough is last:
            return f"{gain}, the last that ran."
        rest, spent = paired(last, enough), self.per_run(enough.usage)
        later = f"cycles {enough.number + 1} to {last.number}"
        later = later if last.number > enough.number + 1 else f"cycle {last.number}"
        extra = (
            f", for {self.per_run(last.usage) / spent - 1:.0%} more {self.unit_name}"
            if spent
            else ""
        )
        if is_clear(rest) and rest.difference < 0:
            return f"{gain}; it then falls to {self.score(last.mean)} in {later}{extra}."
        end = f" (to {self.score(last.mean)})" if last.mean != enough.mean else ""
        return f"{gain}; there is no clear gain in {later}{end}{extra}."

    def _of_contest(self, contest: Contest) -> str:
        comparison = contest.comparison
        a, b = contest.sides
        terms = "At equal cost" if contest.obstacle is None else "As they ran"
        why = (
            f" The costs are not matched: {contest.obstacle}."
            if contest.obstacle and self.unit
            else ""
        )
        if not comparison.wins and not comparison.losses:
            return f"{terms}, {a} and {b} score the same on every row.{why}"
        if not is_clear(comparison):
            return (
                f"{terms}, {format_count(self.rows, 'row')} cannot tell {a} from {b}: the "
                f"difference is {self.difference(comparison)}.{why}"
            )
        winner, loser = contest.names[:: 1 if comparison.difference > 0 else -1]
        costs = {flow.name: self.per_run(flow.usage) for flow in self.flows}
        if why and costs[winner] < costs[loser]:  # so its lead was not bought
            why = f" {winner} also spends {1 - costs[winner] / costs[loser]:.0%} less."
        verb = "beats" if comparison.difference > 0 else "loses to"
        return f"{terms}, {a} {verb} {b}: {self.difference(comparison)}.{why}"

    def _of_observer(self, flow: FlowEvaluation) -> Iterator[str]:
        if count := flow.false_approvals:
            rows = format_count(count, "row")
            yield f"The observer of {flow.name} approved {rows} that the scorer failed."
        if flow.name not in self.loops:
            return
        start, end = flow.by_cycle[(self.loops[flow.name].enough or 1) - 1], flow.by_cycle[-1]
        before, after = start.observer_mean, end.observer_mean
        if before is not None and after is not None and after - before > 0.05 * abs(before):
            yield (
                f"The observer of {flow.name} may flatter: after cycle {start.number} its own "
                f"score rises from {_number(before)} to {_number(after)}, and the scorer sees no "
                "clear gain."
            )


def _gains(later: CycleEstimate, earlier: CycleEstimate) -> bool:
    return later.mean > earlier.mean and is_clear(paired(later, earlier))


def _number(value: float) -> str:
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) < 100 else f"{value:.1f}"
