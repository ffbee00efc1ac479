"""Events as a store keeps them: `[type, path, call, fields]`.

`call` is the key of the event's call, which is the same in every resume. The journal already holds
each step's value, often as a mere difference. So events repeat no step's message or output, and no
long draft, or a growing value would take quadratic space.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from hashlib import blake2b
from typing import Any

from ...values import events
from ...values.changes import changes_from_json, changes_to_json
from ...values.events import CallFinished, CallStarted, CycleFinished, Event
from ...values.messages import ToolCall
from ...values.result import Result
from ...values.snapshot import SCALARS
from ...values.span import Role, Span
from ...values.stops import StoppedByAbort
from ...values.text import room_after, to_plain
from ...values.traits import Shape, Traits
from ...values.usage import NOTHING_SPENT
from ..questions import question_from_json, question_to_json
from .entries import ROOT, Entry, ending_to_json, restore_ending, usage_of, usage_to_json
from .errors import error_from_json, error_to_json

StoredEvent = list[Any]

LONGEST_DRAFT = 2000  # characters, about
TOO_LONG = "(too long to repeat: read_run has it)"

_KINDS = {
    kind.type: kind
    for kind in vars(events).values()
    if isinstance(kind, type) and issubclass(kind, Event) and kind is not Event
}
_COMMON = {each.name for each in fields(Event)}
# How a field that is no plain value is written, and read back.
_FORMS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "usage": (usage_to_json, lambda figures: usage_of({"usage": figures})),
    "error": (error_to_json, error_from_json),
    "changes": (changes_to_json, changes_from_json),
    "question": (question_to_json, question_from_json),
    "call": (
        lambda call: [call.name, to_plain(call.args), call.id],
        lambda parts: ToolCall(*parts),
    ),
}
_PLAIN = (to_plain, lambda value: value)
_WRITERS = {
    kind: [
        (each.name, _FORMS.get(each.name, _PLAIN)[0])
        for each in fields(kind)
        if each.name not in _COMMON and not each.metadata.get("is_internal")
    ]
    for kind in _KINDS.values()
}


def _call_id_of(key: str) -> int:
    """Return a call's id for followers. It fits a number in JavaScript."""
    return int.from_bytes(blake2b(key.encode(errors="replace"), digest_size=6).digest()) + 1


def started_to_json(event: CallStarted, parent: str | None) -> list[Any]:
    # A list, because there is one for each step. The enums are texts.
    return [event.name, event.kind, parent, event.label, event.total, event.shape, event.role]


def finished_to_json(event: CallFinished, *, with_output: bool) -> Entry:
    stored: Entry = {"name": event.name, "took": int(event.duration * 1e6)}
    if (result := event.result) is not None:
        stored["ending"] = ending_to_json(result)
        if with_output and not _was_aborted_in_a_guard(result):
            stored["output"] = to_plain(result.output)
    if event.usage is not NOTHING_SPENT:
        stored["usage"] = usage_to_json(event.usage)
    if event.error is not None:
        stored["error"] = error_to_json(event.error)
    return stored


def _was_aborted_in_a_guard(result: Result[Any]) -> bool:
    """Its work so far may then be that guard's message, and no event can be emptied later."""
    if not isinstance(result.stopped, StoppedByAbort) or result.cycles:
        return False
    return any(call.interrupted and call.span.traits.hides_message for _, call in result.walk())


def fields_to_json(event: Event) -> Entry | None:
    """Return the fields of any other event, or `None` if it is of the user's own class."""
    if type(event) is CycleFinished:
        return _cycle_to_json(event)
    if (writers := _WRITERS.get(type(event))) is None:
        return None
    values = {}
    for name, write in writers:
        value = getattr(event, name)
        values[name] = value if value is None or type(value) is str else write(value)
    return values


def _cycle_to_json(event: CycleFinished) -> Entry:
    values = {"number": event.number, "draft": _if_short(event.draft)}
    if event.feedback is not None:
        values["feedback"] = _if_short(event.feedback)
    if event.score is not None:
        values["score"] = to_plain(event.score)
    if event.changes is not None:
        values["changes"] = changes_to_json(event.changes)
    return values


def _if_short(value: Any) -> Any:
    if type(value) in SCALARS:
        plain = to_plain(value)
        return TOO_LONG if type(plain) is str and len(plain) > LONGEST_DRAFT else plain
    # Measured first as it is, so that a long list is given up before it is copied.
    if room_after(value, LONGEST_DRAFT) < 0:
        return TOO_LONG
    plain = to_plain(value)
    return plain if plain is value or room_after(plain, LONGEST_DRAFT) >= 0 else TOO_LONG


def event_from_json(stored: StoredEvent, position: int) -> Event:
    kind, path, key, values, *replayed = stored
    common: Entry = {"path": path, "call_id": _call_id_of(key), "position": position}
    common["replayed"] = bool(replayed)
    if kind == CallStarted.type:
        name, call_kind, parent, label, total, shape, role = values
        parent_id = None if parent is None else _call_id_of(parent)
        return CallStarted(
            name, None, call_kind, parent_id, label, total, Shape(shape), Role(role), **common
        )
    if kind == CallFinished.type:
        return _finished(values, common)
    read: Entry = {
        name: None if value is None else _FORMS.get(name, _PLAIN)[1](value)
        for name, value in values.items()
    }
    if kind == CycleFinished.type and read.get("score") is not None:
        read["score"] = float(read["score"])  # an infinite one is stored as text
    return _KINDS[kind](**read, **common)


def _finished(values: Mapping[str, Any], common: Entry) -> CallFinished:
    usage = usage_of(values)
    duration = values["took"] / 1e6
    result = None
    if "ending" in values:
        result = Result.with_span(Span(Traits(kind="function", shape=Shape.FUNCTION)))
        result.name = values["name"]
        result.output = values.get("output")
        result.usage = usage
        result.duration = duration
        restore_ending(result, values["ending"])
    error = error_from_json(values["error"]) if "error" in values else None
    return CallFinished(values["name"], result, error, usage, duration, **common)


def events_of_tree(root: Result[Any]) -> Iterator[StoredEvent]:
    """Yield the events that a run's results show, for a release that stored none."""
    return _events_of_call(root, root.name, ROOT, None)


def _events_of_call(
    call: Result[Any], path: str, key: str, parent: str | None
) -> Iterator[StoredEvent]:
    values = [call.name, call.span.kind, parent, call.label, None, call.shape, call.role]
    yield [CallStarted.type, path, key, values]
    drafts = call.drafts if call.shape is Shape.LOOP else ()
    last_steps = {id(each.judge or each.writer): each for each in drafts}
    for index, step in enumerate(call.steps):
        below = "/".join(filter(None, [path, step.label, step.name]))
        yield from _events_of_call(step, below, f"{key}/{index}", key)
        if (draft := last_steps.get(id(step))) is not None and not step.interrupted:
            record = draft.to_record()
            cycle = CycleFinished(
                record.number, record.draft, record.feedback, record.score, path=path
            )
            yield [cycle.type, path, key, fields_to_json(cycle)]
    if call.shape is Shape.MODEL and isinstance(call.output, str) and not call.interrupted:
        yield [events.TextDelta.type, path, key, {"text": call.output}]
    if parent is None:
        for question in getattr(call.error, "questions", ()):
            yield [events.QuestionAsked.type, path, key, {"question": question_to_json(question)}]
    result = None if call.interrupted else call
    finished = CallFinished(call.name, result, call.error, call.usage, call.time_taken, path=path)
    yield [finished.type, path, key, finished_to_json(finished, with_output=parent is None)]
