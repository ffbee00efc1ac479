"""95% intervals and paired tests. Each function takes one score for each row."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import getitem
from statistics import NormalDist, fmean

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 9999
_MOST_ENUMERATED = 16  # differences whose signs are all tried


def is_pass_or_fail(scores: Sequence[float]) -> bool:
    return all(score in (0, 1) for score in scores)


def mean_interval(scores: Sequence[float]) -> Interval:
    """Return the interval of a mean: Student's, or Wilson's for scores from 0 to 1.

    Such scores pile up at an end, where Student's interval is too short, and has no width at all
    if every row passes. Scores between the ends vary less than passes and failures do, so they
    count as the larger number of rows that would give the same variance (Kish's effective size).
    """
    count, mean = len(scores), fmean(scores)
    if is_pass_or_fail(scores):
        return _wilson(mean, count, _Z)
    if not all(0 <= score <= 1 for score in scores):
        return _student(scores)
    if count == 1:
        return 0.0, 1.0
    if (variance := _variance(scores)) < 1e-24:
        return _wilson(mean, count, _Z)
    return _wilson(mean, mean * (1 - mean) * count / variance, t_quantile(count - 1))


def difference_interval(a: Sequence[float], b: Sequence[float]) -> Interval:
    """Return the interval of the mean of `a - b`: Tango's for pass or fail, else Student's.

    Flows that share replies tie on most rows. A few rows may then show none of the rare large
    differences, and Student's interval would have no width. So its variance also counts a full win
    and a full loss, as Bonett and Price do for proportions, in the measure that the rows tie.
    """
    changes = differences(a, b)
    if is_pass_or_fail([*a, *b]):
        return _tango(changes.count(1), changes.count(-1), len(changes))
    ties = changes.count(0) / len(changes)
    # Where all the scores are alike, a full difference is the fall from there to zero.
    full = (max(*a, *b) - min(*a, *b)) or abs(a[0])
    return _student(changes, unseen=2 * (ties * full) ** 2)


def p_value(a: Sequence[float], b: Sequence[float]) -> float:
    """Return the two-sided chance of so large a difference if `a` and `b` were interchangeable."""
    changes = [change for change in differences(a, b) if change]
    if len({abs(change) for change in changes}) <= 1:
        return _mcnemar(sum(change > 0 for change in changes), len(changes))
    return _sign_flips(sorted(map(abs, changes)), abs(math.fsum(changes)))


def differences(a: Sequence[float], b: Sequence[float]) -> list[float]:
    """Subtract row by row. Means of repeats that differ only by rounding are a tie."""
    return [0 if math.isclose(x, y, rel_tol=1e-12) else x - y for x, y in zip(a, b, strict=True)]


def _variance(values: Sequence[float]) -> float:
    mean = fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)


def _student(values: Sequence[float], unseen: float = 0) -> Interval:
    """`unseen` is added to the sum of the squared deviations."""
    if len(values) < 2:
        return -math.inf, math.inf
    variance = _variance(values) + unseen / (len(values) - 1)
    half = t_quantile(len(values) - 1) * math.sqrt(variance / len(values))
    return fmean(values) - half, fmean(values) + half


def _wilson(share: float, count: float, quantile: float) -> Interval:
    pull = quantile**2 / count
    middle = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return middle - half if share > 0 else 0.0, middle + half if share < 1 else 1.0


def _tango(wins: int, losses: int, count: int) -> Interval:
    """Return the true differences that the score test of paired proportions would not reject."""

    def excess(difference: float, quantile: float) -> float:
        b = -wins - losses + (2 * count - wins + losses) * difference
        c = -losses * difference * (1 - difference)
        loss_rate = (math.sqrt(max(b * b - 8 * count * c, 0)) - b) / (4 * count)
        variance = count * (2 * loss_rate + difference * (1 - difference))
        return count * difference - (wins - losses) - quantile * math.sqrt(max(variance, 0))

    seen = (wins - losses) / count
    return _root(lambda x: excess(x, -_Z), -1, seen), _root(lambda x: excess(x, _Z), seen, 1)


def _mcnemar(wins: int, count: int) -> float:
    """The exact test: a fair coin decides each of the `count` rows that differ."""
    tail = 0
    ways = 1
    for taken in range(min(wins, count - wins) + 1):
        tail += ways
        ways = ways * (count - taken) // (taken + 1)
    return min(1.0, 2 * tail / (1 << count))


def _sign_flips(sizes: list[float], seen: float) -> float:
    """The permutation test: how often random signs give a sum as far from zero as `seen`."""
    seen -= 1e-12 * math.fsum(sizes)
    if len(sizes) <= _MOST_ENUMERATED:
        sums = _signed_sums(sizes)
        return sum(abs(total) >= seen for total in sums) / len(sums)
    # One random byte picks the signs of eight differences, from a table of their 256 sums.
    sizes = sizes + [0.0] * (-len(sizes) % 8)
    tables = [_signed_sums(sizes[start : start + 8]) for start in range(0, len(sizes), 8)]
    draw = random.Random(0).randbytes
    hits = sum(abs(sum(map(getitem, tables, draw(len(tables))))) >= seen for _ in range(_RESAMPLES))
    return (hits + 1) / (_RESAMPLES + 1)


def _signed_sums(sizes: Sequence[float]) -> list[float]:
    sums = [0.0]
    for size in sizes:
        sums = [total + size for total in sums] + [total - size for total in sums]
    return sums


@lru_cache(maxsize=64)
def t_quantile(freedom: int) -> float:
    """Return the value that Student's t exceeds, on either side, 5 times in 100."""
    if freedom > 1000:  # the first terms of its series in 1 / freedom
        first = (_Z**3 + _Z) / 4
        second = (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
        return _Z + first / freedom + second / freedom**2
    return _root(lambda t: _t_within(t, freedom) - 0.95, 0, 13)


def _t_within(t: float, freedom: int) -> float:
    """Return the chance of a value from `-t` to `t`, which is a finite sum for whole freedoms."""
    angle = math.atan(t / math.sqrt(freedom))
    is_odd = freedom % 2
    total = 0.0
    term = math.cos(angle) if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if is_odd else total


def _root(function: Callable[[float], float], low: float, high: float) -> float:
    """Find by bisection where a function turns from negative to positive."""
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if function(middle) < 0 else (low, middle)
    return (low + high) / 2
