"""Starting an effect once, however many attempts come to it.

A journal knows an effect by its place, and each attempt of a `Retry` has another place. So does
each agent of a `Fallback`, and each rival in a race. These are *alternatives*: several tries at one
piece of work, which together make a `Series`.

The invariant is that an alternative never starts what another one has started. It claims that
`Start` instead, and gets its outcome. Two calls *within* one alternative are two effects, even with
equal messages, so an alternative can claim each start only once: if the first attempt paid twice,
so does the second, and both payments are the first attempt's.

Matching by place alone would fail, because a model asks for its tools in another order each time,
and the agents of a `Fallback` have other shapes. So an effect is known by its name and message.
"""

from __future__ import annotations

import os
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import anyio

from ..values.cached import cached_property
from ..values.errors import ConfigError
from ..values.result import Result
from ..values.snapshot import capture, fingerprint
from ..values.span import Place
from .call import Call
from .scope import Key, Scoped

# For each series round a call, by its id, the alternative that the call is in.
Route = dict[str, int]

_OPAQUE = re.compile(r"'<\w+>'")  # how a snapshot shows an object that it cannot see into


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


def _refuse(call: Call, other: Start) -> Any:
    raise ConfigError(
        f"{call.agent.name!r} is at_most_once, and another attempt has started it with another "
        "message, so it does not start again. Keep it out of what is tried again, as in "
        "Retry(write) >> send >> Retry(log). If the two are different effects, name them apart."
    )


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Once:
    """How an effect is kept from starting twice. The defaults are those of `at_most_once`.

    Attributes:
        is_approval: It runs once only because a person's approval allows one start. It can then
            be cancelled and can pause, and what is approved apart from it is another effect.
        only_delegates: All that it does is call an agent, so a replay may go through it again.
        given: What it is known by beside its name, if that is not the call's message.
        about: See `Start.about`.
        used: A tool's arguments as its permissions left them, which may differ from those given.
        instead: Gives the value of a call that must not start, and has no outcome to take over:
            the other start had another message, or was cancelled.
    """

    is_approval: bool = False
    only_delegates: bool = False
    given: Any = None
    about: str = ""
    used: Any = None
    instead: Callable[[Call, Start], Any] = _refuse


AT_MOST_ONCE = Once()


class StartWatcher:
    """An agent that must know before an effect starts once, in its own call or beneath it."""

    async def before_start(self) -> None:
        raise NotImplementedError


class Series:
    """The attempts of one flow or, if they run `side_by_side`, its rival branches."""

    def __init__(self, call: Call, outer: tuple[Place, ...], *, side_by_side: bool = False) -> None:
        self.side_by_side = side_by_side
        self._call = call
        self._outer = outer
        self._starts: dict[str, dict[int, list[Start]]] = {}  # by mark, and then by alternative
        self.known: dict[str, Start] = {}  # by id. Only the outermost series keeps them.
        self.elsewhere: list[RunElsewhere] = []  # likewise

    def enter(self, scoped: Scoped, number: int) -> None:
        """Make a call or a branch the alternative with this number."""
        alternatives, branches = _POSITION.of(scoped)
        _POSITION.set(scoped, _Position((*alternatives, (self, number)), branches))

    @cached_property
    def id(self) -> str:
        """The same after a resume."""
        if (recorder := self._call.recorder) is None:
            return os.urandom(8).hex()
        nonce = next(call.nonce for call in self._call.lineage() if call.nonce)
        return fingerprint([nonce, recorder.key, [place[1:] for place in self._outer]])[:16]

    def add(self, start: Start, marks: list[str], number: int) -> None:
        for mark in marks:
            self._starts.setdefault(mark, {}).setdefault(number, []).append(start)

    def starts_of_others(self, mark: str, number: int) -> Iterator[Start]:
        for other, starts in self._starts.get(mark, {}).items():
            if other != number:
                yield from starts

    def load(self, known: dict[str, Start]) -> None:
        """Take in what earlier runs claimed. A replay skips late and losing alternatives."""
        recorder = self._call.recorder
        for entry in recorder.take_claims(self.id) if recorder else ():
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


class RunElsewhere(NamedTuple):
    """A call in a series whose work is a run in another process, with starts of its own.

    That run cannot ask this process anything, so whichever came first has the right to a start.

    Attributes:
        taken: The names of the starts that other alternatives had made here when the call began.
        refuse: Raises if the run has started an effect of this name, or still may.
    """

    route: Route
    taken: frozenset[str]
    refuse: Callable[[str], Awaitable[None]]


class _Position(NamedTuple):
    alternatives: tuple[tuple[Series, int], ...] = ()  # the outermost first
    branches: tuple[int, ...] = ()  # of the other fan-outs inside the outermost series


_POSITION = Key(_Position())


def is_in_series(scoped: Scoped) -> bool:
    """Say whether a call lies in an attempt or a rival."""
    return bool(_POSITION.of(scoped).alternatives)


def position_of(scoped: Scoped) -> tuple[Route, tuple[int, ...]]:
    """Return the alternatives that a call lies in, and its branches inside the outermost."""
    alternatives, branches = _POSITION.of(scoped)
    return {series.id: number for series, number in alternatives}, branches


def are_rivals(one: Route, other: Route) -> bool:
    """Say whether two calls lie in different alternatives of some series."""
    return any(one.get(series, number) != number for series, number in other.items())


def note_run_elsewhere(call: Call, refuse: Callable[[str], Awaitable[None]]) -> frozenset[str]:
    """Make the call a `RunElsewhere` if it lies in a series, and return its `taken`."""
    if not (alternatives := _POSITION.of(call).alternatives):
        return frozenset()
    outermost = alternatives[0][0]
    (route, _) = position_of(call)
    for series, _ in alternatives:
        series.load(outermost.known)
    starts = (start for start in outermost.known.values() if start.tries)
    taken = frozenset(
        start.name for start in starts if all(are_rivals(each, route) for each in start.claims)
    )
    outermost.elsewhere.append(RunElsewhere(route, taken, refuse))
    return taken


async def unless_started_elsewhere(
    call: Call, work: Callable[[Any], Awaitable[Any]], given: Any
) -> Any:
    """Do an at-most-once effect's work, unless another alternative's run has the right to it."""
    alternatives = _POSITION.of(call).alternatives
    name = call.agent.name
    for run in alternatives[0][0].elsewhere if alternatives else ():
        if name not in run.taken and are_rivals(run.route, position_of(call)[0]):
            await run.refuse(name)
    return await work(given)


def enter_branch(branch: Scoped, number: int) -> None:
    """Note a branch that does its own share of the work, as a map's item does."""
    alternatives, branches = _POSITION.of(branch)
    if alternatives:
        _POSITION.set(branch, _Position(alternatives, (*branches, number)))


class Claim:
    """One call's dealings with the starts of the other alternatives round it."""

    def __init__(self, call: Call, once: Once) -> None:
        alternatives = _POSITION.of(call).alternatives
        self._once = once
        self._alternatives = alternatives
        self._route, branches = position_of(call)
        self._known = alternatives[0][0].known
        for series, _ in alternatives:
            series.load(self._known)
        name = self._name = call.agent.name
        given = call.message if once.given is None else once.given
        tree, digest = capture(given)
        # The marks by which a start is found. A name may be long, so each is a short hash.
        self._same_branch = fingerprint(f"{name} {branches}")[:12]
        self._same_call = fingerprint(f"{name} {branches} {digest}")[:24]
        self._same_message = fingerprint(f"{name} {digest}")[:24]
        # All objects of a class that we cannot see into look alike. Only the branch tells which.
        if _OPAQUE.search(repr(tree)):
            self._same_message = self._same_call
        self._marks = list(dict.fromkeys([self._same_call, self._same_message, self._same_branch]))

    @classmethod
    def of(cls, call: Call, once: Once) -> Claim | None:
        """Return `None` for a call that is in no series."""
        return cls(call, once) if _POSITION.of(call).alternatives else None

    def match(self) -> Start | None:
        """Return another alternative's start of this very effect."""
        return self._unclaimed(self._same_call) or self._unclaimed(self._same_message)

    def clash(self) -> Start | None:
        """Return a start with another message, which this call probably stands in for."""
        if self._once.is_approval:
            return None
        return self._unclaimed(self._same_branch, untold=True)

    def stand_back(self, call: Call, start: Start) -> Any:
        """Return `Once.instead`. An alternative that calls again after that does so knowingly."""
        value = self._once.instead(call, start)
        self.note_told(start)
        return value

    def note_told(self, start: Start) -> None:
        start.told.append(self._route)

    def take(self, start: Start | None, start_id: str) -> Start:
        """Claim `start`, or else the one with this id, which is made if it is new."""
        start = start or self._known.setdefault(
            start_id, Start(start_id, self._once.about, self._name)
        )
        if self._route not in start.claims:
            start.claims.append(self._route)
            for series, number in self._alternatives:
                series.add(start, self._marks, number)
        return start

    def to_json(self, start: Start) -> dict[str, Any]:
        return {
            "start": start.id,
            "route": self._route,
            "marks": self._marks,
            "tries": start.tries,
            "question": start.question_id,
            "about": start.about,
        }

    def _unclaimed(self, mark: str, *, untold: bool = False) -> Start | None:
        for series, number in self._alternatives:
            if series.side_by_side and self._once.is_approval:
                continue  # a person approves each candidate's call apart
            for start in series.starts_of_others(mark, number):
                routes = start.claims + start.told if untold else start.claims
                if all(are_rivals(route, self._route) for route in routes):
                    return start
        return None


def take_over(call: Call, start: Start) -> Any:
    """End a call as the one that made this start in this process did."""
    if start.error is not None:
        note = f"{call.agent.name!r} runs at most once, so no other attempt started it again"
        if note not in getattr(start.error, "__notes__", ()):
            start.error.add_note(note)
        raise start.error
    assert start.result is not None
    return call.adopt(start.result)
