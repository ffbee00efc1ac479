"""A process that takes runs from the queue, and resumes them from the store."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, Self

from ..core.agents.base import AgentLike, BaseAgent
from ..core.agents.given_parameters import as_started
from ..core.agents.supervisor import flows_by_name
from ..core.journal.format.entries import HEADER
from ..core.journal.format.errors import error_from_json, error_to_json
from ..core.journal.runs import SUPERVISED, Supervised
from ..core.journal.store import Store, checked_store
from ..core.journal.stored import find_entry, read_run
from ..core.journal.submit import when_free
from ..core.kernel.call import CURRENT
from ..core.runtime.background import RemoteTask, start_in_background
from ..core.runtime.tasks import Future, Task, TaskStopped, scheduler
from ..core.values import checks
from ..core.values.errors import (
    ConfigError,
    LoopwrightError,
    Paused,
    RunAbortedError,
    StoreError,
    UnknownRunError,
)
from ..core.values.events import Event
from .connection import Connection, TemporalError
from .heartbeat import FASTEST, Heartbeat
from .ownership import WorkerStore
from .payloads import (
    ACTIVITY,
    ENDED,
    FAILED,
    HANDED_ON,
    LEFT_ASLEEP,
    PAUSED,
    SLEEPING,
    WOKEN_BY_CALLER,
    RunRequest,
)
from .waking import queue_due_runs

if TYPE_CHECKING:
    from temporalio.client import Client

logger = logging.getLogger("loopwright")
_LONGEST_TIMER = timedelta(days=3650).total_seconds()  # a longer sleep takes several


class Worker:
    """Serves flows to a `Fleet`: `await worker.run()`, or `async with worker`.

    `flows` is a list of agents, served under their names, or a mapping of names to agents. They
    run on the event loop that runs the worker, at most `concurrency` at once, each with this
    `context` and `on_event`. At shutdown, runs get `grace` seconds to finish before they are
    handed on. `store`, `temporal` and `task_queue` are as for `Fleet`, and must match it.
    """

    def __init__(
        self,
        flows: Iterable[AgentLike] | Mapping[str, AgentLike],
        *,
        store: Store,
        temporal: Client | str | None = None,
        task_queue: str = "loopwright",
        concurrency: int = 100,
        grace: float = 10,
        context: Any = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        if on_event is not None:
            checks.function("on_event", on_event)
        self._flows = flows_by_name(flows, "Worker([refine], store=store)")
        self._store = checked_store(store)
        self._connection = Connection(temporal, task_queue)
        self._concurrency = checks.count("concurrency", concurrency)
        self._grace = 0 if grace == 0 else checks.amount("grace", grace)
        self._options = {"context": context, "on_event": on_event}
        self._serving: RemoteTask[None] | None = None
        self._stops = 0
        self._stopping: Future[None] = Future()
        self._hurrying: Future[None] = Future()

    async def run(self) -> None:
        """Serve until `stop` is called. Cancellation hands the runs on at once.

        Raises `TemporalError` or `StoreError` if either cannot be reached at the start.
        """
        async with self:
            await self.wait()

    def stop(self) -> None:
        """Take no more runs, and hand on those that outlast the grace period.

        A second call ends that period. Any thread or signal handler may call it.
        """
        self._stops += 1
        (self._stopping if self._stops == 1 else self._hurrying).resolve(None)

    async def wait(self) -> None:
        """Wait until the worker has stopped. Raises `TemporalError` if it stopped by a failure."""
        if self._serving is None:
            raise ConfigError("The worker has not started. Use `await worker.run()`.")
        await self._serving.get()

    async def __aenter__(self) -> Self:
        if self._serving is not None:
            raise ConfigError("A Worker serves once. Create another.")
        await self._store.find("", "")  # a wrong address or password shows now, not in a run
        await self._connection.check()
        self._home = scheduler()
        self._context = copy_context()
        self._context.run(CURRENT.set, None)
        ready: Future[None] = Future()
        self._serving = start_in_background(lambda: self._serve(ready))
        self._serving.then(lambda: ready.resolve(None))
        try:
            await ready.wait()
            if self._serving.done:
                self._serving.value()
        except BaseException as error:
            await self.__aexit__(type(error))
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._serving is not None
        self._stopping.resolve(None)
        try:
            if kind is None or issubclass(kind, Exception):
                await self._serving.wait()
        finally:
            self._hurrying.resolve(None)
            await self._serving.wait_shielded()
        if kind is None:
            self._serving.value()

    async def _serve(self, ready: Future[None]) -> None:
        from temporalio import activity, worker
        from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
        from temporalio.service import RPCError, RPCStatusCode

        from .workflow import RunWorkflow

        @activity.defn(name=ACTIVITY)
        async def perform(request: str) -> str:
            return await self._perform(RunRequest.parse(request))

        client = await self._connection.client()
        try:
            try:  # the SDK checks this too, but only after it has said that it has started
                request = DescribeNamespaceRequest(namespace=client.namespace)
                await client.workflow_service.describe_namespace(request)
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND:
                    raise
            native = worker.Worker(
                client,
                task_queue=self._connection.task_queue,
                workflows=[RunWorkflow],
                activities=[perform],
                workflow_runner=worker.UnsandboxedWorkflowRunner(),
                max_cached_workflows=0,  # or a run's next step would wait for its dead worker
                max_concurrent_activities=self._concurrency,
                max_heartbeat_throttle_interval=timedelta(seconds=FASTEST),
                graceful_shutdown_timeout=timedelta(seconds=self._grace),
            )
            async with native:
                ready.resolve(None)
                waking = Task(lambda: queue_due_runs(self._store, self._connection, [*self._flows]))
                try:
                    await self._stopping.wait()
                finally:
                    await waking.stop()
        except Exception as error:
            raise TemporalError(
                f"The worker cannot serve {self._connection.task_queue!r} at "
                f"{client.service_client.config.target_host}: {error}"
            ) from error

    async def _perform(self, request: RunRequest) -> str:
        """Keep the activity alive, on the background loop, while the run uses the worker's."""
        from temporalio import activity

        attempt = activity.info()
        if (verdict := await self._connection.standing(attempt.task_token)) == "paused":
            raise _put_back()
        if verdict == "unwanted":
            return HANDED_ON
        # A later attempt means that Temporal has given the last one up, alive or not.
        store = WorkerStore(self._store, force=attempt.attempt > 1)
        run = RemoteTask(self._home, lambda: self._resume(request, store), self._context.copy())
        watch = asyncio.create_task(self._hurrying.wait())
        watch.add_done_callback(lambda _: run.cancel())
        heartbeat = Heartbeat(request.takeover, store.pings)
        while not run.done:
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(heartbeat.tick):
                        await run.wait()
            except asyncio.CancelledError:
                run.cancel()
            if not run.done and heartbeat.is_due():
                activity.heartbeat()
        watch.cancel()
        if not isinstance(run.error, TaskStopped):
            return run.value()
        if (why := activity.cancellation_details()) is not None and why.paused:
            raise _put_back()
        return HANDED_ON

    async def _resume(self, request: RunRequest, store: WorkerStore) -> str:
        """Resume the run, and raise only errors that another attempt might get past."""
        run_id = request.run_id
        SUPERVISED.set(Supervised(run_id, is_on_fleet=True))
        options: Any = {**self._options, "store": store, "retry_failed": request.retry_failed}
        try:
            flow = await self._flow_of(run_id)
            await when_free(lambda: flow.resume(run_id, **options), lambda: bool(store.lease))
        except Paused as pause:
            if pause.questions or pause.due is None:
                return PAUSED
            header = await find_entry(self._store, run_id, HEADER) or {}
            if header.get("nested") == WOKEN_BY_CALLER:
                return LEFT_ASLEEP
            # A length, and no time, so that the server's clock need not agree with ours.
            left = (pause.due - datetime.now(UTC)).total_seconds()
            return f"{SLEEPING}{min(max(left, 0.001), _LONGEST_TIMER)}"
        except RunAbortedError:
            pass
        except SystemExit as error:  # each new attempt would only come to it again
            text = f"A step of run {run_id!r} called sys.exit({error.code!r}). Raise an error."
            logger.warning("%s", text, exc_info=True)
            return json.dumps(error_to_json(LoopwrightError(text)))
        except Exception as error:
            recorded = error_to_json(error)
            logger.warning("Run %r stopped with an error", run_id, exc_info=True)
            with suppress(UnknownRunError):
                stored = await read_run(run_id, store=self._store, steps=False)
                known = stored.refusal if stored.questions else stored.result.error
                if known is not None and str(known) == str(error_from_json(recorded)):
                    return PAUSED if stored.questions else FAILED
                if isinstance(error, StoreError):
                    raise
            return json.dumps(recorded)
        return ENDED

    async def _flow_of(self, run_id: str) -> BaseAgent[Any, Any]:
        try:
            name = (await self._store.run(run_id)).flow
        except UnknownRunError:
            raise UnknownRunError(
                f"The worker's store, {self._store!r}, has no run {run_id!r}. Workers and their "
                "Fleet must share one store."
            ) from None
        if name not in self._flows:
            raise ConfigError(
                f"The workers of {self._connection.task_queue!r} serve no flow {name!r}, only "
                f"{', '.join(map(repr, self._flows))}.{checks.nearest(name, self._flows)}"
            )
        return as_started(self._flows[name], await find_entry(self._store, run_id, HEADER) or {})


def _put_back() -> Exception:
    """Return the failure that leaves an activity paused.

    Any reply would complete it, and the workflow would start another, which nobody has paused.
    """
    from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

    return ApplicationError("The activity is paused.", category=ApplicationErrorCategory.BENIGN)
