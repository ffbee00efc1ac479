"""Waking an event loop from another thread, for a caller that does so at every step.

asyncio's `call_soon_threadsafe` makes a handle and sends on a socket, which the loop then reads
until that raises. A pipe of our own, read once, takes a twenty-fifth off a stored step.
"""

from __future__ import annotations

import asyncio
import os
from collections import deque
from collections.abc import Callable
from contextvars import Context
from weakref import WeakValueDictionary, finalize

from .tasks import running_trio, scheduler

Callback = Callable[[], object]


class _Doorbell:
    """Its loop holds it until that closes, and so does whoever may still ring.

    So the pipe is closed only when nobody can write to it, or to a file that takes its number.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop  # so that no other loop can have its id
        self._callbacks: deque[Callback] = deque()
        self._reader, self._writer = os.pipe()
        for end in self._reader, self._writer:
            finalize(self, os.close, end).atexit = False  # other threads may outlast that
            os.set_blocking(end, False)
        # In an empty context, or the loop would keep the first caller's variables alive.
        Context().run(loop.add_reader, self._reader, self._answer)

    def ring(self, callback: Callback) -> None:
        self._callbacks.append(callback)
        try:  # noqa: SIM105 - three calls fewer, in every stored step
            os.write(self._writer, b"\0")
        except BlockingIOError:  # the pipe is full, so the loop will wake anyway
            pass

    def _answer(self) -> None:
        os.read(self._reader, 256)
        try:
            while self._callbacks:
                self._callbacks.popleft()()
        except BaseException:
            self.ring(lambda: None)  # for those behind the one that raised
            raise


_doorbells: WeakValueDictionary[int, _Doorbell] = WeakValueDictionary()  # by the id of the loop


def frequent_scheduler() -> Callable[[Callback], object]:
    """Like `scheduler`, but dearer to set up and cheaper to call. Callbacks share one context."""
    if running_trio() or os.name != "posix":
        return scheduler()
    loop = asyncio.get_running_loop()
    if not isinstance(loop, asyncio.SelectorEventLoop):  # such as uvloop, whose own is quick
        return scheduler()
    if (doorbell := _doorbells.get(id(loop))) is None:
        try:
            doorbell = _doorbells[id(loop)] = _Doorbell(loop)
        except OSError:  # the process has no descriptors to spare
            return scheduler()
    return doorbell.ring
