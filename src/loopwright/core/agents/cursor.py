"""Giving each child of a flow a place that is the same in every run.

A journal finds a child's result by its place, so a place must never depend on timing. One counter
for the whole call would, as soon as two branches run side by side. So each round and each branch
counts for itself, and runs only one child at a time.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ..kernel.call import Call, Lane, new_call
from ..kernel.deadlines import Deadline
from ..layers import deadline
from ..values import checks
from ..values.errors import ConfigError
from ..values.loop_rules import LoopRules
from ..values.result import Result
from ..values.span import Place, Role
from . import features
from .base import AgentLike, BaseAgent
from .flow_loop import FlowLoop
from .functions import as_agent
from .rounds import FIRST_MESSAGE
from .unfinished import IN_BRANCH, FlowEnded, UnfinishedWork

if TYPE_CHECKING:
    from .branches import Branch, Job

Places = tuple[Place, ...]
C = TypeVar("C", bound="Cursor")


class Attempts:
    """A series of attempts, which lasts until one succeeds."""

    def __init__(self, call: Call, outer: Places) -> None:
        from ..kernel.series import Series, numbers_of

        self.alternatives = Series(call, numbers_of(outer))
        self.since = perf_counter()
        self.numbers = count(1)
        self.outer = outer
        # An idempotency key comes from the places round an attempt, so each agent needs its own.
        self.agents: list[tuple[object, Places]] = []


class Cursor:
    """Where a flow, or one of its rounds or branches, has got to. The base of `FlowContext`."""

    __slots__ = (
        *("number", "_call", "_lane", "_outer", "_label", "_unfinished", "_parent", "_rounds"),
        *("_index", "_latest", "_attempts", "_is_simple", "_has_group", "_has_judged"),
    )
    number: int
    _call: Call
    _lane: Lane
    _outer: Places
    _label: str
    _unfinished: UnfinishedWork  # shared with its rounds; a branch has a copy
    _parent: Cursor | None  # for a round, the cursor that runs its loop
    _rounds: FlowLoop[Any] | None  # and that loop
    _index: int
    _latest: Call | None  # its latest child; the flow's own call while it branches
    _attempts: Attempts | None
    _is_simple: bool  # whether a step needs nothing but its place: no branch, outer place or hook
    _has_group: bool
    _has_judged: bool

    def _refuse_if_busy(self) -> None:
        if (latest := self._latest) is not None and not latest.done and latest.span.started:
            raise ConfigError(
                f"{self._call.path!r} does two things at once on one context, which a resume "
                "could not repeat. Use context.parallel or context.race, and in each job only "
                "the context that the job is given."
            )

    def _child(self, agent: Any, message: Any, place: Place, outer: Places) -> Call:
        call = self._call
        lane = self._lane
        if self._latest is not None:
            self._refuse_if_busy()
        if not isinstance(agent, BaseAgent):
            agent = as_agent(agent)
        if self._rounds is not None and self.number == self._index == 1 and not self._has_judged:
            self._rounds.note_first_message(message)
        child = self._latest = new_call(agent, message, call, place, lane.scope)
        if outer:
            child.span.nest_in(outer)
        if lane is not call and isinstance(lane, features.Branch):
            lane.admit(child)
        return child

    def _begin(
        self, agent: AgentLike, message: Any, place: Place, is_work: bool
    ) -> Awaitable[Result[Any]]:
        child = self._child(agent, message, place, self._outer)
        if not is_work:
            child.span.take_role(Role.HELPER)
        return child.begin()

    def _timed(
        self, agent: AgentLike, message: Any, place: Place, is_work: bool, seconds: float
    ) -> Awaitable[Result[Any]]:
        # A replay skips work that was late. So a deadline covers one step, whose place is taken
        # already, and never the flow's own code, which would leave its variables behind.
        self._refuse_if_busy()
        late = agent if isinstance(agent, BaseAgent) else as_agent(agent)
        before = self._latest

        def expired() -> TimeoutError:
            if self._latest is before:  # it was skipped, but the next attempt must find its starts
                from ..kernel.retries import note_failure

                skipped = new_call(late, message, self._call, place, self._lane.scope)
                skipped.span.nest_in(self._outer)
                note_failure(skipped)
            return TimeoutError(f"{late.name!r} took longer than {seconds:g} seconds.")

        return deadline.within(
            self._lane,
            Deadline(self._call, "timeout", checks.amount("timeout", seconds)),
            partial(self._begin, late, message, place, is_work),
            expired,
        )

    def _next_attempt(self, agent: Any, message: Any, same_key: bool) -> Call:
        series = self._attempts = self._attempts or Attempts(self._call, self._open_group())
        outer = series.outer
        if same_key:
            if not any(agent == known for known, _ in series.agents):
                series.agents.append((agent, self._open_group() if series.agents else outer))
            outer = next(places for known, places in series.agents if agent == known)
        number = next(series.numbers)
        child = self._child(agent, message, ("attempt", number, 0), outer)
        series.alternatives.enter(child, number)
        child.shares_key = same_key
        child.span.join_rivals(series.since)
        return child

    def _next_index(self) -> int:
        self._index += 1
        return self._index - 1

    def _open_group(self) -> Places:
        """Return the places round a new group of rounds, branches or attempts.

        Each group numbers from 1, so all but the flow's first lie inside a place of their own.
        """
        if self._latest is not None:
            self._refuse_if_busy()
        if self.number or self._has_group:
            return (*self._outer, (self._label, self.number, self._next_index()))
        self._has_group = True
        return ()

    def _loop(self, label: str, rules: LoopRules, task: Any) -> FlowLoop[Self]:
        outer = self._open_group()
        is_simple = self._is_simple and not outer
        open_round = _opener(
            type(self), self._lane, self._unfinished, outer, label, is_simple, self
        )
        return FlowLoop(self._lane, outer, open_round, self._unfinished, rules, task)

    def _as_jobs(
        self,
        job: Callable[[Self, Any], Any],
        label: str,
        ended: dict[int, FlowEnded],
        *,
        are_rivals: bool,
    ) -> Callable[[Any], Job]:
        """Open a group of branches, and return a function that makes the job of an item.

        A step that ends the flow ends only its own branch for now, so that the others keep the
        work that they have paid for. It is put in `ended`, and its result is the branch's value.
        Rivals all try the same work, so an `at_most_once` effect starts in only one of them.
        """
        from ..kernel.series import BRANCHES, Series, numbers_of

        call = self._call
        outer = self._open_group()
        rivals = Series(call, numbers_of(outer), side_by_side=True) if are_rivals else None
        branches = BRANCHES.get()
        unfinished = self._unfinished.copy()  # no branch may see what a faster one has noted

        def for_item(item: Any) -> Job:
            async def run(branch: Branch) -> Any:
                number = branch.index + 1
                if rivals is not None:
                    rivals.enter(branch, number)
                own = unfinished.copy(branch.results)
                # The opener is not kept: its closure would be nine objects for each item of a map.
                cursor = _opener(type(self), branch, own, outer, label, False)(None, number)
                if call.recorder is not None:
                    branch.locate(*outer, (label, number, 0))
                token = IN_BRANCH.set(own)
                entered = BRANCHES.set((*branches, (call, outer, number, are_rivals)))
                try:
                    value = await job(cursor, item)
                except FlowEnded as ending:
                    ended[branch.index] = ending
                    value = ending.step
                finally:
                    BRANCHES.reset(entered)
                    IN_BRANCH.reset(token)
                if own.held:
                    self._unfinished.add_new(own, unfinished)
                return value

            return run

        return for_item

    async def _branching(self, work: Awaitable[Any]) -> Any:
        """Wait for branches, and meanwhile refuse a job that uses a cursor from round them."""
        self._set_latest(self._call)
        try:
            return await work
        finally:
            self._set_latest(None)

    def _set_latest(self, call: Call | None) -> None:
        self._latest = call
        if self._parent is not None:
            self._parent._set_latest(call)


def at_start(kind: type[C], call: Call, unfinished: UnfinishedWork) -> C:
    """Return a cursor at the start of a flow's call."""
    is_simple = call.interceptor is None
    return _opener(kind, call, unfinished, (), "", is_simple)(None, 0)


def _opener(
    kind: type[C],
    lane: Lane,
    unfinished: UnfinishedWork,
    outer: Places,
    label: str,
    is_simple: bool,
    parent: Cursor | None = None,
) -> Callable[[FlowLoop[Any] | None, int], C]:
    """Return a function that makes cursors, which costs a loop less than a constructor would."""
    call = lane.call

    def open_cursor(rounds: FlowLoop[Any] | None, number: int) -> C:
        cursor = kind()
        cursor.number = number
        cursor._call = call
        cursor._lane = lane
        cursor._unfinished = unfinished
        cursor._outer = outer
        cursor._label = label
        cursor._is_simple = is_simple
        if number == 1 and rounds is not None and rounds.state.task is FIRST_MESSAGE:
            cursor._is_simple = False  # so that its steps go through `_child`, which notes the task
        cursor._parent = parent
        cursor._rounds = rounds
        cursor._index = 0
        cursor._latest = None
        cursor._attempts = None
        cursor._has_group = False
        cursor._has_judged = False
        return cursor

    return open_cursor
