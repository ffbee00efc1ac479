"""What the journal keeps of a call that has ended, and what a resume should try again."""

from __future__ import annotations

import time
from typing import Any

from ..kernel.call import Call
from ..kernel.retries import note_failure
from ..values.errors import RUN_ERRORS, BudgetExceeded, Paused
from ..values.result import Result
from ..values.span import UNPLANNED
from ..values.text import describe_task, shorten, to_plain, to_text
from ..values.traits import Shape
from ..values.usage import Usage, spent_since
from ..values.verdict import Verdict
from .failures import interrupting_steps, link_failures, reclassify
from .format.entries import Entry, ending_to_json
from .late_values import AT_WORK
from .record import CallRecord

_LONGEST_TEXT = 20_000  # characters of a flow's own output that its entry keeps
_LONGEST_JSON = 2000


def close_record(record: CallRecord, call: Call) -> None:
    """Finish the record of a call whose result is final."""
    parent = record.parent
    entry = record.entry
    record.activity.leave()
    if entry is not None and (record.replaying or "check" not in entry):
        ago = time.time() - entry["at"]  # reports show the times of the run that did the work
        took = entry.get("took", ago) if record.replaying else ago
        record.span.note_recorded_time(entry["at"], took)
    if parent is None:
        _count_the_rest(record)
    else:
        parent.latest = parent.latest[1], (record.segment, call.result.output)
    if record.journal.broken is not None:
        return
    if record.span.interrupted:
        _prepare_to_resume(record)
        if record.activity.running:
            record.journal.leftovers.add_children(record.activity)
        if parent is not None:
            note_failure(call)
    elif record.journal.answers.offered:
        record.journal.broken = record.journal.answers.drop_unused(record.key, call.path)
    if not record.is_leaf:
        record.journal.advance_revision(record.entry or {})
        _record_ending(record)
    elif not record.calls_agents and call.interceptor is None:
        # It and its call are a cycle, which would hold a branch and a task until a collection.
        record.task = None
        call.on_idle = ()
        if record.replaying:  # no code ran that could come back to it, so it can go at once
            del record.call, record.activity


def _count_the_rest(root: CallRecord) -> None:
    """Count recorded spending that the replay did not come past, such as a cut branch's."""
    rest = spent_since(root.journal.counted, root.journal.recorded)
    if _is_positive(rest):
        root.call.result.usage += rest
        root.call.add_usage(rest)  # which passes over a call that has ended
        root.journal.counted += rest
        if _is_positive(uncharged := spent_since(root.journal.left_in_rows, rest)):
            root.charge_outer_runs(uncharged)


def _is_positive(usage: Usage) -> bool:
    amounts = (usage.requests, usage.total_tokens, usage.cost or 0)
    return min(amounts) >= 0 and any(amounts)


def _prepare_to_resume(record: CallRecord) -> None:
    """Tie the failures that followed from the call's own to it, so a resume retries them all."""
    result = record.call.result
    error = record.call.result.error
    causes = [step.span for step in interrupting_steps(result)]
    own_start = record.call.span.started if record.is_leaf else None
    if (since := min((span.started for span in causes), default=own_start)) is None:
        return
    if record.order is not None:
        record.order.forget(step for step in result.steps if step.span.started > since)
    if error is None or isinstance(error, RUN_ERRORS):
        return
    rivals = [span.rivals_since for span in causes if span.rivals_since]
    if rivals and not isinstance(error, BudgetExceeded):
        # The flow gave up on its attempts or candidates, so each deserves another try. But
        # if the bank may have paid, the card that failed before it must not be tried again.
        link_failures(result, error, max(min(rivals), record.latest_start))
        reclassify(record.journal, error, "collected", "failed")
    else:
        link_failures(result, error, since)


def _record_ending(record: CallRecord) -> None:
    call = record.call
    result = record.call.result
    earlier = record.entry
    state = "open" if call.span.interrupted else "ended"
    error = None if isinstance(result.error, Paused) else result.error
    # In a replay too, where the call's own code raises it anew, with its keys.
    failure = None if error is None else record.journal.redactions.record(error, call)
    if earlier is None and call.span.interrupted and not result.error:
        return  # cancelled before it did anything
    is_binding = earlier and ("once" in earlier or AT_WORK in earlier or earlier["state"] == "done")
    if is_binding and call.span.interrupted:
        return  # cancelled before it came to its effect, whose entry must stand
    if record.replaying and earlier and earlier["state"] in (state, "ended"):
        return
    entry = record.describe(state) | ending_to_json(result) | record.spending(earlier)
    if failure is not None:
        entry["error"] = failure
    elif state == "ended" and call.traits.fixed_parts:
        entry["parts"] = record.parts_hash
    is_checked = not (call.span.has_unchecked_task or "emptied" in record.journal.header)
    if call.span.task is not None and is_checked:
        entry["task"] = describe_task(call.span.task)
    if result.output is not None:
        entry |= _output_fields(record, result)
    record.journal.note(record.key, entry)


def _output_fields(record: CallRecord, result: Result[Any]) -> Entry:
    """Return enough of a flow's output for a reader. A replay works it out anew."""
    output = result.output
    segments = [segment for segment, given in record.latest if segment and given is output]
    if not segments or result.shape is Shape.CONTEST:
        source = result.source
        if source is not None and source.span.place[2] != UNPLANNED:
            segments = [record.segment_at(source.span)]
    if segments:
        return {"output_of": segments[0]}
    if isinstance(output, Verdict):
        return {"preview": to_plain(output)}
    if isinstance(output, str):
        return {"preview": shorten(output, _LONGEST_TEXT)}
    plain = to_plain(_pruned(output))
    if len(text := to_text(plain)) > _LONGEST_JSON:
        return {"preview": shorten(text, _LONGEST_JSON)}
    return {"output": plain}


def _pruned(value: Any, depth: int = 0) -> Any:
    if isinstance(value, list | tuple) and len(value) > 20:
        return [*value[:10], f"and {len(value) - 10:,} more items"]
    if isinstance(value, dict) and depth < 2:
        return {key: _pruned(item, depth + 1) for key, item in value.items()}
    return value
