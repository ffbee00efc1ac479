"""Steps in a loop, until an observer is satisfied or a limit is reached."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from inspect import isawaitable
from typing import Any, Literal, Self, Unpack, get_args

from ..core.agents.base import AgentLike, In, Out
from ..core.agents.context import FlowContext
from ..core.agents.flow import Flow
from ..core.agents.functions import as_agent, as_agents
from ..core.values import checks
from ..core.values.budget import Budget, checked_budget
from ..core.values.errors import BudgetExceeded, ConfigError
from ..core.values.events import CycleFinished
from ..core.values.hooks import Chain, Hooks
from ..core.values.messages import Message
from ..core.values.result import Result, time_taken
from ..core.values.stops import (
    Stopped,
    StoppedByBudget,
    StoppedByError,
    StoppedByGuard,
    StoppedByLimit,
    StoppedBySignal,
    StoppedByStall,
    StoppedByUntil,
    StoppedByVerdict,
)
from ..core.values.text import name_of
from ..core.values.traits import Arrow, Traits
from ..core.values.verdict import Verdict
from .cycle_state import CycleState, running_cycles
from .replies import looks_like_verdict
from .sequential import in_line
from .signals import BreakMatch, Signals

Returns = Literal["steps", "observer", "best"]


class CycleHooks(Hooks, total=False):
    """The hooks of a `CycleFlow`."""

    alter_message_before_cycle: Chain[Any]
    before_cycle: Chain[Any]
    alter_message_after_cycle: Chain[Any]
    after_cycle: Chain[Any]


class CycleFlow(Flow[In, Out]):
    """Runs its steps again and again, each cycle's output being the next one's input.

    Args:
        cycles: The most cycles to run; `math.inf` for no limit. At the default of 1, an observer
            judges one draft and nothing is revised.
        observer: Judges each cycle's draft. Its reply, or its `Verdict`'s feedback, is the next
            input, and the flow returns the draft.
        break_signals: Texts that end the loop when the observer's reply matches one.
        break_match: How they match. `"phrase"` takes a signal only where the reply means it, so
            "not done yet" is feedback. `"contains"` takes it anywhere.
        until: A plain or async function of the draft that ends the loop when it is true,
            whatever the observer has said.
        patience: Ends the loop after this many cycles in a row with no progress.
        returns: `"steps"` for the latest draft, `"best"` for the one with the highest score,
            `"observer"` for the last cycle's final message when the limit is reached. A draft
            that was accepted is returned whatever this says.
        revise: `"best"` gives each cycle the best draft so far and the feedback on it, so that a
            revision which scored lower is dropped.
        errors: With `"stop"`, a failure after a finished draft ends the loop with
            `StoppedByError`, and the draft is returned. A `ConfigError` is still raised.
        budget: A limit on each call. Once it is spent, the latest draft is returned.
    """

    traits = Traits(
        kind="cycle",
        fixed_parts=True,
        keeps_time=True,
        hooks=tuple(name for name in CycleHooks.__annotations__ if name.endswith("_cycle")),
    )

    def __init__(
        self,
        steps: Iterable[AgentLike],
        *,
        name: str | None = None,
        cycles: float = 1,
        observer: AgentLike | None = None,
        break_signals: Iterable[str] = ("end cycle", "stop", "done"),
        break_match: BreakMatch = "phrase",
        until: Callable[[Any], object] | None = None,
        patience: int | None = None,
        returns: Returns = "steps",
        revise: Literal["latest", "best"] = "latest",
        errors: Literal["raise", "stop"] = "raise",
        budget: Budget | None = None,
    ) -> None:
        if cycles != math.inf and (type(cycles) is not int or cycles < 1):
            raise ConfigError(
                f"cycles must be a whole number of 1 or more, such as cycles=3, or math.inf for "
                f"no limit, not {cycles!r}."
            )
        checks.choice("returns", returns, get_args(Returns))
        checks.choice("revise", revise, ("latest", "best"))
        checks.choice("errors", errors, ("raise", "stop"))
        # The option that needs scores, if any, as messages name it.
        self._best = 'returns="best"' if returns == "best" else 'revise="best"' * (revise == "best")
        if self._best and observer is None:
            raise ConfigError(f"{self._best} needs an observer that gives Verdict(..., score=...).")
        if until is not None:
            checks.function("until", until)
            checks.takes_one_argument("until", until)
        self._steps = as_agents(steps, "CycleFlow")
        self._observer = None if observer is None else as_agent(observer)
        super().__init__([*self._steps, *filter(None, [self._observer])], name=name)
        self._cycles = cycles
        self._signals = Signals(break_signals, break_match)
        self._until = until
        self._patience = None if patience is None else checks.count("patience", patience)
        self._returns = returns
        self._revises_best = revise == "best"
        self._stops_on_error = errors == "stop"
        self._budget = checked_budget(budget)

    @property
    def returns(self) -> Returns:
        """Which draft the flow returns if none is accepted."""
        return self._returns

    def hook(self, **hooks: Unpack[CycleHooks]) -> Self:
        """Append functions to the hook chains, and return this flow."""
        return super().hook(**hooks)  # type: ignore[misc]

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        result, is_judged = context.result, self._observer is not None
        state = CycleState(
            context, message, is_judged=is_judged, uses_best=bool(self._best), returns=self._returns
        )
        state.patience, state.counts_idle = self._patience, self._patience is not None
        state.limit = self._cycles
        context.share(state)
        if self._budget is not None:
            context.add_budget(self._budget)
        try:
            stopped = await self._loop(context, state, message)
        except BudgetExceeded as error:
            if not state.finished:
                raise
            stopped = StoppedByBudget()
            for outer in running_cycles(under=error):
                outer.starved = True
        except Exception as error:
            if not (self._stops_on_error and state.drafted and context.catches(error, _is_mishap)):
                raise
            stopped = StoppedByError(error)
        finally:
            state.close()
            result.cycles, result.feedback = state.finished, state.feedback
            if state.finished:
                result.score, output = self._outcome(state)
                context.keep(output)
        if state.accepted and (source := state.cut_off_source()) is not None:
            context.end(source.stopped, completed=False)
        else:
            completed = self._completed(stopped, state)
            rejected = state.judged or self._until is not None
            context.end(stopped, completed=completed, rejected=rejected)
        if self._best:
            self._check_scores(state)
        elif not is_judged and self._until is None and isinstance(state.draft, Verdict):
            state.warn_once(
                f"The last step of {self.name!r} returned a Verdict, which ends no loop there and "
                "takes the draft's place. Write CycleFlow([writer], observer=critic, cycles=...)."
            )
        if self._returns == "observer" and is_judged and type(stopped) is StoppedByLimit:
            return state.feedback
        return result.output

    async def _loop(self, context: FlowContext, state: CycleState, message: Any) -> Stopped:
        write, review = self._write, self._review
        if context.has_budget:  # each half has the deadline, so that a finished draft survives it
            write, review = _timed(write), _timed(review)
        is_reviewed = state.is_judged or self._until is not None or state.has_hooks
        is_watched, own = context.is_watched, context.result
        take_messages = context.claim_messages() if self._cycles > 1 else None
        for cycle in context.rounds("cycle", self._cycles):
            state.number = cycle.number
            if (stopped := await write(cycle, state, message)) is not None:
                return stopped
            message = state.draft
            if is_reviewed:
                message, stopped = await review(cycle, state)
                if stopped is not None:
                    if isinstance(stopped, StoppedByGuard):  # the draft has not been judged
                        return stopped
                    state.accepted = True
            if state.is_judged:
                state.record(state.accepted)
            else:  # the same, without a call: a loop of plain steps would feel it
                row = state.number, state.draft, None, None, state.accepted, own.usage, state.took
                state.rows.append(row)
            if is_watched:
                await self._announce(context, state)
            if stopped is not None:
                return stopped
            if state.starved:
                return StoppedByBudget()
            if take_messages and state.number < self._cycles and (sent := await take_messages()):
                feedback = state.steer(sent)
                message = feedback if state.is_judged else message
                continue
            if state.counts_idle and state.has_stalled():
                return StoppedByStall()
            if self._revises_best and state.goes_back():  # `previous` still holds the best draft
                message = state.previous[1]
            else:
                state.previous = state.draft, state.feedback
        return StoppedByLimit(state.number)

    async def _write(self, cycle: FlowContext, state: CycleState, message: Any) -> Stopped | None:
        if state.has_hooks:
            message = await cycle.alter("alter_message_before_cycle", message)
            await cycle.notify("before_cycle", message)
        state.is_revising = state.number > 1
        unfinished: tuple[Result[Any], ...] = ()
        took = 0.0
        for step in self._steps:
            result = await cycle.step(step, message)
            message = result.output
            if message is None and isinstance(result.stopped, StoppedByGuard):
                return result.stopped
            if not result.completed:
                unfinished += (result,)
            took += time_taken(result) if state.is_resumed else result.duration
        if message is not None or result.completed:  # else it was cut short: keep the last draft
            state.draft = state.output = message
            state.drafted = True
        state.is_revising, state.unfinished, state.took = False, unfinished, took
        state.finished, state.score = state.number, None
        return None

    async def _review(self, cycle: FlowContext, state: CycleState) -> tuple[Any, Stopped | None]:
        """Return the next cycle's input, and a reason to stop if the draft gives one."""
        message, reply = state.draft, None
        if self._observer is not None:
            result = await cycle.judge(self._observer, message)
            reply, state.took = result.output, state.took + time_taken(result)
            if reply is None and isinstance(result.stopped, StoppedByGuard):
                return None, result.stopped
            message = state.feedback = reply.feedback if isinstance(reply, Verdict) else reply
            if stopped := self._approval(reply, state):
                return message, stopped
        met = self._until is not None and await _holds(self._until, state.draft)
        if met and isinstance(reply, Verdict):
            state.warn_once(
                f"until={name_of(self._until)} has accepted a draft that the observer of "
                f"{self.name!r} rejected, and ends the loop as completed. In place of until=, "
                'write observer=Panel([check, critic]), with agree="any" if either is enough.'
            )
        if state.has_hooks:
            message = await cycle.alter("alter_message_after_cycle", message)
            if self._observer is not None:
                state.feedback = message
            elif not met or message is state.draft or await _holds(self._until, message):
                state.output = message  # a hook may tidy an accepted draft, but not spoil it
            await cycle.notify("after_cycle", message)
        return message, StoppedByUntil(name_of(self._until)) if met else None

    def _approval(self, reply: Any, state: CycleState) -> Stopped | None:
        """Return the reason to stop, if the observer's reply approves the draft."""
        state.rate(reply.score if isinstance(reply, Verdict) else None)
        if isinstance(reply, Verdict):
            state.judged = True
            return StoppedByVerdict() if reply.done else None
        if isinstance(reply, bool):
            raise ConfigError(
                f"The observer of {self.name!r} returned {reply}, which would be the next cycle's "
                "input. Return Verdict(done, feedback), or pass a test of the draft as until=."
            )
        if not isinstance(reply, str | Message):  # never searched: {"done": false} would match
            if looks_like_verdict(reply):
                state.warn_once(
                    f"The observer of {self.name!r} returned a {type(reply).__name__}, which "
                    "cannot end the loop, whatever it says. Return one Verdict(done, feedback): "
                    "give a model output_type=Verdict, and join several judges with Panel([...])."
                )
            return None
        signal = self._signals.find(str(reply))
        return None if signal is None else StoppedBySignal(signal)

    def _announce(self, context: FlowContext, state: CycleState) -> Awaitable[None]:
        return context.publish(
            CycleFinished,
            number=state.number,
            draft=state.draft,
            feedback=state.feedback,
            score=state.score,
        )

    def _completed(self, stopped: Stopped, state: CycleState) -> bool:
        if isinstance(stopped, StoppedByLimit):
            could_break = self._observer is not None and bool(self._signals.words or state.judged)
            return self._until is None and not could_break and not state.unfinished
        return state.accepted and state.drafted

    def _check_scores(self, state: CycleState) -> None:
        if state.best is None and state.reviews > state.accepted:
            state.warn_once(
                f"{self.name!r} has {self._best}, but its observer gave no score, so the latest "
                "draft is taken. Have the observer return Verdict(done, feedback, score=...)."
            )
        elif not state.accepted and state.best_has_changed():
            state.warn_once(
                f"{self.name!r} has {self._best}, but its best draft was changed in place after "
                "it was scored. Have the steps return a new object in each cycle."
            )

    def _outcome(self, state: CycleState) -> tuple[float | None, Any]:
        """Return the draft that the flow would end with now, after its score."""
        if self._returns == "best" and state.best and not state.accepted:
            return state.best
        return state.score, state.output

    def expected_rounds(self, message: Any) -> int | None:
        return None if self._cycles == math.inf else int(self._cycles)

    def arrows(self) -> Iterable[Arrow]:
        last = len(self.parts) - 1
        arrows = in_line([None, *range(len(self._steps))])
        if self._observer is None:
            return [*arrows, Arrow(last, 0, "again", back=True), Arrow(last, None)]
        judged = [Arrow(last - 1, last, "draft"), Arrow(last, 0, "feedback", back=True)]
        return [*arrows, *judged, Arrow(last, None, "done", choice=True)]

    def caption(self) -> str:
        return "endless" if self._cycles == math.inf else f"up to {self._cycles} cycles"


async def _holds(until: Any, draft: Any) -> bool:
    """Apply `until`. A `Result` or a `Verdict` is always truthy, so look at what it says."""
    answer = until(draft)
    if answer is not False and isawaitable(answer):
        answer = await answer
    if isinstance(answer, Result):
        answer = answer.output
    return bool(answer.done if isinstance(answer, Verdict) else answer)


def _is_mishap(error: Exception) -> bool:
    return not isinstance(error, ConfigError)


def _timed(half: Callable[..., Any]) -> Callable[..., Any]:
    return lambda cycle, *args: cycle.within_budget(partial(half, cycle, *args))
