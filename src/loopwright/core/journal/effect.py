"""One effect in a stored run: replayed if the journal has it, and otherwise done and recorded."""

from __future__ import annotations

from functools import partial
from typing import Any, NoReturn

import anyio

from ..kernel.call import Call
from ..kernel.effects import Work, begin_once
from ..kernel.failure import mark_of
from ..kernel.idempotency import idempotency_key
from ..kernel.once import Claim, Once, StartWatcher, handed_on, take_over
from ..kernel.protocols import Codec, Effect
from ..kernel.series import Start
from ..layers.budget import METERS
from ..layers.memory.conversation import SkippedTurns
from ..layers.withholding import WITHHELD
from ..values.checks import MAY_HOLD_COROUTINES, refuse_coroutines
from ..values.errors import RUN_ERRORS, AnswerError, OutcomeUnknown, Paused, StoreError
from ..values.messages import ToolCall
from ..values.redaction import redact_plain
from ..values.snapshot import capture
from ..values.text import shorten, to_plain, to_text
from ..values.usage import NOTHING_SPENT, Usage, spent_since
from .decisions import refusal_fields
from .failures import link_entry, link_to_failed_caller
from .format.codec import PLAIN, Unstorable
from .format.entries import TOO_WIDE, Entry, ending_to_json, restore_ending, usage_of, usage_to_json
from .format.errors import error_from_json
from .journal import Journal
from .late_values import AT_WORK, settled_entry
from .questions import listing_of_unknown
from .record import WORKING, CallRecord, Working
from .replay import Action, Case, decide
from .rivals import refuse_if_noted, take_start
from .set_order import has_loose_order, with_recorded_order
from .skipped import SkippedCode, fields_of_turns, replay_skipped, replay_turns
from .unchecked import UNKNOWN, why_it_differs

_MOST_LISTED = 2000  # characters of what a step was given, in the listing of its unknown outcome


def decoded(journal: Journal, call: Call, codec: Codec, entry: Entry, base: Any) -> Any:
    """Return an entry's value, or end the run if it no longer fits its type."""
    try:
        return codec.decode(entry, base)
    except Unstorable as problem:
        journal.fail(journal.replay_error(call, str(problem)))


class RecordedEffect(Working):
    """Replays or records one effect. The call's own work has no tag, and shares its entry."""

    __slots__ = (
        *("_call", "_journal", "_effect", "_tag", "_codec", "_once", "_base", "_earlier"),
        *("_tries", "_claim", "_start", "_unknown_id"),
    )

    def __init__(self, record: CallRecord, effect: Effect) -> None:
        self.record = record
        self.children = 0
        self._call = call = record.call
        self._journal = journal = record.journal
        self._effect = effect
        self._tag = tag = effect.tag
        self._codec = effect.codec or PLAIN
        self._once = effect.once
        self._earlier: Entry | None = None
        self._tries = 0  # how often an at-most-once effect has started in this place
        self._unknown_id = ""  # of the question that a kill would leave, once it has started
        self._claim: Claim | None = None
        self._start: Start | None = None  # which other attempts may share
        self.key = record.effect_key(tag) if tag else record.key
        # Taken now, because the work may change what it is given.
        self._base, self.check = capture(effect.given, journal.redactions.rewrite)
        if not tag and effect.given is call.message:
            record.known_hash = self.check

    async def run(self) -> Any:
        call = self._call
        record = self.record
        journal = self._journal
        journal.check()
        found = self._earlier = await journal.find(self.key) if self._tag else record.entry
        if journal.is_new and not (self._once or (found and "check" in found)):  # nothing to decide
            return await self._perform(self._effect.work)
        if found and AT_WORK in found:
            found = await settled_entry(journal, self.key, call.path, found[AT_WORK])
            record.entry = self._earlier = found
        if entry := found if found and "check" in found else {}:
            journal.advance_revision(entry)
            self._count(entry, "usage")
            self._tries = entry.get("once", 0)
            if self._tries:
                record.note_start()
        clash = self._stake_claim(self._once, entry) if self._once else None
        action = decide(Case(record, entry, self.check, self._once is not None, not self._tag))
        if action is Action.REFUSE_NEW and self._tag and await self._may_have_left_no_entry():
            action = Action.RUN
        match action:
            case Action.REPLAY_VALUE:
                if self._claim is not None:
                    self._share_replayed(entry, clash)
                if "delegated" in entry and self._once and self._once.only_delegates:
                    return await self._replay_children(entry)
                if "children" in entry:
                    await replay_skipped(record, entry)
                else:
                    self._replay_skipped(entry)
                return self._replay(entry)
            case Action.RUN:
                pass
            case Action.REPLAY_FAILURE:
                if self._claim is not None:
                    self._share_replayed(entry, None)
                raise self._replay_failure(entry)
            case Action.REFUSE_CHANGED:
                journal.fail(journal.replay_error(call, why_it_differs(entry)))
            case Action.REFUSE_NEW:
                why = "it is new, in a part of the run that has finished without it"
                journal.fail(journal.replay_error(call, why))
            case _:
                if action is Action.REOPEN:
                    journal.reopen(self.key, entry)
                # A deploy may have taken `at_most_once` off since this started.
                if self._tries and not self._once and not self._may_run_again():
                    return await self._supplied_outcome()
        if self._start is not None and "error" in entry:
            self._start.reopen()
        if self._once:
            return await self._run_once(self._once, clash, action)
        self._go_live()
        return await self._perform(self._effect.work)

    async def _may_have_left_no_entry(self) -> bool:
        """A decision is free to make again, and work that awaits agents may run round them."""
        effect = self._effect
        return not effect.wait or (effect.final is not True and await self.record.has_awaited())

    def _go_live(self) -> None:
        if self._tag or not self.record.calls_agents:
            self.record.go_live()

    def _stake_claim(self, once: Once, entry: Entry) -> Start | None:
        """Claim the start that this effect is, or return the one that it clashes with."""
        claim = self._claim = Claim.of(self._call, once)
        if claim is None:
            return None
        start_id = self.record.question_id(["start", self.check])
        if entry.get("check") == self.check and ("claim" in entry or self._tries):
            self._start = claim.take(None, entry.get("claim", {}).get("start", start_id))
            if not self._start.tries and self._tries:  # format 2 recorded no claims
                self._start.tries = self._tries
                self._start.is_from_earlier_run = True
            return None
        if (match := claim.match()) is None and (clash := claim.clash()) is not None:
            return clash
        self._start = claim.take(match, start_id)
        return None

    def _share_replayed(self, entry: Entry, clash: Start | None) -> None:
        """Leave the starts as this effect left them when it ran."""
        if clash is not None and self._claim is not None:
            self._claim.note_told(clash)
        elif self._start is not None and not self._start.has_outcome:
            is_outcome = self._tries or entry["state"] == "done"  # and not a copy of a failure
            self._start.entry = entry if is_outcome else None

    async def _run_once(self, once: Once, clash: Start | None, action: Action) -> Any:
        claim = self._claim
        start = clash or self._start or Start("")
        if not once.is_approval:
            await refuse_if_noted(self._call)
            if "rivals" in self._journal.header:
                await take_start(self._journal, self._call)
        await start.wait()
        was_cancelled = start.tries and not start.is_from_earlier_run
        if claim is not None and (clash or start.has_outcome or was_cancelled):
            self._go_live()
            return await self._perform(partial(self._take_over, claim, start))
        has_started = start.tries or (self._tries and action is not Action.RUN)
        if has_started and not self._may_run_again():
            return await self._supplied_outcome()
        self._go_live()
        return await begin_once(start, once, partial(self._begin, start))

    async def _take_over(self, claim: Claim, start: Start, _: Any) -> Any:
        """Give the outcome of another attempt's start, in place of doing the work."""
        if start is not self._start or not start.has_outcome:
            return claim.stand_back(self._call, start)
        if start.entry is None:
            return take_over(self._call, start)
        if start.entry["state"] != "done":
            raise handed_on(self._call, error_from_json(start.entry["error"]))
        restore_ending(self._call.result, start.entry)
        return decoded(self._journal, self._call, self._codec, start.entry, self._base)

    async def _begin(self, start: Start) -> Any:
        call = self._call
        journal = self._journal
        for each in call.lineage():
            if isinstance(each.agent, StartWatcher):
                await each.agent.before_start()
        self._tries += 1
        self.record.note_start()
        start.question_id = self._unknown_id = self.record.question_id(self._tries)
        unknown = OutcomeUnknown(
            journal.run_id, call.path, start.question_id, idempotency_key(call)
        )
        journal.answers.note_start(listing_of_unknown(unknown, self._what_it_was_given()))
        await journal.write(self.key, self._entry("started"))
        try:
            return await self._perform(self._effect.work)
        except Exception as error:
            start.error = error
            raise

    def _what_it_was_given(self) -> Entry:
        """Return what a person needs in order to find out whether the effect took place."""
        if WITHHELD.of(self._call):
            return {}
        name = "message"
        given = self._effect.given
        if isinstance(given, ToolCall):
            name, given = "arguments", given.args
            if self._once and self._once.used is not None:
                given = self._once.used
        plain = self._journal.redactions.hide(redact_plain(to_plain(given)))
        text = to_text(plain)
        return {name: plain if len(text) <= _MOST_LISTED else shorten(text, _MOST_LISTED)}

    def _may_run_again(self) -> bool:
        return self._journal.answers.take_run_again(self._question_id)

    @property
    def _question_id(self) -> str:
        """New for each try, so that one RUN_AGAIN can never start two."""
        shared = self._start and self._start.question_id
        return shared or self.record.question_id(self._tries)

    def _count(self, entry: Entry, field: str) -> None:
        if field in entry:
            self.record.count(usage_of(entry, field))
            for meter in () if self._tag else METERS.of(self._call):
                meter.charge(NOTHING_SPENT, self._call.agent)

    def _replay_skipped(self, entry: Entry) -> None:
        self._count(entry, "skipped")
        if "turns" in entry:
            replay_turns(self._call, entry)

    def _replay(self, entry: Entry) -> Any:
        if not self._tag:
            self.record.is_leaf = True
            restore_ending(self._call.result, entry)
        return decoded(self._journal, self._call, self._codec, entry, self._base)

    async def _replay_children(self, entry: Entry) -> Any:
        """Replay a value, and the agent that gave it, which restores that agent's own memory."""
        self.record.is_leaf = True
        token = WORKING.set(self)
        try:
            await self._effect.work(self._effect.given)
        finally:
            WORKING.reset(token)
        return decoded(self._journal, self._call, self._codec, entry, self._base)

    def _replay_failure(self, entry: Entry) -> Exception:
        self._replay_skipped(entry)
        self.record.is_leaf |= not self._tag
        if "refusal" in entry:  # a dataset asks its budgets whether they cut a row short
            for meter in METERS.of(self._call):
                meter.has_refused |= meter.depth == self._call.depth - entry["refusal"][2]
        error = error_from_json(entry["error"])
        link_entry(self._journal, error, self.key, entry)
        mark_of(error).is_replayed = True
        return error

    async def _supplied_outcome(self) -> Any:
        call = self._call
        journal = self._journal
        question_id = self._question_id
        unknown = OutcomeUnknown(journal.run_id, call.path, question_id, idempotency_key(call))
        try:
            if question_id not in journal.answers:
                raise unknown
            value = journal.answers.take(question_id, self._codec.hint)
        except (OutcomeUnknown, AnswerError) as error:
            listing = listing_of_unknown(unknown, self._what_it_was_given(), self._codec.hint)
            journal.note(f"{self.key}{UNKNOWN}{question_id}", {"id": question_id})
            await journal.answers.expect(listing)
            journal.fail(error)
        self.record.go_live()
        return await self._record_value(value, {})

    async def _perform(self, work: Work) -> Any:
        call = self._call
        record = self.record
        if self._tag:
            record.announce()
        before = call.result.usage
        token = WORKING.set(self)
        turns = code = None
        if self._once and not self._tag:
            turns = SkippedTurns(call, may_be_replayed=self._once.only_delegates)
        elif self._effect.final:
            code = SkippedCode(record, self.key)
            work = partial(code.run, work)
        try:
            value = await work(self._effect.given)
            if not self._tag:
                value = call.unwrap(value)
        except BaseException as error:
            skipped = self._skipped(before, turns)
            if self._is_pausing(error):
                self._leave_open()
            elif self._once or not self.children:
                await self._record_failure(error, skipped)
            raise
        finally:
            WORKING.reset(token)
        if code is not None and code.has_children:
            if self._effect.final is True or (self._can_store(value) and not code.has_left_work):
                return await self._record_value(value, code.fields())
        elif self._effect.final or self._once or not self.children:
            return await self._record_value(value, self._skipped(before, turns))
        if not self._tag and record.order is not None:
            record.order.finish()
            if record.keys.has_tasks:
                from .task_output import with_recorded_output

                value = await with_recorded_output(call, value)
        if not self._tag and has_loose_order(value):
            return await with_recorded_order(call, value)
        return value

    def _can_store(self, value: Any) -> bool:
        try:
            self._codec.encode(value, self._base)
        except Unstorable:
            return False
        return True

    def _is_pausing(self, error: BaseException) -> bool:
        """Say whether an approved effect is ending only because its children wait for a person."""
        if not (self._once and self._once.is_approval and self.children):
            return False
        was_cancelled = not isinstance(error, Exception)
        return isinstance(error, Paused) or (was_cancelled and bool(self._journal.idle.questions))

    def _leave_open(self) -> None:
        """Take back the mark of a start. A run pauses only when nothing is under way in it."""
        record = self.record
        self._journal.answers.note_end(self._unknown_id)
        record.is_leaf = False
        record.calls_agents = True
        record.entry = record.describe("begun") | record.spending(self._earlier)
        self._journal.note(self.key, record.entry)

    def _skipped(self, before: Usage, turns: SkippedTurns | None) -> Entry:
        """Return what the children of a recorded effect spent and said: a replay skips them."""
        said = turns.finish() if turns else None
        if not self.children:
            return {}
        own = before + self.record.unrecorded
        entry: Entry = {"skipped": usage_to_json(spent_since(own, self._call.result.usage))}
        if turns and turns.must_be_replayed:
            entry["delegated"] = True
        if said:
            entry |= fields_of_turns(self._call, said)
        return entry

    async def _record_value(self, value: Any, more: Entry) -> Any:
        try:
            fields, value = self._codec.encode(value, self._base)
        except Unstorable as problem:
            if type(value) in MAY_HOLD_COROUTINES:  # the same error as with no store
                refuse_coroutines(value, self._call.agent.name)
            self._refuse(str(problem))
        if self._journal.redactions.rewrite is not None:
            self._journal.redactions.follow(self._call, fields["value"])
        if not self._tag:
            fields |= ending_to_json(self._call.result)
            self._call.keep(value)
        if self._start is not None and not self._start.has_outcome:
            self._start.succeed(self._call)
        described = self._entry("done")
        entry = {**described, **fields, **more}
        try:
            self._journal.note(self.key, entry)
        except ValueError:  # found only here, because a look at every number would slow each step
            self._journal.note(self.key, described | {"state": "open"})
            self._refuse(TOO_WIDE)
        if self._effect.wait or "usage" in entry:
            await self._journal.writer.flush()
        return value

    def leave_to_thread(self) -> Entry:
        """Return the entry of a step with no value yet, whose function may still give one."""
        if self._unknown_id:  # a resume lists it again, if the outcome stays unknown
            self._journal.answers.note_end(self._unknown_id)
        return self._entry("started" if self._once else "open")

    def late_fields(self, value: Any) -> Entry:
        """Return what such an entry gains with its value. Any thread may ask."""
        fields, _ = self._codec.encode(value, self._base)
        if self._journal.redactions.rewrite is not None:
            self._journal.redactions.follow(self._call, fields["value"])
        return {"state": "done", "took": self.record.describe("done")["took"]} | fields

    def _refuse(self, why: str) -> NoReturn:
        self._record_spending()
        step = f"{self._call.path!r}{self._tag and f' ({self._tag})'}"
        self._journal.fail(StoreError(f"The result of {step} cannot be stored: {why}."))

    async def _record_failure(self, error: BaseException, more: Entry) -> None:
        if not isinstance(error, Exception) or isinstance(error, RUN_ERRORS):
            self._record_spending()
            return
        refusal = refusal_fields(self._call, error)
        if refusal and self._tries and not self.children:
            self._tries -= 1  # it was refused before it could start
            if self._start is not None:
                self._start.tries -= 1
        stored = self._journal.redactions.record(error, self._call)
        entry = self._entry("failed") | {"error": stored} | refusal | more
        if self._journal.has_failed:
            entry["state"] = "open"
        link_entry(self._journal, error, self.key, entry)
        self._journal.failing[self._call] = error
        try:
            await self._journal.write(self.key, entry)
        except anyio.get_cancelled_exc_class():  # nobody will see the failure, or act on it
            self._journal.note(self.key, entry | {"state": "open"})
            raise
        finally:
            self._journal.failing.pop(self._call, None)
        link_to_failed_caller(self._call, error)

    def _record_spending(self) -> None:
        """A request that gave nothing to record has cost money all the same."""
        if self.record.unrecorded != NOTHING_SPENT:
            self._journal.note(self.key, self._entry("open"))

    def _entry(self, state: str) -> Entry:
        record = self.record
        entry: Entry = {"state": state} if self._tag else record.describe(state)
        entry["check"] = self.check
        entry |= record.spending(self._earlier)
        if self._tries:
            entry["once"] = self._tries
        if self._unknown_id and state in ("done", "failed"):
            self._journal.answers.note_end(self._unknown_id)
        if self._claim is not None and self._start is not None:
            entry["claim"] = self._claim.to_json(self._start)
        self._earlier = entry
        if not self._tag:
            record.entry = entry
            record.is_leaf = True
        return entry
