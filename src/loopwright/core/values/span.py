"""The library's notes on one call: where it stands in the call tree, and how it went."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterable, Sequence
from copy import copy
from enum import StrEnum
from itertools import filterfalse
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from .history import CycleRecord
from .messages import Message
from .request import SentRequest
from .traits import Shape, Traits

if TYPE_CHECKING:
    from .loop_rules import Returns
    from .result import Result

# Where a child stands in its parent: a word and a number for its path ("cycle", 3; the word may
# be empty), and an index among the steps of that cycle, pass or turn. A plain tuple, for speed.
Place = tuple[str, int, int]
OBSERVER = -1  # the index of a round's first judge
UNPLANNED = -2  # the index of a child that user code awaited
NOWHERE: Place = ("", 0, UNPLANNED)

NO_CALL = Traits(kind="", shape=Shape.FUNCTION)  # of a result that user code made

# A flow that has several kinds of children is known by the one that comes latest here.
_INFERRED_SHAPES = (Shape.FLOW, Shape.PARALLEL, Shape.MAP, Shape.CONTEST, Shape.LOOP)

# What says nothing of a call's contents. Listed is what stays, so that a new note cannot leak.
_WITHOUT_CONTENTS = frozenset(
    {"outer", "model", "rivals_since", "interrupted", "role", "is_branch", "recorded"}
)


class Role(StrEnum):
    """What a call is to its parent.

    Attributes:
        WORK: Its output may stand for the parent's work so far.
        JUDGE: It looks at the work.
        HELPER: A selector, a question to a person, or a branch whose work was discarded.
        HOOK: A hook or a permission called it, beside the parent's own work.
    """

    WORK = "work"
    JUDGE = "judge"
    HELPER = "helper"
    HOOK = "hook"


class Span:
    """The notes on one call. Any part of the core reads them, and changes them by a method.

    Views read the properties of `Result` instead, which are the same for a stored run.
    """

    __slots__ = ("__dict__", "children", "descendants", "place", "shape", "started", "traits")

    # Defaults on the class cost nothing, and most calls need none of these.
    outer: tuple[Place, ...] = ()  # the rounds or branches of the same parent that `place` is in
    role = Role.WORK
    is_branch = False  # whether it ran in one of its parent's parallel branches
    rivals_since = 0.0  # for an attempt or a collected branch: when the first of them started
    recorded: tuple[float, float] | None = None  # a journal's start and duration for it
    task: Any = None  # the message of a loop or a contest
    model = ""  # the name of the model that gave a model agent its latest reply
    requests: Sequence[SentRequest] = ()
    arguments: dict[str, Any] | None = None  # with which a model called it as a tool
    cycles: Sequence[CycleRecord] = ()  # what `Result.history` is made from
    returns: Returns = "steps"  # a loop's choice among those drafts
    unread: Sequence[Any] = ()
    is_unchecked = False  # its output holds what a later guard has taken out
    has_unchecked_task = False  # likewise
    is_screened_out = False  # whether its latest checks have changed or stopped anything
    passed: Any = None  # what that guard made of the output, if it was given just that
    last_said: Message | None = None  # the last message that its `withhold` block let through
    is_kept = False  # whether the result's output is the work so far, even if it is None
    forgot_unfinished = False  # whether a loop has trimmed away work that was not completed
    interrupted = False  # by an error or a cancellation
    is_rolled_back = False  # whether its files were, so that its output is no work so far
    is_cut_off = False  # whether the token limit ended its output
    good_values: Collection[str] = ()  # in the dict of a rejected graph, the names of other work
    hides_refusal = False  # whether its caller's budget stopped a step in another process

    def __init__(
        self, traits: Traits = NO_CALL, place: Place = NOWHERE, started: float = 0.0
    ) -> None:
        self.traits = traits
        self.shape = traits.shape or Shape.FLOW
        self.place = place
        self.started = started  # by `perf_counter`
        self.children: list[Result[Any]] | None = None  # most calls are leaves, and need no list
        self.descendants = 0

    @property
    def kind(self) -> str:
        return self.traits.kind

    @property
    def is_call(self) -> bool:
        """False for a result that user code made, whose usage is not yet counted."""
        return self.traits is not NO_CALL

    @property
    def is_work(self) -> bool:
        return self.role is Role.WORK

    @property
    def is_step(self) -> bool:
        """Whether its parent's step hooks see it."""
        return self.role is Role.WORK or self.role is Role.HELPER

    @property
    def label(self) -> str:
        """The part of its path between its parent's name and its own, such as `cycle 3`."""
        word, number, _ = self.place
        label = f"{word} {number}" if word and number else word
        if not self.outer:
            return label
        for word, number, _ in self.outer[::-1]:
            if word:
                label = f"{word} {number}/{label}".rstrip("/")
        return label

    @property
    def order(self) -> list[tuple[int, float]]:
        """A key that sorts siblings as their flow lists them, with a judge after its draft."""
        places = (*self.outer, self.place)
        return [(number, math.inf if index == OBSERVER else index) for _, number, index in places]

    # Its place among its parent's children

    def nest_in(self, outer: tuple[Place, ...]) -> None:
        self.outer = outer

    def take_role(self, role: Role) -> None:
        """Give it another role than work. A judge or a hook's call stays what it is."""
        if self.role is Role.WORK:
            self.role = role

    def join_branch(self, collecting_since: float) -> None:
        self.is_branch = True
        self.join_rivals(collecting_since)

    def join_rivals(self, since: float) -> None:
        """Count it among attempts or branches of which one may fail. The first such group holds."""
        self.rivals_since = self.rivals_since or since

    # Its own children

    def steps(self) -> list[Result[Any]]:
        if self.children is None:
            self.children = []
        return self.children

    def forget_steps(self, count: int, descendants_left: int) -> None:
        """Drop the oldest children, but not the fact that one of them was unfinished."""
        steps = self.steps()
        for step in filterfalse(attrgetter("completed"), steps[:count]):
            if step.span.is_work and not step.span.interrupted:
                self.forgot_unfinished = True
        del steps[:count]
        self.descendants = descendants_left

    def forget_unfinished(self) -> None:
        """Note that among the steps that a checkpoint stands for, one was not completed."""
        self.forgot_unfinished = True

    def without_steps(self) -> Span:
        span = copy(self)
        span.children = None
        return span

    # What it turns out to be, and to do

    def infer_shape(self, shape: Shape) -> None:
        """Note how a flow runs its children, unless its traits say what it is."""
        if self.traits.shape is None:
            self.shape = max(self.shape, shape, key=_INFERRED_SHAPES.index)

    def note_task(self, task: Any) -> None:
        if not self.traits.hides_message:
            self.task = task

    def note_model(self, name: str) -> None:
        self.model = name

    def note_request(self, sent: SentRequest) -> None:
        if isinstance(self.requests, list):
            self.requests.append(sent)
        else:
            self.requests = [sent]

    def note_arguments(self, arguments: dict[str, Any] | None) -> None:
        self.arguments = arguments

    def keep_history(self, cycles: Sequence[CycleRecord], returns: Returns) -> None:
        self.cycles = cycles
        self.returns = returns

    def note_last_said(self, message: Message | None) -> None:
        self.last_said = message

    def note_recorded_time(self, began: float, took: float) -> None:
        """Note when the run that did its work began it, by `time.time`, and how long it took."""
        self.recorded = (began, took)

    # How it ended

    def note_good_values(self, names: Collection[str]) -> None:
        self.good_values = names

    def keep_output(self) -> None:
        self.is_kept = True

    def interrupt(self) -> None:
        self.interrupted = True

    def settle(self, *, interrupted: bool) -> None:
        """Take the ending from a stored run's status, which is newer than any entry."""
        self.interrupted = interrupted

    def roll_back(self) -> None:
        self.is_rolled_back = True

    def cut_off(self) -> None:
        self.is_cut_off = True

    def hide_refusal(self) -> None:
        self.hides_refusal = True

    def leave_unread(self, messages: Iterable[Any]) -> None:
        self.unread = [*self.unread, *messages]

    def note_unchecked(self, passed: Any) -> None:
        self.is_unchecked = True
        self.passed = passed

    def note_screened_out(self, *, is_changed: bool) -> None:
        self.is_screened_out = is_changed

    def note_unchecked_task(self) -> None:
        self.has_unchecked_task = True

    def withhold(self) -> None:
        """Forget all that the call was told or said."""
        for name in vars(self).keys() - _WITHOUT_CONTENTS:
            delattr(self, name)


class _WallClock:
    """Turns readings of `perf_counter` into those of `time.time`, the same way each time."""

    def __init__(self) -> None:
        self._offset = -math.inf

    def at(self, reading: float) -> float:
        offset = time.time() - time.perf_counter()
        if abs(offset - self._offset) > 1:  # the clock was set, or the machine slept
            self._offset = offset
        return reading + self._offset


wall_clock = _WallClock()
