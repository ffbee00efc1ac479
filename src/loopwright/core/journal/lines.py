"""Knowing the tasks of a call's own code again in a resume.

Two tasks may send one agent equal messages, each for its own user, and come to that call in
another order next time. Only where a task came from tells them apart: "the second that `serve_all`
started with `gather`". That cannot be seen once the task runs, so it is noted as the task starts.
"""

from __future__ import annotations

import re
from contextvars import ContextVar
from itertools import count
from types import FrameType
from typing import Any
from weakref import ref

from ..kernel.call import Call
from ..layers.memory.forks import is_same_context
from ..runtime.tasks import has_ended

_EVENT_LOOPS = ("asyncio", "anyio", "trio", "uvloop")
_NAMES = re.compile(r"/[^ /]+ [a-z_]* (?=\d)")  # as `way_of_starting` gives them
_NUMBERS = re.compile(r" \d+\b")
_serials = count()


class Line:
    """Code that makes its calls one after another: a task, a thread, a branch or a hook.

    Attributes:
        call: The call whose children it makes.
        origin: What its next call is known by. A task's is at first where it was started, and then
            its previous call, which also suits a worker that takes whichever job is next.
        serial: Orders lines as they were started.
    """

    has_called = False
    wanted = ""  # the hash of the call that waits for its segment
    may_have_twins = False  # other lines of the same origin
    has_returned = False  # for a thread's
    _task: ref[Any] | None = None
    _previous: tuple[Call, str] | None = None  # its latest call, with that one's hash
    _started: dict[str, int] | None = None  # how many lines, by what started them

    def __init__(self, call: Call | None, origin: str, starter: Line | None = None) -> None:
        self.call = call
        self.origin = origin
        self.serial = next(_serials)
        self._starter = starter
        self._sent: dict[str, str] = dict(starter._sent) if starter else {}  # a hash, by agent

    def start(self, how: str) -> Line:
        """Return a line that this one starts. Each way of starting one counts for itself."""
        started = self._started = self._started or {}
        started[how] = number = started.get(how, 0) + 1
        return Line(self.call, f"{self.origin}/{how} {number}", self)

    def for_arguments(self, given: str) -> Line:
        """Return the line of one call of a function that any thread may run, from this hash."""
        line = Line(self.call, f"{self.origin} {given}", self._starter)
        line.may_have_twins = True
        return line

    def run_in(self, task: object) -> None:
        self._task = ref(task)

    def is_run_by(self, task: object) -> bool:
        """Say whether this is its task. One that has none yet takes the first."""
        if self._task is None:
            self.run_in(task)
        return self._task is not None and self._task() is task

    @property
    def has_ended(self) -> bool:
        if self._task is None:
            return self.has_returned
        task = self._task()
        return task is None or has_ended(task)

    def has_turned_from(self, origin: str, name: str) -> bool:
        """Say whether it has made another call, where it made the one with this hash before."""
        if self._starter is None:
            return False
        return self.origin != origin or self.wanted not in ("", name)

    def is_worker(self, agent: str, name: str) -> bool:
        """Say whether it has sent this agent another message, as a loop over jobs would."""
        return self._sent.get(agent, name) != name

    def may_be_at_another_job(self, call: Call, name: str) -> bool:
        """Say whether its previous call, by which this one is known, says nothing of whose it is.

        That is so if it was for another `context=` or, with none, if it was this very call.
        """
        if self._previous is None or self.may_have_twins:
            return False
        previous, its_name = self._previous
        if (context := previous.options.get("context")) is not None:
            return not is_same_context(context, call.options.get("context", context))
        return its_name == name and previous.result.completed  # or this is only another try

    def note_call(self, call: Call, name: str, segment: str) -> None:
        if self._starter is None:  # it is the same line in every run, and needs no more
            return
        self.origin = segment
        self.has_called = True
        self.wanted = ""
        self._started = None
        self._previous = call, name
        # Its starters have sent it too: a worker may make each call in a task, as `wait_for` does.
        line = self
        while line._starter is not None:
            line._sent.setdefault(call.agent.name, name)
            line = line._starter


LINE: ContextVar[Line | None] = ContextVar("loopwright.line", default=None)


def without_names(origin: str) -> str:
    """Return "/2" for "/serve_all gather 2", which a new name for that function leaves as it is."""
    return _NAMES.sub("/", origin)


def without_numbers(origin: str) -> str:
    """Return what the origins of all the tasks that are started in one way have in common."""
    return _NUMBERS.sub("", origin)


def way_of_starting(frame: FrameType | None) -> str | None:
    """Return which function starts a task from this frame, and how, unless it is one of ours.

    A library may start tasks in one process and not in the next, as to open a connection. Those
    must not shift the numbers of the others.
    """
    how = ""
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _EVENT_LOOPS:
            return None if package == "loopwright" else f"{frame.f_code.co_qualname} {how}"
        how = frame.f_code.co_name
        frame = frame.f_back
    return None
