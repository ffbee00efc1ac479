"""What each cycle of a loop gave and cost."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from .stops import Stopped
from .usage import NOTHING_SPENT, Usage, spent_since

KEPT_CYCLES = 100

# A cycle as its loop notes it, in a plain tuple for speed: a `CycleRecord`'s fields, but with all
# that the loop had spent by then, and `done` as None if it was interrupted. A loop's first row is
# no cycle, and only gives the start.
Row = tuple[int, Any, Any, float | None, bool | None, Usage, float]


# Not frozen: a loop fills the record in as the cycle goes.
@dataclass(slots=True, unsafe_hash=True)
class CycleRecord:
    """One cycle that finished its draft.

    Attributes:
        number: Which cycle it was, from 1.
        draft: A copy of the draft as it was then, so that later changes in place do not reach it.
        feedback: The judge's, or `None` if it gave none.
        score: Likewise. Higher is better.
        done: Whether the draft was accepted.
        usage: What the cycle's steps and judges spent.
        duration: How long they took, in seconds.
        interrupted: Whether the loop ended before the draft was accepted or turned down.
        rejected: Whether a `Verdict` or `until` turned the draft down. Mere advice does not.
        sent: The messages from `run.send` that the loop took after this cycle.
        approval: What accepted the draft, as the loop's reason to stop.
    """

    number: int
    draft: Any
    feedback: Any = None
    score: float | None = None
    done: bool = False
    usage: Usage = NOTHING_SPENT
    duration: float = 0.0
    interrupted: bool = False
    # A run that an earlier release stored has none of these, and its records equal a live run's.
    rejected: bool = field(default=False, compare=False)
    sent: tuple[Any, ...] = field(default=(), compare=False)
    approval: Stopped | None = field(default=None, compare=False, repr=False)

    def accept(self, reason: Stopped) -> None:
        """Accept the draft, so that the loop stops for this reason."""
        self.done = True
        self.rejected = False
        self.approval = reason

    def reject(self) -> None:
        """Turn the draft down, even if it has been accepted."""
        self.done = False
        self.rejected = True
        self.approval = None


def records(rows: Iterable[Row]) -> Iterator[CycleRecord]:
    for before, (number, draft, feedback, score, done, spent, duration) in pairwise(rows):
        usage = spent_since(before[5], spent)
        yield CycleRecord(number, draft, feedback, score, bool(done), usage, duration, done is None)
