"""What runs and memories need from a database. A store keeps texts, and never looks inside them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple, Protocol

from ..layers.accounts import Reservation
from ..values.errors import ConfigError
from ..values.usage import NOTHING_SPENT, Usage

RunStatus = Literal["pending", "running", "paused", "finished", "failed", "cancelled", "aborted"]


@dataclass(frozen=True, slots=True)
class RunInfo:
    """One stored run. `flow` is the name of its outermost agent, and times are in UTC.

    `position` rises in the order in which runs were created. `due` is when a supervisor should
    resume it, if one should. `usage` is what it has spent so far.
    """

    run_id: str
    flow: str
    status: RunStatus
    created: datetime
    updated: datetime
    tags: Mapping[str, str] = field(default_factory=dict, hash=False)
    position: int = field(default=0, repr=False, compare=False)
    due: datetime | None = None
    usage: Usage = field(default=NOTHING_SPENT, repr=False)


def status_before(found: RunInfo) -> RunStatus:
    """Return the status to leave a run with, if nothing was done under the claim that found it."""
    return "cancelled" if found.status == "running" else found.status


def due_before(found: RunInfo) -> datetime | None:
    """Likewise for its `due`. A killed run was not cancelled on purpose, so it is due at once."""
    return datetime.now(UTC) if found.status == "running" else found.due


@dataclass(frozen=True, slots=True)
class Lease:
    """The right to write to a run. A later claim has a higher `epoch`, which ends this one."""

    run_id: str
    epoch: int
    before: RunInfo = field(repr=False)  # as the claim found it; "pending" for a new run


class Row(NamedTuple):
    """One journal entry. `position` rises in the order in which keys were first written."""

    position: int
    key: str
    body: str


class Signals(NamedTuple):
    """What other processes have left for a run: `sent` messages in all, and so many `pings`."""

    sent: int
    pings: int


class News(NamedTuple):
    """What a ping may be about.

    Attributes:
        answers: The answers that were handed in and not yet taken, as JSON, by question id.
        is_followed: Whether someone waits for the run's events.
    """

    answers: Mapping[str, str]
    is_followed: bool


class LogPage(NamedTuple):
    """Part of a memory's log, and the state of the whole at the same moment.

    Attributes:
        generation: Changes when a reader must forget what it has read, and start again.
        revision: The position of the latest row, or 0 for a memory that was never written.
        text: A memory that an earlier release stored as one text, in place of rows. It comes
            with the first page only.
        rows: `(position, body)` pairs, in order.
    """

    generation: str
    revision: int
    text: str | None
    rows: list[tuple[int, str]]


class MemoryLock(Protocol):
    """One caller's exclusive use of a memory. It lapses `seconds` after its last renewal."""

    @property
    def seconds(self) -> float: ...

    async def acquire(self) -> bool:
        """Take or renew the lock, and return false if a live caller has it."""
        ...

    async def release(self) -> None:
        """Give the lock up. If this is cancelled, it goes on in the background."""
        ...


class Store(Protocol):
    """Where runs and memories are kept. Every method raises `StoreError` when it cannot work.

    Keys and bodies are printable ASCII. Run ids, flow names and memory ids are any text.
    """

    @property
    def identity(self) -> str:
        """A text that is equal for two objects that were opened on the same store."""
        ...

    async def claim(
        self, run_id: str, *, flow: str | None = None, force: bool = False, if_due: bool = False
    ) -> Lease:
        """Become the run's only owner, and mark it running unless it has finished.

        An unknown run is created when `flow` is given, and is otherwise an `UnknownRunError`.
        Raises `RunAbortedError`, or `OwnershipError` while a live owner has it, unless `force`.
        With `if_due`, so does a run that `due_runs` would not list. A claim clears `due`.
        """
        ...

    async def append(self, lease: Lease, entries: Sequence[tuple[str, str]]) -> bool:
        """Durably write all of these (key, body) pairs or none, and renew the lease.

        A key that exists gets the new body and keeps its position. An owner calls this about
        once a second, with no entries if it has none. Returns whether the run has been aborted.
        Raises `OwnershipError` when the lease has ended. A key that begins with `#[` is a notice
        for other processes, such as the run's events, which `read` need not return.
        """
        ...

    async def release(
        self, lease: Lease, status: RunStatus, *, due: datetime | None = None
    ) -> None:
        """Give the run up with this status; an aborted run stays aborted. Fenced like `append`.

        A paused run keeps an earlier `due` that an answer has given it since the claim.
        """
        ...

    async def amend(self, run_id: str, key: str, old: str, new: str) -> None:
        """Give an entry a `new` body, if it has the `old` one and its run is not aborted.

        It needs no lease: it records what a plain function has returned after its run's release.
        So it is called on another event loop, as is the `memory_lock` that is held meanwhile.
        """
        ...

    async def due_runs(self, flows: Collection[str], limit: int) -> list[RunInfo]:
        """List these flows' runs that are running with a dead owner, or are due and have none."""
        ...

    async def read(self, run_id: str, *, after: int = 0, limit: int = 500) -> list[Row]:
        """Return the first `limit` entries whose position is above `after`, in order."""
        ...

    async def find(self, run_id: str, key: str) -> Row | None:
        """Return the entry with this key, if there is one."""
        ...

    async def run(self, run_id: str) -> RunInfo:
        """Describe one run, or raise `UnknownRunError`."""
        ...

    async def runs(
        self,
        *,
        status: RunStatus | None = None,
        tags: Mapping[str, str] | None = None,
        limit: int | None = None,
        after: RunInfo | str | None = None,
    ) -> list[RunInfo]:
        """List up to `limit` runs that have all these tags, oldest first, from `after` on."""
        ...

    async def abort(self, run_id: str) -> None:
        """End a run for good, even one that is live in another process. A finished one stays so."""
        ...

    async def delete(self, run_id: str) -> None:
        """Remove a run and its journal. Raises `OwnershipError` while a live owner has it."""
        ...

    async def tag(self, lease: Lease, tags: Mapping[str, str]) -> None:
        """Add tags to a run, in place of any with the same names. Fenced like `append`."""
        ...

    async def post(self, run_id: str, body: str) -> int:
        """Add to a run's inbox, and return the message's position: 1, then 2, and so on.

        Raises `UnknownRunError`, `RunAbortedError`, `InboxFullError`, or `RunFinishedError` if
        the run has finished.
        """
        ...

    async def read_inbox(self, run_id: str, *, after: int = 0) -> list[tuple[int, str]]:
        """Return the `(position, body)` of the unacknowledged messages above `after`, in order."""
        ...

    async def acknowledge(self, lease: Lease, through: int) -> None:
        """Mark the messages up to this position as taken, which makes room. Fenced like `append`.

        Record them in the journal first, so that a crash between the two loses nothing.
        """
        ...

    async def ping(self, run_id: str) -> None:
        """Raise the run's count of pings, to tell its owner to look for news elsewhere."""
        ...

    def signals(self, lease: Lease) -> Signals:
        """Return the counts as of the lease's claim or latest `append`, with no query."""
        ...

    async def read_news(self, lease: Lease) -> News:
        """Return what has been left for the run. Its owner asks when `pings` has risen."""
        ...

    async def read_log(self, memory_id: str, *, after: int = 0, limit: int = 200) -> LogPage:
        """Return the first `limit` rows of a memory's log whose position is above `after`."""
        ...

    async def write_log(
        self,
        memory_id: str,
        seen: LogPage,
        rows: Sequence[str],
        *,
        remove: Sequence[int],
        generation: str,
        lease: Lease | None = None,
    ) -> bool:
        """Change a log if its generation and revision are as `seen`, and say whether they were.

        In one transaction, `rows` (at least one) take the positions after the revision, the rows
        at the positions in `remove` and any `text` go, and the generation is set. With a `lease`,
        raises `OwnershipError` if its run has been claimed again or deleted. A mere release is no
        bar: a cancelled run's last write may wait for a lock, and arrive after that.
        """
        ...

    def reservation(self, account: str) -> Reservation:
        """Return a new reservation in an account, not yet taken."""
        ...

    async def spending(self, account: str) -> Usage:
        """Return all that has been spent under budgets with this `account`."""
        ...

    def memory_lock(self, memory_id: str) -> MemoryLock:
        """Return a new caller's lock on a memory, not yet acquired."""
        ...

    async def clear_copies(self, memory_id: str, agent: str | None) -> None:
        """Take a conversation, or all, out of the copies that earlier releases put in journals."""
        ...


def checked_store(store: Store) -> Store:
    """Return a store, or raise `ConfigError` for something else."""
    if not hasattr(store, "claim"):  # it is not shown: it may be a URL with a password
        raise ConfigError('store must be a store, such as store=SQLiteStore("runs.db").')
    if hasattr(store, "write_memory"):  # which may encrypt, say, and must not be passed over
        raise ConfigError(
            f"{type(store).__name__} has a write_memory, which would never be called: a memory is "
            "a log. Give it read_log, write_log and the rest of loopwright.Store in its place."
        )
    return store


def checked_tags(tags: object) -> dict[str, str]:
    """Return a copy of `tags`, or raise `ConfigError` unless they map texts to texts."""
    if not isinstance(tags, Mapping) or not all(
        isinstance(text, str) for pair in tags.items() for text in pair
    ):
        raise ConfigError(
            'tags must map names to texts, such as tags={"tenant": "acme"}. Pass str(value).'
        )
    if len(tags) > 64 or any(len(text) > 1000 for pair in tags.items() for text in pair):
        raise ConfigError(
            "tags holds at most 64 names, and a name or a value at most 1,000 characters. "
            "Put larger data in the run's message."
        )
    return dict(tags)
