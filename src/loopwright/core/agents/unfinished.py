"""Keeping work that was rejected, or is missing, from every step but a judge.

A flow cannot simply end when a step gives such work: it may mean to have the work judged, or to
try another agent on the original task. And it cannot be left to check for itself, since the one
flow that forgets sends a rejected draft to a customer. So the work is remembered, and the flow
ends at the moment that it would hand it to another step.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..kernel.call import Call
from ..values.result import Result, is_denied, is_usable
from .base import AgentLike, is_judge
from .functions import as_agent
from .held import REMEMBERED, Held, holds, verdict_in


class FlowEnded(BaseException):
    """Ends a flow as this step ended. It is no `Exception`, so that no handler takes it for one."""

    def __init__(self, step: Result[Any]) -> None:
        self.step = step


class UnfinishedWork:
    """The rejected and missing work of one flow's steps, which no judge has seen since."""

    __slots__ = ("_flow", "failures", "held", "keeps_going")

    def __init__(
        self, flow: Result[Any], held: Iterable[Held] = (), *, keeps_going: bool = False
    ) -> None:
        self._flow = flow
        self.keeps_going = keeps_going  # after every step
        self.held = list(held)
        self.failures: tuple[Exception, ...] = ()  # that the latest `parallel` has collected

    def note(self, step: Result[Any], given: Any, *, keep_going: bool) -> None:
        """Take note of a step that was not completed. A guard's denial ends the flow at once."""
        keep_going = keep_going or self.keeps_going
        if is_denied(step) and not keep_going:
            raise FlowEnded(step)
        if not is_usable(step):
            self._hold(Held(step, step.output, given, keep_going))

    def note_awaited(self, step: Result[Any], given: Any) -> None:
        """Take note of an agent that the flow's own code has awaited, without its context."""
        if step.rejected:
            self._hold(Held(step, step.output, given, self.keeps_going))

    def note_reply(
        self, draft: Any, reply: Any, task: Any, *, follows_judge: bool, keep_going: bool
    ) -> None:
        """Take note of what a judge outside any loop says. Of several in a row, none may reject."""
        verdict = verdict_in(reply)
        if verdict is None or draft is None or self.keeps_going:
            return
        if verdict.done:
            self.held = [
                each
                for each in self.held
                if not each.is_in(draft) or (follows_judge and each.verdict is not None)
            ]
            return
        ending = Result(draft)
        ending.completed = False
        ending.rejected = True
        ending.feedback = verdict.feedback
        self._hold(Held(ending, draft, task, keep_going, verdict))

    def _hold(self, work: Held) -> None:
        self.held.append(work)
        del self.held[:-REMEMBERED]

    def hand_to(self, agent: AgentLike, message: Any) -> None:
        """End the flow if a step would be given such work, unless it is to judge or revise it."""
        for each in reversed(self.held):
            if each.may_go_on or not self._is_in(each, message) or _has_feedback(message, each):
                continue
            if not is_judge(as_agent(agent)):
                raise FlowEnded(each.step)

    def _is_in(self, held: Held, value: Any) -> bool:
        """Say whether a value holds the work, other than in what another step has completed."""
        if not held.is_in(value):
            return False
        if held.may_go_on and held.verdict is None:  # that step may only have passed it on
            return True
        return held.is_in(value, {id(step.output) for step in self._flow.steps if step.completed})

    def hand_to_judge(self, draft: Any) -> None:
        """Forget the work in this draft. What the judge says of it is now what counts."""
        self.held = [each for each in self.held if not each.is_in(draft)]

    def settle(self, call: Call, output: Any) -> None:
        """Mark the result of a flow whose output is, or holds, work that was rejected."""
        result = call.result
        for each in self.held:
            if each.verdict is None and (result.completed or result.rejected):
                continue  # it would change nothing, and a map's output is long to search
            if each.work is None or not self._is_in(each, output):
                continue
            if each.verdict is None:
                result.rejected = True
            elif not call.has_ending:  # all its steps may be completed
                result.completed = False
                result.rejected = True
                result.feedback = each.verdict.feedback

    def has_failure(self, output: Any) -> bool:
        """Say whether a flow's output holds a failure that it has collected."""
        return any(holds(output, failure) for failure in self.failures)

    def copy(self) -> UnfinishedWork:
        return UnfinishedWork(self._flow, self.held, keeps_going=self.keeps_going)

    def add_new(self, branch: UnfinishedWork, before: UnfinishedWork) -> None:
        """Take in what a branch has noted since it began as a copy of `before`."""
        known = {id(each) for each in before.held}
        self.held.extend(each for each in branch.held if id(each) not in known)
        del self.held[:-REMEMBERED]


def _has_feedback(message: Any, held: Held) -> bool:
    """Say whether a message has the verdict on the work, and so asks for a revision."""
    if held.verdict is None:
        return False
    feedback = held.verdict.feedback
    is_told = bool(feedback) and holds(message, feedback) and not holds(held.work, feedback)
    return is_told or holds(message, held.verdict)
