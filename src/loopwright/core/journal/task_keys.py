"""Matching the calls of several tasks with the children that an earlier run has recorded."""

from __future__ import annotations

from collections import defaultdict
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any

import anyio.lowlevel

from ..kernel.call import Call
from ..runtime.semaphore import Semaphore
from ..runtime.tasks import is_own_task
from ..values.errors import is_catchable
from ..values.result import Result
from ..values.snapshot import fingerprint
from .equal_calls import Claim, EqualCalls
from .format.entries import Entry
from .journal import salt_of
from .lines import LINE, UNSEEN, Cause, Line, number_in
from .recipients import Marks, Recipients
from .task_jobs import Job
from .task_order import TaskOrder

if TYPE_CHECKING:
    from .keys import ChildKeys
    from .record import CallRecord

_MARK = "#task"


class TaskKeys:
    """Gives each of a call's tasks the segments that it had before, in whatever order they come.

    A marker beside each child has the origin of its line and whom it was for: see `lines.py` and
    `equal_calls.py`. That is a guess. `task_order.py` and `task_output.py` make a wrong one
    harmless.
    """

    def __init__(self, record: CallRecord, keys: ChildKeys) -> None:
        self.unclaimed: set[str] = set()  # the recorded segments that no line has been given
        self.has_equal_calls = False
        self._record = record
        self._journal = record.journal
        self._keys = keys
        self._main = Line(record.call, "")
        self._main.run_in(record.task)
        self._recipients = Recipients(record)
        self._equals: dict[tuple[str, str], EqualCalls] = {}  # by name, and the root line's label
        self._changing: defaultdict[str, set[str]] = defaultdict(set)  # by agent: see `EqualCalls`
        self._seen: set[Marks] = set()
        self._groups: set[str] = set()
        self._moved: dict[str, Entry] = {}  # the markers of children that have changed hands
        self._clean_ups: dict[
            int, tuple[str, Cause]
        ] = {}  # by a child's number; its key in the log
        self._loading = Semaphore(1)
        self._queue: list[tuple[int, int, Claim]] = []  # a heap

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
        within = starter.job.hash if starter.job else salt_of(self._journal.header)
        line.job = Job(within, number_in(line.origin))
        order.watch.note_started(line)
        return line

    def pass_over(self, segment: str) -> None:
        self.unclaimed.discard(segment)
        self.order_of(self._main).pass_over(segment)

    def forget(self, step: Result[Any]) -> None:
        """Stop expecting a child, if it may have cleaned up after something that will not recur."""
        key, cause = self._clean_ups.pop(step.span.place[1], ("", None))
        error = self._record.call.result.error
        if cause == "stop" or (cause == "failure" and error is not None and is_catchable(error)):
            self._journal.note(key, {})

    async def segment_for(self, call: Call, name: str, item: str) -> str:
        line = self._line_of_caller()
        order = self.order_of(line)
        claim = self._claim_of(call, name, item, line)
        order.note_wanted(line)
        async with self._loading:
            await self._load(call, name)
            await order.load(call)
        order.recognise(line)
        self._recipients.refuse_if_mistakable(call, name, line)

        if (line.is_fresh and order.is_sequel(claim)) or order.is_past_its_children(claim):
            claim.segment = ""  # an equal child is part of another job, so this call is a new one
        elif self._journal.current_task() is self._record.task or line.has_called:
            self._settle(claim)
        else:
            await self._settle_in_order_of_start(call, claim)
        if claim.segment is None:
            await order.wait_for_owner(call, claim)
        segment = claim.segment or self._keys.numbered(name)

        is_fresh = line.is_fresh if line.has_called else order.starts_afresh(claim)
        is_new = await order.admit(call, line, segment)
        line.is_fresh = is_fresh and is_new
        marker = claim.marker() | ({"in": order.label} if order.label else {})
        if is_new:
            await self._record_new(call, line, segment, marker)
        elif claim.has_changed_hands:
            self._moved[segment] = marker
        line.note_call(segment)
        order.watch.follow(line)
        return segment

    def _line_of_caller(self) -> Line:
        line = self.current_line()
        task = self._journal.current_task()
        # A task of ours, such as that of `call_sync`, works for the line that made it.
        if task is self._record.task or is_own_task(task) or line.is_run_by(task):
            return line
        self.order_of(line)  # for the new line to share
        unseen = Line(line.call, UNSEEN, line)
        unseen.run_in(task)
        LINE.set(unseen)
        return unseen

    def _claim_of(self, call: Call, name: str, item: str, line: Line) -> Claim:
        order = self.order_of(line)
        # With no context or memory of its own, it is for whatever item its loop has come to.
        marks = self._recipients.of(call) or frozenset({("item", item)} if item else ())
        equals = self._equals_of(call, name, order.label)
        if not equals.disregarded.isdisjoint(marks):
            why = "its recorded result has gone to an equal call for another item or context"
            self._journal.fail(self._journal.replay_error(call, why))
        equals.note_call(marks)
        self._seen.add(marks)
        line.wanted = name
        line.group = name + order.label + (fingerprint(sorted(marks))[:16] if marks else "")
        self.has_equal_calls |= line.group in self._groups
        self._groups.add(line.group)
        return Claim(line, name, marks, equals, self._seen, order.watch)

    def _equals_of(self, call: Call, name: str, label: str) -> EqualCalls:
        """A branch or a hook is the same in every run, so it never has another's child."""
        if (name, label) not in self._equals:
            self._equals[name, label] = EqualCalls(self.unclaimed, self._changing[call.agent.name])
        return self._equals[name, label]

    async def _load(self, call: Call, name: str) -> None:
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
                self.unclaimed.add(segment)
                self._equals_of(call, name, marker.get("in", "")).add_recorded(segment, marker)

    async def _record_new(self, call: Call, line: Line, segment: str, marker: Entry) -> None:
        if self._record.has_ended:  # it is likely to be refused, which must leave no trace
            return
        order = self.order_of(line)
        markers = {segment: marker}
        # New work rests on who has which child now, so the next resume must deal them alike.
        # Until all have been asked for, the run may yet be refused for those moves.
        if order.has_caught_up:
            markers = self._moved | markers
            self._moved.clear()
        for child, each in markers.items():
            self._journal.note(f"{self._record.key}/{child}{_MARK}", each)
        key = await order.log.add(call, line, segment)
        if key and (cause := line.cause_to_clean_up):
            self._clean_ups[call.span.place[1]] = key, cause

    def _settle(self, claim: Claim) -> None:
        if claim.settle() and not claim.segment:
            claim.segment = self._keys.numbered(claim.name)

    async def _settle_in_order_of_start(self, call: Call, claim: Claim) -> None:
        """Have tasks that start together take their segments in that order.

        They get here in no fixed order: trio shuffles them, and any call may have yielded first.
        Runs of formats 1 and 2 have no markers, and rest on this alone.
        """
        mine = claim.line.serial, call.span.place[1]
        heappush(self._queue, (*mine, claim))
        await anyio.lowlevel.checkpoint()
        await anyio.lowlevel.checkpoint()  # by now, one that yielded first is in the queue too
        while self._queue and self._queue[0][:2] <= mine:
            self._settle(heappop(self._queue)[2])
