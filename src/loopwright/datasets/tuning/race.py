"""The race: variants run on more and more of the same rows, until one is left or the rows end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from ...core.layers.budget import NOTHING, Amounts
from ...observe.formatting import format_count
from .allowance import Allowance, OutOfRoom, most_for
from .goals import Goal, Sample, stages
from .scoreboard import Scoreboard
from .space import Variant
from .split import Group

_AT_ONCE = 4  # variants under a budget, so that a stage which is cut short wastes little
_FIRST_STAGE_SHARE = 0.5  # of the room, lest a large space use all of it on a few rows
NO_BUDGET = "the budget had no room for it"


class CandidateRace:
    """The search over `rows`. It is never given the held-out ones, only how many `test_runs`.

    Attributes:
        reached: How many of the rows each variant has run on.
        dropped: Why each that has left the race did.
        crashes: The error of each that crashed.
        scorer_cost: What scoring one run takes.
    """

    def __init__(
        self,
        board: Scoreboard,
        goal: Goal,
        allowance: Allowance,
        rows: Sequence[Group],
        test_runs: int,
        announce: Callable[[str], None],
    ) -> None:
        self.board = board
        self.goal = goal
        self.allowance = allowance
        self.rows = rows
        self.reached: dict[Variant, int] = {board.baseline: 0}
        self.dropped: dict[Variant, str] = {}
        self.crashes: dict[Variant, str] = {}
        self.scorer_cost = NOTHING
        self.was_cut_short = False
        self._baseline = board.baseline
        self._test_runs = test_runs
        self._announce = announce

    async def run(self, variants: Sequence[Variant]) -> list[Variant]:
        """Return those that stayed to the end."""
        while True:
            crashed = len(self.crashes)
            field = await self._run_stages([each for each in variants if each not in self.crashes])
            if len(self.crashes) == crashed:
                return field
            # Others may have been dropped for trailing one that has now crashed. So start again
            # without it, which repeats no run.

    async def run_within_budget(self, team: Sequence[Variant], rows: Sequence[Group]) -> None:
        """Run what is missing, in portions that should fit. Raises `OutOfRoom` when none would.

        The cap is only a backstop, since a run that it cuts short is paid for and of no use.
        """
        while missing := self.board.lacks(team, rows):
            if self.allowance.limits_amounts:
                fitting = self.rows_within(self.allowance.room, team)
                if fitting < 1:
                    raise OutOfRoom
                # No cap foresees what a step will report of its own. So one row shows what a
                # newcomer costs, before many at once can spend what is kept for the test.
                if not all(map(self.board.amounts, team)):
                    fitting = 1
                missing = missing[: int(min(fitting, len(missing)))]
            await self.allowance.spend(partial(self.board.run, team, missing))

    def rows_within(self, room: Amounts, team: Sequence[Variant]) -> float:
        """Return how many rows fit in the room, if each is as dear as the dearest so far."""
        row_cost = self.scorer_cost.times(len(team))
        for variant in team:
            seen = self.board.amounts(variant) or self.board.amounts(self._baseline)
            row_cost = row_cost.plus(Amounts(*map(max, zip(*seen, strict=True))))
        return _times_within(row_cost, room) / self.board.repeats

    async def _run_stages(self, field: list[Variant]) -> list[Variant]:
        """Return those that are left at the end, or as soon as one has crashed."""
        crashed = len(self.crashes)
        for variant in field:
            self.reached.setdefault(variant, 0)
            self.dropped.pop(variant, None)
        counts = list(stages(len(self.rows)))
        for number, count in enumerate(counts):
            if not field or len(self.crashes) > crashed:
                break
            if any(self.reached[each] < count for each in field):
                self._announce(f"Racing {format_count(len(field), 'candidate')} on {count:,} rows")
            before = self.allowance.spent
            is_first = number == 0 and len(counts) > 1
            with self.allowance.part(_FIRST_STAGE_SHARE if is_first else 1):
                ran = await self._advance(field, count)
            self.was_cut_short |= len(ran) < len(field)
            if not ran and number > 0:
                break  # the stage before decides
            self.dropped |= {each: NO_BUDGET for each in field if each not in ran}
            field = self._survivors(ran, count)
            if later := counts[number + 1 :]:
                runs = len(ran) * (count - (counts[number - 1] if number else 0))
                spent = self.allowance.spent.minus(before)
                field = self._affordable(field, spent, runs, later[0] - count, len(later))
        return field

    def leader(self, field: Sequence[Variant]) -> Variant:
        """Return the best of these on the rows that all of them have run on, or the baseline."""
        count = min((self.reached[each] for each in field), default=0)
        return (count and self.goal.leader(*self._samples(field, count))) or self._baseline

    def samples(self) -> dict[Variant, Sample]:
        """Return the figures of each variant that ran and did not crash."""
        return {
            each: self.board.sample(each, self.rows[:count])
            for each, count in self.reached.items()
            if count and each not in self.crashes
        }

    def test_cost(self, variant: Variant) -> Amounts:
        """Return what to keep back for a final test of this variant beside the baseline."""
        baseline = most_for(self.board.amounts(self._baseline), self._test_runs)
        seen = self.board.amounts(variant)
        own = most_for(seen, self._test_runs) if seen else baseline
        return baseline.plus(own).plus(self.scorer_cost, 2 * self._test_runs)

    def keep_back_for(self, field: Sequence[Variant]) -> None:
        if self.allowance.is_limited:
            costs = [self.test_cost(each) for each in field or [self._baseline]]
            self.allowance.reserve = Amounts(*map(max, zip(*costs, strict=True)))

    async def _advance(self, field: list[Variant], count: int) -> list[Variant]:
        """Bring the field to so many rows, in order, and return those that the budget allowed."""
        rows = self.rows[:count]
        live = [each for each in field if not each.is_recorded]
        size = _AT_ONCE if self.allowance.is_limited else max(len(live), 1)
        teams = [[self._baseline], *(live[n : n + size] for n in range(0, len(live), size))]
        ran: set[Variant] = set()
        try:
            for team in teams:
                await self.run_within_budget(team, rows)
                ran.update(team)
        except OutOfRoom:
            pass
        for variant in field:
            if variant.is_recorded and self._baseline in ran:
                self.board.replay(variant, rows)
                ran.add(variant)
        for variant in ran:
            self.reached[variant] = max(self.reached[variant], count)
        return [each for each in field if each in ran]

    def _survivors(self, field: list[Variant], count: int) -> list[Variant]:
        """Drop those that crashed or are hopeless, and put the most promising first."""
        for variant in field:
            if crash := self.board.crash(variant, self.rows[:count]):
                self.crashes[variant] = crash
                self.dropped[variant] = "crashed"
            elif not self.allowance.can_keep(self.test_cost(variant)):
                self.dropped[variant] = "its final test would pass the budget"
        field = [each for each in field if each not in self.dropped]
        if not field or field[0].is_recorded:  # stop rules cost nothing to keep
            return field
        baseline, samples = self._samples(field, count)
        self.dropped |= self.goal.hopeless(baseline, samples)
        field = [each for each in self.goal.ranked(baseline, samples) if each not in self.dropped]
        self.keep_back_for(field)
        return field

    def _affordable(
        self, field: list[Variant], spent: Amounts, runs: int, new_rows: int, stages_left: int
    ) -> list[Variant]:
        """Thin the field, so that a small budget takes a few a long way and not all a short one."""
        if not field or field[0].is_recorded:
            return field
        runs_left = max(runs, 1) * _times_within(spent, self.allowance.room)
        places = int(max(min(runs_left / stages_left / new_rows, len(field)), 2))
        leader = self.leader(field)
        self.dropped |= {each: NO_BUDGET for each in field[places:] if each is not leader}
        field = [each for each in field if each not in self.dropped]
        self.keep_back_for(field)
        return field

    def _samples(
        self, field: Sequence[Variant], count: int
    ) -> tuple[Sample, dict[Variant, Sample]]:
        rows = self.rows[:count]
        samples = {each: self.board.sample(each, rows) for each in field}
        return self.board.sample(self._baseline, rows), samples


def _times_within(cost: Amounts, room: Amounts) -> float:
    pairs = zip(room, cost, strict=True)
    return min((there / needed for there, needed in pairs if needed > 0), default=math.inf)
