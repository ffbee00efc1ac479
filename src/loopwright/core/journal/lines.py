"""Knowing the tasks of a call's own code again in a resume.

Two tasks may send one agent equal messages, each for its own user, and come to that call in
another order next time. Only where a task came from tells them apart: "the second that `serve_all`
started with `gather`". That cannot be seen once the task runs, so it is noted as the task starts.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from itertools import count
from time import monotonic, perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal
from weakref import ref

from ..kernel.call import Call
from ..runtime.tasks import EVENT_LOOPS, has_ended, package_of
from ..runtime.user_loops import Item
from ..values.errors import is_catchable

if TYPE_CHECKING:
    from .task_jobs import Job
    from .task_order import TaskOrder

Cause = Literal["failure", "stop"]  # the second is a pause or a cancellation, for instance
UNSEEN = "?"  # the origin of a task whose start was not seen
_NAMES = re.compile(r"/[^ /]+ [a-z_]* (?=\d)")  # as `way_of_starting` gives them
_CONNECTING = ("connect_tcp", "open_tcp_stream")  # anyio's and trio's
_OF_START = ("Task.__init__", "Run.__aenter__")  # `start` and `stream` make a task for their caller
_serials = count()


class Line:
    """Code that makes its calls one after another: a task, a thread, a branch or a hook.

    Attributes:
        call: The call whose children it makes.
        origin: What its next call is known by. A task's is at first where it was started, and then
            its previous call, which also suits a worker that takes whichever job is next.
        serial: Orders lines as they were started.
        is_root: Whether it is the call's own code, a branch or a hook, and so has one origin.
        order: That of its root's children, and of those of the tasks which that has started.
        since: When its own code last took over from a child, or its starter's did.
        job: What its task was started to do.
        items: Those of the loops in which it was started.
    """

    has_called = False
    job: Job | None = None
    items: Sequence[Item] = ()
    wanted = ""  # the hash of the call that waits for its segment
    group = ""  # the same with whom it is for, and kept: calls of one group can change places
    is_held = False  # that call is new, and waits for the recorded ones
    is_fresh = False  # a task with a new job, which has had no recorded result
    is_known = False  # a task with one job, which is surely the one that it had before
    has_returned = False  # for a thread's
    _cause: Cause | None = None
    _task: ref[Any] | None = None
    _started: dict[str, int] | None = None  # how many lines, by what started them

    def __init__(self, call: Call | None, origin: str, starter: Line | None = None) -> None:
        self.call = call
        self.origin = origin
        self.serial = next(_serials)
        self.started = perf_counter()
        self.is_root = starter is None
        self.order: TaskOrder | None = starter.order if starter else None
        self.since: float = starter.since if starter else monotonic()

    def start(self, how: str) -> Line:
        """Return a line that this one starts. Each way of starting one counts for itself."""
        started = self._started = self._started or {}
        started[how] = number = started.get(how, 0) + 1
        line = Line(self.call, f"{self.origin}/{how} {number}", self)
        line._cause = self.cause_to_clean_up
        return line

    def for_arguments(self, given: str) -> Line:
        """Return the line of one call of a function that any thread may run, from this hash."""
        return Line(self.call, f"{self.origin} {given}", self)

    def run_in(self, task: object) -> None:
        self._task = ref(task)
        if self.job is not None:
            self.job.take_from(task)

    def is_run_by(self, task: object) -> bool:
        """Say whether this is its task. One that has none yet takes the first."""
        if self._task is None:
            self.run_in(task)
        return self.task is task

    @property
    def task(self) -> object:
        return None if self._task is None else self._task()

    @property
    def has_ended(self) -> bool:
        if self._task is None:
            return self.has_returned
        task = self._task()
        return task is None or has_ended(task)

    @property
    def cause_to_clean_up(self) -> Cause | None:
        """What its next call may be cleaning up after."""
        if (error := sys.exception()) is None:
            return self._cause
        return "failure" if is_catchable(error) else "stop"

    def note_failure(self) -> None:
        self._cause = self._cause or "failure"

    def has_turned_from(self, origin: str, name: str) -> bool:
        """Say whether it has done something else, where it made the call with this hash before."""
        if self.is_held or self.has_ended:
            return True
        return not self.is_root and (self.origin != origin or self.wanted not in ("", name))

    def note_call(self, segment: str) -> None:
        self.wanted = ""
        if not self.is_root:  # which is the same line in every run, and needs no more
            self.origin = segment
            self.has_called = True
            self._started = None


LINE: ContextVar[Line | None] = ContextVar("loopwright.line", default=None)


def name_in(segment: str) -> str:
    """Return the part of an awaited child's segment that equal calls share."""
    return segment.rpartition("-")[0]


def number_in(origin: str) -> int:
    """Return 2 for "/serve_all gather 2"."""
    return int(origin.rpartition(" ")[2])


def without_names(origin: str) -> str:
    """Return "/2" for "/serve_all gather 2", which a new name for that function leaves as it is."""
    return _NAMES.sub("/", origin)


def way_of_starting(frame: FrameType | None) -> str | None:
    """Return which function starts a task from this frame, and how, unless it is one of ours.

    A library may start tasks in one process and not in the next, as to open a connection. Those
    must not shift the numbers of the others, and the event loop's own tries at a connection are no
    lines at all.
    """
    how = ""
    while frame is not None:
        package = package_of(frame)
        is_for_user = package == "loopwright" and frame.f_code.co_qualname in _OF_START
        if not (package in EVENT_LOOPS or is_for_user):
            if package == "loopwright" or how in _CONNECTING:
                return None
            return f"{frame.f_code.co_qualname} {how}"
        how = frame.f_code.co_name
        frame = frame.f_back
    return None
