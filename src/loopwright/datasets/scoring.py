"""Turns a row's result into a `Trial`, by scoring its output and each draft of its loop."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from inspect import signature
from typing import Any, NamedTuple

from ..core.agents.base import BaseAgent
from ..core.agents.functions import awaitable
from ..core.kernel.call import Call
from ..core.kernel.failure import partial_result
from ..core.layers.cache import Cache
from ..core.layers.memory.memory import NO_MEMORY
from ..core.values import checks
from ..core.values.drafts import is_unchanged
from ..core.values.errors import RUN_ERRORS, BudgetExceeded, ConfigError
from ..core.values.history import CycleRecord
from ..core.values.loop_rules import LoopRules
from ..core.values.result import Result
from ..core.values.text import shorten
from ..core.values.traits import Shape
from ..core.values.usage import NOTHING_SPENT, spent_since
from ..core.values.verdict import Verdict
from ..core.values.warnings import warn
from ..observe.formatting import pretty_text
from ..observe.status import is_accepted
from .cases import Row
from .lines import describe
from .runner import status_of, unless_stray
from .trials import Scored, Setback, Trial

_FAILURES_BEFORE_GIVING_UP = 20
_LONGEST_TEXT = 20_000


class ScoredLoop(NamedTuple):
    """The loop of a flow whose drafts are scored."""

    name: str
    is_whole_flow: bool


class Scorer(BaseAgent[tuple[Any, Row], float]):
    """The user's scorer. A store never records its value, so that a new scorer scores anew."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        super().__init__(name="scorer")
        checks.function("scorer", function)
        try:
            signature(function).bind(None, None)
        except TypeError:
            raise ConfigError(
                "scorer must take two arguments, as in lambda output, row: output == row['answer']."
            ) from None
        except ValueError:  # some built-ins have no signature
            pass
        self._function = awaitable(function)
        self._has_worked = False
        self._failures = 0
        self._first_failure: Exception | None = None
        self.usage = NOTHING_SPENT

    async def score(self, output: Any, row: Row, cache: Cache | None) -> float | Exception:
        try:
            result = await self.call((output, row), memory=NO_MEMORY, cache=cache)
        except BaseException as raised:
            error = unless_stray(raised)
            self.usage += (partial_result(error) or Result(None)).usage
            if isinstance(error, RUN_ERRORS) or not isinstance(error, Exception):
                raise
            if not isinstance(error, BudgetExceeded):
                self._failures += 1
                self._first_failure = self._first_failure or error
                self.check(after=_FAILURES_BEFORE_GIVING_UP)
            return error
        self._has_worked = True
        self.usage += result.usage
        return result.output

    def check(self, *, after: int = 1) -> None:
        """Raise `ConfigError` if the scorer has failed so many times, and never worked."""
        if self._first_failure and self._failures >= after and not self._has_worked:
            raise ConfigError(
                f"The scorer failed on every output that it was given, first with "
                f"{describe(self._first_failure)}. Mend it, and have it return 0 for a bad output."
            ) from self._first_failure

    async def _run(self, call: Call, message: tuple[Any, Row]) -> float:
        value = call.unwrap(await self._function(*message))
        if isinstance(value, Verdict):
            value = value.done if value.score is None else value.score
        if not hasattr(value, "__float__") or not math.isfinite(value):
            shown = shorten(repr(value), 40)
            raise ConfigError(f"The scorer returned {shown}, not a finite number or a bool")
        return float(value)


def unscored(result: Result[Any], failure_score: float) -> Trial:
    """Return the trial of a run that was cancelled before it had been scored."""
    error = "The time ran out before the row was scored."
    return Trial(Scored(failure_score, None, result.usage), error, is_out_of_budget=True)


class TrialScoring:
    """Scores one run. Equal drafts are scored once."""

    def __init__(
        self, score: Callable[[Any], Awaitable[float | Exception]], failure_score: float
    ) -> None:
        self._score_anew = score
        self._failure_score = failure_score
        self._known: list[tuple[Any, float | Exception]] = []
        self._is_out_of_budget = False

    async def trial(self, result: Result[Any], loop: ScoredLoop | None) -> Trial:
        # A loop that the budget stopped has an error too, and yet it returned its draft.
        has_output = result.span.is_call and not result.interrupted
        outcome = await self._outcome(result.output) if has_output else result.error
        assert outcome is not None
        failed = isinstance(outcome, Exception)
        score = self._failure_score if isinstance(outcome, Exception) else outcome
        run = loop and _run_of(loop, result)
        history = run.history if run else ()
        drafts, reply_scores = await self._score_cycles(result, run) if run else ({}, {})
        is_whole_flow = loop is None or loop.is_whole_flow
        judged = score if is_whole_flow or not history else drafts[history[-1].number].score
        return Trial(
            ending=Scored(score, result.score if has_output else None, result.usage),
            error=describe(outcome) if isinstance(outcome, Exception) else None,
            is_out_of_budget=self._is_out_of_budget
            or (result.error is not None and status_of(result) == "incomplete"),
            records=tuple(_without_texts(history)),
            drafts=drafts,
            reply_scores=reply_scores,
            stopped=run.stopped if run and not run.interrupted else None,
            rules=LoopRules(returns=(run or result).returns),
            is_whole_flow=is_whole_flow and has_output,
            is_false_approval=is_accepted(run or result) and judged == 0 and not failed,
            setback=_setback(history, drafts, run.output)
            if run and drafts and not failed
            else None,
        )

    async def _score_cycles(
        self, result: Result[Any], run: Result[Any]
    ) -> tuple[dict[int, Scored], dict[int, float]]:
        """Score each draft of the loop `run`, and each reply that it would have returned."""
        drafts: dict[int, Scored] = {}
        reply_scores: dict[int, float] = {}
        usage = spent_since(run.usage, result.usage)  # outside the loop
        for record in run.history:
            usage += record.usage
            if run.returns == "observer" and record.feedback is not None and not record.done:
                reply_scores[record.number] = await self._score(record.feedback)
            drafts[record.number] = Scored(await self._score(record.draft), record.score, usage)
        return drafts, reply_scores

    async def _score(self, output: Any) -> float:
        outcome = await self._outcome(output)
        return self._failure_score if isinstance(outcome, Exception) else outcome

    async def _outcome(self, output: Any) -> float | Exception:
        for known, outcome in self._known:
            if is_unchanged(known, output):
                return outcome
        outcome = await self._score_anew(output)
        self._is_out_of_budget |= isinstance(outcome, BudgetExceeded)
        self._known.append((output, outcome))
        return outcome


def _without_texts(history: Sequence[CycleRecord]) -> Iterator[CycleRecord]:
    """Yield records that hold only what the rules read, since all rows' are kept to the end."""
    version = 0
    for before, record in zip((None, *history), history, strict=False):
        if before is None or not is_unchanged(before.draft, record.draft):
            version += 1
        yield replace(record, draft=version, feedback=None)


def _run_of(loop: ScoredLoop, result: Result[Any]) -> Result[Any] | None:
    """Return the loop's own result. Of several attempts, the last one counts."""
    runs = list(_loops_named(loop.name, result))
    if sum(not run.interrupted for run in runs) > 1 and not loop.is_whole_flow:
        warn(
            f"The loop {loop.name!r} ran more than once in a row, so by_cycle and what_if give "
            "such rows their final score. Name a loop that runs once, or evaluate it by itself."
        )
        return None
    return runs[-1] if runs else None


def _loops_named(name: str, result: Result[Any]) -> Iterator[Result[Any]]:
    if result.name == name and result.shape in (Shape.LOOP, Shape.REMOTE):
        yield result
    else:
        for step in result.steps:
            yield from _loops_named(name, step)


def _setback(
    history: tuple[CycleRecord, ...], drafts: Mapping[int, Scored], output: Any
) -> Setback | None:
    """Compare the draft that the loop returned with the best one before it."""
    last = len(history) - 1
    final = next((n for n in range(last, -1, -1) if is_unchanged(history[n].draft, output)), last)
    scores = [drafts[record.number].score for record in history]
    best = max(range(final, -1, -1), key=scores.__getitem__)
    if best == final:
        return None
    draft, feedback, final_draft = (
        shorten(pretty_text(value), _LONGEST_TEXT)
        for value in (history[best].draft, history[best].feedback, history[final].draft)
    )
    numbers = history[best].number, history[final].number
    return Setback(
        numbers[0], scores[best], draft, feedback, numbers[1], scores[final], final_draft
    )
