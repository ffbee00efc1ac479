"""The order of nodes within a pass.

Throughout this package a set of nodes is an integer in which bit `i` stands for node `i`, so
that "has any of these run?" is one operation, however large the graph.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Literal, NamedTuple

from ..core.values.cached import cached_property

if TYPE_CHECKING:
    from .nodes import NodeSpec

Kind = Literal[
    "read",  # the target reads `name` from the sources
    "wait",  # the target waits for `name`
    "edge",  # an edge that only orders
    "choice",  # the target is ahead of the source, a route
    "count",  # the target is a counter of the loop that starts at the sources
    "unless",  # the target is not reached in a pass in which a source has sent a value round
    "after",  # the target is put off in a pass in which a source has asked for another pass
    "carry",  # the target can read `name` if a source has run, which carried it from the last pass
]


class Dependency(NamedTuple):
    """One reason why `target` runs after `sources`."""

    kind: Kind
    sources: int
    target: int
    name: str = ""


def members(nodes: int) -> Iterator[int]:
    """Yield the indexes in a set of nodes, lowest first."""
    while nodes:
        lowest = nodes & -nodes
        yield lowest.bit_length() - 1
        nodes ^= lowest


def union(sets: Iterable[int]) -> int:
    """Return the nodes that are in any of `sets`."""
    result = 0
    for nodes in sets:
        result |= nodes
    return result


def joined(first: int, second: int) -> int:
    """Return `first | second`, sharing the object if one is empty: a wide set takes kilobytes."""
    return first | second if first and second else first or second


def distinct(sets: Iterable[int]) -> tuple[int, ...]:
    """Return the sets in order, without repeats."""
    # Powers of two have only 61 hashes among them, so by themselves they would all collide.
    return tuple({(nodes.bit_length(), nodes): nodes for nodes in sets}.values())


def by_name(names: Iterable[Sequence[str]]) -> defaultdict[str, int]:
    """Turn each node's names into each name's nodes."""
    result: defaultdict[str, int] = defaultdict(int)
    for index, own in enumerate(names):
        bit = 1 << index if own else 0
        for name in own:
            result[name] = joined(result[name], bit)
    return result


class PassOrder:
    """A directed acyclic graph of nodes and their dependencies, with its transitive closure."""

    def __init__(self, nodes: Sequence[NodeSpec], deps: Iterable[Dependency] = ()) -> None:
        self.nodes = nodes
        self.index = {node.name: index for index, node in enumerate(nodes)}
        self.routes = union(1 << index for index, node in enumerate(nodes) if node.targets)
        self.after_loop = union(1 << i for i, node in enumerate(nodes) if node.after_loop)
        self.every_pass = union(1 << i for i, node in enumerate(nodes) if node.after_loop is False)
        self.deps: list[list[Dependency]] = [[] for _ in nodes]  # by target
        self._reads: list[dict[str, int]] = [{} for _ in nodes]  # the sources of each name
        self.up = [0] * len(nodes)  # everything that each node comes after
        self._followed = 0  # the nodes that something comes after
        self._down: list[int] = []
        for dep in deps:
            self.add(dep)

    # Not for an order that is only tried out: these grow with the square of the nodes.
    @cached_property
    def producers(self) -> defaultdict[str, int]:
        return by_name(node.data_outputs for node in self.nodes)

    @cached_property
    def readers(self) -> defaultdict[str, int]:
        return by_name(node.inputs for node in self.nodes)

    def add(self, dep: Dependency) -> int:
        """Add a dependency, without the sources that would close a circle. Return those."""
        up = self.up
        bit = 1 << dep.target
        # Most nodes are added before anything follows them, and then no circle is possible.
        followed = bit & self._followed
        refused = bit & dep.sources
        if followed and self.leading_to(dep.sources) & bit:
            refused |= union(1 << source for source in members(dep.sources) if up[source] & bit)
        if sources := dep.sources & ~refused if refused else dep.sources:
            self.deps[dep.target].append(dep._replace(sources=sources))
            if dep.kind == "read":
                reads = self._reads[dep.target]
                reads[dep.name] = joined(reads.get(dep.name, 0), sources)
            earlier = self.leading_to(sources) & ~up[dep.target]
            up[dep.target] |= earlier
            if followed and earlier:
                up[:] = [before | earlier if before & bit else before for before in up]
            self._followed |= sources
            self._down = []
        return refused

    def leading_to(self, nodes: int) -> int:
        """Return `nodes` and everything that they come after."""
        found = 0
        while rest := nodes & ~found:
            last = rest.bit_length() - 1
            found |= self.up[last] | 1 << last
        return found

    def following(self, index: int) -> int:
        """Return everything that comes after a node."""
        if not self._down:
            self._down = down = [0] * len(self.nodes)
            for each in reversed(self.sequence()):
                reached = down[each] | 1 << each
                for source in self._nearest(each):
                    down[source] = joined(down[source], reached)
        return self._down[index]

    def reached_from(self, nodes: int) -> int:
        """Return `nodes` and everything that comes after them."""
        found = 0
        while rest := nodes & ~found:
            first = rest & -rest
            found |= first | self.following(first.bit_length() - 1)
        return found

    def depending_on(self, nodes: int, among: int) -> int:
        """Return the members of `among` that cannot run unless one of `nodes` does."""
        later = members(self.reached_from(nodes) & ~nodes & self.leading_to(among))
        for index in sorted(later, key=lambda index: self.up[index].bit_count()):
            needs: defaultdict[tuple[str, str], int] = defaultdict(int)
            for kind, sources, _, name in self.deps[index]:
                if kind not in ("unless", "after"):
                    needs["any", ""] |= sources
                if kind in ("wait", "choice") or (
                    kind == "read" and name not in self.nodes[index].defaults
                ):
                    needs[kind, name] |= sources
            if any(not sources & ~nodes for sources in needs.values()):
                nodes |= 1 << index
        return nodes & among

    def sources(self, target: int, *kinds: Kind) -> int:
        """Return the sources of a node's dependencies of these kinds."""
        return union(dep.sources for dep in self.deps[target] if dep.kind in kinds)

    def feeders(self, reader: int, name: str) -> int:
        """Return the nodes whose value of `name`, in the same pass, `reader` gets."""
        return self._reads[reader].get(name) or self.producers[name] & self.up[reader]

    def carried(self, reader: int) -> list[str]:
        """Return the names that a node reads from the previous pass."""
        names = self.nodes[reader].inputs
        return [name for name in names if self.producers[name] and not self.feeders(reader, name)]

    def all_carried(self) -> set[str]:
        """Return the names that any node carries: the state that is meant to outlast a pass."""
        return {name for index in range(len(self.nodes)) for name in self.carried(index)}

    def first(self, nodes: int) -> int:
        """Return those of `nodes` that come after none of the others."""
        return union(1 << index for index in members(nodes) if not self.up[index] & nodes)

    def without(self, *kinds: Kind) -> PassOrder:
        """Return a copy that lacks the dependencies of these kinds."""
        deps = (dep for index in self.sequence() for dep in self.deps[index])
        return PassOrder(self.nodes, (dep for dep in deps if dep.kind not in kinds))

    def targets(self, route: int) -> tuple[int, int]:
        """Return the targets that are ahead of a route, and those that are behind it."""
        names = self.nodes[route].targets
        targets = [self.index[name] for name in names if name in self.index]
        ahead = union(1 << target for target in targets if self.up[target] >> route & 1)
        return ahead, union(1 << target for target in targets) & ~ahead

    def sequence(self) -> list[int]:
        """Return every node, each after its sources and otherwise as listed."""
        followers: list[list[int]] = [[] for _ in self.nodes]
        unmet = [0] * len(self.nodes)
        for index in range(len(self.nodes)):
            for source in self._nearest(index):
                followers[source].append(index)
                unmet[index] += 1
        ready = [index for index, count in enumerate(unmet) if not count]
        result = []
        while ready:
            result.append(index := heappop(ready))
            for follower in followers[index]:
                unmet[follower] -= 1
                if not unmet[follower]:
                    heappush(ready, follower)
        return result

    def sorted(self) -> PassOrder:
        """Return this order with its nodes numbered in `sequence`."""
        sequence = self.sequence()
        if sequence == sorted(sequence):
            return self
        rank = {old: new for new, old in enumerate(sequence)}
        deps = (
            Dependency(
                kind, union(1 << rank[source] for source in members(sources)), rank[old], name
            )
            for old in sequence
            for kind, sources, _, name in self.deps[old]
        )
        return PassOrder([self.nodes[old] for old in sequence], deps)

    def names(self, nodes: int) -> list[str]:
        """Return the names of a set of nodes."""
        return [self.nodes[index].name for index in members(nodes)]

    def _nearest(self, index: int) -> Iterator[int]:
        """Yield a node's direct sources, leaving out those that come before a yielded one."""
        rest = union(dep.sources for dep in self.deps[index])
        while rest:
            yield (last := rest.bit_length() - 1)
            rest &= ~(self.up[last] | 1 << last)
