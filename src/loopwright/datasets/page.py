"""What the report of an evaluation shows. `observe/templates/evaluation_macros.html` draws it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ..core.values.history import CycleRecord
from ..core.values.usage import NOTHING_SPENT
from ..observe.formatting import format_cost, format_count
from ..observe.templates import render
from .chart import Axis, Chart, Point, Series, colour, percent_tick, spending_tick
from .findings import Findings
from .results import CycleEstimate, Estimate, FlowEvaluation, as_run, trials_of
from .tables import confusion_table, cycles_table, flows_table, matchups_table

# How many entries a list has, for a flow that the findings speak of and for any other.
_MOST_LISTED = 50
_MOST_LISTED_OF_OTHERS = 3
_MOST_NAMED = 8  # flows in a chart's legend
_MOST_BANDS = 3  # more intervals than this hide each other


class Excerpt(NamedTuple):
    shown: Sequence[Any]
    total: int


class Setback(NamedTuple):
    """A run that had a better draft than the one that it returned."""

    key: Any
    size: float
    fall: str
    best: CycleRecord
    final: CycleRecord


def evaluation_page(findings: Findings, *, standalone: bool = True) -> str:
    return render("evaluation.html", view=EvaluationView(findings), standalone=standalone)


class EvaluationView:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        names = [flow.name for flow in findings.flows]
        self.subject = ", ".join(names) if len(names) <= 4 else format_count(len(names), "flow")
        self.colours = {flow.name: colour(n) for n, flow in enumerate(findings.by_interest)}
        self._named = findings.by_interest[:_MOST_NAMED]
        self.ranking = flows_table(findings)
        self.ranking_colours = [self.colours[flow.name] for flow in findings.ranked]
        self.matchups = matchups_table(findings) if findings.matchups else None
        self.charts = [each for each in (self._by_cycle(), self._by_cost()) if each]
        self.parts = [FlowView(findings, flow, self.colours[flow.name]) for flow in findings.ranked]

    @property
    def figures(self) -> dict[str, str]:
        findings = self.findings
        figures = {"rows": f"{findings.rows:,}"}
        if findings.repeats > 1:
            figures["repeats"] = f"{findings.repeats:,}"
        alone = sum((flow.usage for flow in findings.flows), findings.scorer_usage)
        if alone != NOTHING_SPENT:
            figures["requests made"] = f"{findings.spent.requests:,}"
            about = "~" if findings.spent.estimated else ""
            figures["paid"] = about + format_cost(findings.spent.cost)
        if findings.scorer_usage != NOTHING_SPENT:
            figures["cost of the scorer"] = format_cost(findings.scorer_usage.cost)
        if (reused := alone.requests - findings.spent.requests) > 0:
            figures["replies reused"] = f"{reused:,}"
        return figures

    def _by_cycle(self) -> Chart | None:
        findings = self.findings
        loops = [flow for flow in self._named if len(flow.by_cycle) > 1]
        if not loops:
            return None
        is_crowded = len(loops) > _MOST_BANDS
        caps = [cap for flow in loops for cap in flow.by_cycle]
        ratings = [c.observer_mean for c in caps if c.observer_mean is not None and not is_crowded]
        shares_axis = findings.is_share and all(0 <= rating <= 1 for rating in ratings)
        scores = self._score_axis(caps, ratings if shares_axis else [])
        own = scores if shares_axis or not ratings else Axis(ratings, "{:.3g}".format)
        series = []
        for flow in loops:
            shade = self.colours[flow.name]
            points = [self._point(flow, cap, cap.number, not is_crowded) for cap in flow.by_cycle]
            series.append(Series(points, scores, shade, flow.name))
            rated = [
                Point(cap.number, cap.observer_mean, hint=f"observer: {cap.observer_mean:.3g}")
                for cap in flow.by_cycle
                if cap.observer_mean is not None and not is_crowded
            ]
            if rated:
                name = "its observer's score" + ("" if shares_axis else " (right axis)")
                series.append(Series(rated, own, shade, name, "dotted"))
        cycles = Axis([cap.number for cap in caps], "{:.0f}".format, whole=True)
        return Chart("Score by cycle", cycles, "cycles allowed", series)

    def _by_cost(self) -> Chart | None:
        findings = self.findings
        if findings.unit is None:
            return None
        is_crowded = len(findings.flows) > _MOST_BANDS
        stops: dict[str, Sequence[Estimate]] = {
            flow.name: [as_run(flow)] if is_crowded else flow.by_cycle or [as_run(flow)]
            for flow in findings.flows
        }
        everything = [each for caps in stops.values() for each in caps]
        scores = self._score_axis(everything, [])
        series = []
        for flow in findings.by_interest:
            is_named = flow in self._named
            points: list[Point] = []
            for each in stops[flow.name]:
                point = self._point(flow, each, findings.per_run(each.usage), is_named)
                is_cap = isinstance(each, CycleEstimate) and len(stops[flow.name]) > 1
                points.append(point._replace(label=str(len(points) + 1)) if is_cap else point)
            name, style = (flow.name, "") if is_named else ("", "faint")
            series.append(Series(points, scores, self.colours[flow.name], name, style))
        amounts = [0, *(findings.per_run(each.usage) for each in everything)]
        costs = Axis(amounts, partial(spending_tick, findings.unit))
        others = len(findings.flows) - len(self._named)
        note = f"and {others:,} more: point at one for its name" if others else ""
        unit = findings.unit_name
        return Chart(f"Score against {unit}", costs, f"mean {unit} of a run", series, note)

    def _score_axis(self, estimates: Sequence[Estimate], more: list[float]) -> Axis:
        values = [value for each in estimates for value in (each.mean, *each.interval)] + more
        if self.findings.is_share:
            return Axis(values, percent_tick)
        return Axis(values, "{:.4g}".format)

    def _point(self, flow: FlowEvaluation, at: Estimate, x: float, has_interval: bool) -> Point:
        findings = self.findings
        number = at.number if isinstance(at, CycleEstimate) else 0
        where = f"{flow.name}, {format_count(number, 'cycle')}" if number else flow.name
        hint = f"{where}: {findings.score(at.mean)} ({findings.interval(at.interval)})"
        finding = findings.loops.get(flow.name)
        is_marked = finding is not None and finding.enough == number
        return Point(x, at.mean, at.interval if has_interval else None, hint, "", is_marked)


class FlowView:
    """One flow's part of the page. Those that the findings speak of are open, and say more."""

    def __init__(self, findings: Findings, flow: FlowEvaluation, colour: str) -> None:
        self.flow = flow
        self.colour = colour
        self.is_open = flow in findings.featured
        self._most = _MOST_LISTED if self.is_open else _MOST_LISTED_OF_OTHERS
        finding = findings.loops.get(flow.name)
        self.cycles = cycles_table(findings, flow) if len(flow.by_cycle) > 1 else None
        self.enough = finding.enough if finding else None
        self.confusion = confusion_table(flow)
        approved = [row for row in flow.rows.values() if row.false_approval]
        self.false_approvals = self._excerpt(approved)
        self.failures = self._excerpt([row for row in flow.failures if not row.false_approval])
        self.errors = self._excerpt(_errors(flow))
        self.setbacks = self._excerpt(_setbacks(findings, flow))
        passed = findings.rows - len(flow.failures)
        rows = format_count(findings.rows, "row")
        self.summary = f"scores {findings.score(flow.mean)}, and passes {passed:,} of {rows}"

    def _excerpt(self, entries: Sequence[Any]) -> Excerpt:
        return Excerpt(entries[: self._most], len(entries))


def _errors(flow: FlowEvaluation) -> list[tuple[Any, int, str]]:
    """Return each distinct error with its first row and its count, the commonest first."""
    errors = list(flow.errors.items())
    errors += [
        (key, f"The scorer failed on an earlier draft: {draft.scorer_error}")
        for key, trial in trials_of(flow)
        for draft in trial.drafts.values()
        if draft.scorer_error and draft.scorer_error != trial.error
    ]
    first_rows = {text: key for key, text in reversed(errors)}
    counts = Counter(text for _, text in dict.fromkeys(errors))
    return [(first_rows[text], count, text) for text, count in counts.most_common()]


def _setbacks(findings: Findings, flow: FlowEvaluation) -> list[Setback]:
    """Return the rows that ended below an earlier draft, the largest falls first."""
    worst: dict[Any, Setback] = {}
    for key, trial in trials_of(flow):
        if (cycles := trial.setback) is None:
            continue
        best, final = cycles
        high, low = (trial.drafts[record.number].score for record in cycles)
        fall = (
            f"{findings.score(high)} in cycle {best.number}, but returned cycle {final.number}, "
            f"which scores {findings.score(low)}"
        )
        if findings.is_share and (high, low) == (1, 0):
            fall = f"passed in cycle {best.number}, but returned cycle {final.number}, which fails"
        if key not in worst or high - low > worst[key].size:
            worst[key] = Setback(key, high - low, fall, best, final)
    return sorted(worst.values(), key=lambda each: -each.size)
