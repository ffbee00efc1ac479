"""The statistics against scipy, and their coverage in a seeded simulation."""

import math
import random
from statistics import fmean

import pytest
import scipy  # which loads its parts on demand, so only the worker that runs these pays

from loopwright.datasets import stats


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 19, 20, 133, 1000, 1001, 100_000])
def test_students_quantile(freedom):
    assert stats.t_quantile(freedom) == pytest.approx(scipy.stats.t.ppf(0.975, freedom), rel=1e-8)


@pytest.mark.parametrize(("passed", "rows"), [(0, 1), (0, 20), (7, 20), (20, 20), (113, 134)])
def test_the_interval_of_a_pass_rate_is_wilsons(passed, rows):
    expected = scipy.stats.binomtest(passed, rows).proportion_ci(method="wilson")
    assert stats.mean_interval([1] * passed + [0] * (rows - passed)) == pytest.approx(expected)


@pytest.mark.parametrize("rows", [2, 5, 20, 300])
def test_the_intervals_of_other_scores_are_students(rows):
    chance = random.Random(rows)
    a, b = ([chance.gauss(5, 2) for _ in range(rows)] for _ in "ab")
    assert stats.mean_interval(a) == pytest.approx(
        scipy.stats.ttest_1samp(a, 0).confidence_interval()
    )
    expected = scipy.stats.ttest_rel(a, b).confidence_interval()
    assert stats.difference_interval(a, b) == pytest.approx(expected)


def pairs(wins, losses, ties):
    return [1] * wins + [0] * (losses + ties), [0] * wins + [1] * losses + [0] * ties


@pytest.mark.parametrize(("wins", "losses"), [(1, 0), (5, 5), (23, 1), (3, 12), (1300, 1200)])
def test_pass_or_fail_takes_mcnemars_exact_test(wins, losses):
    expected = scipy.stats.binomtest(wins, wins + losses).pvalue
    assert stats.p_value(*pairs(wins, losses, 9)) == pytest.approx(expected)


@pytest.mark.parametrize("counts", [(23, 1, 110), (3, 5, 12), (40, 30, 2)])
def test_the_ends_of_a_paired_interval_are_where_the_score_test_rejects(counts):
    wins, losses, ties = counts
    for end in stats.difference_interval(*pairs(*counts)):

        def chances(loss, end=end):
            return loss + end, loss, 1 - 2 * loss - end

        fit = scipy.optimize.minimize_scalar(
            lambda loss: -sum(n * math.log(p) for n, p in zip(counts, chances(loss), strict=True)),
            bounds=(max(0, -end), (1 - end) / 2),
            options={"xatol": 1e-12},
        )
        expected = [(wins + losses + ties) * each for each in chances(fit.x)]
        assert scipy.stats.chisquare(counts, expected, ddof=1).pvalue == pytest.approx(
            0.05, abs=1e-5
        )


@pytest.mark.parametrize(("rows", "tolerance"), [(4, 1e-12), (12, 1e-12), (45, 0.02)])
def test_other_scores_take_a_seeded_permutation_test(rows, tolerance):
    chance = random.Random(rows)
    a, b = ([round(chance.gauss(mean, 2), 1) for _ in range(rows)] for mean in (5.5, 5))
    expected = scipy.stats.permutation_test(
        (a, b),
        lambda x, y, axis: (x - y).mean(axis),
        permutation_type="samples",
        n_resamples=20_000,
        random_state=0,
    )
    assert stats.p_value(a, b) == pytest.approx(expected.pvalue, abs=tolerance)
    assert stats.p_value(a, b) == stats.p_value(b[::-1], a[::-1])


def test_too_little_data_claims_nothing():
    assert stats.mean_interval([7]) == stats.difference_interval([7], [2]) == (-math.inf, math.inf)
    assert stats.p_value([1, 0.5], [1, 0.5]) == stats.p_value([7], [2]) == 1
    low, high = stats.difference_interval([1] * 20, [1] * 20)
    assert low < -0.1 < 0.1 < high


@pytest.mark.parametrize("rows", [10, 25, 60])
@pytest.mark.parametrize("marks", [(0, 10), (0.5, 1), (2, 4, 5)], ids=str)
def test_rows_that_tie_do_not_hide_a_rare_loss(marks, rows):
    chance, runs, rate = random.Random(0), 1000, 0.06
    truth = rate * (min(marks) - fmean(marks[1:]))
    covered = 0
    for _ in range(runs):
        b = [chance.choice(marks[1:]) for _ in range(rows)]
        a = [min(marks) if chance.random() < rate else score for score in b]
        low, high = stats.difference_interval([*a, marks[0]], [*b, marks[0]])
        covered += low <= truth <= high
    assert covered / runs >= 0.95


def passes(repeats):
    """Rows differ in difficulty, so the repeats of one row are alike."""

    def row(chance, skill):
        ease = chance.betavariate(2 * skill, 2 * (1 - skill))
        return [fmean(chance.random() < ease * k for _ in range(repeats)) for k in (1, 0.8)]

    return row


def marks(chance, skill):
    level = chance.gauss(10 * skill, 2)
    return [level * k + chance.gauss(0, 1) for k in (1, 0.8)]


def shares(chance, skill):
    return [chance.betavariate(4 * skill * k, 4 * (1 - skill * k)) for k in (1, 0.8)]


@pytest.mark.parametrize("rows", [20, 100])
@pytest.mark.parametrize(
    ("draw", "scale"),
    [(passes(1), 1), (passes(3), 1), (shares, 1), (marks, 10)],
    ids=["pass or fail", "three repeats", "shares", "marks"],
)
def test_intervals_cover_the_truth_95_times_in_100(draw, scale, rows):
    chance, runs = random.Random(0), 1000
    means = differences = 0
    for _ in range(runs):
        skill = chance.uniform(0.1, 0.9)
        a, b = zip(*(draw(chance, skill) for _ in range(rows)), strict=True)
        low, high = stats.mean_interval(a)
        means += low <= skill * scale <= high
        low, high = stats.difference_interval(a, b)
        differences += low <= skill * scale * 0.2 <= high
    assert 0.93 <= means / runs <= 0.975
    assert 0.93 <= differences / runs <= 0.975
