"""Random graphs: their results depend on neither timing nor, without loops, listing."""

from collections import Counter
from inspect import Parameter, Signature
from random import Random
from zlib import crc32

import anyio.lowlevel
import pytest

from loopwright import END, Graph, GraphConfigError, GraphError, node, partial_result, route
from tests.support.programs import Program
from tests.support.seeds import share

pytestmark = pytest.mark.anyio


def random_node(name, inputs, defaults, output, targets, delays):
    async def run(**arguments):
        for _ in range(delays.randrange(6)):
            await anyio.lowlevel.checkpoint()
        digest = crc32(repr((name, sorted(arguments.items()))).encode())
        return targets[digest % len(targets)] if targets else digest

    run.__signature__ = Signature(
        Parameter(each, Parameter.KEYWORD_ONLY, default=0 if each in defaults else Parameter.empty)
        for each in inputs
    )
    if targets:
        return route(run, name=name, targets=targets)
    return node(run, name=name, output_name=output)


def random_nodes(seed, delays, *, loops):
    """Return nodes whose outputs and choices are hashes of everything that they read."""
    random = Random(seed)
    size = random.randint(4, 11)
    nodes, made = [], ["x"]
    while (index := len(nodes)) < size:
        known = sorted({*made, *(f"v{i}" for i in range(size) if loops and random.random() < 0.1)})
        inputs = random.sample(known, min(len(known), random.randint(1, 3)))
        defaults = {name for name in inputs if random.random() < 0.4}
        kind = random.random()
        if kind < 0.15:  # two branches that produce one name
            pair = [f"n{index + 1}", f"n{index + 2}"]
            nodes.append(random_node(f"n{index}", inputs, defaults, None, pair, delays))
            nodes += [random_node(name, ["x"], (), f"v{index}", (), delays) for name in pair]
            made.append(f"v{index}")
        elif kind < 0.4 and (others := range(0 if loops else index + 1, size)):
            chosen = random.sample(others, min(len(others), 2))
            free = [f"n{other}" for other in chosen]
            nodes.append(random_node(f"n{index}", inputs, defaults, None, [*free, END], delays))
        else:
            output = random.choice(inputs) if loops and random.random() < 0.25 else f"v{index}"
            nodes.append(random_node(f"n{index}", inputs, defaults, output, (), delays))
            made.append(output)
    return nodes


async def outcome(nodes):
    """Return how a graph ended, its values, and its nodes in the order of their results."""
    try:
        graph = Graph(nodes, max_iterations=6)
        result = await graph.call(dict.fromkeys(graph.inputs.required, 1))
        ending = "finished"
    except GraphConfigError:
        return "refused", None, []
    except GraphError as error:
        result, ending = partial_result(error), type(error).__name__
    return ending, result.output, [(step.name, step.output) for step in result.steps]


async def test_timing_changes_nothing(anyio_backend):
    seen = Counter()
    for seed in share(range(600), anyio_backend):
        first = await outcome(random_nodes(seed, Random(0), loops=True))
        for timing in (1, 2) if first[0] != "refused" else ():
            assert await outcome(random_nodes(seed, Random(timing), loops=True)) == first, seed
        seen[first[0]] += 1
        seen["looped"] += len({name for name, _ in first[2]}) < len(first[2])
    assert seen["finished"] > 30 and seen["looped"] > 10


async def test_the_listing_of_an_acyclic_graph_changes_nothing(anyio_backend):
    finished = 0
    for seed in share(range(200), anyio_backend):
        nodes = random_nodes(seed, Random(0), loops=False)
        ending, values, ran = await outcome(nodes)
        finished += ending == "finished"
        for _ in range(3 if ending != "refused" else 0):
            Random(seed).shuffle(nodes)
            again = await outcome(nodes)
            assert (again[0], again[1], dict(again[2])) == (ending, values, dict(ran)), seed
    assert finished > 50


async def test_a_graph_that_finishes_has_run_every_chosen_target(anyio_backend):
    checked = 0
    for seed in share(range(400), anyio_backend):
        ending, _, ran = await outcome(random_nodes(seed, Random(0), loops=seed % 4 > 1))
        last_choices = {name: output for name, output in ran if isinstance(output, str)}
        for choice in set(last_choices.values()) - {END} if ending == "finished" else ():
            assert choice in dict(ran), seed
            checked += 1
    assert checked > 50


@pytest.mark.filterwarnings("error")
async def test_a_graph_runs_as_the_same_program_written_with_while_and_if(anyio_backend):
    """So a target runs only if it is chosen, and only an outer loop repeats an ended loop."""
    shapes = Counter()
    for seed in share(range(120), anyio_backend):
        program = Program(seed)
        expected = program.expected()
        shapes.update(program.shapes.keys())
        for order in range(3):
            graph = Graph(program.listing(Random(order)), entrypoint=program.entrypoint)
            program.restart()
            assert ((await graph.call({"x": 0})).output, program.log) == expected, (seed, order)
    assert min(shapes[shape] for shape in ("series", "nested", "after_loop")) > 5
