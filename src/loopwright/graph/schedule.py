"""The compiled form of a graph: everything that the scheduler needs, worked out once.

Planning takes these steps, and none of them is tried a second way when it fails:

1. `wiring` orders the nodes of one pass.
2. `loops` finds the ways to start another pass, and `waiting` holds nodes back until they end.
3. `conditions` says what must have run, or been chosen, for each node to run.
4. `mistakes` refuses a graph whose plan may not be what its author meant.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from .conditions import Conditions
from .listing import Listing
from .loops import (
    Loop,
    branch_ends,
    counter_starts,
    defer_rewrites,
    find_counters,
    find_loops,
    returning_branches,
    scope,
)
from .mistakes import refuse_mistakes
from .nodes import NodeSpec
from .order import PassOrder, union
from .waiting import Waiting
from .wiring import wire


@dataclass(slots=True, eq=False, repr=False)
class PassStart:
    """How a pass starts. Nodes outside `scope` stay as they were: done, or skipped."""

    scope: int
    chosen: int = 0  # runs whatever its conditions say
    forget: int = 0  # the scope, and the choices that its routes made before
    cause: str = ""


@dataclass(slots=True, eq=False, repr=False)
class PlannedNode:
    """A node, and when it runs. Apart from `index`, each integer is a set of nodes."""

    node: NodeSpec
    index: int
    bit: int
    earlier: int  # all that it comes after
    later: int  # all that comes after it
    reads: tuple[tuple[str, int], ...]  # each parameter, and who feeds it within a pass
    needs: tuple[int, ...]  # it runs if something in each of these ran or was chosen
    unless: int  # and none of these has sent a value round
    after: int  # in a pass in which one of these has asked for another, `put_off` do not run
    put_off: int  # the node and what follows it, except a counter that only follows its loop
    ahead: dict[str, int] = field(default_factory=dict)  # the bit of each choice
    behind: dict[str, PassStart] = field(default_factory=dict)
    rewrites: list[tuple[int, PassStart]] = field(default_factory=list)  # after which choices

    @property
    def beside(self) -> int:
        """The nodes that come neither before nor after this one."""
        return ~(self.earlier | self.bit | self.later)


class Schedule:
    """A graph's nodes in the order of a pass, and the ways in which a pass can start."""

    def __init__(self, listing: Listing) -> None:
        order, undeclared = _close_loops(wire(listing), listing)
        # Waiting for a loop changes when a node runs, but not whether it does or what it reads.
        waits = any(order.sources(index, "after") for index in range(len(order.nodes)))
        plain = order.without("after") if waits else order
        self.order = order
        self.loops = find_loops(plain, listing)
        conditions = Conditions(plain, returning_branches(plain, self.loops))
        refuse_mistakes(listing, order, plain, self.loops, conditions, undeclared)
        # A counter moves with its loop, so it is not put off along with a node that it follows.
        uncounted = order.without("count") if waits else order
        self.counters = find_counters(order, self.loops)
        # What a nested graph may leave out of its result, and that no node carries.
        self.omissible = {name for n in order.nodes if n.may_omit for name in n.data_outputs}
        if self.omissible:
            self.omissible -= plain.all_carried().union(listing.shared)
        self.steps = [
            PlannedNode(
                node,
                index,
                1 << index,
                order.up[index],
                order.following(index),
                tuple((name, plain.feeders(index, name)) for name in node.inputs),
                conditions.needs[index],
                conditions.unless[index],
                order.sources(index, "after"),
                uncounted.reached_from(1 << index) if waits else 0,
            )
            for index, node in enumerate(order.nodes)
        ]
        for (route, target), bit in conditions.choices.items():
            if target > route:
                self.steps[route].ahead[order.nodes[target].name] = bit
        self.first = PassStart((1 << len(order.nodes)) - 1)
        for loop in self.loops:
            self._add_start(loop, conditions)

    def _add_start(self, loop: Loop, conditions: Conditions) -> None:
        order = self.order
        route = self.steps[loop.route]
        nodes = scope(order, loop, self.loops, self.counters)
        forget = nodes | union(
            bit for (by, _), bit in conditions.choices.items() if nodes >> by & 1
        )
        if loop.writer is None:
            (target,) = order.names(loop.heads)
            cause = f"route {route.node.name!r} chose {target!r}"
            route.behind[target] = PassStart(nodes, loop.heads, forget, cause)
        else:
            writer = self.steps[loop.writer]
            cause = (
                f"route {route.node.name!r} chose the branch in which {writer.node.name!r} "
                f"rewrites {loop.name!r}"
            )
            choices = union(route.ahead[target] for target in order.names(loop.targets))
            writer.rewrites.append((choices, PassStart(nodes, 0, forget, cause)))


def _close_loops(order: PassOrder, listing: Listing) -> tuple[PassOrder, list[str]]:
    """Return the final order, and the readers of a loop that have not said when they run.

    In that order rewrites end their branch, nodes wait for loops, and counters join them.
    """
    order = defer_rewrites(order, listing)
    loops = find_loops(order, listing)
    if not loops:
        return order.sorted(), []
    ends = list(branch_ends(order, loops))
    # Waits are worked out on a copy that has the ends, but are added before them: if the two
    # together would close a circle, it is the end that is left out.
    trial = order.without()
    for dep in ends:
        trial.add(dep)
    waiting = Waiting(trial, loops)
    for dep in list(dict.fromkeys(waiting.dependencies())):
        circular = trial.add(dep)
        order.add(dep._replace(sources=dep.sources & ~circular))
    for dep in [*ends, *counter_starts(order, loops)]:
        order.add(dep)
    return order.sorted(), trial.names(waiting.undeclared_readers())
