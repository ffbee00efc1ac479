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
import os
from collections.abc import Awaitable, Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from ..kernel.call import Call, run_agent
from ..layers.hooks import has_step_hooks, hooks_of
from ..layers.withholding import WITHHELD
from ..values.result import Result
from ..values.snapshot import fingerprint
from ..values.span import Span
from ..values.traits import Shape
from ..values.usage import NOTHING_SPENT, Usage
from ..values.withheld import TakenOut
from .checked_notes import has_checked_task
from .format.codec import is_plain
from .format.entries import HEADER, ROOT, Entry, load
from .format.shapes import shape_of
from .format.untyped import UntypedSeries
from .journal import Journal
from .loop_conversations import LoopConversations, is_in_user_code
from .record import CallRecord
from .seals import CANNOT_ENCODE, can_empty, noted, replace_message, replay, rows_of, seal_of
from .store import Row
from .unchecked import GAP, SEAL, UncheckedText, is_left, why_it_differs

# The hooks that are not shown a call's message, or not again once its steps are through with it.
_NEED_NO_MESSAGE = frozenset(
    {"before_call", "before_step", "before_cycle", "after_call", "after_step", "after_cycle"}
    | {"alter_message_after_call", "alter_message_after_cycle", "on_error"}
)
_ALTER_MESSAGE = ("alter_message_before_call", "alter_message_before_cycle")  # in that order
_OF_A_MODEL = ('"usage":[', '"skipped":[', '"turns":')


@dataclass(slots=True)
class _Start:
    """A step of a sequential flow, and the state of that flow when the step began."""

    span: Span
    key: str
    check: str | None  # the hash of the message that a replay will give it, if that is known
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
        self._is_partial = False  # whether that is only what is left of its output
        self._due: Callable[[], Awaitable[None]] | None = None  # once its hooks have seen a step
        call = record.call
        self._proceed = call.scope.handler or run_agent
        call.scope = call.scope.handled_by(self._run)

    @classmethod
    def join(
        cls, record: CallRecord, notes_round: Callable[[Call], Iterable[Entry]], step: Call
    ) -> None:
        """Join a sequence in mid-step, when the user's code in that step calls a guard.

        The flow's state at a step's start is known only if nothing has been said or spent since.
        """
        call = record.call
        journal = record.journal
        is_plain_sequence = record.span.shape is Shape.FLOW and call.interceptor is None
        if not is_plain_sequence or list(notes_round(step)) or step.usage != NOTHING_SPENT:
            return
        steps = [each for each in call.result.steps if each is not step.result] + [step.result]
        messages = [call.given, *(each.output for each in steps)]
        silent = list(takewhile(_is_silent, reversed(steps)))[::-1]
        if not silent or [each.span.place[2] for each in steps] != list(range(len(steps))):
            return
        self = record.sealed_steps = cls(record, notes_round)
        conversations = LoopConversations(record)
        for each in silent:
            key = f"{record.key}/{record.segment_at(each.span)}"
            given = messages[each.span.place[2]]
            # A step may have changed any other message in place.
            check = fingerprint(given, journal.redactions.rewrite) if type(given) is str else None
            self.starts.append(_Start(each.span, key, check, call.usage, conversations, []))
            self._results[key] = each

        async def seal() -> None:
            if step.done:
                await self._seal_through(self._start_of(step, key), step.result.output)

        self._due = seal
        journal.header["called_guards"] = True  # so that a replay looks for the seal
        journal.note(HEADER, journal.header)

    def _run(self, call: Call) -> Awaitable[Any]:
        if call.parent is not self._record.call:
            return self._proceed(call)
        if self._due is not None:
            return self._seal_and_run(call)
        is_step = call.span.is_work and call.span.place[2] >= 0
        return self._run_step(call) if is_step else self._proceed(call)

    async def _seal_and_run(self, call: Call) -> Any:
        due, self._due = self._due, None
        # A round that has ended is left to its loop's checkpoint.
        if due is not None and call.span.place[1] == self.starts[0].span.place[1]:
            await due()
        return await self._run(call)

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
            await self._take_up_seal(step, start)
        if self._skipped:
            if (name := self._skipped.pop(0)) != step.agent.name:
                journal.fail(journal.replay_error(step, f"its place held {name!r}"))
            journal.find_at_hand(key)  # the replay has now reached it
            if self._is_partial:
                step.span.note_unchecked(None)
            return None if self._skipped else self._output
        self.unsealed = 0
        output = await self._proceed(step)
        if self.unsealed or key in journal.above_marks:
            output = step.unwrap(output)
            seal = partial(self._seal_through, self._start_of(step, key), output)
            if "after_step" in hooks_of(record.call.interceptor):
                self._due = seal
            else:
                await seal()
        return output

    def _start_of(self, step: Call, key: str) -> _Start:
        record = self._record
        check = fingerprint(step.message, record.journal.redactions.rewrite)
        conversations = LoopConversations(record)
        return _Start(step.span, key, check, record.call.usage, conversations, deepcopy(self.notes))

    async def _take_up_seal(self, step: Call, start: _Start) -> None:
        journal = self._record.journal
        if (seal := await journal.find(f"{start.key}{SEAL}steps")) is None:
            return
        journal.advance_revision(seal)
        if seal["check"] not in (start.check, None):
            journal.raise_if_binding(step, seal, why_it_differs(seal))
            return
        self._skipped = list(seal["names"])
        self._is_partial = "partial" in seal
        self._output = await replay(self._record, seal, start.conversations, self.notes)

    async def _seal_through(self, end: _Start, output: Any) -> None:
        """Seal the steps up to one that has ended, unless its guards have seen to their text."""
        record = self._record
        key = end.key
        rows = await rows_of(record.journal, [key])
        marks = [load("", row.key, row.body) for row in rows if is_left(row.key, row.body)]
        marks = [mark for mark in marks if mark.get("reach", math.inf) > record.key.count("/")]
        is_made_here = any(record.key.startswith(mark.get("source", key)) for mark in marks)
        if marks and (sealing := await self.prepare(end, output, is_made_here=is_made_here)):
            if record.parent is None and self.frees_message(sealing):
                shown = next((mark["shown"] for mark in marks if "shown" in mark), None)
                await seal_makers(record, shown, is_shown=True, is_late=True)
            sealing.write(record)
            record.journal.note(f"{key}{GAP}step", {"after": next(iter(sealing.emptied), key)})

    def frees_message(self, sealing: _Sealing | None) -> bool:
        """Say whether the flow needs its message no more, with this seal or at its first step."""
        start = sealing.start if sealing else self.starts[-1]
        if start.span.place[2] != 0:
            return False
        if self._record.span.shape is Shape.LOOP:  # whose steps can read its draft and its task
            return start.span.place[1] == 1 and has_checked_task(self.notes[0])
        return True

    async def prepare(self, end: _Start, output: Any, *, is_made_here: bool) -> _Sealing | None:
        """Return the seal of as many steps as possible, up to the moment `end`.

        That is the start of the latest step, or its end. A replay gives `output` there.
        `is_made_here` says that any of those before the latest may have made a guard's message.
        """
        record = self._record
        journal = record.journal
        has_ended = end is not self.starts[-1]
        if has_step_hooks(record.call) and await record.has_awaited():
            return None  # a replay knows the agents that they awaited by their messages
        if journal.may_change(record, set() if has_ended else {end.key}):
            return None  # a resume may give the first a new message, and must repeat no later one
        makers = list(self._results)[:-1]
        keys = list(self._results) if has_ended else makers
        for start in self.starts if has_ended else self.starts[:-1]:
            sealed = keys[keys.index(start.key) :]
            steps = [self._results[key] for key in sealed]
            rows = await rows_of(journal, sealed)
            if not (all(step.completed for step in steps) and can_empty(record, rows)):
                continue
            try:
                has_spoken = start.usage != end.usage or has_a_model(rows)
                said = said_in(record, start.conversations, end.conversations) if has_spoken else []
                seal = seal_of(output, start.usage, end.usage, said, UntypedSeries())
            except CANNOT_ENCODE:
                continue
            seal |= noted(start.notes, end.notes) | {"names": [step.name for step in steps]}
            text = UncheckedText(journal.run_id, None, rows, makers if is_made_here else ())
            emptied = {row.key: new for row, new in text.emptied_rows().items()}
            return _Sealing(start, seal, emptied, text.copies())
        return None


def _is_silent(step: Result[Any]) -> bool:
    is_model = (each.span.shape is Shape.MODEL for _, each in step.walk())
    return step.usage == NOTHING_SPENT and not any(is_model)


def said_in(
    flow: CallRecord, start: LoopConversations, end: LoopConversations
) -> list[Entry] | None:
    """Return what some steps have changed in the conversations, if that can be told."""
    # Beneath user code, other tasks may write to the same conversations meanwhile. A guard with
    # output checks reads the models' results, to tell which of their turns it may keep.
    if is_in_user_code(flow.call) or WITHHELD.of(flow.call):
        return None
    return start.to_json(until=end)


def has_a_model(rows: list[Row]) -> bool:
    """Say whether any of these entries is of a model agent, or has spent or said anything."""
    calls = (load("", key, body) for _, key, body in rows if not {":", "#"} & set(key))
    if any(shape_of(each) is Shape.MODEL for each in calls):
        return True
    return any(field in row.body for row in rows for field in _OF_A_MODEL)


def note_gap(record: CallRecord, *, after: str) -> None:
    """Let no fork begin between that entry and now. A key that exists would keep its position."""
    record.journal.note(f"{record.key}{GAP}{os.urandom(4).hex()}", {"after": after})


async def seal_makers(
    guard: CallRecord, stand_in: Any, *, is_shown: bool, is_late: bool = False
) -> int:
    """Seal the steps that made a guard's message, and return the depth up to which that is done.

    A replay gives the guard the `stand_in`, which `is_shown` if it can stand for the run's message.
    With `is_late`, the guard is a flow that has shared its message out, and is ending.
    No `await` follows the first entry, so one write has them all, with the guard's own seal.
    """
    journal = guard.journal
    road: list[tuple[CallRecord, _Sealing | None]] = [(guard, None)]  # the innermost first
    is_spent = True  # whether the message of the last call on that road has no other use
    altered: dict[str, dict[str, Entry] | None] = {}  # by the keys of the calls on that road
    shared = None
    while is_spent:
        below = road[-1][0]
        altered[below.key] = await _altered_messages(below, None if is_late else stand_in)
        is_spent = altered[below.key] is not None
        if not is_spent or (flow := below.parent) is None:
            break
        steps = flow.sealed_steps
        if (shared := journal.sharing.get(flow.key)) is not None:
            break
        if "after_step" in hooks_of(flow.call.interceptor):
            is_spent = False
        elif steps is not None and steps.starts and steps.starts[-1].span is below.span:
            sealing = await steps.prepare(steps.starts[-1], stand_in, is_made_here=True)
            road.append((flow, sealing))
            if sealing is not None and is_late:
                sealing.seal["partial"] = True
            is_spent = steps.frees_message(sealing)
            is_spent &= not (is_late and flow.span.shape is Shape.LOOP)
        elif _only_wraps(flow, below):
            road.append((flow, None))
        else:
            is_spent = False

    check = ""  # the hash of what a replay will give the next call down, if that is new
    gap = None
    top = road[-1][0]
    shown = stand_in if is_shown or not any(sealing for _, sealing in road) else None
    if shared is not None:
        holds_text = TakenOut(guard.call.message, stand_in).is_in(top.call.message)
        gap = top.key if holds_text and shared.give(top, shown) else None
    elif is_spent and _can_replace_message(journal, shown, is_late=is_late):
        replace_message(journal, shown)
        gap = ROOT
    if gap is not None:
        check = fingerprint(shown, journal.redactions.rewrite)
    for record, sealing in reversed(road):
        if check and record.parent is not None:
            record.known_hash = check
        for key, entry in (altered.get(record.key) or {}).items():
            journal.empty({key: entry | {"check": check or entry["check"], "value": stand_in}})
            check = fingerprint(stand_in, journal.redactions.rewrite)
            gap = gap or record.key
        if check and record.sealed_steps is not None:
            record.sealed_steps.starts[0].check = check
        if sealing is not None:
            sealing.write(record)
            check = fingerprint(stand_in, journal.redactions.rewrite)
            gap = gap or sealing.start.key
    if gap is not None:
        note_gap(guard, after=gap)
    return top.key.count("/")


async def _altered_messages(record: CallRecord, stand_in: Any) -> dict[str, Entry] | None:
    """Return the entries of the hooks that altered a call's message, or `None` if it must stay."""
    hooks = hooks_of(record.call.interceptor)
    unknown = hooks.keys() - {*_NEED_NO_MESSAGE, *_ALTER_MESSAGE}
    if unknown or (hooks and await record.has_awaited()):
        return None
    entries = {}
    for name in _ALTER_MESSAGE:
        for number in range(1, len(hooks.get(name, ())) + 1):
            key = f"{record.key}:{name}-{number}"
            entry = entries[key] = await record.journal.peek(key) or {}
            # Only one text for another is sure to fit the hook's annotation.
            if "form" in entry or not type(entry.get("value")) is type(stand_in) is str:
                return None
            entry.pop("shared", None)  # the part of its value that was the old message
    return entries


def _can_replace_message(journal: Journal, shown: Any, *, is_late: bool) -> bool:
    header = journal.header
    if header["guards"] != "message" or "screens" not in header:
        return False
    return is_plain(shown) if is_late else not header["screens"]


def _only_wraps(flow: CallRecord, child: CallRecord) -> bool:
    """Say whether a flow hands its message to this child once, as a `Timeout` does."""
    call = flow.call
    return call.traits.wraps and not call.may_retry_steps and child.segment == "0.0"
