"""Each variant's runs, row by row. A run is made once, whichever part of the tuning asks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from ...core.layers.budget import Amounts
from ...core.values.budget import Budget
from ...core.values.errors import BudgetExceeded
from ...core.values.usage import NOTHING_SPENT, Usage
from ...models.errors import ModelError
from .. import stats
from ..equal_cost import Unit, unit_of
from ..evaluator import Evaluator
from ..results import Estimate, total_usage, trials_of
from ..trials import Trial
from .goals import Sample
from .prices import Need
from .space import Variant
from .split import Group


class RowMark(NamedTuple):
    """A variant on one group of equal rows: its runs, their mean score and their total usage."""

    trials: list[Trial]
    score: float
    usage: Usage


class Scoreboard:
    """The marks of all the variants. With a `need`, each must have a cost in dollars."""

    def __init__(self, evaluator: Evaluator, baseline: Variant, need: Need | None) -> None:
        self.evaluator = evaluator
        self.baseline = baseline
        self.repeats = evaluator.repeats
        self._need = need
        self._total = NOTHING_SPENT  # of all marks
        self._marks: defaultdict[Variant, dict[Group, RowMark]] = defaultdict(dict)

    @property
    def unit(self) -> Unit:
        """What costs are counted in: the best measure that every run has."""
        return "cost" if self._need else unit_of(self._total) or "cost"

    def lacks(self, variants: Sequence[Variant], groups: Sequence[Group]) -> list[Group]:
        """Return the groups on which some of these variants have yet to run."""
        return [g for g in groups if any(g not in self._marks[each] for each in variants)]

    async def run(
        self, variants: Sequence[Variant], groups: Sequence[Group], cap: Budget | None = None
    ) -> None:
        """Raises `BudgetExceeded` if a budget cut any run short. Those get no mark."""
        groups = self.lacks(variants, groups)
        flows = {each.name: each.flow for each in variants}
        found = await self.evaluator.score(flows, [n for g in groups for n in g], cap=cap)
        for variant in variants:
            runs = iter(trials_of(found[variant.name]))
            for group in groups:
                trials = [next(runs)[1] for _ in range(len(group) * self.repeats)]
                if not any(trial.is_out_of_budget for trial in trials):
                    self._mark(variant, group, trials, is_recorded=False)
        if self.lacks(variants, groups):
            raise BudgetExceeded("The budget ran out during the tuning. Raise it.", "", 0)

    def replay(self, variant: Variant, groups: Sequence[Group]) -> None:
        """Mark a stop rule by the baseline's recorded drafts, with no run."""
        for group in self.lacks([variant], groups):
            self._mark(variant, group, self._marks[self.baseline][group].trials, is_recorded=True)

    def marks(self, variant: Variant, groups: Sequence[Group]) -> list[RowMark]:
        return [self._marks[variant][group] for group in groups]

    def sample(self, variant: Variant, groups: Sequence[Group]) -> Sample:
        marks = self.marks(variant, groups)
        unit = self.unit
        costs = [(getattr(each.usage, unit) or 0) / len(each.trials) for each in marks]
        return Sample([each.score for each in marks], costs)

    def usage(self, variant: Variant, groups: Sequence[Group]) -> Usage:
        return total_usage([each.usage for each in self.marks(variant, groups)])

    def estimate(self, variant: Variant, groups: Sequence[Group]) -> Estimate:
        scores = tuple(self.sample(variant, groups).scores)
        usage = self.usage(variant, groups)
        return Estimate(fmean(scores), stats.mean_interval(scores), usage, None, scores)

    def amounts(self, variant: Variant) -> list[Amounts]:
        """Return what a run has cost on each row so far."""
        marks = self._marks[variant].values()
        return [Amounts.of(each.usage).times(1 / len(each.trials)) for each in marks]

    def trials(self, variant: Variant, groups: Sequence[Group]) -> Iterator[Trial]:
        return (trial for each in self.marks(variant, groups) for trial in each.trials)

    def crash(self, variant: Variant, groups: Sequence[Group]) -> str | None:
        """Return the error by which a variant loses, whatever it scores.

        That is any of a kind that the baseline is free of. A provider's outage is not the
        variant's fault, and costs it only that row's score, unless no run escapes it.
        """
        known = {trial.exception for trial in self.trials(self.baseline, groups)}
        trials = list(self.trials(variant, groups))
        has_worked = any(trial.exception is None for trial in trials)
        for trial in trials:
            if (kind := trial.exception) is not None:
                is_outage = issubclass(kind, ModelError) and kind.retryable
                if not (has_worked and (is_outage or kind in known)):
                    return trial.error
        return None

    def _mark(self, variant: Variant, group: Group, trials: list[Trial], is_recorded: bool) -> None:
        if is_recorded:
            rules = {key.rpartition(".")[2]: value for key, value in variant.changes.items()}
            endings = [trial.under(rules) for trial in trials]
        else:
            endings = [trial.ending for trial in trials]
        usage = total_usage([each.usage for each in endings])
        if usage.cost is None and self._need:  # it would seem to be free
            raise self._need.unmet(f"{variant.name!r} reported usage with no cost")
        self._total += usage
        self._marks[variant][group] = RowMark(trials, fmean(each.score for each in endings), usage)
