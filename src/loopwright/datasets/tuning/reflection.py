"""The part of a search that rewrites texts: which variant it works on, and what the model sees."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from ...core.values.budget import Budget
from ...core.values.errors import BudgetExceeded, ConfigError, is_catchable
from ...core.values.text import shorten
from ...observe.formatting import format_error, format_score, pretty_text
from ..cases import cell
from ..runner import status_of
from ..trials import Trial
from .allowance import OutOfRoom
from .goals import front_of
from .race import CandidateRace
from .rewrite import Rewrite, RowOutcome, Texts, evolve
from .scoreboard import RowMark
from .space import Space, Variant
from .split import Group

_CHECKED_ROWS = 18  # of the race's first, on which gepa ranks its texts
_LONGEST_TEXT = 2_000
_DRAFTS_SHOWN = 3
_MOST_PARTNERS = 4
_COST_OF_REVISING = 0.001  # in score: it only breaks ties, for the text that needs fewer cycles


def rows_for_reflection(rows: Sequence[Group]) -> int:
    """Return how many rows of the search are set aside for the model to see.

    The race does not use them, since a text that had learnt their answers would win it.
    """
    return min(round(0.4 * len(rows)), 100)


class Reflection:
    """Rewrites the space's texts by looking at `rows`. `problem` says why it stopped early."""

    def __init__(self, space: Space, race: CandidateRace, rows: Sequence[Group], seed: int) -> None:
        self.problem: str | None = None
        self.has_failed = False
        self._space = space
        self._race = race
        self._board = race.board
        self._rows = [*rows, *race.rows[:_CHECKED_ROWS]]
        self._shown = len(rows)
        self._seed = seed
        self._kept: list[Texts] = []
        self._base = space.baseline

    async def variants(self, leader: Variant) -> list[Variant]:
        """Return the new texts, each with the settings that it might win with."""
        samples = {v: each for v, each in self._race.samples().items() if not v.is_rival}
        front = front_of(samples)
        self._base = front[-1] if leader.is_rival else leader
        if self._race.goal.aim == "cheapest":
            # A better prompt saves money by lifting a cheaper variant that fell short.
            limit = self._race.samples()[leader].cost
            cheaper = [each for each in front if samples[each].cost < limit]
            self._base = cheaper[-1] if cheaper else self._base
        try:
            await self._evolve()
        except OutOfRoom:
            self.problem = "it had used its share of the budget"
        except _ModelFailed as error:
            self.problem = f"its model failed with {error}"
            self.has_failed = True
        partners = [self._base, *(each for each in (leader, *front) if not each.is_rival)]
        partners = list(dict.fromkeys(partners))[:_MOST_PARTNERS]
        values = [{**each.changes, **texts} for texts in self._kept[::-1] for each in partners]
        return [self._space.variant(each) for each in values if self._can_build(each)]

    async def outcomes(self, texts: Texts, rows: Sequence[int]) -> list[RowOutcome]:
        groups = [self._rows[index] for index in rows]
        marks = await self._marks(self._space.variant({**self._base.changes, **texts}), groups)
        return [
            RowOutcome(_worth(mark), {key: await self._account(key, group, mark) for key in texts})
            for group, mark in zip(groups, marks, strict=True)
        ]

    async def reflect(self, rewrite: Rewrite, request: str) -> str:
        async def ask(cap: Budget | None) -> str:
            result = await self._board.evaluator.call(rewrite.agent, request, cap)
            if result.error is None:
                return str(result.output)
            if status_of(result) == "incomplete":
                raise BudgetExceeded("The budget was spent.", "", 0)
            if is_catchable(result.error):
                raise _ModelFailed(format_error(result.error))
            raise result.error

        return await self._race.allowance.spend(ask)

    def accepts(self, texts: Texts) -> bool:
        return self._can_build({**self._base.changes, **texts})

    def keep(self, texts: Texts) -> None:
        if texts not in self._kept:
            self._kept.append(texts)

    async def _evolve(self) -> None:
        marks = await self._marks(self._base, self._rows[: self._shown])
        scores = [each.score for each in marks]
        # Only scores from 0 to 1 have a known best. Of others, the lower half has room to rise.
        is_bounded = all(0 <= score <= 1 for score in scores)
        middle = median(scores)
        failed = [
            n for n, each in enumerate(scores) if (each < 1 if is_bounded else each <= middle)
        ]
        failed = failed or [n for n, mark in enumerate(marks) if _worth(mark) < mark.score]
        if not failed:
            self.problem = f"none of its {self._shown} rows went badly, so it had nothing to mend"
            return
        await evolve(
            self,
            self._space.rewrites,
            {key: self._space.text_of(key) for key in self._space.rewrites},
            failed=failed,
            checked=list(range(self._shown, len(self._rows))),
            perfect=1 if is_bounded else float("inf"),
            seed=self._seed,
        )
        if not self._kept:
            self.problem = "none of its texts did better on the rows that it was written for"

    async def _marks(self, variant: Variant, groups: Sequence[Group]) -> list[RowMark]:
        await self._race.run_within_budget([variant], list(dict.fromkeys(groups)))
        return self._board.marks(variant, groups)

    def _can_build(self, values: dict[str, Any]) -> bool:
        try:
            self._space.variant(values)
        except ConfigError:  # the constructor refuses the text
            return False
        return True

    async def _account(self, key: str, group: Group, mark: RowMark) -> dict[str, Any]:
        """Describe the worst run on a row. Other columns stay private unless they are named."""
        worst = min(range(len(mark.trials)), key=lambda index: mark.trials[index].ending.score)
        trial: Trial = mark.trials[worst]
        case = await self._board.evaluator.cases.case(group[worst // self._board.repeats])
        account = {"Task": case.message}
        account |= {name: cell(case.row, name) for name in self._space.rewrites[key].columns}
        for record in trial.records[-_DRAFTS_SHOWN:]:
            account[f"Draft {record.number}"] = record.draft
            account[f"The critic's feedback on draft {record.number}"] = record.feedback
        account["Output"] = trial.output
        account["Error"] = trial.error
        account["Score (higher is better)"] = format_score(trial.ending.score)
        account["The scorer's feedback"] = trial.feedback
        return {
            name: shorten(pretty_text(value), _LONGEST_TEXT)
            for name, value in account.items()
            if value is not None
        }


class _ModelFailed(Exception):
    """The race has been paid for, so it goes on with the texts that there are."""


def _worth(mark: RowMark) -> float:
    revised = fmean(1 - 1 / max(len(trial.records), 1) for trial in mark.trials)
    return mark.score - _COST_OF_REVISING * revised
