"""Keeping work that was rejected, or is missing, from every step but a judge.

A flow cannot simply end when a step gives such work: it may mean to have the work judged, or to
try another agent on the original task. And it cannot be left to check for itself, since the one
flow that forgets sends a rejected draft to a customer. So the work is remembered, and the flow
ends at the moment that it would hand it to another step, unless its code did check (`looks.py`).
"""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from ..kernel.call import CURRENT, Call
from ..kernel.failure import FlowEnded
from ..values.assignment import is_same
from ..values.built import is_ours
from ..values.history import CycleRecord
from ..values.result import Result, is_denied, is_usable
from ..values.verdict import Verdict, verdict_in
from .functions import as_agent
from .held import REMEMBERED, Contents, Held, holds, is_equal
from .looks import noticing_ending, noticing_reply
from .loop_tree import loops_round
from .structure import is_judge
from .sync import line_of_code

# The copy that the branch in progress works with, for an agent that its job awaits directly.
IN_BRANCH: ContextVar[UnfinishedWork | None] = ContextVar("loopwright.branch", default=None)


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

    def note(self, step: Result[Any], given: Any, *, keep_going: bool) -> Result[Any]:
        """Take note of a step that was not completed, and return what the flow is given for it.

        A guard's denial ends the flow at once.
        """
        keep_going = keep_going or self.keeps_going
        if is_denied(step) and not keep_going:
            raise FlowEnded(step)
        if is_usable(step):
            return step
        held = self._hold(Held(step, given, keep_going))
        return noticing_ending(step, held.look)

    def admit(self, child: Call) -> None:
        """Like `hand_to`, for an agent that the flow's own code awaits, without its context."""
        self._in_branch().hand_to(child.agent, child.message)

    def note_awaited(self, child: Call) -> Result[Any] | None:
        step = child.result
        owner = self._in_branch()
        if step.rejected:
            return owner.note(step, child.message, keep_going=False)
        flow = child.parent
        if flow is None or not isinstance(step.output, Verdict) or any(loops_round(flow, None)):
            return None
        return owner.note_reply(child.message, step, flow.given, line=line_of_code())

    def note_approval(self, shown: Any) -> None:
        self._in_branch().take_out(shown)

    def _in_branch(self) -> UnfinishedWork:
        branch = IN_BRANCH.get()
        return branch if branch is not None and branch._flow is self._flow else self

    def note_reply(
        self,
        draft: Any,
        judge: Result[Any],
        task: Any,
        *,
        follows_judge: bool = False,
        keep_going: bool = False,
        line: object = None,
    ) -> Result[Any]:
        """Take note of what a judge outside any loop says. Of several in a row, none may reject.

        Returns what the flow is given for the judge's result.
        """
        verdict = verdict_in(judge.output)
        if verdict is None or draft is None or self.keeps_going:
            return judge
        if verdict is not judge.output and is_same(draft, task):
            return judge  # a yes or no about the flow's message, such as `is_spam`, rejects no work
        if verdict.done:
            approved = Contents(draft)
            self.held = [
                each
                for each in self.held
                if not each.is_in(approved) or (follows_judge and each.verdict is not None)
            ]
            return judge
        held = self._hold(Held.by_judge(draft, verdict, task, keep_going))
        held.line = line
        if line is None and (flow := CURRENT.get()) is not None and is_ours(type(flow.agent)):
            return judge  # only the library will read it, so a contest need not pay for stand-ins
        return noticing_reply(judge, held.look)

    def _hold(self, work: Held) -> Held:
        self.held.append(work)
        del self.held[:-REMEMBERED]
        return work

    def hand_to(self, agent: Any, message: Any) -> None:
        """End the flow if a step would be given such work, unless it is to judge or revise it."""
        kept_back = [each for each in self.held if each.is_kept_back()]
        if not kept_back:
            return
        contents = Contents(message)
        for each in reversed(kept_back):
            if not self._is_in(each, contents) or each.has_feedback_in(message):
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
        contents = Contents(draft)
        return any(self._unfinished._is_in(each, contents) for each in self._held)

    def end_loop(self) -> None:
        for each in self._held:
            self._unfinished._hold(each)


def _completed_outputs(steps: Iterable[Result[Any]]) -> list[Any]:
    return [step.output for step in steps if step.completed]
