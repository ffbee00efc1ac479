"""`tune`: check the request, search on some of the rows, and test the winner on the others."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any, Unpack, get_args

from ...core.agents.base import AgentLike
from ...core.agents.functions import as_agent
from ...core.layers.budget import NOTHING, Amounts
from ...core.values import checks
from ...core.values.errors import BudgetExceeded, ConfigError
from ...core.values.snapshot import fingerprint
from ...core.values.warnings import warn
from ...observe.formatting import format_count, one_line
from ..cases import Column, Rows, cell
from ..evaluator import Evaluator, starts_with_model
from ..results import paired
from ..runner import RowOptions
from ..scoring import ScorerLike
from .allowance import Allowance
from .goals import Aim, Goal, TuningVerdict, front_of, stages
from .prices import CHEAPEST, DOLLAR_BUDGET, MAX_COST, least_cost, models_of, require_prices
from .race import NO_BUDGET, CandidateRace
from .reflection import Reflection, rows_for_reflection
from .result import Candidate, FinalTest, Tuning
from .scoreboard import Scoreboard
from .space import Space, Variant
from .split import Group, split_rows


async def tune(
    flow: AgentLike,
    rows: Rows,
    *,
    scorer: ScorerLike,
    space: Mapping[str, Any] | None = None,
    rivals: Mapping[str, AgentLike] | None = None,
    goal: Aim = "best",
    tolerance: float = 0.02,
    max_cost: float | None = None,
    holdout: float = 0.5,
    max_candidates: int = 100,
    seed: int = 0,
    message: Column = None,
    key: Column = None,
    repeats: int = 1,
    loop: str | None = None,
    failure_score: float | None = None,
    concurrency: int = 16,
    **options: Unpack[RowOptions],
) -> Tuning:
    """Search for a better or a cheaper flow, and test the winner on rows that had no part in that.

    `flow` is the baseline. With neither `space` nor `rivals`, its stop rules are tried. The other
    arguments are as in `evaluate`, and a `budget` covers the search and the test. Raises
    `ConfigError` for what cannot work, before the search begins.

    Args:
        space: For each key of `flow.parameters()`, a list of values or a `Rewrite`.
        rivals: Other flows to try, by name.
        goal: `"best"` seeks the highest score, and `"cheapest"` the least cost within `tolerance`.
        tolerance: How far below the baseline's a score may be, and still be as good.
        max_cost: The most dollars that the winner may cost for a run, on average.
        holdout: The share of the rows that is kept for the final test.
        max_candidates: A space with more combinations than this is sampled.
        seed: Decides the split, the sample and the rows that `Rewrite` sees.
    """
    evaluator = Evaluator(
        scorer,
        message=message,
        key=key,
        repeats=repeats,
        loop=loop,
        failure_score=failure_score,
        concurrency=concurrency,
        options=options,
    )
    with evaluator:
        tuner = Tuner(
            Space(as_agent(flow), space, rivals, max_candidates, seed),
            checked_goal(goal, tolerance, max_cost),
            evaluator,
            holdout=holdout,
            seed=seed,
        )
        tuning = await tuner.run(rows)
    for problem in tuner.problems:
        warn(problem)
    return tuning


def checked_goal(aim: Aim, tolerance: float, max_cost: float | None) -> Goal:
    checks.choice("goal", aim, get_args(Aim))
    if type(tolerance) not in (int, float) or not 0 <= tolerance < math.inf:
        raise ConfigError(
            f"tolerance must be a number of 0 or more, such as 0.02, not {tolerance!r}."
        )
    return Goal(aim, tolerance, None if max_cost is None else checks.amount("max_cost", max_cost))


class Tuner:
    """One call of `tune`. `announce` is told of each stage as it begins.

    `problems` are the cautions that also deserve a warning.
    """

    def __init__(
        self,
        space: Space,
        goal: Goal,
        evaluator: Evaluator,
        *,
        holdout: float,
        seed: int,
        announce: Callable[[str], None] = lambda _: None,
    ) -> None:
        if not isinstance(holdout, float) or not 0 < holdout < 1:
            raise ConfigError(
                f"holdout must be a share between 0 and 1, like 0.5, not {holdout!r}."
            )
        self._announce = announce
        self.problems: list[str] = []
        self._cautions: list[str] = []
        self._space = space
        self._goal = goal
        self._evaluator = evaluator
        self._holdout = holdout
        self._seed = seed
        self._baseline = space.baseline
        self._need = CHEAPEST if goal.aim == "cheapest" else MAX_COST if goal.max_cost else None
        self._board = Scoreboard(evaluator, space.baseline, self._need)
        self._allowance = Allowance(evaluator)

    async def run(self, rows: Rows) -> Tuning:
        await self._evaluator.load(rows)
        cases = self._evaluator.cases
        search, held_out = await split_rows(cases, self._holdout, self._seed)
        raced = len(search) - (rows_for_reflection(search) if self._space.rewrites else 0)
        test_runs = sum(map(len, held_out)) * self._board.repeats
        race = CandidateRace(
            self._board, self._goal, self._allowance, search[:raced], test_runs, self._announce
        )
        await self._allowance.open(partial(self._identity, held_out))
        await self._refuse_what_cannot_work(search, held_out)
        await self._try_the_baseline(race, test_runs, len(held_out))
        winner = await self._search(race, search[raced:])
        test = await self._final_test(race, winner, held_out)
        if copies := cases.count - len(search) - len(held_out):
            self._cautions.append(
                f"{format_count(copies, 'row')} repeated another's message. Equal rows were kept "
                "on one side of the split, and count as one."
            )
        return self._result(race, winner, test, len(search))

    async def _identity(self, held_out: list[Group]) -> str:
        """Return what tells a resume of this tuning from another tuning."""
        evaluator = self._evaluator
        flows = [each.flow for each in (self._baseline, *self._space.variants)]
        rows = [(await evaluator.cases.case(group[0])).digest for group in held_out]
        return fingerprint([list(map(evaluator.runner.version_of, flows)), rows])

    async def _refuse_what_cannot_work(self, search: list[Group], held_out: list[Group]) -> None:
        cases = self._evaluator.cases
        flows = [each.flow for each in (self._baseline, *self._space.variants)]
        if self._need is not None:
            await require_prices(flows, self._need)
        if self._allowance.limits.usd < math.inf:
            flows += [each.agent for each in self._space.rewrites.values()]
            await require_prices(flows, DOLLAR_BUDGET)
        columns = [name for each in self._space.rewrites.values() for name in each.columns]
        for group in search if columns else ():
            for number in group:
                row = (await cases.case(number)).row
                for name in columns:
                    cell(row, name)
        if self._allowance.is_limited and starts_with_model(self._baseline.flow):
            models = await models_of(self._baseline.flow)
            least = NOTHING
            for group in (*held_out, *search[: next(stages(len(search)))]):
                cost = least_cost(models, (await cases.case(group[0])).message)
                least = least.plus(cost, len(group) * self._board.repeats)
            self._allowance.require(least, len(held_out), "at least")

    async def _try_the_baseline(self, race: CandidateRace, test_runs: int, held_out: int) -> None:
        """Learn what a run costs. One row comes first, so that a refusal costs next to nothing."""
        self._announce("Trying the baseline")
        board = self._board
        allowance = self._allowance
        baseline = self._baseline
        first = race.rows[: next(stages(len(race.rows)))]
        for rows in (first[:1], first):
            try:
                await board.run([baseline], rows)
            except BudgetExceeded:
                raise ConfigError(
                    "The budget is too small for the final test: it ran out on the baseline's "
                    f"first {format_count(len(rows), 'row')}, and the test has {held_out:,}. "
                    "Raise the budget."
                ) from None
            usage = board.usage(baseline, rows)
            runs = sum(map(len, rows)) * board.repeats
            if rows is not first:  # a single row may well be dearer than most
                guess = allowance.spent.times(test_runs / runs)
                if not allowance.can_keep(guess.times(0.5)):
                    allowance.require(guess, held_out, "roughly")
        if crash := board.crash(baseline, first):
            raise ConfigError(
                f"The baseline failed on each of its first {len(first)} rows, so there is nothing "
                f"to compare with. Mend this first: {one_line(crash, 500)}"
            )
        self._evaluator.check_scorer()
        if not usage.cost and self._goal.aim == "cheapest":
            raise CHEAPEST.unmet("the baseline cost nothing")
        race.reached[baseline] = len(first)
        race.scorer_cost = allowance.spent.minus(Amounts.of(usage)).times(1 / runs)
        race.keep_back_for([])
        allowance.require(allowance.reserve, held_out, "about")

    async def _search(self, race: CandidateRace, shown: Sequence[Group]) -> Variant:
        """Race the settings. Any rewriting comes after, when it is known which are worth it."""
        variants = self._space.variants
        if not self._space.rewrites:
            return race.leader(await race.run(variants))
        with self._allowance.part(1 / 3):
            field = await race.run(variants)
        self._announce("Rewriting")
        reflection = Reflection(self._space, race, shown, self._seed)
        race.keep_back_for([*field, self._baseline])
        with self._allowance.part(2 / 3):
            rewritten = await reflection.variants(race.leader(field))
        if reflection.problem:
            (self.problems if reflection.has_failed else self._cautions).append(
                f"Rewrite stopped: {one_line(reflection.problem, 400).rstrip('.')}."
            )
        rewritten = [each for each in rewritten if each not in race.reached]
        if rewritten:
            field = await race.run([*field, *rewritten])
        return race.leader(field)

    async def _run_in_order(
        self, race: CandidateRace, pair: list[Variant], held_out: list[Group]
    ) -> list[Group]:
        """Return the first rows, as many as the budget lets both variants finish.

        Rows that are under way when it runs out are paid for and of no use. So they start in
        portions that should fit, and, in case that guess is wrong, that at most double the test.
        """
        board = self._board
        with suppress(BudgetExceeded):
            while missing := board.lacks(pair, held_out):
                if self._allowance.limits_amounts:
                    left = self._allowance.left
                    # One is spare, since a request needs more room than it turns out to cost.
                    size = min(race.rows_within(left, pair) - 1, len(held_out) - len(missing))
                    missing = missing[: max(int(size), 1)]
                await board.run(pair, missing)
        # Later rows that did fit in the budget would be the cheap ones, and so not a fair sample.
        cut = board.lacks(pair, held_out)
        return held_out[: held_out.index(cut[0])] if cut else held_out

    async def _final_test(
        self, race: CandidateRace, winner: Variant, held_out: list[Group]
    ) -> FinalTest:
        self._announce(f"Testing {one_line(winner.name)} on {len(held_out):,} fresh rows")
        board = self._board
        baseline = self._baseline
        pair = list(dict.fromkeys([winner, baseline]))
        rows = await self._run_in_order(race, pair, held_out)
        if len(rows) < 2:
            raise BudgetExceeded(
                f"The search chose {winner.name!r}, but the budget ran out before its final test. "
                "With a store or a cache, a larger budget goes on from here.",
                "",
                0,
            )
        if len(rows) < len(held_out):
            self.problems.append(
                f"The budget ran out in the final test, which therefore has {len(rows):,} of the "
                f"{len(held_out):,} held-out rows."
            )
        for variant in pair:
            if errors := [each.error for each in board.trials(variant, rows) if each.error]:
                self.problems.append(
                    f"In the final test, {format_count(len(errors), 'run')} of "
                    f"{one_line(variant.name)} failed or could not be scored, first with "
                    f"{one_line(errors[0], 300).rstrip('.')}."
                )
        rows = self._without_unearned_wins(winner, rows)
        own, base = board.sample(winner, rows), board.sample(baseline, rows)
        crash = None if winner is baseline else board.crash(winner, rows)
        if winner is baseline:
            verdict: TuningVerdict = "as good"
        else:
            verdict = "worse" if crash else self._goal.verdict(own, base)
        estimates = board.estimate(winner, rows), board.estimate(baseline, rows)
        needed = self._goal.rows_to_tell(own, base) if verdict == "cannot tell" else None
        return FinalTest(
            verdict=verdict,
            winner=estimates[0],
            baseline=estimates[1],
            costs=(own.cost, base.cost),
            comparison=paired(*estimates),
            rows_needed=needed and _rounded_up(needed / self._holdout),
            crash=crash,
            misses_on_cost=winner is not baseline and self._goal.misses_on_cost(own, base),
        )

    def _without_unearned_wins(self, winner: Variant, rows: list[Group]) -> list[Group]:
        """Leave out the rows that the winner would win only because the scorer failed.

        One where it failed on the winner stays, or a flow could hide its worst outputs so.
        """

        def unscored(variant: Variant, group: Group) -> int:
            trials = self._board.trials(variant, [group])
            return sum(bool(trial.ending.scorer_error) for trial in trials)

        fair = [row for row in rows if unscored(self._baseline, row) <= unscored(winner, row)]
        if len(fair) < 2:
            raise ConfigError(
                "The scorer failed on the baseline's outputs in nearly all the held-out rows, so "
                "nothing can be compared. Mend it, and have it return 0 for a bad output."
            )
        if len(fair) < len(rows):
            self.problems.append(
                f"The final test leaves out {format_count(len(rows) - len(fair), 'row')} where "
                "the scorer failed on the baseline's output, since that is no evidence of a gain."
            )
        return fair

    def _result(
        self, race: CandidateRace, winner: Variant, test: FinalTest, searched: int
    ) -> Tuning:
        samples = race.samples()
        candidates = {
            variant: Candidate(
                name=variant.name,
                flow=variant.flow,
                changes=dict(variant.changes),
                score=samples[variant].score if variant in samples else None,
                cost=samples[variant].cost if variant in samples else None,
                rows=count,
                dropped=race.dropped.get(variant),
                error=race.crashes.get(variant),
            )
            for variant, count in race.reached.items()
        }
        self._note_the_race(race)
        return Tuning(
            goal=self._goal,
            unit=self._board.unit,
            candidates=list(candidates.values()),
            winner=candidates[winner],
            front=[candidates[each] for each in front_of(samples)],
            test=test,
            searched=searched,
            spent=self._evaluator.spent,
            took=max(
                self._evaluator.spent,
                self._evaluator.spent_from_scratch,
                key=attrgetter("requests"),
            ),
            cautions=[*self.problems, *self._cautions],
        )

    def _note_the_race(self, race: CandidateRace) -> None:
        if race.crashes:
            variant, error = next(iter(race.crashes.items()))
            self.problems.append(
                f"{format_count(len(race.crashes), 'candidate')} crashed and lost"
                f"{', such as' if len(race.crashes) > 1 else ':'} "
                f"{one_line(variant.name)} with {one_line(error, 300).rstrip('.')}."
            )
        if race.was_cut_short or NO_BUDGET in race.dropped.values():
            untried = sum(not count for count in race.reached.values())
            left_out = f", and {format_count(untried, 'candidate')} never ran" if untried else ""
            self._cautions.append(
                f"The budget cut the search short{left_out}. A larger one may find more."
            )
        if self._space.is_sampled:
            self._cautions.append(
                f"The space has {self._space.size:,} combinations, so a sample was tried. "
                "max_candidates sets its size."
            )


def _rounded_up(count: float) -> int:
    """Keep two digits of a rough figure."""
    step = 10 ** max(len(str(int(count))) - 2, 0)
    return int(math.ceil(count / step) * step)
