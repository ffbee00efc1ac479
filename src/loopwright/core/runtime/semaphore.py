"""Limits that hold across runs, and so across threads and event loops."""

from __future__ import annotations

from collections import OrderedDict
from threading import Lock

from .tasks import Future


class Semaphore:
    """A first-come semaphore. Unlike anyio's, it is tied to no event loop."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._lock = Lock()
        self._queue: OrderedDict[Future[None], None] = OrderedDict()

    def try_acquire(self) -> bool:
        with self._lock:
            entered = self._free > 0
            self._free -= entered
            return entered

    async def acquire(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            admission: Future[None] = Future()
            self._queue[admission] = None
        try:
            await admission.wait()
        except BaseException:
            with self._lock:
                was_let_in = admission not in self._queue
                self._queue.pop(admission, None)
            if was_let_in:
                self.release()
            raise

    def release(self) -> None:
        with self._lock:
            if not self._queue:
                self._free += 1
                return
            admission, _ = self._queue.popitem(last=False)
        admission.resolve(None)

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *_: object) -> None:
        self.release()
