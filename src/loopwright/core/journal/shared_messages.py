"""Letting go of a guard's message in a flow that shares its values out, such as a map or a graph.

A sequence is sealed the moment that a guard's checks end, since nothing else reads that message.
Here other steps may, so the rule is that a value stays until every step that reads it is *spent*,
and needs nothing from its flow. A step gets a seal that makes it so in one of two ways:

- Its guard gives it a stand-in, which a replay hands it in place of the flow's message.
- It has finished, and a replay skips it. That keeps its output, and what it said and spent.

The flow's step hooks read the message too, so they must be through with the step.

When the flow ends, fails or waits, what is left of its message is a stand-in in its turn, and the
steps that made that are sealed as for a guard. Doing so after each item would take quadratic time.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Set
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio

from ..kernel.call import Call, run_agent
from ..layers.hooks import has_step_hooks, hooks_of
from ..layers.withholding import hide_sources
from ..values.errors import StoreError
from ..values.snapshot import fingerprint
from ..values.span import Place
from ..values.traits import Shape
from ..values.usage import NOTHING_SPENT
from ..values.withheld import TakenOut
from .format.codec import Unstorable
from .format.entries import Entry, dump, load, usage_of
from .format.untyped import UntypedSeries
from .hook_markers import have_seen
from .loop_conversations import LoopConversations
from .record import CallRecord
from .sealed_steps import has_a_model, note_gap, said_in, seal_makers
from .seals import CANNOT_ENCODE, can_empty, noted, replay, rows_in, rows_of, seal_of
from .store import Row
from .unchecked import SEAL, UncheckedText, may_go_on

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
    conversations: tuple[LoopConversations, LoopConversations] | None = None  # before and after


class SharedMessage:
    """The layer round such a flow's steps.

    `rest` gives what is needed of the flow's message, once the steps at some places are spent.
    `notes` are those of the loops round it.

    Attributes:
        spent: The keys of the steps that are, by their places.
        state: The flow's own entry, which says whether its message `is_cut`.
    """

    def __init__(
        self, record: CallRecord, rest: Callable[[Set[Place]], Any], notes: list[Entry]
    ) -> None:
        self.record = record
        self.spent: dict[Place, str] = {}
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
        if has_step_hooks(record.call):
            record.announce()  # so that no step's marker comes before the flow's entry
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
        if self.record.call.message is None or self._rest({*self.spent, *outputs}) is not None:
            return {}
        return {place: output for place, output in outputs.items() if place not in self.spent}

    def needs_what_has_gone(self, step: Call) -> bool:
        """Say whether a step with no seal, as a deploy may add, is handed only what is left."""
        return "is_cut" in self.state and self.record.call.message is None

    async def hides_from(self, hook: str, step: Call) -> bool:
        """Say whether a step's seal leaves this hook nothing to see but what is left of it."""
        record = self.record
        if step.span.place[2] < 0 or record.journal.is_new:
            return False
        if hook == "after_step":
            return step.recorder is None and step.span.place in self.spent  # it was skipped
        seal = await record.journal.peek(f"{record.key}/{record.segment_at(step.span)}{_GIVEN}")
        return seal is not None and self._is_handed_the_same(step, seal)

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
        before = LoopConversations(record, step=call) if self._may_skip else None
        if seal is None or not self._fits(step, seal):
            if self.needs_what_has_gone(call):
                why = "it is new, and its message has gone, as a guard had not passed that"
                journal.fail(journal.replay_error(call, why))
            output = await self._proceed(call)
        elif "is_skipped" in seal:
            journal.find_at_hand(key)  # the replay has now reached it
            assert before is not None
            self._note_spent(step, seal)
            call.result.usage = usage_of(seal, "spent")  # as it may be sealed again
            output = await replay(record, seal, before, self._notes)
        else:
            stand_in = self._take_up(step, seal)
            # Its guard can no longer tell what it took out.
            hide_sources(record.call, TakenOut(call.message, stand_in), None, is_exact=False)
            call.message = stand_in
            output = await self._proceed(call)
        if before is not None:
            step.conversations = before, LoopConversations(record, step=call)
            output = call.unwrap(output)
            step.output_hash = self._hash(output)
            step.changes = noted(notes_before, self._notes)
        else:
            del self._steps[key]
        return output

    def _fits(self, step: Step, seal: Entry) -> bool:
        journal = self.record.journal
        call = step.call
        journal.advance_revision(seal)
        if seal["name"] != call.agent.name:
            journal.fail(journal.replay_error(call, f"its place held {seal['name']!r}"))
        if self._is_handed_the_same(call, seal):
            return True
        journal.raise_if_binding(call, seal, "it was given another message")
        return False

    def _is_handed_the_same(self, call: Call, seal: Entry) -> bool:
        """Say whether a step is handed the message of its seal, or what is left of that."""
        has_names = type(call.message) is dict and self.record.span.shape is Shape.GRAPH
        parts = call.message.values() if has_names else [call.message]
        is_cut = any(part is None for part in parts)
        return is_cut or self._hash(call.message).startswith(seal["check"])

    def _note_spent(self, step: Step, seal: Entry) -> None:
        step.check = seal["check"]
        self.spent[step.call.span.place] = step.key

    def _take_up(self, step: Step, seal: Entry) -> Any:
        journal = self.record.journal
        self._note_spent(step, seal)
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
        self.spent[step.call.span.place] = step.key

    async def _let_go(self) -> None:
        record = self.record
        if not self.has_text() or record.has_ended or record.is_in_the_past:
            return  # in those two, later entries rest on it as it is
        is_hooked = has_step_hooks(record.call)
        rows = await rows_of(record.journal, [record.key]) if is_hooked or self._may_skip else []
        has_after_step = "after_step" in hooks_of(record.call.interceptor)
        if has_after_step and may_go_on("", rows, is_completed=False):
            return  # a step that ends anew is shown to that hook again, with its message
        markers = {key: load("", key, body) for _, key, body in rows if "#hook" in key}
        is_seen = partial(have_seen, record, markers=markers)
        self.spent = {place: key for place, key in self.spent.items() if is_seen(key)}
        self._seal_finished_steps(rows, is_seen)
        # A step may have changed the message in place, and a replay must begin with the old one.
        is_intact = self._hash(record.call.message) == self._check
        if is_intact and self._hash(needed := self._rest(self.spent.keys())) != self._check:
            self.note_state(is_cut=True)
            await seal_makers(record, needed, is_shown=False, is_late=True)

    def _seal_finished_steps(self, rows: list[Row], is_seen: Callable[[str], bool]) -> None:
        record = self.record
        journal = record.journal
        finished = {step.call.span.place: step for step in self._steps.values() if step.output_hash}
        unfinished = {key for key, step in self._steps.items() if not step.output_hash}
        if not finished or journal.may_change(record, unfinished):
            return
        seals = {
            place: seal
            for place, step in finished.items()
            if is_seen(step.key) and (seal := self._seal_to_skip(step, rows))
        }
        chosen = self.choose_skipped({each: finished[each].call.result.output for each in seals})
        if not chosen:
            return

        # With no `await` in here, one write has the seals and what they let go of.
        keys = [finished[place].key for place in chosen]
        text = UncheckedText(journal.run_id, None, rows_in(rows, keys), makers=keys)
        emptied = {row.key: blank for row, blank in text.emptied_rows().items()}
        journal.empty(emptied, text.copies())
        for place, output in chosen.items():
            seal = self._seal_for(finished[place], output)
            assert seal is not None
            self._write(finished[place], seals[place] | seal)
        note_gap(record, after=next(iter(emptied), record.key))
        record.forget_outputs()

    def _seal_to_skip(self, step: Step, rows: list[Row]) -> Entry | None:
        """Return all but the output of a seal by which a replay skips a step, if one can."""
        rows = rows_in(rows, [step.key])
        if step.conversations is None or not self._can_skip(step, rows):
            return None
        try:
            said = said_in(self.record, *step.conversations) if has_a_model(rows) else []
            seal = seal_of(None, NOTHING_SPENT, step.call.result.usage, said, UntypedSeries())
        except CANNOT_ENCODE:
            return None
        return seal | step.changes | {"is_skipped": True}

    def _can_skip(self, step: Step, rows: list[Row]) -> bool:
        call = step.call
        return (
            call.result.completed
            and can_empty(self.record, rows)
            and self._seal_for(step, call.result.output) is not None
            # Nothing has been changed in place, which a replay would not do again.
            and self._hash(call.result.output) == step.output_hash
            and (call.span.place in self.spent or self._hash(call.message) == step.check)
        )
