"""What must hold after a soak: each run agrees with the provider, and nothing is left behind."""

import gc
import logging
import os
import stat
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from loopwright import Message, ModelError, Result

from ..child import Child
from ..process import memory_mb
from .ledger import Account
from .witness import Record


def disagreements(record: Record, account: Account) -> Iterator[str]:
    """Compare a run's usage with its account. Only a hang-up excuses a difference, and one each."""
    served, counted = Counter(map(tuple, account.replies)), Counter(map(tuple, record.replies))
    if invented := counted - served:
        yield f"it reports as exact some usage that was never served: {list(invented)}"
    unsent, unheard = record.requests - account.requests, (served - counted).total()
    if unsent < 0:
        yield f"it left requests uncounted: {record.requests} of {account.requests}"
    if unsent + unheard + account.faults.count("stall") > record.hang_ups:
        yield f"it lost a request or a reply with no estimate in its place: {record}, {account}"


class Complaints(logging.Handler):
    """Hears of lost exceptions and unclosed sockets. It keeps only texts, which hold no run."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.heard: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        # A run that fails just as its caller leaves is meant to be logged.
        if not (record.name == "loopwright" and isinstance(error, ModelError)):
            self.heard.append(f"{record.name} logged: {record.getMessage():.300} {error!r:.300}")


class Holdings(NamedTuple):
    """What the process holds at a quiet moment."""

    threads: int
    sockets: int  # other than connections that the provider sees idle
    idle_connections: int
    conversations: int  # live results and messages
    blocks: int  # of Python's allocator
    resident_mb: float
    files: int = 0  # open descriptors other than sockets

    @classmethod
    def now(cls, provider: Child) -> "Holdings":
        gc.collect()
        gc.collect()  # again, for what finalisers let go of
        kept = sum(type(each) in (Result, Message) for each in gc.get_objects())
        while True:  # again if a pool let a connection expire between the two counts
            ours, idle = sockets(), provider.ask()["connections"]
            if ours == sockets():
                break
        memory = sys.getallocatedblocks(), round(memory_mb("VmRSS"), 1)
        threads = threading.active_count() - len(anyio_workers())
        return cls(threads, ours - idle, idle, kept, *memory, len(os.listdir("/dev/fd")) - ours)


def anyio_workers() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread.name == "AnyIO worker thread"]


def stuck_workers() -> Iterator[str]:
    """anyio keeps an idle thread for ten seconds. One that stays longer is still at work."""
    deadline = time.monotonic() + 30
    for thread in anyio_workers():
        thread.join(deadline - time.monotonic())
    if left := anyio_workers():
        yield f"plain functions are still running: {len(left)}"


def sockets() -> int:
    count = 0
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):  # that of the listing itself is gone
            count += stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    return count


def leaks(before: Holdings, after: Holdings, runs: int, concurrency: int) -> Iterator[str]:
    if after.conversations:
        yield f"results or messages are still alive: {after.conversations:,}"
    # litellm's pool outlives our event loop, caches fill, and the allocator keeps its peak.
    allowed = Holdings(0, 0, concurrency, 0, blocks=5_000 + runs, resident_mb=25)
    for name, old, new, slack in zip(Holdings._fields, before, after, allowed, strict=True):
        if new > old + slack:
            yield f"{name} did not return: from {old:,} to {new:,}"
