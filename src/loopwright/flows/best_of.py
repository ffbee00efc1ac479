"""Several candidates side by side, of which a judge picks one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from math import isnan
from numbers import Real
from typing import Any

from ..core.agents.base import Agent, AgentLike, In, Out
from ..core.agents.context import FlowContext
from ..core.agents.current import current_call
from ..core.agents.flow import Flow
from ..core.agents.rounds import Rounds
from ..core.agents.start import Start
from ..core.values import checks
from ..core.values.assignment import Assignment
from ..core.values.errors import BudgetExceeded, ConfigError
from ..core.values.provenance import judgement_in
from ..core.values.result import Result
from ..core.values.span import Place
from ..core.values.stops import StoppedByBudget, StoppedByLimit, StoppedByVerdict
from ..core.values.traits import Arrow, Shape, Traits
from ..core.values.verdict import Verdict, standing
from .replies import judgement_of


@dataclass(slots=True)
class _Candidate:
    index: int
    result: Result[Any]
    judgement: Verdict | float | None = None

    @property
    def is_rejected(self) -> bool:
        if isinstance(self.judgement, Verdict):
            return not self.judgement.done
        return self.result.rejected

    @property
    def score(self) -> float | None:
        return self.judgement.score if isinstance(self.judgement, Verdict) else self.judgement

    def taken_back(self, score: float | None) -> _Candidate:
        """Return what stands for the files at the start, which have this score if any."""
        if score is None:
            missing = Result(None)
            missing.completed = False
            missing.stopped = self.result.stopped
            return _Candidate(self.index, missing)
        why = f"The best edit lowered the score from {score:g} to {self.score:g}, and was not kept."
        return _Candidate(self.index, Result(None), Verdict(False, why, score))

    def rank(self) -> tuple[Any, ...]:
        return *standing(self.judgement, self.result), -self.index


class BestOf(Flow[In, Out]):
    """Calls an agent `n` times side by side, and returns the candidate that a judge likes best.

    The judge gives a number (higher is better), a bool or a `Verdict`. An approved candidate
    beats any rejected one, and the first of equals wins. If the winner too was rejected, the
    result is not `completed`. Only the winner's conversation goes on.

    A candidate whose agent or judge fails is passed over, and if all are, the first failure is
    raised. An abort or a spent budget leaves the best so far.

    In a workspace and outside a loop, the files as they were compete too. If they score higher, or
    the winner could not be compared with them, they stay, and the output is `None`.
    """

    traits = Traits(kind="best_of", shape=Shape.CONTEST, keeps_time=True)
    _shares_message = True

    def __init__(
        self,
        agent: Agent[In, Out] | Callable[[Any], Any],
        n: int,
        *,
        judge: AgentLike,
        concurrency: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__([agent, judge], name=name)
        self._n = checks.count("n", n)
        self._concurrency = (
            None if concurrency is None else checks.count("concurrency", concurrency)
        )

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        agent, judge = self.parts
        candidates: list[_Candidate] = []

        async def compete(branch: FlowContext, index: int) -> None:
            # Each step has the budget's deadline, so that the finished ones survive it.
            result = await branch.within_budget(
                lambda: branch.step(agent, message, keep_going=True)
            )
            candidates.append(candidate := _Candidate(index, result))
            if result.completed or result.output is not None:
                reply = await branch.within_budget(
                    lambda: branch.judge(judge, result.output, keep_going=True)
                )
                candidate.judgement = self._checked(judgement_of(reply))

        def best() -> _Candidate | None:
            return max(candidates, key=_Candidate.rank, default=None)

        context.share(Assignment(message))
        context.result.span.note_task(message)
        # A loop round it may well want a worse draft to go on from, and has its own rules.
        start = Start.of_current_call()
        if start and current_call().shared(Rounds):
            start = None
        start_score: float | None = None
        is_compared = False
        try:
            outcomes = await context.parallel(
                range(self._n),
                compete,
                label="candidate",
                concurrency=self._concurrency,
                errors="collect",
                keep_conversation=lambda _: leader.index if (leader := best()) else None,
            )
            errors = [error for error in outcomes if error is not None]
            winner = best()
            if start and winner and winner.score is not None and self._is_rival(start, winner):
                try:
                    start_score = await self._score_of(context, start, winner)
                    is_compared = start_score is None or start_score <= winner.score
                except BudgetExceeded as refusal:
                    errors.append(refusal)
        finally:
            winner = best()
            if start and winner and not is_compared and self._is_rival(start, winner):
                start.go_back()
                winner = winner.taken_back(start_score)
            if winner:
                self._keep(context, winner)
        return self._end(context, winner, errors)

    def _message_without(self, message: Any, spent: Set[Place]) -> Any:
        return None if len(spent) == self._n else message

    def _is_rival(self, start: Start, winner: _Candidate) -> bool:
        """Say whether the winner has edited files, and may have made them worse."""
        if winner.judgement is None:
            return start.is_edited
        is_approved = isinstance(winner.judgement, Verdict) and winner.judgement.done
        is_open = not is_approved and winner.score is not None
        return is_open and start.matters_to(self.parts[1]) and start.is_edited

    async def _score_of(self, context: FlowContext, start: Start, winner: _Candidate) -> Any:
        judging = partial(start.judged_by, self.parts[1], winner.result.output)
        reply = await context.within_budget(judging)
        judgement = None if reply is None else judgement_in(reply.output)
        return judgement.score if isinstance(judgement, Verdict) else judgement

    def _checked(self, reply: Any) -> Verdict | float:
        if isinstance(reply, Verdict):
            return reply
        if isinstance(reply, Real | Decimal) and not isnan(reply):
            return float(reply)
        what = "NaN" if isinstance(reply, Real | Decimal) else f"a {type(reply).__name__}"
        raise ConfigError(
            f"The judge of {self.name!r} returned {what}. Return a number (higher is better) or a "
            "Verdict. For a model, use Critic(model=, criteria=), or give it output_type=float."
        )

    def _keep(self, context: FlowContext, winner: _Candidate) -> None:
        result = context.result
        judgement = winner.judgement
        context.keep(winner.result.output)
        if isinstance(judgement, Verdict):
            result.score = judgement.score
            result.feedback = judgement.feedback
        else:
            result.score = judgement

    def _end(self, context: FlowContext, winner: _Candidate | None, errors: list[Exception]) -> Any:
        for error in errors:
            if isinstance(error, ConfigError):  # a mistake in the program, not one candidate's
                raise error
        refusal = next((error for error in errors if isinstance(error, BudgetExceeded)), None)
        if winner is None or (errors and not refusal and winner.judgement is None):
            raise refusal or errors[0]
        if refusal:
            for loop in current_call().shared(Rounds, under=refusal):
                loop.stop(StoppedByBudget())
            context.end(StoppedByBudget(), completed=False, rejected=winner.is_rejected)
        elif not (isinstance(winner.judgement, Verdict) and winner.result.completed):
            own = winner.result
            context.end(own.stopped, completed=own.completed, rejected=winner.is_rejected)
        elif winner.judgement.done:
            context.end(StoppedByVerdict(), completed=True)
        else:
            context.end(StoppedByLimit(self._n), completed=False, rejected=True)
        return winner.result.output

    def expected_rounds(self, message: Any) -> int:
        return self._n

    def arrows(self) -> Iterable[Arrow]:
        return [Arrow(None, 0), Arrow(0, 1, "each"), Arrow(1, None, "best", choice=True)]

    def caption(self) -> str:
        return f"{self._n} candidates" if self._n > 1 else "1 candidate"
