"""The base of every combinator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from functools import partial
from inspect import iscoroutinefunction
from types import EllipsisType
from typing import Any, ClassVar

from ..journal.basics import went_on
from ..kernel.call import Call
from ..layers.hooks import HOOK_OWNERS
from ..values.assignment import Assignment
from ..values.errors import ConfigError
from ..values.result import Result, is_denied, is_unfinished_work
from ..values.span import Place
from ..values.traits import Arrow, Traits
from . import features
from .base import AgentLike, BaseAgent, In, Out
from .context import FlowContext
from .current_cycle import notes_round
from .cursor import at_start
from .flow_loop import take_history_loop
from .functions import as_agents
from .structure import input_hint
from .unfinished import FlowEnded, UnfinishedWork


class Flow(BaseAgent[In, Out]):
    """The base of agents that call other agents. A subclass overrides `orchestrate`.

    `parts` are the agents or functions that it runs, so that diagrams, `reset` and checks of
    names reach them. `loopwright.testing.check_flow` tests a subclass.

    Attributes:
        parts: The parts, as agents.
        traits: What the class declares about itself.
    """

    name = "Flow"
    traits: ClassVar[Traits] = Traits()
    parts: tuple[BaseAgent[Any, Any], ...] = ()
    _call_traits = traits
    _is_sequential = False  # whether it hands each step's output to its next step, and to no other
    _shares_message = False  # whether it hands that or its items to its steps, and keeps none

    def __init__(
        self, parts: Iterable[AgentLike] | EllipsisType = ..., *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        if parts is not ...:  # an empty list or None is a mistake
            self.parts = tuple(as_agents(parts, type(self).__name__))
            self._hold(self.parts)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not iscoroutinefunction(cls.orchestrate):
            raise ConfigError(
                f"{cls.__name__} needs `async def orchestrate(self, context, message)`."
            )
        # Ours declare their attempts, so no start beneath them need be kept in case of a retry.
        cls._may_retry_steps = not cls.orchestrate.__module__.startswith("loopwright.")
        if isinstance(traits := vars(cls).get("traits"), Traits):
            cls._call_traits = traits
            if traits.kind != Flow.traits.kind and cls.name == cls.__name__:
                cls.name = traits.kind
            for hook in traits.hooks:
                HOOK_OWNERS.setdefault(hook, set()).add(cls.__name__)

    async def orchestrate(self, context: FlowContext, message: In, /) -> Out | Result[Out]:
        """Run the parts through `context`. Return the output, or a child's `Result` to end as it.

        A resume runs this again over recorded results, so effects belong in the parts, and
        whatever else may vary in `context.choose`.
        """
        raise ConfigError(
            f"{type(self).__name__} has no orchestrate() of its own. A subclass of Flow defines "
            "`async def orchestrate(self, context, message)`."
        )

    def arrows(self) -> Iterable[Arrow]:
        """Return the arrows between `parts`, for `draw`. By default they stand side by side."""
        return super()._arrows()

    def caption(self) -> str:
        """Return a few words on the flow's settings, for `draw`."""
        return ""

    def output_parts(self) -> Sequence[int]:
        """Return the indexes of the parts whose words a served client may see as they are written.

        They are a reply or, if `traits` declare a loop, its drafts. By default there are none.
        """
        return ()

    def expected_rounds(self, message: In, /) -> int | None:
        """Return the number of rounds or items ahead, if it is known, for a progress display."""
        return None

    def message_type(self) -> Any:
        """Return the flow's message type, for a resume and a tool. By default, its first part's."""
        return input_hint(self._parts[0]) if self._parts else Any

    async def _run(self, call: Call, message: Any) -> Any:
        keeps_going = False
        orchestrate = self.orchestrate
        if call.recorder is not None:
            keeps_going = went_on(call)
            if self._holds_guard and not self._may_retry_steps:
                orchestrate = self._with_sealing(call)
            elif (record := features.record_of(call)) and "called_guards" in record.journal.header:
                self._seal_steps(call)
        unfinished = call.held = UnfinishedWork(call.result, keeps_going=keeps_going)
        call.given = message
        try:
            returned = await orchestrate(at_start(FlowContext, call, unfinished), message)
        except FlowEnded as ending:
            _leave_draft(call)
            return _end_at(call, ending.step)
        except BaseException:
            if call.loops and not any(loop.is_the_flows_history for loop in call.loops):
                call.loops[-1].keep_start()
            _leave_draft(call)
            raise
        finally:
            call.held = None
        output = _settle(call, returned)
        if call.loops and (loop := take_history_loop(call)) is not None:
            if call.recorder is not None:
                loop.refuse_to_end_early()
            loop.report(output)
        if unfinished.failures and not call.has_ending and unfinished.has_failure(output):
            call.result.completed = False
        if unfinished.held:
            unfinished.settle(call, output)
        if call.unplanned and call.recorder is not None:
            from ..journal.task_output import with_recorded_output

            return await with_recorded_output(call, output)
        return output

    def _seal_steps(self, call: Call, begun: Call | None = None) -> None:
        from ..journal.sealed_steps import SealedSteps

        record = features.record_of(call)
        if record is None or not self._is_sequential or self._may_retry_steps:
            return
        if begun is None:
            record.sealed_steps = SealedSteps(record, notes_round)
        else:
            SealedSteps.join(record, notes_round, begun)

    def _with_sealing(self, call: Call) -> Callable[..., Any]:
        """Return `orchestrate` for a stored run, whose steps may make a guard's message."""
        from ..journal.checked_notes import has_checked_task
        from ..journal.shared_messages import SharedMessage

        record = features.record_of(call)
        self._seal_steps(call)
        if record is None or not self._shares_message:
            return self.orchestrate

        def rest(spent: Set[Place]) -> Any:
            is_task = isinstance(call.local, Assignment) and not has_checked_task(call.local.notes)
            return call.message if is_task else self._message_without(call.message, spent)

        shared = SharedMessage(record, rest, list(notes_round(call)))
        return partial(shared.around, self.orchestrate)

    def _message_without(self, message: Any, spent: Set[Place]) -> Any:
        """Return what is needed of a message that it shares out, by the steps at other places."""
        return message

    def _arrows(self) -> Iterable[Arrow]:
        return type(self).arrows(self)

    def _caption(self) -> str:
        return type(self).caption(self)

    def _total(self, message: Any) -> int | None:
        return self.expected_rounds(message)

    def _input_hint(self) -> Any:
        return self.message_type()


def _leave_draft(call: Call) -> None:
    """Give a flow that was cut short the draft and the history of its loop, if it has one."""
    if (loop := take_history_loop(call)) is not None:
        loop.keep_draft()
        loop.report(call.result.output)


def _settle(call: Call, returned: Any) -> Any:
    """Return the output of a flow that has returned, and work out its ending if it gave none."""
    result = call.result
    if call.has_ending:
        return returned.output if isinstance(returned, Result) else returned
    if isinstance(returned, Result):
        has_failures = not result.completed  # which `parallel` has collected
        output = call.adopt(returned)
        result.completed &= not has_failures
        return output
    span = call.span
    if span.forgot_unfinished:
        result.completed = False
    for step in span.children or ():
        if not step.completed and is_unfinished_work(step):
            result.completed = False
            if step.output is returned and result.stopped is None:
                result.stopped = step.stopped
    return returned


def _end_at(call: Call, step: Result[Any]) -> Any:
    """End a flow for the reason of the step that it could not go on from, and return its output."""
    result = call.result
    if call.span.is_kept and result.output is not None:  # a loop's last whole draft
        result.stopped = step.stopped
        result.completed = False
        result.rejected = True
        return result.output
    output = call.adopt(step)
    result.rejected = not is_denied(step)
    return output
