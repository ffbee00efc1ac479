"""The race and the final test on plain arrays, where the truth is known."""

import random
from collections import Counter

import pytest

from loopwright.datasets import stats
from loopwright.datasets.tuning.goals import Goal, Sample, front_of, stages

ROWS = 60  # on each side


def tuned(goal, dice, draw, qualities):
    """Race the candidates after the first, and test the winner. Later ones are cheaper."""
    hardness = [dice.random() for _ in range(2 * ROWS)]
    scores = [[draw(dice, quality, each) for each in hardness] for quality in qualities]

    def sample(index, start, stop):
        return Sample(scores[index][start:stop], [1 / (1 + index)] * (stop - start))

    field = list(range(1, len(qualities)))
    for count in stages(ROWS):
        dropped = goal.hopeless(sample(0, 0, count), {n: sample(n, 0, count) for n in field})
        field = [n for n in field if n not in dropped]
    winner = goal.leader(sample(0, 0, ROWS), {n: sample(n, 0, ROWS) for n in field}) or 0
    own, base = sample(winner, ROWS, 2 * ROWS), sample(0, ROWS, 2 * ROWS)
    return winner, sample(winner, 0, ROWS), own, base


def passes(dice, quality, hardness):
    return float((hardness if dice.random() < 0.5 else dice.random()) < quality)


def graded(dice, quality, hardness):
    return 10 * quality + 2 * (hardness - 0.5) + dice.gauss(0, 1)


@pytest.mark.parametrize("aim", ["best", "cheapest"])
@pytest.mark.parametrize(("draw", "truth"), [(passes, 0.7), (graded, 7)])
def test_among_equals_better_is_rare_and_the_intervals_cover_the_truth(aim, draw, truth):
    goal, dice, seen, trials = Goal(aim, 0.02), random.Random(0), Counter(), 500
    for _ in range(trials):
        winner, searched, own, base = tuned(goal, dice, draw, [0.7] * 13)
        low, high = stats.mean_interval(own.scores)
        seen["covered"] += low <= truth <= high
        seen["flattered"] += searched.score > truth
        if winner:
            low, high = stats.difference_interval(own.scores, base.scores)
            seen["tested"] += 1
            seen["difference covered"] += low <= 0 <= high
            seen[goal.verdict(own, base)] += 1
    assert seen["better"] <= 0.05 * trials
    assert 0.925 <= seen["covered"] / trials <= 0.975
    assert 0.925 <= seen["difference covered"] / seen["tested"] <= 0.975
    assert seen["flattered"] > 0.6 * trials  # which is why the search's own figure is not reported


def test_a_loss_beyond_the_tolerance_is_seldom_called_as_good():
    goal, dice = Goal("cheapest", 0.02), random.Random(1)
    tests = [tuned(goal, dice, passes, [0.7] + [0.67] * 8) for _ in range(300)]
    verdicts = Counter(goal.verdict(own, base) for winner, _, own, base in tests if winner)
    assert verdicts.total() > 200
    assert verdicts["as good"] + verdicts["better"] <= 0.05 * verdicts.total()


def test_the_race_keeps_the_one_good_candidate_among_many():
    goal, dice = Goal("best", 0.02), random.Random(2)
    winners = [tuned(goal, dice, passes, [0.5] * 40 + [0.8])[0] for _ in range(50)]
    assert winners.count(40) >= 45


def paired(wins, losses, rows, cost=0.5):
    own = [1] * wins + [0] * losses + [1] * (rows - wins - losses)
    base = [0] * wins + [1] * (rows - wins)
    return Sample(own, [cost] * rows), Sample(base, [1] * rows)


@pytest.mark.parametrize(
    ("aim", "test", "verdict"),
    [
        ("best", paired(12, 1, 100), "better"),
        ("best", paired(0, 0, 400), "as good"),
        ("best", paired(0, 0, 20), "cannot tell"),
        ("best", paired(1, 12, 100), "worse"),
        ("best", paired(0, 20, 2000), "worse"),
        ("cheapest", paired(0, 20, 2000), "as good"),  # a sure loss, but within the tolerance
        ("cheapest", paired(1, 12, 100), "worse"),
        ("cheapest", paired(0, 0, 400, cost=1.1), "worse"),
    ],
)
def test_verdicts(aim, test, verdict):
    assert Goal(aim, 0.02).verdict(*test) == verdict


@pytest.mark.parametrize(("wins", "losses"), [(5, 5), (6, 3), (1, 6), (0, 0)])
def test_the_rows_that_would_tell_do_tell(wins, losses):
    goal = Goal("cheapest", 0.02)
    assert goal.verdict(*paired(wins, losses, 100)) == "cannot tell"
    times = -(-goal.rows_to_tell(*paired(wins, losses, 100)) // 100)
    assert goal.verdict(*paired(wins * times, losses * times, 100 * times)) != "cannot tell"


def test_a_lucky_start_puts_nobody_on_the_front():
    field = {
        "solid": Sample([1] * 8 + [1, 0] * 8, [2] * 24),
        "lucky and dear": Sample([1] * 8, [3] * 8),
        "lucky and cheap": Sample([1] * 8, [1.5] * 8),
        "weak and cheap": Sample([0, 1] * 4, [1] * 8),
    }
    assert front_of(field) == ["weak and cheap", "solid"]
