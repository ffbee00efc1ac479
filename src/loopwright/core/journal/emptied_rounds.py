"""Emptying what guards have left in a loop's rounds, as a checkpoint comes to stand for those.

A run without end never comes to the sweep in `seals.py`. But no resume reads the rounds behind a
checkpoint, so a loop saves itself after each round that holds unchecked text, and empties that in
the same write. `unchecked.py` says which entries may hold it. Here they are narrowed to the rounds
in which the text was about, so that the others stay readable.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from ..kernel.once import is_in_series, is_shared_outside, without_message
from ..layers.inbox import INBOX
from ..values.traits import Shape
from .format.entries import OUTCOME, Entry, load, round_of
from .reader import each_page
from .record import CallRecord
from .store import Row
from .unchecked import SENT, UncheckedText, is_left

FIRST_PART = re.compile("[^/:#]*")
_WORK_SO_FAR = ("output", "preview")  # of an interrupted call


class Found(NamedTuple):
    """What is to replace some entries, and the first position that can then not be replayed."""

    entries: dict[str, Entry]
    first: int
    copies: Entry


class RoundsText:
    """The unchecked text in the rounds of one loop.

    Attributes:
        unsealed: How many guards in its rounds may have left some, since it last looked.
        carried: What its latest round was handed and, if that is known, the round before.
        has_had_any: Whether it has found some, which the loops round it must then look for too.
    """

    def __init__(self, record: CallRecord) -> None:
        self.unsealed = 0
        self.carried: tuple[object, ...] = ()
        self.has_had_any = False
        self._record = record
        self._journal = record.journal
        # Where to read from for the rounds since the checkpoint before the latest, and for all
        # those that were never swept as a whole.
        self._recent = 0
        self._unswept = 0
        record.journal.loops[record.key] = self  # for the guards beneath it
        record.call.on_end += (lambda _: record.journal.loops.pop(record.key, None),)

    def to_json(self) -> list[int]:
        return [self.has_had_any, self._recent, self._unswept]

    def restore(self, saved: list[int]) -> None:
        has_had_any, self._recent, self._unswept = saved
        self.has_had_any = bool(has_had_any)

    def move_on(self, since: int) -> None:
        """Note that a checkpoint has taken the place of the one that ended at this position."""
        self._recent = since
        self._unswept = min(self._unswept, since)

    async def find(self, since: int, covers: Callable[[Row], bool | None]) -> Found | None:
        """Return what the guards after the position `since` have left, if any has left text."""
        run_id = self._journal.run_id
        if not since:  # as in a fork, which numbers its entries anew
            self._recent = self._unswept = 0
        rows = await self._read(self._recent, covers)
        marks = [row for row in rows if row.position > since and is_left(row.key, row.body)]
        if not marks:
            return None
        self.has_had_any = True
        ages = [_age(load(run_id, row.key, row.body)) for row in marks]
        if None in ages:
            rows = await self._read(self._unswept, covers)
            self._unswept = since
        else:
            first_round = self._round_at(rows, marks[0]) - max(age or 0 for age in ages)
            rows = self._from_round(rows, first_round)
        rows = self._without_later_steps(rows, marks[-1])
        text = UncheckedText(run_id, None, rows)
        emptied = text.emptied_rows()
        first = min(row.position for row in (*emptied, marks[0]))
        entries = {row.key: blank | self._claim_of(row) for row, blank in emptied.items()}
        return Found(entries, first, text.copies())

    def _claim_of(self, row: Row) -> Entry:
        """Return what must stay of an entry, lest another attempt at the loop repeat its start."""
        if not is_shared_outside(self._record.call, row.body):
            return {}
        claim = load(self._journal.run_id, row.key, row.body).get("claim")
        return {"claim": without_message(claim, row.key)} if claim else {}

    async def _read(self, after: int, covers: Callable[[Row], bool | None]) -> list[Row]:
        store = self._journal.store
        run_id = self._journal.run_id
        if not after and (own := await store.find(run_id, self._record.key)):
            after = own.position
        rows: list[Row] = []
        await each_page(store, run_id, lambda page: rows.extend(filter(covers, page)), after=after)
        return rows

    def _step_of(self, row: Row) -> str:
        """Return the segment of the flow's child, or the tag of its effect, that a row is of."""
        return FIRST_PART.match(row.key, len(self._record.key) + 1)[0]  # type: ignore[index]

    def _round_of(self, row: Row) -> int:
        """Return a row's round, or 0 for that of a hook or the like, which has no place."""
        return round_of(self._step_of(row))[1]

    def _round_at(self, rows: list[Row], mark: Row) -> int:
        return max(self._round_of(row) for row in rows if row.position <= mark.position)

    def _from_round(self, rows: list[Row], number: int) -> list[Row]:
        """Return the rows after the last step of the round before this one."""
        earlier = (row.position for row in rows if 0 < self._round_of(row) < number)
        start = max(earlier, default=0)
        return [row for row in rows if row.position > start]

    def _without_later_steps(self, rows: list[Row], mark: Row) -> list[Row]:
        """In a sequence of steps, those after the last guard were given only what it passed."""
        record = self._record
        is_sequential = record.span.shape is Shape.LOOP and record.call.traits.fixed_parts
        if not (is_sequential and self._round_of(mark)):
            return rows
        step = self._step_of(mark)
        end = max(row.position for row in rows if self._step_of(row) == step)
        return [row for row in rows if row.position <= end]

    async def find_reports(self) -> dict[str, Entry]:
        """Return what replaces an earlier owner's reports of the work so far, which is past."""
        journal = self._journal
        reports = {}
        outcome = None if journal.is_new else await journal.peek(OUTCOME)
        if outcome is not None and outcome["output"] is not None:
            kept = outcome.keys() - {"history", "feedback"}
            reports[OUTCOME] = {name: outcome[name] for name in kept} | {"output": None}
        record: CallRecord | None = self._record
        while record is not None:
            entry = record.entry or {}
            if entry.get("state") == "open" and not entry.keys().isdisjoint(_WORK_SO_FAR):
                record.entry = {name: entry[name] for name in entry if name not in _WORK_SO_FAR}
                reports[record.key] = record.entry
            record = record.parent
        return reports

    def replace_sent_messages(self) -> None:
        """Keep the messages that these rounds were sent only as the checks have left them."""
        call = self._record.call
        inbox = INBOX.of(call)
        root_depth = call.depth - self._record.key.count("/")
        # Another attempt may replay its own take of them, and an inner run is sent them again.
        if inbox is not None and inbox.depth == root_depth and not is_in_series(call):
            inbox.keep_only_checked(self._record.key)


def _age(mark: Entry) -> int | None:
    """Return how many rounds before its guard's the text was made, if that is known."""
    age: int | None = 0 if mark.get("source", SENT) == SENT else mark.get("age")
    return age
