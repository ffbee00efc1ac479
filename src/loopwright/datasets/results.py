"""What an evaluation found: each flow's scores and costs, and comparisons between flows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from ..core.values import checks
from ..core.values.cached import cached_property
from ..core.values.errors import ConfigError
from ..core.values.usage import NOTHING_SPENT, Usage
from . import stats
from .trials import Trial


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
    """

    number: int
    improved: int
    worsened: int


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

    def __init__(self, name: str, keys: Sequence[Any], trials: Sequence[Sequence[Trial]]) -> None:
        self.name = name
        self._keys = keys
        self._trials = trials  # by row, and then by repeat
        self._as_run = self._estimate({})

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
        """What all the rows and repeats cost, without the scorer."""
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

    @property
    def false_approvals(self) -> int | None:
        """How many approved rows the scorer failed; `None` unless its scores are pass or fail."""
        scores = [trial.ending.score for row in self._trials for trial in row if not trial.error]
        if not stats.is_pass_or_fail(scores):
            return None
        return sum(any(trial.is_false_approval for trial in row) for row in self._trials)

    @cached_property
    def by_cycle(self) -> tuple[CycleEstimate, ...]:
        """What a cap of 1, 2, ... cycles would have given. It is empty for a flow with no loop."""
        caps: list[CycleEstimate] = []
        most = max(trial.cycles_begun for row in self._trials for trial in row)
        for number in range(1, most + 1):
            now = self._estimate({"cycles": number})
            changes = stats.differences(now.scores, caps[-1].scores) if caps else []
            moved = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
            figures = now.mean, now.interval, now.usage, now.observer_mean, now.scores
            caps.append(CycleEstimate(*figures, number, *moved))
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
        if not any(trial.drafts for row in self._trials for trial in row):
            raise ConfigError(
                f"No drafts of {self.name!r} were recorded. Evaluate a loop, or name the one "
                "inside the flow with loop=."
            )
        given = {"cycles": cycles, "patience": patience, "returns": returns}
        changes = {name: value for name, value in given.items() if value is not None}
        for row in self._trials:
            for trial in row:
                trial.check_covers(changes)
        return self._estimate(changes)

    def __repr__(self) -> str:
        return f"FlowEvaluation(name={self.name!r}, mean={self.mean:.4g})"

    def _estimate(self, changes: Mapping[str, Any]) -> Estimate:
        rows = [[t.under(changes) if changes else t.ending for t in row] for row in self._trials]
        scores = tuple(fmean(ending.score for ending in row) for row in rows)
        endings = [ending for row in rows for ending in row]
        rated = [each.observer_score for each in endings if each.observer_score is not None]
        rated = list(filter(math.isfinite, rated))
        usage = sum((ending.usage for ending in endings), NOTHING_SPENT)
        interval = stats.mean_interval(scores)
        return Estimate(fmean(scores), interval, usage, fmean(rated) if rated else None, scores)


def as_run(flow: FlowEvaluation) -> Estimate:
    return flow._as_run


def trials_of(flow: FlowEvaluation) -> list[tuple[Any, Trial]]:
    """Return every run of the flow, with its row's key."""
    rows = zip(flow._keys, flow._trials, strict=True)
    return [(key, trial) for key, row in rows for trial in row]


def capped(flow: FlowEvaluation, cycles: int | None) -> Estimate:
    """Return the flow under a cap, or as it ran if the cap would not have bound it."""
    if cycles is None or cycles > len(flow.by_cycle):
        return as_run(flow)
    return flow.by_cycle[cycles - 1]


Unit = Literal["cost", "total_tokens", "requests"]


def unit_of(*usages: Usage) -> Unit | None:
    """Return the best measure of spending that all of these have, if anything was spent."""
    units: tuple[Unit, ...] = ("cost", "total_tokens", "requests")
    for unit in units:
        amounts = [getattr(usage, unit) for usage in usages]
        if None not in amounts and any(amounts):
            return unit
    return None


def at_equal_cost(
    flows: Sequence[FlowEvaluation], cycles: int | None
) -> tuple[list[Estimate], str | None]:
    """Cap the dearer of two flows at what the other spends, and say why not if that fails."""
    sides = [capped(flow, cycles) for flow in flows]
    if (unit := unit_of(*(side.usage for side in sides))) is None:
        return sides, "neither flow reported any usage"
    amounts = [getattr(side.usage, unit) for side in sides]
    if amounts[0] == amounts[1]:
        return sides, None
    index = amounts.index(max(amounts))
    dearer = flows[index]
    if not dearer.by_cycle:
        return sides, f"{dearer.name} costs more, and has no loop to cap"
    affordable = [
        cap for cap in dearer.by_cycle[:cycles] if getattr(cap.usage, unit) <= min(amounts)
    ]
    sides[index] = affordable[-1] if affordable else dearer.by_cycle[0]
    return sides, None if affordable else f"even one cycle of {dearer.name} costs more"
