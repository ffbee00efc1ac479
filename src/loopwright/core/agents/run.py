"""A call running as a task of its own, and the stream of its events."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Generic, Self
from weakref import WeakSet

import anyio.lowlevel

from ..journal import JOURNAL
from ..kernel.call import Call
from ..kernel.failure import attach
from ..layers import events
from ..layers.abort import own_controller
from ..layers.events.channels import add_channel
from ..layers.inbox import own_inbox
from ..runtime.tasks import Droppable, Future, Task, TaskStopped, current_task, has_ended
from ..values.errors import ConfigError, LoopwrightError
from ..values.result import Out, Result
from .options import begin_with_options

logger = logging.getLogger("loopwright")
BUFFERED_EVENTS = 32


class Run(Generic[Out]):
    """The handle that `start` and `stream` give. Leaving its `async with` cancels the run.

    A run is safe inside an async generator. Its error is raised at iteration, at `result()`, or
    else where the block ends.
    """

    def __init__(
        self, make_call: Callable[[], Call], message_hint: Callable[[], Any], *, streaming: bool
    ) -> None:
        self._make_call = make_call
        self._message_hint = message_hint
        self._buffer = _Buffer() if streaming else None
        self._readers: WeakSet[_Reader] = WeakSet()
        self._task: Task[Result[Out]] | None = None
        self._error_seen = False

    async def __aenter__(self) -> Self:
        if self._task is not None:
            raise ConfigError("This run has started already. Call start() or stream() again.")
        call = self._call = self._make_call()
        self._controller = own_controller(call)
        if self._buffer is not None:
            add_channel(call, self._buffer)
        self._inbox = own_inbox(call)
        # A stored run is in its store before the block starts, so that others can send to it.
        # Its first step waits for the block in turn, which may want to abort it.
        claimed = Future[None]()
        entered = anyio.Event()

        async def wait_for_block() -> None:
            claimed.resolve(None)
            await entered.wait()

        opened = wait_for_block if "run_id" in call.options else None
        task = self._task = Task(lambda: begin_with_options(call, self._message_hint, opened))
        if self._buffer is not None:
            task.then(self._buffer.end)
        if opened is not None:
            task.then(lambda: claimed.resolve(None))
            try:
                await claimed.wait()
            except BaseException:
                await task.stop()
                raise
            entered.set()
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        task = self._started()
        if self._buffer is not None:
            self._buffer.discard()
        if self._controller.reason is not None:
            await task.wait_shielded()  # it ends by itself, and a stored run must be marked aborted
        else:
            await task.stop()
        if error is not None and not isinstance(error, Exception | GeneratorExit):
            attach(error, self._call)  # a cancellation of the block, so for `partial_result`
        if isinstance(task.error, Exception) and not self._error_seen:
            if error is None:
                self._outcome()  # raises it, as a task group would
            logger.error("A run failed, and nothing awaited its result()", exc_info=task.error)

    def __await__(self) -> Any:
        raise self._misuse()

    @property
    def done(self) -> bool:
        """Whether the run has ended."""
        return self._task is not None and self._task.done

    @property
    def run_id(self) -> str | None:
        """The id of the stored run, or `None` if this one has no store of its own."""
        self._started()
        return self._call.options.get("run_id")

    def send(self, message: Any) -> Awaitable[None]:
        """Steer the run: its outermost loop at work takes the message before its next round.

        What no loop takes is in `result.unread`. In a stored run, await this to wait until the
        message is stored. Raises `RunFinishedError`, or `InboxFullError` at 100 unread messages.
        """
        if self._started().done:
            self._inbox.close(self._call)
        self._inbox.check_room()
        if JOURNAL.of(self._call) is not None:
            from ..journal.inbox import encode_sent

            encode_sent(message)
        self._inbox.add(message)
        return Droppable(self._until_stored)

    async def _until_stored(self) -> None:
        if (journal := JOURNAL.of(self._call)) is not None:
            while self._inbox.log is None and not self.done:
                await anyio.sleep(0.001)  # the run is still reading its earlier messages
            if not (self.done or self._call.done):  # else its last write has the message
                await journal.writer.flush()

    def abort(self) -> None:
        """End the run, so that `result()` gives its work so far. A stored run ends for good."""
        if not self._started().done:
            self._controller.fire()

    async def result(self) -> Result[Out]:
        """Wait for the run, and return its result or raise its error.

        Events that nobody is reading are dropped, so that they cannot hold the run up.
        """
        task = self._started()
        while self._buffer is not None and not task.done:
            with anyio.move_on_after(0.02):  # a reader that was only just spawned gets to start
                await task.wait()
            if not task.done and not any(reader.is_elsewhere() for reader in self._readers):
                self._buffer.discard()
                break
        await task.wait()
        return self._outcome()

    def __aiter__(self) -> AsyncIterator[events.Event]:
        self._started()
        if self._buffer is None:
            raise ConfigError("start() gives no events. Use `async with flow.stream(...) as run`.")
        reader = _Reader(self, self._buffer)
        self._readers.add(reader)
        return reader

    def _outcome(self) -> Result[Out]:
        self._error_seen = True
        try:
            return self._started().value()
        except TaskStopped:
            raise LoopwrightError(
                "The run was cancelled when its `async with` ended. Await run.result() inside "
                "the block, after run.abort() if you want the work so far."
            ) from None
        except Exception as error:
            attach(error, self._call)
            raise

    def _started(self) -> Task[Result[Out]]:
        if self._task is None:
            raise self._misuse()
        return self._task

    def _misuse(self) -> ConfigError:
        way = "start" if self._buffer is None else "stream"
        return ConfigError(f"Write `async with flow.{way}(message) as run:` to run it.")


class _Buffer:
    """The events that the reader has yet to take. When it is full, the run waits."""

    wants_text = True

    def __init__(self) -> None:
        self.events: deque[events.Event] = deque()
        self.ended = False
        self._discarding = False
        self._change: Future[None] | None = None

    def put(self, event: events.Event) -> None:
        if not self._discarding:
            self.events.append(event)
            self._wake()

    @property
    def is_full(self) -> bool:
        return len(self.events) >= BUFFERED_EVENTS

    async def room(self) -> None:
        while self.is_full:
            await self.changed()

    def take(self) -> events.Event:
        if len(self.events) <= BUFFERED_EVENTS // 2:
            self._wake()
        return self.events.popleft()

    def end(self) -> None:
        self.ended = True
        self._wake()

    def discard(self) -> None:
        self._discarding = True
        self.events.clear()
        self._wake()

    async def changed(self) -> None:
        self._change = self._change or Future()
        await self._change.wait()

    def _wake(self) -> None:
        if (change := self._change) is not None:
            self._change = None
            change.resolve(None)


class _Reader:
    """Iterates over a run's events.

    A generator would be left for the garbage collector to close after a `break`.
    """

    def __init__(self, run: Run[Any], buffer: _Buffer) -> None:
        self._run = run
        self._buffer = buffer
        self._maker = self._taker = current_task()

    def is_elsewhere(self) -> bool:
        """Say whether another task may still use this reader."""
        tasks = (self._maker, self._taker)
        return any(task is not current_task() and not has_ended(task) for task in tasks)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> events.Event:
        self._taker = current_task()
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not self._buffer.events:
            if self._buffer.ended:
                if not isinstance(self._run._started().error, TaskStopped):
                    self._run._outcome()
                raise StopAsyncIteration
            await self._buffer.changed()
        return self._buffer.take()
