"""One run's journal, while this process owns it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from typing import TYPE_CHECKING, NoReturn

from ..kernel.call import Call
from ..runtime.semaphore import Semaphore
from ..runtime.tasks import task_finder
from ..values.errors import ReplayError, StoreError
from ..values.traits import Shape
from ..values.usage import NOTHING_SPENT, Usage
from .answers import Answers
from .checkpoints import LATEST, Checkpoint, is_pruned, read_checkpoint
from .fields import KnownFields
from .format.entries import (
    HEADER,
    OUTCOME,
    PAID,
    QUESTION,
    REPLY,
    ROOT,
    Entry,
    dump,
    holders_of,
    load,
    usage_of,
)
from .idle import IdleDetector
from .leftovers import Leftovers
from .notices import notice_key
from .reader import Reader
from .redactions import Redactions
from .requests import MARK, RequestLog
from .store import Lease, Row, Store
from .unchecked import is_left, keys_above
from .writer import BatchWriter

if TYPE_CHECKING:
    from .emptied_rounds import RoundsText
    from .record import CallRecord
    from .shared_messages import SharedMessage

FORMAT = 3
OWN_MEMORY = "#memory-"  # and a hash, for each memory that an agent of the run has as its own
EMPTIED = "its early cycles have been emptied of text that a guard had not passed"
_READABLE = (1, 2, 3)
_INDEPENDENT = (Shape.MAP, Shape.PARALLEL)  # of which no step is given what another made


def checked_header(run_id: str, header: Entry) -> Entry:
    if header.get("format") not in _READABLE:
        raise StoreError(
            f"Run {run_id!r} has journal format {header.get('format')!r}, and this release reads "
            f"formats up to {FORMAT}. Upgrade loopwright."
        )
    return header


def in_current_format(header: Entry) -> Entry:
    """Return the fields that bring a header up to date. A replay still needs its first format."""
    if header["format"] == FORMAT:
        return {}
    return {"format": FORMAT, "first_format": header.get("first_format", header["format"])}


def salt_of(header: Entry) -> str:
    """Return what goes into the hashes of things that a run never stores. A fork keeps it."""
    return str(header.get("context_salt", header["nonce"]))


def is_in_loop(call: Call) -> bool:
    return any(each.span.shape is Shape.LOOP for each in call.lineage() if each is not call)


class Journal:
    """Reads and writes one run's entries. `stop` ends the run: with an error, or else aborted."""

    def __init__(
        self,
        store: Store,
        lease: Lease,
        stop: Callable[[Exception | None], object],
        retry_failed: bool,
    ) -> None:
        self.store = store
        self.lease = lease
        self.run_id = lease.run_id
        self.is_new = lease.epoch == 1 and lease.before.status == "pending"  # and so empty
        self.was_paused = lease.before.status == "paused"
        self.header: Entry = {}
        self.broken: Exception | None = None  # raised again and again, in case a step swallows it
        self.changed = False
        self.retry_failed = retry_failed
        self.claims: dict[str, list[Entry]] = {}  # of earlier runs, by series: see `kernel/once.py`
        self.own_memories: dict[str, list[str]] = {}  # the addresses of earlier runs', by key
        self.replies: dict[str, list[tuple[str, str]]] = {}  # by row: see `replies.py`
        self.redactions = Redactions()
        self.answers = Answers(self.note, self.write)
        self.idle = IdleDetector(lease.run_id, stop)
        self.leftovers = Leftovers(self)
        self.writer = BatchWriter(store, lease, stop)
        self.recorded = NOTHING_SPENT  # by the effects of earlier runs
        self.counted = NOTHING_SPENT  # the part of that which this run's results have
        self.left_in_rows = NOTHING_SPENT  # the part of the rest that stages answer for
        self._reader = Reader(store, lease.run_id)
        self.find = self._reader.find
        self.look = self._reader.look
        self.wait_for_queries = self._reader.wait_for_queries
        self.find_at_hand = self._reader.find_at_hand
        self.current_task = task_finder()
        self.unreached_of = self._reader.unreached_of
        self.last_child_of = self._reader.last_child_of
        self.requests = RequestLog(store, self.note, self._find_for_requests)
        self.known_fields = KnownFields(lambda: self.header)
        self.checkpoint = Checkpoint()  # the latest
        self.checkpointing = Semaphore(1)
        self.starting = Semaphore(1)  # see `rivals.py`
        self.is_pruned = False
        self.unsealed = 0  # how many of this owner's guards may have left unchecked text
        self.loops: dict[str, RoundsText] = {}  # those at work that save themselves, by flow's key
        self.sharing: dict[str, SharedMessage] = {}  # the maps and the like at work, by key
        self.above_marks: set[str] = set()  # the calls in which earlier owners' guards left text
        self.failing: dict[Call, Exception] = {}  # whose failures are on their way to the store
        self.has_failed = False  # so a job that is still at work fails with it
        self.may_reopen = False  # whether `retry_failed` or a larger budget could change its past
        # By each call above such a failure, its children on the way there, while that is known.
        self._reopenable: dict[str, set[str]] | None = {}
        self.calls = 0  # that this run has made or replayed
        self.outer: Journal | None = None  # of the run of which this is a step
        self._emptyings = 0  # so that each has a notice of its own
        self._revised = False
        self._passed = 0  # the latest revision that the replay has come past
        self._spent: dict[str, Usage] = {}

    @property
    def nonce(self) -> str:
        return str(self.header["nonce"])

    @property
    def is_mere_replay(self) -> bool:
        """Whether the run had finished, and this owner has added nothing to it so far."""
        return self.lease.before.status == "finished" and not self.changed

    def may_do_work(self, call: Call) -> bool:
        """Say whether the run is unfinished, or its outermost call may take up what failed."""
        is_finished = self.lease.before.status == "finished"
        return not is_finished or self.retry_failed or "budget" in call.options

    async def read(self) -> None:
        """Go through the journal once, for its header, its answers, its claims and its spending."""
        if self.is_new:
            return
        if latest := await read_checkpoint(self.store, self.run_id):
            self.checkpoint = latest
            self.is_pruned = await is_pruned(self.store, self.run_id, latest)
            self.recorded = latest.recorded
            self._spent = dict(latest.spent)
            self.requests.go_on_from(latest.requests)
            for name, loop in latest.loops.items():
                if "had_text" in loop:
                    self.above_marks.update(keys_above(name))
        await self._reader.scan(self._take_page, self.checkpoint.covered)

    def note_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        if self.may_reopen:  # so that an endless run's memory does not grow
            self.note_reopenable(None)
        self.note(f"{LATEST}-{checkpoint.number}", checkpoint.to_json())
        self.note(LATEST, checkpoint.to_json())

    def go_back(self, call: Call, why: str) -> None:
        """Void the checkpoints, because a loop must replay the rounds that they cover."""
        if self.is_pruned:
            self.fail(self.replay_error(call, f"{why}, and its early cycles have been pruned"))
        if self.checkpoint.emptied:
            self.fail(self.replay_error(call, f"{why}, and {EMPTIED}"))
        number = self.checkpoint.number + 1
        self.note_checkpoint(Checkpoint(number, oldest=number + 1))
        self._reader.find_skipped_too()

    def _take_page(self, rows: list[Row]) -> None:
        for _, key, body in rows:
            if "#" in key:
                if MARK in key:
                    self.requests.take_in(key, load(self.run_id, key, body))
                elif key.endswith(QUESTION):
                    asker = key.rpartition("/")[0]
                    self.answers.note_asker(load(self.run_id, key, body)["id"], asker)
                elif key.startswith(OWN_MEMORY):
                    self.own_memories[key] = load(self.run_id, key, body)["address"]
                elif PAID in key:
                    self._take_in(key, body)
                elif REPLY in key and not key.startswith(f"{ROOT}#"):
                    row = key.partition(REPLY)[2].partition("-")[0]
                    self.replies.setdefault(row, []).append((key, body))
                elif is_left(key, body):
                    self.above_marks.update(keys_above(key))
            elif '"usage":' in body or '"claim":' in body or key[0] == "?" or key == HEADER:
                self._take_in(key, body)

    def _take_in(self, key: str, body: str) -> None:
        if key == HEADER:
            self.header = checked_header(self.run_id, load(self.run_id, key, body))
        elif key[0] == "?":
            if (entry := load(self.run_id, key, body))["state"] == "offered":
                self.answers.offered[key[1:]] = entry
            elif entry["state"] != "asked":
                self.answers.note_asker(key[1:], "")  # which waits for it no longer
        elif key != OUTCOME:
            entry = load(self.run_id, key, body)
            for series_id in entry["claim"]["route"] if "claim" in entry else ():
                self.claims.setdefault(series_id, []).append(entry)
            usage = usage_of(entry)
            for holder in holders_of(entry):
                self._spent[holder] = self.spent_under(holder) + usage
            if "check" in entry:
                self.recorded += usage
                if "in_row" in entry:
                    self.left_in_rows += usage

    async def peek(self, key: str) -> Entry | None:
        """Return an entry as it is stored now, and leave it for `find`."""
        row = await self.store.find(self.run_id, key)
        return row and load(self.run_id, key, row.body)

    async def _find_for_requests(self, key: str) -> Entry | None:
        """No replay asks for a request's entry, so that may be taken from those at hand."""
        return (await self.find(key) if MARK in key else None) or await self.peek(key)

    def spent_under(self, key: str) -> Usage:
        """Return what earlier owners spent under the budget of the call with this key."""
        return self._spent.get(key, NOTHING_SPENT)

    def note(self, key: str, entry: Entry) -> None:
        """Write an entry soon."""
        if key[0] != "?" and key != HEADER and self.header.get("revision"):
            entry["revision"] = self.header["revision"]
        # A release that would misread the entry must refuse the run.
        if self.header["format"] != FORMAT or self.known_fields.have_changed:
            self.header |= in_current_format(self.header)
            self.known_fields.have_changed = False
            self.writer.put(HEADER, dump(self.header))
        if self.redactions.rewrite is not None and key != HEADER:
            entry = self.redactions.hide(entry)
        self.writer.put(key, dump(entry))
        self.changed = True

    def empty(self, entries: Mapping[str, Entry], copies: Entry | None = None) -> None:
        """Put entries in the place of unchecked text, and have the store empty its `copies`."""
        self.requests.forget(entries)
        for key, entry in entries.items():
            self.note(key, entry)
        self._note_emptied(copies or {})
        outer = self.outer
        while copies and outer is not None:  # which has this run's events and questions too
            calls = [f"{self.run_id} {key}" for key in copies["calls"]]
            outer._note_emptied(copies | {"calls": calls})
            outer = outer.outer

    def _note_emptied(self, copies: Entry) -> None:
        if copies and self.writer.events is not None:
            self.writer.events.hurry()
        self._emptyings += 1
        self.writer.put_last(notice_key("emptied", self._emptyings), dump(copies))

    async def write(self, key: str, entry: Entry) -> None:
        """Write an entry, and wait until it is stored."""
        self.note(key, entry)
        await self.writer.flush()

    @property
    def fault(self) -> Exception | None:
        """The error that ends the run, whatever its steps do with it."""
        return self.broken or self.writer.error

    def check(self) -> None:
        if (error := self.broken or self.writer.error) is not None:
            raise error

    def fail(self, error: Exception) -> NoReturn:
        self.broken = self.broken or error
        raise error from None

    def raise_if_binding(self, call: Call, entry: Entry, why: str) -> None:
        """End the run with a `ReplayError`, if the entry that the call differs from still holds."""
        if self.holds(entry):
            self.fail(self.replay_error(call, why))

    def holds(self, entry: Entry) -> bool:
        """Say whether a replay must agree with the entry: it `binds`, or is at-most-once."""
        return self.binds(entry) or "once" in entry

    def binds(self, entry: Entry) -> bool:
        """Say whether nothing that the replay has come past is newer than the entry.

        A reopened failure may change what follows it, but is no excuse for a change before it.
        """
        return bool(entry.get("revision", 0) >= self._passed)

    def advance_revision(self, entry: Entry) -> None:
        """Note that the replay has reached an entry of a later revision."""
        if "revision" in entry:
            self._passed = max(self._passed, entry["revision"])

    def replay_error(self, call: Call, why: str) -> ReplayError:
        way_on = ""
        if is_in_loop(call):
            way_on = (
                " A CycleFlow can gain a step, and so can a SequentialFlow in a loop: it runs from "
                "the next cycle on."
            )
        return ReplayError(
            f"{call.path!r} no longer fits the journal of run {self.run_id!r}: {why}. Resume with "
            "the flow and message that started the run, or start again under a new run_id, which "
            f"repeats all its effects.{way_on}"
        )

    def note_reopenable(self, key: str | None) -> None:
        """Note that a resume may try the failure under this key again, or one that is anywhere."""
        self.may_reopen = True
        if key is None or self._reopenable is None:
            self._reopenable = None
            return
        below = key.replace(":", "/")
        for above in keys_above(below):
            self._reopenable.setdefault(above, set()).add(below)
            below = above

    def may_change(self, flow: CallRecord, children: Set[str] = frozenset()) -> bool:
        """Say whether a reopened failure, outside these children, may change what a flow has."""
        if self._reopenable is None:
            return True
        road = [(flow, children), *((above, {below.key}) for above, below in flow.links())]
        return any(
            not self._reopenable.get(above.key, set()) <= own
            for above, own in road
            if above.key not in self.sharing or above.span.shape not in _INDEPENDENT
        )

    def reopen(self, key: str, entry: Entry) -> None:
        """Drop a recorded failure for good, so that its work runs again."""
        self.revise()
        self.note(key, {**entry, "state": "open"})

    def revise(self) -> None:
        """From here on the run may differ from its journal, whose later entries may be replaced."""
        if not self._revised:
            self._revised = True
            self._passed = self.header["revision"] = self.header.get("revision", 0) + 1
            self.note(HEADER, self.header)
