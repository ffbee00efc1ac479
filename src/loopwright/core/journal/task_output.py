"""Keeping the output of code whose tasks made equal calls, since a replay may match them otherwise.

Any other code that awaits agents works its output out anew. Here that could swap two users' results
with no recorded child to show it, as when it returns each user's code.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, timedelta
from typing import Any

from ..kernel.call import Call
from ..values.result import Result
from ..values.snapshot import SCALARS, fingerprint, legible
from .format.codec import Unstorable
from .format.entries import Entry, dump
from .format.untyped import UntypedSeries
from .record import record_of

_DEEPEST = 8


async def with_recorded_output(call: Call, output: Any) -> Any:
    """Return the output that the call's code gave when the call finished."""
    record = record_of(call)
    if record is None or not (record.keys.has_tasks and record.keys.tasks.has_equal_calls):
        return output
    journal = record.journal
    key = f"{record.key}:output-1"
    rewrite = journal.redactions.rewrite
    entry = await journal.find(key)
    if record.has_ended and entry is None:  # an earlier release has finished it
        return output
    now = {
        "check": record.given_hash,
        "hash": fingerprint(output, rewrite),
        "timeless": fingerprint(_without_times(output, call.result.steps), rewrite),
    }
    if not (entry and record.has_ended and entry["check"] == now["check"] and journal.binds(entry)):
        journal.note(key, {"state": "done"} | now | _value_field(output))
        return output
    if (entry["hash"], entry["timeless"]) == (now["hash"], now["timeless"]):
        return output  # its own objects, which other code may hold too
    if "value" in entry:
        with suppress(Unstorable):
            return UntypedSeries().decode(entry["value"])
    if entry["timeless"] != now["timeless"]:
        why = (
            "it has returned another output, and the first has no JSON form to restore it from. "
            "Timing may have swapped the results of its tasks' equal calls, so try once more"
        )
        journal.fail(journal.replay_error(call, why))
    return output


def _value_field(output: Any) -> Entry:
    _, is_whole = legible(output)
    if is_whole:  # storing an iterator would use it up
        with suppress(Unstorable, TypeError, ValueError):
            field = {"value": UntypedSeries().encode(output)}
            dump(field)
            return field
    return {}


def _without_times(output: Any, steps: list[Result[Any]]) -> Any:
    """Return what an output holds, but for the dates and floats that no child has given."""
    given: set[Any] = set()
    _contents([step.output for step in steps], given.add, set())
    return _contents(output, lambda each: each if each in given else None, set())


def _contents(value: Any, for_time: Callable[[Any], Any], seen: set[int], depth: int = 0) -> Any:
    """Copy a value with its objects' public attributes, and replace whatever may be a time."""
    if isinstance(value, float | date | timedelta):
        return for_time(value)
    if type(value) in SCALARS or depth > _DEEPEST:
        return value
    if isinstance(value, Result):
        value = [value.output]
    elif not isinstance(value, Mapping | list | tuple | BaseException) and id(value) not in seen:
        seen.add(id(value))
        attributes = getattr(value, "__dict__", {})
        value = {name: each for name, each in attributes.items() if name[0] != "_"} or value
    if isinstance(value, Mapping):
        return {key: _contents(each, for_time, seen, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_contents(each, for_time, seen, depth + 1) for each in value]
    return value
