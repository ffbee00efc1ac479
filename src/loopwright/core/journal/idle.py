"""Noticing that nothing in a run can go on without a person, or before a timer rings."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import Context
from dataclasses import dataclass, field, replace
from datetime import datetime
from time import perf_counter
from typing import Any

import anyio

from ..kernel.call import Call
from ..kernel.deadlines import Deadline, enforced_deadlines, foreign_deadline
from ..runtime.tasks import Task
from ..values.errors import AnswerError, Paused
from ..values.question import Question
from ..values.times import moment_at


def can_pause(call: Call) -> bool:
    """An at-most-once step cannot pause: it would have to run again round the answer."""
    return not any(each.at_most_once for each in call.lineage())


class Activity:
    """Which of one call's children are at work."""

    __slots__ = ("branches", "call", "idle_children", "is_idle", "parent", "running", "started")

    def __init__(self, call: Call, parent: Activity | None) -> None:
        self.call = call
        self.parent = parent
        self.running: dict[Activity, None] = {}
        self.started = 0  # how many children it has had
        self.branches = 0  # of a fan-out, each running a child or about to
        self.is_idle = False  # all of it waits for a person, so its parent's `running` lacks it
        self.idle_children = 0
        if parent is not None:
            parent.started += 1
            if parent.is_idle:
                parent.wake()
            parent.running[self] = None

    def count_branches(self, change: int) -> None:
        self.branches += change
        self.wake()

    def rest(self) -> None:
        """Spare the detector another look at this call, until something happens in it."""
        if self.parent is not None:
            self.is_idle = True
            self.parent.idle_children += 1
            del self.parent.running[self]

    def wake(self) -> None:
        if self.is_idle and (parent := self.parent) is not None:
            self.is_idle = False
            parent.idle_children -= 1
            parent.running[self] = None
            parent.wake()

    def leave(self) -> None:
        if self.is_idle:
            self.wake()
        if self.parent is not None:
            self.parent.running.pop(self, None)


@dataclass(slots=True)
class Sleeper:
    """A timer that is running."""

    due: float
    short: float  # so many seconds are not worth putting the run down for
    deadline: float  # of a scope round it that a resume would start afresh, on anyio's clock
    ends: dict[Deadline, float] = field(default_factory=dict)  # of those that it would carry on
    may_ring: anyio.Event | None = None  # if it is overdue, set when no earlier one is left

    @property
    def wakes(self) -> float:
        """When it is due or, before that, timed out."""
        ends = (end for deadline, end in self.ends.items() if not deadline.starts_afresh)
        return min([self.due, *ends])


_Look = dict[Activity, tuple[int, int]]  # for each idle call, its children so far and at present


class IdleDetector:
    """Holds the calls that wait for an answer, and pauses the run when only they are left.

    Tasks that user code starts are not ours to see, so it looks at the call tree instead: a call
    is idle when it waits for an answer, or all its running children are idle. One look could fall
    between two steps of a sibling, so two looks in a row must agree.

    A sleeping call is idle too. But only a supervised run pauses for timers alone, since nobody
    would wake any other. A timer carries our deadlines over a pause (see `timers.py`). Under any
    other cancel scope it counts as work: a resume starts that afresh, so it could be outslept.

    A run inside another never pauses for timers alone either. While it has only those, it is one
    sleeper of the outer run, whose pause cancels it and whose resume takes it up again.
    """

    def __init__(self, run_id: str, stop: Callable[[Exception], object]) -> None:
        self.root: Activity | None = None
        self.questions: list[Question] = []  # as they were when the run paused
        self.refusal: AnswerError | None = None  # to raise in place of `Paused`
        self.due: datetime | None = None  # the next deadline, once the run has paused
        self.has_paused = False
        self.is_supervised = False
        self._run_id = run_id
        self._outer: tuple[IdleDetector, Activity] | None = None  # with this run's place there
        self._asleep_outside = ExitStack()
        self._outer_deadline = anyio.current_effective_deadline()
        self._question_deadlines: set[float] = set()
        self._round_questions: dict[Activity, list[Deadline]] = {}
        self._sleepers: dict[Activity, Sleeper] = {}
        self._inner_dues: list[datetime] = []
        self._stop = stop
        self._waiting: dict[Activity, Sequence[Question]] = {}
        self._watcher: Task[None] | None = None

    def nest_in(self, outer: IdleDetector, place: Activity) -> None:
        self._outer = outer, place

    async def wait(
        self,
        activity: Activity,
        questions: Sequence[Question],
        due: datetime | None = None,
        until: Callable[[], Awaitable[None]] = anyio.sleep_forever,
    ) -> Any:
        """Wait for `until`. `due` is that of a run inside this one, which has paused."""
        if due is not None:
            self._inner_dues.append(due)
        self._question_deadlines.add(anyio.current_effective_deadline())
        self._question_deadlines.add(foreign_deadline(activity.call))
        self._round_questions[activity] = enforced_deadlines(activity.call)
        try:
            with self.waiting(activity, questions):
                self._start_watching()
                await until()
        finally:
            del self._round_questions[activity]

    @contextmanager
    def sleeping(self, parent: Activity, sleeper: Sleeper) -> Iterator[None]:
        """Count one line of a call's work as idle, while its timer runs."""
        activity = Activity(parent.call, parent)
        self._sleepers[activity] = sleeper
        if self._needs_watching(sleeper):
            self._start_watching()
        try:
            yield
        finally:
            del self._sleepers[activity]
            activity.leave()
            above: Activity | None = parent
            while above is not None:  # one that also waits for a person may be at rest
                above.wake()
                above = above.parent
            if self._outer is not None:
                self._asleep_outside.close()
                if self._sleepers:
                    self._start_watching()

    def _needs_watching(self, sleeper: Sleeper) -> bool:
        is_free = sleeper.deadline >= self._outer_deadline
        is_long = sleeper.wakes - time.time() > sleeper.short
        will_be_woken = self.is_supervised or self._outer is not None
        return sleeper.may_ring is not None or (will_be_woken and is_free and is_long)

    def _start_watching(self) -> None:
        if self._watcher is None or self._watcher.done:
            self._watcher = Task(self._watch, Context())

    @contextmanager
    def waiting(self, activity: Activity, questions: Sequence[Question] = ()) -> Iterator[None]:
        """Count a call as idle. With no questions, it waits for a sibling that may have some."""
        self._waiting[activity] = questions
        try:
            yield
        finally:
            del self._waiting[activity]
            activity.wake()

    def is_at_work(self, activity: Activity) -> bool:
        """Say whether anything in a call goes on without a person or a timer."""
        if activity in self._waiting or activity in self._sleepers:
            return False
        if activity.running:
            return any(map(self.is_at_work, activity.running))
        return not activity.idle_children

    async def close(self) -> None:
        if self._watcher is not None:
            await self._watcher.stop()

    async def _watch(self) -> None:
        assert self.root is not None
        delay = 0.005
        before = _Look()
        while any(self._waiting.values()) or any(
            map(self._needs_watching, self._sleepers.values())
        ):
            await anyio.sleep(delay)
            began = perf_counter()
            now = _Look()
            released: list[Activity] = []
            if self._is_idle(self.root, before, now, released) and not released:
                if self._ring_overdue():
                    now = _Look()
                elif self._may_pause():
                    if self._outer is None or any(self._waiting.values()):
                        self._pause()
                    else:
                        self._sleep_outside(*self._outer)
                    return
            delay = 0.005 if released or now != before else min(delay * 2, 0.1)
            before, delay = now, max(delay, perf_counter() - began)  # leave time for the work

    def _ring_overdue(self) -> bool:
        """Let the earliest overdue timer go on, and say whether there was one."""
        overdue = (each for each in self._sleepers.values() if each.may_ring is not None)
        first = min(overdue, key=lambda sleeper: sleeper.wakes, default=None)
        if first is not None and first.may_ring is not None:
            first.may_ring.set()
        return first is not None

    def _may_pause(self) -> bool:
        sleepers = self._sleepers.values()
        if not any(self._waiting.values()):
            return bool(sleepers) and all(map(self._needs_watching, sleepers))
        # A deadline round a question starts afresh in any case.
        shared = self._question_deadlines | {self._outer_deadline, math.inf}
        return all(sleeper.deadline in shared for sleeper in sleepers)

    def _sleep_outside(self, outer: IdleDetector, place: Activity) -> None:
        first = min(self._sleepers.values(), key=lambda sleeper: sleeper.wakes)
        self._asleep_outside.enter_context(outer.sleeping(place, replace(first)))

    def _pause(self) -> None:
        in_order = sorted(self._waiting, key=_listed_order)
        self.questions = [each for asker in in_order for each in self._waiting[asker]]
        for deadlines in self._round_questions.values():
            for deadline in deadlines:
                deadline.starts_afresh = True
        dues = [moment_at(sleeper.wakes) for sleeper in self._sleepers.values()]
        dues += [question.expires for question in self.questions]
        self.due = min(filter(None, [*dues, *self._inner_dues]), default=None)
        self.has_paused = True
        self._stop(self.refusal or Paused(self._run_id, self.questions, self.due))

    def _is_idle(self, node: Activity, before: _Look, now: _Look, released: list[Activity]) -> bool:
        if node in self._sleepers:
            return True
        children = [self._is_idle(child, before, now, released) for child in list(node.running)]
        present = len(node.running) + node.idle_children
        waits_for_children = present >= max(node.branches, 1) and all(children)
        if node not in self._waiting and not waits_for_children:
            return False
        now[node] = (node.started, present)
        if before.get(node) != now[node]:
            return False
        # What only sleeps keeps its places: it will go on by itself, and limits must still hold.
        only_sleeps = node not in self._waiting and not node.idle_children
        if node is self.root or only_sleeps:
            return True
        callbacks, node.call.on_idle = node.call.on_idle, ()
        for callback in callbacks:
            callback()  # it lets go of a place that something else may be waiting for
            released.append(node)
        node.rest()
        return True


def _listed_order(activity: Activity) -> list[list[tuple[int, float]]]:
    return [call.span.order for call in activity.call.lineage()][::-1]
