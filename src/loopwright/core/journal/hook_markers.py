"""Having a hook fire once for each occasion, however often its run is resumed.

A resume runs a flow's code again, and so comes to every past occasion. A marker says that a
hook has seen one. Two kinds of hook must run again all the same, because the run depends on
them: one that raised, and one that awaited an agent, whose recorded result it is then given.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from ..kernel.protocols import Occasion
from ..values.snapshot import fingerprint
from ..values.span import UNPLANNED
from .format.entries import Entry
from .record import CallRecord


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
        return
    awaited = call.unplanned
    try:
        await fire()
    except Exception:
        _note(record, key, marker, {"check": check, "again": True})
        raise
    again = {"again": True} if call.unplanned != awaited else {}
    _note(record, key, marker, {"check": check, **again})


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
    if earlier is None or not marker.items() <= earlier.items():
        record.journal.note(key, marker)
