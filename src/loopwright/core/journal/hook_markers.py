"""Having a hook fire once for each occasion, however often its run is resumed.

A resume runs a flow's code again, and so comes to every past occasion. A marker says that a
hook has seen one. What the agents that it awaited have left behind is in an entry beside the
marker. A hook that raised has not finished, and runs again.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from ..kernel.call import Call
from ..kernel.effects import AROUND_EFFECTS, Perform
from ..kernel.protocols import Effect, Occasion
from ..values.snapshot import fingerprint
from ..values.span import UNPLANNED
from .format.codec import PLAIN
from .format.entries import Entry
from .record import CallRecord
from .skipped import SkippedCode, replay_skipped

_FIELDS = ("check", "again", "awaited")  # of a marker


async def fire_once(
    record: CallRecord, occasion: Occasion, fire: Callable[[], Awaitable[None]]
) -> None:
    call, journal = record.call, record.journal
    check = fingerprint(occasion.about, journal.redactions.rewrite)[:16]
    key = _key(record, occasion, check)
    marker = await journal.find(key)
    if marker is None:
        if await _came_before_markers(record, occasion):
            return
    elif _is_the_same(record, occasion, marker, check):
        if "awaited" in marker:
            await _as_effect(call, fire, partial(_replay, record, key))
        return
    try:
        fields = await _as_effect(call, fire, partial(_fire, record, key))
    except Exception:
        _note(record, key, marker, {"check": check, "again": True})
        raise
    _note(record, key, marker, {"check": check, **fields})


def _as_effect(call: Call, fire: Callable[[], Awaitable[None]], perform: Perform) -> Awaitable[Any]:
    """Let a workspace keep and restore the edits of a hook's agents, as it does an effect's."""
    effect = Effect(lambda _: fire(), None, "hook", PLAIN, None, False, True)
    around = AROUND_EFFECTS.of(call)
    return perform(call, effect) if around is None else around(call, effect, perform)


async def _fire(record: CallRecord, key: str, _: Call, effect: Effect) -> Entry:
    """Run the hook, and return the fields for its marker."""
    code = SkippedCode(record, key)
    await code.run(effect.work, None)
    if code.has_left_work:
        return {"again": True}
    if not code.has_children:
        return {}
    fields = (effect.codec or PLAIN).encode(None, None)[0]
    record.journal.note(_entry_key(key), {"state": "done", **fields, **code.fields()})
    return {"awaited": True}


async def _replay(record: CallRecord, key: str, _: Call, effect: Effect) -> None:
    entry = await record.journal.find(_entry_key(key))
    assert entry is not None  # it is written before its marker
    await replay_skipped(record, entry)
    (effect.codec or PLAIN).decode(entry, None)


def _entry_key(marker_key: str) -> str:
    """It is keyed as an effect, since it holds text that a guard may have to empty."""
    return marker_key.replace("#", ":")


def _key(record: CallRecord, occasion: Occasion, check: str) -> str:
    """Key a step's hook by the step, since a count would depend on the timing of branches."""
    name = f"hook{occasion.number if occasion.number > 1 else ''}-{occasion.name}"
    if occasion.step is None:
        return f"{record.key}#{record.keys.numbered(occasion.prefix + name)}"
    span = occasion.step.span
    if span.place[2] == UNPLANNED:
        return f"{record.key}#{record.keys.numbered(f'{name}-{check}')}"
    return f"{record.key}/{record.segment_at(span)}#{name}"


def _is_the_same(record: CallRecord, occasion: Occasion, marker: Entry, check: str) -> bool:
    if "again" in marker:
        return False
    if "awaited" in marker and marker["check"] != check:  # it may have had that message approved
        return False
    if record.replaying:
        return True
    # What has ended anew, as after a larger budget, is a new occasion. So is another message.
    has_ended_anew = not (occasion.step or record.call).replaying
    return marker["check"] == check and (occasion.name.startswith("before") or not has_ended_anew)


async def _came_before_markers(record: CallRecord, occasion: Occasion) -> bool:
    """Say whether the occasion is past, although the hook is new or the run is of format 2."""
    if not record.replaying or "error" in (record.entry or {}):
        return False
    is_in_branch = occasion.prefix or (occasion.step and occasion.step.span.is_branch)
    is_past = (
        occasion.name == "before_call"
        or record.has_ended
        or record.is_in_the_past
        or (not is_in_branch and record.journal.unreached_of(record.key))
        or record.is_followed
    )
    return bool(is_past) and not await record.has_awaited()


def _note(record: CallRecord, key: str, earlier: Entry | None, marker: Entry) -> None:
    if earlier is None or any(marker.get(name) != earlier.get(name) for name in _FIELDS):
        record.journal.note(key, marker)
