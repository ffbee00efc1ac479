"""Where the marks go in a loop's plot: its scores as a line, above a bar for each cycle's cost.

Places across are percentages, so that the plot fits any width while its text keeps its size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...core.values.history import CycleRecord
from ..formatting import format_cost, format_duration

_MOST_LABELS = 14


class Bar(NamedTuple):
    number: int
    x: float  # of its middle
    height: float
    amount: str
    is_named: bool


class ScoreDot(NamedTuple):
    x: float
    y: float
    score: float
    is_best: bool
    is_shown: bool  # or else it is only a corner of the line


class Plot(NamedTuple):
    measure: str
    floor: int
    bar_width: float
    shows_amounts: bool
    bars: list[Bar]
    dots: list[ScoreDot]


def plot_of(cycles: Sequence[CycleRecord], best: CycleRecord | None) -> Plot:
    slot = 100 / len(cycles)
    are_few = len(cycles) <= _MOST_LABELS
    measure, amounts, labels = _costs(cycles)
    most = max(amounts) or 1
    bars = [
        Bar(
            number=cycle.number,
            x=round(slot * (index + 0.5), 2),
            height=round(36 * amounts[index] / most, 1),
            amount=labels[index],
            is_named=index % math.ceil(len(cycles) / _MOST_LABELS) == 0,
        )
        for index, cycle in enumerate(cycles)
    ]
    scores = {
        index: cycle.score
        for index, cycle in enumerate(cycles)
        if cycle.score is not None and math.isfinite(cycle.score)
    }
    low = min(scores.values(), default=0)
    high = max(scores.values(), default=0)
    peak = max(scores, key=scores.__getitem__, default=0)
    dots = [
        ScoreDot(
            x=bars[index].x,
            y=round(112 - 88 * (score - low) / (high - low), 1) if high > low else 68,
            score=score,
            is_best=cycles[index] is best,
            is_shown=are_few or cycles[index] is best or index in (0, peak, len(cycles) - 1),
        )
        for index, score in scores.items()
    ]
    floor = 190 if dots else 70
    bar_width = round(min(slot * 0.7, 6), 2)
    return Plot(measure, floor, bar_width, are_few, bars, dots)


def _costs(cycles: Sequence[CycleRecord]) -> tuple[str, Sequence[float], list[str]]:
    costs = [cycle.usage.cost for cycle in cycles]
    if None not in costs and any(costs):
        return "cost", [cost or 0 for cost in costs], list(map(format_cost, costs))
    if any(tokens := [cycle.usage.total_tokens for cycle in cycles]):
        return "tokens", tokens, [f"{amount:,}" for amount in tokens]
    times = [cycle.duration for cycle in cycles]
    return "time", times, list(map(format_duration, times))
