"""Claiming a run that another process may own."""

from __future__ import annotations

from typing import Any

from ..core.journal.store import Lease, Store


class WorkerStore:
    """A store as one run sees it on a worker. With `force`, claims take over from the owner."""

    def __init__(self, store: Store, *, force: bool) -> None:
        self.lease: Lease | None = None  # of the outermost run
        self._store = store
        self._force = force

    async def claim(
        self, run_id: str, *, flow: str | None = None, force: bool = False, if_due: bool = False
    ) -> Lease:
        # Runs nested in this one were held by the same lost worker, unless that is now this one.
        if self._force and self.lease is not None:
            await self._store.append(self.lease, [])
        lease = await self._store.claim(
            run_id, flow=flow, force=force or self._force, if_due=if_due
        )
        if self.lease is None:
            self.lease = lease
        return lease

    def pings(self) -> int | None:
        """Return the run's count of pings, or `None` until it has been claimed."""
        if self.lease is None:
            return None
        return self._store.signals(self.lease).pings

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)
