"""What the store needs from one kind of database."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..core.journal.store import Signals
from ..core.values.errors import StoreError

FORMAT = 3
Pair = tuple[str, str]  # a journal entry's key and body


class EventRow(NamedTuple):
    """A row of `loopwright_events`, and what its run had spent by then."""

    position: int
    body: str
    checksum: int
    spent: str | None


class Connection(ABC):
    """One connection, used by one thread. SQL has `?` parameters, `{now}` and `{lock}`."""

    same_key: str  # as its database's

    @abstractmethod
    def execute(self, sql: str, values: Sequence[object] = ()) -> Any:
        """Run one statement and return its cursor."""

    def execute_many(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        """Run one statement with each of these rows of values."""
        for values in rows:
            self.execute(sql, values)

    @abstractmethod
    def begin(self) -> None:
        """Start a transaction that will write."""

    @abstractmethod
    def rollback(self) -> None:
        """Undo the open transaction, if there is one."""

    def after_commit(self) -> None:  # noqa: B027
        """Do any housekeeping that a commit has made due."""

    def drop_old_copies(self) -> None:  # noqa: B027
        """See to it that what this transaction overwrites is soon gone from the disk."""

    @abstractmethod
    def close(self) -> None:
        """Close the connection, which rolls back what was not committed."""


class Database(ABC):
    """How to reach one database, how its SQL differs, and what its driver's errors mean."""

    name: str  # safe to show
    identity: str  # safe to show too, and equal only for the same tables
    groups_writes: bool  # whether simultaneous writes should share a transaction
    appends_in_transaction: bool
    fork_patience: float | None  # how long a fork waits for a connection to close
    same_key: str  # the condition that finds a journal entry by its key

    @abstractmethod
    def connect(self) -> Connection:
        """Open a connection to a store of the current format, creating or migrating it."""

    @abstractmethod
    def append(
        self,
        db: Connection,
        fence: tuple[int, str],
        lease: float,
        entries: Mapping[str, str],
        events: Sequence[EventRow],
    ) -> tuple[str, int, int] | None:
        """Write entries and events and renew the lease, if `fence` is the run's number and owner.

        Returns the run's status, `sent` and `pings`, or `None` if it has another owner.
        """

    def append_if_usual(
        self, db: Connection, fence: tuple[int, str], lease: float, entry: Pair, known: Signals
    ) -> bool:
        """Write an entry by one statement that commits itself, and say whether it did.

        It may do so only if `append` would have nothing to renew and no news to return.
        """
        return False

    @abstractmethod
    def is_locked(self, error: Exception) -> bool:
        """Say whether a wait for a lock ran out, which leaves the connection usable."""

    @abstractmethod
    def is_transient(self, error: Exception) -> bool:
        """Say whether the same work may succeed in a moment."""

    @abstractmethod
    def explain(self, error: Exception) -> str:
        """Name the cause and the fix."""


def check_format(name: str, version: int | None) -> int:
    """Return a store's format, unless this release would misread its tables."""
    if version is None or not 1 <= version <= FORMAT:
        raise StoreError(
            f"{name} has store format {version}, and this release of loopwright reads formats up "
            f"to {FORMAT}. Upgrade loopwright to open it."
        )
    return version
