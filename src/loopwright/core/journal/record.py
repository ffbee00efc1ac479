"""One call's place in a journal: its key, and the entry under it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

from ..kernel.call import Call
from ..kernel.scope import Key
from ..layers.budget import METERS, Meter
from ..layers.withholding import WITHHELD
from ..runtime.threads import errand_of
from ..values.cached import cached_property
from ..values.snapshot import fingerprint
from ..values.span import UNPLANNED, Span
from ..values.traits import Shape
from ..values.usage import NOTHING_SPENT, Usage, spent_since
from .format.entries import ROOT, Entry, round_of, segment_of, usage_of, usage_to_json
from .format.shapes import add_shape_and_role, shape_of
from .idle import Activity
from .keys import ChildKeys
from .order import ChildOrder

if TYPE_CHECKING:
    from .journal import Journal
    from .sealed_steps import SealedSteps


class Working:
    """An effect whose work is running. Several of one call's may run at once."""

    __slots__ = ("check", "children", "key", "record")
    children: int  # the calls that its work has made, which make it no leaf
    record: CallRecord
    key: str
    check: str  # the hash of what it was given


WORKING: ContextVar[Working | None] = ContextVar("loopwright.effect", default=None)
STAGE: Key[CallRecord | None] = Key(None)  # the nearest call above rows: see `stages.py`
_OUTCOMES = ("done", "failed", "collected")
_NO_CHILDREN = (("", None), ("", None))


class CallRecord:
    """Records one call in the journal.

    A call's key is its parent's key plus one segment, so the timing of parallel branches cannot
    change any key.
    """

    __slots__ = (
        *("call", "span", "journal", "task", "parent", "activity", "key", "segment", "entry"),
        *("is_leaf", "calls_agents", "replaying", "unrecorded", "order", "latest"),
        *("known_hash", "__dict__"),
    )
    _when_live: tuple[Callable[[], object], ...] = ()
    _noted_shape: Shape | None = None
    _has_awaited: bool | None = None
    was_begun = False  # whether user code awaited it in an earlier run, with or without an entry
    was_recorded = False  # whether its entry is an earlier run's; a new flow soon has one too
    skips_code = False  # a recorded outcome has stood in for code that may have awaited children
    has_gained_steps = False  # see `added_steps.py`
    has_new_rounds = False  # whether its loop has come past all that were recorded
    snapshot: Callable[[], str] | None = None  # names its files, in the run's own workspace
    sealed_steps: SealedSteps | None = None  # if it is a sequence or a loop with a guard in it
    latest_start = -math.inf  # when an effect beneath it last came to a start that is its own
    insides = ""  # a hash of what the objects in its message hold, if no JSON shows that
    item_fields: Entry | None = None  # see `loop_items.py`

    def __init__(
        self, call: Call, journal: Journal, parent: CallRecord | None, segment: str
    ) -> None:
        self.call = call
        self.span = call.result.span
        self.journal = journal
        self.task = journal.current_task()
        self.known_hash = ""  # of the call's message, once something has needed it
        self.entry: Entry | None = None  # what the journal has under its key
        self.is_leaf = False  # its entry holds its value or its failure
        self.calls_agents = False  # its own work does, and so runs again round them
        self.replaying = False
        self.unrecorded = NOTHING_SPENT  # its own spending, until an entry takes it
        self.order: ChildOrder | None = None  # of the children that user code awaits
        # The segments and outputs of its last two children.
        self.latest: tuple[tuple[str, object], ...] = _NO_CHILDREN
        self.parent = parent
        self.activity: Activity = Activity(call, parent.activity if parent else None)
        self.segment = segment
        self.key: str = segment if parent is None else f"{parent.key}/{segment}"
        if parent is None:
            journal.idle.root = self.activity

    def admit(self) -> None:
        """Note that this call has a child."""
        if (effect := WORKING.get()) is not None and effect.record is self:
            effect.children += 1
            if effect.key == self.key and not (self.is_leaf or self.calls_agents):
                self.calls_agents = True
                earlier = self.entry
                if earlier is None:
                    self.entry = self.describe("begun")
                elif earlier["state"] in _OUTCOMES:  # for another input, as before a larger budget
                    self.entry = self.describe("begun") | self.spending(earlier)
                assert self.entry is not None
                self.journal.note(self.key, self.entry | {"calls": True})
        if self.entry is None:
            self.announce()

    def admit_at(self, span: Span) -> str:
        """Admit a child that its flow has given a place, and return the child's segment."""
        if self.entry is None or WORKING.get() is not None:
            self.admit()
        elif self.span.shape is not self._noted_shape:
            self._note_shape()
        return self.segment_at(span)

    def segment_at(self, span: Span) -> str:
        word, number, index = place = span.place
        if index > 1 and self.call.traits.one_branch:  # so that adding a branch moves no other
            place = word, number, 1
        return segment_of(*span.outer, place) if span.outer else f"{number}.{place[2]}"

    def _note_shape(self) -> None:
        """Update the entry of a flow that turns out to be a loop, say, in case its process dies."""
        entry = self.entry
        self._noted_shape = self.span.shape
        if entry is None or entry["state"] != "begun":
            return
        noted = shape_of(entry), entry.get("returns", "steps")
        if noted != (self.span.shape, self.span.returns):
            self._note_begun(entry | {"shape": self.span.shape.value, "returns": self.span.returns})

    @property
    def is_in_its_own_code(self) -> bool:
        """Whether the code in progress is this call's own task, or the thread that it waits for."""
        task = self.journal.current_task()
        errand = None if task is self.task else errand_of(task)
        return (task if errand is None else errand.for_task) is self.task

    @cached_property
    def keys(self) -> ChildKeys:
        return ChildKeys(self)

    @property
    def given_hash(self) -> str:
        """The hash of the call's message."""
        if not self.known_hash:
            self.known_hash = fingerprint(self.call.message, self.journal.redactions.rewrite)
        return self.known_hash

    @property
    def parts_hash(self) -> str:
        return fingerprint([part.name for part in self.call.parts])[:8]

    @property
    def has_ended(self) -> bool:
        entry = self.entry
        return entry is not None and entry["state"] == "ended" and self.journal.binds(entry)

    @property
    def is_in_the_past(self) -> bool:
        """Whether it lies in a call, or a round of a loop, that finished in an earlier run."""
        return any(above.has_ended or above._has_left(below) for above, below in self.links())

    @property
    def is_out_of_place(self) -> bool:
        """Whether it is in the past, where the earlier run neither did it nor left it undone.

        User code may cancel a child, or a flow go on from a failed one, and then end as usual.
        """
        for above, below in self.links():
            earlier = below.entry if below.was_recorded else None
            if below.was_begun and earlier is None:
                return False
            if earlier is not None and earlier["state"] in ("begun", "open"):
                return False
            if above.has_ended or above._has_left(below):
                return True
        return False

    @property
    def is_followed(self) -> bool:
        """Whether an earlier run went on to a later step of a flow above it."""
        for above, below in self.links():
            if below.span.is_branch or below.span.place[2] == UNPLANNED or not above.replaying:
                return False
            if self.journal.unreached_of(above.key):
                return True
        return False

    def links(self) -> Iterator[tuple[CallRecord, CallRecord]]:
        """Yield each call above this one, with its child on the way down."""
        below = self
        while (above := below.parent) is not None:
            yield above, below
            below = above

    @property
    def replays_old_round(self) -> bool:
        """Whether it is a loop that had begun a later round than that of its latest child."""
        return self._had_passed(self.latest[1][0])

    def _has_left(self, child: CallRecord) -> bool:
        """Say whether this is a loop that had begun a later round than its child's."""
        if not self._had_passed(child.segment):
            return False
        # The number of a branch that lies in no round says nothing of what came first.
        is_in_group = child.segment.startswith("0.")
        return not (child.span.is_branch and len(child.span.outer) == is_in_group)

    def _had_passed(self, segment: str) -> bool:
        if not self.replaying or self.span.shape is not Shape.LOOP:
            return False
        group, number = round_of(segment)
        last_group, last = round_of(self.journal.last_child_of(self.key))
        return group == last_group and 0 < number < last

    async def has_awaited(self) -> bool:
        """Say whether the call's hooks or its own code have awaited an agent, in any run."""
        if self._has_awaited is None and not self.call.unplanned:
            self._has_awaited = await self.journal.peek(f"{self.key}#1") is not None
        return bool(self._has_awaited or self.call.unplanned)

    def forget_outputs(self) -> None:
        """Have the call's entry hold its own output, since its children's have been emptied."""
        self.latest = _NO_CHILDREN

    def note_start(self) -> None:
        """Note that it has started an effect that starts only once, now or in an earlier run."""
        now = time.perf_counter()
        for above, _ in self.links():
            above.latest_start = now

    def effect_key(self, tag: str) -> str:
        """Return the key of the call's next effect or decision with this tag."""
        return f"{self.key}:{self.keys.numbered(tag)}"

    def question_id(self, about: object) -> str:
        return fingerprint([self.journal.nonce, self.key, self.given_hash, about])[:12]

    def when_live(self, callback: Callable[[], object]) -> None:
        self._when_live += (callback,)

    def go_live(self) -> None:
        """Note that this call, and so every call above it, no longer only replays."""
        record: CallRecord | None = self
        while record is not None:
            if record.replaying:
                record.replaying = False
                for callback in record._when_live:
                    callback()
            record = record.parent

    def describe(self, state: str) -> Entry:
        """Return the fields that every call's entry has."""
        span = self.span
        now = time.time()
        at = now - (time.perf_counter() - span.started)
        if self.entry is not None and "check" not in self.entry:  # it began in an earlier run
            at = self.entry["at"]
        name = self.call.result.name
        # To the microsecond. `round` with digits goes through text, and takes five times as long.
        entry = {"state": state, "name": name, "kind": span.kind, "at": round(at * 1e6) / 1e6}
        if state not in ("begun", "started"):
            entry["took"] = round((now - at) * 1e6) / 1e6
            if self.snapshot is not None:
                entry["snapshot"] = self.snapshot()
        add_shape_and_role(entry, span)
        if label := span.place[0]:
            entry["label"] = label
        if span.outer:
            entry["outer"] = [word for word, _, _ in span.outer]
        if span.model:
            entry["model"] = span.model
        if self.insides:
            entry["insides"] = self.insides
        if self.item_fields:
            entry |= self.item_fields
        if span.returns != "steps":
            entry["returns"] = span.returns
        if self.calls_agents:
            entry["calls"] = True
        if WITHHELD in self.call.scope:
            entry["withheld"] = True
        elif span.arguments is not None:
            entry["arguments"] = span.arguments
        return entry

    def announce(self) -> None:
        """Note that this call has begun. A leaf needs no such entry, so it waits for a reason."""
        if self.entry is None:
            self._note_begun(self.describe("begun"))

    def _note_begun(self, entry: Entry) -> None:
        self.entry = entry
        # Its effects will be refused, but with an entry the next resume would take it for begun.
        if self.journal.is_new or not self.is_out_of_place:
            self.journal.note(self.key, entry)

    def spending(self, earlier: Entry | None) -> Entry:
        """Return the fields for what is not yet recorded, and what the replaced entry had."""
        usage, self.unrecorded = self.unrecorded, NOTHING_SPENT
        if earlier is not None and "usage" in earlier:
            usage += usage_of(earlier)
        if usage is NOTHING_SPENT:
            return {}
        return {"usage": usage_to_json(usage)} | self.holders(STAGE.of(self.call))

    def holders(self, stage: CallRecord | None) -> Entry:
        """Return the fields that say which of this run's budgets an entry counts against."""
        holders = (meter.recorder for meter in self._meters_beneath(stage) if self._has(meter))
        budgets = [holder.key for holder in holders if holder]
        fields: Entry = {"budgets": budgets} if budgets else {}
        if stage is not None and stage.journal is self.journal:
            fields["in_row"] = True
        return fields

    def count(self, usage: Usage) -> None:
        """Count recorded spending in the call's result. This run's budgets know of it already."""
        self.call.add_usage(usage)
        self.journal.counted += usage
        if (stage := STAGE.of(self.call)) is not None and stage.journal is self.journal:
            self.journal.left_in_rows = spent_since(usage, self.journal.left_in_rows)
        self.charge_outer_runs(usage)

    def charge_outer_runs(self, usage: Usage) -> None:
        for meter in self._meters_beneath(STAGE.of(self.call)):
            if meter.recorder is not None and not self._has(meter):
                meter.charge(usage, None)

    def _meters_beneath(self, stage: CallRecord | None) -> Sequence[Meter]:
        """A stage keeps the accounts of its own budgets, and of those round it."""
        meters = METERS.of(self.call)
        return meters if stage is None else [m for m in meters if m.depth > stage.call.depth]

    def _has(self, meter: Meter) -> bool:
        return isinstance(meter.recorder, CallRecord) and meter.recorder.journal is self.journal


def record_of(call: Call | None) -> CallRecord | None:
    """Return the call's record, if it is part of a stored run."""
    recorder = call and call.recorder
    return recorder if isinstance(recorder, CallRecord) else None


def record_above(call: Call, journal: Journal) -> CallRecord | None:
    """Return the record of the call's parent, unless the call is the root of this journal."""
    record = call.parent and call.parent.recorder
    return record if isinstance(record, CallRecord) and record.journal is journal else None


async def place_in(call: Call, journal: Journal) -> CallRecord:
    """Return a place in the journal for a call that has a journal of its own."""
    if (parent := record_above(call, journal)) is None:
        return CallRecord(call, journal, None, ROOT)
    parent.admit()
    given_hash = fingerprint(call.message, journal.redactions.rewrite)
    return CallRecord(call, journal, parent, await parent.keys.next_segment(call, given_hash))
