"""Starting an effect once among alternatives that are stored runs of their own, as on a fleet.

In one run, alternatives share a start (see `kernel/once.py`). These runs share only a store, and
each can write only its own journal. So a run writes that it *wants* a start, and then reads the
others' journals. Of two that want it at once, at least one sees the other. The one with the later
id gives way, and the other waits to hear that it has.

An alternative may also be steps of the caller's own process: see `RunElsewhere`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio

from ..kernel.call import Call
from ..kernel.once import alternatives_round, are_rivals, declared_position
from ..kernel.series import Route
from ..values.errors import LoopwrightError, UnknownRunError
from ..values.snapshot import fingerprint
from .format.entries import HEADER, Entry
from .record import record_of
from .store import Store
from .stored import find_entry

if TYPE_CHECKING:
    from .journal import Journal

RIVALS_TAG = "loopwright.rivals"
PATIENCE = 5.0  # seconds, after which a run that has not given way is taken to have died starting


def place_among_rivals(call: Call, taken: Iterable[str]) -> Entry | None:
    """Return the `rivals` field for the header of a run that stands for this call."""
    route, branches = declared_position(call)
    if not route:
        return None
    # The items of a map are no rivals of each other, so each has a tag of its own.
    tag = fingerprint([next(iter(route)), branches])[:32]
    return {"tag": tag, "route": route, "taken": sorted(taken)}


def _key_of(name: str) -> str:
    return f"#start-{fingerprint(name)[:24]}"


def _not_again(name: str, rival: str) -> LoopwrightError:
    # No ConfigError, which would also end the alternative that has the start.
    return LoopwrightError(
        f"{name!r} is at_most_once, and another attempt, {rival} first, so it does not start "
        "again. Put the Fallback, Race or BestOf inside the workers' flow. If the two are "
        "different effects, name them apart."
    )


async def refuse_if_started(store: Store, run_id: str, name: str, *, is_at_work: bool) -> None:
    """Fail a step of the caller's, if a rival's run has started one of its name or still may."""
    with suppress(UnknownRunError):
        is_at_work |= (await store.run(run_id)).status in ("pending", "running")
    if is_at_work:
        raise LoopwrightError(
            f"{name!r} is at_most_once, and does not start while another attempt, run {run_id!r}, "
            "is at work on a worker and may start it too. Put the Fallback, Race or BestOf inside "
            "the workers' flow, or this step after it."
        )
    if (await find_entry(store, run_id, _key_of(name)) or {}).get("start", "left") != "left":
        raise _not_again(name, f"run {run_id!r}, has come to it")


def note_starts_elsewhere(call: Call, run_id: str, names: Iterable[str]) -> None:
    """Record what a remote call's run has started, beside each series that the call lies in.

    A resume does not meet that call again once a checkpoint covers it.
    """
    for name in names:
        if (record := record_of(call)) is not None:
            record.note_start()
        for journal, key, number in _places_of_start(call, name):
            journal.note(key, {"alternative": number, "run": run_id})


async def refuse_if_noted(call: Call) -> None:
    """Fail a step of the caller's, if another alternative's run has started one of its name."""
    name = call.agent.name
    for journal, key, number in _places_of_start(call, name):
        start = None if journal.is_new else await journal.peek(key)
        if start and start["alternative"] != number:
            raise _not_again(name, f"run {start['run']!r}, has come to it")


def _places_of_start(call: Call, name: str) -> Iterator[tuple[Journal, str, int]]:
    for series, number in alternatives_round(call):
        if (owner := record_of(series.call)) is not None:
            mark = fingerprint([series.id, name])[:24]
            yield owner.journal, f"{owner.key}#elsewhere_{mark}", number


async def take_start(journal: Journal, call: Call) -> None:
    """Fail the call, unless this run is the one that may start effects of its name."""
    name = call.agent.name
    if name in journal.header["rivals"].get("taken", ()):
        raise _not_again(name, "in the process that called this run, has come to it")
    key = _key_of(name)
    async with journal.starting:
        if (await journal.peek(key) or {}).get("start") == "taken":
            return
        await journal.write(key, {"start": "wanted"})
        ahead = await _run_ahead(journal, key)
        await journal.write(key, {"start": "left" if ahead else "taken"})
    if ahead:
        raise _not_again(name, f"run {ahead!r}, has come to it")


async def _run_ahead(journal: Journal, key: str) -> str | None:
    """Return the id of a rival to which this run must leave the start."""
    store = journal.store
    place = journal.header["rivals"]

    async def start_of(run_id: str) -> str:
        return str((await find_entry(store, run_id, key) or {}).get("start", "left"))

    for other in await store.runs(tags={RIVALS_TAG: place["tag"]}):
        header = await find_entry(store, other.run_id, HEADER) or {}
        route: Route = header.get("rivals", {}).get("route", {})
        if not are_rivals(route, place["route"]):
            continue
        start = await start_of(other.run_id)
        with anyio.move_on_after(PATIENCE):
            while start == "wanted" and journal.run_id < other.run_id:
                await anyio.sleep(0.02)
                start = await start_of(other.run_id)
        if start != "left":
            return other.run_id
    return None
