"""Ending a function that hands on, or returns, the unfinished work of an agent that it awaited.

A function that takes `result.output` has dropped the result's ending, and must not make rejected
work look finished by that. `unfinished.py` does the like for a flow.
"""

from __future__ import annotations

from typing import Any

from ..journal.basics import recorded_ending, went_on
from ..kernel.call import Call
from ..kernel.failure import FlowEnded
from ..values.result import Result, is_denied, is_usable
from ..values.snapshot import SCALARS
from ..values.span import Role
from ..values.stops import StoppedByAbort, StoppedBySignal, StoppedByUntil, StoppedByVerdict
from ..values.traits import Shape
from ..values.verdict import Verdict, is_bool
from .held import REMEMBERED, Contents, Held, Pieces, holds, is_equal
from .looks import Look, noticing_ending, noticing_reply
from .structure import is_judge, judges_files
from .sync import line_of_code

_NO_STEPS = ("ask", "sleep")  # the kinds of agent that may be given anything


class AwaitedWork:
    """What the agents that a function awaited have left unfinished, or have rejected."""

    __slots__ = ("_approved", "_ended_at", "_passed_on", "_pieces")

    def __init__(self) -> None:
        self._pieces = Pieces()
        self._passed_on: list[Result[Any]] = []  # completed children whose output is such work
        self._approved: list[Any] = []  # the drafts that a judge has accepted
        self._ended_at: Held | None = None

    def admit(self, child: Call) -> None:
        call = child.parent
        if call is None or not call.can_be_ended:
            return
        contents = Contents(child.message)
        for held in reversed(self._suspects(contents)):
            if is_usable(held.step) or not (held.look.at_work and held.is_kept_back()):
                continue
            # An agent may revise its own work, and its next task may resemble its last draft.
            if held.agent is child.agent or not self._is_in(held, contents, call):
                continue
            if not (is_judge(child.agent) or went_on(call)):  # type: ignore[arg-type]
                self._ended_at = self._ended_at or held
                raise FlowEnded(held.step)

    def note_awaited(self, child: Call) -> Result[Any] | None:
        step = child.result
        if not step.completed:
            if step.output is None and isinstance(step.stopped, StoppedByAbort):
                return None
            return noticing_ending(step, self._hold(Held(step, child.message), child).look)
        if _rejects(child):
            held = Held.by_judge(child.message, step.output, child.parent and child.parent.message)
            held.line = line_of_code()
            return noticing_reply(step, self._hold(held, child).look)
        given = self._found_in(child.message)
        if _approves(step):
            self._release(given)
            self._approved.append(child.message if step.stopped is None else step.output)
            del self._approved[:-REMEMBERED]
        elif given and is_bool(step.output) and step.output:
            # A sender may return True as well. It is a judge's word only if the code asks for it.
            look = Look(at_work=True)
            for held in given:
                held.yes = look
            return noticing_reply(step, look)
        elif any(not _is_revision(step, held) for held in given):
            self._passed_on.append(step)
            del self._passed_on[:-REMEMBERED]
        return None

    def note_approval(self, shown: Any) -> None:
        self._release(self._found_in(shown))

    def settle(self, call: Call, output: Any) -> None:
        """Give a call that returns such work, or was ended by it, the ending of that work."""
        call.held = None
        result = call.result
        if call.has_ending or not result.completed or call.span.interrupted:
            return
        if (recorded := recorded_ending(call)) is not None and recorded.completed:
            return  # a run that an earlier release called completed keeps its result
        contents = Contents(output)
        # Work that may go on to no step decides, if the output has any.
        suspects = sorted(self._suspects(contents), key=lambda each: is_usable(each.step))
        found = (each for each in suspects if self._is_in(each, contents, call))
        if (held := self._ended_at or next(found, None)) is not None:
            result.completed = False
            result.stopped = held.step.stopped
            result.feedback = held.step.feedback
            result.rejected = held.step.rejected
            if self._ended_at is not None:
                result.rejected = not is_denied(held.step)

    def _hold(self, held: Held, child: Call) -> Held:
        held.agent = child.agent
        self._pieces.add(held)
        return held

    def _release(self, approved: list[Held]) -> None:
        for held in approved:
            self._pieces.remove(held)

    def _suspects(self, contents: Contents) -> list[Held]:
        suspects = self._pieces.suspects(contents)
        return [each for each in suspects if not (each.yes and each.yes.at_ending)]

    def _found_in(self, value: Any) -> list[Held]:
        contents = Contents(value)
        return [each for each in self._suspects(contents) if each.is_in(contents)]

    def _is_in(self, held: Held, contents: Contents, call: Call) -> bool:
        """Say whether a value is the held work, and not what another child made by itself."""
        if held.work is None:
            return contents.value is None
        if not held.is_in(contents) or held.has_feedback_in(contents.value):
            return False
        passed_on = set(map(id, self._passed_on))
        steps = [each for each in call.result.steps if each.completed and id(each) not in passed_on]
        others = [each.output for each in steps]
        if held.verdict is not None:  # its writer has completed, and may have made more than that
            others = [other for other in others if isinstance(other, str)] + self._approved
            steps = list(filter(_approves, steps))
        rest = Contents(contents.value, others)
        if not (held.is_whole_in(rest) or held.has_field_in(rest, others)):
            return False
        is_made_twice = any(is_equal(each.output, held.work) for each in steps)
        return not is_made_twice or holds(held.given, held.work)


class IndependentWork(AwaitedWork):
    """For a call whose children have nothing to do with each other, as the rows of a dataset."""

    __slots__ = ()

    def admit(self, child: Call) -> None:
        pass

    def note_awaited(self, child: Call) -> None:
        pass


def admit_awaited(child: Call) -> None:
    """End the parent, if its code is about to hand this agent work that it should not have."""
    parent = child.parent
    assert parent is not None and parent.held is not None
    if child.span.is_work and child.traits.kind not in _NO_STEPS:
        try:
            parent.held.admit(child)
        except FlowEnded:
            parent.side_by_side -= 1  # the child will never end
            raise


def note_awaited(child: Call) -> None:
    """Tell its parent how an agent that user code awaited has ended. It goes in `on_end`."""
    parent = child.parent
    result = child.result
    if parent is None or parent.done:
        return
    is_scalar = type(result.output) in SCALARS  # quicker to ask than whether it is a verdict
    if parent.held is None and result.completed and (is_scalar or not _rejects(child)):
        return
    if result.span.interrupted:
        return
    if result.span.role is not Role.WORK:
        is_yes = result.span.shape is Shape.QUESTION and result.output is True
        if is_yes and parent.held is not None:  # a person has seen the work
            parent.held.note_approval(child.message)
        return
    if parent.held is None:
        parent.held = AwaitedWork()
        # Only now, so that no other call pays for it, and first, so that events and entries agree.
        parent.on_end = (_settle, *parent.on_end)
    child.stand_in = parent.held.note_awaited(child)


def _settle(call: Call) -> None:
    if call.held is not None:  # unless a layer has needed the ending sooner
        call.held.settle(call, call.result.output)


def _rejects(child: Call) -> bool:
    """Say whether this is a judge that a user's function has called, and that says no."""
    reply = child.result.output
    if not isinstance(reply, Verdict) or reply.done or child.message is None:
        return False
    is_about_files = judges_files(child.agent)  # type: ignore[arg-type]
    return child.parent is not None and child.parent.can_be_ended and not is_about_files


def _approves(result: Result[Any]) -> bool:
    is_accepted = isinstance(result.stopped, StoppedByVerdict | StoppedBySignal | StoppedByUntil)
    return is_accepted or (isinstance(result.output, Verdict) and result.output.done)


def _is_revision(step: Result[Any], held: Held) -> bool:
    """Say whether a step has changed work that it was given on purpose, and made it its own."""
    is_on_purpose = held.may_go_on or held.verdict is not None
    return is_on_purpose and not held.is_item_of(Contents(step.output))
