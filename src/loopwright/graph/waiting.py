"""Which nodes wait for a loop to end.

A pass repeats everything that depends on the node where it starts, so a node that reads a loop's
values would see each unfinished one. An `after` dependency prevents that: the node follows the
point where the loop decides to go round, and gives up its turn in a pass in which the loop does.

The invariant is that a node which waits sees only a loop's final values, and is still there for
every loop that needs it. Making all readers wait would break the second half: a reader may feed
the loop's next pass, as a counter does. So only `after_loop` nodes and later loops wait, and any
other reader that is not plainly part of the loop is refused until it says when it runs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..core.values.cached import cached_property
from .conditions import Conditions
from .errors import GraphConfigError
from .loops import Loop, find_counters, returning_branches, scope
from .order import Dependency, PassOrder, members, union


def excluded_by(loop: Loop, conditions: Conditions) -> int:
    """Return the nodes that cannot run in a pass in which `loop` goes round."""
    if loop.writer is not None:
        return conditions.apart(loop.writer)
    choice = conditions.choices[loop.route, loop.heads.bit_length() - 1]
    return conditions.apart(choice.bit_length() - 1)


class Waiting:
    """Works out the `after` dependencies of an order that has none yet."""

    def __init__(self, order: PassOrder, loops: Sequence[Loop]) -> None:
        self._order = order
        self._loops = loops
        counters = find_counters(order, loops)
        self._scopes = {loop: scope(order, loop, loops, counters) for loop in loops}
        self._bodies = {loop: loop.body(order) for loop in loops}

    def dependencies(self) -> Iterator[Dependency]:
        """Yield the dependencies of `after_loop` nodes, and of loops that follow other loops."""
        for index in members(self._order.after_loop):
            for loop in self._awaited_by(index):
                if not excluded_by(loop, self._conditions) >> index & 1:
                    yield from self._wait(loop, index)
        for loop in self._loops:
            for index in members(self._later_loops(loop)):
                yield from self._wait(loop, index)

    def undeclared_readers(self) -> int:
        """Return the nodes that would act on a loop's unfinished values without having said so."""
        order = self._order
        counters = union(
            1 << index
            for index, node in enumerate(order.nodes)
            if set(order.carried(index)) & set(node.data_outputs)
        )
        # These are plainly meant for every pass, or follow a node that says when it runs.
        declared = union(self._bodies.values()) | order.leading_to(counters)
        declared |= order.reached_from(order.after_loop | order.every_pass)
        targets = union(order.targets(route)[0] for route in members(order.routes))
        readers = 0
        for loop in self._loops:
            if exposed := self._exposed(loop) & ~declared:
                body, _ = self._split(loop)
                exposed &= ~body & ~order.reached_from(self._later_loops(loop))
                # A route beside the loop's own chooses without knowing whether the loop goes on.
                in_line = order.leading_to(1 << loop.decider) | order.following(loop.route)
                beside = members(body & order.routes & ~in_line)
                chosen = targets & ~body & order.reached_from(body & order.routes)
                chosen &= ~union(order.targets(route)[0] for route in beside)
                readers |= exposed & ~order.depending_on(chosen, exposed)
        return order.first(readers)

    @cached_property
    def _conditions(self) -> Conditions:
        return Conditions(self._order, returning_branches(self._order, self._loops))

    def _exposed(self, loop: Loop) -> int:
        """Return the nodes outside a loop's body that can run on its unfinished values."""
        outside = self._scopes[loop] & ~self._order.leading_to(1 << loop.decider)
        return outside and outside & ~excluded_by(loop, self._conditions)

    def _awaited_by(self, index: int) -> list[Loop]:
        """Return the loops that repeat an `after_loop` node or, if there are none, all loops."""
        order = self._order
        loops = [loop for loop in self._loops if self._scopes[loop] >> index & 1] or self._loops
        fed = order.reached_from(1 << index)
        deciders = union(1 << loop.decider for loop in loops) & ~fed
        if loops and not deciders:
            raise GraphConfigError(
                f"Node {order.nodes[index].name!r} has after_loop=True, but the loop of route "
                f"{order.nodes[loops[0].route].name!r} cannot go on without it. Remove "
                "after_loop, or put it on a node that only reads the loop's values."
            )
        # A loop that repeats one of these deciders would repeat the node too.
        return [
            loop
            for loop in self._loops
            if self._scopes[loop] & deciders and not fed >> loop.decider & 1
        ]

    def _later_loops(self, loop: Loop) -> int:
        """Return the nodes at which other loops have to wait for `loop`."""
        order = self._order
        if not (exposed := self._exposed(loop) & order.reached_from(loop.heads)):
            return 0
        body, others = self._split(loop)
        waiting = 0
        for other in others:
            nodes = self._bodies[other] & exposed & ~body
            # On a head that rewrites its loop's value, `after_loop=False` speaks of that loop.
            eager = nodes & order.every_pass & ~(other.heads & order.producers[other.name])
            if nodes & (other.heads | 1 << other.route) and not eager:
                waiting |= nodes
        return order.first(waiting)

    def _split(self, loop: Loop) -> tuple[int, list[Loop]]:
        """Return the nodes that feed a loop's next pass, and the loops after or around it."""
        order = self._order
        again = order.reached_from(loop.heads)
        body = self._bodies[loop]
        others = [other for other in self._loops if again >> other.route & 1]
        # A route that goes back into the body is another way round the same loop.
        while same := [other for other in others if other.heads & body]:
            body |= again & union(self._bodies[other] for other in same)
            others = [other for other in others if other not in same]
        # So is whatever produces a value that the body carries into its next pass.
        theirs = union(self._bodies[other] for other in others)
        decided = order.reached_from(union(1 << other.route for other in others))
        own = found = body
        while found:
            feeding = 0
            for index in members(found):
                for name in order.nodes[index].inputs:
                    if not order.feeders(index, name) & again:
                        # Two loops may work on one name in turn, each on its own value.
                        producers = order.producers[name]
                        feeding |= producers & ~theirs if producers & own else producers
            found = order.leading_to(feeding & again & ~decided) & again & ~body
            body |= found
        return body, others

    def _wait(self, loop: Loop, index: int) -> Iterator[Dependency]:
        """Yield what makes a node wait for a loop, and for the loops within that."""
        order = self._order
        following = order.reached_from(1 << index)
        within = (each for each in self._loops if each.heads & self._bodies[loop])
        deciders = union(1 << each.decider for each in (loop, *within))
        yield Dependency("after", deciders & ~following, index)
        # A value that the loop carries is there even if its last pass skips the producer.
        for carrier in members(self._bodies[loop]):
            for name in order.carried(carrier):
                for reader in members(order.readers[name] & following):
                    feeders = order.feeders(reader, name)
                    if feeders and not feeders & following and order.up[reader] >> carrier & 1:
                        yield Dependency("carry", 1 << carrier, reader, name)
