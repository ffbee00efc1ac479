"""What travels with an exception: the path of its step, and the work finished so far."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import anyio

from ..runtime.tasks import current_task, in_event_loop
from ..values.result import Result
from .scope import Key

if TYPE_CHECKING:
    from .call import Call

_ATTRIBUTE = "_loopwright"

# Whether a call is in a branch that may fail alone, while the others go on.
FAILS_ALONE: Key[bool] = Key(False)


class Mark:
    """Kept on the exception itself, so that it can reach the caller unwrapped."""

    def __init__(self) -> None:
        self.path = ""
        self.result: Result[Any] | None = None
        # Simultaneous runs that await one failed task raise the same exception object. Each task
        # must then find its own run's work, never another user's.
        self.shared = False
        self.by_task: WeakKeyDictionary[object, Result[Any]] = WeakKeyDictionary()
        self.root = 0
        self.attached = 0.0
        self.heading_for: Result[Any] | None = None  # the result of the call it will pass next
        self.entries: dict[str, dict[str, Any]] = {}  # journal entries that record it, by key
        self.is_replayed = False
        self.needs_retry_failed = False  # whether a resume without that would raise it again

    def __reduce__(self) -> tuple[Any, ...]:
        return Mark, ()  # results may hold anything, and must not make an exception unpicklable


def mark_of(error: BaseException) -> Mark:
    mark: Mark | None = error.__dict__.get(_ATTRIBUTE)
    if mark is None:
        mark = error.__dict__[_ATTRIBUTE] = Mark()
    return mark


class StrayCancellation(Exception):
    """Stands for a `CancelledError` that came out of some work although nobody cancelled it."""


def unless_stray(error: BaseException) -> BaseException:
    """Return the error, or an ordinary one in place of a cancellation that is the work's own.

    On asyncio, awaiting a task that was cancelled raises `CancelledError`, and a task group takes
    that as the order to end quietly. A real cancellation reaches a task in a group through the
    group's scope, so the state of that scope tells the two apart.
    """
    if not isinstance(error, asyncio.CancelledError):
        return error
    if anyio.current_effective_deadline() == -math.inf:
        return error
    stray = StrayCancellation("A CancelledError was raised, as by awaiting a cancelled task.")
    stray.__cause__ = error
    mark_of(stray).path = mark_of(error).path
    return stray


async def failing_if_stray(work: Callable[[Any], Awaitable[Any]], message: Any) -> Any:
    """Do a step's work, with a stray cancellation as its failure, which a journal can record."""
    try:
        return await work(message)
    except asyncio.CancelledError as error:
        # A step can also be cancelled by no scope: `asyncio.timeout` asks its task directly.
        task = asyncio.current_task()
        if (task is not None and task.cancelling()) or (stray := unless_stray(error)) is error:
            raise
        raise stray from error


def mark_failure(error: BaseException, call: Call) -> None:
    """Note that `error` is leaving `call`."""
    mark = mark_of(error)
    if mark.heading_for is not call.result and isinstance(error, Exception):
        # It starts here. An exception object that was raised before loses its earlier note.
        notes = [note for note in getattr(error, "__notes__", ()) if note != f"in step {mark.path}"]
        mark.path = call.path
        error.__dict__["__notes__"] = [*notes, f"in step {mark.path}"]
    mark.heading_for = call.parent.result if call.parent else None
    attach(error, call)


def attach(error: BaseException, call: Call) -> None:
    """Make this call's work the error's partial result."""
    mark = mark_of(error)
    *_, root = call.lineage()
    mark.shared |= mark.root not in (0, root.id) and root.span.started < mark.attached
    mark.root = root.id
    mark.attached = perf_counter()
    mark.result = call.result
    if in_event_loop() and (task := current_task()) is not None:
        mark.by_task[task] = call.result


def partial_result(error: BaseException) -> Result[Any] | None:
    """Return the work that was finished when `error` ended a call; `None` if it ended no call.

    It also works on the `TimeoutError` of `asyncio.timeout`, and on a `KeyboardInterrupt`.
    """
    for link in chain_of(error):
        mark: Mark | None = link.__dict__.get(_ATTRIBUTE)
        if mark is not None and mark.result is not None:
            if mark.shared:
                return mark.by_task.get(current_task()) if in_event_loop() else None
            return mark.result
    return None


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, the one that led to it, and so on."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
