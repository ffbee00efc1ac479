"""One loop's checkpoints: saving all that its finished rounds have left, and taking that up again.

A replay of those rounds would leave more than the loop's records. It would also count their usage,
rebuild their conversations, and move the counters from which the flow's later keys are made. Each
of these is saved, so that the rounds after a checkpoint cannot tell that the others were skipped.
A loop whose state has no stored form goes without a checkpoint, and is replayed as a whole.
"""

from __future__ import annotations

import math
import re
from functools import partial
from typing import Any, NamedTuple

from ..kernel.call import Call
from ..kernel.once import is_in_series
from ..layers.inbox import claim_inbox, reader_of
from ..layers.memory.checkpoint import LoopConversations
from ..values.history import LoopState
from ..values.loop_rules import best_cycle
from ..values.result import is_unfinished_work
from ..values.span import Place
from ..values.usage import spent_since
from .checkpoints import Sweep
from .format.codec import Unstorable
from .format.entries import Entry, dump, round_of, segment_of, usage_of, usage_to_json
from .format.untyped import UntypedSeries
from .history import records_to_json, state_from_json, state_to_json
from .record import CallRecord, record_of
from .store import Row

# Both must have passed since the last checkpoint. So a resume replays about this many calls, and a
# short loop keeps all its steps in the result.
CALLS = 250
ROUNDS = 10
SHARE = 0.25  # the most that saved states may take, beside the steps that they stand for

_FIRST_PART = re.compile("[^/:#]*")


class Saved(NamedTuple):
    """A loop's state, and the values that `Rounds` keeps beside it."""

    state: LoopState
    values: dict[str, Any]


class LoopCheckpoints:
    """The checkpoints of a loop whose first round has not begun."""

    def __init__(self, record: CallRecord, outer: tuple[Place, ...]) -> None:
        self._record = record
        self._call = call = record.call
        self._journal = record.journal
        self._group = segment_of(*outer)
        self._name = _name(record, outer)
        self._conversations = LoopConversations(call)
        self._usage_before = call.result.usage
        self._counts_before = self._counts()
        _ = record.given_hash  # now, before a step can change the message in place
        self._calls = self._journal.calls  # at the last checkpoint
        self._round = 0  # likewise
        self._interval = CALLS
        self._has_collected = False

    async def restore(self) -> Saved | None:
        """Take up the loop's latest checkpoint, if it has one that still holds."""
        record = self._record
        call = self._call
        journal = self._journal
        if (latest := journal.checkpoint.loops.get(self._name)) is None:
            return None
        entry = await journal.find(latest["state"]) or await journal.peek(latest["state"])
        assert entry is not None
        if entry["check"] != record.given_hash:
            journal.raise_if_binding(call, entry, "it was given another message")
            journal.go_back(call, "it was given another message")
            return None
        if journal.retry_failed and entry["collected"] and not journal.is_pruned:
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
        self._round = state.number
        self._interval = entry["interval"]
        self._has_collected = entry["collected"]
        return Saved(state, values)

    def is_due(self, number: int) -> bool:
        """Say whether to save after this round. A replay does not, or each would write again."""
        has_worked = self._journal.calls - self._calls >= self._interval
        return has_worked and number - self._round >= ROUNDS and not self._record.replaying

    async def save(self, saved: Saved) -> None:
        journal = self._journal
        number = saved.state.number
        calls = journal.calls - self._calls
        self._calls = journal.calls
        self._round = number
        try:
            entry = self._to_json(saved)
            size = len(dump(entry))
        except (Unstorable, TypeError, ValueError):
            self._interval *= 2  # so that trying costs next to nothing in the long run
            return
        async with journal.checkpointing:
            await journal.writer.flush()
            covers = partial(self._covers, number, entry["counts"])
            sweep = Sweep(journal.checkpoint, self._name, covers)
            await sweep.run(journal.store, journal.run_id)
            self._has_collected |= sweep.has_collected
            # A state that keeps growing is saved less often, so it never outweighs the entries.
            self._interval = max(CALLS, math.ceil(calls * size / SHARE / max(sweep.size, 1)))
            key = f"{self._name}-{journal.checkpoint.number + 1}"
            journal.note(
                key, entry | {"interval": self._interval, "collected": self._has_collected}
            )
            journal.note_checkpoint(sweep.checkpoint(number, key))
            journal.requests.start_afresh()

    def _to_json(self, saved: Saved) -> Entry:
        call = self._call
        if (said := self._conversations.to_json()) is None:
            raise Unstorable("a journal cannot name one of its conversations")
        best = best_cycle(saved.state.records) if call.span.returns == "best" else None
        reader = reader_of(call)
        series = UntypedSeries()
        return {
            "check": self._record.given_hash,
            "loop": state_to_json(saved.state, series.encode),
            "values": {name: series.encode(each) for name, each in saved.values.items()},
            "best": best and records_to_json([best]),  # for readers that lack the flow's classes
            "said": said,
            "spent": usage_to_json(spent_since(self._usage_before, call.result.usage)),
            "counts": self._counts(),
            "inbox": reader and reader.save(),
            "unfinished": call.span.forgot_unfinished
            or any(map(is_unfinished_work, call.result.steps)),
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
        """Say whether a row belongs to the rounds up to this one, or `None` if to a later one."""
        own = self._record.key
        if not row.key.startswith(own) or row.key[len(own) : len(own) + 1] not in ("/", ":", "#"):
            return False
        # An attempt round the loop may fail, and the next one must find what this one has started.
        if '"claim":' in row.body and is_in_series(self._call):
            return False
        part = _FIRST_PART.match(row.key, len(own) + 1)[0]  # type: ignore[index]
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


def _name(record: CallRecord, outer: tuple[Place, ...]) -> str:
    return f"{record.key}#loop{segment_of(*outer)}"


def forgo_checkpoint(call: Call, outer: tuple[Place, ...]) -> None:
    """Have a loop that does not resume from its checkpoint find the entries that it covers."""
    if (record := record_of(call)) and _name(record, outer) in record.journal.checkpoint.loops:
        record.journal.go_back(call, "its loop no longer resumes from a checkpoint")
