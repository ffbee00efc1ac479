"""Matching the calls of several tasks with the children that an earlier run has recorded."""

from __future__ import annotations

from functools import partial
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any

import anyio.lowlevel

from ..kernel.call import Call
from ..runtime.semaphore import Semaphore
from ..runtime.tasks import is_own_task
from ..values.errors import is_catchable
from ..values.result import Result
from .lines import LINE, UNSEEN, Cause, Line, without_names
from .recipients import Recipients
from .task_order import TaskOrder

if TYPE_CHECKING:
    from .keys import ChildKeys
    from .record import CallRecord

_MARK = "#task"


class TaskKeys:
    """Gives each of a call's tasks the segments that it had before, in whatever order they come.

    A marker beside each child has the origin of its line: see `lines.py`. But a pool may hand its
    jobs to other workers next time, so a recorded child is only reserved for that line. Another
    that makes an equal call waits to see. If the first comes for it, the two are different calls.
    If the first does something else, or nothing for long, the child goes to the other.

    All that is a guess. `task_order.py` and `task_output.py` make a wrong one harmless.
    """

    def __init__(self, record: CallRecord, keys: ChildKeys) -> None:
        self.unclaimed: set[str] = set()  # the recorded segments that no line has been given
        self.has_equal_calls = False
        self.clean_ups: dict[int, tuple[str, Cause]] = {}  # by a child's number; its key in the log
        self._record = record
        self._journal = record.journal
        self._keys = keys
        self._main = Line(record.call, "")
        self._main.run_in(record.task)
        self._recipients = Recipients(record)
        # By name and recipient, the origin of each such segment. Then the reverse, for speed.
        self._reserved: dict[tuple[str, str], dict[str, str]] = {}
        self._by_origin: dict[tuple[str, str, str], list[str]] = {}
        self._groups: set[str] = set()
        self._loading = Semaphore(1)
        self._queue: list[tuple[int, int, partial[str | None], list[str | None]]] = []  # a heap

    def current_line(self) -> Line:
        line = LINE.get()
        return line if line is not None and line.call is self._record.call else self._main

    def order_of(self, line: Line) -> TaskOrder:
        if line.order is None:
            line.order = TaskOrder(self._record, line)
        return line.order

    def start_line(self, how: str) -> Line:
        """Return the line of a task that the code in progress is starting."""
        starter = self.current_line()
        order = self.order_of(starter)
        line = starter.start(how)
        order.follow(line)
        return line

    def pass_over(self, segment: str) -> None:
        self.unclaimed.discard(segment)
        self.order_of(self._main).pass_over(segment)

    def forget(self, step: Result[Any]) -> None:
        """Stop expecting a child, if it may have cleaned up after something that will not recur."""
        key, cause = self.clean_ups.pop(step.span.place[1], ("", None))
        error = self._record.call.result.error
        if cause == "stop" or (cause == "failure" and error is not None and is_catchable(error)):
            self._journal.note(key, {})

    async def segment_for(self, call: Call, name: str) -> str:
        line = self.current_line()
        order = self.order_of(line)
        task = self._journal.current_task()
        # A task of ours, such as that of `start` or `call_sync`, works for the line that made it.
        if task is not self._record.task and not is_own_task(task) and not line.is_run_by(task):
            line = Line(line.call, UNSEEN, line)
            line.run_in(task)
            LINE.set(line)
        # A branch or a hook is the same in every run, so it never has another's child.
        recipient = self._recipients.of(call) + order.label
        line.wanted = name
        line.group = name + recipient
        self.has_equal_calls |= line.group in self._groups
        self._groups.add(line.group)
        order.note_wanted(line)
        async with self._loading:
            await self._load(name)
            await order.load(call)
        self._recipients.refuse_if_mistakable(call, name, line)

        take = partial(self._take, name, recipient, line)
        if task is self._record.task or line.has_called:
            segment = take()
        else:
            segment = await self._in_order_of_start(call, line, take)
        segment = segment or await order.wait_for_owner(call, take)
        if await order.admit(call, line, segment):
            marker = {"from": line.origin} | ({"for": recipient} if recipient else {})
            self._journal.note(f"{self._record.key}/{segment}{_MARK}", marker)
            await order.log(call, line, segment, marker)
        line.note_call(segment)
        order.follow(line)
        return segment

    async def _load(self, name: str) -> None:
        """Count the segments of this name that earlier runs gave to tasks, and reserve them."""
        counts = self._keys.counts
        while True:
            number = counts.get(name, 0) + 1
            segment = f"{name}-{number}"
            is_given = self._keys.has_given(segment)
            marker = await self._journal.find(f"{self._record.key}/{segment}{_MARK}")
            if marker is None and not is_given:
                return
            counts[name] = number
            if marker is not None and not is_given:
                group = name, marker.get("for", "")
                self.unclaimed.add(segment)
                self._reserved.setdefault(group, {})[segment] = marker["from"]
                self._by_origin.setdefault((*group, marker["from"]), []).append(segment)

    def _take(self, name: str, recipient: str, line: Line, is_due: bool = False) -> str | None:
        """Return the line's segment, unless it is too early to tell and the wait is not over."""
        order = self.order_of(line)
        group = name, recipient
        reserved = self._reserved.get(group, {})
        own = self._by_origin.get((*group, line.origin), [])
        while own:
            if self._claim(segment := own.pop(0), reserved):
                return segment
        while reserved:
            segment, origin = next(iter(reserved.items()))
            if is_due:  # a function that was renamed still starts its tasks in the same order
                mine = without_names(line.origin)
                alike = (each for each, its in reserved.items() if without_names(its) == mine)
                segment = next(alike, segment)
            elif segment in self.unclaimed and not order.is_given_up(origin, name):
                return None
            if self._claim(segment, reserved):
                return segment
        return self._keys.numbered(name)

    def _claim(self, segment: str, reserved: dict[str, str]) -> bool:
        reserved.pop(segment, None)
        is_free = segment in self.unclaimed
        self.unclaimed.discard(segment)
        return is_free

    async def _in_order_of_start(
        self, call: Call, line: Line, take: partial[str | None]
    ) -> str | None:
        """Have tasks that start together take their segments in that order.

        They get here in no fixed order: trio shuffles them, and any call may have yielded first.
        Runs of formats 1 and 2 have no markers, and rest on this alone.
        """
        mine: list[str | None] = []
        heappush(self._queue, (line.serial, call.span.place[1], take, mine))
        await anyio.lowlevel.checkpoint()
        await anyio.lowlevel.checkpoint()  # by now, one that yielded first is in the queue too
        while not mine:
            _, _, its_take, theirs = heappop(self._queue)
            theirs.append(its_take())
        return mine[0]
