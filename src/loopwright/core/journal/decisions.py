"""Recording an outcome that depends on timing, which a replay could not work out again."""

from __future__ import annotations

from typing import Any, Self

from ..kernel.call import Call
from ..kernel.protocols import Decision
from ..values.errors import RUN_ERRORS, BudgetExceeded, holder_depth
from ..values.usage import NOTHING_SPENT, Usage
from .failures import link_entry
from .format.entries import Entry, usage_of, usage_to_json
from .record import CallRecord
from .replay import Action, Case, decide


def refusal_fields(call: Call, error: Exception | None) -> Entry:
    """Return what a later run needs to tell whether the budget that refused has been raised."""
    if isinstance(error, BudgetExceeded) and holder_depth(error) <= call.depth:
        return {"refusal": [error.resource, error.limit, call.depth - holder_depth(error)]}
    return {}


class RecordedDecision(Decision):
    def __init__(self, record: CallRecord, key: str) -> None:
        self._record = record
        self._key = key

    @classmethod
    async def look_up(cls, record: CallRecord, key: str) -> Self:
        self = cls(record, key)
        journal = record.journal
        check = record.given_hash  # now, before a step can change the message in place
        if (entry := await journal.find(self._key)) is None:
            return self
        journal.advance_revision(entry)
        action = decide(Case(record, entry, check))
        if action is Action.REFUSE_CHANGED:
            journal.raise_if_binding(record.call, entry, "it was given another message")
        elif action is Action.REOPEN:
            journal.reopen(self._key, entry)
        elif action is not Action.RUN:
            self.made = entry
        return self

    async def record(self, error: Exception | None, cut: Usage, /, **fields: Any) -> None:
        if not isinstance(error, RUN_ERRORS):
            self._note(error, cut, fields)
            await self._record.journal.writer.flush()

    def record_soon(self, error: Exception, cut: Usage) -> None:
        self._note(error, cut, {})
        self._record.journal.writer.hurry()

    def revise(self, **fields: Any) -> None:
        self._note(None, NOTHING_SPENT, fields)

    def _note(self, error: Exception | None, cut: Usage, fields: Entry) -> None:
        record = self._record
        state = "done" if error is None else "failed"
        entry = {"state": state, "check": record.given_hash, "skipped": usage_to_json(cut)}
        entry |= fields or refusal_fields(record.call, error)
        record.announce()
        if error is not None:
            link_entry(record.journal, error, self._key, entry)
        record.journal.note(self._key, entry)

    def replay(self, error: Exception | None) -> None:
        assert self.made is not None
        self._record.count(usage_of(self.made, "skipped"))
        if error is not None:
            self._record.skips_code = True
            link_entry(self._record.journal, error, self._key, self.made)

    def withdraw(self) -> None:
        assert self.made is not None
        self._record.journal.note(self._key, {**self.made, "state": "open"})
