"""What a call gives back, and where in the call tree it ran."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, Generic

from typing_extensions import TypeVar

from .display import Displayed
from .history import CycleRecord, Row, records
from .messages import Message
from .stops import Stopped, StoppedByGuard
from .text import shorten, to_text
from .usage import NOTHING_SPENT, Usage

Out = TypeVar("Out", covariant=True, default=Any)

# Where a child stands in its parent: a word and a number for its path ("cycle", 3; the word may
# be empty), and an index among the steps of that cycle, pass or turn. A plain tuple, for speed.
Place = tuple[str, int, int]
OBSERVER = -1  # the index of a round's first judge
UNPLANNED = -2  # the index of a child that user code awaited
NOWHERE: Place = ("", 0, UNPLANNED)


class Result(Displayed, Generic[Out]):
    """A call's output, with what it cost, why it stopped and the results of its children.

    An agent of your own may return `Result(output, usage=Usage(...))` to report what it spent
    by itself. The agents that it calls are counted for it.

    Attributes:
        output: The value. `result[key]` is short for `result.output[key]`.
        name: The agent's name.
        usage: What this call and everything beneath it spent.
        duration: Seconds from start to end.
        stopped: Why a loop stopped, or `None` for a plain finish.
        completed: False when a loop was cut short while waiting for something else. A flow that
            is no loop itself is completed only if all its steps are.
        rejected: Whether the output is work that a `Verdict` or `until` rejected, or a list with
            such work or a gap in it. A flow passes it on only to a judge.
        error: What a failed child raised.
        cycles: How many drafts a `CycleFlow` finished.
        feedback: The observer's last word in a `CycleFlow`.
        score: The score of the output, from a `CycleFlow`'s observer or a `BestOf`'s judge.
        state: The final `State` of an `LLMAgent`.
        run_id: The id of the stored run that this call opened.
    """

    # Slots for what every call sets, and defaults on the class for the rest, keep a step cheap.
    __slots__ = (
        *("output", "name", "duration", "completed", "__dict__", "__weakref__"),
        *("_span", "_kind", "_place", "_started"),
    )
    # Nobody asks for the span of most plain steps, so `span_of` makes it, from the other three.
    _span: Span | None
    _kind: str
    _place: Place
    _started: float
    usage: Usage = NOTHING_SPENT
    stopped: Stopped | None = None
    completed: bool
    rejected: bool = False
    error: Exception | None = None
    cycles: int = 0
    feedback: Any = None
    score: float | None = None
    state: Any = None
    run_id: str | None = None

    def __init__(self, output: Out, *, usage: Usage = NOTHING_SPENT) -> None:
        self.output = output
        self.usage = usage
        self.name = ""
        self.duration = 0.0
        self.completed = True
        self._span = Span()

    @property
    def steps(self) -> list[Result[Any]]:
        """The children's results. A loop keeps about its latest 1,000 descendants."""
        span = span_of(self)
        if span.children is None:
            span.children = []
        return span.children

    @property
    def history(self) -> tuple[CycleRecord, ...]:
        """The latest 100 cycles of a `CycleFlow`, oldest first."""
        return tuple(records(span_of(self).cycles))

    @property
    def unread(self) -> list[Any]:
        """The messages that were sent to this run, and that no loop took."""
        return list(span_of(self).unread)

    @property
    def text(self) -> str:
        """The output as text: JSON for models, dataclasses, dicts and lists."""
        return to_text(self.output)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        shown = {"name": self.name, "stopped": self.stopped, "error": self.error}
        rest = "".join(f", {name}={value!r}" for name, value in shown.items() if value)
        return f"Result({shorten(repr(self.output), 200)}{rest})"

    def __getitem__(self, key: Any) -> Any:
        return self.output[key]  # type: ignore[index]

    def __contains__(self, key: Any) -> bool:
        return key in self.output  # type: ignore[operator]

    __iter__ = None  # or __getitem__ would make a result look like a list


class Span:
    """A result's place in the call tree and in time, for the journal and for reports."""

    __slots__ = ("__dict__", "children", "descendants", "kind", "place", "recorded", "started")

    # Defaults on the class, as in `Result`.
    outer: tuple[Place, ...] = ()  # the rounds or branches of the same parent that `place` is in
    cycles: Iterable[Row] = ()  # what `Result.history` is made from
    returns = "steps"  # a loop's choice among those drafts
    unread: Sequence[Any] = ()
    last_said: Message | None = None  # the last message that its `withhold` block let through
    task: Any = None  # the message of a flow that has an `Assignment`
    model = ""  # the name of the model that gave a model agent its latest reply
    interrupted = False  # by an error or a cancellation
    is_cut_off = False  # whether the token limit ended its output
    is_step = True  # false for a judge or a hook's call, which step hooks pass over
    is_work = True  # whether its output may stand for its parent's work so far
    is_kept = False  # whether the result's output is the work so far, even if it is None
    forgot_unfinished = False  # whether a loop has trimmed away work that was not completed
    hides_refusal = False  # whether its caller's budget stopped a step in another process
    is_branch = False  # whether it ran in one of its parent's parallel branches
    rivals_since = 0.0  # for an attempt or a collected branch: when the first of them started

    def __init__(self, kind: str = "", place: Place = NOWHERE, started: float = 0.0) -> None:
        self.kind = kind  # empty for a result that no call made, whose usage is not yet counted
        self.place = place
        self.started = started  # by `perf_counter`
        self.children: list[Result[Any]] | None = None  # most calls are leaves, and need no list
        self.descendants = 0
        self.recorded: tuple[float, float] | None = None  # a journal's start and duration for it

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


def span_of(result: Result[Any]) -> Span:
    if (span := result._span) is None:
        made = Span(result._kind, result._place, result._started)
        span = result._span = result._span or made  # a step's thread may have been first
    return span


def time_taken(result: Result[Any]) -> float:
    """Return the seconds that a call's work took, in this run or in the one that it replays."""
    recorded = None if result._span is None else result._span.recorded
    return result.duration if recorded is None else recorded[1]


def copy_with_span(result: Result[Any], span: Span) -> Result[Any]:
    """Return a shallow copy of a result, at another place or time."""
    copied = copy(result)
    copied._span = span
    return copied


def work_steps(result: Result[Any]) -> list[Result[Any]]:
    """Return the children that did a flow's work: no judges, questions or calls by hooks."""
    return [step for step in result.steps if span_of(step).is_work]


def is_unfinished_work(step: Result[Any]) -> bool:
    """Say whether a step returned work that was cut short, which leaves its flow unfinished."""
    return not step.completed and span_of(step).is_work and not span_of(step).interrupted


def is_denied(result: Result[Any]) -> bool:
    """Say whether a guard stopped a call, and left it with no output."""
    return result.output is None and isinstance(result.stopped, StoppedByGuard)


def is_usable(result: Result[Any]) -> bool:
    """Say whether an output may go on to any step: it is neither rejected nor missing."""
    return result.completed or not (result.rejected or result.output is None)


def work_so_far(result: Result[Any]) -> Any:
    """Return the output of an unfinished call: what it kept, or else its latest step's."""
    if result.output is None and not span_of(result).is_kept:
        for step in reversed(work_steps(result)):
            if not span_of(step).interrupted:
                return step.output
            if (work := work_so_far(step)) is not None:
                return work
    return result.output
