"""Reaching Temporal, and one task queue in it."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from hashlib import sha256
from typing import TYPE_CHECKING, Literal, TypeVar
from urllib.parse import quote

from ..core.runtime.background import in_background
from ..core.values.errors import ConfigError, LoopwrightError
from .payloads import ENDED, SIGNAL, WORKFLOW, RunRequest

if TYPE_CHECKING:
    from temporalio.client import Client

T = TypeVar("T")

_REPLY_SECONDS = 10
_CANCEL_SECONDS = 5


class TemporalError(LoopwrightError):
    """Temporal cannot be reached, or is not running a run. What the store holds is safe."""


class Connection:
    """A task queue. The server is first contacted when it is needed."""

    def __init__(self, temporal: Client | str | None, task_queue: str) -> None:
        try:
            from temporalio.client import Client
        except ImportError as error:
            raise ConfigError(
                "Workers need Temporal's SDK. Install the extra loopwright[temporal]."
            ) from error
        if not isinstance(temporal, Client | str | None):
            raise ConfigError(
                'temporal must be an address, such as "localhost:7233", or a connected '
                f"temporalio.client.Client, not {type(temporal).__name__}."
            )
        if not isinstance(task_queue, str) or not task_queue.strip():
            raise ConfigError(f"task_queue must be some text, not {task_queue!r}.")
        self.task_queue = task_queue
        self._temporal = temporal
        self._connecting = asyncio.Lock()

    async def client(self) -> Client:
        """Return the SDK's client. Call it on the background loop."""
        async with self._connecting:
            if self._temporal is None or isinstance(self._temporal, str):
                self._temporal = await _connect(self._temporal)
            return self._temporal

    async def check(self) -> None:
        """Connect, unless already connected."""
        await in_background(self.client)

    async def enqueue(self, request: RunRequest) -> None:
        """Queue a run, unless it is queued or running already."""

        async def send(client: Client) -> None:
            await client.start_workflow(
                WORKFLOW,
                request.text(),
                id=self._workflow_id(request.run_id),
                task_queue=self.task_queue,
                start_signal=SIGNAL,
                start_signal_args=[request.text()],
            )

        await self._request(send, f"Run {request.run_id!r} is stored, but may not be queued")

    async def standing(self, task_token: bytes) -> Literal["wanted", "unwanted", "paused"]:
        """On the background loop, send an attempt's first heartbeat and say whether it stands.

        A worker that was frozen wakes to attempts that Temporal has since given to others.
        """
        from temporalio.client import AsyncActivityCancelledError
        from temporalio.service import RPCError, RPCStatusCode

        client = await self.client()
        try:
            await client.get_async_activity_handle(task_token=task_token).heartbeat()
        except AsyncActivityCancelledError as error:
            return "paused" if error.details and error.details.paused else "unwanted"
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return "unwanted"
        return "wanted"

    async def reply(self, run_id: str) -> str:
        """Wait until the run is neither queued nor running, and return its worker's reply."""
        return await self._request(
            lambda client: self._reply(client, run_id), f"Run {run_id!r} may still be going on"
        )

    async def _reply(self, client: Client, run_id: str) -> str:
        from temporalio.client import WorkflowFailureError
        from temporalio.exceptions import ActivityError
        from temporalio.service import RPCError, RPCStatusCode

        while True:
            try:
                return str(await client.get_workflow_handle(self._workflow_id(run_id)).result())
            except WorkflowFailureError as error:
                if not isinstance(error.cause, ActivityError):
                    return ENDED  # cancelled or terminated
                raise TemporalError(
                    f"Run {run_id!r} lost its worker or its store too often, and is no longer "
                    f"retried ({error.cause.cause}). Check the workers' logs, then resume it."
                ) from None
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND:
                    return ENDED  # never queued, or so long ago that Temporal has forgotten
                if error.status != RPCStatusCode.RESOURCE_EXHAUSTED:
                    raise
                await asyncio.sleep(1)  # too many callers are waiting at once

    async def cancel(self, run_id: str) -> None:
        """Take a run off the queue or off its worker, and wait a little for it to stop."""
        from temporalio.service import RPCError, RPCStatusCode

        async def send(client: Client) -> None:
            handle = client.get_workflow_handle(self._workflow_id(run_id))
            try:
                await handle.cancel()
                try:
                    with suppress(TemporalError):
                        await asyncio.wait_for(self._reply(client, run_id), _CANCEL_SECONDS)
                except TimeoutError:  # only a worker can carry out a cancellation
                    await handle.terminate(reason="Cancelled, and no worker confirmed it.")
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise

        await self._request(send, f"Run {run_id!r} may still be going on")

    async def _request(self, send: Callable[[Client], Awaitable[T]], state: str) -> T:
        from temporalio.service import RPCError

        async def work() -> T:
            client = await self.client()
            try:
                return await send(client)
            except RPCError as error:
                raise TemporalError(
                    f"Temporal at {client.service_client.config.target_host} failed: {error}. "
                    f"{state}. Check the server and the namespace, and try again."
                ) from error

        return await in_background(work)

    def _workflow_id(self, run_id: str) -> str:
        if not (run_id.isprintable() and len(run_id) <= 100):
            run_id = sha256(json.dumps(run_id).encode()).hexdigest()
        return f"{quote(self.task_queue, safe='')}/{run_id}"


async def _connect(address: str | None) -> Client:
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig

    address_shown = address or "the configured address"
    try:
        settings = ClientConfig.load_client_connect_config()
        address_shown = address or settings.get("target_host") or "localhost:7233"
        settings["target_host"] = address_shown
        return await asyncio.wait_for(Client.connect(**settings), _REPLY_SECONDS)
    except (RuntimeError, ValueError, OSError) as error:
        raise TemporalError(
            f"Temporal cannot be reached at {address_shown}. Start it (`temporal server start-dev` "
            "for a trial), or set TEMPORAL_ADDRESS and any TLS settings or API key. "
            f"({str(error) or 'No reply.'})"
        ) from None
