"""Awaiting deeply nested coroutines without a deep Python stack.

The problem is that Python resumes a chain of `await`s by recursion, and a call in all its layers
takes over ten frames, so 100 nested calls pass the recursion limit. That limit is the
application's to set, and a new task for the inner calls would leave its caller's cancel scopes.
So the first `await flattened(...)` in a task drives the later ones itself, from a list. The
invariant is that all of them stay in one task, and see just what a plain `await` would show them.
"""

from __future__ import annotations

from collections.abc import Awaitable, Generator
from types import coroutine
from typing import Any, NamedTuple, TypeVar

from .tasks import current_task

T = TypeVar("T")
_Steps = Generator[Any, Any, Any]

_driven: set[object] = set()  # the tasks that are inside `_drive`


class _Descent(NamedTuple):
    """Passes up a chain of `await`s to the driver, and never to the event loop."""

    steps: _Steps


@coroutine
def flattened(work: Awaitable[T]) -> Generator[Any, Any, T]:
    """Await `work`, on a stack no deeper than that of the task's first such `await`."""
    task = current_task()
    value: T
    if task in _driven:
        value = yield _Descent(work.__await__())
    else:
        _driven.add(task)
        try:
            value = yield from _drive([work.__await__()])
        finally:
            _driven.discard(task)
    return value


def _drive(stack: list[_Steps]) -> _Steps:
    value: Any = None
    error: BaseException | None = None
    while stack:
        try:
            request = stack[-1].send(value) if error is None else stack[-1].throw(error)
        except StopIteration as end:
            value = end.value
            error = None
            stack.pop()
        except BaseException as raised:
            value = None
            error = raised
            stack.pop()
        else:
            value = error = None
            if type(request) is _Descent:
                stack.append(request.steps)
                continue
            try:
                value = yield request
            except BaseException as thrown:  # such as a cancellation, which the innermost must get
                error = thrown
    try:
        if error is not None:
            raise error
        return value
    finally:
        error = None  # its traceback holds this frame
