"""What the journal needs from a database. A store keeps texts, and never looks inside them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple, Protocol

RunStatus = Literal["pending", "running", "paused", "finished", "failed", "cancelled", "aborted"]


@dataclass(frozen=True, slots=True)
class RunInfo:
    """One stored run. `flow` is the name of its outermost agent, and times are in UTC."""

    run_id: str
    flow: str
    status: RunStatus
    created: datetime
    updated: datetime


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


class Store(Protocol):
    """Where runs and memories are kept. Every method raises `StoreError` when it cannot work.

    Keys and bodies are printable ASCII. Run ids, flow names and memory ids are any text.
    """

    async def claim(self, run_id: str, *, flow: str | None = None, force: bool = False) -> Lease:
        """Become the run's only owner, and mark it running unless it has finished.

        An unknown run is created when `flow` is given, and is otherwise an `UnknownRunError`.
        Raises `RunAbortedError`, or `OwnershipError` while a live owner has it, unless `force`.
        """
        ...

    async def append(self, lease: Lease, entries: Sequence[tuple[str, str]]) -> bool:
        """Durably write all of these (key, body) pairs or none, and renew the lease.

        A key that exists gets the new body and keeps its position. An owner calls this about
        once a second, with no entries if it has none. Returns whether the run has been aborted.
        Raises `OwnershipError` when the lease has ended.
        """
        ...

    async def release(self, lease: Lease, status: RunStatus) -> None:
        """Give the run up with this status; an aborted run stays aborted. Fenced like `append`."""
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

    async def runs(self, *, status: RunStatus | None = None) -> list[RunInfo]:
        """List runs, oldest first."""
        ...

    async def abort(self, run_id: str) -> None:
        """End a run for good, even one that is live in another process. A finished one stays so."""
        ...

    async def delete(self, run_id: str) -> None:
        """Remove a run and its journal. Raises `OwnershipError` while a live owner has it."""
        ...

    async def read_memory(self, memory_id: str) -> tuple[int, str | None]:
        """Return a memory's revision and text: `(0, None)` if it was never written."""
        ...

    async def write_memory(self, memory_id: str, revision: int, text: str) -> bool:
        """Replace a memory's text if it is still at `revision`, and say whether it was."""
        ...
