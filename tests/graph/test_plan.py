"""The plan can be read, and is compiled without recursion."""

import re
from inspect import Parameter, Signature
from random import Random

import pytest

from loopwright import END, Graph, draw, node
from tests.support.graphs import gate, step
from tests.support.one_loop import one_loop

pytestmark = pytest.mark.anyio

EDITOR = [
    step("write", "draft", lambda topic, notes="": topic, emit="written"),
    step("count", "tries", lambda tries=0: tries + 1),
    gate("decide", ["revise", "review"], lambda draft: "review", wait_for="written"),
    step("revise", "draft", lambda draft: draft),
    step("review", "notes", lambda draft: ""),
    gate("again", ["write", END], lambda notes, tries: END),
]


def test_it_prints_what_feeds_what_is_carried_and_what_goes_back():
    assert str(Graph(EDITOR).plan).splitlines() == [
        "write -> draft",
        "  topic: the input",
        "  notes: carried from review, at first the input or its default",
        "count -> tries",
        "  tries: carried from count, at first the input or its default",
        "  counts the passes that run write",
        "decide (route)",
        "  draft: from write",
        "  waits for written from write",
        "  => revise: ahead",
        "  => review: ahead",
        "revise -> draft",
        "  draft: from write",
        "  runs if chosen by decide",
        "  rewrites draft: the next pass starts at decide",
        "review -> notes",
        "  draft: from write or revise",
        "  runs if chosen by decide",
        "  is not reached in a pass in which revise rewrites draft",
        "again (route)",
        "  notes: from review",
        "  tries: from count",
        "  => write: behind, the next pass starts there",
        "  => END",
    ]


def test_a_diagram_shows_the_ways_back():
    text = draw(Graph(EDITOR))
    names = dict(re.findall(r'(\w+)[\[({]+"(\w+)"', text))
    back = {(names[a], names[b]) for a, b in re.findall(r"(\w+) -\.->\S* (\w+)", text)}
    assert back == {
        ("review", "write"),
        ("count", "count"),
        ("revise", "decide"),
        ("again", "write"),
    }


def test_a_chain_of_rewrites_shows_only_the_values_that_can_arrive():
    a, b, c, d = (step(name, "x", lambda x: x) for name in "abcd")
    graph = Graph([a, b, gate("pick", ["c", END], lambda x: END), node(c, after_loop=True), d])
    assert str(graph.plan).endswith("d -> x\n  x: from b or c")
    assert draw(Graph([a, b, c, d])).count(" -->") == 5


def reading(name, function):
    def run(**arguments):
        return function(arguments[name])

    run.__signature__ = Signature([Parameter(name, Parameter.KEYWORD_ONLY)])
    return run


@pytest.mark.parametrize("shuffled", [False, True])
@one_loop
async def test_a_loop_of_a_thousand_nodes(shuffled):
    nodes = [step(f"n{i}", f"v{i + 1}", reading(f"v{i}", lambda v: v + 1)) for i in range(1000)]
    nodes.append(step("close", "v0", lambda v1000: v1000))
    nodes.append(gate("again", ["n0", END], lambda v0: "n0" if v0 < 2000 else END))
    if shuffled:
        Random(1).shuffle(nodes)
    assert (await Graph(nodes, entrypoint="n0").call(0))["v0"] == 2000


@one_loop
async def test_a_thousand_alternatives():
    names = [f"n{i}" for i in range(1000)]
    nodes = [step(name, "y", lambda x: x) for name in names]
    graph = Graph([gate("pick", names, lambda x: x), *nodes, step("join", "z", lambda y: y)])
    assert [child.name for child in (await graph.call("n7")).steps] == ["pick", "n7", "join"]
