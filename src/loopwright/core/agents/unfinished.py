"""Keeping work that was rejected, or is missing, from every step but a judge.

A flow cannot simply end when a step gives such work: it may mean to have the work judged, or to
try another agent on the original task. And it cannot be left to check for itself, since the one
flow that forgets sends a rejected draft to a customer. So the work is remembered, and the flow
ends at the moment that it would hand it to another step.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..values.result import Result, is_denied, is_usable
from .base import AgentLike, is_judge
from .functions import as_agent

_REMEMBERED = 1000  # an endless loop must not grow
_DEEPEST = 3  # how far into nested lists and dicts work is looked for


class FlowEnded(BaseException):
    """Ends a flow as this step ended. It is no `Exception`, so that no handler takes it for one."""

    def __init__(self, step: Result[Any]) -> None:
        self.step = step


class _Held(NamedTuple):
    step: Result[Any]
    work: Any  # a guard may empty the step's result later
    given: Any
    may_go_on: bool

    def is_in(self, value: Any) -> bool:
        # A draft such as "4" may stand in the task too, which does not make the task that draft.
        return value is self.work or (
            _holds(value, self.work) and not _holds(self.given, self.work)
        )


class UnfinishedWork:
    """The rejected and missing work of one flow's steps, which no judge has seen since."""

    __slots__ = ("failures", "held", "keeps_going")

    def __init__(self, held: Iterable[_Held] = (), *, keeps_going: bool = False) -> None:
        self.keeps_going = keeps_going  # after every step
        self.held = list(held)
        self.failures: tuple[Exception, ...] = ()  # that the latest `parallel` has collected

    def note(self, step: Result[Any], given: Any, *, keep_going: bool) -> None:
        """Take note of a step that was not completed. A guard's denial ends the flow at once."""
        keep_going = keep_going or self.keeps_going
        if is_denied(step) and not keep_going:
            raise FlowEnded(step)
        if not is_usable(step):
            self.held.append(_Held(step, step.output, given, keep_going))
            del self.held[:-_REMEMBERED]

    def hand_to(self, agent: AgentLike, message: Any) -> None:
        """End the flow if a step would be given such work, unless that step is itself a judge."""
        for each in reversed(self.held):
            if not each.may_go_on and each.is_in(message) and not is_judge(as_agent(agent)):
                raise FlowEnded(each.step)

    def hand_to_judge(self, draft: Any) -> None:
        """Forget the work in this draft. What the judge says of it is now what counts."""
        self.held = [each for each in self.held if not each.is_in(draft)]

    def has_rejected(self, output: Any) -> bool:
        """Say whether a flow's output is, or holds, work that was rejected."""
        return any(each.work is not None and each.is_in(output) for each in self.held)

    def has_failure(self, output: Any) -> bool:
        """Say whether a flow's output holds a failure that it has collected."""
        return any(_holds(output, failure) for failure in self.failures)

    def copy(self) -> UnfinishedWork:
        return UnfinishedWork(self.held, keeps_going=self.keeps_going)

    def add_new(self, branch: UnfinishedWork, before: UnfinishedWork) -> None:
        """Take in what a branch has noted since it began as a copy of `before`."""
        known = {id(each) for each in before.held}
        self.held.extend(each for each in branch.held if id(each) not in known)
        del self.held[:-_REMEMBERED]


def _holds(value: Any, work: Any, depth: int = 0) -> bool:
    """Say whether `value` is the work, quotes it, or has it as an item."""
    if value is work:
        return True
    if isinstance(value, Result):
        return _holds(value.output, work, depth)
    if isinstance(value, str):
        return isinstance(work, str) and work != "" and work in value
    if depth < _DEEPEST and isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return any(_holds(item, work, depth + 1) for item in items)
    return False
