"""Seeing the attempts of a retry loop in user code, which no flow has declared.

When a call's own code calls an agent that fails, and then one of that name with an equal message,
the second is another attempt. Both are then alternatives of one `Series`, which a success ends.
Calls that overlap are no attempts of each other, nor are those of different rounds or branches.

Most calls have no effect that starts once, and must not pay for this. So nothing is known of a call
until such an effect asks for the attempts round it, and only then does the call report its failure.
A stored run reports every failure, though it too looks at none until an effect asks. Its series
take their ids from their first attempts, and one that a timeout cut off before any effect may get
further in a resume. It must then find what the second has started.

Nothing says whether such code will ever retry, and a loop beneath it may run for months. So only
the starts of the first `KEPT_ROUNDS` of a loop or a graph are kept for it. The first start after
those is marked, and another attempt that finds this mark starts nothing new.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from time import perf_counter
from typing import NamedTuple

from ..values.cached import cached_property
from ..values.snapshot import are_equal, fingerprint, identity
from ..values.span import UNPLANNED
from ..values.traits import Shape
from .call import Call
from .failure import chain_of
from .series import BRANCHES, DECLARED, Series, numbers_of

KEPT_ROUNDS = 250
# So many attempts may end with a failure that they were handed. Code that then goes on either polls
# or waits for the success of a start that never runs again, and would do no work any more.
MOST_FAILURES = 20
# In the note on such a failure. Unlike the error's identity, a note lasts through a resume.
HANDED_ON = "runs at most once, so no other attempt started it again"


class RetrySeries(Series):
    """The attempts that user code makes at one call."""

    dead_ends = 0  # attempts that have ended with the failure of another's start

    @cached_property
    def followed(self) -> list[int]:
        """The attempts that have failed, and that another has followed."""
        return []

    @cached_property
    def cleared(self) -> set[object]:
        """The searches among its attempts' remote runs that found no start, and never will."""
        return set()

    @cached_property
    def absent(self) -> set[int]:
        """The attempts that had a start in an earlier run, and have yet to come in this one."""
        return {entry["claim"]["route"][self.id] for entry in self.recorded}

    @property
    def late_mark(self) -> str:
        """The mark of a start after which its attempt may have made others that are not kept."""
        return f"late {self.id}"

    def has_forgotten_others(self, number: int) -> bool:
        return any(self.starts_of_others(self.late_mark, number))

    def may_forget(self, number: int) -> bool:
        """Say whether this attempt has left its mark, and has nothing to fear from another's."""
        own = self._starts.get(self.late_mark, {}).get(number, ())
        return any(start.tries for start in own) and not self.has_forgotten_others(number)

    @property
    def is_stuck(self) -> bool:
        return self.dead_ends >= MOST_FAILURES


class InAttempt(NamedTuple):
    """An attempt round a call, and whether a round after the kept ones lies between the two."""

    series: RetrySeries
    number: int
    is_late: bool = False


class Attempt:
    """A call that user code may make again, or is making again."""

    def __init__(self, call: Call, parent: Call) -> None:
        self.call = call
        self.failed_at = math.inf  # by `perf_counter`
        self.left = ""  # the hash of its message as it failed, for its steps may have changed that
        self._parent = parent
        self._failures = _failures_round(call, parent)
        branches = [(outer, number) for flow, outer, number, _ in BRANCHES.get() if flow is parent]
        # What it has in common with any other attempt at its work, beside the message.
        self.kind = (call.agent.name, repr(call.hook_trigger), *branches)

    @cached_property
    def given(self) -> str:
        """The hash of its message."""
        recorder = self.call.recorder
        return recorder.given_hash if recorder else fingerprint(self.call.message)

    @cached_property
    def number(self) -> int:
        """Tells it from its parent's other children, alike in every run."""
        span = self.call.span
        where: object = numbers_of((*span.outer, span.place))
        if self.call.recorder is not None and span.place[2] == UNPLANNED:
            where = self.call.recorder.segment
        return int(fingerprint(where)[:12], 16)

    @cached_property
    def series(self) -> RetrySeries:
        """That of the failed attempt which this one follows, or else a new one."""
        series = RetrySeries(self._parent, self.number)
        failed = self._failures.followed_by(self)
        # Equal calls in several tasks may fail and come back in another order after a resume. So
        # each keeps the series that it had, and leaves alone one that another is to come back to.
        if failed and self.number not in series.absent:
            earlier = min(failed, key=self._reluctance)
            self._failures.remove(earlier)
            series = earlier.series
            series.followed.append(earlier.number)
            series.dead_ends += _was_handed_on(earlier.call.result.error)
        series.absent.discard(self.number)
        return series

    def _reluctance(self, earlier: Attempt) -> tuple[bool, bool]:
        absent = earlier.series.absent
        return self.number not in absent, bool(absent)

    def follows(self, earlier: Attempt) -> bool:
        """Say whether it repeats a failed call whose message has the same hash."""
        one = earlier.call
        other = self.call
        if other.span.started < earlier.failed_at:
            return False
        if not are_equal(one.options.get("context"), other.options.get("context")):
            return False  # it is for another user
        # To a hash, all objects of a class with no JSON form look alike.
        messages = one.message, other.message
        return are_equal(*messages) or len(set(map(identity, messages))) == 1

    def fail(self) -> None:
        self.failed_at = perf_counter()
        self._failures.add(self)


class Failures:
    """The failed children of one call, or of one of its rounds, that no attempt has followed."""

    def __init__(self, round_number: int = 0) -> None:
        self.round_number = round_number
        self.forgets_starts: bool | None = None  # for a late round, once an effect has asked
        self._unsorted: dict[object, list[Attempt]] = {}  # by kind, in the order of their failing
        self._sorted: dict[object, list[Attempt]] = {}  # by kind and message
        self._keys: dict[Attempt, set[object]] = {}

    def add(self, attempt: Attempt) -> None:
        self._unsorted.setdefault(attempt.kind, []).append(attempt)

    def remove(self, attempt: Attempt) -> None:
        for key in self._keys.pop(attempt):
            self._sorted[key].remove(attempt)
            if not self._sorted[key]:
                del self._sorted[key]

    def followed_by(self, attempt: Attempt) -> list[Attempt]:
        """Return those that it may be the next attempt of, the oldest first."""
        for failed in self._unsorted.pop(attempt.kind, ()):
            self._sort(failed)
        alike = self._sorted.get((attempt.kind, attempt.given), ())
        return [failed for failed in alike if attempt.follows(failed)]

    def _sort(self, failed: Attempt) -> None:
        _ = failed.series  # it may itself have followed one, and never come to an effect
        keys = self._keys[failed] = {(failed.kind, each) for each in (failed.given, failed.left)}
        for key in keys:
            self._sorted.setdefault(key, []).append(failed)


def _was_handed_on(error: BaseException | None) -> bool:
    notes = (note for link in chain_of(error) for note in getattr(link, "__notes__", ()))
    return any(HANDED_ON in str(note) for note in notes)


def _rounds_round(child: Call) -> Iterator[Failures]:
    """Yield the failures of each of its parent's rounds that a child is in, innermost first."""
    if (parent := child.parent) is None:
        return
    _, number, index = child.span.place
    if parent.span.shape is Shape.GRAPH and index != UNPLANNED:  # its rounds are its passes
        if parent.failures is None or parent.failures.round_number != number:
            parent.failures = Failures(number)
        yield parent.failures
    yield from filter(None, (loop.failures_round(child) for loop in reversed(parent.loops)))


def _failures_round(child: Call, parent: Call) -> Failures:
    failures: Failures | None = next(_rounds_round(child), parent.failures)
    if failures is None:
        failures = parent.failures = Failures()
    return failures


def _retrying_parent(call: Call) -> Call | None:
    """Return the call's parent, if that has code of the user's which may make the call again."""
    parent = call.parent
    if parent is None or parent.done or parent.has_separate_children:
        return None
    if call.span.place[2] == UNPLANNED:
        return parent
    declared = DECLARED.of(call)
    is_declared = declared and declared[-1][0].call is parent and not declared[-1][0].side_by_side
    return parent if parent.may_retry_steps and not is_declared else None


def retries_round(call: Call) -> list[InAttempt]:
    """Return the attempts of user code for which a call's starts are kept, innermost first."""
    retries = []
    for each in call.lineage():
        if each.is_named_run:  # to call that again is to resume it, which its journal sees to
            break
        if (parent := _retrying_parent(each)) is not None:
            if each.attempt is None:
                each.attempt = Attempt(each, parent)
                each.on_end += (_end_attempt,)
            retries.append(InAttempt(each.attempt.series, each.attempt.number))
        late = next((its for its in _rounds_round(each) if its.round_number > KEPT_ROUNDS), None)
        # A declared series round the loop keeps all its starts anyway.
        if late is not None and each.parent is not None and not DECLARED.of(each.parent):
            outer = retries_round(each.parent)
            if late.forgets_starts is None:  # the whole round must agree on its outermost series
                late.forgets_starts = all(series.may_forget(number) for series, number, _ in outer)
            if not late.forgets_starts:
                retries += (retry._replace(is_late=True) for retry in outer)
            break
    return retries


def _end_attempt(call: Call) -> None:
    if call.span.interrupted:
        call.attempt.left = fingerprint(call.message)
        call.attempt.fail()
    call.attempt = None  # so that the starts of a series that has ended are freed at once


def note_failure(call: Call) -> None:
    """Report a failed call of a stored run, although no effect may have asked about it."""
    if call.attempt is None and (parent := _retrying_parent(call)) is not None:
        Attempt(call, parent).fail()
