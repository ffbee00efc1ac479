"""Knowing a task again by its arguments, where tasks were started in another order.

A task's origin is its place in the order of starting. But `gather(*map(serve, users))` over a set
gives Ann another place in each process. Her task then changes origins with the one that has hers.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..runtime.task_code import frame_of, outline
from ..values.cached import cached_property
from ..values.redaction import redact_plain
from ..values.snapshot import fingerprint
from .format.entries import Entry
from .lines import Line


class Job:
    """What a task was started to do. `within` is the hash of its starter's job, or a salt."""

    def __init__(self, within: str, number: int) -> None:
        self._within = within
        self._number = number  # in the order of starting, from 1
        self._arguments: object = None

    def take_from(self, task: object) -> None:
        """Look at the arguments now, before the task can change them."""
        if (frame := frame_of(task)) is not None:
            self._arguments = outline(frame)

    @cached_property
    def hash(self) -> str:
        return fingerprint([self._within, self._arguments], redact_plain)[:12]

    @cached_property
    def unnumbered(self) -> str:
        """The arguments without the task's own number: "worker-1" and "worker-2" are alike."""
        own_number = rf"(?<!\d)({self._number - 1}|{self._number})(?!\d)"
        return self._within + re.sub(own_number, "", repr(self._arguments))


class TaskJobs:
    """The jobs of the tasks that have yet to make their first call, then and now."""

    def __init__(self) -> None:
        self._recorded: dict[str, str] = {}  # by origin
        self._started: list[Line] = []  # since the last exchange
        self._by_job: dict[str, list[Line]] = {}
        self._misplaced: dict[Line, None] = {}  # they have the origin of another job
        self._has_each_once: bool | None = None  # of the recorded jobs, until either side grows

    def note_recorded(self, entry: Entry) -> None:
        if "job" in entry:
            self._recorded[entry["from"]] = entry["job"]
            self._has_each_once = None

    def note_started(self, line: Line) -> None:
        self._started.append(line)

    def exchange_origins(self) -> Iterator[Line]:
        """Give each recorded job its origin back, and yield the lines that have changed."""
        if not self._started:
            return
        for line in self._started:
            assert line.job is not None
            self._by_job.setdefault(line.job.hash, []).append(line)
        self._misplaced |= dict.fromkeys(filter(self._is_misplaced, self._started))
        self._started.clear()
        self._has_each_once = None
        for line in list(self._misplaced):
            while self._is_misplaced(line) and (owner := self._owner_of(line.origin)):
                line.origin, owner.origin = owner.origin, line.origin
                yield line
                yield owner
            if not self._is_misplaced(line):
                del self._misplaced[line]

    def has_recorded_job(self, line: Line) -> bool:
        """Say whether a task, and no other, has the arguments that its origin had."""
        job = line.job.hash if line.job else ""
        return self._recorded.get(line.origin) == job and len(self._by_job.get(job, ())) == 1

    def has_new_job(self, line: Line) -> bool:
        """Say whether a task has arguments of its own, while others have all the recorded ones."""
        if line.job is None or line.origin in self._recorded or not self._recorded:
            return False
        if self._has_each_once is None:
            lines = (self._by_job.get(job, ()) for job in self._recorded.values())
            self._has_each_once = all(len(each) == 1 for each in lines)
        return self._has_each_once

    def _is_misplaced(self, line: Line) -> bool:
        if line.has_called or line.job is None:
            return False
        return self._recorded.get(line.origin, line.job.hash) != line.job.hash

    def _owner_of(self, origin: str) -> Line | None:
        """Return the only line that has the job from this origin, and has no rightful origin."""
        job = self._recorded[origin]
        lines = [line for line in self._by_job.get(job, ()) if not line.has_called]
        if len(lines) == 1 and self._recorded.get(lines[0].origin) != job:
            return lines[0]
        return None
