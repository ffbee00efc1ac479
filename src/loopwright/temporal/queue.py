"""The runs of one task queue: Temporal knows whether each is queued, and the store the rest."""

from __future__ import annotations

import json

import anyio

from ..core.journal.format.errors import error_from_json
from ..core.journal.store import Store
from ..core.journal.stored import StoredRun, read_run
from ..core.journal.submit import hand_in
from ..core.values import checks
from ..core.values.errors import OwnershipError, RunAbortedError
from .connection import Connection, TemporalError
from .payloads import ENDED, FAILED, PAUSED, RunRequest


class RunQueue:
    """Queues, cancels and awaits stored runs, for a `Fleet` and for its remote flows."""

    def __init__(
        self, store: Store, connection: Connection, takeover: float, attempts: int
    ) -> None:
        self.store = store
        self.connection = connection
        self._takeover = checks.amount("takeover", takeover)
        self._attempts = checks.count("attempts", attempts)

    async def cancel(self, run_id: str) -> None:
        await self.store.ping(run_id)  # so that its worker asks Temporal at once
        await self.connection.cancel(run_id)

    async def status(self, run_id: str) -> str:
        """Return a run's status, or raise `RunAbortedError`."""
        status = (await self.store.run(run_id)).status
        if status == "aborted":
            raise RunAbortedError(f"Run {run_id!r} was aborted. Start again with a new run id.")
        return status

    async def enqueue(
        self, run_id: str, *, retry_failed: bool = False, is_resume: bool = False
    ) -> None:
        request = RunRequest(run_id, retry_failed, self._takeover, self._attempts, is_resume)
        await self.connection.enqueue(request)

    async def outcome(self, run_id: str, *, steps: bool) -> StoredRun:
        """Wait until a run has finished, failed, paused or been aborted, and read it."""
        while True:
            reply, status = ENDED, (await self.store.run(run_id)).status
            if status == "aborted":  # it may be queued, with no worker to find that out
                await self.connection.cancel(run_id)
            else:
                reply = await self._reply(run_id, is_finished=status == "finished")
            run = await read_run(run_id, store=self.store, steps=steps)
            status = run.info.status
            if status == "aborted":
                return run
            if reply not in (ENDED, FAILED, PAUSED):
                raise error_from_json(json.loads(reply))
            if status in ("pending", "cancelled"):
                raise TemporalError(
                    f"Run {run_id!r} is {status}, and not in the queue "
                    f"{self.connection.task_queue!r}. Continue it with fleet.resume({run_id!r})."
                )
            if status != "running":
                return run
            try:  # resumed since, or run outside the fleet; if by a dead owner, this marks it
                await hand_in(self.store, run_id)
            except (OwnershipError, RunAbortedError):
                await anyio.sleep(0.5)

    async def _reply(self, run_id: str, *, is_finished: bool) -> str:
        try:
            return await self.connection.reply(run_id)
        except TemporalError:
            if not is_finished:
                raise
            return ENDED


class QueueClient:
    """What a remote flow needs of the `Fleet` that made it."""

    _queue: RunQueue


def queue_of(client: QueueClient) -> RunQueue:
    return client._queue
