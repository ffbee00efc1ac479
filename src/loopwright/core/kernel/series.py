"""Alternatives: several tries at one piece of work, and the starts that they share.

A journal knows an effect by its place, and each attempt of a `Retry` has another place. So does
each agent of a `Fallback`, each rival in a race, and each try of a retry loop in user code. These
are *alternatives*, which together make a `Series`. `once.py` has the rules of their sharing.
"""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import anyio

from ..values.cached import cached_property
from ..values.result import Result
from ..values.snapshot import fingerprint
from ..values.span import Place
from .call import Call
from .scope import Key, Scoped

# For each series round a call, by its id, the alternative that the call is in.
Route = dict[str, int]


@dataclass(eq=False, slots=True)
class Start:
    """One effect that several alternatives may come to, and what became of it."""

    id: str
    about: str = ""  # what it was started with, in words for a model
    name: str = ""  # of its step or tool
    claims: list[Route] = field(default_factory=list)
    told: list[Route] = field(default_factory=list)  # the alternatives that were told of it
    tries: int = 0  # over one only if a person has said RUN_AGAIN
    question_id: str = ""  # by which a person settles the latest try, if its outcome is unknown
    # At most one of these is its outcome. With none, and a try, it was cut off.
    entry: dict[str, Any] | None = None  # from a journal
    result: Result[Any] | None = None
    error: Exception | None = None
    is_from_earlier_run: bool = False
    _ended: anyio.Event | None = None

    @property
    def has_outcome(self) -> bool:
        return not (self.entry is None and self.result is None and self.error is None)

    @property
    def has_failed(self) -> bool:
        return self.error is not None or (self.entry is not None and self.entry["state"] != "done")

    def succeed(self, call: Call) -> None:
        """Keep how the call's own work ended. Hooks or a cancellation may yet change its result."""
        self.result = copy(call.result)

    def reopen(self) -> None:
        """Drop an earlier run's failure, which a resume tries again. Its outcome is now unknown."""
        if self.entry is not None and self.entry["state"] != "done":
            self.entry = None

    async def wait(self) -> None:
        """Wait while a rival is at work on it."""
        while self._ended is not None:
            await self._ended.wait()

    @contextmanager
    def running(self) -> Iterator[None]:
        ended = self._ended = anyio.Event()
        self.tries += 1
        self.is_from_earlier_run = False
        try:
            yield
        finally:
            self._ended = None
            ended.set()


class Series:
    """The attempts of one call or, if they run `side_by_side`, its rival branches.

    `where` tells it from the call's other series, alike in every run.
    """

    def __init__(self, call: Call, where: object, *, side_by_side: bool = False) -> None:
        self.side_by_side = side_by_side
        self.call = call
        self._where = where
        self._starts: dict[str, dict[int, list[Start]]] = {}  # by mark, and then by alternative
        self.known: dict[str, Start] = {}  # by id. Only the outermost series keeps them.
        self._runs: dict[int, dict[object, RunElsewhere]] = {}  # by alternative

    def enter(self, scoped: Scoped, number: int) -> None:
        """Make a call or a branch the alternative with this number."""
        DECLARED.set(scoped, (*DECLARED.of(scoped), (self, number)))

    @cached_property
    def id(self) -> str:
        """The same after a resume."""
        if (recorder := self.call.recorder) is None:
            return os.urandom(8).hex()
        nonce = next(call.nonce for call in self.call.lineage() if call.nonce)
        return fingerprint([nonce, recorder.key, self._where])[:16]

    @cached_property
    def recorded(self) -> list[dict[str, Any]]:
        """The entries in which earlier runs claimed a start, until `load` has taken them in."""
        recorder = self.call.recorder
        return recorder.take_claims(self.id) if recorder else []

    def add(self, start: Start, marks: list[str], number: int) -> None:
        for mark in marks:
            self._starts.setdefault(mark, {}).setdefault(number, []).append(start)

    def starts_of_others(self, mark: str, number: int) -> Iterator[Start]:
        for other, starts in self._starts.get(mark, {}).items():
            if other != number:
                yield from starts

    def add_run(self, run: RunElsewhere, number: int) -> None:
        self._runs.setdefault(number, {})[run] = run

    def sum_up_run(self, run: RunElsewhere, number: int, started: frozenset[str]) -> None:
        """Keep a finished run only if it is the first of its kind to have started these names.

        Another alternative asks only whether there is such a run, and a loop may never end.
        """
        runs = self._runs[number]
        del runs[run]
        if started:
            runs.setdefault((run.mark, run.taken, started), run)

    def runs_of_others(self, number: int) -> list[RunElsewhere]:
        others = (runs for other, runs in self._runs.items() if other != number)
        return [run for runs in others for run in runs.values()]

    def load(self, known: dict[str, Start]) -> None:
        """Take in what earlier runs claimed. A replay skips late and losing alternatives."""
        entries, self.recorded = self.recorded, []
        for entry in entries:
            stored = entry["claim"]
            start = known.setdefault(stored["start"], Start(stored["start"]))
            start.claims.append(stored["route"])
            start.name = entry.get("name", start.name)
            self.add(start, stored["marks"], stored["route"][self.id])
            is_answered = entry["state"] == "done" and stored["tries"] == start.tries
            if stored["tries"] > start.tries or (is_answered and start.is_from_earlier_run):
                start.tries = stored["tries"]
                start.question_id = stored["question"]
                start.about = stored["about"]
                start.is_from_earlier_run = True
                start.entry = entry if entry["state"] in ("done", "failed", "collected") else None


@dataclass(eq=False, slots=True)
class RunElsewhere:
    """A call in a series whose work is a run in another process, with starts of its own.

    That run cannot ask this process anything, so whichever came first has the right to a start.
    This is kept for as long as its series, so it must not refer to the call and what that holds.

    Attributes:
        taken: The names of the starts that other alternatives had made here when the call began.
        refuse: Raises if the run has started an effect of this name, or still may. It is told
            whether the call `is_at_work`.
        run_id: The run's id.
        mark: The same for the calls of one flow in one branch of each alternative.
        alternatives: Those that the call lies in.
    """

    taken: frozenset[str]
    refuse: Callable[..., Awaitable[None]]
    run_id: str
    mark: object
    alternatives: list[Alternative]
    is_at_work: bool = True

    def finish(self, started: frozenset[str]) -> None:
        """Take note that the run has finished, and of the names of all its starts."""
        alternatives, self.alternatives = self.alternatives, []
        for series, number in alternatives:
            series.sum_up_run(self, number, started)

    def end(self, call: Call) -> None:
        self.is_at_work = False
        self.alternatives = []  # an inner series would keep its call alive


# A series, and the number of one of its alternatives.
Alternative = tuple[Series, int]

# The attempts and rivals that flows have declared round a call, the outermost first.
DECLARED: Key[tuple[Alternative, ...]] = Key(())

# The branches round the code in progress, the outermost first. Each has its flow's call, the places
# round its group, its number, and whether it is a rival. No scope can hold these: what a job
# awaits with `.call` has the scope of the flow, and not of the branch.
BRANCHES: ContextVar[tuple[tuple[Call, tuple[Place, ...], int, bool], ...]] = ContextVar(
    "loopwright.branches", default=()
)


def numbers_of(places: tuple[Place, ...]) -> tuple[tuple[int, int], ...]:
    """Return places without their words, which a deploy may change."""
    return tuple(place[1:] for place in places)
