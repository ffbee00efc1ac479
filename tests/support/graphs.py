"""Short ways to write graphs, and to see what they ran."""

from loopwright import node, route


def step(name, output_name, function, **options):
    return node(function, name=name, output_name=output_name, blocking=False, **options)


def gate(name, targets, function, **options):
    return route(function, name=name, targets=targets, blocking=False, **options)


def in_turn(*values):
    """Return a function that gives these values, one for each call."""
    return iter(values).__next__


async def traced(graph, message=None, **options):
    """Call a graph, and return its result and the names of the nodes that ran, as one text."""
    result = await graph.call(message, **options)
    return result, " ".join(child.name for child in result.steps)
