"""Graphs that could be planned, but perhaps not as their authors meant.

Each of these would run, and end as completed with a wrong result. The planner cannot tell which
of two things is meant, so it refuses, and the error has a spelling for each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

from .conditions import Conditions
from .errors import GraphConfigError
from .listing import Listing
from .loops import Loop, returning_branches
from .nodes import END
from .order import PassOrder, members, union
from .waiting import excluded_by


def refuse_mistakes(
    listing: Listing,
    order: PassOrder,
    plain: PassOrder,
    loops: Sequence[Loop],
    conditions: Conditions,
    undeclared: Sequence[str],
) -> None:
    """Raise `GraphConfigError` for the first mistake. `plain` is `order` without the waits."""
    # A cause comes before its symptoms: a mistyped name also leaves a node that feeds nothing.
    mistakes = chain(
        _concurrent_producers(order, conditions),
        _mistyped_outputs(plain, loops, listing),
        _circles_without_route(order, loops, listing),
        _loops_without_exit(plain, loops),
        _unjudged_revisions(plain, loops),
        _repeated_preparations(plain, loops, listing),
        map(_undeclared_reader, undeclared),
        _stale_values(plain, loops, conditions, listing),
    )
    for message in mistakes:
        raise GraphConfigError(message)


def _concurrent_producers(order: PassOrder, conditions: Conditions) -> Iterator[str]:
    for name, producers in order.producers.items():
        if producers.bit_count() < 2:
            continue
        for index in members(producers):
            listed_before = producers & (1 << index) - 1
            if rivals := listed_before & ~order.up[index] & ~conditions.apart(index):
                yield (
                    f"Nodes {order.names(rivals)[0]!r} and {order.nodes[index].name!r} both "
                    f"produce {name!r} and could run at once. Rename one output, put them on "
                    "different branches of a route, or order them with emit and wait_for, or "
                    "with an edge."
                )


def _mistyped_outputs(order: PassOrder, loops: Sequence[Loop], listing: Listing) -> Iterator[str]:
    """Find an output that nothing reads, where a name very like it would close a loop."""
    repeated = order.reached_from(union(loop.heads for loop in loops))
    deciders = union(1 << loop.decider for loop in loops)
    suspects = order.reached_from(order.routes) | repeated
    unread = [
        (index, name)
        for index in members(suspects & ~order.reached_from(order.after_loop))
        for name in order.nodes[index].data_outputs
        if not order.readers[name] and name != listing.output
    ]
    if not unread:
        return
    parameters = defaultdict(set)
    for name in {name for node in order.nodes for name in node.inputs}:
        for spelling in _spellings(name):
            parameters[spelling].add(name)
    for index, name in unread:
        node = order.nodes[index]
        alike = {meant for spelling in _spellings(name) for meant in parameters[spelling]}
        for meant in sorted(alike.difference(node.data_outputs)):
            readers = 0
            # A revision that nothing judges: its branch ends, and the route never decides again.
            if not order.reached_from(1 << index) & deciders:
                readers = order.readers[meant] & order.leading_to(order.routes & order.up[index])
            # Feedback that never arrives: the parameter has its default in every pass.
            if not readers and repeated >> index & 1 and not order.producers[meant]:
                others = members(order.readers[meant] & repeated & ~(1 << index))
                readers = union(1 << i for i in others if meant in order.nodes[i].defaults)
            if readers:
                yield (
                    f"Node {node.name!r} produces {name!r}, which nothing reads, while "
                    f"{order.names(readers)[0]!r} reads {meant!r}. If they are one value, name "
                    f"that output {meant!r}. If not, give it a name less like that."
                )


def _spellings(name: str) -> set[str]:
    """Return forms of a name, of which it shares one with any name that is a typo away.

    Those lack a letter of a long word. So `draft2`, `draft_fr` and `new_draft` are not `draft`.
    """
    words = name.lower().split("_")
    forms = {"".join(words)}
    for place, word in enumerate(words):
        if len(word) >= 5 and word.isalpha():
            for cut in range(len(word)):
                shorter = word[:cut] + word[cut + 1 :]
                forms.add("".join([*words[:place], shorter, *words[place + 1 :]]))
    return forms


def _circles_without_route(
    order: PassOrder, loops: Sequence[Loop], listing: Listing
) -> Iterator[str]:
    """Find a value or an edge that leads back between two nodes which no loop repeats."""
    repeated = order.reached_from(union(loop.heads for loop in loops))
    ways_back = [
        (1 << order.index[edge.source], order.index[edge.target], "remove the edge that goes back")
        for edge in listing.edges or ()
    ]
    for index, node in enumerate(order.nodes):
        # A node that rewrites a name only takes its turn in a chain of such nodes.
        for name in set(order.carried(index)).difference(node.data_outputs):
            if name not in listing.shared and not listing.ordered_by_edges(name):
                ways_back.append((order.producers[name], index, f"write shared=[{name!r}]"))
    for sources, target, fix in sorted(ways_back):
        later = sources & order.following(target)
        if later and not (later | 1 << target) & repeated:
            first = order.nodes[target].name
            yield (
                f"Nodes {first!r} and {order.names(later)[-1]!r} are in a circle that no route "
                f"goes round. To loop, add a route with targets=[{first!r}, END]. To run each "
                f"once, {fix}."
            )


def _loops_without_exit(order: PassOrder, loops: Sequence[Loop]) -> Iterator[str]:
    """Find a loop's only route, if its way out rewrites the value too, and so goes round."""
    rewrites = defaultdict(list)
    for loop in loops:
        if loop.writer is not None:
            rewrites[loop.route].append(loop)
    for route, own in rewrites.items():
        node = order.nodes[route]
        ahead, _ = order.targets(route)
        if END in node.targets or ahead.bit_count() < 2:
            continue
        routes = order.routes & union(loop.body(order) for loop in own)
        if routes == 1 << route and ahead == union(loop.targets for loop in own):
            yield (
                f"Route {node.name!r} has no way out: each of its branches rewrites "
                f"{own[0].name!r}, which sends that round again. Give after_loop=True to the node "
                "whose rewrite is the last, or add END to the targets."
            )


def _unjudged_revisions(order: PassOrder, loops: Sequence[Loop]) -> Iterator[str]:
    """Find a revision that two routes share, but which flows past the first one unjudged."""
    writers = union(1 << loop.writer for loop in loops if loop.writer is not None)
    for loop in loops:
        if loop.writer is not None or loop.heads & writers:
            continue
        reviser = loop.heads.bit_length() - 1
        node = order.nodes[reviser]
        for route in members(order.sources(reviser, "choice")):
            onward = order.targets(route)[0] & order.following(reviser) & order.up[loop.route]
            for name in node.data_outputs:
                readers = order.readers[name]
                if readers & onward and readers & order.leading_to(1 << route):
                    second = order.nodes[loop.route].name
                    yield (
                        f"Node {node.name!r} rewrites {name!r}, which would go on to "
                        f"{order.names(readers & onward)[0]!r} without route "
                        f"{order.nodes[route].name!r} deciding again, because route {second!r} "
                        f"goes back to it too. To have each revision judged, list {node.name!r} "
                        f"after {second!r}. To have it go on, give its output another name."
                    )


def _repeated_preparations(
    order: PassOrder, loops: Sequence[Loop], listing: Listing
) -> Iterator[str]:
    """Find a rewrite that goes back to a node which may only be there to prepare the value.

    `add_question(messages, question) -> messages` reads what `tools` rewrites, just as the model's
    node does. Only a node that is the loop's sole work, on nothing else, is surely part of it.
    """
    for loop in loops:
        if loop.writer is None:
            continue
        name = loop.name
        writer = order.nodes[loop.writer].name
        if listing.ordered_by_edges(name) or any(e.source == writer for e in listing.edges or ()):
            continue  # An edge says where the next pass starts.
        repeated = order.reached_from(loop.heads)
        workers = order.readers[name] & order.up[loop.route] & ~order.routes
        for head in members(loop.heads & order.producers[name] & ~order.every_pass):
            node = order.nodes[head]
            required = set(node.inputs) - node.defaults
            adds_a_constant = any(not order.producers[each] & repeated for each in required)
            is_unclear = adds_a_constant or workers & order.following(head)
            if is_unclear and node.name != listing.entrypoint:
                yield (
                    f"Node {node.name!r} would change {name!r} again each time that {writer!r} "
                    f"has rewritten it. To run it once, have it read another name, such as "
                    f"'first_{name}'. To run it in every pass, give it after_loop=False."
                )


def _undeclared_reader(name: str) -> str:
    return (
        f"Node {name!r} reads a loop's values and feeds nothing back, so it would run on "
        "unfinished work too. Give it after_loop=True to run it once the loop has ended, or "
        "after_loop=False to run it in every pass."
    )


def _stale_values(
    order: PassOrder, loops: Sequence[Loop], conditions: Conditions, listing: Listing
) -> Iterator[str]:
    """Find a parameter with a default that would get what a skipped branch made a pass ago."""
    if not loops:
        return
    state = order.all_carried().union(listing.shared)
    waiting = order.reached_from(order.after_loop)
    returning = returning_branches(order, loops)
    for index, node in enumerate(order.nodes):
        for name in sorted(node.defaults - state):
            if not (feeders := order.feeders(index, name)):
                continue
            skipping = conditions.apart_from_all(feeders) & ~conditions.apart(index)
            if not skipping >> len(order.nodes):
                continue  # No choice skips them all and lets the node run.
            routes = union(1 << by for (by, _), bit in conditions.choices.items() if bit & skipping)
            for loop in loops:
                repeated = order.reached_from(loop.heads)
                in_every_pass = loop.body(order) | repeated & order.every_pass
                earlier = feeders & repeated & ~excluded_by(loop, conditions)
                if not in_every_pass >> index & 1:
                    # Two nodes can only mean the latest value: one that waits for the loop's end,
                    # and a way out that reads from a branch which always goes round.
                    earlier &= 0 if waiting >> index & 1 else ~returning
                if repeated >> index & 1 and routes & repeated and earlier:
                    feeder = order.names(earlier)[0]
                    yield (
                        f"In a pass that skips {feeder!r}, node {node.name!r} would get the "
                        f"{name!r} of an earlier pass, and not its default. For this pass's "
                        f"value, produce {name!r} on every branch. To keep the latest one, give "
                        f"{feeder!r} a parameter {name!r} with a default."
                    )
