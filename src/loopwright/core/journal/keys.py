"""Numbering a call's effects, and the children that user code awaits, alike in every run."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar
from itertools import count
from typing import TYPE_CHECKING

from ..kernel.call import Call
from ..values.cached import cached_property
from ..values.snapshot import fingerprint
from .format.entries import Entry

if TYPE_CHECKING:
    from .journal import Journal
    from .loop_items import RecordedItems
    from .record import CallRecord
    from .task_keys import TaskKeys

# A parent, an agent that it is about to call, and the segment for that call: see `stages.py`.
NAMED_CHILD: ContextVar[tuple[Call | None, object, str] | None] = ContextVar(
    "loopwright.named_child", default=None
)


def named_segment(call: Call) -> str | None:
    """Return the segment that the call's caller has chosen for it, if it has."""
    named = NAMED_CHILD.get()
    return named[2] if named and named[0] is call.parent and named[1] is call.agent else None


class ChildKeys:
    """Hands out the numbered segments beneath one call.

    An awaited child is keyed by its name and its message. Those that agree in both are told apart
    by a number, which is the order of their coming unless the call has several tasks, or their loop
    now has its items in another order.
    """

    def __init__(self, record: CallRecord) -> None:
        self._record = record
        self.counts: dict[str, int] = {}
        self._passed_over: set[str] = set()  # segments that are ahead of their name's count
        self.has_tasks = False

    def numbered(self, name: str) -> str:
        self.counts[name] = number = self.counts.get(name, 0) + 1
        segment = f"{name}-{number}"
        while segment in self._passed_over:
            self._passed_over.remove(segment)
            self.counts[name] = number = number + 1
            segment = f"{name}-{number}"
        return segment

    def upcoming(self, name: str) -> Iterator[str]:
        """Yield the segments that `numbered` is yet to give."""
        segments = (f"{name}-{number}" for number in count(self.counts.get(name, 0) + 1))
        return (segment for segment in segments if segment not in self._passed_over)

    def pass_over(self, segment: str) -> None:
        """Count a segment as given, because the code that would ask for it is skipped."""
        if not self._is_counted(segment):
            self._passed_over.add(segment)
        if self.has_tasks:
            self.tasks.pass_over(segment)

    def has_given(self, segment: str) -> bool:
        if self.has_tasks and segment in self.tasks.unclaimed:
            return False
        return self._is_counted(segment) or segment in self._passed_over

    def _is_counted(self, segment: str) -> bool:
        name, _, number = segment.rpartition("-")
        return self.counts.get(name, 0) >= int(number)

    async def next_segment(self, call: Call, given_hash: str, fields: Entry | None = None) -> str:
        """Return the segment of a child that user code awaits, perhaps in a task of its own."""
        if (segment := named_segment(call)) is not None:
            return segment
        record = self._record
        name = _child_hash(record.journal, call, given_hash)
        if self.has_tasks or not record.is_in_its_own_code:
            return await self.tasks.segment_for(call, name, (fields or {}).get("item", ""))
        if fields and not record.journal.is_new:
            return await self._items.segment_for(call, name, fields)
        return self.numbered(name)

    @cached_property
    def _items(self) -> RecordedItems:
        from .loop_items import RecordedItems

        return RecordedItems(self._record, self)

    @cached_property
    def tasks(self) -> TaskKeys:
        from .task_keys import TaskKeys

        self.has_tasks = True
        return TaskKeys(self._record, self)


def _child_hash(journal: Journal, call: Call, given_hash: str) -> str:
    return fingerprint(
        [call.agent.name, given_hash, *call.hook_trigger], journal.redactions.rewrite
    )[:16]
