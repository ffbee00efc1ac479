"""What each cycle of a loop gave and cost, and what a loop carries from one to the next."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .changes import FileChanges
from .stops import Stopped
from .usage import NOTHING_SPENT, Usage

KEPT_CYCLES = 100  # so that an endless loop runs in constant memory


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
        changes: With a workspace, how this cycle's files differ from those at the call's start.
        amended: Holds what a hook made of the draft, if the loop would return that in its place.
        start: The files that the loop began with, as cycle 0, if they are this draft's rival. They
            have a score if a judge has compared the two.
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
    changes: FileChanges | None = field(default=None, repr=False)
    amended: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    start: CycleRecord | None = field(default=None, compare=False, repr=False)

    def accept(self, reason: Stopped) -> None:
        """Accept the draft, so that the loop stops for this reason."""
        self.done = True
        self.interrupted = False
        self.rejected = False
        self.approval = reason

    def reject(self) -> None:
        """Turn the draft down, even if it has been accepted."""
        self.done = False
        self.interrupted = False
        self.rejected = True
        self.approval = None

    def interrupt(self) -> None:
        """Note that the loop has ended before the review of this draft was over."""
        self.done = False
        self.interrupted = True
        self.approval = None


@dataclass(slots=True, eq=False, repr=False)
class LoopState:
    """All that a loop needs to go on after a round. `journal/history.py` has its stored form.

    Attributes:
        task: What the loop is to do.
        number: Its latest round.
        records: Its latest cycles, after the best of those that it has dropped.
        sent: All the messages from `run.send` that it has taken.
        is_judged: Whether a judge has given feedback.
        notes: JSON values that its steps keep between cycles, as `Escalate` keeps its level.
    """

    task: Any
    number: int = 0
    records: list[CycleRecord] = field(default_factory=list)
    sent: tuple[Any, ...] = ()
    is_judged: bool = False
    notes: dict[str, Any] = field(default_factory=dict)
