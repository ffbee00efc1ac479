"""Mistakes are reported with the names of the nodes and the fix."""

import pickle

import pytest

from loopwright import (
    END,
    ConfigError,
    Graph,
    GraphConfigError,
    GraphError,
    GraphInputError,
    InfiniteLoopError,
    as_agent,
    node,
    partial_result,
    route,
)
from tests.support.graphs import gate, step

pytestmark = pytest.mark.anyio

write = step("write", "draft", lambda topic, notes="": topic)
grade = step("grade", "score", lambda draft: 1)
again = gate("again", ["write", END], lambda score: "write")


async def pieces(x):
    yield x


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Graph([write, gate("r", ["wrte"], lambda draft: 0)]), "'r'.*'wrte'.*mean 'write'"),
        (lambda: Graph([write, step("b", (), lambda: 0, wait_for="drft")]), "'b'.*mean 'draft'"),
        (lambda: step("a", "x", lambda: 0, emit="x"), "'a' has 'x' as both emit"),
        (lambda: Graph([write, step("b", (), lambda: 0, emit="draft")]), "'b' emits.*'write'"),
        (lambda: Graph([write, step("b", (), lambda: 0, emit="topic")]), "'write'.*'b' emits"),
        (lambda: step("a", "y", lambda x: 0, wait_for="x"), "'a' has 'x' as both wait_for"),
        (lambda: Graph([write, write]), "Two nodes are named 'write'"),
        (lambda: Graph([write, step("b", "draft", lambda: 0)]), "'write' and 'b' both.*'draft'"),
        (
            lambda: Graph([write, step("b", "draft", lambda draft: 0)], shared=["draft"]),
            "'write' and 'b' both produce",
        ),
        (
            lambda: Graph(
                [
                    gate("one", ["a", END], lambda: "a"),
                    gate("two", ["b", END], lambda: "b"),
                    step("a", "y", lambda: 0),
                    step("b", "y", lambda: 0),
                ]
            ),
            "'a' and 'b' both produce 'y'",
        ),
        (lambda: Graph([step("a", (), lambda: 0, emit="x", wait_for="x")]), "'a' can never run"),
        (
            lambda: Graph(
                [
                    step("a", (), lambda: 0, emit="x", wait_for="y"),
                    step("b", (), lambda: 0, emit="y", wait_for="x"),
                ]
            ),
            "'b' can never run.*'x' from 'a'",
        ),
        (
            lambda: Graph(
                [step("a", "x", lambda: 0, wait_for="z"), step("b", (), lambda x: 0, emit="z")]
            ),
            "'b' can never get 'x'.*'a'",
        ),
        (lambda: Graph([write, grade], entrypoint="writ"), "mean 'write'"),
        (lambda: Graph([write, grade], entrypoint="grade"), "no loop.*after 'write'"),
        (lambda: Graph([write], shared=["drat"]), "shared.*mean 'draft'"),
        (lambda: Graph([write], output="drat"), "output.*mean 'draft'"),
        (lambda: Graph([write, grade], edges=[(write, "grad")]), "mean 'grade'"),
        (lambda: Graph([write, grade], edges=[(write, grade, "x")]), "not an output of 'write'"),
        (lambda: Graph([write, again], edges=[(write, again, "draft")]), "parameter of 'again'"),
        (lambda: Graph([write, grade], edges=(write, grade)), "edges is a list of"),
        (lambda: Graph([]), "at least one node"),
        (lambda: Graph({write, grade}), "takes a list"),
        (lambda: Graph([pieces]), "'pieces' is not a node"),
        (lambda: Graph([write], max_iterations=0), "max_iterations must be"),
        (lambda: route(targets=[]), "needs a list"),
        (lambda: route(targets="write"), "needs a list"),
        (lambda: route(lambda: 0), "needs a list"),
        (lambda: node("draft"), "output_name="),
        (lambda: node(lambda: 0, output_nam="x"), "mean 'output_name'"),
        (lambda: node(lambda: 0, output_name=("x", "x")), "different names"),
        (lambda: node(lambda: 0, name="END"), "cannot be named"),
        (lambda: node(lambda *parts: 0), r"'\*parts'"),
        (lambda: node(pieces), "async generator"),
        (lambda: node(as_agent(str.upper), output_name="x"), "input_name="),
    ],
)
def test_a_wrong_graph_is_refused_when_built(build, message):
    with pytest.raises(GraphConfigError, match=message) as caught:
        build()
    assert isinstance(caught.value, ConfigError)


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        ({"topic": "t"}, "'history', which node 'keep' needs before 'keep' has produced"),
        ({"history": []}, "'topic', which node 'write' needs"),
        ({"topik": "t", "history": []}, "no input 'topik'. Did you mean 'topic'"),
        ("t", r"a mapping of its inputs \(topic, history, notes\), not a str"),
    ],
)
async def test_wrong_inputs_are_refused_before_any_node_runs(message, complaint):
    ran = []
    first = step("first", (), lambda: ran.append(1))
    graph = Graph([first, write, step("keep", "history", lambda history, draft: history)])
    with pytest.raises(GraphInputError, match=complaint):
        await graph.call(message)
    assert not ran


@pytest.mark.parametrize("returned", ["wrte", None, True, ["write"], END])
async def test_a_route_must_return_one_of_its_targets(returned):
    graph = Graph([write, gate("pick", ["write"], lambda draft: returned)])
    with pytest.raises(GraphError, match=r"Route 'pick' returned .* targets are write") as caught:
        await graph.call("t")
    assert ("mean 'write'" in str(caught.value)) >= (returned == "wrte")
    assert partial_result(caught.value)["draft"] == "t"


@pytest.mark.parametrize("returned", [(1, 2, 3), (1,), "ab", None, {"a": 1}])
@pytest.mark.parametrize("options", [{}, {"input_name": "x"}])
async def test_a_tuple_must_have_an_item_for_each_name(returned, options):
    graph = Graph([step("split", ("a", "b"), lambda x: returned, **options)])
    with pytest.raises(GraphError, match=r"Node 'split' returned .* a tuple of 2"):
        await graph.call(0)


async def test_ending_without_the_output_is_an_error():
    graph = Graph([write, gate("pick", ["grade", END], lambda draft: END), grade], output="score")
    with pytest.raises(GraphError, match="without its output 'score': 'grade'"):
        await graph.call("t")


async def test_an_endless_loop_keeps_its_values():
    count = step("count", "n", lambda n=0: n + 1)
    graph = Graph([write, grade, count, again], output="draft", max_iterations=5)
    for options, passes in [({}, 5), ({"max_iterations": 2}, 2), ({"max_iterations": 9}, 9)]:
        with pytest.raises(InfiniteLoopError, match=f"{passes} passes") as caught:
            await graph.call("t", **options)
        values = {"topic": "t", "draft": "t", "score": 1, "n": passes}
        assert caught.value.values == partial_result(caught.value).output == values
    assert pickle.loads(pickle.dumps(caught.value)).values == values
    with pytest.raises(GraphConfigError, match="max_iterations"):
        await graph.call("t", max_iterations=-1)


async def test_an_endless_rewrite_names_its_route():
    revise = step("revise", "draft", lambda draft: draft)
    graph = Graph([write, gate("decide", ["revise", END], lambda draft: "revise"), revise])
    with pytest.raises(InfiniteLoopError, match=r"'decide'.*'revise' rewrites 'draft'"):
        await graph.call("t", max_iterations=3)
