"""Keeping what children say from listeners, results and conversations, until a flow has checked it.

A check sees only the output, but its text is also in deltas, drafts, reasoning and the messages
of later steps. Searching those for it would miss every paraphrase. So nothing that was said gets
out, whether or not the check passes, and the flow hands on the one value that did.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import fields, replace
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from ..kernel.call import Call, Lane, run_agent
from ..kernel.scope import Key
from ..values.approval import Deny
from ..values.assignment import is_same
from ..values.messages import ToolCall
from ..values.result import Result
from ..values.traits import Shape
from ..values.withheld import HoldsValues, TakenOut, emptied, empty, without_arguments, without_text
from . import events
from .events.channels import filter_events
from .memory.forks import ConversationFork
from .memory.session import CONVERSATIONS, conversations_of
from .memory.unchecked import UncheckedTurns

if TYPE_CHECKING:
    from ..values.events import Event

Gate = Callable[[str], Awaitable[bool]]

GATES: Key[tuple[Gate, ...]] = Key(())  # that a text must pass to leave before the work has ended
WITHHELD: Key[bool] = Key(False)
IN_CHECK: Key[bool] = Key(False)  # beneath a check, whose message has not passed yet
_WRITES: Key[list[Callable[[], object]] | None] = Key(None)  # that wait for the checks


def once_passed(lane: Lane, write: Callable[[], object]) -> None:
    """Do a write now or, beneath a guard, if and when what it checks has passed as it is."""
    if (waiting := _WRITES.of(lane)) is None:
        write()
    else:
        waiting.append(write)


def hide_sources(guard: Call, taken_out: TakenOut, checked: Any, *, is_exact: bool = True) -> None:
    """Have the steps that led to a guard lose the outputs that hold what it has taken out.

    Their flow may still read them, so that waits until it has ended.
    """
    passed = None if isinstance(checked, Deny) else checked
    below = guard
    while (flow := below.parent) is not None and flow.span.shape is not Shape.TOOL:
        if isinstance(flow.local, HoldsValues):
            flow.local.note_taken_out(taken_out, below.span.place[2] if is_exact else None)
        for step in reversed(flow.result.steps):
            if step.span.place[1] != below.span.place[1]:  # of another round or branch
                break
            for _, each in step.walk():
                if taken_out.is_in(each.output):
                    each.span.note_unchecked(passed if each.output is guard.given else None)
        if any(map(taken_out.is_in, (flow.span.task, *(loop.task for loop in flow.loops)))):
            flow.span.note_unchecked_task()
        if _drop_unchecked not in flow.on_end:
            flow.on_end += (_drop_unchecked,)
        if flow.traits.shape in (Shape.PARALLEL, Shape.GRAPH) or flow.traits.one_branch:
            passed = None  # its other steps may make something else of the message
        below = flow


def _drop_unchecked(flow: Call) -> None:
    if flow.span.has_unchecked_task:
        flow.span.note_task(None)
    for _, each in flow.result.walk():
        if each.span.is_unchecked and each is not flow.result:
            each.output = None


class Withholding:
    """A `with` block whose children's words reach only their flow. See `FlowContext.withhold`."""

    def __init__(self, lane: Lane, *, keep_turns: bool, may_leave: Gate | None) -> None:
        self._lane = lane
        self._gate = may_leave
        self._keeps_turns = keep_turns
        self._children: list[Result[Any]] = []
        self._writes: list[Callable[[], object]] = []
        self._message: Any = None  # of the first child
        self._has_passed = False

    def release(self, output: Any) -> None:
        """Let this value stand in the conversation, as the reply that the work ended with."""
        self._turns.release(output)
        if self._children:
            first = self._children[0]
            self._has_passed = is_same(
                output, first.output if first.span.is_work else self._message
            )

    def __enter__(self) -> Self:
        lane = self._lane
        self._scope = lane.scope
        self._outer = conversations_of(lane)
        self._fork = ConversationFork(self._outer, fresh=not self._keeps_turns)
        self._turns = UncheckedTurns(self._outer, self._keeps_turns)
        self._fork.screen = self._turns.so_far
        self._proceed = lane.scope.handler or run_agent
        lane.scope = lane.scope.handled_by(self._watch)
        CONVERSATIONS.set(lane, self._fork)
        WITHHELD.set(lane, True)
        if self._gate is not None:
            GATES.set(lane, (self._gate, *GATES.of(lane)))
        if not self._keeps_turns:
            IN_CHECK.set(lane, True)
        _WRITES.set(lane, self._writes)
        filter_events(lane, _screened)
        return self

    def _watch(self, call: Call) -> Awaitable[Any]:
        if call.parent is self._lane.call:
            if not self._children:
                self._message = call.message
            self._children.append(call.result)
            if call.span.is_work:
                self._turns.watch(call.message, call.result)
        return self._proceed(call)

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        self._lane.scope = self._scope
        if not self._has_passed:
            self._lane.call.span.note_screened_out(is_changed=True)
        for write in self._writes if self._has_passed and failure is None else ():
            once_passed(self._lane, write)
        if self._keeps_turns:
            last_said = self._turns.merge(self._fork, is_over=failure is None)
            self._lane.call.span.note_last_said(last_said)
        for child in self._children:
            error = child.error  # the flow has met it, and a journal ties its fate to it
            empty(child)
            child.error = error


@cache
def _heard() -> tuple[type[Event], ...]:
    """Any other event, a user's own included, may be nothing but what was said."""
    return (
        *(events.CallStarted, events.CallFinished, events.CycleFinished, events.Retrying),
        *(events.RequestStarted, events.RequestFinished, events.ToolCalled, events.ToolReturned),
    )


def _screened(event: Event) -> Event | None:
    """Pass on that things happen, but not what is said. A person must see what they are asked."""
    if type(event) not in _heard():
        return event if type(event) is events.QuestionAsked else None
    said = [each.name for each in fields(event) if each.name in _BLANKS]
    return replace(event, **{name: _BLANKS[name](getattr(event, name)) for name in said})


_BLANKS: dict[str, Any] = {
    "message": lambda value: without_arguments(value) if isinstance(value, ToolCall) else None,
    "result": lambda result: result and emptied(result),
    "error": lambda error: error and without_text(error),
    "call": without_arguments,
    "text": lambda _: "",
    "request": lambda _: None,
    "reply": lambda _: None,
    "draft": lambda _: None,
    "feedback": lambda _: None,
}
