"""The statistics of a tuning: who drops out of the race, who leads it, and the final verdict.

All are pure functions of scores and costs, paired by row. The race's rules only steer the money, so
they may be bold and may look as often as they like. The claim rests on `Goal.verdict` alone, which
is asked once, about one candidate, on rows that had no part in choosing it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Literal, NamedTuple, TypeVar

from ...core.values.cached import cached_property
from .. import stats

K = TypeVar("K")
Aim = Literal["best", "cheapest"]
TuningVerdict = Literal["better", "as good", "cannot tell", "worse"]

FIRST_ROWS = 8
_GROWTH = 1.5
_KEPT = 0.8  # the share of a stage's candidates that may go on to the next
_FEWEST_PLACES = 12
_LEAST_CHANCE = 1 / 3  # of being good enough. Under a half, since the baseline can be lucky too
_CLEAR = 2.5  # standard errors by which a candidate must trail to be dropped
# Of a 95% interval, and of clearing it four times in five.
_NEEDED = NormalDist().inv_cdf(0.975) + NormalDist().inv_cdf(0.8)


@dataclass(frozen=True)
class Sample:
    """A candidate's score and cost on each row so far."""

    scores: Sequence[float]
    costs: Sequence[float]

    @cached_property
    def score(self) -> float:
        return fmean(self.scores)

    @cached_property
    def cost(self) -> float:
        return fmean(self.costs)


class Gap(NamedTuple):
    """A mean difference between paired values, with its standard error."""

    mean: float
    error: float

    @classmethod
    def between(cls, a: Sequence[float], b: Sequence[float], unseen: float = 0) -> Gap:
        """`unseen` is a difference that one more row might show: few rows often agree by luck."""
        count = len(a)
        mean = (math.fsum(a) - math.fsum(b)) / count
        squares = max(math.dist(a, b) ** 2 - count * mean**2, 0) + unseen**2
        return cls(mean, math.sqrt(squares / max(count - 1, 1) / count))

    @property
    def low(self) -> float:
        return self.mean - _CLEAR * self.error

    @property
    def high(self) -> float:
        return self.mean + _CLEAR * self.error

    def chance_above(self, bar: float) -> float:
        if not self.error:
            return float(self.mean >= bar)
        return NormalDist().cdf((self.mean - bar) / self.error)


def stages(rows: int) -> Iterator[int]:
    """Yield how many rows the race has used by the end of each stage."""
    count = FIRST_ROWS
    while count * 1.2 < rows:
        yield count
        count = round(count * _GROWTH)
    yield rows


@dataclass(frozen=True)
class Goal:
    """What a tuning seeks."""

    aim: Aim
    tolerance: float
    max_cost: float | None = None

    def hopeless(self, baseline: Sample, field: Mapping[K, Sample]) -> dict[K, str]:
        """Return the candidates that more rows are unlikely to make the winner, and why."""
        spread = _spread(baseline, field)
        leader = self.leader(baseline, field)
        ahead = baseline if leader is None else field[leader]
        reasons = {
            name: self._why_hopeless(each, baseline, ahead, spread)
            for name, each in field.items()
            if name != leader
        }
        dropped = {name: reason for name, reason in reasons.items() if reason}
        # Near ties would stay to the end and cost the most, so each stage also has fewer places.
        # The front keeps its own, since the cheaper ones that outrank it may all prove too weak.
        left = {name: each for name, each in field.items() if name not in dropped}
        places = max(math.ceil(len(field) * _KEPT), _FEWEST_PLACES)
        safe = {leader, *self.ranked(baseline, left)[:places], *front_of(left)}
        return dropped | {name: "others showed more promise" for name in left if name not in safe}

    def ranked(self, baseline: Sample, field: Mapping[K, Sample]) -> list[K]:
        """Return the candidates, the most promising first."""
        spread = _spread(baseline, field)

        def promise(name: K) -> tuple[float, ...]:
            sample = field[name]
            if self.aim == "best":
                return self.allows(sample), *_rank(sample)
            # The bar is raised by a standard error, or cheap and weak ones would fill the places.
            gap = Gap.between(sample.scores, baseline.scores, spread)
            chance = gap.chance_above(gap.error - self.tolerance)
            return self.allows(sample), (baseline.cost - sample.cost) * chance

        return sorted(field, key=promise, reverse=True)

    def leader(self, baseline: Sample, field: Mapping[K, Sample]) -> K | None:
        """Return the candidate to put to the final test, or `None` if the baseline leads."""
        if self.aim == "best":
            allowed = {name: each for name, each in field.items() if self.allows(each)}
            best = max(allowed, key=lambda name: _rank(allowed[name]), default=None)
            if best is None or (self.allows(baseline) and _rank(baseline) >= _rank(allowed[best])):
                return None
            return best
        spread = _spread(baseline, field)
        worths = {name: self._worth(each, baseline, spread) for name, each in field.items()}
        best = max(worths, key=worths.__getitem__, default=None)
        return best if best is not None and worths[best] > 0 else None

    def allows(self, sample: Sample) -> bool:
        return self.max_cost is None or round(sample.cost, 12) <= self.max_cost

    def verdict(self, winner: Sample, baseline: Sample) -> TuningVerdict:
        """Judge the winner by the 95% interval of its difference from the baseline."""
        low, high = stats.difference_interval(winner.scores, baseline.scores)
        # A loss within the tolerance is a price that the user has agreed to pay for a saving.
        allowed_loss = self.tolerance if self.aim == "cheapest" else 0
        if high < 0 and baseline.score - winner.score > allowed_loss:
            return "worse"
        if self.misses_on_cost(winner, baseline):
            return "worse"
        if low > 0:
            return "better"
        return "as good" if low >= -self.tolerance else "cannot tell"

    def misses_on_cost(self, winner: Sample, baseline: Sample) -> bool:
        """Say whether the winner fails the part of the goal that is about money."""
        if self.aim == "cheapest":
            return winner.cost >= baseline.cost
        return self._is_over_the_cap(winner)

    def rows_to_tell(self, winner: Sample, baseline: Sample) -> int | None:
        """Return the held-out rows that would give a verdict, if the difference is as it seems."""
        spread = _spread(baseline, {"winner": winner})
        gap = Gap.between(winner.scores, baseline.scores, spread)
        count = len(winner.scores)
        # The interval must clear the tolerance, or else zero from below.
        distance = gap.mean + self.tolerance
        if self.aim == "best" or distance < 0:
            distance = max(distance, -gap.mean)
        # A difference on the very edge of the tolerance would need endless rows.
        distance = max(distance, self.tolerance / 2)
        if not distance:
            return None
        return max(math.ceil(count * (_NEEDED * gap.error / distance) ** 2), 2 * count)

    def _worth(self, sample: Sample, baseline: Sample, spread: float) -> float:
        """Return the saving, discounted by the risk that the score is not within the tolerance.

        The cheapest candidate that seems good enough is too often one that was lucky. So a saving
        counts for nothing at poor odds, and in full only when it is certain.
        """
        chance = Gap.between(sample.scores, baseline.scores, spread).chance_above(-self.tolerance)
        if chance < _LEAST_CHANCE or not self.allows(sample):
            return 0
        return max(baseline.cost - sample.cost, 0) * chance

    def _why_hopeless(self, sample: Sample, baseline: Sample, ahead: Sample, spread: float) -> str:
        if self._is_over_the_cap(sample):
            return "costs more than max_cost"
        if self.aim == "best":
            trails = Gap.between(sample.scores, ahead.scores, spread).high < 0
            return "scores less than the leader" if trails and self.allows(ahead) else ""
        if Gap.between(sample.scores, baseline.scores, spread).high < -self.tolerance:
            return "scores too low"
        if Gap.between(sample.costs, baseline.costs).low > 0:
            return "costs more than the baseline"
        # Even with a perfect score, it would save less than the leader is already worth.
        saving = Gap.between(baseline.costs, sample.costs)
        if saving.high < self._worth(ahead, baseline, spread):
            return "costs more than the leader"
        return ""

    def _is_over_the_cap(self, sample: Sample) -> bool:
        if self.max_cost is None or self.allows(sample):
            return False
        return Gap.between(sample.costs, [self.max_cost] * len(sample.costs)).low > 0


def front_of(field: Mapping[K, Sample]) -> list[K]:
    """Return those whose score no other matches for less, from the cheapest up.

    One that left the race early may have had easy rows. So it displaces none that ran on more,
    and must also beat the cheaper ones on the rows that they have in common.
    """
    front: list[K] = []
    for name in sorted(
        field, key=lambda k: (-len(field[k].scores), field[k].cost, -field[k].score)
    ):
        new = field[name]
        if all(_fits_beside(new, field[other]) for other in front):
            front.append(name)
    return sorted(front, key=lambda name: field[name].cost)


def _fits_beside(new: Sample, old: Sample) -> bool:
    if new.cost < old.cost:
        return new.score < old.score
    on_same_rows = fmean(old.scores[: len(new.scores)])
    return new.cost > old.cost and new.score > max(old.score, on_same_rows)


def _rank(sample: Sample) -> tuple[float, float]:
    return round(sample.score, 12), -round(sample.cost, 12)


def _spread(baseline: Sample, field: Mapping[K, Sample]) -> float:
    """Return how far apart two scores may be. Where all are alike, that is unknown: take 1."""
    samples = [baseline, *field.values()]
    highest = max(max(each.scores) for each in samples)
    return (highest - min(min(each.scores) for each in samples)) or 1
