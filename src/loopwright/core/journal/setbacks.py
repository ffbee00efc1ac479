"""Counting how often in a row a supervised run has crashed or failed to start.

A run that lives for months is killed by many deploys, so only setbacks with no progress between
them count. The header keeps their number, and how long the journal was at the latest.
"""

from __future__ import annotations

from ..values.changes import Displaced, add_displaced
from ..values.text import to_plain
from .format.entries import HEADER, OUTCOME, dump, usage_to_json
from .format.errors import error_to_json
from .store import Lease, Store
from .stored import find_entry, read_run

MOST_SETBACKS = 5
_NONE = {"count": 0, "position": 0}


async def is_suspect(store: Store, run_id: str) -> bool:
    """Say whether a run has had two setbacks in a row, and has made no progress since."""
    known = (await find_entry(store, run_id, HEADER) or {}).get("setbacks", _NONE)
    return known["count"] >= 2 and not await store.read(run_id, after=known["position"], limit=1)


async def count_setback(store: Store, lease: Lease, error: Exception | None = None) -> int:
    """Record one more, and return how many there have been since the journal last grew."""
    header = await find_entry(store, lease.run_id, HEADER) or {}
    known = header.get("setbacks", _NONE)
    position = known["position"]
    while rows := await store.read(lease.run_id, after=position):
        position = rows[-1].position
    count = 1 if position > known["position"] else known["count"] + 1
    header["setbacks"] = {"count": count, "position": position}
    if error is not None:
        header["setbacks"]["error"] = error_to_json(error)
    await store.append(lease, [(HEADER, dump(header))])
    return count


async def set_aside(store: Store, lease: Lease, error: Exception, displaced: Displaced) -> None:
    """Give a run up as failed, with its work so far, so that only a person resumes it."""
    header = await find_entry(store, lease.run_id, HEADER) or {}
    header.pop("setbacks", None)
    add_displaced(header, displaced)
    result = (await read_run(lease.run_id, store=store, steps=False)).result
    outcome = await find_entry(store, lease.run_id, OUTCOME) or {}
    outcome.pop("questions", None)
    outcome |= {"output": to_plain(result.output), "usage": usage_to_json(result.usage)}
    outcome |= {"error": error_to_json(error), "path": lease.before.flow}
    if "changes" in header:
        outcome["changes"] = header["changes"]
    await store.append(lease, [(HEADER, dump(header)), (OUTCOME, dump(outcome))])
    await store.release(lease, "failed")
