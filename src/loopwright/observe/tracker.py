"""Tracks the calls in progress from their events. Memory use does not grow with the run."""

from __future__ import annotations

from collections import deque
from time import perf_counter
from typing import Any, NamedTuple

from ..core.journal import JOURNAL
from ..core.kernel.call import CURRENT
from ..core.values.events import (
    CallFinished,
    CallStarted,
    CycleFinished,
    Event,
    QuestionAsked,
    RequestFinished,
    RequestStarted,
    Retrying,
    TextDelta,
    ToolReturned,
)
from ..core.values.provenance import judgement_in
from ..core.values.result import Result
from ..core.values.span import Role
from ..core.values.text import describe_task
from ..core.values.traits import Shape
from ..core.values.usage import NOTHING_SPENT, Usage, spent_since
from ..core.values.verdict import Check, Review, Verdict
from .authors import author
from .formatting import format_score, one_line

_RECENT = 5  # finished children and cycles that a call remembers
_HAS_A_TASK = (Shape.LOOP, Shape.CONTEST)
# Parallel branches turn out to be a contest when the first of them is judged.
_HAS_DRAFTS = (Shape.LOOP, Shape.CONTEST, Shape.PARALLEL)
_TAIL = 600  # characters of streamed text


def is_pausing() -> bool:
    """Whether the call that is ending was cancelled only so that its run can pause."""
    call = CURRENT.get()
    journal = JOURNAL.of(call) if call else None
    return journal is not None and journal.idle.has_paused


class Cycle(NamedTuple):
    """A finished cycle, with who wrote its draft and how that fared on each criterion."""

    event: CycleFinished
    author: str
    checks: tuple[Check, ...]


class TrackedCall:
    """What the progress views know of one call. A finished call is kept only by its parent."""

    # Defaults on the class, because most calls are brief leaves.
    usage: Usage = NOTHING_SPENT
    end: CallFinished | None = None
    paused = False
    waiting_on: Retrying | QuestionAsked | None = None
    text = ""
    tool_error = ""  # the error text that a tool sent back to the model
    author = ""  # the step, and the model, that wrote its latest work
    checks: tuple[Check, ...] = ()  # of a loop's latest review
    judged = ""  # for the judge of a contest: which candidate, by whom, and how it fared
    label = ""  # of its latest child, such as "cycle 3"
    has_shown_task = False  # in a log
    finished = 0  # how many children have ended
    failed = 0  # how many of those raised

    def __init__(self, start: CallStarted, parent: TrackedCall | None) -> None:
        self.start = start
        self.parent = parent
        self.shape = start.shape  # a flow that declares none shows it by how it runs its children
        self.began = perf_counter()
        self.in_map: bool = parent is not None and (parent.in_map or parent.shape is Shape.MAP)
        self.running: dict[int, TrackedCall] = {}
        self.recent: deque[TrackedCall] = deque(maxlen=_RECENT)
        self.cycles: tuple[Cycle, ...] = ()
        self.authors: dict[str, str] = {}  # of the candidates that wait for the judge, by label

    @property
    def task(self) -> str:
        """The message of a loop or a contest, unless one round it shows its own."""
        above = self.parent
        while above is not None and above.shape not in _HAS_A_TASK:
            above = above.parent
        is_shown = above is None and self.shape in _HAS_A_TASK
        return one_line(describe_task(self.start.message), 300) if is_shown else ""

    def spend(self, usage: Usage) -> None:
        each: TrackedCall | None = self
        while each is not None:
            each.usage += usage
            each = each.parent


class CallTracker:
    """The calls in progress, of any number of runs."""

    def __init__(self) -> None:
        self.roots: dict[int, TrackedCall] = {}
        self._calls: dict[int | None, TrackedCall] = {}

    def apply(self, event: Event) -> TrackedCall | None:
        """Apply an event, and return the call that the event is about."""
        if isinstance(event, CallStarted):
            if (parent := self._calls.get(event.parent_id)) and event.parent_shape:
                parent.shape = event.parent_shape
            started = self._calls[event.call_id] = TrackedCall(event, parent)
            (parent.running if parent else self.roots)[event.call_id] = started
            if parent and event.label:
                parent.label = event.label
                parent.waiting_on = None
            return started
        if (call := self._calls.get(event.call_id)) is None:
            return None
        match event:
            case CallFinished():
                self._finish(call, event)
            case TextDelta():
                call.text = (call.text + event.text)[-_TAIL:]
            case RequestStarted():
                call.text = ""
                call.waiting_on = None
            case RequestFinished():
                call.spend(event.usage)
            case Retrying() | QuestionAsked():
                call.text = ""
                call.waiting_on = event
            case ToolReturned(is_error=True):
                call.tool_error = event.text[:_TAIL]
            case CycleFinished():
                call.cycles = (*call.cycles[1 - _RECENT :], Cycle(event, call.author, call.checks))
                call.recent.clear()
        return call

    def _finish(self, call: TrackedCall, event: CallFinished) -> None:
        if event.usage is not call.usage and event.usage != call.usage:
            call.spend(spent_since(call.usage, event.usage))  # replayed, or an agent's own report
        call.end = event
        call.text = ""
        call.waiting_on = None
        call.paused = event.result is None and event.error is None and is_pausing()
        self._forget(call)
        if (parent := call.parent) is None:
            del self.roots[event.call_id]
            return
        del parent.running[event.call_id]
        parent.finished += event.result is not None or event.error is not None
        parent.failed += event.error is not None
        if event.result is not None and parent.shape in _HAS_DRAFTS:
            _note_work(parent, call, event.result)
        is_summed_up = parent.shape in (Shape.MAP, Shape.CONTEST) and not call.judged
        if not is_summed_up or event.error is not None:
            parent.recent.append(call)
        if call.shape is not Shape.CONTEST:
            call.recent.clear()

    def _forget(self, call: TrackedCall) -> None:
        """Drop a call and its running children, whose own ends may never be reported."""
        del self._calls[call.start.call_id]
        for child in call.running.values():
            self._forget(child)
        call.running.clear()


def _note_work(flow: TrackedCall, step: TrackedCall, result: Result[Any]) -> None:
    """Note who wrote a draft or a candidate, or what its judge made of it."""
    reply = result.output
    label = step.start.label
    is_loop = flow.shape is Shape.LOOP
    if result.role is Role.WORK and is_loop:
        is_plain = result.shape is Shape.FUNCTION and not result.steps  # the flow's code says who
        flow.author = "" if is_plain else author(result)
        flow.checks = ()
    elif result.role is Role.WORK:
        flow.authors[label] = author(result)
    elif result.role is Role.JUDGE and is_loop:
        flow.checks = reply.checks if isinstance(reply, Review) else ()
    elif result.role is Role.JUDGE:
        verdict = judgement_in(reply)
        said = [f"{label} by {flow.authors.pop(label, '')}"]
        score = verdict.score if isinstance(verdict, Verdict) else verdict
        said += [] if score is None else [f"score {format_score(score)}"]
        said += ["approved"] if isinstance(verdict, Verdict) and verdict.done else []
        step.judged = ", ".join(said)
