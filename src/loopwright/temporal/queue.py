"""The runs of one task queue: Temporal knows whether each is queued, and the store the rest."""

from __future__ import annotations

import json
from contextlib import suppress
from datetime import UTC, datetime

import anyio

from ..core.journal.format.errors import error_from_json
from ..core.journal.runs import claim
from ..core.journal.store import Store, status_before
from ..core.journal.stored import StoredRun, read_run
from ..core.journal.submit import hand_in
from ..core.runtime.tasks import uninterrupted
from ..core.values import checks
from ..core.values.errors import OwnershipError, Paused, RunAbortedError
from .connection import Connection, TemporalError
from .payloads import ENDED, FAILED, LEFT_ASLEEP, PAUSED, RunRequest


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
        error = (await read_run(run_id, store=self.store, steps=False)).result.error
        if isinstance(error, Paused) and error.due is not None:  # no timer may wake it now
            with suppress(OwnershipError, RunAbortedError):
                lease = await claim(self.store, run_id, None)
                was_paused = lease.before.status == "paused"
                status = "cancelled" if was_paused else status_before(lease.before)
                await uninterrupted(lambda: self.store.release(lease, status))

    @property
    def settings(self) -> dict[str, object]:
        """What a worker needs in order to queue a run again, as this queue would."""
        queue = self.connection.task_queue
        return {"queue": queue, "takeover": self._takeover, "attempts": self._attempts}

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

    async def outcome(self, run_id: str, *, steps: bool, is_nested: bool = False) -> StoredRun:
        """Wait until a run has finished, failed, paused or been aborted, and read it.

        The caller of a run that `is_nested` also gets one that is left asleep for it to wake.
        """
        while True:
            reply = ENDED
            status = (await self.store.run(run_id)).status
            if status == "aborted":  # it may be queued, with no worker to find that out
                await self.connection.cancel(run_id)
            else:
                reply = await self._reply(run_id, is_finished=status == "finished")
            run = await read_run(run_id, store=self.store, steps=steps)
            status = run.info.status
            if status == "aborted":
                return run
            if reply not in (ENDED, FAILED, PAUSED, LEFT_ASLEEP):
                raise error_from_json(json.loads(reply))
            is_asleep = status == "paused" and not run.questions
            if is_asleep and reply == PAUSED:  # it has been answered since
                continue
            if is_asleep and reply == LEFT_ASLEEP:
                if is_nested:
                    return run
                await anyio.sleep(1)
                continue
            is_due = run.info.due is not None and run.info.due <= datetime.now(UTC)
            if is_due and status in ("paused", "failed", "pending") and not is_nested:
                # It was answered or submitted, or a question has expired: a worker will queue it.
                await anyio.sleep(0.2)
                continue
            if is_asleep or status in ("pending", "cancelled"):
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
