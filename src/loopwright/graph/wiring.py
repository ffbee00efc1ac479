"""From names, edges and targets to the order of a pass.

Every link that the nodes ask for is added unless it would close a circle. A value whose link is
refused is carried from pass to pass, and a target whose link is refused is behind its route. So
the only question is which links go first, and `_connect` answers it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .errors import GraphConfigError
from .guards import Guards
from .nodes import AnyNode
from .order import Link, Order, by_name, members, union


class Edge(NamedTuple):
    """An explicit edge between two named nodes, and the values that it carries."""

    source: str
    target: str
    names: tuple[str, ...]


@dataclass(frozen=True)
class Listing:
    """A graph as its author wrote it, with every name checked."""

    nodes: Sequence[AnyNode]
    shared: Collection[str]
    edges: Sequence[Edge] | None
    entrypoint: str | None


def wire(listing: Listing) -> Order:
    """Return the order of a pass. Raises `GraphConfigError` if there can be none."""
    listing = _entrypoint_first(listing)
    nodes = listing.nodes
    apart = [0] * len(nodes)
    contested = any(made.bit_count() > 1 for made in by_name(n.outputs for n in nodes).values())
    if contested and any(node.targets for node in nodes):
        # Which producers are alternatives depends on the wiring, so a rough one comes first. It
        # leaves out what a node reads in order to rewrite it, which would chain the alternatives.
        rough = [
            link
            for link in _wanted(listing, apart)
            if link.kind != "read" or link.name not in nodes[link.target].data_outputs
        ]
        apart = list(map(Guards(_connect(listing, rough)).apart, range(len(nodes))))
    wanted = list(_wanted(listing, apart))
    order = _connect(listing, wanted)
    _check_waits(order, wanted)
    return order


def _wanted(listing: Listing, apart: Sequence[int]) -> Iterator[Link]:
    """Yield every link that the listing asks for. `apart` has each node's alternatives."""
    nodes = listing.nodes
    index = {node.name: position for position, node in enumerate(nodes)}
    producers = by_name(node.data_outputs for node in nodes)
    emitters = by_name(node.emit for node in nodes)
    by_hand = listing.edges is not None and not listing.shared

    def nearest(reader: int, name: str) -> int:
        others = producers[name] & ~(1 << reader)
        if name in nodes[reader].data_outputs:
            others &= ~apart[reader]
        before = others & (1 << reader) - 1
        if before in (0, others):
            return others
        return before | others & union(apart[producer] for producer in members(before))

    for position, node in enumerate(nodes):
        for name in node.wait_for:
            yield Link("wait", emitters[name] or nearest(position, name), position, name)
        for name in () if by_hand else node.inputs:
            if name not in listing.shared and (sources := nearest(position, name)):
                yield Link("read", sources, position, name)
        for target in node.targets:
            if target in index:
                yield Link("choice", 1 << position, index[target])

    fed: defaultdict[tuple[int, str], int] = defaultdict(int)
    for source, target, names in listing.edges or ():
        if by_hand and names:
            for name in names:
                fed[index[target], name] |= 1 << index[source]
        elif target not in nodes[index[source]].targets:
            carried = next((name for name in names if name in listing.shared), "")
            yield Link("edge", 1 << index[source], index[target], carried)
    for (reader, name), sources in fed.items():
        yield Link("read", sources, reader, name)


def _connect(listing: Listing, wanted: Sequence[Link]) -> Order:
    """Add links from the firmest to the weakest, so that a loop begins where it is listed."""
    nodes = listing.nodes
    waits: list[Link] = []
    onward: list[Link] = []
    backward: list[Link] = []
    choices: list[Link] = []
    returns: list[Link] = []
    for link in wanted:
        if link.kind == "wait":
            waits.append(link)
            continue
        before = link.sources & (1 << link.target) - 1
        ahead, behind = (choices, returns) if link.kind == "choice" else (onward, backward)
        if before:
            ahead.append(link._replace(sources=before))
        if after := link.sources ^ before:
            behind.append(link._replace(sources=after))
    # The last link added to a circle is the one refused: let that be the first listed node's.
    for links in (backward, returns):
        links.sort(key=lambda link: -link.target)

    # A value that has a start anyway does not pull its producer in front of a route that is
    # listed first. This keeps `judge, decide, revise` from beginning with a revision.
    trial = Order(nodes, waits + onward if backward else ())
    started = {link.name for link in backward if trial.add(link)}
    started.update(name for node in nodes for name in node.inputs if name in node.data_outputs)
    started.update(listing.shared)
    fed = {(link.target, link.name) for link in onward}
    firm: list[Link] = []
    weak: list[Link] = []
    for link in backward:
        reader = nodes[link.target]
        has_start = bool(link.name) and (
            link.name in started or link.name in reader.defaults or (link.target, link.name) in fed
        )
        (weak if has_start or reader.name == listing.entrypoint else firm).append(link)
    return Order(nodes, waits + onward + firm + choices + weak + returns)


def _entrypoint_first(listing: Listing) -> Listing:
    """Turn the listing of the entrypoint's loop until the entrypoint leads it."""
    if listing.entrypoint is None:
        return listing
    nodes = list(listing.nodes)
    entry = [node.name for node in nodes].index(listing.entrypoint)
    sources = [0] * len(nodes)
    for link in _wanted(listing, [0] * len(nodes)):
        sources[link.target] |= link.sources
    upstream = found = 1 << entry
    while found := union(sources[index] for index in members(found)) & ~upstream:
        upstream |= found
    loop = found = 1 << entry
    while found := union(1 << i for i in members(upstream & ~loop) if sources[i] & found):
        loop |= found
    if loop == 1 << entry and (earlier := sources[entry] & ~loop):
        first = nodes[next(members(earlier))].name
        raise GraphConfigError(
            f"entrypoint={listing.entrypoint!r} is in no loop, and it has to run after {first!r}. "
            "Name the node where a loop begins, add the edges that close its loop, or leave "
            "entrypoint out."
        )
    places = list(members(loop))
    turn = places.index(entry)
    for place, index in zip(places, places[turn:] + places[:turn], strict=True):
        nodes[place] = listing.nodes[index]
    return replace(listing, nodes=nodes)


def _check_waits(order: Order, wanted: Sequence[Link]) -> None:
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
