"""Claiming a run that another process may own."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio

from ..core.journal.store import Lease, Store
from ..core.values.errors import OwnershipError

T = TypeVar("T")


async def when_free(
    work: Callable[[], Awaitable[T]], unless: Callable[[], bool] = lambda: False
) -> T:
    """Do work that claims a run, once the run's owner has let go."""
    delay = 0.02
    while True:
        try:
            return await work()
        except OwnershipError:
            if unless():
                raise
        await anyio.sleep(delay)
        delay = min(delay * 2, 1)


class WorkerStore:
    """A store as one run sees it on a worker. With `force`, claims take over from the owner."""

    def __init__(self, store: Store, *, force: bool) -> None:
        self.lease: Lease | None = None  # of the outermost run
        self._store = store
        self._force = force

    async def claim(self, run_id: str, *, flow: str | None = None, force: bool = False) -> Lease:
        # Runs nested in this one were held by the same lost worker, unless that is now this one.
        if self._force and self.lease is not None:
            await self._store.append(self.lease, [])
        lease = await self._store.claim(run_id, flow=flow, force=force or self._force)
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
