"""Filing a run's notices (see `core/journal/notices.py`) in the tables that others read."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..core.journal.format.entries import dump
from ..core.journal.notices import fields_of
from .copies import empty_copies
from .database import Connection, EventRow
from .encoding import checksum, escape
from .memories import link_memory
from .questions import close_question, forget_start, keep_only, note_start, open_question


class Notices(NamedTuple):
    """The notices of one batch. Events are apart, because nearly every batch has some."""

    events: list[EventRow]
    others: list[tuple[str, str]]

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]]) -> Notices:
        notices = cls([], [])
        for key, body in pairs:
            kind, *fields = fields_of(key)
            if kind == "events":
                last, spent = fields
                row = EventRow(last, body, checksum(last, body), spent and dump(spent))
                notices.events.append(row)
            else:
                notices.others.append((key, body))
        return notices

    def file_others(self, db: Connection, run: int) -> None:
        for key, body in self.others:
            kind, *fields = fields_of(key)
            _FILERS[kind](db, run, body, *fields)


_FILERS: dict[str, Callable[..., object]] = {
    "asked": lambda db, run, body, *fields: open_question(db, run, body, *fields, again=False),
    "reopened": lambda db, run, body, *fields: open_question(db, run, body, *fields, again=True),
    "started": note_start,
    "ended": lambda db, run, _, key: forget_start(db, run, key),
    "closed": lambda db, run, _, *fields: close_question(db, run, *fields),
    "waiting": lambda db, run, _, ids: keep_only(db, run, ids),
    "inside": lambda db, run, _, outer: db.execute(
        "UPDATE loopwright_runs SET inside = ? WHERE number = ?", (escape(outer), run)
    ),
    "memory": lambda db, run, _, memory_id: link_memory(db, run, memory_id),
    "emptied": lambda db, run, body, *_: empty_copies(db, run, body),
}
