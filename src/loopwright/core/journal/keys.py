"""Numbering a call's effects, and the children that user code awaits, alike in every run."""

from __future__ import annotations

from heapq import heappop, heappush
from typing import Any
from weakref import WeakKeyDictionary

import anyio.lowlevel

from ..kernel.call import Call
from ..runtime.tasks import current_task, start_order
from ..values.errors import StoreError
from ..values.snapshot import SCALARS, fingerprint, identity
from .journal import Journal


class ChildKeys:
    """Hands out the numbered segments beneath one call.

    An awaited child is keyed by its name and its message. Those that agree in both are told
    apart by a number. In tasks of their own they may come in another order next time, so a marker
    ties each to the child that its task awaited before it.
    """

    def __init__(self, journal: Journal, key: str, task: object) -> None:
        self._journal = journal
        self._key = key
        self._task = task  # in which the parent runs
        self.counts: dict[str, int] = {}
        self._line: list[tuple[int, int, str, list[str]]] = []  # a heap
        self._tasks: WeakKeyDictionary[Any, object] | None = None  # a token for each task seen
        self._previous: WeakKeyDictionary[Any, str] | None = None  # each task's latest child
        self._given_early: set[str] = set()  # segments that are ahead of their name's count
        self._first: dict[str, tuple[object, str, Any]] = {}  # the token, identity and message

    def numbered(self, name: str) -> str:
        self.counts[name] = number = self.counts.get(name, 0) + 1
        segment = f"{name}-{number}"
        while segment in self._given_early:
            self._given_early.remove(segment)
            self.counts[name] = number = number + 1
            segment = f"{name}-{number}"
        return segment

    def pass_over(self, segment: str) -> None:
        """Count a segment as given, because the code that would ask for it is skipped."""
        if not self.has_given(segment):
            self._given_early.add(segment)

    def has_given(self, segment: str) -> bool:
        name, _, number = segment.rpartition("-")
        return self.counts.get(name, 0) >= int(number) or segment in self._given_early

    def next_segment(self, call: Call, given_hash: str) -> str:
        return self.numbered(_child_hash(self._journal, call, given_hash))

    async def next_segment_in_order(self, call: Call, given_hash: str) -> str:
        """Like `next_segment`, for a child that may be in a task of its own.

        Tasks that start together get here in no fixed order: trio shuffles them, and any call may
        have yielded first. So they wait for each other, and are numbered as they were started.
        """
        name, task = _child_hash(self._journal, call, given_hash), current_task()
        if task is self._task:
            return self.numbered(name)
        if self._tasks is None or self._previous is None:
            self._tasks, self._previous = WeakKeyDictionary(), WeakKeyDictionary()
        if task not in self._tasks:
            self._tasks[task] = object()
        elif type(call.message) not in SCALARS:
            self._refuse_if_mistakable(call, name, self._tasks[task])
        if (previous := self._previous.get(task)) is None:
            segment = await self._in_order_of_start(call, name, task)
        else:
            segment = await self._after(previous, name)
        self._previous[task] = segment
        return segment

    async def _after(self, previous: str, name: str) -> str:
        """Return the segment that followed `previous` in its task before, or else the next one."""
        key = f"{self._key}#after-{previous}"
        marker = await self._journal.find(key) or {"child": ""}
        segment: str = marker["child"]
        if segment.startswith(f"{name}-") and not self.has_given(segment):
            self._given_early.add(segment)
            return segment
        segment = self.numbered(name)
        if not marker["child"]:
            self._journal.note(key, {"child": segment})
        return segment

    async def _in_order_of_start(self, call: Call, name: str, task: object) -> str:
        mine: list[str] = []
        heappush(self._line, (start_order.of(task), call.span.place[1], name, mine))
        await anyio.lowlevel.checkpoint()
        await anyio.lowlevel.checkpoint()  # by now, one that yielded first is in line too
        while not mine:
            *_, name, theirs = heappop(self._line)
            theirs.append(self.numbered(name))
        return mine[0]

    def _refuse_if_mistakable(self, call: Call, name: str, task: object) -> None:
        """Refuse different messages with one hash, from tasks that a replay may reorder."""
        mine = identity(call.message)
        other_task, other, _ = self._first.setdefault(name, (task, mine, call.message))
        if other_task is not task and other != mine:
            self._journal.fail(
                StoreError(
                    f"{call.path!r} is called from several tasks with different messages that "
                    "the journal cannot tell apart, so a resume could swap their results. Add "
                    "something plain to the message, such as an id, or use a MapFlow."
                )
            )


def _child_hash(journal: Journal, call: Call, given_hash: str) -> str:
    return fingerprint(
        [call.agent.name, given_hash, *call.hook_trigger], journal.redactions.rewrite
    )[:16]
