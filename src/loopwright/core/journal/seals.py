"""Deleting unchecked text from a journal, once the checks have had their say.

A resume needs every reply beneath a guard while the guard is at work. Afterwards it needs only what
came of them. A *seal* records that: the checked value, the conversations and the usage. The entries
of the withheld steps are emptied in the same write, and a replay skips those steps.

What a guard must leave (see `unchecked.py`) goes when its run can do no more. The outermost call is
then sealed in the same way, unless the run is aborted, and so will never be replayed. Most flows do
not wait for that: see `sealed_steps.py`, `shared_messages.py` and `emptied_rounds.py`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from itertools import takewhile
from typing import Any

from ..kernel.call import Call
from ..kernel.once import is_shared_outside
from ..kernel.scope import Handler
from ..layers.hooks import has_step_hooks
from ..layers.memory.conversation import may_pass_turns_on
from ..layers.memory.memory import Memory
from ..layers.memory.session import conversations_of
from ..layers.withholding import IN_CHECK, WITHHELD
from ..values.approval import Deny
from ..values.assignment import CheckedInput, is_same
from ..values.errors import ReplayError
from ..values.messages import Message, message_to_json
from ..values.snapshot import fingerprint
from ..values.span import UNPLANNED
from ..values.text import to_plain, to_text
from ..values.traits import Shape
from ..values.usage import Usage, spent_since
from ..values.withheld import TakenOut
from .checked_notes import changed_notes, restore_notes
from .emptied_rounds import RoundsText
from .format.codec import Unstorable
from .format.entries import (
    HEADER,
    ROOT,
    Entry,
    dump,
    ending_to_json,
    restore_ending,
    usage_of,
    usage_to_json,
)
from .format.untyped import UntypedSeries
from .history import records_from_json, records_to_json
from .journal import Journal
from .loop_conversations import LoopConversations
from .reader import all_rows, each_page
from .record import CallRecord, record_of
from .store import Row
from .unchecked import (
    OUTSIDE,
    SEAL,
    SENT,
    UncheckedText,
    keys_above,
    may_go_on,
    message_hash,
    why_it_differs,
)

_OF_THE_RUN = f"{ROOT}{SEAL}run"
CANNOT_ENCODE = (Unstorable, TypeError, ValueError)

FindFiles = Callable[[Call], Any]  # gives a call's `WorkingTree`, which is of the package above


async def sealed(
    record: CallRecord, work: Callable[[], Awaitable[Any]], notes: list[Entry], *, is_input: bool
) -> Any:
    """Return what `work` gives, from its seal if it has one. See `FlowContext.seal`.

    `notes` are those of the loops round it, in which a skipped `Escalate` has kept its level.
    """
    call = record.call
    journal = record.journal
    key = f"{record.key}{SEAL}{'input' if is_input else 'output'}"
    conversations = LoopConversations.of_flow(record)
    check = record.given_hash
    if (entry := await journal.find(key)) is not None and "check" in entry:
        journal.advance_revision(entry)
        if entry["check"] == check:
            return await replay(record, entry, conversations, notes)
        journal.raise_if_binding(call, entry, why_it_differs(entry))
    if record.has_ended:
        return await work()

    source = _source_of_message(record) if is_input else {}
    for above, below in record.links() if is_input else ():
        if above.sealed_steps is None and hasattr(flow := above.call.agent, "_seal_steps"):
            flow._seal_steps(above.call, below.call)  # which could not see this guard in its parts
    _mark_open(record, key, entry, source)
    guard = _GuardWork(record, key, entry, notes)
    value = await work()
    if is_input:
        await guard.seal_input(value, source)
    else:
        await guard.seal_output(value, conversations)
    return value


def _mark_open(record: CallRecord, key: str, earlier: Entry | None, source: Entry) -> None:
    """Note that a guard is at work, unless an earlier run has left its mark."""
    if earlier is None or "check" in earlier:
        _note_in_header(record.journal, "steps")
        record.announce()  # so that no entry of a call comes before its own
        record.journal.note(key, {"open": True} | source)
    _count_unsealed(record, 1)


class _GuardWork:
    """The work that a guard is about to do, and how to seal it once that has given its value."""

    def __init__(
        self, record: CallRecord, key: str, earlier: Entry | None, notes: list[Entry]
    ) -> None:
        call = record.call
        self._record = record
        self._key = key
        self._earlier = earlier  # what an earlier run has left under that key
        self._notes = notes
        self._given = call.given
        self._usage_before = call.result.usage
        self._steps_before = len(call.result.steps)
        self._notes_before = deepcopy(notes)
        call.span.note_screened_out(is_changed=False)

    async def seal_output(self, value: Any, conversations: LoopConversations) -> None:
        rows = await self._rows()
        if (seal := self._seal_of(value, rows, conversations)) is None:
            if not self._record.span.is_screened_out:
                self._record.journal.note(self._key, {"open": True, "passed": True})
            return
        seal |= self._closing_fields()
        if (reply := self._record.span.last_said) is not None and WITHHELD.of(self._record.call):
            seal["reply"] = fingerprint(message_to_json(reply))  # which the guard above looks for
        self._empty(rows)
        _count_unsealed(self._record, -1)
        self._record.journal.note(self._key, seal)

    async def seal_input(self, value: Any, source: Entry) -> None:
        """Seal the checks of a message. `source` says where that was made, if it must go too."""
        record = self._record
        if is_same(value, self._given):  # so all that is stored has passed as it is
            self._note_passed()
            return
        is_outermost = _checks_the_runs_message(record)
        if source and not is_outermost:
            source = _narrowed(record, self._given, value)
        if not is_outermost:
            record.journal.note(self._key, {"open": True} | source)

        rows = await self._rows()
        if (seal := self._seal_of(value, rows, None)) is None:  # checks leave no turns
            return
        if is_outermost:
            self._seal_with_runs_message(seal, rows, value)
        else:
            await self._seal_with_makers(seal, rows, value, source)

    def _seal_with_runs_message(self, seal: Entry, rows: list[Row], value: Any) -> None:
        """No step made the message, so nothing is left of it once the header has lost it."""
        journal = self._record.journal
        seal |= self._closing_fields()
        self._empty(rows)
        replace_message(journal, _stand_in(self._given, value))
        _count_unsealed(self._record, -1)
        journal.note(self._key, seal)

    async def _seal_with_makers(
        self, seal: Entry, rows: list[Row], value: Any, source: Entry
    ) -> None:
        """Seal the steps that made the message too. With a `source`, the seal remains a mark."""
        record = self._record
        if source.get("source", SENT) != SENT:
            from .sealed_steps import seal_makers

            stand_in = _stand_in(self._given, value)
            seal["reach"] = await seal_makers(record, stand_in, is_shown="shown" in source)
        seal |= self._closing_fields()  # only now, as that may have changed the message's hash
        self._empty(rows)
        if not source:
            _count_unsealed(record, -1)
        record.journal.note(self._key, seal | source)

    def _note_passed(self) -> None:
        if self._earlier is None or "passed" not in self._earlier:
            self._record.journal.note(self._key, {"passed": True})
        _count_unsealed(self._record, -1)

    async def _rows(self) -> list[Row]:
        """Return the entries of the calls and effects that the work has made."""
        record = self._record
        spans = [step.span for step in record.call.result.steps[self._steps_before :]]
        planned = [span for span in spans if span.place[2] != UNPLANNED]
        keys = [f"{record.key}/{record.segment_at(span)}" for span in planned]
        return await rows_of(record.journal, keys)

    def _seal_of(
        self, value: Any, rows: list[Row], conversations: LoopConversations | None
    ) -> Entry | None:
        """Return the seal, unless a resume may need the rows or the seal cannot be stored."""
        call = self._record.call
        is_final = call.result.completed or value is None  # a denial is final too
        if not can_empty(self._record, rows, is_completed=is_final):
            return None
        if call.unplanned and has_step_hooks(call):
            return None  # a replay must pass its steps' hooks, to number the agents that they await
        try:
            said = [] if conversations is None else conversations.to_json()
            return seal_of(value, self._usage_before, call.usage, said, UntypedSeries())
        except CANNOT_ENCODE:
            return None

    def _closing_fields(self) -> Entry:
        call = self._record.call
        ending = ending_to_json(call.result) if call.has_ending else None
        changes = noted(self._notes_before, self._notes)
        return changes | {"check": self._record.given_hash, "ending": ending}

    def _empty(self, rows: list[Row]) -> None:
        record = self._record
        text = UncheckedText(record.journal.run_id, None, rows, makers=[record.key])
        emptied = {row.key: blank for row, blank in text.emptied_rows().items()}
        record.journal.empty(emptied, text.copies() if record.span.is_screened_out else None)
        record.forget_outputs()


def _checks_the_runs_message(record: CallRecord) -> bool:
    """With hooks, it is left to `seal_makers`, which knows those that need the message."""
    is_bare = record.parent is None and record.call.interceptor is None
    return is_bare and "screens" in record.journal.header and record.call.traits.hides_message


def _stand_in(given: Any, checked: Any) -> Any:
    """Return a guard's message for a replay: what has passed, and a text only if that was one."""
    if isinstance(checked, Deny):
        return None
    if isinstance(given, str | Message):
        return to_text(checked)
    return [plain] if isinstance(plain := to_plain(checked), str) else plain


def _count_unsealed(record: CallRecord, change: int) -> None:
    record.journal.unsealed += change
    for loop in _loops_round(record):
        loop.unsealed += change
    for above, _ in record.links():
        if above.sealed_steps is not None:
            above.sealed_steps.unsealed += change


def _loops_round(record: CallRecord) -> list[RoundsText]:
    loops = record.journal.loops
    return [loops[key] for key in keys_above(record.key) if key in loops] if loops else []


def _source_of_message(record: CallRecord, taken_out: TakenOut | None = None) -> Entry:
    """Return the fields of a mark that say where an input guard's message was made."""
    lineage = record.call.lineage()
    if IN_CHECK.of(record.call) or any("screen" in each.hook_trigger for each in lineage):
        return {"source": SENT}
    source = OUTSIDE
    in_sequences = []
    through = []
    for above, below in record.links():
        is_tool = above.span.shape is Shape.TOOL
        if is_tool and below is record and not above.call.result.steps:
            return {}  # a model's own arguments are in its conversation in any case
        is_guard = isinstance(above.call.local, CheckedInput)
        if is_guard and taken_out and taken_out.is_in(above.call.given):
            through.append(above.key)
        elif is_tool or is_guard:
            source = above.key
            break
        if above.call.traits.fixed_parts and above.span.shape is Shape.FLOW and below.span.is_work:
            in_sequences += [below.key] if below.segment == f"0.{below.span.place[2]}" else []
    return {"source": source, "steps": in_sequences} | ({"through": through} if through else {})


def _narrowed(record: CallRecord, given: Any, checked: Any) -> Entry:
    """Return a mark's fields, now that it is known what the checks have taken out."""
    if not (taken_out := TakenOut(given, checked)):
        return {}
    journal = record.journal
    source = _source_of_message(record, taken_out) | _age_of(record, taken_out)
    message = journal.header["message"]["value"]
    is_known = journal.header["guards"] == "message"
    if is_known or source["source"] != OUTSIDE or not taken_out.is_in(message):
        return source
    _note_in_header(journal, "message")
    # What has passed can stand for the run's message if no step has done more than reshape that.
    is_that_message = not (TakenOut(message, given) or TakenOut(given, message))
    is_shown = is_that_message and not isinstance(checked, Deny)
    return source | ({"shown": to_plain(checked)} if is_shown else {})


def _age_of(record: CallRecord, taken_out: TakenOut) -> Entry:
    """Return the field that says for how many rounds loops have carried the words, if known."""
    age = 0
    for loop in _loops_round(record):
        rounds = len(list(takewhile(taken_out.is_in, loop.carried)))
        if rounds == len(loop.carried):
            return {}
        age = max(age, rounds)
    return {"age": age}


def _note_in_header(journal: Journal, what: str) -> None:
    """Tell whoever ends the run, perhaps with no flow's code, that it has marks to look at."""
    if journal.header.get("guards") not in (what, "message"):
        journal.header["guards"] = what
        journal.note(HEADER, journal.header)


def seal_of(
    value: Any, before: Usage, after: Usage, said: list[Entry] | None, series: UntypedSeries
) -> Entry:
    """Return what a replay needs of some work, given its call's usage `before` and `after` it."""
    if said is None:
        raise Unstorable("a journal cannot name one of its conversations")
    seal = {"value": series.encode(value), "said": said, "ending": None}
    seal["spent"] = usage_to_json(spent_since(before, after))
    dump(seal)
    return seal


def noted(before: list[Entry], after: list[Entry]) -> Entry:
    """Return the field of a seal that has the changes to its loops' notes."""
    changes = [changed_notes(old, new) for old, new in zip(before, after, strict=True)]
    return {"notes": to_plain(changes)} if any(changes) else {}


async def replay(
    record: CallRecord, entry: Entry, conversations: LoopConversations, notes: Sequence[Entry] = ()
) -> Any:
    """Leave a call as its sealed work left it, and return that work's value."""
    call = record.call
    journal = record.journal
    series = UntypedSeries()
    for own, changes in zip(notes, entry.get("notes", ()), strict=False):
        restore_notes(own, changes)
    try:
        value = series.decode(entry["value"])
        if "cycles" in entry:
            call.result.feedback = series.decode(entry["feedback"])
            records = records_from_json(entry["cycles"], series.decode)
            call.span.keep_history(records, entry["returns"])
    except Unstorable as problem:
        journal.fail(journal.replay_error(call, str(problem)))
    if (restore := conversations.restoring(entry["said"])) is not None:  # unless it was erased
        before = dict(conversations_of(call).written)
        await restore()
        for key, history in conversations_of(call).written.items() if "reply" in entry else ():
            ends = history.messages[-1:] if history is not before.get(key) else ()
            if ends and fingerprint(message_to_json(ends[0])) == entry["reply"]:
                call.span.note_last_said(ends[0])
    record.count(usage_of(entry, "spent"))
    if entry["ending"] is not None:
        restore_ending(call.result, entry["ending"])
        call.has_ending = True
    return value


async def rows_of(journal: Journal, steps: list[str]) -> list[Row]:
    """Return the entries of these steps, which are in order, and of all beneath them."""
    await journal.writer.flush()
    found: list[Row] = []

    def take(rows: list[Row]) -> None:
        found.extend(rows_in(rows, steps))

    if steps and (first := await journal.store.find(journal.run_id, steps[0])) is not None:
        await each_page(journal.store, journal.run_id, take, after=first.position - 1)
    return found


def rows_in(rows: list[Row], steps: list[str]) -> list[Row]:
    beneath = tuple(f"{step}{mark}" for step in steps for mark in "/:#")
    return [row for row in rows if row.key in steps or row.key.startswith(beneath)]


def can_empty(record: CallRecord, rows: list[Row], *, is_completed: bool = True) -> bool:
    """Say whether nothing needs these: no later try, no files, and no start that attempts share."""
    if may_go_on(record.journal.run_id, rows, is_completed=is_completed):
        return False
    return not any(
        '"edit":{' in row.body or is_shared_outside(record.call, row.body) for row in rows
    )


def replace_message(journal: Journal, passed: Any) -> None:
    header = journal.header
    header["screens"] = header["screens"] or message_hash(header, header["message"]["value"])
    header["message"] = {"value": passed}
    journal.empty({HEADER: header})


def sealing(files_of: FindFiles, proceed: Handler) -> Handler:
    """The layer round a run's outermost call, which seals that if its guards have left text."""

    async def run(call: Call) -> Any:
        record = record_of(call)
        assert record is not None
        journal = record.journal
        conversations = LoopConversations(record)
        if "emptied" in journal.header and (seal := await journal.find(_OF_THE_RUN)) is not None:
            if "value" not in seal:
                journal.fail(_no_replay(journal.run_id))
            if seal["files"] is not None:
                await files_of(call).load(seal["files"])
            return await replay(record, seal, conversations)
        usage = call.result.usage
        output = await proceed(call)
        # An earlier owner may have left the mark of a guard that this replay has passed over.
        # It may have died after its last step, so that this one has had nothing to write.
        may_have_marks = journal.unsealed or not (journal.is_new or journal.is_mere_replay)
        if "guards" in journal.header and may_have_marks:
            output = call.unwrap(output)
            await _seal_run(record, output, usage, conversations, files_of(call))
        return output

    return run


async def _seal_run(
    record: CallRecord, output: Any, usage: Usage, conversations: LoopConversations, files: Any
) -> None:
    call = record.call
    journal = record.journal
    rows = await _all_rows(journal)
    unchecked = UncheckedText(journal.run_id, journal.header, rows)
    if not unchecked or may_go_on(journal.run_id, rows, is_completed=call.result.completed):
        return

    def write(seal: Entry) -> None:
        if not call.span.interrupted:
            journal.note(_OF_THE_RUN, seal)
            record.forget_outputs()
            _replace(journal, unchecked, is_aborted=False)

    try:
        write(await _seal_of_run(call, output, usage, conversations, files))
    except CANNOT_ENCODE:
        # No replay can follow, so this waits for the memory and the files, which may yet fail. A
        # run round this one must be able to replay it.
        if unchecked.is_in_a_value() and "nested" not in journal.header:
            call.on_end = (lambda _: write({}), *call.on_end)


async def _seal_of_run(
    call: Call, output: Any, usage: Usage, conversations: LoopConversations, files: Any
) -> Entry:
    result = call.result
    homes = (home for home, _ in conversations_of(call).written)
    outlasts_call = may_pass_turns_on(call) or any(isinstance(home, Memory) for home in homes)
    series = UntypedSeries()
    said = conversations.to_json() if outlasts_call else []
    seal = seal_of(output, usage, call.usage, said, series)
    seal["feedback"] = series.encode(result.feedback)
    seal["cycles"] = records_to_json(list(result.history), series.encode)
    seal |= {"returns": result.returns, "ending": ending_to_json(result), "files": None}
    if files is not None:
        seal["files"] = await files.save(each.changes for each in result.history)
        if seal["files"] is None:
            raise Unstorable("its files are too large")
    return seal


def _no_replay(run_id: str) -> ReplayError:
    return ReplayError(
        f"Run {run_id!r} has finished, and cannot be replayed: its steps held text that a guard "
        "had not passed, and its output, conversations or files have no stored form. read_run has "
        "its outcome. To replay such runs, have the flow return a value that a step could."
    )


async def empty_aborted_run(journal: Journal) -> None:
    """Empty what the guards of a run have left, now that nothing can resume it."""
    if unchecked := UncheckedText(journal.run_id, journal.header, await _all_rows(journal)):
        _replace(journal, unchecked, is_aborted=True)


async def _all_rows(journal: Journal) -> list[Row]:
    await journal.writer.flush()
    return await all_rows(journal.store, journal.run_id)


def _replace(journal: Journal, unchecked: UncheckedText, *, is_aborted: bool) -> None:
    """Queue them with no `await` between, nor after a seal, so that one write has all or none."""
    entries = unchecked.replacements(is_aborted=is_aborted)
    journal.header = entries[HEADER]
    journal.empty(entries, unchecked.copies())
