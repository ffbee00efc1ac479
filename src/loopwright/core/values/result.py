"""What a call gives back, and where in the call tree it ran."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from copy import copy
from itertools import filterfalse
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeVar

from .changes import FileChanges
from .display import Displayed
from .history import CycleRecord
from .request import SentRequest
from .span import Place, Role, Span, wall_clock
from .stops import Stopped, StoppedByGuard
from .text import shorten, to_text
from .traits import Shape, Traits
from .usage import NOTHING_SPENT, Usage

if TYPE_CHECKING:
    from .loop_rules import Returns
    from .provenance import Draft

Out = TypeVar("Out", covariant=True, default=Any)


class Result(Displayed, Generic[Out]):
    """A call's output, with what it cost, why it stopped and the results of its children.

    An agent of your own may return `Result(output, usage=Usage(...))` to report what it spent
    by itself. The agents that it calls are counted for it. `read_result` gives the same tree of
    results for a stored run.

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
        cycles: How many drafts a loop finished.
        feedback: The last word of a loop's judge.
        score: The score of the output, from the judge of a loop or of a `BestOf`.
        state: The final `State` of an `LLMAgent`.
        run_id: The id of the stored run that this call opened.
        changes: What the call has done to the files, if it was given `workspace=`.
    """

    # Slots for what a call starts with, and defaults on the class for the rest, keep a step cheap.
    __slots__ = (
        *("output", "name", "completed", "__dict__", "__weakref__"),
        *("_span", "_traits", "_place"),
    )
    # Nobody asks for the span of most plain steps, so it is made on demand from the other three.
    # The kernel, which makes the results of calls, sets those itself.
    _span: Span | None
    _traits: Traits
    _place: Place
    _started = 0.0
    duration: float = 0.0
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
    changes: FileChanges | None = None

    def __init__(self, output: Out, *, usage: Usage = NOTHING_SPENT) -> None:
        self.output = output
        self.usage = usage
        self.name = ""
        self.completed = True
        self._span = Span()

    @property
    def steps(self) -> list[Result[Any]]:
        """The children's results. A loop keeps about its latest 1,000 descendants."""
        return self.span.steps()

    def walk(self) -> Iterator[tuple[str, Result[Any]]]:
        """Yield this call and every call beneath it with its path, parents first."""
        waiting = [(self.name, self)]
        while waiting:
            path, call = waiting.pop()
            yield path, call
            for step in reversed(call.steps):
                waiting.append(("/".join(filter(None, [path, step.label, step.name])), step))

    @property
    def shape(self) -> Shape:
        """What sort of call it is, such as a loop or a model agent."""
        return self.span.shape

    @property
    def role(self) -> Role:
        """What it is to its parent, such as work or a judge."""
        return self.span.role

    @property
    def label(self) -> str:
        """Its place in its parent, such as `"cycle 3"`. It is empty where the name says it all."""
        return self.span.label

    @property
    def started(self) -> float:
        """When its work began, by `time.time`. For a replayed call, that was in an earlier run."""
        span = self.span
        return wall_clock.at(span.started) if span.recorded is None else span.recorded[0]

    @property
    def time_taken(self) -> float:
        """Its `duration`, or for a replayed call the seconds that its work first took."""
        recorded = None if self._span is None else self._span.recorded
        return self.duration if recorded is None else recorded[1]

    @property
    def interrupted(self) -> bool:
        """Whether a failure, a pause, a cancellation or a crash kept it from returning."""
        return self.span.interrupted

    @property
    def task(self) -> Any:
        """What a loop or a contest was asked to do. It is `None` for other calls."""
        return self.span.task

    @property
    def model(self) -> str:
        """The name of the model that gave a model agent its latest reply."""
        return self.span.model

    @property
    def requests(self) -> tuple[SentRequest, ...]:
        """What this very call sent to models, oldest first. Each retry is a request of its own.

        There are none beneath a guard that checks output. Those that a resume has replayed are
        only in the result that `read_run` gives.
        """
        return tuple(self.span.requests)

    @property
    def arguments(self) -> dict[str, Any] | None:
        """What a model gave a tool. It is `None` for other calls."""
        return self.span.arguments

    @property
    def source(self) -> Result[Any] | None:
        """The step whose output it passed on, or `None` if it made the output itself."""
        from .provenance import source_of

        return source_of(self)

    @property
    def drafts(self) -> tuple[Draft, ...]:
        """The calls behind each round of a loop, or each candidate of a contest, in `steps`."""
        from .provenance import drafts_of

        return drafts_of(self)

    @property
    def history(self) -> tuple[CycleRecord, ...]:
        """The latest 100 cycles of a loop, oldest first."""
        return tuple(self.span.cycles)

    @property
    def returns(self) -> Returns:
        """The rule by which a loop chose its output from its `history`."""
        return self.span.returns

    @property
    def unread(self) -> list[Any]:
        """The messages that were sent to this run, and that no loop took."""
        return list(self.span.unread)

    @property
    def text(self) -> str:
        """The output as text: JSON for models, dataclasses, dicts and lists."""
        return to_text(self.output)

    @property
    def span(self) -> Span:
        """The library's own notes on the call. They are no part of the public API."""
        if (span := self._span) is None:
            made = Span(self._traits, self._place, self._started)
            span = self._span = self._span or made  # a step's thread may have been first
        return span

    @classmethod
    def with_span(cls, span: Span, like: Result[Any] | None = None) -> Result[Any]:
        """Return a shallow copy of `like`, or else an empty result, with these notes."""
        result = cls(None) if like is None else copy(like)  # type: ignore[arg-type]
        result._span = span
        return result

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


def work_steps(result: Result[Any]) -> list[Result[Any]]:
    """Return the children that did a flow's work: no judges, questions or calls by hooks."""
    return [step for step in result.steps if step.span.is_work]


def is_unfinished_work(step: Result[Any]) -> bool:
    """Say whether a step returned work that was cut short, which leaves its flow unfinished."""
    return not step.completed and step.span.is_work and not step.span.interrupted


def has_unfinished_work(steps: Iterable[Result[Any]]) -> bool:
    # A loop asks this of a thousand steps, nearly all completed, so those get no Python call.
    return any(map(is_unfinished_work, filterfalse(attrgetter("completed"), steps)))


def is_denied(result: Result[Any]) -> bool:
    """Say whether a guard stopped a call, and left it with no output."""
    return result.output is None and isinstance(result.stopped, StoppedByGuard)


def is_usable(result: Result[Any]) -> bool:
    """Say whether an output may go on to any step: it is neither rejected nor missing."""
    return result.completed or not (result.rejected or result.output is None)


def work_so_far(result: Result[Any]) -> Any:
    """Return the output of an unfinished call: what it kept, or else its latest step's."""
    if result.output is None and not result.span.is_kept:
        for step in reversed(work_steps(result)):
            if step.span.is_rolled_back:
                continue
            if not step.span.interrupted:
                return step.span.passed if step.span.is_unchecked else step.output
            if (work := work_so_far(step)) is not None:
                return work
    return result.output
