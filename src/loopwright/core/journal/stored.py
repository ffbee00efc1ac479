"""A stored run, as a process that does not have the flow's code sees it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..kernel.failure import mark_of
from ..values.budget import Budget
from ..values.changes import changes_from_json
from ..values.errors import Paused, UnknownRunError
from ..values.history import KEPT_CYCLES
from ..values.question import Question
from ..values.request import SentRequest
from ..values.result import Result
from ..values.span import Span
from ..values.stops import StoppedByAbort
from ..values.times import moment_at
from ..values.traits import Shape, Traits
from ..values.usage import Usage
from .format.codec import PLAIN
from .format.entries import (
    HEADER,
    OUTCOME,
    Entry,
    load,
    restore_ending,
    usage_of,
)
from .format.errors import error_from_json
from .history import restore_history
from .inbox import left_in_store
from .journal import checked_header
from .questions import question_from_json
from .store import RunInfo, Store
from .tree import StoredTree
from .window import Cycles, checked_cycles


class ForkOrigin(NamedTuple):
    """The run that a fork was made from, and the point `before` which the two are the same."""

    run_id: str
    before: str


class RunSummary(NamedTuple):
    """What a list of runs can show besides a `RunInfo`. The fields are as in `StoredRun`.

    `completed` is false for a run that has not finished, or that a limit cut short.
    """

    message: Any
    completed: bool
    forked_from: ForkOrigin | None


@dataclass(frozen=True, slots=True)
class StoredRun:
    """A run's state. Values are in their JSON form.

    Attributes:
        info: Its status, tags and times.
        message: What it was started with.
        result: What it has come to, as `read_result` gives it.
        questions: What it waits for, if it is paused.
        refusal: Why its latest answer was not taken, if that left it paused.
        parameters: Those that `--set`, `--parameters` or `submit_fork` gave its flow.
        forked_from: Its original, if it is a fork.
        budget: The one that a resume keeps, unless it is given another.
        setback: Why a supervisor could not go on with it, until it is next tried at `info.due`.
    """

    info: RunInfo
    message: Any
    result: Result[Any]
    questions: tuple[Question, ...]
    refusal: Exception | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    forked_from: ForkOrigin | None = None
    budget: Budget | None = None
    setback: Exception | None = None

    @property
    def requests(self) -> list[SentRequest]:
        """What the steps in `result` sent to models, oldest first."""
        made = (sent for _, call in self.result.walk() for sent in call.requests)
        return sorted(made, key=lambda sent: sent.at)


async def read_run(
    run_id: str,
    *,
    store: Store,
    steps: bool = True,
    cycles: Cycles = None,
    unchecked: bool = False,
) -> StoredRun:
    """Read a run, finished or not. With `steps`, its result holds the whole call tree.

    Without, the result is otherwise the same. A run that is completed, paused or failed then
    costs a few queries however long it is. `cycles=20` keeps only the steps of each loop's latest
    20 cycles, and `cycles=range(1, 21)` those of the cycles with these numbers, at a cost that
    does not grow with the others. `usage` is still that of the whole run. The message of a
    guarded run is left out, unless `unchecked` asks for it as it came. Raises `UnknownRunError`.
    """
    info = await store.run(run_id)
    found = await find_entry(store, run_id, HEADER)
    header = checked_header(run_id, found) if found else {}
    outcome = await find_entry(store, run_id, OUTCOME) or {}
    is_hidden = "hides_message" in header
    message = header.get("message", {}).get("value")

    needs_steps = steps or not _says_it_all(outcome, info)
    cycles = checked_cycles(cycles) if steps else KEPT_CYCLES + 1  # the last may have no draft
    tree = await StoredTree.read(store, run_id, steps=needs_steps, cycles=cycles)
    if steps:
        await tree.add_requests(store)
    result = tree.root or Result.with_span(Span(Traits(kind="function", shape=Shape.FUNCTION)))
    result.name = info.flow
    result.run_id = run_id
    result.error = None
    result.changes = changes_from_json(header.get("changes"))
    if result.task is None and result.shape in (Shape.LOOP, Shape.CONTEST) and not is_hidden:
        result.span.note_task(message)  # a flow records its task only when it ends

    # An outcome outlives its run's next resume, whose process may have died.
    is_outdated = info.status in ("cancelled", "aborted") and tree.is_unsettled
    if outcome and info.status != "running" and not is_outdated:
        _restore_outcome(result, outcome)
    questions = tuple(
        map(question_from_json, outcome.get("questions", ()) if info.status == "paused" else ())
    )
    refusal = result.error if questions else None
    _restore_status(result, info, questions, outcome.get("due"))
    result.span.leave_unread(PLAIN.decode(entry, None) for entry in outcome.get("unread", ()))
    result.span.leave_unread(await left_in_store(store, run_id, outcome.get("fetched", 0)))
    if not steps:
        result.steps.clear()
    shown = None if is_hidden and not unchecked else message
    parameters = header.get("parameters", {})
    budget = Budget(**header["budget"]) if "budget" in header else None
    origin = _origin(header)
    setback = await _setback(store, info, header)
    return StoredRun(info, shown, result, questions, refusal, parameters, origin, budget, setback)


async def _setback(store: Store, info: RunInfo, header: Entry) -> Exception | None:
    known = header.get("setbacks", {})
    if "error" not in known or info.due is None or info.status == "running":
        return None
    has_gone_on = await store.read(info.run_id, after=known["position"], limit=1)
    return None if has_gone_on else error_from_json(known["error"])


async def read_summary(info: RunInfo, *, store: Store) -> RunSummary:
    """Describe a run that `store.runs` has listed, in at most two queries however long it is."""
    header = await find_entry(store, info.run_id, HEADER) or {}
    outcome = await find_entry(store, info.run_id, OUTCOME) if info.status == "finished" else None
    message = None if "hides_message" in header else header.get("message", {}).get("value")
    completed = outcome is not None and outcome.get("completed", True)
    return RunSummary(message, completed, _origin(header))


def _origin(header: Entry) -> ForkOrigin | None:
    return ForkOrigin(**header["forked_from"]) if "forked_from" in header else None


async def read_result(run_id: str, *, store: Store) -> Result[Any]:
    """Rebuild a stored run's `Result`, finished or not, without its flow's code.

    Values are in their JSON form. `error` is the failure, rebuilt from the store, or `Paused`
    with the open questions. A cancellation changes nothing. Raises `UnknownRunError` or
    `StoreError`.
    """
    return (await read_run(run_id, store=store)).result


def _says_it_all(outcome: Entry, info: RunInfo) -> bool:
    """Say whether a run's outcome is up to date, and needs nothing from its steps."""
    if not outcome or ("cycles" in outcome and "history" not in outcome):
        return False
    if info.status == "finished":  # an incomplete one may have gone on, with a larger budget
        return "completed" not in outcome
    return info.status in ("paused", "failed")


def _restore_outcome(result: Result[Any], outcome: Entry) -> None:
    if outcome["output"] != result.output:  # the very object shows which step it came from
        result.output = outcome["output"]
    # The steps have spent more if a process went on with the run, and died.
    result.usage = max(usage_of(outcome), result.usage, key=_size)
    result.feedback = outcome.get("feedback")
    result.changes = changes_from_json(outcome.get("changes"))
    restore_ending(result, outcome)
    restore_history(result, outcome)
    if "error" in outcome:
        result.error = error_from_json(outcome["error"])
        mark_of(result.error).path = outcome["path"]
        result.error.add_note(f"in step {outcome['path']}")


def _size(usage: Usage) -> tuple[float, ...]:
    return usage.requests, usage.total_tokens, round(usage.cost or 0, 9)


def _restore_status(
    result: Result[Any], info: RunInfo, questions: tuple[Question, ...], due: float | None
) -> None:
    result.completed &= info.status == "finished"
    if info.status == "aborted":
        result.stopped = StoppedByAbort()
        result.error = None
    if questions or (due is not None and info.status == "paused"):
        result.error = Paused(info.run_id, questions, moment_at(due))
    result.span.settle(interrupted=info.status not in ("finished", "aborted"))


async def find_entry(store: Store, run_id: str, key: str) -> Entry | None:
    try:
        row = await store.find(run_id, key)
    except UnknownRunError:
        return None
    return row and load(run_id, key, row.body)
