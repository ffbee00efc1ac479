"""Seeing where a replay's tasks stand, and whether any of them can still move by itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..kernel.call import Call
from ..runtime.task_code import is_a_worker, is_in_a_loop
from ..runtime.task_waits import Wait, wait_of
from .lines import Line
from .record import record_of
from .task_jobs import TaskJobs
from .waiters import Waiters

if TYPE_CHECKING:
    from .record import CallRecord


class TaskWatch:
    """Watches one root line, and the tasks that it starts.

    Attributes:
        is_on: Whether a replay still needs to know.
        has_unseen_tasks: Whether the log has children of tasks that cannot be watched.
        running: By task, the child that it is in.
        kinds: What the lines were waiting for at the latest look.
        is_still: Whether none could then move by itself, nor had moved since the look before.
    """

    def __init__(self, record: CallRecord, root: Line, waiters: Waiters) -> None:
        self.is_on = not record.journal.is_new
        self.has_unseen_tasks = False
        self.running: dict[object, Call] = {}
        self.kinds: set[Wait] = set()
        self.is_still = False
        self.jobs = TaskJobs()
        self._activity = record.activity
        self._waiters = waiters
        self._lines: dict[str, Line] = {root.origin: root}  # who has had each origin
        self._live: dict[Line, None] = {root: None}
        self._waits: dict[Line, Wait] | None = None

    @property
    def is_deadlock(self) -> bool:
        """Whether nothing waits for a lock or a signal either, which an outsider might give."""
        return self.is_still and self.kinds <= {Wait.TASKS}

    def follow(self, line: Line) -> None:
        """Note where a line now stands."""
        if self.is_on:
            self._lines[line.origin] = line
            self._live[line] = None
            self._waiters.note_progress()

    def note_started(self, line: Line) -> None:
        self.follow(line)
        if self.is_on:
            self.jobs.note_started(line)

    def recognise_jobs(self) -> None:
        for line in self.jobs.exchange_origins():
            self.follow(line)

    def is_given_up(self, origin: str, name: str) -> bool:
        """Say whether the line that made a recorded call from this origin has gone another way."""
        owner = self._lines.get(origin)
        return owner is not None and owner.has_turned_from(origin, name)

    def may_yet_call(self, origin: str) -> bool:
        """Say whether the line with this origin was still on its way, at the latest look."""
        return self.wait_at(origin) in (Wait.LOCK, Wait.OTHER)

    def has_workers(self) -> bool:
        """Say whether a live task reads a queue, or several were started with equal arguments."""
        lines = [line for line in self._live if line.job]
        if any(is_a_worker(line.task) for line in lines if line.task):
            return True
        return len({line.job.unnumbered for line in lines if line.job}) < len(lines)

    def has_worker_on_its_way(self) -> bool:
        """Say whether a line was on its way inside a loop, and so may come with any job."""
        return any(
            wait in (Wait.LOCK, Wait.OTHER) and is_in_a_loop(line.task)
            for line, wait in (self._waits or {}).items()
            if line.task
        )

    def wait_at(self, origin: str) -> Wait | None:
        """Return what the line with this origin was waiting for, or the one that is to start it."""
        while origin not in self._lines and "/" in origin:
            origin = origin.rpartition("/")[0]
        if self._waits is None or origin not in self._lines:
            return None
        return self._waits.get(self._lines[origin])

    def note_movement(self) -> None:
        self._waits = None

    def look(self) -> None:
        """See what each line waits for, other than its turn or a person."""
        self._live = {line: None for line in self._live if not line.has_ended}
        ours = self._waiters.tasks()
        for task, call in self.running.items():
            if (record := record_of(call)) is not None and record.activity.is_idle:
                ours.add(task)
        # A thread's line has no task to look at, but is known to wait while it wants a child.
        others = (
            line for line in self._live if (line.task not in ours if line.task else not line.wanted)
        )
        waits = {line: wait_of(line.task) if line.task else Wait.OTHER for line in others}
        self.kinds = set(waits.values())
        if self._has_unseen_work():
            self.kinds.add(Wait.OTHER)
        # One look may fall between the end of a task and the waking of whoever waits for it.
        self.is_still = Wait.OTHER not in self.kinds and waits == self._waits
        self._waits = waits

    def _has_unseen_work(self) -> bool:
        at_work = any(each.call not in self._waiters for each in self._activity.running)
        return at_work or self._activity.branches > 0 or self.has_unseen_tasks
