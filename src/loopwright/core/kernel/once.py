"""Starting an effect once, however many attempts come to it.

The invariant is that an alternative (see `series.py`) never starts what another one has started. It
claims that `Start` instead, and gets its outcome. Two calls *within* one alternative are two
effects, even with equal messages, so an alternative can claim each start only once: if the first
attempt paid twice, so does the second, and both payments are the first attempt's.

Matching by place alone would fail, because a model asks for its tools in another order each time,
and the agents of a `Fallback` have other shapes. So an effect is known by its name and message.
"""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..values.errors import ConfigError
from ..values.snapshot import capture, fingerprint
from .call import Call
from .retries import HANDED_ON, KEPT_ROUNDS, MOST_FAILURES, retries_round
from .series import BRANCHES, DECLARED, Alternative, Route, RunElsewhere, Start

_OPAQUE = re.compile(r"'<\w+>'")  # how a snapshot shows an object that it cannot see into
_WITH_MESSAGE = 24  # the length of the marks that hash a message, and of no others
_NEW_WORK = (
    "If a call is new work, put an id in its message. If the step is safe to repeat, take "
    "at_most_once off."
)


def _refuse(call: Call, other: Start) -> Any:
    raise ConfigError(
        f"{call.agent.name!r} is at_most_once, and another attempt has started it with another "
        "message, or one that a guard has emptied, so it does not start again. Keep it out of what "
        "is tried again, as in Retry(write) >> send >> Retry(log). If the two are different "
        "effects, name them apart."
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


def is_in_series(call: Call) -> bool:
    """Say whether a call lies in an attempt or a rival that a flow has declared."""
    return bool(DECLARED.of(call))


def alternatives_round(call: Call) -> list[Alternative]:
    """Return the alternatives that a call lies in, the outermost first."""
    retries = [(series, number) for series, number, _ in retries_round(call)]
    return sorted([*DECLARED.of(call), *retries], key=lambda each: each[0].call.depth)


def is_shared_outside(call: Call, entry_text: str) -> bool:
    """Say whether an entry beneath a call has a start that another attempt at the call may need."""
    if '"claim":' not in entry_text:
        return False
    return any(series.id in entry_text for series, _ in alternatives_round(call))


class Position(NamedTuple):
    """The alternatives that a call lies in, and its other branches inside the outermost."""

    route: Route
    branches: tuple[int, ...]


def _position(call: Call, alternatives: Sequence[Alternative]) -> Position:
    if not alternatives:
        return Position({}, ())
    depth = alternatives[0][0].call.depth
    inside = {each for each in call.lineage() if each.depth >= depth}
    branches = (n for flow, _, n, is_rival in BRANCHES.get() if flow in inside and not is_rival)
    return Position({series.id: number for series, number in alternatives}, tuple(branches))


def declared_position(call: Call) -> Position:
    """Return a call's position among the attempts and rivals that flows have declared."""
    return _position(call, DECLARED.of(call))


def are_rivals(one: Route, other: Route) -> bool:
    """Say whether two calls lie in different alternatives of some series."""
    return any(one.get(series, number) != number for series, number in other.items())


def note_run_elsewhere(
    call: Call, run_id: str, refuse: Callable[..., Awaitable[None]]
) -> tuple[RunElsewhere | None, list[str]]:
    """Make the call a `RunElsewhere` if it lies in a series.

    Return that, and the ids of the runs that it repeats for a retry loop in user code.
    """
    if not (alternatives := alternatives_round(call)):
        return None, []
    outermost = alternatives[0][0]
    route, branches = _position(call, alternatives)
    for series, _ in alternatives:
        series.load(outermost.known)
    starts = (start for start in outermost.known.values() if start.tries)
    taken = frozenset(
        start.name for start in starts if all(are_rivals(each, route) for each in start.claims)
    )
    own = RunElsewhere(taken, refuse, run_id, (call.agent.name, branches), alternatives)
    call.on_end += (own.end,)
    for series, number in alternatives:
        series.add_run(own, number)
    retries = retries_round(call)
    earlier = (run for series, number, _ in retries for run in series.runs_of_others(number))
    return own, [run.run_id for run in earlier if run.mark == own.mark]


async def unless_started_elsewhere(
    call: Call, work: Callable[[Any], Awaitable[Any]], given: Any
) -> Any:
    """Do an at-most-once effect's work, unless another alternative's run has the right to it."""
    name = call.agent.name
    for series, number in alternatives_round(call):
        for run in series.runs_of_others(number):
            if name not in run.taken:
                await run.refuse(name, is_at_work=run.is_at_work)
    return await work(given)


class Claim:
    """One call's dealings with the starts of the other alternatives round it."""

    def __init__(self, call: Call, once: Once, alternatives: Sequence[Alternative]) -> None:
        self._once = once
        self._alternatives = alternatives
        self._route, branches = _position(call, alternatives)
        self._known = alternatives[0][0].known
        for series, _ in alternatives:
            series.load(self._known)
        name = self._name = call.agent.name
        given = call.message if once.given is None else once.given
        tree, digest = capture(given)
        # The marks by which a start is found. A name may be long, so each is a short hash.
        self._same_branch = fingerprint(f"{name} {branches}")[:12]
        self._same_call = fingerprint(f"{name} {branches} {digest}")[:_WITH_MESSAGE]
        self._same_message = fingerprint(f"{name} {digest}")[:_WITH_MESSAGE]
        # All objects of a class that we cannot see into look alike. Only the branch tells which.
        if _OPAQUE.search(repr(tree)):
            self._same_message = self._same_call
        self._marks = list(dict.fromkeys([self._same_call, self._same_message, self._same_branch]))
        self._retries = retries_round(call)
        self._marks += (retry.series.late_mark for retry in self._retries if retry.is_late)

    @classmethod
    def of(cls, call: Call, once: Once) -> Claim | None:
        """Return `None` for a call that is in no series."""
        alternatives = alternatives_round(call)
        return cls(call, once, alternatives) if alternatives else None

    def match(self) -> Start | None:
        """Return another alternative's start of this very effect.

        Raises if user code keeps coming back to one that has failed.
        """
        start = self._unclaimed(self._same_call) or self._unclaimed(self._same_message)
        if start and start.has_failed and any(retry.series.is_stuck for retry in self._retries):
            raise ConfigError(
                f"{self._name!r} runs at most once, and has failed. {MOST_FAILURES} calls with an "
                f"equal message have counted as attempts at that, and ended with its error. "
                f"If they are attempts, make fewer, or use Retry. {_NEW_WORK}"
            ) from start.error
        return start

    def clash(self) -> Start | None:
        """Return a start with another message, which this call probably stands in for.

        Raises if another attempt may have started this very effect, and that has not been kept.
        """
        if self._once.is_approval:
            return None  # a person is asked anew
        if any(series.has_forgotten_others(number) for series, number, _ in self._retries):
            raise ConfigError(
                f"{self._name!r} is at_most_once, and an earlier attempt may have started it: that "
                f"one's loop went on for over {KEPT_ROUNDS} rounds, which is all that is kept for "
                "a retry in your own code. Use Retry, or give the call a run_id to resume it."
            )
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


def without_message(claim: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the stored claim of the entry at `key`, with no word or hash of what it was given.

    Another attempt can then no longer match that start, but it still clashes with it.
    """
    marks = [mark for mark in claim["marks"] if len(mark) != _WITH_MESSAGE]
    return claim | {"start": fingerprint(key)[:16], "marks": marks, "about": ""}


def handed_on(call: Call, error: Exception) -> Exception:
    """Return the error of another attempt's start, with a note that says so."""
    note = f"{call.agent.name!r} {HANDED_ON}. {_NEW_WORK}"
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)
    return error


def take_over(call: Call, start: Start) -> Any:
    """End a call as the one that made this start in this process did."""
    if start.error is not None:
        raise handed_on(call, start.error)
    assert start.result is not None
    return call.adopt(start.result)
