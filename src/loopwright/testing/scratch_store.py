"""A store for one run, in memory, which can be copied as a crash would leave it."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime

from ..core.journal.notices import is_notice
from ..core.journal.store import Lease, Row, RunInfo, RunStatus, Signals


class _FreeLock:
    """A run resumes in a copy of the store, where no thread will leave a value."""

    seconds = 60.0

    async def acquire(self) -> bool:
        return True

    async def release(self) -> None:
        pass


class ScratchStore:
    """The part of the `Store` protocol that running and resuming one run needs."""

    identity = "scratch"

    def __init__(self) -> None:
        self._rows: dict[str, Row] = {}
        self._flow = ""
        self._epoch = 0
        self._status: RunStatus = "pending"

    def copy(self) -> ScratchStore:
        other = ScratchStore()
        other._rows = dict(self._rows)
        other._flow = self._flow
        other._status = self._status
        other._epoch = self._epoch
        return other

    async def claim(
        self, run_id: str, *, flow: str | None = None, force: bool = False, if_due: bool = False
    ) -> Lease:
        self._flow = self._flow or flow or ""
        before = await self.run(run_id)
        self._status = "finished" if self._status == "finished" else "running"
        self._epoch += 1
        return Lease(run_id, self._epoch, before)

    async def run(self, run_id: str) -> RunInfo:
        now = datetime.now(UTC)
        return RunInfo(run_id, self._flow, self._status, now, now)

    async def append(self, lease: Lease, entries: Sequence[tuple[str, str]]) -> bool:
        for key, body in entries:
            if is_notice(key):  # no other process looks
                continue
            position = self._rows[key].position if key in self._rows else len(self._rows) + 1
            self._rows[key] = Row(position, key, body)
        return False

    async def release(
        self, lease: Lease, status: RunStatus, *, due: datetime | None = None
    ) -> None:
        self._status = status

    async def amend(self, run_id: str, key: str, old: str, new: str) -> None:
        if self._rows[key].body == old:
            self._rows[key] = self._rows[key]._replace(body=new)

    def memory_lock(self, memory_id: str) -> _FreeLock:
        return _FreeLock()

    async def read(self, run_id: str, *, after: int = 0, limit: int = 500) -> list[Row]:
        return list(self._rows.values())[after : after + limit]

    async def find(self, run_id: str, key: str) -> Row | None:
        return self._rows.get(key)

    async def read_inbox(self, run_id: str, *, after: int = 0) -> list[tuple[int, str]]:
        return []  # no other process can reach it

    def signals(self, lease: Lease) -> Signals:
        return Signals(sent=0, pings=0)
