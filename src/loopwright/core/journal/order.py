"""Noticing that user code awaits other children than it did in an earlier run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..kernel.call import Call
from ..values.result import Result
from ..values.span import UNPLANNED
from .format.entries import Entry, is_replaceable
from .keys import ChildKeys
from .lines import name_in

if TYPE_CHECKING:
    from .journal import Journal
    from .record import CallRecord


class ChildOrder:
    """Checks the order of the children that one call's own code awaits.

    Such children are keyed by their message, so a changed one would pass for a new one. A marker
    therefore records which came first, second and so on. Children in one task come in a fixed
    order, so a difference shows at once. Among several tasks it shows as a recorded child that
    nobody asks for: before a new one starts (see `task_order.py`), or else at the end.
    """

    def __init__(self, journal: Journal, parent: Call, key: str, keys: ChildKeys) -> None:
        self._journal = journal
        self._parent = parent
        self._key = key
        self._keys = keys
        self._in_one_task = True
        self._expected: dict[str, Entry] = {}  # recorded children that may still come, by segment

    async def check(self, record: CallRecord, *, same_task: bool) -> bool:
        """Compare a child with the one that came at this point before, and say if one did."""
        journal = self._journal
        child = record.call
        segment = record.segment
        self._in_one_task &= same_task
        in_order = self._in_one_task
        key = self._marker_key(child.result)
        marker = await journal.find(key) or {}
        if (earlier := marker.get("child")) == segment:
            return True
        is_equal = earlier and name_in(earlier) == name_in(segment)
        if is_equal and await journal.look(record.key) is not None:  # they have changed places
            return True
        recorded = earlier and await journal.peek(f"{self._key}/{earlier}")
        if earlier and recorded and not is_replaceable(recorded):
            if not (in_order and marker["in_order"]):
                self._expected[earlier] = recorded
                return True
            why = f"its parent called {recorded['name']!r} at this point"
            if recorded["name"] == child.agent.name:
                why = "it was given another message"
                if record.item_fields and recorded.get("item") != record.item_fields.get("item"):
                    why += ", for another item of its loop. Sort a set before you loop over it"
            journal.raise_if_binding(child, recorded, why)
        was_begun = bool(marker) and not in_order
        # One that is too late will be refused, but with a marker the next resume would run it.
        if journal.is_new or was_begun or not record.is_out_of_place:
            journal.note(key, {"child": segment, "in_order": in_order})
        return was_begun

    def finish(self) -> None:
        """Check that every recorded child has come."""
        for segment, recorded in self._expected.items():
            if not self._keys.has_given(segment):
                why = f"it no longer calls {recorded['name']!r} with the recorded message"
                self._journal.raise_if_binding(self._parent, recorded, why)

    def forget(self, steps: Iterable[Result[Any]]) -> None:
        """Stop expecting these children: they cleaned up after something that may not recur."""
        for step in steps:
            if step.span.place[2] == UNPLANNED:
                self._journal.note(self._marker_key(step), {})
                if self._keys.has_tasks:
                    self._keys.tasks.forget(step)

    def _marker_key(self, step: Result[Any]) -> str:
        return f"{self._key}#{step.span.place[1]}"
