"""A graph's wiring as text, and as the arrows of a diagram."""

from __future__ import annotations

from collections.abc import Iterator

from ..core.values.traits import Arrow
from .nodes import END
from .order import PassOrder, members, union
from .schedule import PlannedNode, Schedule


class Plan:
    """A graph's wiring, which prints as one paragraph for each node, in the order of a pass."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def __str__(self) -> str:
        schedule = self._schedule
        return "\n".join(line for step in schedule.steps for line in _describe(schedule, step))

    __repr__ = __str__


def arrows(schedule: Schedule) -> Iterator[Arrow]:
    """Yield the arrows of a diagram."""
    order = schedule.order
    for step in schedule.steps:
        index = step.index
        node = step.node
        if not step.earlier:
            yield Arrow(None, index)
        for name, fed in step.reads:
            for source in members(
                _latest(order, fed & ~step.unless if fed else order.producers[name])
            ):
                yield Arrow(source, index, name, back=not fed)
        for kind, sources, _, name in order.deps[index]:
            if kind in ("wait", "edge", "count"):
                yield from (Arrow(source, index, name) for source in members(sources))
        for route in members(_awaited(schedule, step)):
            yield Arrow(route, index, choice=True)
        for target in node.targets:
            chosen = order.index.get(target)
            yield Arrow(
                index, chosen, target if chosen is None else "", target in step.behind, True
            )
        for name, heads in _going_round(schedule, index):
            yield from (Arrow(index, head, name, back=True) for head in members(heads))
        if not (step.later or node.targets or step.rewrites):
            yield Arrow(index, None)


def _describe(schedule: Schedule, step: PlannedNode) -> Iterator[str]:
    order = schedule.order
    node = step.node

    def listed(nodes: int, word: str = "or") -> str:
        return f" {word} ".join(order.names(nodes))

    outputs = f" -> {', '.join(node.data_outputs)}" if node.data_outputs else ""
    yield node.name + (" (route)" if node.targets else outputs)
    for name, fed in step.reads:
        start = "the input or its default" if name in node.defaults else "the input"
        if fed:
            yield f"  {name}: from {listed(_latest(order, fed))}"
        elif order.producers[name]:
            last = _latest(order, order.producers[name])
            yield f"  {name}: carried from {listed(last)}, at first {start}"
        else:
            yield f"  {name}: {start}"
    if routes := order.sources(step.index, "choice"):
        reached = step.needs[0] & schedule.first.scope & ~step.unless
        yield f"  runs if chosen by {listed(routes)}" + (
            f", or reached through {listed(reached)}" if reached else ""
        )
    for kind, sources, _, name in order.deps[step.index]:
        if kind == "wait":
            yield f"  waits for {name} from {listed(sources)}"
        elif kind == "edge":
            yield f"  runs after {listed(sources)}"
        elif kind == "count":
            yield f"  counts the passes that run {listed(sources)}"
        elif kind == "unless":
            yield f"  is not reached in a pass in which {listed(sources)} rewrites {name}"
    if step.after:
        yield f"  waits until the loop of {listed(_awaited(schedule, step), 'and')} has ended"
    counted = schedule.counters.get(step.index)
    if counted and not order.sources(step.index, "count"):
        yield f"  counts the passes of {listed(union(1 << c.route for c in counted), 'and')}"
    for target in node.targets:
        if target in step.behind:
            yield f"  => {target}: behind, the next pass starts there"
        else:
            yield "  => END" if target == END else f"  => {target}: ahead"
    for name, heads in _going_round(schedule, step.index):
        yield f"  rewrites {name}: the next pass starts at {listed(heads, 'and')}"


def _latest(order: PassOrder, producers: int) -> int:
    """Return the producers of a name, less those whose value a later one always replaces."""
    latest = 0
    while producers:
        last = producers.bit_length() - 1
        latest |= 1 << last
        replaced = order.up[last]
        if routes := replaced & order.routes:  # `last` may be skipped, unlike what precedes them
            replaced &= order.reached_from(1 << routes.bit_length() - 1)
        producers &= ~(replaced | 1 << last)
    return latest


def _awaited(schedule: Schedule, step: PlannedNode) -> int:
    """Return the routes of the loops that a node waits for."""
    loops = schedule.loops if step.after else ()
    return union(1 << loop.route for loop in loops if step.after >> loop.decider & 1)


def _going_round(schedule: Schedule, writer: int) -> list[tuple[str, int]]:
    """Return each value that a node sends round, and the nodes at which the pass starts."""
    return sorted({(loop.name, loop.heads) for loop in schedule.loops if loop.writer == writer})
