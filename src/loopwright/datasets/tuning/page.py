"""A tuning's report: the charts and tables that `tuning.html` lays out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from ...observe.formatting import one_line
from ...observe.templates import render
from ..chart import Axis, Chart, Point, Series, colour, percent_tick, spending_tick
from .findings import TuningFindings, dollars

if TYPE_CHECKING:
    from .result import Candidate

_FRONT, _BASELINE, _WINNER = map(colour, range(3))
_OTHERS, _EARLY = "#6b7585", "#b4bcc8"
_WIDE_RANGE = 20  # of costs, beyond which the cheap ones would lie in a heap on an even scale


class _LogAxis(Axis):
    def __init__(self, values: Sequence[float], show: Callable[[float], str]) -> None:
        self.low = min(values) / 1.3
        self.high = max(values) * 1.3
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
        steps = (1, 3) if len(powers) <= 4 else (1,)
        ticks = (step * 10.0**power for power in powers for step in steps)
        self.ticks = {tick: show(tick) for tick in ticks if self.low <= tick <= self.high}

    def place(self, value: float, start: float, end: float) -> float:
        share = math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)
        return round(start + share * (end - start), 1)


def tuning_page(findings: TuningFindings) -> str:
    tuning = findings.tuning
    # Those that came furthest are first, since their figures mean most.
    others = sorted(
        (each for each in tuning.candidates if each not in (tuning.winner, tuning.baseline)),
        key=lambda each: (each.score is None, -each.rows, -(each.score or 0), each.cost or 0),
    )
    listed = [*dict.fromkeys([tuning.winner, tuning.baseline]), *others]
    scores = _score_axis(findings)
    return render(
        "tuning.html",
        findings=findings,
        tuning=tuning,
        figures=_figures(findings),
        charts=[_search_chart(findings, scores), _test_chart(findings, scores)],
        candidates=[(each, *_part(findings, each)) for each in listed],
    )


def _part(findings: TuningFindings, candidate: Candidate) -> tuple[str, str]:
    """Return a candidate's colour, and how it fared."""
    tuning = findings.tuning
    if candidate is tuning.baseline:
        return _BASELINE, "the flow as given"
    if candidate is tuning.winner:
        return _WINNER, "won the search"
    fate = candidate.error or candidate.dropped or "ran to the end"
    if candidate in tuning.front:
        return _FRONT, f"on the front; {fate}"
    return _OTHERS if candidate.rows == tuning.baseline.rows else _EARLY, fate


def _figures(findings: TuningFindings) -> dict[str, str]:
    test = findings.test
    (own, base) = findings.test.costs
    scores = [findings.score(test.baseline.mean), findings.score(test.winner.mean)]
    costs = [findings.cost(base), findings.cost(own)]
    shown = 2 if findings.has_challenger else 1
    figures = {"Score on fresh rows": " → ".join(scores[:shown])}
    if own or base:
        figures["A run"] = " → ".join(costs[:shown])
    figures["Candidates"] = f"{len(findings.tuning.candidates) - 1:,}"
    if findings.took.cost:
        figures["The tuning cost"] = dollars(findings.took.cost)
    return figures


def _search_chart(findings: TuningFindings, y: Axis) -> Chart:
    tuning = findings.tuning
    points = {
        each: Point(each.cost, each.score, hint=_hint(findings, each))
        for each in tuning.candidates
        if each.cost is not None and each.score is not None
    }
    series = [Series([points[tuning.baseline]._replace(is_marked=True)], y, _BASELINE, "baseline")]
    if findings.has_challenger:
        series.insert(
            0, Series([points[tuning.winner]._replace(is_marked=True)], y, _WINNER, "winner")
        )
    drawn = {tuning.winner, tuning.baseline, *tuning.front}
    if len(tuning.front) > 1 or len(drawn) > len(series):
        series.append(Series([points[each] for each in tuning.front], y, _FRONT, "front"))
    # One that left early may lie beyond the front by luck, so it must not look like the rest.
    most = max(each.rows for each in points)
    finished = [points[each] for each in points if each not in drawn and each.rows == most]
    early = [points[each] for each in points if each not in drawn and each.rows < most]
    if finished:
        series.append(Series(finished, y, _OTHERS, "others", "scatter"))
    if early:
        series.append(Series(early, y, _EARLY, "left early", "faint scatter"))
    costs = [point.x for point in points.values()]
    paid = [cost for cost in costs if cost > 0]
    tick = partial(spending_tick, findings.unit)
    x: Axis
    if paid and max(paid) > _WIDE_RANGE * min(paid):
        x = _LogAxis(paid, tick)
        scale = " (log scale)"
    else:
        x = Axis([0, *costs], tick)
        scale = ""
    return Chart("The search", x, _cost_title(findings) + scale, series)


def _test_chart(findings: TuningFindings, y: Axis) -> Chart:
    test = findings.test
    sides = [(test.baseline, test.costs[1], _BASELINE, "baseline")]
    if findings.has_challenger:
        sides.insert(0, (test.winner, test.costs[0], _WINNER, "winner"))
    series = []
    for estimate, cost, own_colour, name in sides:
        hint = f"{name}: {findings.score(estimate.mean)} at {findings.cost(cost)}"
        point = Point(cost, estimate.mean, estimate.interval, hint, is_marked=True)
        series.append(Series([point], y, own_colour, name))
    x = Axis([0, 1.1 * max(test.costs) or 1], partial(spending_tick, findings.unit))
    title = f"The final test, on {findings.held_out:,} fresh rows"
    return Chart(title, x, _cost_title(findings), series, "with 95% intervals")


def _hint(findings: TuningFindings, candidate: Candidate) -> str:
    score, cost = findings.score(candidate.score or 0), findings.cost(candidate.cost or 0)
    return f"{one_line(candidate.name)}: {score} at {cost}, on {candidate.rows:,} rows"


def _score_axis(findings: TuningFindings) -> Axis:
    """Return one axis for both charts, so that the eye can go from one to the other."""
    scores = [each.score for each in findings.tuning.candidates if each.score is not None]
    scores += [*findings.test.winner.interval, *findings.test.baseline.interval]
    if findings.is_share:
        return Axis(scores, percent_tick)
    return Axis(scores, findings.score)


def _cost_title(findings: TuningFindings) -> str:
    return f"{findings.unit_name} of a run"
