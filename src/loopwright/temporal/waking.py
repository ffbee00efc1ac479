"""Queuing the runs that the store says are due.

`store.answer` and `flow.submit` know nothing of Temporal, and a run that waits for a person has
no workflow. So workers look at the store for them. Killed and sleeping runs are Temporal's own.
"""

from __future__ import annotations

import logging
from collections.abc import Collection
from itertools import count

import anyio

from ..core.journal.format.entries import HEADER
from ..core.journal.store import RunInfo, Store
from ..core.journal.stored import find_entry
from ..core.values.errors import LoopwrightError
from .connection import Connection
from .payloads import ATTEMPTS, TAKEOVER, RunRequest

logger = logging.getLogger("loopwright")
POLL = 1.0  # seconds
_PAGE = 1000
_LOOKS = 30  # after which a run that is still due is queued again, in case its request was lost


async def queue_due_runs(store: Store, connection: Connection, flows: Collection[str]) -> None:
    """Go on until cancelled. Every worker does this, and a run is queued once all the same."""
    seen: set[RunInfo] = set()
    for look in count():
        await anyio.sleep(POLL)
        try:
            due = await store.due_runs(flows, _PAGE)
            seen &= set(due if look % _LOOKS else ())
            for info in due:
                if info.status != "running" and info not in seen:
                    await _queue(store, connection, info.run_id)
                    seen.add(info)
        except LoopwrightError as error:
            logger.warning("The worker cannot look for runs that are due: %s", error)


async def _queue(store: Store, connection: Connection, run_id: str) -> None:
    header = await find_entry(store, run_id, HEADER)
    if header is None or "nested" in header:
        return
    fleet = header.get("fleet", {})  # the settings of the `Fleet` that started it
    if fleet.get("queue", connection.task_queue) == connection.task_queue:
        takeover, attempts = fleet.get("takeover", TAKEOVER), fleet.get("attempts", ATTEMPTS)
        await connection.enqueue(RunRequest(run_id, False, takeover, attempts, is_resume=False))
