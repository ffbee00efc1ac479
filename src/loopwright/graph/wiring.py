"""From names, edges and targets to the order of a pass.

The problem is that a loop's dependencies form a circle, and a pass needs an order. So each one is
added unless it would close a circle. A value whose dependency is left out is *carried* from pass
to pass, and a target whose dependency is left out is *behind* its route.

Which one that is depends on which are added first. The invariant is that a loop begins at its
first listed node: `_connect` adds dependencies in the order that makes it so, and an `entrypoint`
only lists its loop anew. A stored run knows a node by its place in the order, so a graph that
was accepted once must keep its order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .conditions import Conditions
from .errors import GraphConfigError
from .listing import Listing
from .nodes import NodeSpec
from .order import Dependency, PassOrder, by_name, members, union


def wire(listing: Listing) -> PassOrder:
    """Return the order of a pass. Raises `GraphConfigError` if there can be none."""
    if listing.entrypoint is None:
        return _wire(listing)
    loop = _EntryLoop(listing, listing.entrypoint)
    # The listing says who reads from whom, so a rotation, which keeps that, is tried first.
    order = _wire(replace(listing, nodes=loop.rotated()))
    if loop.is_in_running_order(order):
        return order
    order = _wire(replace(listing, nodes=loop.sorted_from_entry()))
    if earlier := loop.node_before_entry(order):
        raise GraphConfigError(
            f"The loop cannot begin at entrypoint={listing.entrypoint!r}, which has to run after "
            f"{earlier!r}. Write entrypoint={earlier!r}, or remove what puts that node first: a "
            "wait_for, a route, or a parameter with no default that only it can fill."
        )
    return order


def _wire(listing: Listing) -> PassOrder:
    """Wire a listing as it stands."""
    nodes = listing.nodes
    apart = [0] * len(nodes)
    outputs = [name for node in nodes for name in node.data_outputs + node.emit]
    contested = len(set(outputs)) < len(outputs)
    if contested and any(node.targets for node in nodes):
        # Which producers are alternatives depends on the wiring, so a rough one comes first. It
        # leaves out what a node reads in order to rewrite it, which would chain the alternatives.
        rough = [
            dep
            for dep in _wanted(listing, apart)
            if dep.kind != "read" or dep.name not in nodes[dep.target].data_outputs
        ]
        apart = list(map(Conditions(_connect(listing, rough)).apart, range(len(nodes))))
    wanted = list(_wanted(listing, apart))
    order = _connect(listing, wanted)
    _check_waits(order, wanted)
    return order


def _wanted(listing: Listing, apart: Sequence[int]) -> Iterator[Dependency]:
    """Yield every dependency in the listing. `apart` has the nodes that each one excludes."""
    nodes = listing.nodes
    index = {node.name: position for position, node in enumerate(nodes)}
    producers = by_name(node.data_outputs for node in nodes)
    emitters = by_name(node.emit for node in nodes)
    by_hand = listing.edges is not None and not listing.shared

    branched = union(1 << position for position, others in enumerate(apart) if others)

    def nearest(reader: int, name: str) -> int:
        """Return the producers listed before a reader, with their alternatives, or else all."""
        others = producers[name]
        if others >> reader & 1:
            others &= ~(apart[reader] | 1 << reader)
        before = others & (1 << reader) - 1
        if before in (0, others):
            return others
        return before | others & union(apart[producer] for producer in members(before & branched))

    for position, node in enumerate(nodes):
        for name in node.wait_for:
            yield Dependency("wait", emitters[name] or nearest(position, name), position, name)
        for name in () if by_hand else node.inputs:
            if name not in listing.shared and (sources := nearest(position, name)):
                yield Dependency("read", sources, position, name)
        for target in node.targets:
            if target in index:
                yield Dependency("choice", 1 << position, index[target])

    fed: defaultdict[tuple[int, str], int] = defaultdict(int)
    for source, target, names in listing.edges or ():
        if by_hand and names:
            for name in names:
                fed[index[target], name] |= 1 << index[source]
        elif target not in nodes[index[source]].targets:
            carried = next((name for name in names if name in listing.shared), "")
            yield Dependency("edge", 1 << index[source], index[target], carried)
    for (reader, name), sources in fed.items():
        yield Dependency("read", sources, reader, name)


def _connect(listing: Listing, wanted: Sequence[Dependency]) -> PassOrder:
    """Add dependencies from firmest to weakest, so that a loop begins where it is listed."""
    nodes = listing.nodes
    waits: list[Dependency] = []
    onward: list[Dependency] = []
    backward: list[Dependency] = []
    choices: list[Dependency] = []
    returns: list[Dependency] = []
    for dep in wanted:
        if dep.kind == "wait":
            waits.append(dep)
            continue
        before = dep.sources & (1 << dep.target) - 1
        ahead, behind = (choices, returns) if dep.kind == "choice" else (onward, backward)
        if before:
            ahead.append(dep if before == dep.sources else dep._replace(sources=before))
        if after := dep.sources ^ before:
            behind.append(dep._replace(sources=after))
    # A circle's last dependency is the one refused: let that be the first listed node's.
    for deps in (backward, returns):
        deps.sort(key=lambda dep: -dep.target)

    # A value that has a start anyway does not pull its producer in front of a route that is
    # listed first. This keeps `judge, decide, revise` from beginning with a revision.
    trial = PassOrder(nodes, waits + onward if backward else ())
    started = {dep.name for dep in backward if trial.add(dep)}
    started.update(name for node in nodes for name in node.inputs if name in node.data_outputs)
    started.update(listing.shared)
    fed = {(dep.target, dep.name) for dep in onward}
    firm: list[Dependency] = []
    weak: list[Dependency] = []
    for dep in backward:
        reader = nodes[dep.target]
        has_start = bool(dep.name) and (
            dep.name in started or dep.name in reader.defaults or (dep.target, dep.name) in fed
        )
        (weak if has_start or reader.name == listing.entrypoint else firm).append(dep)
    # What comes last here is what a circle leaves out.
    return PassOrder(nodes, waits + onward + firm + choices + weak + returns)


def _check_waits(order: PassOrder, wanted: Sequence[Dependency]) -> None:
    """Refuse a node that waits for something which can only come after it."""
    for kind, sources, target, name in wanted:
        node = order.nodes[target]
        if kind == "wait" and not sources & order.up[target]:
            others = order.names(sources) or [node.name]
            raise GraphConfigError(
                f"Node {node.name!r} can never run: it waits for {name!r} from {others[0]!r}, "
                "which cannot run before it. Remove a wait_for from that circle."
            )
        if kind == "read" and sources < 1 << target and not sources & order.up[target]:
            rewritten = order.producers[name] & order.readers[name]
            if not rewritten and name not in node.defaults:
                raise GraphConfigError(
                    f"Node {node.name!r} can never get {name!r}: a wait_for makes "
                    f"{order.names(sources)[0]!r}, which produces it, run after {node.name!r}. "
                    f"Remove that wait_for, or give {name!r} a default."
                )


class _EntryLoop:
    """The loop of an entrypoint: the nodes that both follow it and lead back to it."""

    def __init__(self, listing: Listing, name: str) -> None:
        nodes = self._nodes = listing.nodes
        entry = self._entry = [node.name for node in nodes].index(name)
        self._producers = by_name(node.data_outputs for node in nodes)
        sources = self._sources = [0] * len(nodes)
        for dep in _wanted(listing, [0] * len(nodes)):
            sources[dep.target] |= dep.sources
        self._loop = self._circle()
        earlier = sources[entry] & ~self._loop
        if self._loop == 1 << entry:  # The way back may be a rewrite of a value that it reads.
            sources[entry] |= union(self._producers[name] for name in nodes[entry].inputs)
            self._loop = self._circle()
        if self._loop == 1 << entry and earlier:
            raise GraphConfigError(
                f"entrypoint={name!r} is in no loop, and it has to run after "
                f"{nodes[next(members(earlier))].name!r}. Name the node where a loop begins, add "
                "the edges that close its loop, or leave entrypoint out."
            )
        places = list(members(self._loop))
        start = places.index(entry)
        self._rotation = places[start:] + places[:start]
        self._names = {nodes[index].name for index in places}

    def rotated(self) -> list[NodeSpec]:
        """Return the listing with the loop's nodes rotated until the entrypoint leads them."""
        return self._listed(self._rotation)

    def sorted_from_entry(self) -> list[NodeSpec]:
        """Return the listing with the loop's nodes in the order that the entrypoint reaches them.

        The next node is the first that has the values it needs, follows a node already taken, and
        is no target of a route still to come. Failing that, the later conditions are dropped.
        """
        nodes = self._nodes
        rest = self._rotation[1:]
        choosers = by_name(node.targets for node in nodes)
        taken = [self._entry]
        waiting = self._loop & ~(1 << self._entry)
        given = set(nodes[self._entry].inputs) - nodes[self._entry].defaults

        def obstacles(index: int) -> tuple[bool, bool, bool]:
            node = nodes[index]
            others = waiting & ~(1 << index)
            needed = set(node.inputs) - node.defaults - given - set(node.data_outputs)
            producers = (self._producers[name] for name in needed)
            return (
                any(each and not each & ~others for each in producers),
                not self._sources[index] & self._loop & ~waiting,
                bool(choosers[node.name] & others),
            )

        while rest:
            taken.append(index := min(rest, key=obstacles))
            rest.remove(index)
            waiting ^= 1 << index
        return self._listed(taken)

    def is_in_running_order(self, order: PassOrder) -> bool:
        """Return whether `order` runs the loop from its entrypoint, and can return there."""
        node = self._nodes[self._entry]
        loop = union(1 << order.index[name] for name in self._names)
        if loop & ~order.reached_from(1 << order.index[node.name]):
            return False
        for producers in order.producers.values():  # These must run as they are listed.
            if any(order.up[i] & producers & loop > 1 << i for i in members(producers & loop)):
                return False
        # With no route to the entrypoint, the way back is a target that rewrites what it reads.
        behind = union(order.targets(route)[1] for route in members(order.routes))
        ahead = union(order.targets(route)[0] for route in members(order.routes))
        rewriters = union(order.producers[name] for name in node.inputs) & loop & ~ahead
        return node.name in order.names(behind) or not behind & rewriters

    def node_before_entry(self, order: PassOrder) -> str | None:
        """Return a node of the loop that `order` runs before the entrypoint, if there is one."""
        earlier = order.names(order.up[order.index[self._nodes[self._entry].name]])
        return next((name for name in earlier if name in self._names), None)

    def _circle(self) -> int:
        """Return what the entrypoint depends on, less what does not depend on it in turn."""
        sources = self._sources
        upstream = found = 1 << self._entry
        while found := union(sources[index] for index in members(found)) & ~upstream:
            upstream |= found
        loop = found = 1 << self._entry
        while found := union(1 << i for i in members(upstream & ~loop) if sources[i] & found):
            loop |= found
        return loop

    def _listed(self, loop: Sequence[int]) -> list[NodeSpec]:
        """Return the listing with the loop's places filled in this order."""
        nodes = list(self._nodes)
        for place, index in zip(sorted(loop), loop, strict=True):
            nodes[place] = self._nodes[index]
        return nodes
