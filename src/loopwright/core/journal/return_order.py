"""Having recorded children return in the order in which they did before.

Which job a worker takes next, or what `as_completed` gives first, follows from that order. So none
returns before all that preceded it have come and returned. This is only a help: the program may no
longer allow that order, and `task_order.py` then gives it up.
"""

from __future__ import annotations

from collections.abc import Container
from heapq import heappop, heappush
from typing import NamedTuple

from ..kernel.call import Call
from .format.entries import Entry
from .waiters import Waiters


class _Event(NamedTuple):
    tick: int
    segment: str
    is_return: bool  # or else the child's coming


class ReturnOrder:
    """`unmet` has the segments of the children that have yet to come."""

    def __init__(self, unmet: Container[str], waiters: Waiters) -> None:
        self.waiting: dict[str, Call] = {}  # by segment, the children that are ready to return
        self._unmet = unmet
        self._waiters = waiters
        self._events: list[_Event] = []  # a heap of those still to happen
        self._to_return: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._events)

    @property
    def awaits_a_return(self) -> bool:
        """Whether the next event is up to a child, and not to the code round it."""
        return bool(self._events) and self._events[0].is_return

    def expect(self, log: list[Entry]) -> None:
        for entry in log:
            segment = entry["child"]
            self._to_return.add(segment)
            heappush(self._events, _Event(entry["came"], segment, is_return=False))
            if "returned" in entry:  # any other returns after all of these
                heappush(self._events, _Event(entry["returned"], segment, is_return=True))

    async def wait_for_turn(self, call: Call, segment: str) -> None:
        if segment in self._to_return and self._events and self._events[0].segment != segment:
            self.waiting[segment] = call
            try:
                await self._waiters.wait(call)
            finally:
                self.waiting.pop(segment, None)

    def forget(self, segment: str) -> None:
        """Wait no more for this child's return."""
        self._to_return.discard(segment)

    def advance(self) -> None:
        """Pass the events that have happened, and wake the child whose turn it then is."""
        while self._events:
            _, segment, is_return = self._events[0]
            if segment in (self._to_return if is_return else self._unmet):
                if segment in self.waiting:
                    self._waiters.wake(self.waiting.pop(segment))
                return
            heappop(self._events)
        for call in self.waiting.values():
            self._waiters.wake(call)
        self.waiting.clear()

    def give_up(self) -> None:
        self._events.clear()
        self.advance()
