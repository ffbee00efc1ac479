"""The model replies of one row of a dataset, which all the runs on that row share.

A reply is known by its row, its request and a number: how often the run has made that request. So
the first draft of a loop is also the first candidate of a `BestOf`, while the second candidate is a
sample of its own. This file has the accounts. `models/sharing.py` answers a request from them, and
`journal/replies.py` keeps them in a store.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

import anyio.lowlevel

from ..kernel.call import Call
from ..kernel.scope import Key
from ..runtime.semaphore import Semaphore
from ..runtime.tasks import Future
from ..values.usage import NOTHING_SPENT, Usage
from .cache import CACHE, Cache, CacheEntry

# Whether a call is in a race, whose outcome depends on how long each reply takes.
RACING: Key[bool] = Key(False)


class SharedReply:
    """One reply, from the moment that a run asks for it."""

    __slots__ = ("answer", "asking", "takers", "usage")

    def __init__(self) -> None:
        self.answer: CacheEntry | None = None  # the model's name, its message and its seconds
        self.usage = NOTHING_SPENT
        self.asking: Future[None] | None = None  # while the request is in flight
        self.takers: set[str] = set()


def row_sample(digest: str, repeat: int = 0) -> list[str]:
    """Return what a cache calls a row. It must never change, or every entry would miss."""
    return [f"row {digest}", f"run {repeat + 1}"]


class RowReplies:
    """The replies of one row in one repeat, by the request's hash and the number.

    `sample` names the row in a cache. `marks` remembers what `models/sharing.py` has worked out
    about each model, and may be shared by many rows.
    """

    def __init__(self, sample: list[str], marks: dict[Any, str]) -> None:
        self.sample = sample
        self.marks = marks
        self.replies: dict[tuple[str, int], SharedReply] = defaultdict(SharedReply)

    @property
    def saved(self) -> Iterator[Usage]:
        """What the runs would have paid in addition, had each been alone."""
        for reply in self.replies.values():
            yield from [reply.usage] * (len(reply.takers) - 1)


class RunReplies:
    """Which of a row's replies one run has taken.

    Attributes:
        name: Tells the run from the others on its row.
        old_sample: What release 0.2 called the run in a cache, whose entries still answer.
        counts_hits: Whether a reply that costs nothing now counts in results at its first price.
        stored_in: The store and the id of the run whose journal keeps the replies.
        stage: In place of that, the `Stage` of a stored run of which this run is a step.
        resumed: The number that each request had before a resume, by its hash and its effect.
    """

    def __init__(self, row: RowReplies, name: str, old_sample: str, *, counts_hits: bool) -> None:
        self.row = row
        self.name = name
        self.old_sample = old_sample
        self.counts_hits = counts_hits
        self.stored_in: tuple[Any, str] | None = None
        self.stage: Any = None
        self.writing = Semaphore(1)
        self.resumed: dict[tuple[str, str], int] = {}
        self._taken: dict[str, set[int]] = defaultdict(set)
        self._arrivals: dict[str, list[tuple[list[int], list[int]]]] = defaultdict(list)

    @contextmanager
    def in_force(self, parent: Call) -> Iterator[None]:
        """Apply to the one child of `parent` that the block calls."""
        self.depth = parent.depth + 1
        self.cache: Cache | None = CACHE.of(parent)
        self.deadline = anyio.current_effective_deadline()
        token = REPLIES.set(self)
        try:
            yield
        finally:
            REPLIES.reset(token)

    async def take_number(self, request: str, call: Call) -> int:
        """Return the lowest number that this run has not used for the request.

        Equal branches reach their request together, and trio runs them in a random order. A rerun
        must give each the same reply, so those that arrive together are numbered by their places.
        """
        inside = [each for each in call.lineage() if each.depth > self.depth]
        if not any(each.span.is_branch for each in inside):
            return self._next_number(request)
        place = [part for each in reversed(inside) for part in _position(each)]
        number: list[int] = []
        self._arrivals[request].append((place, number))
        for _ in range(3):  # a sibling may be a turn or two behind
            await anyio.lowlevel.cancel_shielded_checkpoint()
        for _, wanted in sorted(self._arrivals.pop(request, ()), key=lambda pair: pair[0]):
            wanted.append(self._next_number(request))
        return number[0]

    def note_taken(self, request: str, number: int) -> None:
        self._taken[request].add(number)

    def give_back(self, request: str, number: int) -> None:
        """Free the number of a request that got no reply, for the next attempt."""
        self._taken[request].discard(number)

    def is_timed(self, call: Call) -> bool:
        """Say whether the flow has a race or a deadline of its own round this call."""
        return RACING.of(call) or anyio.current_effective_deadline() < self.deadline

    def _next_number(self, request: str) -> int:
        number = next(n for n in count(1) if n not in self._taken[request])
        self.note_taken(request, number)
        return number


# Not a `Key`: whoever runs the rows sets it from outside a row's call, which takes no such option.
REPLIES: ContextVar[RunReplies | None] = ContextVar("loopwright.replies", default=None)


def _position(call: Call) -> list[int]:
    return [part for _, *parts in (*call.span.outer, call.span.place) for part in parts]
