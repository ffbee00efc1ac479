"""Giving each new task a value of its own, at the moment that it is started."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import CellType, FrameType
from typing import Any, Generic, Protocol, TypeVar

from .tasks import running_trio


class TaskValue(Protocol):
    def run_in(self, task: object) -> None: ...


T = TypeVar("T", bound=TaskValue)


class TaskStarts(Generic[T]):
    """Sets `variable` in new tasks, to whatever `value_for` gives for the frame that starts one."""

    def __init__(
        self, variable: ContextVar[T | None], value_for: Callable[[FrameType | None], T | None]
    ) -> None:
        self.variable = variable
        self.value_for = value_for

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Do so on this event loop. An asyncio loop gets its own task factory back afterwards."""
        if trio := running_trio():
            trio.lowlevel.add_instrument(self)
            yield
            return
        loop = asyncio.get_running_loop()
        found = loop.get_task_factory()
        factory = found if isinstance(found, _Factory) else _Factory(self, found)
        loop.set_task_factory(factory)
        factory.users += 1
        try:
            yield
        finally:
            factory.users -= 1
            is_still_set = loop.get_task_factory() is factory
            if is_still_set and not factory.users:
                loop.set_task_factory(factory.inner)

    def task_spawned(self, task: Any) -> None:
        """trio calls this on its instruments."""
        if (value := self.value_for(sys._getframe(1))) is not None:
            task.context.run(self.variable.set, value)
            value.run_in(task)


class _Factory:
    """An asyncio task factory, round the application's own."""

    def __init__(self, starts: TaskStarts[Any], inner: Any) -> None:
        self.inner = inner
        self.users = 0
        self._starts = starts

    def __call__(self, loop: Any, coroutine: Any, **options: Any) -> Any:
        if self.inner is None:
            return self._start(asyncio.Task, coroutine, loop=loop, **options)
        return self._start(partial(self.inner, loop), coroutine, **options)

    def _start(self, create: Callable[..., Any], coroutine: Any, **options: Any) -> Any:
        # A context that is handed in is not copied, and is not ours to change.
        has_context = options.get("context") is not None
        value = None if has_context else self._starts.value_for(_frame_outside())
        if value is None:
            return create(coroutine, **options)
        token = self._starts.variable.set(value)
        try:
            task = create(coroutine, **options)
        finally:
            self._starts.variable.reset(token)
        value.run_in(task)
        return task

    # anyio's tasks must not start eagerly. It knows an eager factory by its code, and then calls
    # the constructor in its closure instead. These two let it do that, and still come by here.

    @property
    def __code__(self) -> Any:
        return getattr(self.inner, "__code__", None)

    @property
    def __closure__(self) -> tuple[CellType, ...]:
        return (CellType(partial(self._start, self.inner.__closure__[0].cell_contents)),)


def _frame_outside() -> FrameType | None:
    """Return the frame that has called the factory."""
    frame = sys._getframe(2)
    return frame.f_back if frame.f_globals is globals() else frame
