"""Letting go of a guard's message in a flow that shares its values out, such as a map or a graph.

A sequence is sealed the moment that a guard's checks end, since nothing else reads that message.
Here other steps may, so the rule is that a value stays until every step that reads it is *spent*,
and needs nothing from its flow. A step gets a seal that makes it so in one of two ways:

- Its guard gives it a stand-in, which a replay hands it in place of the flow's message.
- It has finished, and a replay skips it. That keeps only its output, so no model may be in it.

When the flow ends, fails or waits, what is left of its message is a stand-in in its turn, and the
steps that made that are sealed as for a guard. Doing so after each item would take quadratic time.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Set
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import anyio

from ..kernel.call import Call, run_agent
from ..layers.withholding import hide_sources
from ..values.errors import StoreError
from ..values.snapshot import fingerprint
from ..values.span import Place
from ..values.traits import Shape
from ..values.withheld import TakenOut
from .checked_notes import restore_notes
from .format.codec import Unstorable
from .format.entries import Entry, dump
from .format.untyped import UntypedSeries
from .record import CallRecord
from .sealed_steps import has_a_model, note_gap, seal_makers
from .seals import CANNOT_ENCODE, can_empty, noted, rows_in, rows_of
from .store import Row
from .unchecked import SEAL, UncheckedText

_GIVEN = f"{SEAL}given"
_STATE = f"{SEAL}shared"
_PATIENCE = 5.0  # seconds for which a run that fails or pauses waits for its store to do this


@dataclass(slots=True)
class Step:
    """One of the flow's steps, which has begun."""

    call: Call
    key: str
    check: str  # the hash of the message that its flow handed it
    output_hash: str = ""  # once it has finished
    changes: Entry = field(default_factory=dict)  # that it has then made to its loops' notes


class SharedMessage:
    """The layer round such a flow's steps.

    `rest` gives what is needed of the flow's message, once the steps at some places are spent.
    `notes` are those of the loops round it.

    Attributes:
        spent: The places of the steps that are.
        state: The flow's own entry, which says whether its message `is_cut`.
    """

    def __init__(
        self, record: CallRecord, rest: Callable[[Set[Place]], Any], notes: list[Entry]
    ) -> None:
        self.record = record
        self.spent: set[Place] = set()
        self.state: Entry = {}
        self._rest = rest
        # A map's items may be countless, and skipping a candidate would lose its contest's notes.
        self._may_skip = record.span.shape not in (Shape.MAP, Shape.CONTEST)
        self._notes = notes if self._may_skip else []
        self._steps: dict[str, Step] = {}  # by key; the finished only if it may skip them
        call = record.call
        self._check = self._hash(call.message)
        self._proceed = call.scope.handler or run_agent
        call.scope = call.scope.handled_by(self._run)

    def _hash(self, value: Any) -> str:
        return fingerprint(value, self.record.journal.redactions.rewrite)

    async def around(self, work: Callable[..., Awaitable[Any]], *given: Any) -> Any:
        """Do the flow's work, and then let go of what its spent steps were handed."""
        record = self.record
        journal = record.journal
        self.state = await journal.find(f"{record.key}{_STATE}") or {}
        journal.sharing[record.key] = self
        try:
            output = await work(*given)
        except BaseException as error:
            if journal.fault is None and (isinstance(error, Exception) or journal.idle.has_paused):
                with anyio.move_on_after(_PATIENCE, shield=True), suppress(StoreError):
                    await self._let_go()
            raise
        else:
            await self._let_go()
            return output
        finally:
            del journal.sharing[record.key]

    def note_state(self, **fields: Any) -> None:
        self.state |= fields
        self.record.journal.note(f"{self.record.key}{_STATE}", self.state)

    def give(self, child: CallRecord, stand_in: Any) -> bool:
        """Have a replay hand a step this message, and say whether it will."""
        record = self.record
        step = self._steps.get(child.key)
        if step is None or record.journal.may_change(record, {child.key}):
            return False
        if (seal := self._seal_for(step, stand_in)) is not None:
            self._write(step, seal)
        return seal is not None

    def has_text(self) -> bool:
        """Say whether the flow may have a value that holds what a guard has taken out."""
        return bool(self.spent)

    def choose_skipped(self, outputs: Mapping[Place, Any]) -> Mapping[Place, Any]:
        """Of the finished steps that a replay could skip, return those that it should."""
        if self.record.call.message is None or self._rest(self.spent | outputs.keys()) is not None:
            return {}
        return {place: output for place, output in outputs.items() if place not in self.spent}

    def needs_what_has_gone(self, step: Call) -> bool:
        """Say whether a step with no seal, as a deploy may add, is handed only what is left."""
        return "is_cut" in self.state and self.record.call.message is None

    def _run(self, call: Call) -> Awaitable[Any]:
        is_step = call.parent is self.record.call and call.span.place[2] >= 0
        return self._run_step(call) if is_step else self._proceed(call)

    async def _run_step(self, call: Call) -> Any:
        record = self.record
        journal = record.journal
        key = f"{record.key}/{record.segment_at(call.span)}"
        step = self._steps[key] = Step(call, key, self._hash(call.message))
        seal = await journal.find(f"{key}{_GIVEN}")
        notes_before = deepcopy(self._notes)
        if seal is None or not self._fits(step, seal):
            if self.needs_what_has_gone(call):
                why = "it is new, and its message has gone, as a guard had not passed that"
                journal.fail(journal.replay_error(call, why))
            output = await self._proceed(call)
        elif "is_skipped" in seal:
            journal.find_at_hand(key)  # the replay has now reached it
            for own, changes in zip(self._notes, seal.get("notes", ()), strict=False):
                restore_notes(own, changes)
            output = self._take_up(step, seal)
        else:
            stand_in = self._take_up(step, seal)
            # Its guard can no longer tell what it took out.
            hide_sources(record.call, TakenOut(call.message, stand_in), None)
            call.message = stand_in
            output = await self._proceed(call)
        if self._may_skip:
            output = call.unwrap(output)
            step.output_hash = self._hash(output)
            step.changes = noted(notes_before, self._notes)
        else:
            del self._steps[key]
        return output

    def _fits(self, step: Step, seal: Entry) -> bool:
        """Say whether a step is handed the message of its seal, or what is left of that."""
        journal = self.record.journal
        call = step.call
        journal.advance_revision(seal)
        if seal["name"] != call.agent.name:
            journal.fail(journal.replay_error(call, f"its place held {seal['name']!r}"))
        has_names = type(call.message) is dict and self.record.span.shape is Shape.GRAPH
        parts = call.message.values() if has_names else [call.message]
        if step.check.startswith(seal["check"]) or any(part is None for part in parts):
            return True
        journal.raise_if_binding(call, seal, "it was given another message")
        return False

    def _take_up(self, step: Step, seal: Entry) -> Any:
        journal = self.record.journal
        step.check = seal["check"]
        self.spent.add(step.call.span.place)
        try:
            return UntypedSeries().decode(seal["value"])
        except Unstorable as problem:
            journal.fail(journal.replay_error(step.call, str(problem)))

    def _seal_for(self, step: Step, value: Any) -> Entry | None:
        """Return a step's seal with this stand-in or output, if that can be stored."""
        # Enough of the hash to notice another message, and too little to guess a secret by.
        seal = {"name": step.call.agent.name, "check": step.check[:4]}
        try:
            seal["value"] = UntypedSeries().encode(value)
            dump(seal)
        except CANNOT_ENCODE:
            return None
        return seal

    def _write(self, step: Step, seal: Entry) -> None:
        self.record.journal.note(f"{step.key}{_GIVEN}", seal)
        self.spent.add(step.call.span.place)

    async def _let_go(self) -> None:
        record = self.record
        if not self.has_text() or record.has_ended or record.is_in_the_past:
            return  # in those two, later entries rest on it as it is
        await self._seal_finished_steps()
        # A step may have changed the message in place, and a replay must begin with the old one.
        is_intact = self._hash(record.call.message) == self._check
        if is_intact and self._hash(needed := self._rest(self.spent)) != self._check:
            self.note_state(is_cut=True)
            await seal_makers(record, needed, is_shown=False, is_late=True)

    async def _seal_finished_steps(self) -> None:
        record = self.record
        journal = record.journal
        finished = {step.call.span.place: step for step in self._steps.values() if step.output_hash}
        unfinished = {key for key, step in self._steps.items() if not step.output_hash}
        if not finished or journal.may_change(record, unfinished):
            return
        rows = await rows_of(journal, [record.key])
        can_skip = (place for place, step in finished.items() if self._can_skip(step, rows))
        chosen = self.choose_skipped({each: finished[each].call.result.output for each in can_skip})
        if not chosen:
            return

        # With no `await` from here on, one write has the seals and what they let go of.
        keys = [finished[place].key for place in chosen]
        text = UncheckedText(journal.run_id, None, rows_in(rows, keys), makers=keys)
        emptied = {row.key: blank for row, blank in text.emptied_rows().items()}
        journal.empty(emptied, text.copies())
        for place, output in chosen.items():
            seal = self._seal_for(finished[place], output)
            assert seal is not None
            self._write(finished[place], seal | finished[place].changes | {"is_skipped": True})
        note_gap(record, after=next(iter(emptied), record.key))
        record.forget_outputs()

    def _can_skip(self, step: Step, rows: list[Row]) -> bool:
        call = step.call
        rows = rows_in(rows, [step.key])
        return (
            call.result.completed
            and not has_a_model(rows)
            and can_empty(self.record, rows)
            and self._seal_for(step, call.result.output) is not None
            # Nothing has been changed in place, which a replay would not do again.
            and self._hash(call.result.output) == step.output_hash
            and (call.span.place in self.spent or self._hash(call.message) == step.check)
        )
