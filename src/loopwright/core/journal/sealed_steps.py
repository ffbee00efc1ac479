"""Sealing the finished steps of a sequence or a cycle, so that a run waits with no unchecked text.

The problem is that the steps which made a guard's message have stored it, and that a replay runs
over them to get to where the run waits. But such a flow hands each output to its next step alone.
So all that is needed of its steps so far is the next one's message, and what they said and spent. A
seal records that, their entries are emptied in the same write, and a replay skips them.

That is done at two moments. When a step has ended in which a guard has left text, the seal gives
that step's output. When the checks of a guard have ended, and its message went nowhere else, the
seal gives the checked message: the guard's own seal then replays, so no step can tell. A `Retry`
or a user's code in between might hand the message on again, and so it stays until they have ended.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from ..kernel.call import Call, run_agent
from ..layers.hooks import hooks_of
from ..values.result import Result
from ..values.snapshot import fingerprint
from ..values.traits import Shape
from ..values.usage import Usage
from .checked_notes import has_checked_task
from .format.entries import ROOT, Entry, load
from .format.shapes import shape_of
from .format.untyped import UntypedSeries
from .loop_conversations import LoopConversations, is_in_user_code
from .record import CallRecord
from .seals import CANNOT_ENCODE, can_empty, noted, replace_message, replay, rows_of, seal_of
from .store import Row
from .unchecked import GAP, SEAL, UncheckedText, is_left, why_it_differs


@dataclass(slots=True)
class _Start:
    """A step of a sequential flow, and the state of that flow when the step began."""

    step: Call
    key: str
    check: str  # the hash of the message that a replay will give it
    usage: Usage
    conversations: LoopConversations
    notes: list[Entry]


@dataclass(slots=True)
class _Sealing:
    """The seal of the steps from `start` on, and what replaces their entries."""

    start: _Start
    seal: Entry
    emptied: dict[str, Entry]
    copies: Entry

    def write(self, record: CallRecord) -> None:
        journal = record.journal
        journal.empty(self.emptied, self.copies)
        journal.note(f"{self.start.key}{SEAL}steps", self.seal | {"check": self.start.check})
        record.forget_outputs()


class SealedSteps:
    """The layer round a sequential flow's steps. `notes_round` gives its loops' notes."""

    def __init__(self, record: CallRecord, notes_round: Callable[[Call], Iterable[Entry]]) -> None:
        self.unsealed = 0  # how many guards in its latest step may have left text
        self.starts: list[_Start] = []  # of the steps of its latest round
        self.notes: list[Entry] = []  # of the loops round them
        self._record = record
        self._notes_round = notes_round
        self._results: dict[str, Result[Any]] = {}  # by key, also of those that were skipped
        self._skipped: list[str] = []  # the names of the sealed steps that the replay has ahead
        self._output: Any = None  # of the last of those
        call = record.call
        self._proceed = call.scope.handler or run_agent
        call.scope = call.scope.handled_by(self._run)

    def _run(self, call: Call) -> Awaitable[Any]:
        is_step = call.parent is self._record.call and call.span.is_work
        return self._run_step(call) if is_step and call.span.place[2] >= 0 else self._proceed(call)

    async def _run_step(self, step: Call) -> Any:
        record = self._record
        journal = record.journal
        if step.span.place[2] == 0:
            self.starts = []
            self._results = {}
            self.notes = list(self._notes_round(step))
        key = f"{record.key}/{record.segment_at(step.span)}"
        self._results[key] = step.result
        if not self._skipped:
            self.starts.append(start := self._start_of(step, key))
            await self._take_up_seal(start)
        if self._skipped:
            if (name := self._skipped.pop(0)) != step.agent.name:
                journal.fail(journal.replay_error(step, f"its place held {name!r}"))
            journal.find_at_hand(key)  # the replay has now reached it
            return None if self._skipped else self._output
        self.unsealed = 0
        output = await self._proceed(step)
        if self.unsealed or key in journal.above_marks:
            output = step.unwrap(output)
            await self._seal_through(step, key, output)
        return output

    def _start_of(self, step: Call, key: str) -> _Start:
        record = self._record
        check = fingerprint(step.message, record.journal.redactions.rewrite)
        conversations = LoopConversations(record)
        return _Start(step, key, check, record.call.usage, conversations, deepcopy(self.notes))

    async def _take_up_seal(self, start: _Start) -> None:
        journal = self._record.journal
        if (seal := await journal.find(f"{start.key}{SEAL}steps")) is None:
            return
        journal.advance_revision(seal)
        if seal["check"] != start.check:
            journal.raise_if_binding(start.step, seal, why_it_differs(seal))
            return
        self._skipped = list(seal["names"])
        self._output = await replay(self._record, seal, start.conversations, self.notes)

    async def _seal_through(self, step: Call, key: str, output: Any) -> None:
        """Seal the steps up to one that has ended, unless its guards have seen to their text."""
        record = self._record
        rows = await rows_of(record.journal, [key])
        marks = [load("", row.key, row.body) for row in rows if is_left(row.key, row.body)]
        marks = [mark for mark in marks if mark.get("reach", math.inf) > record.key.count("/")]
        is_made_here = any(record.key.startswith(mark.get("source", key)) for mark in marks)
        end = self._start_of(step, key)
        if marks and (sealing := await self.prepare(end, output, is_made_here=is_made_here)):
            sealing.write(record)
            record.journal.note(f"{key}{GAP}step", {"after": next(iter(sealing.emptied), key)})

    async def prepare(self, end: _Start, output: Any, *, is_made_here: bool) -> _Sealing | None:
        """Return the seal of as many steps as possible, up to the moment `end`.

        That is the start of the latest step, or its end. A replay gives `output` there.
        `is_made_here` says that any of those before the latest may have made a guard's message.
        """
        record = self._record
        journal = record.journal
        if hooks_of(record.call.interceptor).keys() & {"before_step", "after_step"}:
            return None  # a replay must show them each message and output again
        if journal.may_reopen:
            return None  # a resume may give the first a new message, and must repeat no later one
        makers = list(self._results)[:-1]
        has_ended = end is not self.starts[-1]
        keys = list(self._results) if has_ended else makers
        for start in self.starts if has_ended else self.starts[:-1]:
            sealed = keys[keys.index(start.key) :]
            steps = [self._results[key] for key in sealed]
            rows = await rows_of(journal, sealed)
            if not (all(step.completed for step in steps) and can_empty(record, rows)):
                continue
            try:
                said = self._said(start, end, rows)
                seal = seal_of(output, start.usage, end.usage, said, UntypedSeries())
            except CANNOT_ENCODE:
                continue
            seal |= noted(start.notes, end.notes) | {"names": [step.name for step in steps]}
            text = UncheckedText(journal.run_id, None, rows, makers if is_made_here else ())
            emptied = {row.key: new for row, new in text.emptied_rows().items()}
            return _Sealing(start, seal, emptied, text.copies())
        return None

    def _said(self, start: _Start, end: _Start, rows: list[Row]) -> list[Entry] | None:
        """Return what some steps have changed in the conversations, if that can be told."""
        calls = (load("", key, body) for _, key, body in rows if not {":", "#"} & set(key))
        if start.usage == end.usage and all(shape_of(each) is not Shape.MODEL for each in calls):
            return []
        # Beneath user code, other tasks may write to the same conversations meanwhile.
        if is_in_user_code(self._record.call):
            return None
        return start.conversations.to_json(until=end.conversations)


async def seal_makers(guard: CallRecord, stand_in: Any, *, is_shown: bool) -> int:
    """Seal the steps that made a guard's message, and return the depth up to which that is done.

    A replay gives the guard the `stand_in`, which `is_shown` if it can stand for the run's message.
    No `await` follows the first entry, so one write has them all, with the guard's own seal.
    """
    journal = guard.journal
    road: list[tuple[CallRecord, _Sealing | None]] = [(guard, None)]  # the innermost first
    is_spent = True  # whether the message of the last call on that road has no other use
    while is_spent and (flow := (below := road[-1][0]).parent) is not None:
        steps = flow.sealed_steps
        if below.call.interceptor is not None:  # its hooks are given the message too
            is_spent = False
        elif steps is not None and steps.starts and steps.starts[-1].step is below.call:
            sealing = await steps.prepare(steps.starts[-1], stand_in, is_made_here=True)
            road.append((flow, sealing))
            is_spent = (sealing.start if sealing else steps.starts[-1]) is steps.starts[0]
            if flow.span.shape is Shape.LOOP:  # whose steps can read its draft and its task
                is_spent &= below.span.place[1] == 1 and has_checked_task(steps.notes[0])
        elif _only_wraps(flow, below):
            road.append((flow, None))
        else:
            is_spent = False

    check = ""  # the hash of what a replay will give the next call down, if that is new
    gap = None
    if is_spent and journal.header["guards"] == "message" and journal.header.get("screens") == "":
        shown = stand_in if is_shown or not any(sealing for _, sealing in road) else None
        replace_message(journal, shown)
        check = fingerprint(shown, journal.redactions.rewrite)
        gap = ROOT
    for record, sealing in reversed(road):
        if check and record.parent is not None:
            record.known_hash = check
        if check and record.sealed_steps is not None:
            record.sealed_steps.starts[0].check = check
        if sealing is not None:
            sealing.write(record)
            check = fingerprint(stand_in, journal.redactions.rewrite)
            gap = gap or sealing.start.key
    if gap is not None:
        journal.note(f"{guard.key}{GAP}input", {"after": gap})
    return road[-1][0].key.count("/")


def _only_wraps(flow: CallRecord, child: CallRecord) -> bool:
    """Say whether a flow hands its message to this child once, as a `Timeout` does."""
    call = flow.call
    return call.traits.wraps and not call.may_retry_steps and child.segment == "0.0"
