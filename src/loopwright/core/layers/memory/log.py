"""The log behind a memory.

It has two readings. The *transcript* is its entries in order, for people. A *conversation* is what
one agent's model is sent, which differs once old turns have been summarised.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from ...runtime.semaphore import Semaphore
from ...runtime.tasks import Future
from ...values.errors import ConfigError
from ...values.messages import Message, message_to_json
from ...values.snapshot import fingerprint

Messages = tuple[Message, ...]

IMPORTED = "added-"  # begins the id of an entry that `Memory.extend` made


class LogEntry(NamedTuple):
    """Adds a message to the end of an agent's conversation."""

    id: str
    at: float | None
    agent: str
    message: Message
    run_id: str | None = None
    is_hidden: bool = False  # from the transcript, as a summary is
    writer: str = ""  # the call that added it, and may revise it: see writer.py
    digest: str = ""  # of the message, if there is a writer


class Removal(NamedTuple):
    """Takes back some of a writer's entries, such as those of an attempt that went on to fail."""

    agent: str
    writer: str
    ids: Sequence[str]


class Selection(NamedTuple):
    """Makes a conversation just these of its entries, in this order. The transcript stays."""

    agent: str
    ids: Sequence[str]


class Mark(NamedTuple):
    """Stands for an entry that a writer has added, without its text."""

    digest: str
    id: str


class Receipt(NamedTuple):
    """Says that a call of a stored run has ended, so that a replay of it adds nothing.

    It holds no text, so it can outlast a clear or a rewind, which no replay then undoes.
    """

    writer: str
    marks: Sequence[Mark]
    outcome: str  # the run's revision and a digest of the last turn: equal in a mere replay
    compacted: bool  # if so, taking the entries out would lose the turns that a summary replaced


class LegacyReceipts(NamedTuple):
    """Receipts of format 1, by writer, which `legacy.py` reads."""

    receipts: dict[str, Sequence[Any]]


Change = LogEntry | Removal | Selection | Receipt | LegacyReceipts


class Stage(Enum):
    """How far the call that makes an offer has come."""

    WORKING = auto()  # it reports turns that a failed attempt may yet take back
    STOPPED = auto()  # by a failure or a cancellation, and its stored run may be resumed
    PAUSED = auto()
    ABANDONED = auto()  # aborted, or stopped with no store to resume from
    FINISHED = auto()

    @property
    def is_last(self) -> bool:
        return self in (Stage.ABANDONED, Stage.FINISHED)

    @property
    def has_caught_up(self) -> bool:
        """Whether a replay is sure to have come as far as the earlier runs did."""
        return self in (Stage.PAUSED, Stage.FINISHED)


class Contents:
    """What a log's changes add up to: the conversations, and what each writer has put in."""

    def __init__(self, changes: Iterable[Change] = ()) -> None:
        self.conversations: dict[str, list[LogEntry]] = {}
        self.transcript: list[LogEntry] = []  # with what summaries have replaced
        self.shown: list[Any] = []  # the start of that, as `Memory.transcript` has given it out
        self.marks: dict[str, list[Mark]] = {}
        self.receipts: dict[str, Receipt] = {}
        self.legacy_receipts: dict[str, Sequence[Any]] = {}
        # What a model agent has worked out about each conversation: see `llm/transcript.py`.
        self.measured: dict[str, Any] = {}
        self._messages: dict[str, Messages] = {}  # so that a turn need not go through all entries
        for change in changes:
            self.apply(change)

    def messages(self, agent: str, without: str = "") -> Messages:
        """Return a conversation, leaving out the entries of the writer `without`."""
        entries = self.conversations.get(agent, [])
        if left_out := {mark.id for mark in self.marks.get(without, ())}:
            return tuple(entry.message for entry in entries if entry.id not in left_out)
        known = self._messages.get(agent, ())
        if len(known) < len(entries):
            known += tuple(entry.message for entry in entries[len(known) :])
            self._messages[agent] = known
        return known

    def apply(self, change: Change) -> None:
        if isinstance(change, LogEntry):
            self.conversations.setdefault(change.agent, []).append(change)
            if not change.is_hidden:
                self.transcript.append(change)
            if change.writer:
                self.marks.setdefault(change.writer, []).append(Mark(change.digest, change.id))
        elif isinstance(change, Receipt):
            self.marks[change.writer] = list(change.marks)
            self.receipts[change.writer] = change
            self.legacy_receipts.pop(change.writer, None)
        elif isinstance(change, Removal):
            gone = set(change.ids)
            entries = self.conversations.get(change.agent, [])
            self._replace(change.agent, [entry for entry in entries if entry.id not in gone])
            self.transcript = [entry for entry in self.transcript if entry.id not in gone]
            self.shown = []
            self._unmark(change.writer, gone)
        elif isinstance(change, Selection):
            known = {entry.id: entry for entry in self.conversations.get(change.agent, [])}
            self._replace(change.agent, [known[each] for each in change.ids if each in known])
        else:
            self.legacy_receipts = dict(change.receipts)

    def clear(self, agent: str | None) -> None:
        """Forget one conversation or all, ahead of the log itself."""
        self.measured.clear()
        self.transcript = [entry for entry in self.transcript if agent not in (None, entry.agent)]
        self.shown = []
        gone: set[str] = set()
        for name in list(self.conversations):
            if agent in (None, name):
                gone.update(entry.id for entry in self.conversations[name])
                self._replace(name, [])
        for writer in self.marks.keys() - self.receipts.keys():
            self._unmark(writer, gone)

    def _unmark(self, writer: str, ids: set[str]) -> None:
        self.marks[writer] = [mark for mark in self.marks.get(writer, []) if mark.id not in ids]

    def _replace(self, agent: str, entries: list[LogEntry]) -> None:
        self._messages.pop(agent, None)
        if entries:
            self.conversations[agent] = entries
        else:
            self.conversations.pop(agent, None)


Plan = Callable[[Contents], Sequence[Change]]
"""Gives the changes to make to these contents. It is asked again if someone else wrote first."""

Filter = Callable[[list[Change]], list[Change]]
"""Gives those of a log's changes that are to stay."""


class Log:
    """A log that is held in this process. `StoredLog` keeps the same changes in a store.

    Its lock makes simultaneous calls wait for each other, so that each hears the one before.
    Writing does not need it.
    """

    def __init__(self, changes: Iterable[Change] = ()) -> None:
        self._changes = list(changes)
        self.contents = Contents(self._changes)
        self.is_loaded = True  # if not, `contents` is empty whatever a store holds
        # Locks are waited for in this order, so that two calls with two memories cannot deadlock.
        self.rank = ("", id(self))
        self._lock = Semaphore(1)

    async def lock(self, *, wait: bool) -> bool:
        """Take the lock, and say whether that was possible."""
        if not wait:
            return self._lock.try_acquire()
        await self._lock.acquire()
        return True

    def unlock(self) -> Future[None] | None:
        """Give the lock up. If that takes time, return what the caller must wait for."""
        self._lock.release()
        return None

    async def load(self) -> None:
        """Bring `contents` up to date with what other processes have written."""

    async def save(self) -> None:
        """Make a `clear` known to other processes."""

    async def append(self, plan: Plan) -> None:
        for change in plan(self.contents):
            if isinstance(change, Removal):  # what is taken back leaves the transcript too
                gone = set(change.ids)
                self._changes = [each for each in self._changes if _id_of(each) not in gone]
            self._changes.append(change)
            self.contents.apply(change)

    async def forget(self, keep: Filter) -> None:
        """Delete changes for good."""
        self._filter(keep)

    def clear(self, agent: str | None) -> None:
        self._filter(partial(without_agents, [agent]))

    def _filter(self, keep: Filter) -> None:
        self._changes = keep(self._changes)
        self.contents = Contents(self._changes)


def new_id() -> str:
    return os.urandom(8).hex()


def digest_of(messages: Sequence[Message]) -> str:
    return fingerprint(list(map(message_to_json, messages)))[:16]


def without_agents(agents: Sequence[str | None], changes: list[Change]) -> list[Change]:
    """The filter of a clear. `None` stands for every agent."""
    return [
        change
        for change in changes
        if isinstance(change, Receipt | LegacyReceipts)
        or not (None in agents or change.agent in agents)
    ]


def before_entry(entry_id: str, changes: list[Change]) -> list[Change]:
    """The filter of a rewind. Later summaries go too, which brings back what they replaced."""
    entries = Contents(changes).transcript
    ids = [entry.id for entry in entries]
    if entry_id not in ids:
        raise ConfigError(
            f"This memory has no entry {entry_id!r}, so nothing was forgotten. "
            "Pass the id of an entry of `await memory.transcript()`."
        )
    first = ids.index(entry_id)
    while first and entries[first].message.role == "tool":  # no call may be left without a result
        first -= 1
    cut = next(index for index, change in enumerate(changes) if change is entries[first])
    return changes[:cut] + without_agents([None], changes[cut:])


def _id_of(change: Change) -> str | None:
    return change.id if isinstance(change, LogEntry) else None
