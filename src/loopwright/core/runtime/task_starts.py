"""Giving each new task a value of its own, at the moment that it is started.

Only trio's instruments and asyncio's task factory see that moment. The loop is the application's,
so the invariant is that its own factory still makes every task, and that nothing of ours is at work
once the last user has left. If the application has wrapped our factory meanwhile, as tracers do,
ours cannot be taken out again, and only passes its calls on.
"""

from __future__ import annotations

import asyncio
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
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
        self._trio_users: Counter[object] = Counter()  # by the token of the loop

    def watching(self) -> AbstractContextManager[None]:
        """Do so on this event loop, for the length of a `with` block."""
        trio = running_trio()
        return self._on_trio(trio.lowlevel) if trio else self._on_asyncio()

    @contextmanager
    def _on_trio(self, lowlevel: Any) -> Iterator[None]:
        token = lowlevel.current_trio_token()
        lowlevel.add_instrument(self)
        self._trio_users[token] += 1
        try:
            yield
        finally:
            self._trio_users[token] -= 1
            if not self._trio_users[token]:
                del self._trio_users[token]
                # trio drops an instrument that raises, and a dropped coroutine may be in no loop.
                with suppress(KeyError, RuntimeError):
                    lowlevel.remove_instrument(self)

    @contextmanager
    def _on_asyncio(self) -> Iterator[None]:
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
        is_wanted = self.users and options.get("context") is None
        value = self._starts.value_for(_frame_outside()) if is_wanted else None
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
