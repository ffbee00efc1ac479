"""When each node runs, and which nodes never run together.

Two nodes are *apart* if no pass runs both, as on two branches of a route. Trying every mix of
choices would take exponential time, so it is inherited instead: a node is apart from whatever
is apart from all of one of its needs. That may miss a pair, and never claims a false one.
"""

from __future__ import annotations

from .nodes import END
from .order import PassOrder, distinct, joined, members, union

NO_NODE = -1  # stands for END among the targets of a route


class Conditions:
    """The conditions under which the nodes of an order run.

    Each choice that a route can make gets a bit of its own, above the nodes' bits. A node runs
    when something in each set of its `needs` has run or been chosen, and nothing in its `unless`.
    `returning` has the nodes of the branches that end by sending a value round.
    """

    def __init__(self, order: PassOrder, returning: int = 0) -> None:
        self._order = order
        self._returning = returning
        size = len(order.nodes)
        self.choices: dict[tuple[int, int], int] = {}  # by route and target
        self.needs: list[tuple[int, ...]] = [()] * size
        self.unless = [order.sources(index, "unless") for index in range(size)]
        self._apart = _Pairs()
        self._ahead = {i: order.targets(i)[0] for i in members(order.routes)}
        self._short_cuts: list[list[int]] = [[] for _ in order.nodes]
        for index in order.sequence():
            self.needs[index] = needs = self._needs(index)
            self._apart.add(index, union(map(self.apart_from_all, needs)) | self.unless[index])
            if index in self._ahead:
                self._add_choices(index)

    def apart(self, item: int) -> int:
        """Return the nodes and choices that cannot happen in the same pass as `item`."""
        return self._apart.partners(item)

    def _needs(self, index: int) -> tuple[int, ...]:
        """Return the sets of nodes and choices, of each of which a node needs one."""
        order = self._order
        sources = order.sources(index, "read", "wait", "edge", "count")
        deps = order.deps[index]
        needs = [dep.sources for dep in deps if dep.kind in ("wait", "count")]
        if routes := order.sources(index, "choice"):
            chosen = union(self.choices[route, index] for route in members(routes))
            return (chosen | self._reaching(routes, sources), *needs)
        feeding: dict[str, int] = {}
        for dep in deps:
            if dep.kind in ("read", "carry"):
                feeding[dep.name] = joined(feeding.get(dep.name, 0), dep.sources)
                sources |= dep.sources
        reaching = sources if self._returning >> index & 1 else sources & ~self._returning
        for name in order.nodes[index].inputs:
            fed = feeding.get(name)
            if fed and name not in order.nodes[index].defaults:
                # Whoever needs a branch's value is part of that branch. But a node that the other
                # branch reaches too is due, so that the lack of the value is reported.
                needs.append(joined(fed, reaching & self.apart_from_all(fed)))
        needs += [sources & branch for branch in self._short_cuts[index]]
        return distinct(needs or ([sources] if sources else []))

    def _reaching(self, routes: int, sources: int) -> int:
        """Return the sources through which another branch of `routes` reaches their target."""
        order = self._order
        if not sources & order.reached_from(routes) & ~routes:
            return 0
        # A branch that passes one of these routes again leaves the decision to that route.
        targets = union(self._ahead[route] for route in members(routes))
        return sources & order.reached_from(targets & ~order.leading_to(routes))

    def _add_choices(self, route: int) -> None:
        """Give each choice of a route a bit, which is apart from the bits of the others."""
        order = self._order
        ahead = self._ahead[route]
        others = self.apart(route)
        targets = list(members(union(order.targets(route))))
        if END in order.nodes[route].targets:
            targets.append(NO_NODE)
        for target in targets:
            choice = len(order.nodes) + len(self.choices)
            self.choices[route, target] = 1 << choice
            self._apart.add(choice, others)
            others |= 1 << choice
        # Choosing a later target is a short cut past the nodes between the two.
        branches = order.reached_from(ahead)
        for index in members(branches & order.leading_to(ahead) & ~ahead):
            self._short_cuts[index].append(branches)

    def apart_from_all(self, items: int) -> int:
        """Return what is apart from each of `items`."""
        common = -1
        for item in members(items):
            if not (common := common & self.apart(item)):
                break
        return common


class _Pairs:
    """A symmetric relation, cheap to extend by an item that is paired with few others or most.

    Each target of a wide route is apart from nearly everything, so its column is kept inverted.
    """

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}
        self._items = self._inverted = 0

    def add(self, item: int, partners: int) -> None:
        bit = 1 << item
        marked = partners & self._items
        if marked.bit_count() * 2 > len(self._rows):
            self._inverted |= bit
            marked ^= self._items
        for other in members(marked):
            self._rows[other] ^= bit
        self._rows[item] = partners ^ self._inverted
        self._items |= bit

    def partners(self, item: int) -> int:
        return self._rows[item] ^ self._inverted
