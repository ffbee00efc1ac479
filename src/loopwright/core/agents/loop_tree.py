"""Loops in the tree of calls: which steps are in a round, and which loops are round a call.

A round has no call of its own. Its steps are children of the flow, and only their places tell them
apart: the loop's `outer` places, and then one with the round's number.
"""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from ..kernel.call import Call
from ..values.result import Result, is_unfinished_work
from ..values.span import UNPLANNED, Place

_IS_COMPLETED = attrgetter("completed")


def with_children(call: Call) -> Iterator[tuple[Call, Call | None]]:
    """Yield the call and those above it, each with its child on the way down to the first."""
    child = None
    for each in call.lineage():
        yield each, child
        child = each


def loops_round(call: Call, child: Call | None) -> Iterator[Any]:
    """Yield the call's `FlowLoop`s that are going round this child of it, the innermost first."""
    return (loop for loop in reversed(call.loops) if loop.goes_round(child))


def is_planned(step: Result[Any]) -> bool:
    """Say whether its flow gave a step its place, as it does not for what a hook calls."""
    return step.span.place[2] != UNPLANNED


def round_of(step: Result[Any], outer: tuple[Place, ...]) -> int:
    """Return the number of the round that a child of the flow is in, or 0 if it is in none."""
    span = step.span
    places = (*span.outer, span.place)
    depth = len(outer)
    if not is_planned(step) or len(places) <= depth or places[:depth] != outer:
        return 0
    return places[depth][1]


def steps_of_round(flow: Call, outer: tuple[Place, ...], latest: int) -> Iterator[Result[Any]]:
    """Yield the results of the latest round's children, the last one first."""
    for step in reversed(flow.result.steps):
        number = round_of(step, outer)
        if number == latest:
            yield step
        elif number:
            return


def unfinished_steps(flow: Call, outer: tuple[Place, ...], latest: int) -> list[Result[Any]]:
    """Return the latest round's work that was cut short."""
    if all(map(_IS_COMPLETED, flow.result.steps)):  # quicker than finding the round
        return []
    return list(filter(is_unfinished_work, steps_of_round(flow, outer, latest)))


def has_rejected(steps: list[Result[Any]], draft: Any) -> bool:
    """Say whether an inner loop has rejected this draft, which mere advice does not make good."""
    return any(step.rejected and step.output is draft for step in steps)


def cut_off_source(unfinished: list[Result[Any]]) -> Result[Any] | None:
    """Return the cut-off answer that a draft was made from, if these steps hold one.

    An approval makes good an inner loop that ran out of cycles, but not half a text.
    """
    sources = list(unfinished)
    for source in sources:
        if source.span.is_cut_off:
            return source
        for step in source.steps:
            if not step.completed and (source.stopped is None or step.output is source.output):
                sources.append(step)
    return None
