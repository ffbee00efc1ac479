"""Steps in a loop, until an observer is satisfied or a limit is reached.

Start at `_run_cycles`. Each cycle writes a draft, records it, has it reviewed, and asks the rules
whether to go on. The rules are in `core/values/loop_rules.py`. `rounds` keeps the records and puts
them to the rules: `stop_reason()` asks when to stop, `feedback` what to revise, and `finish()` what
to return.

A stored run that is resumed runs this code again over its recorded steps. `is_replay` says that the
call had already finished, and it must then end as it did, even if the rules have changed since.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterable
from inspect import isawaitable
from typing import Any, Literal, Self, TypedDict, Unpack, overload

from ..core.agents.base import Agent, AgentLike, In, Out
from ..core.agents.context import FlowContext
from ..core.agents.flow import Flow
from ..core.agents.functions import as_agent, as_agents
from ..core.agents.rounds import Rounds
from ..core.values import checks
from ..core.values.budget import Budget, checked_budget
from ..core.values.drafts import copy_of, is_unchanged
from ..core.values.errors import BudgetExceeded, ConfigError
from ..core.values.history import CycleRecord
from ..core.values.hooks import Chain, Hooks
from ..core.values.loop_rules import LoopRules, Returns, Revise, looks_like_verdict
from ..core.values.messages import Message
from ..core.values.result import Result
from ..core.values.snapshot import SCALARS
from ..core.values.stops import (
    StoppedByLimit,
    StoppedBySignal,
    StoppedByStall,
    StoppedByUntil,
    StoppedByVerdict,
)
from ..core.values.text import name_of
from ..core.values.traits import Arrow, Shape, Traits
from ..core.values.verdict import Verdict
from .replies import refuse_unclear_judgement
from .sequential import in_line
from .signals import DEFAULT_SIGNALS, BreakMatch, Signals


class CycleHooks(Hooks, total=False):
    """The hooks of a `CycleFlow`."""

    alter_message_before_cycle: Chain[Any]
    before_cycle: Chain[Any]
    alter_message_after_cycle: Chain[Any]
    after_cycle: Chain[Any]


_CYCLE_HOOKS = tuple(name for name in CycleHooks.__annotations__ if name.endswith("_cycle"))


class _Settings(TypedDict, total=False):
    name: str | None
    cycles: float
    observer: AgentLike | None
    break_signals: Iterable[str]
    break_match: BreakMatch
    until: Callable[[Any], object] | None
    patience: int | None
    revise: Revise
    errors: Literal["raise", "stop"]
    budget: Budget | None


class _Options(_Settings, total=False):
    returns: Literal["steps", "best"]  # with which the output is always a draft


class _AnyOptions(_Settings, total=False):
    returns: Returns


class CycleFlow(Flow[In, Out]):
    """Runs its steps again and again, on the observer's feedback or else on their own output.

    With one agent or a tuple for its `steps`, its output has the type of the last step's.

    Args:
        cycles: The most cycles to run, or `inf` (in Python, `math.inf`) for no limit. At the
            default of 1, an observer judges one draft and nothing is revised.
        observer: Judges each cycle's draft. Its reply, or its `Verdict`'s feedback, is the next
            input, and the flow returns the draft.
        break_signals: Texts that end the loop when the observer's reply matches one.
        break_match: How they match. `"phrase"` takes a signal only where the reply means it, so
            "not done yet" is feedback. `"contains"` takes it anywhere.
        until: A plain or async function that a draft must satisfy. It then ends the loop, unless
            the observer has rejected the draft, in a `Verdict` or in words.
        patience: Ends the loop after this many cycles in a row with no progress.
        returns: `"steps"` for the latest draft, `"best"` for the one with the highest score,
            `"observer"` for the last cycle's final message when the limit is reached. A draft
            that was accepted is returned whatever this says.
        revise: `"best"` gives each cycle the best draft so far and the feedback on it, so that a
            revision which scored lower is dropped.
        errors: With `"stop"`, a failure after a finished draft ends the loop with
            `StoppedByError`, and the draft is returned. A `ConfigError` is still raised.
        budget: A limit on each call. Once it is spent, the draft that `returns` names is returned.
    """

    traits = Traits(
        kind="cycle",
        shape=Shape.LOOP,
        fixed_parts=True,
        keeps_time=True,
        hooks=_CYCLE_HOOKS,
    )
    _is_sequential = True

    # A list's type says nothing of its order, so only a tuple's last step can type the output.
    @overload
    def __init__(
        self, steps: tuple[*tuple[AgentLike, ...], Agent[Any, Out]], **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self,
        steps: tuple[*tuple[AgentLike, ...], Callable[[Any], Awaitable[Out]]],
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self,
        steps: tuple[*tuple[AgentLike, ...], Callable[[Any], Out]],
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(self, steps: Agent[Any, Out], **options: Unpack[_Options]) -> None: ...
    @overload
    def __init__(self, steps: Iterable[AgentLike], **options: Unpack[_AnyOptions]) -> None: ...
    def __init__(
        self,
        steps: Iterable[AgentLike] | AgentLike,
        *,
        name: str | None = None,
        cycles: float = 1,
        observer: AgentLike | None = None,
        break_signals: Iterable[str] = DEFAULT_SIGNALS,
        break_match: BreakMatch = "phrase",
        until: Callable[[Any], object] | None = None,
        patience: int | None = None,
        returns: Returns = "steps",
        revise: Revise = "latest",
        errors: Literal["raise", "stop"] = "raise",
        budget: Budget | None = None,
    ) -> None:
        if cycles != math.inf and (type(cycles) is not int or cycles < 1):
            raise ConfigError(
                f"cycles must be a whole number of 1 or more, such as cycles=3, or math.inf for "
                f"no limit, not {cycles!r}."
            )
        self._rule_options: dict[str, Any] = {
            "patience": patience,
            "returns": returns,
            "revise": revise,
        }
        self._rules = LoopRules(cycles, **self._rule_options)
        if observer is None and (option := _option_for_scores(self._rules)):
            raise ConfigError(f"{option} needs an observer that gives Verdict(..., score=...).")
        checks.choice("errors", errors, ("raise", "stop"))
        if until is not None:
            checks.function("until", until)
            checks.takes_one_argument("until", until)
        self._steps = as_agents(steps, "CycleFlow")
        self._observer = None if observer is None else as_agent(observer)
        super().__init__([*self._steps, *filter(None, [self._observer])], name=name)
        self._signals = Signals(break_signals, break_match)
        # With no signals, an observer that replies in text only advises, and all cycles are meant.
        self._needs_approval = observer is not None and bool(self._signals.words)
        self._until = until
        self._is_checked = observer is not None or until is not None  # whether drafts can pass
        self._has_cycle_hooks = False
        self._stops_on_error = errors == "stop"
        self._budget = checked_budget(budget)

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        if self._budget is not None:
            context.add_budget(self._budget)
        # A call that has finished replays all its cycles, even if the rules would now stop sooner:
        # later steps have already acted on the draft that it returned.
        limit = max(self._rules.cycles, _recorded_cycles(context))
        rounds = context.rounds(
            "cycle", limit, task=message, steps=self._steps, **self._rule_options
        )
        try:
            await self._run_cycles(context, rounds, message)
        except Exception as error:
            if not self._keeps_draft_after(error, context, rounds):
                raise
            return rounds.finish(error)
        draft = rounds.finish(needs_approval=self._needs_approval)
        return rounds.history[-1].feedback if self._returns_feedback(rounds) else draft

    async def _run_cycles(self, context: FlowContext, rounds: Rounds, message: Any) -> None:
        # What the user sends with `run.send` joins the feedback between two cycles.
        take_messages = context.claim_messages() if rounds.rules.cycles > 1 else None
        is_reviewed = self._is_checked or self._has_cycle_hooks
        may_stop_early = is_reviewed or self._rules.patience is not None
        # A budget's deadline cuts off a write or a review, not the loop, which keeps its drafts.
        write = context.timed(self._write)
        review = context.timed(self._review)
        message = await rounds.resume(message)  # skips the cycles that a stored run has saved
        for cycle in rounds:
            record = await write(cycle, rounds, message)
            if is_reviewed:
                message = await review(cycle, rounds, record)
            else:
                message = rounds.draft
            if take_messages is not None and rounds.can_go_on:
                rounds.steer(await take_messages())
            may_stop = may_stop_early or not rounds.can_go_on  # or the rules need not be asked
            if may_stop and rounds.stop_reason() and cycle.number >= _recorded_cycles(context):
                break
            if self._observer is not None:
                message = rounds.feedback
            if rounds.has_checkpoints:
                await rounds.checkpoint(message)

    async def _write(self, cycle: FlowContext, rounds: Rounds, message: Any) -> CycleRecord:
        """Run the steps, and record their draft. The review then fills in that record."""
        if self._has_cycle_hooks:
            message = await cycle.alter("alter_message_before_cycle", message)
            await cycle.notify("before_cycle", message)
        for step in rounds.steps:
            result = await cycle.step(step, message)
            message = result.output
        if message is None and not result.completed:  # cut short, so the last draft stands
            message = rounds.draft
        record = rounds.record(message, self._is_checked)
        if self._is_checked or type(message) in SCALARS:  # quicker than a failing isinstance
            return record
        if isinstance(message, Verdict) and not cycle.is_replay:
            raise ConfigError(
                f"The last step of {self.name!r} returned a Verdict, which would take the draft's "
                "place and end no loop. Write CycleFlow([writer], observer=critic, cycles=3)."
            )
        return record

    async def _review(self, cycle: FlowContext, rounds: Rounds, record: CycleRecord) -> Any:
        """Have the draft accepted, rejected or advised on, and return what hooks make of it."""
        message = rounds.draft
        try:
            if self._observer is not None:
                reply = await cycle.judge(self._observer, message)
                self._read_reply(cycle, record, reply.output)
                self._refuse_missing_score(cycle, record)
            if self._until is not None:
                await self._apply_until(cycle, message, record)
            if cycle.is_replay:
                _end_as_recorded(cycle, rounds, record)
            if self._has_cycle_hooks:
                message = await self._after_cycle(cycle, rounds, record)
        except BaseException:
            record.interrupt()
            raise
        record.interrupted = False  # the review is over, even if it has decided nothing
        return message

    def _read_reply(self, cycle: FlowContext, record: CycleRecord, reply: Any) -> None:
        """Read a reply in words. If it is a `Verdict`, `judge` has already put it in the record."""
        # Only text is searched: the JSON of {"done": false} would match.
        if isinstance(reply, (str, Message)):
            text = str(reply)
            if signal := self._signals.find(text):
                record.accept(StoppedBySignal(signal))
            elif self._signals.is_denied_in(text):
                record.reject()
            elif self._until is not None and self._signals.objects(text):
                record.reject()  # or `until` would accept the draft over the observer's head
        elif not (isinstance(reply, Verdict) or cycle.is_replay):  # a finished run keeps its result
            refuse_unclear_judgement(self.name, reply)

    def _refuse_missing_score(self, cycle: FlowContext, record: CycleRecord) -> None:
        """Fail after the first cycle, not the last, if "best" will have no scores to go by."""
        if record.number > 1 or record.score is not None or record.done or cycle.is_replay:
            return
        if option := _option_for_scores(self._rules):
            raise ConfigError(
                f"{self.name!r} has {option}, but its observer gave the first draft no score. "
                f"Have it return Verdict(done, feedback, score=...), or drop {option}."
            )

    async def _apply_until(self, cycle: FlowContext, draft: Any, record: CycleRecord) -> None:
        """`until` and the observer each have a veto. An observer that only advises uses none."""
        name = name_of(self._until)
        if not await _satisfies(self._until, draft, cycle):
            if record.done:  # the observer's praise would tell the writer nothing
                record.feedback = f"The draft does not meet the condition {name}."
            record.reject()
        elif not (record.done or record.rejected):
            record.accept(StoppedByUntil(name))

    async def _after_cycle(self, cycle: FlowContext, rounds: Rounds, record: CycleRecord) -> Any:
        """Pass the cycle's final message through its hooks, unless the observer has approved."""
        message = rounds.draft if self._observer is None else record.feedback
        observer_approved = record.done and not isinstance(record.approval, StoppedByUntil)
        if observer_approved:
            return message
        message = await cycle.alter("alter_message_after_cycle", message)
        # A hook may tidy an accepted draft, but only into one that `until` accepts too.
        needs_check = record.done and message is not rounds.draft
        if self._observer is not None:
            record.feedback = message
        elif not needs_check or await _satisfies(self._until, message, cycle):
            rounds.amend(message)
            if not is_unchanged(record.draft, message):
                record.amended = (copy_of(message),)
        await cycle.notify("after_cycle", message)
        return message

    def _keeps_draft_after(self, error: Exception, context: FlowContext, rounds: Rounds) -> bool:
        """Say whether this error ends the loop with its draft, and is not raised."""
        if isinstance(error, BudgetExceeded):
            return bool(rounds.history)
        if not (self._stops_on_error and rounds.has_draft):
            return False
        return context.catches(error, lambda error: not isinstance(error, ConfigError))

    def _returns_feedback(self, rounds: Rounds) -> bool:
        if self._rules.returns != "observer" or self._observer is None:
            return False
        return isinstance(rounds.stop_reason(), StoppedByLimit)

    @property
    def returns(self) -> Returns:
        """Which draft the flow returns if none is accepted."""
        return self._rules.returns

    def hook(self, **hooks: Unpack[CycleHooks]) -> Self:
        """Append functions to the hook chains, and return this flow."""
        super().hook(**hooks)  # type: ignore[misc]
        self._has_cycle_hooks |= any(name in _CYCLE_HOOKS for name in hooks)
        return self

    def expected_rounds(self, message: Any) -> int | None:
        return None if self._rules.cycles == math.inf else int(self._rules.cycles)

    def output_parts(self) -> list[int]:
        return [len(self._steps) - 1]

    def arrows(self) -> Iterable[Arrow]:
        last = len(self.parts) - 1
        arrows = in_line([None, *range(len(self._steps))])
        if self._observer is None:
            return [*arrows, Arrow(last, 0, "again", back=True), Arrow(last, None)]
        judged = [Arrow(last - 1, last, "draft"), Arrow(last, 0, "feedback", back=True)]
        return [*arrows, *judged, Arrow(last, None, "done", choice=True)]

    def caption(self) -> str:
        cycles = self._rules.cycles
        return "endless" if cycles == math.inf else f"up to {cycles} cycles"


def _option_for_scores(rules: LoopRules) -> str:
    """Return the setting that needs scores, as a message names it, or nothing."""
    if rules.returns == "best":
        return 'returns="best"'
    if rules.revise == "best":
        return 'revise="best"'
    return ""


async def _satisfies(until: Any, draft: Any, cycle: FlowContext) -> bool:
    """Ask `until` about a draft, and refuse an answer that is true only by Python's rules."""
    answer = until(draft)
    if answer is not False and isawaitable(answer):
        answer = await answer
    if isinstance(answer, bool):
        return answer
    is_from_agent = isinstance(answer, Result)
    if is_from_agent:
        answer = answer.output
    # An agent's "No" is true to Python, and so is {"done": False}.
    is_unclear = looks_like_verdict(answer) or (is_from_agent and isinstance(answer, str | Message))
    if is_unclear and not cycle.is_replay:
        raise ConfigError(
            f"until={name_of(until)} gave a {type(answer).__name__}, which would accept the draft "
            "whatever it says. Return a bool or a Verdict, or pass the judge as observer=."
        )
    return bool(answer)


def _recorded_cycles(context: FlowContext) -> int:
    """Return the cycles of the call that is replayed, or 0 once `retry_failed` has reopened it."""
    recorded = context.recorded_ending if context.is_replay else None
    return 0 if recorded is None else recorded.cycles


def _end_as_recorded(cycle: FlowContext, rounds: Rounds, record: CycleRecord) -> None:
    """End a replay where its run ended, even if the rules have been corrected since.

    Another cycle would do new work inside a call that has finished.
    """
    recorded = cycle.recorded_ending
    if recorded is None or recorded.cycles != cycle.number:
        return
    if isinstance(recorded.stopped, StoppedByVerdict | StoppedBySignal | StoppedByUntil):
        record.accept(recorded.stopped)
    elif isinstance(recorded.stopped, StoppedByLimit | StoppedByStall):
        if record.done:  # by today's rules only
            record.done = False
            record.approval = None
        rounds.stop(recorded.stopped)
