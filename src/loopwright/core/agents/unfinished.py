"""Keeping work that was rejected, or is missing, from every step but a judge.

A flow cannot simply end when a step gives such work: it may mean to have the work judged, or to
try another agent on the original task. And it cannot be left to check for itself, since the one
flow that forgets sends a rejected draft to a customer. So the work is remembered, and the flow
ends at the moment that it would hand it to another step.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from ..kernel.call import Call
from ..values.assignment import is_same
from ..values.history import CycleRecord
from ..values.result import Result, is_denied, is_usable
from ..values.verdict import verdict_in
from .base import AgentLike
from .functions import as_agent
from .held import REMEMBERED, Contents, Held, holds, is_equal, rejection_of
from .structure import is_judge

# The copy that the branch in progress works with, for an agent that its job awaits directly.
IN_BRANCH: ContextVar[UnfinishedWork | None] = ContextVar("loopwright.branch", default=None)


class FlowEnded(BaseException):
    """Ends a flow as this step ended. It is no `Exception`, so that no handler takes it for one."""

    def __init__(self, step: Result[Any]) -> None:
        self.step = step


class UnfinishedWork:
    """The rejected and missing work of one flow's steps, which no judge has seen since."""

    __slots__ = ("_branch_steps", "_flow", "failures", "held", "keeps_going")

    def __init__(
        self, flow: Result[Any], held: Iterable[Held] = (), *, keeps_going: bool = False
    ) -> None:
        self._flow = flow
        self._branch_steps: list[Result[Any]] | None = None
        self.keeps_going = keeps_going  # after every step
        self.held = list(held)
        self.failures: tuple[Exception, ...] = ()  # that the latest `parallel` has collected

    def note(self, step: Result[Any], given: Any, *, keep_going: bool) -> None:
        """Take note of a step that was not completed. A guard's denial ends the flow at once."""
        keep_going = keep_going or self.keeps_going
        if is_denied(step) and not keep_going:
            raise FlowEnded(step)
        if not is_usable(step):
            self._hold(Held(step, given, keep_going))

    def note_awaited(self, step: Result[Any], given: Any) -> None:
        """Take note of an agent that the flow's own code has awaited, without its context."""
        if step.rejected:
            branch = IN_BRANCH.get()
            owner = branch if branch is not None and branch._flow is self._flow else self
            owner._hold(Held(step, given, self.keeps_going))

    def note_reply(
        self, draft: Any, reply: Any, task: Any, *, follows_judge: bool, keep_going: bool
    ) -> None:
        """Take note of what a judge outside any loop says. Of several in a row, none may reject."""
        verdict = verdict_in(reply)
        if verdict is None or draft is None or self.keeps_going:
            return
        if verdict is not reply and is_same(draft, task):
            return  # a yes or no about the flow's own message, such as `is_spam`, rejects no work
        if verdict.done:
            approved = Contents(draft)
            self.held = [
                each
                for each in self.held
                if not each.is_in(approved) or (follows_judge and each.verdict is not None)
            ]
            return
        ending = rejection_of(draft)
        ending.feedback = verdict.feedback
        self._hold(Held(ending, task, keep_going, verdict))

    def _hold(self, work: Held) -> None:
        self.held.append(work)
        del self.held[:-REMEMBERED]

    def hand_to(self, agent: AgentLike, message: Any) -> None:
        """End the flow if a step would be given such work, unless it is to judge or revise it."""
        kept_back = [each for each in self.held if not each.may_go_on]
        if not kept_back:
            return
        contents = Contents(message)
        for each in reversed(kept_back):
            if not self._is_in(each, contents) or _has_feedback(message, each):
                continue
            if not is_judge(as_agent(agent)):
                raise FlowEnded(each.step)

    def _is_in(self, held: Held, contents: Contents) -> bool:
        """Say whether a value holds the work, other than in what another step has completed."""
        if not held.is_in(contents):
            return False
        if held.may_go_on and held.verdict is None:  # that step may only have passed it on
            return True
        outputs = _completed_outputs(self._flow.steps)
        if held.verdict is not None:  # the judge may have seen one field of such an output
            outputs = [output for output in outputs if isinstance(output, str)]
        if held.was_under_review:  # a step may have given it back, and a replay then gives a copy
            outputs = [output for output in outputs if not is_equal(output, held.work)]
        rest = Contents(contents.value, outputs)
        # A field is known by its content alone, so what a faster branch has made must not count.
        own = outputs if self._branch_steps is None else _completed_outputs(self._branch_steps)
        return held.is_whole_in(rest) or held.has_field_in(rest, own)

    def take_out(self, draft: Any) -> list[Held]:
        """Stop holding back the work that is in this draft, and return it."""
        judged = Contents(draft)
        taken = [each for each in self.held if each.is_in(judged)]
        self.held = [each for each in self.held if each not in taken]
        return taken

    def put_back(self, work: Iterable[Held]) -> None:
        """Hold back again what `take_out` has returned."""
        for each in work:
            self._hold(each)

    def is_any_in(self, work: Iterable[Held], draft: Any) -> bool:
        """Say whether a draft has some of this work, other than in what a step has completed."""
        contents = Contents(draft)
        return any(self._is_in(each, contents) for each in work)

    def settle(self, call: Call, output: Any) -> None:
        """Mark the result of a flow whose output is, or holds, work that was rejected."""
        result = call.result
        contents = None
        for each in self.held:
            if each.verdict is None and (result.completed or result.rejected):
                continue  # it would change nothing, and a map's output is long to search
            contents = contents or Contents(output)
            if each.work is None or not self._is_in(each, contents):
                continue
            if each.verdict is None:
                result.rejected = True
            elif not call.has_ending:  # all its steps may be completed
                result.completed = False
                result.rejected = True
                result.feedback = each.verdict.feedback

    def has_failure(self, output: Any) -> bool:
        """Say whether a flow's output holds a failure that it has collected."""
        return holds(output, *self.failures)

    def copy(self, branch_steps: list[Result[Any]] | None = None) -> UnfinishedWork:
        """Return a copy. That of a branch is given the list to which its steps will be added."""
        copy = UnfinishedWork(self._flow, self.held, keeps_going=self.keeps_going)
        copy._branch_steps = branch_steps
        return copy

    def add_new(self, branch: UnfinishedWork, before: UnfinishedWork) -> None:
        """Take in what a branch has noted since it began as a copy of `before`."""
        known = {id(each) for each in before.held}
        self.held.extend(each for each in branch.held if id(each) not in known)
        del self.held[:-REMEMBERED]


class UnderReview:
    """Rejected work that a loop's judge has been shown.

    The loop's steps may have it, since they are there to revise it. But advice does not make it
    good, so it is held back again when the loop ends, unless the loop has approved it.
    """

    def __init__(self, unfinished: UnfinishedWork, older: Iterable[Held] = ()) -> None:
        self._unfinished = unfinished
        self._older = set(older)  # what was held when the loop began
        self._held: list[Held] = []

    @property
    def unsettled(self) -> list[Held]:
        """The work that a resume would treat otherwise, if it skipped the rounds so far."""
        return [*self._older, *self._held]

    def add(self, work: list[Held]) -> None:
        for each in work:
            each.was_under_review = True
        self._held += work
        del self._held[:-REMEMBERED]

    def forget(self, work: list[Held]) -> None:
        self._held = [each for each in self._held if each not in work]

    def end_cycle(self, record: CycleRecord, draft: Any) -> None:
        """Forget what was approved, and what the loop made and its own records now speak for."""
        contents = Contents(draft)
        kept = []
        for each in self._held:
            is_judged = each.is_in(contents)
            is_advised = is_judged and not record.rejected
            if not (is_judged and record.done) and (is_advised or each in self._older):
                kept.append(each)
        self._held = kept

    def has(self, draft: Any) -> bool:
        return self._unfinished.is_any_in(self._held, draft)

    def end_loop(self) -> None:
        self._unfinished.put_back(self._held)


def _completed_outputs(steps: Iterable[Result[Any]]) -> list[Any]:
    return [step.output for step in steps if step.completed]


def _has_feedback(message: Any, held: Held) -> bool:
    """Say whether a message has the verdict on the work, and so asks for a revision."""
    if held.verdict is None:
        return False
    feedback = held.verdict.feedback
    is_told = bool(feedback) and holds(message, feedback) and not holds(held.work, feedback)
    return is_told or holds(message, held.verdict)
