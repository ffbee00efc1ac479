"""Noticing that nothing in a run can go on without a person."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from time import perf_counter
from typing import Any

import anyio

from ..kernel.call import Call
from ..runtime.tasks import Task
from ..values.errors import AnswerError, Paused
from ..values.question import Question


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


_Look = dict[Activity, tuple[int, int]]  # for each idle call, its children so far and at present


class IdleDetector:
    """Holds the calls that wait for an answer, and pauses the run when only they are left.

    Tasks that user code starts are not ours to see, so it looks at the call tree instead: a call
    is idle when it waits for an answer, or all its running children are idle. One look could fall
    between two steps of a sibling, so two looks in a row must agree.
    """

    def __init__(self, run_id: str, stop: Callable[[Exception], object]) -> None:
        self.root: Activity | None = None
        self.questions: list[Question] = []  # as they were when the run paused
        self.refusal: AnswerError | None = None  # to raise in place of `Paused`
        self._run_id = run_id
        self._stop = stop
        self._waiting: dict[Activity, Sequence[Question]] = {}
        self._watcher: Task[None] | None = None

    async def wait(self, activity: Activity, questions: Sequence[Question]) -> Any:
        """Wait until cancelled."""
        with self.waiting(activity, questions):
            if self._watcher is None or self._watcher.done:
                self._watcher = Task(self._watch, Context())
            await anyio.sleep_forever()

    @contextmanager
    def waiting(self, activity: Activity, questions: Sequence[Question] = ()) -> Iterator[None]:
        """Count a call as idle. With no questions, it waits for a sibling that may have some."""
        self._waiting[activity] = questions
        try:
            yield
        finally:
            del self._waiting[activity]
            activity.wake()

    async def close(self) -> None:
        if self._watcher is not None:
            await self._watcher.stop()

    async def _watch(self) -> None:
        assert self.root is not None
        delay, before = 0.005, _Look()
        while any(self._waiting.values()):
            await anyio.sleep(delay)
            began, now = perf_counter(), _Look()
            released: list[Activity] = []
            if self._is_idle(self.root, before, now, released) and not released:
                in_order = sorted(self._waiting, key=_listed_order)
                self.questions = [each for asker in in_order for each in self._waiting[asker]]
                self._stop(self.refusal or Paused(self._run_id, self.questions))
                return
            delay = 0.005 if released or now != before else min(delay * 2, 0.1)
            before, delay = now, max(delay, perf_counter() - began)  # leave time for the work

    def _is_idle(self, node: Activity, before: _Look, now: _Look, released: list[Activity]) -> bool:
        children = [self._is_idle(child, before, now, released) for child in list(node.running)]
        present = len(node.running) + node.idle_children
        waits_for_children = present >= max(node.branches, 1) and all(children)
        if node not in self._waiting and not waits_for_children:
            return False
        now[node] = (node.started, present)
        if before.get(node) != now[node]:
            return False
        if node is self.root:
            return True
        callbacks, node.call.on_idle = node.call.on_idle, ()
        for callback in callbacks:
            callback()  # it lets go of a place that something else may be waiting for
            released.append(node)
        node.rest()
        return True


def _listed_order(activity: Activity) -> list[list[tuple[int, float]]]:
    return [call.span.order for call in activity.call.lineage()][::-1]
