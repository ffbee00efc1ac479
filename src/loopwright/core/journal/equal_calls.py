"""Choosing among the recorded children that have one name and message.

Ann's and Bob's equal calls differ in their contexts, and neither may have the other's result. But a
context may also hold a request id, which differs in every process and means nothing. So a field of
it counts if two equal calls of one process have differed in it. Any other counts only until a call
has waited in vain for the recorded value to turn up: that field changes with the process.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from .format.entries import Entry
from .lines import Line, without_names
from .recipients import Marks
from .task_watch import TaskWatch


def differing(one: Marks, other: Marks) -> set[str]:
    return {field for field, _ in one ^ other}


def marks_in(marker: Entry) -> Marks:
    return frozenset(marker.get("for", {}).items())


class EqualCalls:
    """The calls of one root line and its tasks that agree in their name and their message.

    Attributes:
        telling: The fields in which two of them have differed within one process.
        changing: Those that have changed with the process. All calls of the agent share this set.
        disregarded: The recorded values that a call lacked, and was given the child all the same.
    """

    def __init__(self, unclaimed: set[str], changing: set[str]) -> None:
        self.telling: set[str] = set()
        self.changing = changing
        self.disregarded: set[tuple[str, str]] = set()
        self.markers: dict[str, Entry] = {}  # by segment
        self._unclaimed = unclaimed
        self._first: Marks | None = None  # of this process
        # Of segments by their marks and their origin, since a search would take quadratic time.
        self._indexes: dict[object, dict[tuple[Marks, str | None], list[str]]] = {}

    def add_recorded(self, segment: str, marker: Entry) -> None:
        self.markers[segment] = marker
        self.telling.update(marker.get("apart", ()))

    def note_call(self, marks: Marks) -> None:
        if self._first is None:
            self._first = marks
        elif marks != self._first:
            self.telling |= differing(self._first, marks)

    def matching(self, marks: Marks, origin: str | None = None) -> Iterator[str]:
        """Yield the unclaimed segments that were for the same recipient."""
        return self._look_up(self._lasting, marks, origin)

    def resembling(self, marks: Marks, origin: str | None = None) -> Iterator[str]:
        """Yield those that were, if more fields turn out to change with the process."""
        return self._look_up(self._telling, marks, origin)

    def _lasting(self, marks: Marks) -> Marks:
        ignored = self.changing - self.telling
        return frozenset(mark for mark in marks if mark[0] not in ignored)

    def _telling(self, marks: Marks) -> Marks:
        return frozenset(mark for mark in marks if mark[0] in self.telling)

    def _look_up(
        self, part_of: Callable[[Marks], Marks], marks: Marks, origin: str | None
    ) -> Iterator[str]:
        # These only grow, so their sizes show when an index is out of date.
        version = part_of.__name__, len(self.markers), len(self.telling), len(self.changing)
        if (index := self._indexes.get(version)) is None:
            index = self._indexes[version] = {}
            for segment, marker in self.markers.items():
                part = part_of(marks_in(marker))
                index.setdefault((part, None), []).append(segment)
                index.setdefault((part, marker["from"]), []).append(segment)
        segments = index.get((part_of(marks), origin), [])
        while segments and segments[0] not in self._unclaimed:
            del segments[0]
        yield from (each for each in segments if each in self._unclaimed)

    def claim(self, segment: str, marks: Marks) -> None:
        self._unclaimed.remove(segment)
        self.disregarded |= marks_in(self.markers[segment]) - marks


@dataclass(slots=True)
class Claim:
    """One call's search for its recorded child.

    A child is only reserved for the line that made it, since a pool may hand its jobs to other
    workers next time. Another that makes an equal call waits to see. If the first comes for it, the
    two are different calls. If the first does something else, or nothing for long, the child goes
    to the other.

    Attributes:
        segment: The child, once it is settled. It is empty if the call is a new one.
    """

    line: Line
    name: str
    marks: Marks
    equals: EqualCalls
    seen: set[Marks]  # those of all the calls of this process so far
    watch: TaskWatch
    segment: str | None = None

    def settle(self, *, is_due: bool = False) -> bool:
        """Choose the child, unless it is too early to tell and the wait is not over."""
        segment = self._choose(is_due)
        if segment:
            self.equals.claim(segment, self.marks)
        self.segment = segment
        return segment is not None

    def may_take_anothers(self, others: Iterable[Claim]) -> bool:
        """Say whether it may be Bob's call in the worker that served Ann, who is yet to come.

        A value that another task's call has too, such as a request id, is not Bob's own.
        """
        segment = self._with_old_context()
        if segment is None or self.equals.telling:
            return False
        changed = self.marks - marks_in(self.equals.markers[segment])
        is_shared = any(each is not self and changed <= each.marks for each in others)
        return not is_shared and self.watch.has_worker_on_its_way()

    def accept_another_context(self, *, trusts_origins: bool) -> None:
        """Conclude, after a wait, that the recorded context has changed with the process."""
        segment = self._with_old_context(self.line.origin) or self._with_old_context()
        if segment is None or self.has_a_match:
            return
        # Ann may be waiting for the very lock that Bob holds, unless a field shows this to be Ann.
        may_be_anothers = trusts_origins and self.watch.may_yet_call(self._from(segment))
        if self.equals.telling or not may_be_anothers:
            self.equals.changing |= differing(marks_in(self.equals.markers[segment]), self.marks)

    @property
    def origin_of_match(self) -> str | None:
        """That of the first unclaimed child which was for the same recipient."""
        segment = next(self.equals.matching(self.marks), None)
        return segment and self._from(segment)

    @property
    def has_a_match(self) -> bool:
        return self.origin_of_match is not None

    @property
    def has_another_context(self) -> bool:
        """Whether its own line made this call before, but with what may be an old context."""
        return bool(self._with_old_context(self.line.origin))

    @property
    def has_changed_hands(self) -> bool:
        recorded = self.equals.markers.get(self.segment or "")
        return recorded is not None and recorded["from"] != self.line.origin

    def marker(self) -> Entry:
        marker: Entry = {"from": self.line.origin}
        if self.marks:
            marker["for"] = dict(sorted(self.marks))
        if self.equals.telling:
            marker["apart"] = sorted(self.equals.telling)
        return marker

    def _choose(self, is_due: bool) -> str | None:
        equals = self.equals
        if not equals.markers:
            return ""
        if own := next(equals.matching(self.marks, self.line.origin), None):
            return own
        if (first := next(equals.matching(self.marks), None)) is None:
            return None if self._with_old_context() and not is_due else ""
        if is_due:  # a function that was renamed still starts its tasks in the same order
            mine = without_names(self.line.origin)
            others = equals.matching(self.marks)
            return next((each for each in others if without_names(self._from(each)) == mine), first)
        return first if self.watch.is_given_up(self._from(first), self.name) else None

    def _with_old_context(self, origin: str | None = None) -> str | None:
        """Return a child that would be this call's, but for a context that nobody has had yet."""
        segment = next(self.equals.resembling(self.marks, origin), None)
        if segment is None or marks_in(self.equals.markers[segment]) in self.seen:
            return None
        return segment

    def _from(self, segment: str) -> str:
        return str(self.equals.markers[segment]["from"])
