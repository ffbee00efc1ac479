"""Seeing what a task was given, and where in its code it stands."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from enum import Enum
from itertools import islice
from pathlib import PurePath
from traceback import walk_stack
from types import FrameType
from typing import Any
from uuid import UUID

from .tasks import EVENT_LOOPS, package_of
from .user_loops import may_be_in_a_loop, takes_from_a_queue

_DEEPEST = 4
_MOST_ITEMS = 16
_LONGEST = 500


def coroutine_of(task: Any) -> Any:
    return task.get_coro() if isinstance(task, asyncio.Task) else task.coro


def frame_of(task: Any) -> FrameType | None:
    """Return the frame of the function that a task was given, unless that has ended."""
    frame: FrameType | None = getattr(coroutine_of(task), "cr_frame", None)
    if frame is not None and is_of_event_loop(frame):
        wrapped = getattr(frame.f_locals.get("self"), "_coro", None)  # by anyio's task handle
        return getattr(wrapped, "cr_frame", None)
    return frame


def frames_of(task: Any) -> Iterator[FrameType]:
    """Yield the frames that a task is in. Those of a suspended one come from the outermost."""
    coroutine = coroutine_of(task)
    if getattr(coroutine, "cr_running", False):  # so it is the current task, and has the stack
        for running, _ in walk_stack(sys._getframe(1)):
            yield running
            if running is coroutine.cr_frame:
                return
        return
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await


def is_of_event_loop(frame: FrameType) -> bool:
    return package_of(frame) in EVENT_LOOPS


def is_in_a_loop(task: Any) -> bool:
    """Say whether a task may be inside a `for` or a `while` of the user's code."""
    if task is None:  # it has ended, or is a thread
        return True
    return any(map(may_be_in_a_loop, _frames_of_user(task)))


def is_a_worker(task: Any) -> bool:
    """Say whether a task is seen to take its jobs from a queue, a stream or an iterator."""
    return any(map(takes_from_a_queue, _frames_of_user(task)))


def _frames_of_user(task: Any) -> Iterator[FrameType]:
    libraries = (*EVENT_LOOPS, "loopwright")
    return (frame for frame in frames_of(task) if package_of(frame) not in libraries)


def outline(value: Any, depth: int = 0) -> Any:
    """Return the start of a value, or of a frame's arguments, as plain data.

    Unlike a snapshot it runs none of the user's code and costs little, whatever the value is: a
    task may well be handed a whole table, or a mapping that reads from a server.
    """
    kind = type(value)
    if kind is str:
        return value if len(value) <= _LONGEST else [value[:_LONGEST], value[-_LONGEST:]]
    if kind in (int, float, bool):
        return value
    if isinstance(value, PurePath | UUID | date | Enum):
        return str(value)
    items: Any = ()
    if kind in (list, tuple):
        items = value
    elif kind is dict:
        items = value.values()
    elif inspect.iscoroutine(value):
        return outline(value.cr_frame, depth)
    elif kind is FrameType:
        names, rest, keywords, values = inspect.getargvalues(value)
        items = (values.get(name) for name in (*names, rest, keywords) if name)
    else:
        items = stored_fields(value)
    if depth == _DEEPEST:
        return None
    return [outline(each, depth + 1) for each in islice(items, _MOST_ITEMS)]


def stored_fields(value: Any) -> list[Any]:
    """Return what the fields of a dataclass or a pydantic model hold. Others have none."""
    kind = type(value)
    names = getattr(kind, "__dataclass_fields__", None) or getattr(kind, "__pydantic_fields__", ())
    return [_field(value, name) for name in names]


def _field(record: Any, name: str) -> Any:
    """Read a field as it is stored, since a property or a `__getattr__` may load it, or raise."""
    found = inspect.getattr_static(record, name, None)
    if inspect.ismemberdescriptor(found):  # a slot
        with suppress(AttributeError):
            return found.__get__(record)
    return found
