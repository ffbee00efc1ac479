"""The log of a call's children among tasks: who made each, and when it came and returned."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from ..kernel.call import Call
from .format.entries import Entry, load
from .history import began_in_an_old_format
from .lines import UNSEEN, Line, name_in

if TYPE_CHECKING:
    from .record import CallRecord

_WORTH_NOTING = 0.1  # seconds of a task's own code


class TaskLog:
    """The log of one root line, and of the tasks that it starts.

    Attributes:
        has_begun: Whether a task has made a child. Until then `order.py` is enough.
        has_been_read: Whether a resume has looked for it.
    """

    def __init__(self, record: CallRecord, label: str) -> None:
        self.has_begun = False
        self.has_been_read = False
        self._record = record
        self._journal = record.journal
        self._label = label
        self._series = f"tasks{label}"
        self._tick = 0  # counts comings and returns, through all the runs
        self._has_returned = False
        self._unreturned: dict[str, tuple[str, Entry]] = {}  # by segment, its key and its entry

    async def add(self, call: Call, line: Line, segment: str) -> str | None:
        """Record that a new child has come, and return the key of that entry."""
        if not self.has_begun:
            return None
        key = f"{self._record.key}#{self._record.keys.numbered(self._series)}"
        self._tick += 1
        entry: Entry = {
            "child": segment,
            "name": call.agent.name,
            "from": line.origin,
            "came": self._tick,
        }
        if recipient := line.group.removeprefix(name_in(segment)):
            entry["for"] = recipient
        if (seconds := monotonic() - line.since) >= _WORTH_NOTING:
            entry["after"] = round(seconds, 1)
        if line.job is not None and not line.has_called:
            entry["job"] = line.job.hash
        self._journal.note(key, entry)
        self._unreturned[segment] = key, entry
        if self._has_returned:  # it may use that result, which a kill must not leave unknown
            await self._journal.writer.flush()
        return key

    def note_return(self, segment: str) -> None:
        self._has_returned = True
        if (unreturned := self._unreturned.pop(segment, None)) and not self._record.has_ended:
            key, entry = unreturned
            self._tick += 1
            self._journal.note(key, entry | {"returned": self._tick})

    def forget(self, segment: str) -> None:
        self._unreturned.pop(segment, None)

    @property
    def position(self) -> tuple[str, int]:
        """Stays the same from resume to resume, until a new child has come."""
        return self._series, self._record.keys.counts.get(self._series, 0)

    async def read_on(self) -> list[Entry]:
        """Return the entries not yet read. A loop that resumes from a checkpoint moves on in it."""
        counts = self._record.keys.counts
        found: list[Entry] = []
        while True:
            number = counts.get(self._series, 0) + 1
            key = f"{self._record.key}#{self._series}-{number}"
            if (entry := await self._journal.find(key)) is None:
                return found
            counts[self._series] = number
            if not entry:  # it was a clean-up
                continue
            found.append(entry)
            self.has_begun = True
            self._tick = max(self._tick, entry["came"], entry.get("returned", 0))
            if "returned" not in entry:
                self._unreturned[entry["child"]] = key, entry

    async def read_earlier(self, call: Call) -> list[Entry]:
        """Return, once, entries for the children that only `order.py` has marked.

        Those are the ones from before the log began, or the tasks' children in an old format.
        """
        if self.has_been_read:
            return []
        self.has_been_read = True
        record = self._record
        is_old = not self.has_entries and began_in_an_old_format(record.call)
        # A flow's markers have its branches' children too.
        if not (self.has_entries or is_old) or self._label or not record.calls_agents:
            return []
        found: list[Entry] = []
        number = call.span.place[1]
        while body := await self._journal.look(key := f"{record.key}#{number}"):
            number += 1
            if not (marker := load(self._journal.run_id, key, body)):
                continue
            if is_old:
                if not marker["in_order"]:
                    found.append({"child": marker["child"], "from": UNSEEN})
            elif marker["in_order"]:
                found.append({"child": marker["child"], "from": ""})
            else:
                break
        return found

    @property
    def has_entries(self) -> bool:
        return self._tick > 0
