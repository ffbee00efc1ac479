"""Recording the order of a set that no leaf returned, which differs from process to process."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from ..kernel.call import Lane
from ..kernel.effects import decision
from ..values.usage import NOTHING_SPENT
from .format.sets import in_order, kind_of, label_of, ordered_set


def has_loose_order(value: Any) -> bool:
    return isinstance(value, set | frozenset) and len(value) > 1


async def with_recorded_order(lane: Lane, members: Any) -> Any:
    """Return the set, or an equal one that iterates as it did when the run first came here."""
    recorder = lane.call.recorder
    earlier = await decision(lane, "order")
    if earlier.made is not None:
        return ordered_set(kind_of(members), in_order(members, earlier.made["order"]))
    if recorder is not None and recorder.has_caught_up:  # else format 1 has left the order unknown
        await earlier.record(None, NOTHING_SPENT, order=list(map(label_of, members)))
    return members


async def map_in_recorded_order(
    lane: Lane, members: Any, run: Callable[[list[Any]], Awaitable[list[Any]]]
) -> list[Any]:
    """Give each member its recorded place, and return their values in the set's present order.

    The caller holds the set, and may pair it with the values.
    """
    present = list(members)
    recorded = list(await with_recorded_order(lane, members))
    values = dict(zip(recorded, await run(recorded), strict=True))
    return [values[member] for member in present]
