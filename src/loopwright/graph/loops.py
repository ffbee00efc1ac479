"""The ways from one pass to the next: targets behind a route, rewritten values, and counters.

The invariant is that only a route's choice starts a pass, so a graph with no route always ends.
Starting one whenever a value changes would be simpler, but a loop whose draft came out the same
twice would then end as if it had been approved.

A route names a target behind it, which is easy. The work here is for the *rewrite*: in
`judge, decide, revise` nothing names `judge`, and yet what `revise` writes has to be judged.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .listing import Listing
from .nodes import END
from .order import Dependency, PassOrder, members, union


class Loop(NamedTuple):
    """One way to start another pass.

    Either `route` chooses the one node in `heads`, or it chooses one of `targets`, whose branch
    runs `writer`, which rewrites `name`, and `heads` are the first readers of that.
    """

    route: int
    heads: int
    writer: int | None = None
    name: str = ""
    targets: int = 0

    @property
    def decider(self) -> int:
        """The node that asks for the next pass when it has run."""
        return self.route if self.writer is None else self.writer

    def body(self, order: PassOrder) -> int:
        """Return the nodes on the way from the heads to the decider."""
        return order.reached_from(self.heads) & order.leading_to(1 << self.decider)


def find_loops(order: PassOrder, listing: Listing) -> list[Loop]:
    """Return every way in which a pass can start another."""
    back = [
        Loop(route, 1 << target)
        for route in members(order.routes)
        for target in members(order.targets(route)[1])
    ]
    return back + list(_rewrites(order, back, listing))


def returning_branches(order: PassOrder, loops: Sequence[Loop]) -> int:
    """Return the nodes of the branches that end by sending a value round."""
    return union(
        order.reached_from(loop.targets) & order.leading_to(1 << loop.writer)
        for loop in loops
        if loop.writer is not None
    )


def branch_ends(order: PassOrder, loops: Sequence[Loop]) -> Iterator[Dependency]:
    """Yield the dependencies that keep a branch which goes round from reaching another target."""
    for route, _, writer, name, targets in loops:
        if writer is not None:
            others = order.targets(route)[0] & ~order.leading_to(1 << writer)
            for index in members(others & order.reached_from(targets)):
                yield Dependency("unless", 1 << writer, index, name)


def counter_starts(order: PassOrder, loops: Sequence[Loop]) -> Iterator[Dependency]:
    """Yield the dependencies that keep each counter still until its loop begins."""
    for counter, own in find_counters(order, loops).items():
        routes = union(1 << loop.route for loop in own)
        routes = order.first(routes & order.reached_from(1 << counter)) or routes
        heads = union(loop.heads for loop in own if routes >> loop.route & 1)
        # A counter cannot follow the heads when it feeds one, a route can choose it, or the loop
        # has another way in: then only `scope` moves it.
        side_entry = order.sources(counter, "choice") or order.depending_on(heads, routes) != routes
        if not side_entry and not order.leading_to(heads) >> counter & 1:
            yield Dependency("count", heads, counter)


def find_counters(order: PassOrder, loops: Sequence[Loop]) -> dict[int, list[Loop]]:
    """Return the counters that their loops would not repeat anyway, each with those loops.

    A counter, such as `tally(tries) -> tries`, reads nothing that a loop changes. So no pass would
    repeat it, and a cap that reads it would never be reached.
    """
    looping = union(1 << loop.route for loop in loops)
    heads = union(loop.heads for loop in loops)
    repeated = order.reached_from(heads)
    counters = {}
    for index, node in enumerate(order.nodes if loops else ()):
        bit = 1 << index
        # The values of which it is the last producer, and either the only one or read by a route.
        names = [
            name
            for name in node.inputs
            if order.producers[name] & ~order.up[index] == bit
            and (order.producers[name] == bit or order.readers[name] & order.routes)
        ]
        if not names:
            continue
        watching = looping & union(order.readers[name] for name in names)
        only_counts = watching and len(node.data_outputs) == 1 and not bit & heads
        if bit & repeated and not only_counts:
            continue  # It is part of some loop's work, and runs whenever that is done again.
        owners = order.first(watching or looping & order.reached_from(bit))
        if len(names) == len(node.inputs):
            owners |= watching  # It does nothing but count, so each route that reads it may.
        own = [loop for loop in loops if not owners or owners >> loop.route & 1]
        before = any(order.leading_to(loop.heads) & bit for loop in own)
        if before and not watching and len(node.defaults) < len(node.inputs):
            continue  # It prepares a value for the loop, as `clean(text) -> text` does.
        if any(not order.reached_from(loop.heads) & bit for loop in own):
            counters[index] = own
    return counters


def scope(
    order: PassOrder, loop: Loop, loops: Sequence[Loop], counters: dict[int, list[Loop]]
) -> int:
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
    left_out = order.leading_to(order.reached_from(outer) & ~again)
    return again | counting | order.reached_from(counting) & ~left_out


def _rewrites(order: PassOrder, back: Sequence[Loop], listing: Listing) -> Iterator[Loop]:
    """Yield the branches that rewrite what their route depends on, and have no way back."""
    for writer, node in enumerate(order.nodes):
        earlier = order.up[writer]
        for name in node.data_outputs if order.routes & earlier else ():
            readers = order.readers[name]
            if not readers & earlier:
                continue
            deciding = order.routes & earlier & order.reached_from(readers)
            for route in members(deciding):
                after = order.following(route)
                # A branch that passes a later one of these routes leaves the matter to that.
                targets = order.targets(route)[0] & (earlier | 1 << writer)
                targets &= ~order.leading_to(deciding & after)
                # What runs after the loop neither sends a value round nor takes one back.
                ended = order.reached_from(order.after_loop & after)
                if not targets or ended >> writer & 1:
                    continue
                heads = _edge_targets(order, listing, writer, name, earlier & ~after)
                if not heads and not listing.ordered_by_edges(name):
                    heads = readers & ~after
                loop = Loop(route, order.first(heads), writer, name, targets)
                within = [each for each in back if not each.heads & ended]
                if heads and not _has_own_route_back(order, loop, writer, within):
                    yield loop


def _edge_targets(order: PassOrder, listing: Listing, writer: int, name: str, among: int) -> int:
    """Return the nodes `among` which explicit edges lead back to once `writer` has run."""
    later = order.reached_from(1 << writer)
    certain = later & ~order.reached_from(later & order.routes)
    carrying = leading = 0
    for edge in listing.edges or ():
        source = order.index[edge.source]
        target = among & 1 << order.index[edge.target]
        if source == writer and name in edge.names:
            carrying |= target
        elif certain >> source & 1 and listing.ordered_by_edges(name):
            leading |= target
    return carrying or leading


def _has_own_route_back(order: PassOrder, rewrite: Loop, writer: int, back: Sequence[Loop]) -> bool:
    """Return whether a branch has a route of its own that takes the writer's value back.

    That route then decides, and may say END, so the rewrite must not go round by itself. But
    not every route after the writer is the branch's own: it may close a loop that follows or
    encloses this one, and be reached only because the way out reads the rewritten value too.
    """
    branch = order.reached_from(rewrite.targets)
    others = order.targets(rewrite.route)[0] & ~rewrite.targets
    after_branch = order.reached_from(others & ~order.up[writer])
    loops = [loop for loop in back if branch >> loop.route & 1]

    # With `decide => revise | END`, the way out is whatever reads the draft after `revise`. So a
    # loop that begins at such a reader follows this one, and one that passes it encloses this one.
    is_revision = order.readers[rewrite.name] >> writer & 1
    if is_revision and END in order.nodes[rewrite.route].targets:
        readers = order.readers[rewrite.name] & order.following(writer)
        after_branch |= order.reached_from(readers)
        exits = union(1 << i for i in members(readers) if order.feeders(i, rewrite.name) & ~branch)
        before = order.leading_to(rewrite.heads) & ~rewrite.heads
        beyond = order.reached_from(exits)
        loops = [loop for loop in loops if not (loop.heads & before and beyond >> loop.route & 1)]

    # A loop within the branch takes the value back, as `compose, critic, judge` does after a
    # cache's short cut. But its route has to run after the writer, and on the new value. With
    # `retrieve, decide => rewrite | generate`, a check of `generate` would get the old documents.
    stale = order.reached_from(rewrite.heads) & order.up[rewrite.route]
    misled = union(1 << i for i in members(others & branch) if order.sources(i, "read") & stale)
    unfit = order.up[writer] | order.reached_from(misled)
    unfit |= order.depending_on(others & ~branch, union(1 << loop.route for loop in loops))
    if any(loop.heads & branch & ~after_branch and not unfit >> loop.route & 1 for loop in loops):
        return True

    # So does a route that goes back out of the branch, unless it belongs to another target.
    leaving = union(1 << loop.route for loop in loops if not loop.heads & branch)
    return order.depending_on(others, leaving) != leaving


def defer_rewrites(order: PassOrder, listing: Listing) -> PassOrder:
    """Let a reader outside the branch see a rewritten value in the next pass, not in this one.

    The next pass repeats every reader, so one that also read the rewrite at once would get each
    value twice, and the first one never.
    """
    deps = [list(own) for own in order.deps]
    loops = find_loops(order, listing)
    back = [loop for loop in loops if loop.writer is None]
    for route, _, writer, name, targets in loops:
        if writer is None:
            continue
        after = order.reached_from(1 << route)
        later = order.reached_from(1 << writer)
        # A route further on that chooses the same branch comes before it too, and not after.
        sharing = union(1 << loop.route for loop in back if loop.heads & targets) & later
        for reader in members(later & (order.readers[name] | order.leading_to(sharing))):
            own = deps[reader]
            reads = [dep for dep in own if dep.kind == "read" and dep.name == name]
            if order.leading_to(sharing) >> reader & 1:
                reads = [dep for dep in own if dep.kind == "read"]
            elif not any(dep.sources & ~after for dep in reads) or any(
                dep.sources & after for dep in own if dep not in reads
            ):
                continue  # It has no other source of the value, or is part of the branch.
            without_writer = (dep._replace(sources=dep.sources & ~(1 << writer)) for dep in reads)
            deps[reader] = [*(dep for dep in own if dep not in reads), *without_writer]
    if deps == order.deps:
        return order
    # A target that was behind its route only through a dependency that has gone is now ahead.
    choices = [Dependency("choice", 1 << loop.route, loop.heads.bit_length() - 1) for loop in back]
    return PassOrder(order.nodes, [dep for i in order.sequence() for dep in deps[i]] + choices)
