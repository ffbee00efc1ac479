"""Where the next pass starts, when several routes, readers or counters have a claim."""

import pytest

from loopwright import END, Graph
from tests.support.graphs import gate, in_turn, step, traced

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("place", [3, 4, 5])
@pytest.mark.parametrize("generate", [lambda docs: docs, lambda docs, query: docs])
@pytest.mark.parametrize("counted", [False, True])
async def test_a_query_rewritten_for_either_of_two_routes_is_searched_again(
    place, generate, counted
):
    first = in_turn("rewrite", "generate", "generate")
    second = in_turn("generate", "rewrite", END)
    nodes = [
        step("retrieve", "docs", lambda query: f"on {query}"),
        step("grade", "ok", lambda docs, query: True),
        gate("decide", ["rewrite", "generate"], lambda ok: first()),
        step("generate", "answer", generate),
        gate("check", ["generate", "rewrite", END], lambda answer, n=0: second()),
    ]
    outputs = ("query", "n" if counted else "other")
    nodes.insert(place, step("rewrite", outputs, lambda query: (query + "+", 1)))
    result, trace = await traced(Graph(nodes), "q")
    search = "retrieve grade decide"
    assert trace == (
        f"{search} rewrite {search} generate check generate check rewrite {search} generate check"
    )
    assert result["answer"] == "on q++"


async def test_two_gates_share_one_fix():
    first, second = in_turn("fix", "test", "test"), in_turn("fix", "ship")
    graph = Graph(
        [
            step("lint", "warnings", lambda code: []),
            gate("one", ["fix", "test"], lambda warnings: first()),
            step("test", "failures", lambda code: []),
            gate("two", ["fix", "ship"], lambda failures: second()),
            step("fix", "code", lambda code: code + "+"),
            step("ship", "url", lambda code: code),
        ]
    )
    result, trace = await traced(graph, "c")
    assert trace == "lint one fix lint one test two fix lint one test two ship"
    assert result["url"] == "c++"
    assert str(graph.plan).count("rewrites code: the next pass starts at lint") == 1


@pytest.mark.parametrize("shared", [(), ["messages"]])
async def test_an_edge_says_at_which_reader_a_rewrite_starts_the_next_pass(shared):
    turns = in_turn("tools", END)
    graph = Graph(
        [
            step("add_question", "messages", lambda messages: [*messages, "question"]),
            step("think", "messages", lambda messages: [*messages, "thought"]),
            gate("more", ["tools", END], lambda messages: turns()),
            step("tools", "messages", lambda messages: [*messages, "result"]),
        ],
        shared=shared,
        edges=[("add_question", "think"), ("think", "more"), ("tools", "think")],
    )
    result = await graph.call([])
    assert result["messages"] == ["question", "thought", "result", "thought"]


async def test_a_step_that_prepares_a_value_for_a_loop_runs_once():
    turns = in_turn("write", END)
    graph = Graph(
        [
            step("clean", "text", lambda text: text.strip()),
            step("write", "draft", lambda text: text),
            step("grade", "score", lambda draft, text: 1),
            gate("again", ["write", END], lambda score: turns()),
        ]
    )
    assert (await traced(graph, " t "))[1] == "clean write grade again write grade again"


@pytest.mark.parametrize(
    ("count", "again"),
    [
        (lambda n=0: n + 1, lambda draft: "write" if draft < 3 else END),
        (lambda n: n + 1, lambda draft, n: "write" if n < 3 else END),
    ],
)
async def test_a_counter_that_feeds_the_start_of_its_loop_still_counts(count, again):
    nodes = [
        step("count", "n", count),
        step("write", "draft", lambda n: n),
        gate("again", ["write", END], again),
    ]
    assert (await Graph(nodes).call({"n": 0}))["draft"] == 3


async def test_one_cap_covers_two_loops_in_a_row():
    graph = Graph(
        [
            step("write", "draft", lambda: "d"),
            step("count", "n", lambda n=0: n + 1),
            gate("one", ["write", "polish"], lambda draft, n: "write" if n < 2 else "polish"),
            step("polish", "text", lambda draft: draft),
            gate("two", ["polish", END], lambda text, n: "polish" if n < 4 else END),
        ]
    )
    _, trace = await traced(graph)
    assert trace == "write count one " * 2 + "polish two" + " count polish two" * 2


async def test_a_branch_with_a_route_back_to_another_target_leaves_the_decision_to_that():
    graph = Graph(
        [
            gate("pick", ["search", "merge"], lambda notes: "merge"),
            step("search", "hits", lambda: "hits"),
            step("merge", "notes", lambda notes, hits="": notes + hits),
            gate("more", ["search", END], lambda notes: END if notes else "search"),
        ]
    )
    assert (await traced(graph, ""))[1] == "pick merge more search merge more"


def with_state(name):
    return step(name, "state", lambda state: {**state, name: state.get(name, 0) + 1})


@pytest.mark.parametrize("shared", [(), ["state"]])
@pytest.mark.parametrize(
    ("choices", "way_back", "expected"),
    [
        (["save"], [], "load work pick save"),
        (["fix"], [], "load work pick fix tidy"),
        (["fix", "save"], [("tidy", "work")], "load work pick fix tidy work pick save"),
        (["save"], [("tidy", "work")], "load work pick save"),
    ],
)
async def test_with_explicit_edges_only_they_and_routes_lead_back(
    shared, choices, way_back, expected
):
    choose = in_turn(*choices)
    nodes = [*map(with_state, ["load", "work", "fix", "tidy", "save"])]
    nodes.insert(2, gate("pick", ["fix", "save"], lambda state: choose()))
    edges = [("load", "work"), ("work", "pick"), ("fix", "tidy"), *way_back]
    assert (await traced(Graph(nodes, edges=edges, shared=shared), {"state": {}}))[1] == expected
