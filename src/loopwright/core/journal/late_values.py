"""Recording what plain functions return after their run has been given up.

The problem is that a thread cannot be cancelled, and that a cancellation must not wait for it. The
invariant is that no resume starts its step again while it is at work, nor after it has returned.

Keeping the run's claim meanwhile would hide how the run ended, and bar `delete` and `erase`. So the
run is released as usual. The step's entry is marked `at_work`, and the background loop holds a lock
in the store until it has put the value in place of that mark. A resume waits at the marked step for
the lock, which a process that dies lets go of. Only the very mark is ever replaced, so a value
cannot land in a run that has since been deleted, or emptied by a guard.
"""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Thread
from typing import TYPE_CHECKING, NamedTuple

import anyio

from ..runtime.background import start_in_background
from ..runtime.tasks import Future
from ..runtime.threads import BRIDGE, EXIT_WAITER
from ..values.errors import StoreError
from .format.entries import Entry, dump
from .store import Store

if TYPE_CHECKING:
    from .journal import Journal

logger = logging.getLogger("loopwright")

AT_WORK = "at_work"
_FIRST_LOOK = 0.01  # seconds; the gap doubles
_LONGEST_GAP = 0.5


class LateStep(NamedTuple):
    """A step whose function is still in its thread."""

    key: str
    path: str
    entry: Entry  # as it stands with no value
    ended: Future[None]
    late_fields: Callable[[], Entry | None]
    is_overdue: bool  # a deadline round it has passed, which waiting for it would defeat


class LateValues:
    """The steps that one owner of a run leaves at work."""

    def __init__(self, journal: Journal) -> None:
        self.store = journal.store
        self._journal = journal
        self._mark = {"host": socket.gethostname(), "pid": os.getpid(), "by": os.urandom(8).hex()}
        self._lock = self.store.memory_lock(_lock_id(journal, self._mark))
        self._left: dict[str, LateStep] = {}
        self.written_in_time = Future[None]()  # all but the overdue ones

    async def keep(self, steps: list[LateStep]) -> None:
        """Mark the steps in the journal, and leave the rest to the background loop."""
        try:
            await self._lock.acquire()
            for step in steps:
                marked = step.entry | {AT_WORK: self._mark}
                self._journal.note(step.key, marked)
                self._left[step.key] = step._replace(entry=marked)
            await self._journal.writer.flush()
        finally:
            _live.add(self)
            task = start_in_background(self._write_as_they_end)
            with suppress(RuntimeError):  # Python is already on its way out
                Thread(target=_block_on, args=(task,), name=EXIT_WAITER, daemon=False).start()

    def announce_wait(self) -> None:
        if paths := [step.path for step in list(self._left.values()) if not step.is_overdue]:
            logger.warning(
                "Run %r has stopped, but %r is still at work in its thread. Waiting to record its "
                "result. If this process is ended first, a resume runs that step again.",
                self._journal.run_id,
                paths[0],
            )

    async def _write_as_they_end(self) -> None:
        try:
            async with anyio.create_task_group() as renewal:
                renewal.start_soon(self._renew)
                self._note_progress()
                async with anyio.create_task_group() as writes:
                    for step in self._left.values():
                        writes.start_soon(self._write, step)
                renewal.cancel_scope.cancel()
            await self._lock.release()
        except Exception:
            logger.warning("A late result of run %r is lost", self._journal.run_id, exc_info=True)
        finally:
            _live.discard(self)
            self.written_in_time.resolve(None)

    async def _renew(self) -> None:
        while True:
            await anyio.sleep(self._lock.seconds / 5)
            with suppress(StoreError):  # the next makes up
                await self._lock.acquire()

    async def _write(self, step: LateStep) -> None:
        await step.ended.wait()
        unmarked = {name: value for name, value in step.entry.items() if name != AT_WORK}
        entry = unmarked | (step.late_fields() or {})
        run_id = self._journal.run_id
        hide = self._journal.redactions.hide
        try:
            await self.store.amend(run_id, step.key, dump(hide(step.entry)), dump(hide(entry)))
        except StoreError as error:
            logger.warning("The result of %r in run %r is lost: %s", step.path, run_id, error)
        del self._left[step.key]
        self._note_progress()

    def _note_progress(self) -> None:
        if self._left and all(step.is_overdue for step in self._left.values()):
            self.written_in_time.resolve(None)


_live: set[LateValues] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_live.clear)  # it has none of those threads


def late_writes(store: Store | None) -> list[Future[None]]:
    """Return what to wait for before a store closes, or with none the process, and log why."""
    # A run may have been given a proxy for the store, whose methods are still the store's own.
    own = [each for each in _live.copy() if store is None or each.store.amend == store.amend]
    for each in own:
        each.announce_wait()
    return [each.written_in_time for each in own]


def wait_for_late_writes(store: Store | None = None) -> None:
    if BRIDGE.get() is not None:  # a plain function, which might wait for itself
        return
    for write in late_writes(store):
        _block_on(write)


def _block_on(future: Future[None]) -> None:
    is_settled = Event()
    future.then(is_settled.set)
    while not is_settled.wait(0.1):  # a signal just before an endless wait would not end it
        pass


async def settled_entry(journal: Journal, key: str, path: str, mark: Entry) -> Entry | None:
    """Return a marked step's entry, once its function has ended or that process has."""
    gap = _FIRST_LOOK
    while True:
        is_held = await _is_held(journal, mark)
        entry = await journal.peek(key)  # only now, since the value is written under the lock
        if not (is_held and entry and AT_WORK in entry):
            return entry
        if gap == _FIRST_LOOK:
            logger.warning(
                "Run %r waits for %r, which is still at work in a thread of process %s on %r. If "
                "that hangs, end the process, and the step runs again. Or abort or fork the run.",
                *(journal.run_id, path, mark["pid"], mark["host"]),
            )
        await anyio.sleep(gap)
        gap = min(gap * 2, _LONGEST_GAP)


async def _is_held(journal: Journal, mark: Entry) -> bool:
    lock = journal.store.memory_lock(_lock_id(journal, mark))
    async with journal.leftovers.looking:  # or its steps would find each other holding the lock
        try:
            return not await lock.acquire()
        finally:
            await lock.release()


def _lock_id(journal: Journal, mark: Entry) -> str:
    """A fork has a copy of the mark, but will get no value. With its own nonce it does not wait."""
    return f"{AT_WORK}/{journal.nonce}/{mark['by']}"
