"""Starting runs on workers, and following them by id from any process."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar, overload

from ..core.journal.inbox import send_to
from ..core.journal.store import Store, checked_store
from ..core.journal.stored import read_run
from ..core.journal.submit import checked_memory_id, create_run, hand_in, when_free
from ..core.kernel.failure import mark_of
from ..core.values.budget import Budget, checked_budget
from ..core.values.built import Built
from ..core.values.errors import ConfigError
from ..core.values.question import Question
from ..core.values.result import Result
from .connection import Connection
from .payloads import ATTEMPTS, TAKEOVER
from .queue import QueueClient, RunQueue
from .remote import RemoteFlow, decoded

if TYPE_CHECKING:
    from temporalio.client import Client

T = TypeVar("T")


class Fleet(QueueClient, Built):
    """The client of the workers on one Temporal task queue. It needs none of the flows' code.

    `store` is the one that the workers use. `temporal` is an address or a `temporalio` client;
    without it, Temporal's own environment variables and settings file apply. A run goes to
    another worker after `takeover` seconds without a heartbeat, and to at most `attempts` in all.

    Cancelling a method never stops a run. Every method raises `TemporalError` or `StoreError`
    when a server fails, and `UnknownRunError` for an id that the store does not have.
    """

    def __init__(
        self,
        *,
        store: Store,
        temporal: Client | str | None = None,
        task_queue: str = "loopwright",
        takeover: float = TAKEOVER,
        attempts: int = ATTEMPTS,
    ) -> None:
        self._store = checked_store(store)
        self._connection = Connection(temporal, task_queue)
        self._queue = RunQueue(store, self._connection, takeover, attempts)

    @overload
    def flow(self, name: str) -> RemoteFlow[Any]: ...
    @overload
    def flow(self, name: str, *, returns: type[T]) -> RemoteFlow[T]: ...
    @overload
    def flow(self, name: str, *, returns: Any) -> RemoteFlow[Any]: ...
    def flow(self, name: str, *, returns: Any = Any) -> RemoteFlow[Any]:
        """Return the workers' flow of this name as an agent, whose output has type `returns`."""
        return RemoteFlow(self, _checked_name(name), returns=returns)

    async def start(
        self,
        flow: str,
        message: Any,
        *,
        run_id: str | None = None,
        budget: Budget | None = None,
        memory_id: str | None = None,
    ) -> str:
        """Store a run of the flow with this name, queue it, and return its id.

        A known `run_id` gives that run, which continues if it had stopped; with another flow or
        message it is a `ReplayError`. `memory_id` names a `store.memory` for its conversations.
        """
        run_id = os.urandom(12).hex() if run_id is None else run_id
        flow = _checked_name(flow)
        budget = checked_budget(budget)
        memory_id = checked_memory_id(memory_id)
        await self._connection.check()
        await when_free(
            lambda: create_run(
                self._store,
                run_id,
                flow,
                message,
                budget=budget,
                memory_id=memory_id,
                marks={"fleet": self._queue.settings},
            )
        )
        status = await self._queue.status(run_id)
        if status in ("paused", "failed", "cancelled"):
            await self.resume(run_id, budget=budget)
        elif status != "finished":
            await self._queue.enqueue(run_id)
        return run_id

    async def resume(
        self,
        run_id: str,
        *,
        answers: Mapping[str, Any] | None = None,
        budget: Budget | None = None,
        retry_failed: bool = False,
    ) -> None:
        """Queue a paused, failed or cancelled run again, with answers or a new budget.

        To hand those in, it waits until no worker has the run. Raises `AnswerError` for an
        unknown question, and `RunAbortedError`. An answer of the wrong type shows in `result`.
        """
        if not isinstance(answers, Mapping | None):
            raise ConfigError("answers must map question ids to answers: {question.id: True}.")
        await self._connection.check()
        is_resume = await self._queue.status(run_id) not in ("pending", "running")
        if checked_budget(budget) or answers:
            is_resume = True
            await when_free(lambda: hand_in(self._store, run_id, answers=answers, budget=budget))
        await self._queue.enqueue(
            run_id, retry_failed=retry_failed, is_resume=is_resume or retry_failed
        )

    @overload
    async def result(self, run_id: str) -> Result[Any]: ...
    @overload
    async def result(self, run_id: str, *, returns: type[T]) -> Result[T]: ...
    @overload
    async def result(self, run_id: str, *, returns: Any) -> Result[Any]: ...
    async def result(self, run_id: str, *, returns: Any = Any) -> Result[Any]:
        """Wait for a run, and return its result. The output is JSON, or of type `returns`.

        Raises `Paused`, or the run's own error with its path. An aborted run gives its work so
        far, with `StoppedByAbort`.
        """
        run = await self._queue.outcome(run_id, steps=True)
        if (error := run.refusal or run.result.error) is not None:
            mark_of(error).result = run.result
            raise error
        run.result.output = decoded(run.result, returns)
        return run.result

    async def questions(self, run_id: str) -> tuple[Question, ...]:
        """Return a paused run's open questions, without waiting. Any other run has none."""
        return (await read_run(run_id, store=self._store, steps=False)).questions

    async def cancel(self, run_id: str) -> None:
        """Stop a run so that it can be resumed, and wait up to five seconds for its worker."""
        await self._queue.cancel(run_id)

    async def send(self, run_id: str, message: Any) -> None:
        """Steer a run that has not ended, as `store.send` does. A paused one stays paused."""
        await send_to(self._store, run_id, message)

    async def abort(self, run_id: str) -> None:
        """End a run for good, and wait up to five seconds for its worker. A finished one stays."""
        await self._store.abort(run_id)
        await self._connection.cancel(run_id)


def _checked_name(flow: str) -> str:
    if not isinstance(flow, str) or not flow.strip():
        raise ConfigError(f'Name the flow as its workers do, such as "refine", not {flow!r}.')
    return flow
