"""One loop's checkpoints: saving all that its finished rounds have left, and taking that up again.

A replay of those rounds would leave more than the loop's records. It would also count their usage,
rebuild their conversations, and move the counters from which the flow's later keys are made. Each
of these is saved, so that the rounds after a checkpoint cannot tell that the others were skipped.
A loop whose state has no stored form goes without a checkpoint, and is replayed as a whole.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..kernel.call import Call
from ..kernel.once import is_shared_outside
from ..layers.inbox import claim_inbox, reader_of
from ..values.errors import ReplayError
from ..values.history import LoopState
from ..values.loop_rules import best_cycle
from ..values.result import has_unfinished_work
from ..values.span import Place
from ..values.usage import spent_since
from .checkpoints import LATEST, Checkpoint, Sweep
from .emptied_rounds import FIRST_PART, Found, RoundsText
from .format.codec import Unstorable
from .format.entries import Entry, dump, round_of, segment_of, usage_of, usage_to_json
from .format.untyped import UntypedSeries
from .history import records_to_json, state_from_json, state_to_json
from .journal import EMPTIED
from .loop_conversations import LoopConversations
from .record import CallRecord, record_of
from .store import Row

# Both must have passed since the last checkpoint. So a resume replays about this many calls, and a
# short loop keeps all its steps in the result.
CALLS = 250
ROUNDS = 10
SHARE = 0.25  # the most that saved states may take, beside the steps that they stand for
# Each checkpoint lists all of a run's saved loops. Beyond so many, as in a map over short loops,
# another joins them only once it has had its `ROUNDS` or, if it has a limit, as many as `CALLS`.
MOST_LOOPS = 20


class Saved(NamedTuple):
    """A loop's state, and the values that `Rounds` keeps beside it."""

    state: LoopState
    values: dict[str, Any]


class LoopCheckpoints:
    """The checkpoints of a loop whose first round has not begun."""

    def __init__(self, record: CallRecord, outer: tuple[Place, ...], *, is_endless: bool) -> None:
        self._record = record
        self._is_endless = is_endless
        self._call = call = record.call
        self._journal = record.journal
        self._group = segment_of(*outer)
        self._name = _name(record, outer)
        self._conversations = LoopConversations.of_flow(record)
        self._usage_before = call.result.usage
        self._counts_before = self._counts()
        _ = record.given_hash  # now, before a step can change the message in place
        self._calls = self._journal.calls  # at the last checkpoint that was no interim one
        self._round = 0  # likewise
        self._calls_swept = self._calls  # at the last of either kind
        self._interval = CALLS
        self._has_collected = False
        self._text = RoundsText(record)
        # Whether its rounds since the last checkpoint may hold unchecked text, or that state may.
        self._has_text = record.key in self._journal.above_marks
        self._carries_text = False
        self._has_tried = False
        self._wiring = ""

    async def restore(self, wiring: str = "") -> Saved | None:
        """Take up the loop's latest checkpoint, if it has one that still holds.

        `wiring` is a hash of whatever else a saved state must agree with.
        """
        self._wiring = wiring
        record = self._record
        call = self._call
        journal = self._journal
        if (latest := journal.checkpoint.loops.get(self._name)) is None:
            return None
        entry = await journal.find(latest["state"]) or await journal.peek(latest["state"])
        assert entry is not None
        if entry.get("check") != record.given_hash:
            journal.raise_if_binding(call, entry, "it was given another message")
            journal.go_back(call, "it was given another message")
            return None
        if entry.get("wiring", "") != wiring:
            journal.go_back(call, "its nodes or their wiring have changed")
            return None
        if journal.retry_failed and entry["collected"] and not journal.is_pruned:
            if journal.checkpoint.emptied:
                journal.fail(_no_retry(call, journal.run_id))
            journal.go_back(call, "it is to retry its failures")
            return None
        if (restore_conversations := self._conversations.restoring(entry["said"])) is None:
            journal.go_back(call, "its conversations have changed")
            return None
        series = UntypedSeries()
        try:
            state = state_from_json(entry["loop"], series.decode)
            values = {name: series.decode(each) for name, each in entry["values"].items()}
        except Unstorable as problem:
            journal.go_back(call, str(problem))
            return None

        journal.advance_revision(entry)
        await restore_conversations()
        record.count(usage_of(entry, "spent"))
        counts = dict(entry["counts"])
        call.unplanned = counts.pop("")
        counts.pop("inbox")
        record.keys.counts.update(counts)
        if entry["inbox"] and (reader := claim_inbox(call)):
            reader.restore(*entry["inbox"])
        if entry["unfinished"]:
            call.span.forget_unfinished()
        calls, self._round = entry.get("interim", (0, state.number))
        self._calls -= calls
        self._interval = entry["interval"]
        self._has_collected = entry["collected"]
        if self._has_collected:
            journal.note_reopenable(None)
        self._carries_text = "carries_text" in entry
        if "text" in entry:
            self._text.restore(entry["text"])
        return Saved(state, values)

    def begin_with(self, carried: object) -> None:
        """Note what the first round to run is given, in which a guard will look for its text."""
        self._text.carried = (carried,)

    def is_due(self, number: int, carried: object) -> bool:
        """Say whether to save after this round, which hands `carried` to the next."""
        text = self._text
        text.carried = carried, text.carried[0]
        if text.unsealed:
            text.unsealed = 0
            self._has_text = True
            self._has_tried = False
        if (self._has_text or self._carries_text) and self._is_due_for_text():
            return self._has_room(number)
        if not self._is_time(number):
            return False
        # `retry_failed` could not go back behind a checkpoint, now that there are emptied entries.
        return self._has_room(number) and not (self._must_keep and self._journal.checkpoint.emptied)

    def _has_room(self, number: int) -> bool:
        loops = self._journal.checkpoint.loops
        is_long = number >= (ROUNDS if self._is_endless else CALLS)
        return is_long or len(loops) < MOST_LOOPS or self._name in loops

    def _is_time(self, number: int) -> bool:
        """A replay does not save by the count, or each would write again."""
        has_worked = self._journal.calls - self._calls >= self._interval
        return has_worked and number - self._round >= ROUNDS and not self._record.replaying

    def _is_due_for_text(self) -> bool:
        record = self._record
        journal = self._journal
        if self._has_tried or self._must_keep:
            return False
        # An owner that died just before this checkpoint leaves it to the end of the replay.
        return not record.replaying or not (
            record.is_in_the_past or record.has_ended or journal.unreached_of(record.key)
        )

    @property
    def _must_keep(self) -> bool:
        """Whether text stays for a resume that may reopen a failure. It cannot stay for ever."""
        return self._journal.may_reopen and not self._is_endless

    async def save(self, saved: Saved) -> None:
        journal = self._journal
        number = saved.state.number
        is_interim = not self._is_time(number)
        if not is_interim:
            self._calls = journal.calls
            self._round = number
        try:
            entry = self._to_json(saved)
            size = len(dump(entry))
        except (Unstorable, TypeError, ValueError):
            self._has_tried = True
            if not is_interim:
                self._interval *= 2  # so that trying costs next to nothing in the long run
            return
        async with journal.checkpointing:
            await journal.writer.flush()
            latest = journal.checkpoint
            covers = partial(self._covers, number, entry["counts"])
            found = None
            if self._has_text and not self._must_keep:
                # A start that attempts share keeps its text until the run ends, if that will.
                of_rounds = partial(self._is_of_rounds, number, entry["counts"])
                may_empty = of_rounds if self._is_endless else covers
                found = await self._text.find(latest.since(self._name), may_empty)
                self._has_text = False
            replaces_state = found is not None or self._carries_text
            if is_interim and not replaces_state:  # a guard that was at work has left nothing
                return
            reports = await self._text.find_reports() if replaces_state else {}
            sweep = Sweep(latest, self._name, covers)
            await sweep.run(journal.store, journal.run_id)

            # With no `await` from here on, one write has the checkpoint and what it lets go of.
            key = f"{self._name}-{latest.number + 1}"
            checkpoint = sweep.checkpoint(number, key)
            if replaces_state:
                checkpoint = self._let_go(checkpoint, found, reports)
            # What the loop's own variables hold of the text has mostly gone a round later.
            self._carries_text = found is not None and "carried" in saved.values
            self._has_tried = False
            self._text.move_on(latest.since(self._name))
            if self._text.has_had_any:
                checkpoint.loops[self._name]["had_text"] = True
            if is_interim:
                requests = journal.requests.latest_keys()
                checkpoint = replace(checkpoint, interim=latest.interim + 1, requests=requests)
                entry["interim"] = [journal.calls - self._calls, self._round]
            else:
                journal.requests.start_afresh()
                # A state that keeps growing is saved less often, so it never outweighs the entries.
                calls = journal.calls - self._calls_swept
                self._interval = max(CALLS, math.ceil(calls * size / SHARE / max(sweep.size, 1)))
            self._calls_swept = journal.calls
            self._has_collected |= sweep.has_collected
            journal.note(key, entry | self._own_fields())
            journal.note_checkpoint(checkpoint)

    def _own_fields(self) -> Entry:
        fields = {"interval": self._interval, "collected": self._has_collected}
        carries = {"carries_text": True} if self._carries_text else {}
        return fields | carries | {"text": self._text.to_json()}

    def _let_go(
        self, checkpoint: Checkpoint, found: Found | None, reports: dict[str, Entry]
    ) -> Checkpoint:
        """Empty what was found, and the loop's previous state. Return a checkpoint that says so."""
        journal = self._journal
        latest = journal.checkpoint
        entries = dict(found.entries) if found else {}
        self._text.replace_sent_messages()
        # That state may hold the text too, and one for each round would outweigh the entries.
        if self._name in latest.loops:
            entries[latest.loops[self._name]["state"]] = {}
        if latest.interim:
            bare = replace(latest, covered=(), spent={}, requests={})
            entries[f"{LATEST}-{latest.number}"] = bare.to_json()
        journal.empty(entries | reports, found and found.copies)
        firsts = [*latest.emptied[:1], *([found.first] if found else [])]
        return replace(checkpoint, emptied=(min(firsts, default=0), checkpoint.number))

    def _to_json(self, saved: Saved) -> Entry:
        call = self._call
        self._conversations.drop_abandoned()
        if (said := self._conversations.to_json()) is None:
            raise Unstorable("a journal cannot name one of its conversations")
        best = best_cycle(saved.state.records) if call.span.returns == "best" else None
        reader = reader_of(call)
        series = UntypedSeries()
        return {
            "check": self._record.given_hash,
            "wiring": self._wiring,
            "loop": state_to_json(saved.state, series.encode),
            "values": {name: series.encode(each) for name, each in saved.values.items()},
            "best": best and records_to_json([best]),  # for readers that lack the flow's classes
            "said": said,
            "spent": usage_to_json(spent_since(self._usage_before, call.result.usage)),
            "counts": self._counts(),
            "inbox": reader and reader.save(),
            "unfinished": call.span.forgot_unfinished or has_unfinished_work(call.result.steps),
        }

    def _counts(self) -> dict[str, int]:
        """Return the last number of each kind of numbered key directly beneath the flow."""
        reader = reader_of(self._call)
        counts = {"": self._call.unplanned, "inbox": reader.save()[0] if reader else 0}
        for name, count in self._record.keys.counts.items():
            if "+" not in name:  # a branch's, which has ended
                counts[name] = count
        return counts

    def _covers(self, number: int, counts: dict[str, int], row: Row) -> bool | None:
        """Like `_is_of_rounds`, for the rows that a resume can do without."""
        is_of_rounds = self._is_of_rounds(number, counts, row)
        # An attempt round the loop may fail, and the next one must find what this one has started.
        if is_of_rounds is False or is_shared_outside(self._call, row.body):
            return False
        return is_of_rounds

    def _is_of_rounds(self, number: int, counts: dict[str, int], row: Row) -> bool | None:
        """Say whether a row belongs to the rounds up to this one, or `None` if to a later one."""
        own = self._record.key
        if not row.key.startswith(own) or row.key[len(own) : len(own) + 1] not in ("/", ":", "#"):
            return False
        part = FIRST_PART.match(row.key, len(own) + 1)[0]  # type: ignore[index]
        if part.startswith(("loop", "sent-")):
            return False
        if "." in part:  # a place
            group, its_round = round_of(part)
            if group != self._group or not its_round:
                return False
            return its_round <= number or None
        name, _, count = part.rpartition("-")
        if not count.isdigit() or int(count) <= self._counts_before.get(name, 0):
            return False
        return int(count) <= counts.get(name, 0) or None


def _no_retry(call: Call, run_id: str) -> ReplayError:
    return ReplayError(
        f"retry_failed cannot reach the failures of {call.path!r} in run {run_id!r}: {EMPTIED}. "
        "Resume without retry_failed, or start a new run."
    )


def _name(record: CallRecord, outer: tuple[Place, ...]) -> str:
    return f"{record.key}#loop{segment_of(*outer)}"


def forgo_checkpoint(call: Call, outer: tuple[Place, ...]) -> None:
    """Have a loop that does not resume from its checkpoint find the entries that it covers."""
    if (record := record_of(call)) and _name(record, outer) in record.journal.checkpoint.loops:
        record.journal.go_back(call, "its loop no longer resumes from a checkpoint")
