"""Knowing unfinished work again when it turns up in another value.

An output is a plain value, and carries no mark. So a call remembers what its children left
unfinished, and looks for that in what it hands on. It looks by content and by the flow of data,
which are the same when the children are replayed.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from ..journal.history import recorded_ending
from ..kernel.call import Call
from ..values.assignment import is_same
from ..values.result import Result, is_usable
from ..values.snapshot import SCALARS
from ..values.span import Role
from ..values.stops import StoppedByAbort, StoppedBySignal, StoppedByUntil, StoppedByVerdict
from ..values.text import to_text
from ..values.verdict import Verdict, is_bool

REMEMBERED = 1000  # an endless loop must not grow
_DEEPEST = 3  # how far into nested values work is looked for
_SHORT = 20  # characters of a draft that may be part of a longer word by chance


class Held(NamedTuple):
    """One piece of unfinished work."""

    step: Result[Any]
    work: Any  # a guard may empty the step's result later
    given: Any
    may_go_on: bool = False
    verdict: Verdict | None = None  # of a judge that the flow itself ran, outside any loop

    def is_in(self, value: Any, others: Collection[int] = ()) -> bool:
        """Say whether a value is this work or holds it, outside the values with these ids."""
        if type(value) is str and type(self.work) is str and self.work.strip() not in value:
            return False  # the usual answer, which a step may need for each of many drafts
        # A draft such as "4" may stand in the task too, which does not make the task that draft.
        return is_same(value, self.work) or (
            holds(value, self.work, others) and not holds(self.given, self.work)
        )


class AwaitedWork:
    """What the agents that a function awaited have left unfinished.

    A function that returns `result.output` has dropped the result's ending, and must not make
    rejected work look finished by that. It ends as that agent did.
    """

    __slots__ = ("_passed_on", "held")

    def __init__(self) -> None:
        self.held: list[Held] = []
        self._passed_on: list[Result[Any]] = []  # completed children that were given such work

    def note_awaited(self, step: Result[Any], given: Any) -> None:
        if step.completed:
            if any(each.is_in(given) for each in self.held):
                self._passed_on.append(step)
                del self._passed_on[:-REMEMBERED]
        elif step.output is not None or not isinstance(step.stopped, StoppedByAbort):
            self.held.append(Held(step, step.output, given))
            del self.held[:-REMEMBERED]

    def settle(self, call: Call, output: Any) -> None:
        """Give a call that returns such work the ending of the child that left it."""
        call.held = None
        result = call.result
        if call.has_ending or not result.completed or call.span.interrupted:
            return
        if (recorded := recorded_ending(call)) is not None and recorded.completed:
            return  # a run that an earlier release called completed keeps its result
        passed_on = set(map(id, self._passed_on))
        others = [step for step in result.steps if step.completed and id(step) not in passed_on]
        ids = {id(step.output) for step in others}
        found = [each for each in self.held if _stands_for(each, output, others, ids)]
        if found:
            step = min(found, key=lambda each: is_usable(each.step)).step
            result.completed = False
            result.stopped = step.stopped
            result.feedback = step.feedback
            result.rejected = step.rejected


class IndependentWork(AwaitedWork):
    """For a call whose children have nothing to do with each other, as the rows of a dataset."""

    __slots__ = ()

    def note_awaited(self, step: Result[Any], given: Any) -> None:
        pass


def _stands_for(held: Held, output: Any, others: list[Result[Any]], ids: set[int]) -> bool:
    """Say whether an output is the held work, and not what another child made by itself."""
    if held.work is None:
        return output is None
    if not holds(held.given, held.work) and any(is_same(s.output, held.work) for s in others):
        return False
    return held.is_in(output, ids)


def note_awaited(child: Call) -> None:
    """Tell its parent how an agent that user code awaited has ended. It goes in `on_end`."""
    parent, result = child.parent, child.result
    if parent is None or parent.done or (result.completed and parent.held is None):
        return
    if result.span.role is not Role.WORK or result.span.interrupted:
        return
    if parent.held is None:
        parent.held = AwaitedWork()
        # Only now, so that no other call pays for it, and first, so that events and entries agree.
        parent.on_end = (_settle, *parent.on_end)
    work: Any = parent.held
    if result.completed and _approves(result):
        work.held = [each for each in work.held if not each.is_in(child.message)]
    work.note_awaited(result, child.message)


def _settle(call: Call) -> None:
    if call.held is not None:  # unless a layer has needed the ending sooner
        call.held.settle(call, call.result.output)


def _approves(result: Result[Any]) -> bool:
    is_accepted = isinstance(result.stopped, StoppedByVerdict | StoppedBySignal | StoppedByUntil)
    return is_accepted or (isinstance(result.output, Verdict) and result.output.done)


def verdict_in(reply: Any) -> Verdict | None:
    """Return a judge's reply as a verdict, unless it is only advice or a score."""
    if isinstance(reply, Verdict):
        return reply
    return Verdict(bool(reply)) if is_bool(reply) else None


def holds(value: Any, work: Any, others: Collection[int] = (), depth: int = 0) -> bool:
    """Say whether `value` is the work, quotes it, or has it as an item or a field."""
    if is_same(value, work):
        return True
    if id(value) in others or isinstance(value, Verdict):
        return False
    if isinstance(value, Result):
        return holds(value.output, work, others, depth)
    if isinstance(value, str):
        if isinstance(work, str):
            return _quotes(value, work.strip())
        return type(work) not in SCALARS and value == to_text(work)
    return depth < _DEEPEST and any(holds(item, work, others, depth + 1) for item in _items(value))


def _quotes(text: str, work: str) -> bool:
    if not work or work not in text:
        return False
    if len(work) >= _SHORT or not (work[0] + work[-1]).isascii():
        return True
    # "No" is not in "Nothing", nor "draft 1" in "draft 12".
    before = "(?<![A-Za-z0-9])" if work[0].isalnum() else ""
    after = "(?![A-Za-z0-9])" if work[-1].isalnum() else ""
    return re.search(before + re.escape(work) + after, text) is not None


def _items(value: Any) -> Collection[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in fields(value)]
    # A pydantic model, which is known without importing pydantic.
    return vars(value).values() if hasattr(type(value), "model_fields") else ()
