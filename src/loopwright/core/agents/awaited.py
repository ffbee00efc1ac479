"""Ending a function as the agent whose unfinished work it returns.

A function that returns `result.output` has dropped the result's ending, and must not make rejected
work look finished by that. `unfinished.py` does the like for a flow, which also hands work on.
"""

from __future__ import annotations

from typing import Any

from ..journal.basics import recorded_ending
from ..kernel.call import Call
from ..values.result import Result, is_usable
from ..values.span import Role
from ..values.stops import StoppedByAbort, StoppedBySignal, StoppedByUntil, StoppedByVerdict
from ..values.traits import Shape
from ..values.verdict import Verdict
from .held import REMEMBERED, Contents, Held, Pieces, holds, is_equal


class AwaitedWork:
    """What the agents that a function awaited have left unfinished."""

    __slots__ = ("_held", "_passed_on")

    def __init__(self) -> None:
        self._held = Pieces()
        self._passed_on: list[Result[Any]] = []  # completed children that were given such work

    def note_awaited(self, step: Result[Any], given: Any) -> None:
        if step.completed:
            if self._found_in(given):
                self._passed_on.append(step)
                del self._passed_on[:-REMEMBERED]
        elif step.output is not None or not isinstance(step.stopped, StoppedByAbort):
            self._held.add(Held(step, given))

    def take_out(self, approved: Any) -> None:
        """Forget the work in what a judge or a person has approved."""
        for held in self._found_in(approved):
            self._held.remove(held)

    def _found_in(self, value: Any) -> list[Held]:
        contents = Contents(value)
        return [each for each in self._held.suspects(contents) if each.is_in(contents)]

    def settle(self, call: Call, output: Any) -> None:
        """Give a call that returns such work the ending of the child that left it."""
        call.held = None
        result = call.result
        if call.has_ending or not result.completed or call.span.interrupted:
            return
        if (recorded := recorded_ending(call)) is not None and recorded.completed:
            return  # a run that an earlier release called completed keeps its result
        passed_on = set(map(id, self._passed_on))
        others = [s.output for s in result.steps if s.completed and id(s) not in passed_on]
        contents = Contents(output, others)
        # Work that may go on to no step decides, if the output has any.
        suspects = self._held.suspects(Contents(output))
        for held in sorted(suspects, key=lambda each: is_usable(each.step)):
            if _stands_for(contents, held, others):
                result.completed = False
                result.stopped = held.step.stopped
                result.feedback = held.step.feedback
                result.rejected = held.step.rejected
                return


class IndependentWork(AwaitedWork):
    """For a call whose children have nothing to do with each other, as the rows of a dataset."""

    __slots__ = ()

    def note_awaited(self, step: Result[Any], given: Any) -> None:
        pass


def _stands_for(output: Contents, held: Held, others: list[Any]) -> bool:
    """Say whether an output is the held work, and not what another child made by itself."""
    if held.work is None:
        return output.value is None
    if not (held.is_whole_in(output) or held.has_field_in(output, others)):
        return False
    is_made_twice = any(is_equal(other, held.work) for other in others)
    return not is_made_twice or holds(held.given, held.work)


def note_awaited(child: Call) -> None:
    """Tell its parent how an agent that user code awaited has ended. It goes in `on_end`."""
    parent = child.parent
    result = child.result
    if parent is None or parent.done or (result.completed and parent.held is None):
        return
    if result.span.interrupted:
        return
    work: Any = parent.held  # a flow's is an `UnfinishedWork`
    if result.span.role is not Role.WORK:
        if result.span.shape is Shape.QUESTION and result.output is True:
            work.take_out(child.message)  # a person has seen the work, and said yes
        return
    if work is None:
        work = parent.held = AwaitedWork()
        # Only now, so that no other call pays for it, and first, so that events and entries agree.
        parent.on_end = (_settle, *parent.on_end)
    if result.completed and _approves(result):
        work.take_out(child.message)
    work.note_awaited(result, child.message)


def _settle(call: Call) -> None:
    if call.held is not None:  # unless a layer has needed the ending sooner
        call.held.settle(call, call.result.output)


def _approves(result: Result[Any]) -> bool:
    is_accepted = isinstance(result.stopped, StoppedByVerdict | StoppedBySignal | StoppedByUntil)
    return is_accepted or (isinstance(result.output, Verdict) and result.output.done)
