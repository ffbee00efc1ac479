"""Having a hook fire once for each trigger, however often its run is resumed.

A resume runs a flow's code again, and so comes to every past trigger. A marker says that a
hook has seen one. Its failure, and what the agents that it awaited have left behind, are in an
entry beside the marker. A hook that only passed on another's failure runs again, round that.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from ..kernel.call import Call
from ..kernel.effects import AROUND_EFFECTS, Perform
from ..kernel.protocols import Effect, Trigger
from ..layers.hooks import hooks_of
from ..values.errors import RUN_ERRORS
from ..values.snapshot import fingerprint
from ..values.span import UNPLANNED
from .decisions import refusal_fields
from .failures import is_recorded, link_entry
from .format.codec import PLAIN
from .format.entries import Entry
from .format.errors import error_from_json
from .record import CallRecord
from .replay import Action, Case, decide
from .skipped import SkippedCode, replay_skipped

_FIELDS = ("check", "again", "entry")  # of a marker


async def fire_once(
    record: CallRecord, trigger: Trigger, fire: Callable[[], Awaitable[None]]
) -> None:
    call = record.call
    journal = record.journal
    check = fingerprint(trigger.about, journal.redactions.rewrite)[:16]
    key = _key(record, trigger, check)
    marker = await journal.find(key)
    if await _is_for_a_spent_step(record, trigger, marker):
        return
    if marker is None:
        if await _came_before_markers(record, trigger):
            return
    elif _is_the_same(record, trigger, marker, check):
        has_entry = "entry" in marker
        if not has_entry or await _replay(record, key, fire):
            return
    code = SkippedCode(record, key)
    try:
        fields = await _as_effect(call, fire, partial(_fire, code))
    except Exception as error:
        kind = "entry" if _record_failure(record, key, check, code, error) else "again"
        _note(record, key, marker, {"check": check, kind: True})
        raise
    if code.has_left_work:
        _note(record, key, marker, {"check": check, "again": True})
    elif code.has_children:
        entry = {"state": "done", "check": check, **fields, **code.fields()}
        journal.note(_entry_key(key), entry)
        _note(record, key, marker, {"check": check, "entry": True})
    else:
        _note(record, key, marker, {"check": check})


def _as_effect(call: Call, fire: Callable[[], Awaitable[None]], perform: Perform) -> Awaitable[Any]:
    """Let a workspace keep and restore the edits of a hook's agents, as it does an effect's."""
    effect = Effect(lambda _: fire(), None, "hook", PLAIN, None, False, True)
    around = AROUND_EFFECTS.of(call)
    return perform(call, effect) if around is None else around(call, effect, perform)


async def _fire(code: SkippedCode, _: Call, effect: Effect) -> Entry:
    """Run the hook, and return the fields that hold its agents' edits."""
    await code.run(effect.work, None)
    return (effect.codec or PLAIN).encode(None, None)[0] if code.has_children else {}


def _record_failure(
    record: CallRecord, key: str, check: str, code: SkippedCode, error: Exception
) -> bool:
    """Record the hook's own failure, which a replay must meet if the run has gone on from it."""
    journal = record.journal
    if isinstance(error, RUN_ERRORS) or code.has_left_work or is_recorded(journal, error):
        return False
    entry = {"state": "failed", "check": check, **code.fields()}
    entry["error"] = journal.redactions.record(error, record.call)
    entry |= refusal_fields(record.call, error)
    link_entry(journal, error, _entry_key(key), entry)
    journal.note(_entry_key(key), entry)
    return True


async def _replay(record: CallRecord, key: str, fire: Callable[[], Awaitable[None]]) -> bool:
    """End as the hook did, and say so, unless its failure is to be tried again."""
    journal, key = record.journal, _entry_key(key)
    if (entry := await journal.find(key)) is None:  # a fork has begun inside the hook
        return False
    journal.advance_revision(entry)
    action = decide(Case(record, entry, entry["check"]))
    if action is Action.REOPEN:
        journal.reopen(key, entry)
    if action not in (Action.REPLAY_VALUE, Action.REPLAY_FAILURE):
        return False
    await replay_skipped(record, entry)
    if action is Action.REPLAY_FAILURE:
        error = error_from_json(entry["error"])
        link_entry(journal, error, key, entry)
        raise error

    async def restore(_: Call, effect: Effect) -> None:
        (effect.codec or PLAIN).decode(entry, None)

    await _as_effect(record.call, fire, restore)
    return True


def _entry_key(marker_key: str) -> str:
    """It is keyed as an effect, since it holds text that a guard may have to empty."""
    return marker_key.replace("#", ":")


def _name(hook: str, number: int) -> str:
    return f"hook{number if number > 1 else ''}-{hook}"


def _key(record: CallRecord, trigger: Trigger, check: str) -> str:
    """Key a step's hook by the step, since a count would depend on the timing of branches."""
    name = _name(trigger.name, trigger.number)
    if trigger.step is None:
        return f"{record.key}#{record.keys.numbered(trigger.prefix + name)}"
    span = trigger.step.span
    if span.place[2] == UNPLANNED:
        return f"{record.key}#{record.keys.numbered(f'{name}-{check}')}"
    return f"{record.key}/{record.segment_at(span)}#{name}"


def have_seen(record: CallRecord, step_key: str, markers: Mapping[str, Entry]) -> bool:
    """Say whether a flow's step hooks are through with a step, and have left only markers."""
    hooks = hooks_of(record.call.interceptor)
    for name in ("before_step", "after_step"):
        for number in range(1, len(hooks.get(name, ())) + 1):
            marker = markers.get(f"{step_key}#{_name(name, number)}")
            if marker is None or not _is_bare(marker):
                return False
    return True


def _is_bare(marker: Entry) -> bool:
    return "again" not in marker and "entry" not in marker


async def _is_for_a_spent_step(record: CallRecord, trigger: Trigger, marker: Entry | None) -> bool:
    """Say whether it would be shown only what is left of a step, which no marker's hash fits."""
    shared = record.journal.sharing.get(record.key)
    if shared is None or trigger.step is None or (marker and not _is_bare(marker)):
        return False
    return await shared.hides_from(trigger.name, trigger.step)


def _is_the_same(record: CallRecord, trigger: Trigger, marker: Entry, check: str) -> bool:
    if "again" in marker:
        return False
    if "entry" in marker and marker["check"] != check:  # it may have had that message approved
        return False
    if record.replaying:
        return True
    # What has ended anew, as after a larger budget, is a new trigger. So is another message.
    has_ended_anew = not (trigger.step or record.call).replaying
    return marker["check"] == check and (trigger.name.startswith("before") or not has_ended_anew)


async def _came_before_markers(record: CallRecord, trigger: Trigger) -> bool:
    """Say whether the trigger is past, although the hook is new or the run is of format 2."""
    if not record.replaying or "error" in (record.entry or {}):
        return False
    is_in_branch = trigger.prefix or (trigger.step and trigger.step.span.is_branch)
    is_past = (
        trigger.name == "before_call"
        or record.has_ended
        or record.is_in_the_past
        or (not is_in_branch and record.journal.unreached_of(record.key))
        or record.is_followed
    )
    return bool(is_past) and not await record.has_awaited()


def _note(record: CallRecord, key: str, earlier: Entry | None, marker: Entry) -> None:
    if earlier is None or any(marker.get(name) != earlier.get(name) for name in _FIELDS):
        record.journal.note(key, marker)
