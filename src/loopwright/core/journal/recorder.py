"""The journal as the kernel sees it: a layer, and a `Recorder` for each call."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from typing import Any, NoReturn, Self

from ..kernel.call import CURRENT, Call
from ..kernel.protocols import Decision, Effect, Trigger
from ..kernel.scope import Handler
from ..values.messages import Message
from ..values.request import SentRequest
from ..values.snapshot import COUNTED_FIELDS, SCALARS, fingerprint, hash_of_insides
from ..values.span import UNPLANNED
from ..values.usage import Usage
from . import failures
from .added_steps import refuse_other_parts
from .decisions import RecordedDecision
from .effect import RecordedEffect
from .endings import close_record
from .format.entries import HEADER, ROOT, Entry, is_replaceable
from .hook_markers import fire_once
from .journal import Journal
from .keys import named_segment
from .lines import Line, way_of_starting
from .loop_items import ANOTHER_ITEM, is_for_another, item_fields, items_of_starter
from .moves import check_move
from .order import ChildOrder
from .reader import IN_STORE
from .record import CallRecord, record_above, record_of
from .skipped import admit_if_skipped
from .unchecked import SCREENED


def recording(journal: Journal, proceed: Handler) -> Handler:
    """The layer that gives each call its recorder, with what an earlier run left under its key."""

    async def look_up_first(call: Call, recorder: CallRecorder) -> Any:
        if (entry := await journal.find(recorder.key)) is not None:
            recorder.resume_from(entry)
        return await proceed(call)

    async def run_root(call: Call) -> Any:
        token = COUNTED_FIELDS.set(journal.known_fields)
        try:
            root = CallRecorder(call, journal, None, ROOT).attach()
            if (entry := await journal.find(ROOT)) is not None:
                root.resume_from(entry)
            elif call.holds_guard:
                journal.header.setdefault("screens", "")
                journal.note(HEADER, journal.header)
            if "screens" in journal.header:  # its message may be replaced, so no entry rests on it
                root.known_hash = SCREENED
            return await proceed(call)
        finally:
            COUNTED_FIELDS.reset(token)

    async def wait_for_key(call: Call, parent: CallRecord) -> Any:
        recorder = await _awaited_child(call, parent)
        if not parent.keys.has_tasks or named_segment(call):
            return await look_up_first(call, recorder)
        line = parent.keys.tasks.current_line()
        work = partial(look_up_first, call, recorder)
        return await parent.keys.tasks.order_of(line).run(call, line, recorder.segment, work)

    def run(call: Call) -> Awaitable[Any]:
        span = call.result.span
        parent = record_above(call, journal)
        journal.calls += 1
        if parent is None:
            return run_root(call)
        if span.place[2] == UNPLANNED:
            return wait_for_key(call, parent)
        segment = parent.admit_at(span)
        recorder = CallRecorder(call, journal, parent, segment).attach()
        entry = journal.find_at_hand(recorder.key)
        if entry is IN_STORE:
            return look_up_first(call, recorder)
        if entry is not None:
            recorder.resume_from(entry)
        return proceed(call)

    return run


def line_of_new_task(frame: FrameType | None) -> Line | None:
    """Return the line of a task that is being started, if user code in a stored run does so."""
    record = record_of(call := CURRENT.get())
    if record is None or call is None or call.done or (how := way_of_starting(frame)) is None:
        return None
    line = record.keys.tasks.start_line(how)
    line.items = items_of_starter(record.journal)
    return line


async def _awaited_child(call: Call, parent: CallRecord) -> CallRecorder:
    """Record a child that user code awaits. Its key comes from its message, not from a place."""
    journal = parent.journal
    given_hash = fingerprint(call.message, journal.redactions.rewrite)
    parent.order = parent.order or ChildOrder(journal, parent.call, parent.key, parent.keys)
    parent.admit()  # first, or a refusal here would be recorded as the failure of a leaf
    is_named = named_segment(call) is not None  # so neither its order nor its task matters
    fields = {} if is_named else item_fields(parent, call)
    segment = await parent.keys.next_segment(call, given_hash, fields)
    admit_if_skipped(parent, call, segment)
    recorder = CallRecorder(call, journal, parent, segment)
    recorder.known_hash = given_hash
    recorder.item_fields = fields
    if type(call.message) not in SCALARS:
        recorder.insides = hash_of_insides(call.message)
    recorder.attach()
    if not is_named:
        same_task = parent.is_in_its_own_code
        recorder.was_begun = await parent.order.check(recorder, same_task=same_task)
    return recorder


class CallRecorder(CallRecord):
    """A call's record, with the methods of the kernel's `Recorder`."""

    __slots__ = ()

    def attach(self) -> Self:
        """Become the call's recorder, until it ends. Raises if the run cannot go on."""
        call = self.call
        call.recorder = self
        call.on_end += (self._close,)
        self.journal.check()
        return self

    _close = close_record

    def resume_from(self, entry: Entry) -> None:
        """Take up the entry that an earlier run left here, if it was made by the same agent."""
        call = self.call
        journal = self.journal
        if entry["name"] != call.agent.name or entry["kind"] != self.span.kind:
            if not is_replaceable(entry):
                why = f"its place held the {entry['kind']} {entry['name']!r}"
                journal.raise_if_binding(call, entry, why)
            beneath = (f"{self.key}/", f"{self.key}#")
            if any(loop.startswith(beneath) for loop in journal.checkpoint.loops):
                journal.go_back(call, "another agent has taken its place")
            return
        if entry.get("insides", self.insides) != self.insides and not is_replaceable(entry):
            journal.raise_if_binding(call, entry, "it was given an object with other attributes")
            return
        if self.item_fields and is_for_another(entry, self.item_fields):
            if not is_replaceable(entry):
                journal.raise_if_binding(call, entry, ANOTHER_ITEM)
            return
        if "parts" in entry and entry["parts"] != self.parts_hash:
            refuse_other_parts(self, entry)
        if journal.retry_failed and call.span.is_branch and "error" in entry:
            journal.revise()  # its own code may have failed, and may now succeed
        if "model" in entry:
            call.span.note_model(entry["model"])
        self.entry = entry
        self.was_recorded = True
        self.replaying = True
        self.calls_agents = "calls" in entry

    @property
    def has_caught_up(self) -> bool:
        return not (self.has_ended or self.journal.unreached_of(self.key))

    @property
    def is_yet_to_run(self) -> bool:
        state = self.entry and self.entry["state"]
        if state == "collected":
            return self.journal.retry_failed
        return state not in ("done", "failed", "ended") and not self.calls_agents

    @property
    def spent_earlier(self) -> Usage:
        return self.journal.spent_under(self.key)

    def perform(self, effect: Effect) -> Awaitable[Any]:
        return RecordedEffect(self, effect).run()

    def take_claims(self, series_id: str) -> list[Entry]:
        return self.journal.claims.pop(series_id, [])

    def decision(self, tag: str, number: int | None = None) -> Awaitable[Decision]:
        key = self.effect_key(tag) if number is None else f"{self.key}:{tag}-{number}"
        return RecordedDecision.look_up(self, key)

    def check_move(self, move: str, added: Sequence[Message]) -> Awaitable[Callable[[], None]]:
        return check_move(self, move, added)

    def fire_once(self, trigger: Trigger, fire: Callable[[], Awaitable[None]]) -> Awaitable[None]:
        return fire_once(self, trigger, fire)

    def note_request(self, sent: SentRequest) -> Awaitable[None]:
        return self.journal.requests.add(self.key, self.call.agent.name, sent)

    def spend(self, usage: Usage) -> None:
        self.unrecorded += usage

    def catches(self, error: BaseException, test: Callable[[Any], object]) -> bool:
        return failures.catches(self.journal, self.key, error, test)

    def collect(self, error: Exception) -> None:
        failures.reclassify(self.journal, error, "failed", "collected")

    def count_branches(self, change: int) -> None:
        self.activity.count_branches(change)

    def wait_for_reads(self) -> Awaitable[None]:
        return self.journal.wait_for_queries()

    def held_back(self) -> AbstractContextManager[None]:
        return self.journal.idle.waiting(self.activity)

    def diverge(self, why: str) -> NoReturn:
        self.journal.fail(self.journal.replay_error(self.call, why))

    async def flush(self) -> None:
        await self.journal.writer.flush()
