"""Seeing what a suspended task waits for, from the coroutines that it is in.

This is a hint, to cut a wait short. Whatever is not recognised may end by itself.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterator
from enum import Enum, auto
from types import FrameType
from typing import Any

from .task_code import frames_of, is_of_event_loop
from .tasks import package_of


class Wait(Enum):
    TASKS = auto()  # the end of tasks that it has started
    LOCK = auto()  # or a semaphore, or a limiter
    SIGNAL = auto()  # a queue or an event
    OTHER = auto()  # a timer, a socket or a thread, or else nothing


_BY_FUNCTION = (
    (re.compile(r"(TaskGroup|NurseryManager)\.__aexit__|as_completed"), Wait.TASKS),
    (re.compile(r"Lock|Semaphore|Limiter|ContextManagerMixin\.__aenter__"), Wait.LOCK),
    (re.compile(r"Queue|Channel|MemoryObject|Event|Condition|^wait$"), Wait.SIGNAL),
)
_FOR_A_RUN = ("Run.result", "_Reader.__anext__")  # which `start` or `stream` has begun


def wait_of(task: Any) -> Wait:
    """Return what a task that `current_task` gave is waiting for."""
    if any(frame.f_code.co_qualname in _FOR_A_RUN for frame in _our_frames(task)):
        return Wait.TASKS
    function = _loop_function(task)
    for pattern, wait in _BY_FUNCTION:
        if pattern.search(function):
            return wait
    awaited = getattr(task, "_fut_waiter", None)
    is_joining = isinstance(awaited, asyncio.Task) or hasattr(awaited, "_children")  # `gather`
    return Wait.TASKS if is_joining or function == "wait_for" else Wait.OTHER


def _our_frames(task: Any) -> Iterator[FrameType]:
    return (frame for frame in frames_of(task) if package_of(frame) == "loopwright")


def _loop_function(task: Any) -> str:
    """Return the last function of an event loop's library that other code has called.

    The innermost would not do: a socket's `receive` waits for an event too.
    """
    function = ""
    for frame in frames_of(task):
        if not is_of_event_loop(frame):
            function = ""
        elif not function:
            function = frame.f_code.co_qualname
    return function
