"""An evaluation in sentences, which the report, the command and `str()` share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from ..core.values.cached import cached_property
from ..core.values.snapshot import snapshot
from ..core.values.stops import StoppedByUntil
from ..core.values.usage import Usage
from ..observe.formatting import escape_controls, format_count, one_line
from . import stats
from .equal_cost import at_equal_cost, unit_of
from .results import (
    Comparison,
    CycleEstimate,
    FlowEvaluation,
    RowEvaluation,
    as_run,
    paired,
    runs_by_row,
    trials_of,
    without_rows,
)
from .tables import flows_table

_MOST_FEATURED = 3  # flows that get sentences of their own; the tables have them all
_MOST_COLUMNS = 12
_SIGNIFICANCE = 0.05
_UNITS = {"cost": "cost", "total_tokens": "tokens", "requests": "requests", None: "cost"}


class Matchup(NamedTuple):
    """The first flow against another: at equal cost, or as they ran if an `obstacle` bars that.

    It rests on so many `rows`, and `costs` are those of one run on them.
    """

    names: tuple[str, str]
    comparison: Comparison
    obstacle: str | None
    rows: int
    costs: tuple[float, float]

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
    """A claim that one score is higher rests only on rows where the scorer gave both."""

    def __init__(
        self, flows: Sequence[FlowEvaluation], spent: Usage, scorer_usage: Usage, unfinished: int
    ) -> None:
        self.flows = flows
        self.rows = len(runs_by_row(flows[0]))
        self.repeats = len(runs_by_row(flows[0])[0])
        self.spent = spent
        self.scorer_usage = scorer_usage
        self.unfinished = unfinished
        self.unit = unit_of(*(flow.usage for flow in flows))
        self.unit_name = _UNITS[self.unit]

    def __str__(self) -> str:
        best, *rest = map(escape_controls, [*self.answers, *self.cautions])
        if len(self.flows) == 1:
            return "\n".join([best, *rest])
        return "\n\n".join([best, str(flows_table(self)), "\n".join(rest)]).rstrip()

    @cached_property
    def ranked(self) -> list[FlowEvaluation]:
        """The flows by score. Of equals, the one with fewer errors and then the cheaper leads."""
        return sorted(
            self.flows, key=lambda f: (-round(f.mean, 12), f.failed, self.per_run(f.usage))
        )

    @cached_property
    def by_interest(self) -> list[FlowEvaluation]:
        """The first flow, and then the others by rank."""
        first = self.flows[0]
        return [first, *(flow for flow in self.ranked if flow is not first)]

    @cached_property
    def featured(self) -> list[FlowEvaluation]:
        """The flows that get sentences of their own."""
        flows = self.by_interest
        return flows if len(flows) <= _MOST_FEATURED + 1 else flows[:_MOST_FEATURED]

    @cached_property
    def is_share(self) -> bool:
        """Whether every score is from 0 to 1, and so reads best as a percentage."""
        trials = (trial for flow in self.flows for _, trial in trials_of(flow))
        scores = ([t.ending.score, *(draft.score for draft in t.drafts.values())] for t in trials)
        return all(min(each) >= 0 and max(each) <= 1 for each in scores)

    @cached_property
    def loops(self) -> dict[str, LoopFinding]:
        return {flow.name: self._of_loop(flow) for flow in self.featured if len(flow.by_cycle) > 1}

    @cached_property
    def matchups(self) -> list[Matchup]:
        """The first flow against each of the others, the best of those first."""
        first = self.flows[0]
        matchups = []
        for other in self.ranked:
            if other is first or (flows := scored_in_both(first, other)) is None:
                continue
            sides, obstacle = at_equal_cost(flows, None)
            if obstacle is not None:
                sides = list(map(as_run, flows))
            rows = len(sides[0].scores)
            costs = self.per_run(sides[0].usage, rows), self.per_run(sides[1].usage, rows)
            names = first.name, other.name
            matchups.append(Matchup(names, paired(*sides), obstacle, rows, costs))
        return matchups

    @cached_property
    def answers(self) -> list[str]:
        """Which flow is best, whether loops help, and how the first flow fares against others."""
        first = self.flows[0]
        featured = {flow.name for flow in self.featured}
        answers = list(self._of_best()) if len(self.flows) > 1 else []
        answers += [each.sentence for name, each in self.loops.items() if name == first.name]
        answers += [self._of_matchup(each) for each in self.matchups if each.names[1] in featured]
        answers += [each.sentence for name, each in self.loops.items() if name != first.name]
        span = f"95% interval {self.interval(first.interval)}"
        return answers or [f"{first.name} scores {self.score(first.mean)} ({span})."]

    @cached_property
    def problems(self) -> list[str]:
        """What was not run or not scored."""
        problems = []
        if self.unfinished:
            problems.append(
                f"The budget cut {format_count(self.unfinished, 'row')} short, so the figures are "
                f"of the other {self.rows:,}. A larger budget goes further."
            )
        return problems + _first_few(map(self._of_errors, self.by_interest), "errors")

    @cached_property
    def cautions(self) -> list[str]:
        doubts = _first_few(map(self._of_observer, self.by_interest), "false approvals")
        repeated = [
            f"The loop of {flow.name} runs more than once in a row, so it has no scores by cycle."
            for flow in self.featured
            if any(trial.has_many_loops for _, trial in trials_of(flow))
        ]
        return [*self.problems, *doubts, *repeated]

    def row_score(self, value: float) -> str:
        return f"{value:.0%}" if self.is_share and value in (0, 1) else self.score(value)

    def columns(self, row: RowEvaluation) -> list[tuple[Any, Any]]:
        """Return a row's first columns. An object shows its class, and no key in it."""
        return [(name, snapshot(value)) for name, value in row.input.items()][:_MOST_COLUMNS]

    def score(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else _number(value)

    def interval(self, interval: tuple[float, float]) -> str:
        return " to ".join(map(self.score, interval)) if math.isfinite(interval[0]) else "unknown"

    def change(self, value: float) -> str:
        if self.is_share:
            return f"{value * 100:+.1f}"
        return f"+{_number(value)}" if value >= 0 else _number(value)

    def difference(self, comparison: Comparison) -> str:
        """Return a difference with its interval, such as `+4.0 points (+1.2 to +6.8)`."""
        low, high = comparison.interval
        span = f" ({self.change(low)} to {self.change(high)})" if math.isfinite(low) else ""
        if span and not low <= 0 <= high and not is_clear(comparison):
            span = f"{span[:-1]}, but p = {comparison.p_value:.2g})"
        unit = " points" if self.is_share else ""
        return f"{self.change(comparison.difference)}{unit}{span}"

    def per_run(self, usage: Usage, rows: int | None = None) -> float:
        """Return the mean spending of one run, in `unit`."""
        return getattr(usage, self.unit) / (rows or self.rows) / self.repeats if self.unit else 0

    def spending(self, amount: float) -> str:
        """Return a run's spending, with as many decimals as the cheapest flow needs."""
        if self.unit in ("total_tokens", "requests"):
            return _number(amount)
        return f"${amount:,.{self._decimals}f}"

    @cached_property
    def _decimals(self) -> int:
        least = min(filter(None, (self.per_run(flow.usage) for flow in self.flows)), default=1)
        return max(2, 2 - math.floor(math.log10(abs(least))))

    def _of_best(self) -> Iterator[str]:
        best, *others = self.ranked
        if all(trial.error for flow in self.flows for _, trial in trials_of(flow)):
            yield "No flow is best: every run has an error."
            return
        score = self.score(best.mean)
        tied = [flow for flow in others if math.isclose(flow.mean, best.mean, abs_tol=1e-12)]
        # The best was picked by its score from all the flows, so it must pass a stricter test.
        close = [flow for flow in others if not _beats(best, flow, tests=len(others))]
        if tied:
            yield f"{best.name} shares the best score, {score}, with {_named(tied)}."
        elif close:
            yield f"{best.name} scores best, {score}, but not clearly above {_named(close)}."
        else:
            rest = others[0].name if len(others) == 1 else f"all {len(others):,} other flows"
            yield f"{best.name} scores best, {score}, clearly above {rest}."
        cost = self.per_run(best.usage)
        # To be offered in the best one's place, a flow must hold its own even in a single test.
        working = [f for f in close if f.failed < self.rows / 2 and not _beats(best, f, tests=1)]
        cheapest = min(working, key=lambda flow: self.per_run(flow.usage), default=best)
        if cost > 0 and (saving := 1 - self.per_run(cheapest.usage) / cost) >= 0.05:
            yield (
                f"{cheapest.name} spends {saving:.0%} less than {best.name}, and scores "
                f"{self.score(cheapest.mean)}, which is not clearly lower."
            )

    def _of_errors(self, flow: FlowEvaluation) -> Iterator[str]:
        rows = format_count(self.rows, "row")
        if flow.failed:
            yield (
                f"{flow.name} has an error on {flow.failed:,} of {rows}, and each counts as a "
                "failure. Its errors say why."
            )
        if failures := scorer_failures(flow):
            yield (
                f"The scorer failed on an output or a draft of {flow.name} in {len(failures):,} of "
                f"{rows}, first with {one_line(next(iter(failures.values())))}. Each has the score "
                "of a failure, and is no evidence that anything is better. Have the scorer return "
                "a score for bad work too."
            )

    def _of_loop(self, flow: FlowEvaluation) -> LoopFinding:
        if (known := _fully_scored(flow)) is None:
            return LoopFinding(
                f"Whether revising helps {flow.name} is unknown: the scorer failed on a draft of "
                "every row that was revised.",
                None,
            )
        finding = self._of_cycles(known)
        if known is flow:
            return finding
        rows = format_count(len(known.scores), "row")
        return finding._replace(
            sentence=f"{finding.sentence} That is of the {rows} whose drafts were all scored."
        )

    def _of_cycles(self, flow: FlowEvaluation) -> LoopFinding:
        caps = flow.by_cycle
        name = flow.name
        first = caps[0]
        last = caps[-1]
        peak = max(caps, key=lambda cap: cap.mean)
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
            f"{format_count(len(first.scores), 'row')} cannot tell whether revising helps {name}: "
            f"its score goes {span}, a change of {self.difference(overall)}.",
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
        rest = paired(last, enough)
        spent = self.per_run(enough.usage)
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

    def _of_matchup(self, matchup: Matchup) -> str:
        comparison = matchup.comparison
        a, b = matchup.sides
        terms = "At equal cost" if matchup.obstacle is None else "As they ran"
        if matchup.rows < self.rows:
            terms += f", on the {format_count(matchup.rows, 'row')} that both have a score for"
        why = (
            f" The costs are not matched: {matchup.obstacle}."
            if matchup.obstacle and self.unit
            else ""
        )
        if not comparison.wins and not comparison.losses:
            return f"{terms}, {a} and {b} score the same on every row.{why}"
        if not is_clear(comparison):
            return (
                f"{terms}, {format_count(matchup.rows, 'row')} cannot tell {a} from {b}: the "
                f"difference is {self.difference(comparison)}.{why}"
            )
        winner, loser = matchup.names if comparison.difference > 0 else matchup.names[::-1]
        costs = dict(zip(matchup.names, matchup.costs, strict=True))
        if why and costs[winner] < costs[loser]:  # so its lead was not bought
            why = f" {winner} also spends {1 - costs[winner] / costs[loser]:.0%} less."
        verb = "beats" if comparison.difference > 0 else "loses to"
        return f"{terms}, {a} {verb} {b}: {self.difference(comparison)}.{why}"

    def _of_observer(self, flow: FlowEvaluation) -> Iterator[str]:
        if count := flow.false_approvals:
            endings = [trial.stopped for _, trial in trials_of(flow) if trial.approved]
            is_condition = all(isinstance(each, StoppedByUntil) for each in endings)
            yield (
                f"The {'stop condition' if is_condition else 'observer'} of {flow.name} approved "
                f"{format_count(count, 'row')} that the scorer failed."
            )
        if flow.name in self.loops and (known := _fully_scored(flow)):
            yield from _of_flattery(known, self.loops[flow.name].enough or 1)


def _of_flattery(flow: FlowEvaluation, start: int) -> Iterator[str]:
    """Say so if the observer sees gains after cycle `start`, mostly in runs where none are."""
    pairs = [(trial.under({"cycles": start}), trial.ending) for _, trial in trials_of(flow)]
    # Only runs that it rated at both ends count, or a mean would move by which runs are in it.
    rated = [
        (early.observer_score, late.observer_score, early.score, late.score)
        for early, late in pairs
        if early.observer_score is not None and late.observer_score is not None
        if math.isfinite(early.observer_score + late.observer_score)
    ]
    if not rated or _gains(flow.by_cycle[-1], flow.by_cycle[start - 1]):
        return
    ratings, later_ratings, scores, later_scores = zip(*rated, strict=True)
    before = fmean(ratings)
    after = fmean(later_ratings)
    rises = stats.differences(later_ratings, ratings)
    gains = stats.differences(later_scores, scores)
    confirmed = [gain > 0 for rise, gain in zip(rises, gains, strict=True) if rise > 0]
    if after - before > 0.05 * abs(before) and 2 * sum(confirmed) < len(confirmed):
        yield (
            f"The observer of {flow.name} may flatter: after cycle {start} its own score rises "
            f"from {_number(before)} to {_number(after)}, and the scorer sees no clear gain."
        )


def scorer_failures(flow: FlowEvaluation) -> dict[Any, str]:
    """Return the scorer's first failure in each row, on the output or on a draft."""
    failures: dict[Any, str] = {}
    for key, trial in trials_of(flow):
        for scored in trial.scored:
            if scored.scorer_error:
                failures.setdefault(key, scored.scorer_error)
    return failures


def _fully_scored(flow: FlowEvaluation) -> FlowEvaluation | None:
    """Return a loop's figures on the rows where the scorer never failed, if any was revised."""
    failures = scorer_failures(flow)
    if len(failures) == len(runs_by_row(flow)):
        return None
    known = without_rows(flow, failures)
    return known if len(known.by_cycle) > 1 else None


def scored_in_both(a: FlowEvaluation, b: FlowEvaluation) -> list[FlowEvaluation] | None:
    """Return two flows' figures on the rows where the scorer failed on no output, if any."""
    unscored = {key for f in (a, b) for key, trial in trials_of(f) if trial.ending.scorer_error}
    if len(unscored) == len(runs_by_row(a)):
        return None
    return [without_rows(a, unscored), without_rows(b, unscored)]


def _beats(a: FlowEvaluation, b: FlowEvaluation, *, tests: int) -> bool:
    if (flows := scored_in_both(a, b)) is None:
        return False
    comparison = paired(*map(as_run, flows))
    return comparison.difference > 0 and is_clear(comparison, tests)


def _named(flows: Sequence[FlowEvaluation]) -> str:
    if len(flows) > 2:
        return f"{flows[0].name} and {len(flows) - 1:,} others"
    return " and ".join(flow.name for flow in flows)


def _first_few(by_flow: Iterable[Iterable[str]], trouble: str) -> list[str]:
    """Return the sentences of the first flows that have any, and count the other such flows."""
    found = [sentences for sentences in map(list, by_flow) if sentences]
    rest = len(found[_MOST_FEATURED:]) if len(found) > _MOST_FEATURED + 1 else 0
    shown = [sentence for sentences in found[: len(found) - rest] for sentence in sentences]
    if rest:
        shown.append(f"{rest:,} more flows have {trouble}.")
    return shown


def _gains(later: CycleEstimate, earlier: CycleEstimate) -> bool:
    return later.mean > earlier.mean and is_clear(paired(later, earlier))


def _number(value: float) -> str:
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) < 100 else f"{value:.1f}"
