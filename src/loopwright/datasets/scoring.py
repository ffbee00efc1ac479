"""Turns a row's result into a `Trial`, by scoring its output and each draft of its loop."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from inspect import signature
from typing import Any, NamedTuple, TypeAlias

from ..core.agents.base import BaseAgent
from ..core.agents.functions import awaitable
from ..core.kernel.call import Call
from ..core.kernel.failure import partial_result, unless_stray
from ..core.layers.memory.memory import NO_MEMORY
from ..core.values import checks
from ..core.values.assignment import Assignment
from ..core.values.changes import FileChanges, some_of
from ..core.values.drafts import is_unchanged
from ..core.values.errors import RUN_ERRORS, BudgetExceeded, ConfigError
from ..core.values.loop_rules import LoopRules
from ..core.values.result import Result
from ..core.values.snapshot import SCALARS, fingerprint
from ..core.values.stops import StoppedBySignal, StoppedByVerdict
from ..core.values.text import shorten, to_text
from ..core.values.traits import Shape
from ..core.values.usage import NOTHING_SPENT, Usage, spent_since
from ..core.values.verdict import Verdict
from ..core.workspace.settings import copy_of_workspace
from .cases import Case, InputRow
from .lines import describe
from .runner import status_of
from .trials import Scored, Trial, as_returned

ScorerLike: TypeAlias = Callable[[Any, Any], Any] | BaseAgent[Any, Any]

_FAILURES_BEFORE_GIVING_UP = 20
_BEST = LoopRules(returns="best")


class ScoredLoop(NamedTuple):
    """The loop of a flow whose drafts are scored."""

    name: str
    is_whole_flow: bool


class Grade(NamedTuple):
    """What a scorer said of one output."""

    score: float
    passed: bool | None = None
    feedback: str | None = None
    metrics: Mapping[str, float] = {}


class Scorer(BaseAgent[tuple[Any, InputRow, Any], Grade]):
    """The user's scorer. A store never records its value, so that a new scorer scores anew."""

    def __init__(self, scorer: ScorerLike, failure_score: float) -> None:
        super().__init__(name="scorer")
        self._failure_score = failure_score
        self._function = _as_function(scorer)
        self._has_worked = False
        self._failures = 0
        self._first_failure: Exception | None = None
        self._ranking_metric: str | None = None

    async def score(
        self, output: Any, case: Case, changes: FileChanges | None
    ) -> tuple[Grade | Exception, Usage]:
        """Return an output's grade or the scorer's failure, and what that cost."""
        workspace = None
        if case.workspace is not None and changes is not None:
            if broken := list(filter(case.workspace.protects, changes.files)):
                why = f"The draft changed protected files: {some_of(broken)}."
                return Grade(self._failure_score, False, why), NOTHING_SPENT
            workspace = copy_of_workspace(case.workspace, changes)
        try:
            message = output, case.row, case.message
            result = await self.call(message, memory=NO_MEMORY, workspace=workspace)
        except BaseException as raised:
            error = unless_stray(raised)
            if isinstance(error, RUN_ERRORS) or not isinstance(error, Exception):
                raise
            if not isinstance(error, BudgetExceeded):
                self._failures += 1
                self._first_failure = self._first_failure or error
                self.check(after=_FAILURES_BEFORE_GIVING_UP)
            return error, (partial_result(raised) or Result(None)).usage
        self._has_worked = True
        return result.output, result.usage

    def check(self, *, after: int = 1) -> None:
        """Raise `ConfigError` if the scorer has failed so many times, and never worked."""
        if self._first_failure and self._failures >= after and not self._has_worked:
            raise ConfigError(
                f"The scorer failed on every output that it was given, first with "
                f"{describe(self._first_failure)}. Mend it, and have it return 0 for a bad output."
            ) from self._first_failure

    async def _run(self, call: Call, message: tuple[Any, InputRow, Any]) -> Grade:
        output, row, task = message
        call.local = Assignment(task)  # as in a `BestOf`, so that a `Critic` sees the task
        value = call.unwrap(await self._function(output, row))
        if isinstance(value, Verdict) and value.score == -math.inf:  # as from tests that hang
            return Grade(self._failure_score, False, to_text(value.feedback))
        if not isinstance(value, Mapping) or not value:
            return _grade_of(value)
        grades = {str(name): _grade_of(call.unwrap(each)) for name, each in value.items()}
        first = next(iter(grades))
        self._ranking_metric = self._ranking_metric or first
        if first != self._ranking_metric:
            raise ConfigError(
                f"The scorer's first metric, which ranks the flows, was {self._ranking_metric!r} "
                f"and is now {first!r}"
            )
        return grades[first]._replace(metrics={name: each.score for name, each in grades.items()})


def _as_function(scorer: ScorerLike) -> Callable[[Any, InputRow], Awaitable[Any]]:
    if isinstance(scorer, BaseAgent):
        return lambda output, _: scorer.call(output)
    checks.function("scorer", scorer)
    try:
        signature(scorer).bind(None, None)
    except TypeError:
        raise ConfigError(
            "scorer must take two arguments, as in lambda output, row: output == row['answer']."
        ) from None
    except ValueError:  # some built-ins have no signature
        pass
    return awaitable(scorer)


def _grade_of(value: Any) -> Grade:
    if isinstance(value, Verdict):
        score = _grade_of(value.done if value.score is None else value.score).score
        return Grade(score, bool(value.done), to_text(value.feedback))
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise ConfigError(
            f"The scorer returned {shorten(repr(value), 40)}, not a finite number, a bool, "
            "a Verdict or a dict of those"
        )
    return Grade(float(value))


def unscored(result: Result[Any], failure_score: float) -> Trial:
    """Return the trial of a run that was cancelled before it had been scored."""
    return Trial(
        Scored(failure_score, None, result.usage),
        error="The time ran out before the row was scored.",
        is_out_of_budget=True,
        output=result.output,
        run_id=result.run_id,
    )


class TrialScoring:
    """Scores one run. Equal drafts are scored once."""

    def __init__(
        self,
        score: Callable[[Any, FileChanges | None], Awaitable[tuple[Grade | Exception, Usage]]],
        failure_score: float,
    ) -> None:
        self._score_anew = score
        self._failure_score = failure_score
        # By the output's hash, or a long loop would hash every pair of its drafts.
        self._known: dict[str, list[tuple[Any, FileChanges | None, Grade | Exception]]] = {}
        self._is_out_of_budget = False
        self._usage = NOTHING_SPENT

    async def trial(self, result: Result[Any], loop: ScoredLoop | None) -> Trial:
        # A loop that the budget stopped has an error too, and yet it returned its draft.
        has_begun = bool(result.name)  # or else no agent has made this result
        has_output = has_begun and not result.interrupted
        if has_output:
            outcome = await self._outcome(result.output, result.changes)
            ending = self._scored(outcome, result.score, result.usage)
        else:
            assert result.error is not None
            outcome = result.error
            ending = Scored(self._failure_score, None, result.usage)
        runs = list(_loops_named(loop.name, result)) if loop else []
        is_whole_flow = loop is None or loop.is_whole_flow
        has_many_loops = not is_whole_flow and sum(not each.interrupted for each in runs) > 1
        # Of several attempts, the last one counts.
        run = runs[-1] if runs and not has_many_loops else None
        history = run.history if run else ()
        drafts, reply_scores = await self._score_cycles(result, run) if run else ({}, {})
        approved = None
        if isinstance(outcome, Grade) and _is_approved(run or result):
            approved = ending if is_whole_flow or not history else drafts[history[-1].number]
        return Trial(
            ending=ending,
            error=describe(outcome) if isinstance(outcome, Exception) else None,
            is_out_of_budget=self._is_out_of_budget
            or (result.error is not None and status_of(result) == "incomplete"),
            exception=None if result.error is None else type(result.error),
            output=result.output,
            changes=result.changes,
            feedback=outcome.feedback if isinstance(outcome, Grade) else None,
            metrics=outcome.metrics if isinstance(outcome, Grade) else {},
            run_id=result.run_id,
            scorer_usage=self._usage,
            records=history,
            drafts=drafts,
            reply_scores=reply_scores,
            stopped=run.stopped if run and not run.interrupted else None,
            rules=LoopRules(returns=(run or result).returns),
            is_whole_flow=is_whole_flow and has_output,
            has_many_loops=has_many_loops,
            approved=approved,
        )

    async def _score_cycles(
        self, result: Result[Any], run: Result[Any]
    ) -> tuple[dict[int, Scored], dict[int, Scored]]:
        """Score each draft of the loop `run`, and each reply that it would have returned."""
        drafts: dict[int, Scored] = {}
        reply_scores: dict[int, Scored] = {}
        usage = spent_since(run.usage, result.usage)  # outside the loop
        for record in run.history:
            usage += record.usage
            if run.returns == "observer" and record.feedback is not None and not record.done:
                outcome = await self._outcome(record.feedback, record.changes)
                reply_scores[record.number] = self._scored(outcome, record.score, usage)
            outcome = await self._outcome(as_returned(record), record.changes)
            drafts[record.number] = self._scored(outcome, record.score, usage)
            if record.start is not None and _BEST.to_return([record]) is record.start:
                outcome = await self._outcome(None, record.start.changes)
                drafts[0] = self._scored(outcome, record.start.score, usage)
        return drafts, reply_scores

    def _scored(self, outcome: Grade | Exception, rating: float | None, usage: Usage) -> Scored:
        if isinstance(outcome, Exception):
            return Scored(self._failure_score, rating, usage, scorer_error=describe(outcome))
        return Scored(outcome.score, rating, usage, outcome.passed)

    async def _outcome(self, output: Any, changes: FileChanges | None) -> Grade | Exception:
        alike = self._known.setdefault("" if type(output) in SCALARS else fingerprint(output), [])
        for known, its_changes, outcome in alike:
            if its_changes == changes and is_unchanged(known, output):
                return outcome
        outcome, usage = await self._score_anew(output, changes)
        self._usage += usage
        self._is_out_of_budget |= isinstance(outcome, BudgetExceeded)
        alike.append((output, changes, outcome))
        return outcome


def _is_approved(result: Result[Any]) -> bool:
    """Say whether a judge or a loop's condition accepted the work. A model's answer is neither."""
    if result.history:
        return result.history[-1].done
    return isinstance(result.stopped, StoppedByVerdict | StoppedBySignal)


def _loops_named(name: str, result: Result[Any]) -> Iterator[Result[Any]]:
    if result.name == name and result.shape in (Shape.LOOP, Shape.REMOTE):
        yield result
    else:
        for step in result.steps:
            yield from _loops_named(name, step)
