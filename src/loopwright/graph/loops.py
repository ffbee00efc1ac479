"""The ways from one pass to the next: targets behind a route, rewritten values, and counters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .order import Link, Order, members, union


class Loop(NamedTuple):
    """One way to start another pass.

    Either `route` chooses the one node in `heads`, or a branch of it runs `writer`, which
    rewrites `name`, and `heads` are the first readers of that.
    """

    route: int
    heads: int
    writer: int | None = None
    name: str = ""


def close_loops(order: Order) -> Order:
    """Return the final order, in which rewrites end their branch and counters join their loop."""
    order = _hold_back_rewrites(order)
    loops = find_loops(order)
    links = []
    for route, _, writer, name in loops:
        if writer is not None:
            branch, others = _branch(order, route, writer)
            links += [Link("unless", 1 << writer, i, name) for i in members(others & branch)]
    for counter, own in find_counters(order, loops).items():
        heads = union(loop.heads for loop in own)
        # Following the heads keeps a counter still until its loop begins. That cannot be done
        # when it feeds a head, a route can choose it, or the loop has another way in: then only
        # `scope` moves it.
        routes = union(1 << loop.route for loop in own)
        side_entry = order.sources(counter, "choice") or order.depending_on(heads, routes) != routes
        if not side_entry and not order.leading_to(heads) >> counter & 1:
            links.append(Link("count", heads, counter))
    for link in links:
        order.add(link)
    return order.sorted()


def find_loops(order: Order) -> list[Loop]:
    """Return every way in which a pass can start another."""
    routes = union(1 << index for index, node in enumerate(order.nodes) if node.targets)
    back = [
        Loop(route, 1 << target)
        for route in members(routes)
        for target in members(order.targets(route)[1])
    ]
    return back + list(_rewrites(order, routes, back))


def find_counters(order: Order, loops: Sequence[Loop]) -> dict[int, list[Loop]]:
    """Return the counters that their loops would not repeat anyway, each with those loops."""
    looping = union(1 << loop.route for loop in loops)
    routes = union(1 << index for index, node in enumerate(order.nodes) if node.targets)
    heads = union(loop.heads for loop in loops)
    repeated = order.reached_from(heads)
    counters = {}
    for index, node in enumerate(order.nodes if loops else ()):
        bit = 1 << index
        names = [
            name
            for name in node.inputs
            if order.producers[name] & ~order.up[index] == bit
            and (order.producers[name] == bit or order.readers[name] & routes)
        ]
        if not names:
            continue
        watching = looping & union(order.readers[name] for name in names)
        only_counts = watching and len(node.data_outputs) == 1 and not bit & heads
        if bit & repeated and not only_counts:
            continue  # It is part of some loop's work, and runs whenever that is done again.
        owners = _first(order, watching or looping & order.reached_from(bit))
        own = [loop for loop in loops if not owners or owners >> loop.route & 1]
        if any(not order.reached_from(loop.heads) & bit for loop in own):
            counters[index] = own
    return counters


def scope(order: Order, loop: Loop, loops: Sequence[Loop], counters: dict[int, list[Loop]]) -> int:
    """Return the nodes that have their turn again when `loop` starts a pass."""
    again = order.reached_from(loop.heads)
    body = again & order.leading_to(1 << loop.route)
    counting = union(
        1 << counter
        for counter, own in counters.items()
        if any(other == loop or (body >> other.route & 1 and other.heads & body) for other in own)
    )
    if not counting & ~again:
        return again
    # A counter brings its readers with it, except those that lead into a loop further out.
    outer = union(other.heads for other in loops) & order.leading_to(loop.heads) & ~again
    held = order.leading_to(order.reached_from(outer) & ~again)
    return again | counting | order.reached_from(counting) & ~held


def _rewrites(order: Order, routes: int, back: Sequence[Loop]) -> Iterator[Loop]:
    """Yield the branches that rewrite what their route depends on, and have no way back."""
    for writer, node in enumerate(order.nodes):
        for name in node.data_outputs if routes & order.up[writer] else ():
            readers = order.readers[name]
            if not readers & order.up[writer]:
                continue
            deciding = routes & order.up[writer] & order.reached_from(readers)
            innermost = deciding & ~union(order.up[route] for route in members(deciding))
            for route in members(innermost):
                branch, others = _branch(order, route, writer)
                if branch and not _goes_back(order, route, writer, branch, others, back):
                    after = order.reached_from(1 << route) & ~(1 << route)
                    yield Loop(route, _first(order, readers & ~after), writer, name)


def _branch(order: Order, route: int, writer: int) -> tuple[int, int]:
    """Return the branch of `route` that holds `writer`, and the route's other targets ahead."""
    ahead = order.targets(route)[0]
    own = ahead & order.leading_to(1 << writer)
    return order.reached_from(own), ahead & ~own


def _goes_back(
    order: Order, route: int, writer: int, branch: int, others: int, back: Sequence[Loop]
) -> bool:
    """Return whether a branch has a route of its own that takes the writer's value back."""
    inside = branch & ~order.reached_from(others)
    after = order.reached_from(1 << route) & ~(1 << route)
    loops = [loop for loop in back if branch >> loop.route & 1]
    # A loop within the branch counts, unless it is over before the writer runs.
    if any(loop.heads & inside and not order.up[writer] >> loop.route & 1 for loop in loops):
        return True
    # So does a route that goes back out of the branch, unless it belongs to another target.
    leaving = union(1 << loop.route for loop in loops if not loop.heads & after)
    return order.depending_on(others, leaving) != leaving


def _hold_back_rewrites(order: Order) -> Order:
    """Let a reader outside the branch see a rewritten value in the next pass, not in this one."""
    links = [list(own) for own in order.links]
    for route, _, writer, name in find_loops(order):
        if writer is None:
            continue
        after = order.reached_from(1 << route)
        for reader in members(order.readers[name] & order.reached_from(1 << writer)):
            reads = [link for link in links[reader] if link.kind == "read" and link.name == name]
            rest = [link for link in links[reader] if link not in reads]
            outside = any(link.sources & ~after for link in reads)
            if outside and not any(link.sources & after for link in rest):
                held = [link._replace(sources=link.sources & ~(1 << writer)) for link in reads]
                links[reader] = rest + held
    if links == order.links:
        return order
    return Order(order.nodes, (link for index in order.sequence() for link in links[index]))


def _first(order: Order, nodes: int) -> int:
    """Return those of `nodes` that come after none of the others."""
    return union(1 << index for index in members(nodes) if not order.up[index] & nodes)
