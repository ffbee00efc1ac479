"""Keeping stored runs going: resuming those that were killed, are due, were answered or submitted.

The store's rows are the only queue. A run asks to be resumed by its `due` time, or by being
marked as running while its owner is dead. The claim checks that again, so of any number of
supervisors one resumes it.
"""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import anyio

from ..journal.format.entries import HEADER, Entry
from ..journal.runs import SUPERVISED, Supervised, claim, context_from_tags, give_back
from ..journal.setbacks import MOST_SETBACKS, count_setback, is_suspect, set_aside
from ..journal.store import Lease, RunInfo, Store, checked_store
from ..journal.stored import find_entry
from ..kernel.call import CURRENT
from ..runtime.semaphore import Semaphore
from ..runtime.tasks import Future, Task, uninterrupted
from ..values import checks
from ..values.changes import Displaced
from ..values.errors import (
    ConfigError,
    LoopwrightError,
    OwnershipError,
    Paused,
    RunAbortedError,
    StoreError,
    UnknownRunError,
)
from ..values.stops import StoppedByBudget
from ..workspace import end_killed_run
from .base import AgentLike, BaseAgent
from .functions import as_agent, awaitable
from .given_parameters import as_started

logger = logging.getLogger("loopwright")

POLL = 0.5  # seconds between looks at the store
RETRY_WAIT = 10.0  # seconds before a run that could not start is tried again; it doubles
_PROBATION = 60.0  # seconds for which a suspect keeps the others waiting
_NOT_OPTIONS = ("store", "run_id", "answers")

Flows = Iterable[AgentLike] | Mapping[str, AgentLike]
Options = Mapping[str, Any] | Callable[[RunInfo], Mapping[str, Any] | Awaitable[Mapping[str, Any]]]
Selector = Callable[[RunInfo], bool | Awaitable[bool]]


async def supervise(
    flows: Flows,
    *,
    store: Store,
    options: Options | None = None,
    once: bool = False,
    concurrency: int = 100,
    only: Selector | None = None,
) -> None:
    """Resume these flows' runs that were killed, are due, were answered or were submitted.

    It goes on until it is cancelled, which hands its runs on to the next supervisor. With `once`,
    it returns when no run is due or under way. `options` are those of `resume`, or a plain or
    async function that gives them for a `RunInfo`. A run that began with a `context` needs it from
    them, unless it is the value of one of its tags. At most `concurrency` runs are at work at once.
    `only` says of a `RunInfo` whether to take that run now; the others are left as they are.

    A run's own failure is in the store and the log, and is not raised. Raises `StoreError` only
    if the store cannot be reached at the start, or with `once`.
    """
    supervisor = Supervisor(flows, store=store, options=options, concurrency=concurrency, only=only)
    await supervisor.run(once=once)


class Supervisor:
    """What `supervise` runs. After `stop`, it takes no more runs, and ends when its own have."""

    def __init__(
        self,
        flows: Flows,
        *,
        store: Store,
        options: Options | None,
        concurrency: int,
        only: Selector | None = None,
    ) -> None:
        self._flows = flows_by_name(flows, "supervise([refine], store=store)")
        self._store = checked_store(store)
        if not (options is None or callable(options)):
            _checked_options(options)
        self._options = options
        if not (only is None or callable(only)):
            raise ConfigError('only must be a function, such as only=lambda run: "x" in run.tags.')
        self._only = None if only is None else awaitable(only, blocking=False)
        self._concurrency = checks.count("concurrency", concurrency)
        self._tasks: dict[str, Task[None]] = {}
        self._probation = Semaphore(1)
        self._change: Future[None] = Future()
        self._is_stopping = False

    def stop(self) -> None:
        self._is_stopping = True
        self._change.resolve(None)

    async def run(self, *, once: bool = False) -> None:
        try:
            await self._start_due_runs()
            while self._tasks or not (once or self._is_stopping):
                with anyio.move_on_after(POLL):
                    await self._change.wait()
                self._change = Future()
                try:
                    await self._start_due_runs()
                except StoreError as error:
                    if once:
                        raise
                    logger.warning("The supervisor cannot read its store: %s", error)
        finally:
            await uninterrupted(self._hand_on)

    async def _hand_on(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        for task in self._tasks.values():
            await task.wait()

    async def _start_due_runs(self) -> None:
        self._tasks = {run_id: task for run_id, task in self._tasks.items() if not task.done}
        if self._is_stopping or len(self._tasks) >= self._concurrency:
            return
        # Runs that have a task but no claim yet are listed again, and there is room for them.
        for info in await self._due_runs():
            if info.run_id not in self._tasks and len(self._tasks) < self._concurrency:
                context = copy_context()
                context.run(CURRENT.set, None)
                task = self._tasks[info.run_id] = Task(partial(self._attend, info), context)
                task.then(lambda: self._change.resolve(None))

    async def _due_runs(self) -> list[RunInfo]:
        """List enough of them that those which are not ours cannot hide those which are."""
        limit = self._concurrency
        while True:
            due = await self._store.due_runs(list(self._flows), limit)
            ours = [info for info in due if self._only is None or await self._only(info)]
            if len(due) < limit or len(ours) >= self._concurrency:
                return ours
            limit *= 10

    async def _attend(self, info: RunInfo) -> None:
        try:
            must_wait = False
            with suppress(StoreError):  # a damaged run is put off once it is claimed
                must_wait = info.status == "running" and await is_suspect(self._store, info.run_id)
            if must_wait:
                await self._take_on_probation(info)
            else:
                await self._take(info)
        except (OwnershipError, RunAbortedError, UnknownRunError):
            pass  # someone else got there first
        except Exception:
            logger.warning("Run %r could not be resumed", info.run_id, exc_info=True)
            await anyio.sleep(POLL)  # it is still due, and must not be tried again at once

    async def _take_on_probation(self, info: RunInfo) -> None:
        """Run suspects one by one, so that one that kills its process gets no others set aside."""
        async with anyio.create_task_group() as tasks:
            await self._probation.acquire()
            ended = anyio.Event()

            async def let_next_in() -> None:
                try:
                    with anyio.move_on_after(_PROBATION):
                        await ended.wait()
                finally:
                    self._probation.release()

            tasks.start_soon(let_next_in)
            taking = Task(partial(self._take, info))
            taking.then(ended.set)
            try:
                await taking.wait()
            finally:
                await taking.stop()
        taking.value()

    async def _take(self, info: RunInfo) -> None:
        store = self._store
        lease = await claim(store, info.run_id, None, if_due=True)
        supervised = Supervised(info.run_id, lease)
        later = None
        try:
            header = await find_entry(store, info.run_id, HEADER)
            if header is None or "nested" in header:
                # It was killed before its message was stored, or is for the run round it to resume.
                supervised.lease = None
                return await store.release(lease, "cancelled")
            was_killed = lease.before.status == "running"
            if was_killed and await count_setback(store, lease) >= MOST_SETBACKS:
                supervised.lease = None
                return await self._set_aside(lease, "its process died")
            await self._resume(lease, header, supervised)
        except StoreError:  # its header may be damaged, so that nothing can be counted in it
            later = datetime.now(UTC) + timedelta(seconds=RETRY_WAIT * 2**MOST_SETBACKS)
            raise
        finally:
            if supervised.lease is not None:  # it was never taken over, nor given up
                await uninterrupted(lambda: give_back(store, lease, due=later))

    async def _resume(self, lease: Lease, header: Entry, supervised: Supervised) -> None:
        store = self._store
        info = lease.before
        try:
            flow = as_started(self._flows[info.flow], header)
            options = dict(await self._options_for(info))
            if "context" not in options:
                options["context"] = context_from_tags(info, header)
            SUPERVISED.set(supervised)
            result = await flow.resume(info.run_id, store=store, **options)
            # It has no caller to tell, and its status is "finished", even in an endless loop.
            if isinstance(result.stopped, StoppedByBudget):
                logger.warning(
                    "Run %r has ended because its budget is spent. To go on, give it a larger one "
                    "with submit_resume(run_id, store=store, budget=...).",
                    info.run_id,
                )
        except Paused:
            pass
        except (Exception, SystemExit) as error:
            logger.warning("Run %r stopped with an error", info.run_id, exc_info=True)
            if supervised.lease is not None:
                supervised.lease = None
                await self._put_off(lease, error)

    async def _put_off(self, lease: Lease, error: BaseException) -> None:
        """Try later a run that could not start: another supervisor may have the code that fits."""
        cause = error if isinstance(error, Exception) else None
        count = await count_setback(self._store, lease, cause)
        if count >= MOST_SETBACKS:
            await self._set_aside(lease, f"it could not go on ({type(error).__name__}: {error})")
        else:
            wait = timedelta(seconds=RETRY_WAIT * 2 ** (count - 1))
            await give_back(self._store, lease, due=datetime.now(UTC) + wait)

    async def _set_aside(self, lease: Lease, why: str) -> None:
        error = LoopwrightError(
            f"Run {lease.run_id!r} was set aside: {MOST_SETBACKS} times in a row {why}, with no "
            "progress between. Mend the cause, and resume it by hand."
        )
        logger.error("%s", error)
        displaced: Displaced = {}
        try:
            displaced = await end_killed_run(await find_entry(self._store, lease.run_id, HEADER))
        finally:  # a folder that cannot be put right may be the very cause
            await set_aside(self._store, lease, error, displaced)

    async def _options_for(self, info: RunInfo) -> Mapping[str, Any]:
        if callable(self._options):
            return _checked_options(await awaitable(self._options)(info))
        return self._options or {}


def _checked_options(options: Any) -> Mapping[str, Any]:
    if not isinstance(options, Mapping) or any(name in options for name in _NOT_OPTIONS):
        raise ConfigError(
            'options must give a dict of call options, such as {"context": user}, without '
            "store, run_id or answers."
        )
    return options


def flows_by_name(flows: Any, example: str) -> dict[str, BaseAgent[Any, Any]]:
    """Return the flows that a supervisor or a worker serves. `example` shows how to give them."""
    if isinstance(flows, Mapping):
        agents = [as_agent(flow, name=name) for name, flow in flows.items()]
    elif isinstance(flows, Iterable) and not isinstance(flows, str):
        agents = [as_agent(flow) for flow in flows]
    else:
        agents = []
    if not agents:
        raise ConfigError(f"It needs a list of flows, such as {example}.")
    served: dict[str, BaseAgent[Any, Any]] = {}
    for agent in agents:
        if served.setdefault(agent.name, agent) is not agent:
            raise ConfigError(f"Two flows are named {agent.name!r}. Give each its own name=.")
    return served
