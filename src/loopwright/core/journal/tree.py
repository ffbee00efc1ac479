"""Rebuilding a run's tree of results from its journal, without the flow's code."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any

from ..values.history import KEPT_CYCLES, CycleRecord
from ..values.loop_rules import LoopRules, Returns
from ..values.provenance import Draft
from ..values.result import Result, work_so_far, work_steps
from ..values.snapshot import fingerprint
from ..values.span import Role, Span
from ..values.stops import StoppedBySignal, StoppedByUntil, StoppedByVerdict
from ..values.traits import Shape, Traits
from ..values.verdict import verdict_from_json
from ..values.withheld import empty
from .format.deltas import unpack, with_gaps
from .format.entries import HEADER, ROOT, Entry, load, places_of, restore_ending, usage_of
from .format.errors import error_from_json
from .format.shapes import role_of, shape_of
from .history import records_from_json
from .requests import MARK, RequestReader
from .store import Store
from .window import Cycles, Window

# Their output is made from several steps, so no one step's is their work so far.
_MAKE_THEIR_OUTPUT = (Shape.MODEL, Shape.MAP, Shape.PARALLEL, Shape.GRAPH)
_CLOCK_SLACK = 0.001  # seconds, for rounding


class StoredTree:
    """The calls of one run.

    Attributes:
        root: The result of the outermost call, or `None` if it never began.
        is_unsettled: Whether that call worked on after its last recorded ending, or has none.
    """

    def __init__(self, run_id: str) -> None:
        self.root: Result[Any] | None = None
        self.is_unsettled = True
        self._run_id = run_id
        self._results: dict[str, Result[Any]] = {}
        self._entries: dict[str, Entry] = {}
        self._unchecked: dict[str, Any] = {}  # withheld outputs, of which a guard may pass one on
        self._texts: dict[str, str] = {}  # by hash, to complete the outputs that extend one
        self._requests: dict[str, Entry] = {}
        self._states: dict[str, tuple[str, str]] = {}  # each loop's last saved one, with its key
        self._draft: str | None = None  # the snapshot that a killed run leaves in its workspace
        self._snapshots: dict[int, str] = {}  # that with which each call ended, by its result's id
        self._makers: set[int] = set()  # the calls whose own edit led to that draft

    @classmethod
    async def read(
        cls, store: Store, run_id: str, *, steps: bool, cycles: Cycles = None
    ) -> StoredTree:
        """Read the journal or, without `steps`, only the outermost call's entry."""
        tree = cls(run_id)
        window = Window(store, run_id, cycles)
        if steps:
            await window.read(tree._take)
        elif (row := await store.find(run_id, ROOT)) is not None:
            tree._take(ROOT, row.body)
        for key, usage in window.unread.items():
            tree._results.setdefault(key, Result(None)).usage += usage
        tree._link()
        for key in window.unwanted:
            tree._results[key.rpartition("/")[0]].steps.remove(tree._results[key])
        return tree

    async def add_requests(self, store: Store) -> None:
        """Give each call the requests that it made."""

        async def find(key: str) -> Entry | None:
            if key in self._requests:
                return self._requests[key]
            row = await store.find(self._run_id, key)  # outside the window
            return row and load(self._run_id, key, row.body)

        if self.root is None or not self._requests:
            return
        reader = RequestReader(store, find)
        paths = {id(call): path for path, call in self.root.walk()}
        for key in self._requests:
            call = self._results.get(key.partition(MARK)[0])
            if call and id(call) in paths and (sent := await reader.read(key, paths[id(call)])):
                call.span.note_request(sent)

    def _take(self, key: str, body: str) -> None:
        if "#" in key:
            if MARK in key:
                self._requests[key] = load(self._run_id, key, body)
            elif "#loop-" in key:
                self._states[key.partition("#")[0]] = key, body
            return
        entry = load(self._run_id, key, body)
        if key == HEADER:
            self._remember(entry["message"]["value"])
            self._draft = entry.get("changes", {}).get("snapshot")
        owner, _, effect = key.partition(":")
        if owner.partition("/")[0] != ROOT:
            return
        if owner not in self._results:
            self._results[owner] = Result(None)
        self._results[owner].usage += usage_of(entry)
        if "value" in entry:
            entry["output"] = _value(entry, self._texts)
            self._remember(entry["output"])
        if not effect:
            self._entries[key] = entry

    def _remember(self, value: Any) -> None:
        if isinstance(value, str):
            self._texts[fingerprint(value)] = value

    def _link(self) -> None:
        for key in sorted(self._entries, key=lambda key: -key.count("/")):  # children first
            parent_key = key.rpartition("/")[0]
            result = self._results[key] = self._result(key, self._entries.get(parent_key))
            if "withheld" in self._entries[key]:  # before its parent looks for its work so far
                self._unchecked[key] = result.output
                empty(result)
            if (parent := self._results.get(parent_key)) is not None:
                parent.steps.append(result)
                parent.usage += result.usage
        if ROOT in self._entries:
            self.root = self._results[ROOT]

    def _result(self, key: str, parent: Entry | None) -> Result[Any]:
        entry = self._entries[key]
        gathered = self._results[key]  # its usage and its steps
        result = Result.with_span(_span(key, entry, parent))
        result.name = entry["name"]
        result.usage = gathered.usage
        if gathered.steps:
            result.steps.extend(_in_order(gathered.steps))

        last = max((step.started + step.duration for step in result.steps), default=entry["at"])
        worked = last - entry["at"]
        # A pause or a failure leaves an open entry, which a resume replaces only when it ends.
        is_outdated = entry["state"] == "open" and worked > entry.get("took", 0) + _CLOCK_SLACK
        is_unsettled = entry["state"] == "begun" or is_outdated
        result.duration = worked if is_unsettled else entry.get("took", worked)
        result.span.note_recorded_time(entry["at"], result.duration)
        if key == ROOT:
            self.is_unsettled = is_unsettled

        if not is_unsettled:
            restore_ending(result, entry)
            if "snapshot" in entry:
                self._snapshots[id(result)] = entry["snapshot"]
            if "edit" in entry and entry["edit"]["new"] == self._draft:
                self._makers.add(id(result))
            result.output = self._output(key, entry, parent, result.role)
            if "error" in entry:
                result.error = error_from_json(entry["error"])
        if entry["state"] not in ("done", "ended"):
            result.span.interrupt()
            result.completed = False
        _rebuild_history(result, entry.get("returns", "steps"))
        if is_unsettled:
            self._settle(key, result)
        return result

    def _settle(self, key: str, result: Result[Any]) -> None:
        """Give a call whose process died the work so far, as a cancellation would have."""
        records = self._cycles_to_choose_from(key, result) if result.history else []
        if result.history:
            result.cycles = result.history[-1].number
        if fitting := [record for record, snapshot in records if self._is_left(snapshot)]:
            chosen = LoopRules(returns=result.returns).to_return(fitting)
            result.output = chosen.draft
            result.score = chosen.score
        elif result.shape not in _MAKE_THEIR_OUTPUT and not (records and result.returns == "best"):
            result.output = self._work_so_far(result)
        result.span.keep_output()

    def _cycles_to_choose_from(
        self, key: str, loop: Result[Any]
    ) -> list[tuple[CycleRecord, str | None]]:
        """Return a loop's cycles, each with the snapshot of its files if it has any."""
        drafts = {each.number: each for each in loop.drafts}
        records = list(loop.history)
        if len(records) > 1 and _is_half_written(drafts, records[-1].number):
            records.pop()
        if loop.returns == "best":  # which may be older than the history
            older = (each for each in drafts.values() if each.number < records[0].number)
            records = self._saved_best(key) + [each.to_record() for each in older] + records

        def snapshot_of(record: CycleRecord) -> str | None:
            if record.changes is not None:
                return record.changes.snapshot
            draft = drafts.get(record.number)
            return None if draft is None else self._snapshots.get(id(draft.writer))

        return [(record, snapshot_of(record)) for record in records]

    def _work_so_far(self, result: Result[Any]) -> Any:
        """Like `work_so_far`, without the steps whose edits are not in the workspace."""
        if self._draft is None:
            return work_so_far(result)
        has_edited_since = False
        for step in reversed(work_steps(result)):
            is_left = self._is_left(self._snapshots.get(id(step)))
            if not step.span.interrupted:
                if is_left or has_edited_since:
                    return step.output
            elif is_left and step.output is not None:
                return step.output
            else:  # a model that is cut short has no output, but leaves its tools' edits
                calls = (call for _, call in step.walk())
                has_edited_since |= any(id(call) in self._makers for call in calls)
        return None

    def _is_left(self, snapshot: str | None) -> bool:
        """Say whether work that ended with these files, if any, is what the run leaves."""
        return self._draft is None or snapshot in (None, self._draft)

    def _saved_best(self, key: str) -> list[CycleRecord]:
        """Return the best cycle before a loop's checkpoint, whose steps may not be at hand."""
        best = load(self._run_id, *self._states[key]).get("best") if key in self._states else None
        return records_from_json(best or [])

    def _output(self, key: str, entry: Entry, parent: Entry | None, role: Role) -> Any:
        if (source := f"{key}/{entry.get('output_of')}") in self._results:
            return self._unchecked.get(source, self._results[source].output)
        if "output" in entry:
            return entry["output"]
        preview = entry.get("preview")
        if isinstance(preview, dict):
            return verdict_from_json(preview)
        if role is Role.JUDGE and parent and shape_of(parent) is Shape.CONTEST:
            # Formats 1 and 2 hold a flow's number or bool as text. Such a judge gives no text.
            with suppress(ValueError):
                return json.loads(str(preview).lower())
        return preview


@lru_cache(maxsize=256)  # making them anew would take a tenth of the time to read a run
def _traits(kind: str, shape: Shape) -> Traits:
    return Traits(kind=kind, shape=shape)


def _span(key: str, entry: Entry, parent: Entry | None) -> Span:
    *outer, place = places_of(key, entry)
    span = Span(_traits(entry["kind"], shape_of(entry)), place)
    span.nest_in(tuple(outer))
    span.take_role(role_of(entry, place, parent))
    span.note_model(entry.get("model", ""))
    span.note_task(entry.get("task"))
    span.note_arguments(entry.get("arguments"))
    return span


def _rebuild_history(result: Result[Any], returns: Returns) -> None:
    """Give a stored loop the history that its steps show, and a flow that ended as one did."""
    if result.shape is not Shape.LOOP:
        if result.cycles and (loops := [step for step in result.steps if step.cycles]):
            result.span.keep_history(loops[-1].span.cycles, loops[-1].span.returns)
        return
    drafts = [each for each in result.drafts if not each.writer.interrupted]
    if not (records := [each.to_record() for each in drafts[-KEPT_CYCLES:]]):
        return
    # No step shows what `until` or a signal decided, but the way that the loop went does.
    for record in records[:-1]:
        record.done = False
    last = records[-1]
    if drafts[-1].judge is None and any(each.judge for each in drafts):
        last.interrupt()
    elif result.stopped is not None and not last.interrupted:
        last.done = isinstance(result.stopped, StoppedByVerdict | StoppedBySignal | StoppedByUntil)
    result.span.keep_history(records, returns)
    said = (record.feedback for record in reversed(records) if record.feedback is not None)
    result.feedback = next(said, None)


def _is_half_written(drafts: Mapping[int, Draft], number: int) -> bool:
    """Say whether a round has had only the first of the steps that the one before it had."""
    last = drafts.get(number)
    before = drafts.get(number - 1)
    if last is None or before is None or last.judge is not None:
        return False
    mine = [step.name for step in last.steps if step.span.is_work]
    theirs = [step.name for step in before.steps if step.span.is_work]
    return len(mine) < len(theirs) and mine == theirs[: len(mine)]


def _value(entry: Entry, texts: Mapping[str, str]) -> Any:
    """Return a leaf's value. What it shares with its message is known only if that is a text."""
    value = entry["value"]
    if (shared := entry.get("shared")) and entry["check"] in texts:
        value = unpack(value, shared, texts[entry["check"]])
    elif shared:
        value = with_gaps(value, shared)
    return verdict_from_json(value) if entry.get("form") in ("Verdict", "Review") else value


def _in_order(steps: list[Result[Any]]) -> Iterator[Result[Any]]:
    """Yield steps as they started, but a stretch of numbered ones, such as a map's, by number."""
    by_time = sorted(steps, key=lambda step: step.started)
    for _, stretch in groupby(by_time, lambda step: (step.span.outer, not step.span.place[1])):
        yield from sorted(stretch, key=lambda step: step.span.place[1])
