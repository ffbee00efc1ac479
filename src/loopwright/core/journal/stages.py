"""The rows of a batch, an evaluation or a tuning that is itself a step of a stored run.

Such a job is one or more *stages*: calls whose children are rows and scorers. The invariant is that
a resume replays each stage as it went. What serves other awaited children is not enough for that:

- Rows are dealt to tasks by timing, so no task tells them apart. Their keys come from their names.
- A row's `usage` counts replies that nobody paid for, and a resume may skip the row or find it in
  another store. So the budgets round the rows go by the stage's own entries, one for each payment.
- A resume finds those budgets lowered by later stages. So a stage keeps how they stood at its end.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..kernel.call import Call
from ..layers.budget import METERS, Amounts
from ..values.snapshot import fingerprint
from ..values.usage import Usage
from .format.entries import PAID, Entry, usage_to_json
from .history import began_in_an_old_format
from .keys import NAMED_CHILD
from .record import STAGE, CallRecord, record_of


class Standing(NamedTuple):
    """How a job stood when a stage ended."""

    left: Amounts  # in the tightest of its budgets
    has_paid: bool
    seconds: float  # since it began


class Stage:
    """One stage's part of the journal. `job` is the key of the job's first stage."""

    def __init__(self, record: CallRecord, previous: Stage | None, seconds: float | None) -> None:
        self.record = record
        self.job: str = record.key if previous is None else previous.job
        self._recorded: Standing | None = None  # by an earlier run, under the same limits
        self.has_other_limits = False
        self._journal = record.journal
        self._outer = STAGE.of(record.call)
        # Taken now, before a cap joins them.
        self._meters = METERS.of(record.call)
        budgets = [meter.budget for meter in self._meters]
        limits = [[each.requests, each.tokens, each.usd, each.account] for each in budgets]
        self._limits = fingerprint(limits)[:16]
        self._seconds = seconds  # of the job's own budget
        self._earlier: Entry = {}

    @classmethod
    async def open(cls, call: Call, previous: Stage | None, seconds: float | None) -> Stage | None:
        """Return the stage that this call is, unless it is in no stored run or in an old one."""
        if (record := record_of(call)) is None or began_in_an_old_format(call):
            return None
        self = cls(record, previous, seconds)
        if previous is None:
            record.charge_outer_runs(self.paid_earlier)
        STAGE.set(call, record)
        entry = self._earlier = await record.journal.find(f"{record.key}#stage") or {}
        self.has_other_limits = entry.get("limits", self._limits) != self._limits
        if entry and not self.has_other_limits:
            left = Amounts(*(math.inf if each is None else each for each in entry["left"]))
            self._recorded = Standing(left, entry["paid"], entry["seconds"])
        return self

    @property
    def paid_earlier(self) -> Usage:
        """What earlier runs paid for the whole job."""
        return self._journal.spent_under(self.job)

    @property
    def has_refused_rows(self) -> bool:
        """Whether an earlier run ended it with rows that a budget had not let start."""
        return bool(self._earlier.get("refused"))

    @property
    def was_late(self) -> bool:
        """Whether the job's seconds ran out in it, and have not been raised since."""
        return self._seconds is not None and self._seconds <= (self._earlier.get("late") or 0)

    async def has_begun(self, name: str) -> bool:
        """Say whether an earlier run began the child with this name."""
        return await self._journal.look(f"{self.record.key}/{_segment(name)}") is not None

    async def has_finished(self, name: str) -> bool:
        entry = await self._journal.peek(f"{self.record.key}/{_segment(name)}")
        return entry is not None and entry["state"] not in ("begun", "started", "open")

    def reopen(self) -> None:
        """Let it do work that it ended without, and let what follows differ from the journal."""
        if self.record.has_ended:
            self._journal.revise()

    def note_paid(self, usage: Usage) -> None:
        key = self.record.key
        entry = {"usage": usage_to_json(usage)} | self.record.holders(self._outer)
        entry["budgets"] = sorted({self.job, key, *entry.get("budgets", ())})
        self._journal.note(f"{key}{PAID}{os.urandom(8).hex()}", entry)
        self._journal.writer.hurry()  # a row with a store of its own would not flush this one

    def close(
        self, *, has_paid: bool, seconds: float, has_refused: bool, is_late: bool
    ) -> Standing:
        """Return how the job stands, or stood when a stage that was only replayed first ended."""
        is_replay = self.record.has_ended or self.was_late
        if is_replay and self._recorded is not None:
            return self._recorded
        lefts = [Amounts(math.inf, math.inf, math.inf), *(meter.left for meter in self._meters)]
        left = Amounts(*map(min, zip(*lefts, strict=True)))
        entry = {
            "limits": self._limits,
            "left": [None if math.isinf(each) else each for each in left],
            "paid": has_paid,
            "seconds": round(seconds, 6),
            "refused": has_refused,
            "late": self._seconds if is_late else None,
        }
        if not is_replay:
            self._journal.note(f"{self.record.key}#stage", entry)
        return Standing(left, has_paid, seconds)


@contextmanager
def naming(parent: Call | None, agent: Any, name: str) -> Iterator[None]:
    """Key the block's call of `agent` by a name, which no other child of `parent` has."""
    token = NAMED_CHILD.set((parent, agent, _segment(name)))
    try:
        yield
    finally:
        NAMED_CHILD.reset(token)


def _segment(name: str) -> str:
    return f"{fingerprint(['named', name])[:16]}-1"
