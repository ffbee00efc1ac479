"""A graph that could mean two things is refused, and each spelling that its error gives works."""

import pytest

from loopwright import END, Graph, GraphConfigError, GraphInputError, node
from tests.support.graphs import gate, in_turn, step, traced

pytestmark = pytest.mark.anyio

write = step("write", "draft", lambda topic: topic)
judge = step("judge", "ok", lambda draft: draft.count("!") >= 2)
decide = gate("decide", ["revise", END], lambda ok: END if ok else "revise")
revise = step("revise", "draft", lambda draft: draft + "!")


def refusal(nodes, **options):
    with pytest.raises(GraphConfigError) as caught:
        Graph(nodes, **options)
    return str(caught.value)


@pytest.mark.parametrize("typo", ["drafts", "darft", "draf", "Draft", "draft_", "dreft"])
def test_a_mistyped_revision(typo):
    message = refusal([judge, decide, node(revise, output_name=typo)])
    assert f"'revise' produces '{typo}'" in message
    assert "name that output 'draft'" in message


@pytest.mark.parametrize("name", ["draft2", "draft_fr", "final_draft", "page"])
async def test_a_name_less_like_the_judged_one_ends_the_branch(name):
    assert (await Graph([judge, decide, node(revise, output_name=name)]).call("a"))[name] == "a!"


async def test_the_graphs_output_is_no_typo():
    graph = Graph([judge, decide, node(revise, output_name="drafts")], output="drafts")
    assert (await graph.call("a")).output == "a!"


async def test_mistyped_feedback():
    def nodes(name):
        return [
            step("write", "draft", lambda topic, notes="": topic + notes),
            step("review", ("ok", name), lambda draft: ("!" in draft, "!")),
            gate("again", ["write", END], lambda ok: END if ok else "write"),
        ]

    assert "name that output 'notes'" in refusal(nodes("note"))
    assert (await Graph(nodes("notes")).call("a"))["draft"] == "a!"


async def test_a_target_that_only_one_of_two_checks_chooses():
    checks = [
        *(write, judge, decide, revise),
        step("spell", "clean", lambda draft: True),
        gate("proof", ["fix", "publish"], lambda clean: "publish" if clean else "fix"),
        step("fix", "draft", lambda draft: draft + "#"),
    ]
    publish = step("publish", "page", lambda draft: draft)
    assert "'publish' reads a loop's values" in refusal([*checks, publish])
    result, ran = await traced(Graph([*checks, node(publish, after_loop=True)]), "T")
    assert (ran.count("publish"), result["page"]) == (1, "T!!")


async def test_a_revision_that_two_routes_share():
    first = gate("decide", ["revise", "translate"], lambda ok: "translate" if ok else "revise")
    translate = step("translate", "french", lambda draft: draft)
    again = gate("again", ["revise", END], lambda french: END if "!" in french else "revise")
    assert "list 'revise' after 'again'" in refusal([write, judge, first, revise, translate, again])

    result = await Graph([write, judge, first, translate, again, revise]).call("T")
    assert (result["ok"], result["french"]) == (True, "T!!")

    renamed = [
        node(revise, output_name="revised"),
        step("translate", "french", lambda draft, revised="": revised or draft),
    ]
    result = await Graph([write, judge, first, *renamed, again]).call("T")
    assert (result["ok"], result["french"]) == (False, "T!")


async def test_a_way_out_that_rewrites_the_value():
    def choose(ok):
        return "polish" if ok else "revise"

    only = gate("decide", ["revise", "polish"], choose)
    polish = step("polish", "draft", lambda draft: draft.upper())
    assert "'decide' has no way out" in refusal([judge, only, revise, polish])

    last = node(polish, after_loop=True)
    assert (await Graph([judge, only, revise, last]).call("a"))["draft"] == "A!!"

    ending = gate(
        "decide", ["revise", "polish", END], lambda ok, draft: END if "A" in draft else choose(ok)
    )
    assert (await Graph([judge, ending, revise, polish]).call("a"))["draft"] == "A!!"


add_question = step("add_question", "messages", lambda messages, question: [*messages, question])
more = gate("more", ["tools", END], lambda messages: END if "result" in messages else "tools")
tools = step("tools", "messages", lambda messages: [*messages, "result"])
think = step("think", "messages", lambda messages: [*messages, "thought"])


@pytest.mark.parametrize("work", [[], [think]])
async def test_a_node_that_prepares_what_a_loop_rewrites(work):
    loop = [*work, more, tools]
    message = refusal([add_question, *loop])
    assert "'add_question'" in message
    assert "'first_messages'" in message
    assert "after_loop=False" in message

    once = step("add_question", "messages", lambda first_messages, question: [question])
    result = await Graph([once, *loop]).call({"first_messages": [], "question": "Q"})
    assert (result["messages"].count("Q"), result["messages"].count("result")) == (1, 1)

    always = node(add_question, after_loop=False)
    result = await Graph([always, *loop]).call({"messages": [], "question": "Q"})
    assert result["messages"].count("Q") == 2


async def test_a_loops_only_worker_may_rewrite_its_value():
    result = await Graph([think, more, tools]).call([])
    assert result["messages"] == ["thought", "result", "thought"]


async def test_a_node_that_prepares_in_every_pass_still_waits_for_the_loop_before_it():
    graph = Graph(
        [
            step("ask", "question", lambda question="": question + "?"),
            gate("enough", ["ask", END], lambda question: END if question == "??" else "ask"),
            *(node(add_question, after_loop=False), more, tools),
        ]
    )
    assert (await graph.call({"messages": []}))["messages"] == ["??", "result", "??"]


def joining(search, add):
    picks, turns, seen = in_turn("search", "add"), in_turn("pick", END), []
    nodes = [
        gate("pick", ["search", "add"], lambda: picks()),
        step("search", *search),
        step("add", *add),
        step("join", "both", lambda found=None, total=None: seen.append((found, total))),
        gate("again", ["pick", END], lambda both: turns()),
    ]
    return nodes, seen


async def test_a_join_with_defaults_in_a_loop():
    nodes, _ = joining(("found", lambda: "page"), ("total", lambda: 3))
    message = refusal(nodes)
    assert "produce 'found' on every branch" in message
    assert "give 'search' a parameter 'found'" in message

    both = ("found", "total")
    nodes, seen = joining((both, lambda: ("page", None)), (both, lambda: (None, 3)))
    await Graph(nodes).call({})
    assert seen == [("page", None), (None, 3)]

    nodes, seen = joining(("found", lambda found=None: "page"), ("total", lambda total=None: 3))
    await Graph(nodes).call({})
    assert seen == [("page", None), ("page", 3)]


@pytest.mark.parametrize("other", [END, "answer"])
def test_an_optional_step_in_a_loop(other):
    nodes = [
        step("ask", "question", lambda: "Q"),
        gate("pick", ["search", other], lambda question: other),
        step("search", "docs", lambda question: "page"),
        step("answer", "text", lambda question, docs="": docs),
    ]
    Graph(nodes)
    again = gate("again", ["ask", END], lambda text: END)
    assert "'answer' would get the 'docs' of an earlier pass" in refusal([*nodes, again])


async def test_a_way_out_that_a_short_cut_reaches_too():
    def nodes(search):
        return [
            step("count", "n", lambda n=0: n + 1),
            gate("pick", ["search", "answer"], lambda n: "search" if n == 1 else "answer"),
            step("search", "docs", search),
            gate("again", ["count", "answer"], lambda docs: "count"),
            step("answer", "text", lambda docs="": docs),
        ]

    assert "'answer' would get the 'docs' of an earlier pass" in refusal(nodes(lambda n: "page"))
    assert (await Graph(nodes(lambda n, docs="": "page")).call({}))["text"] == "page"


def test_an_optional_step_in_an_inner_loop_that_an_outer_pass_skips():
    nodes = [
        step("count", "n", lambda n=0: n + 1),
        gate("pick", ["search", END], lambda n: END, after_loop=False),
        step("search", "docs", lambda n: "page"),
        gate("more", ["search", END], lambda n, docs="": END),
        gate("again", ["count", END], lambda n: END),
    ]
    assert "'more' would get the 'docs' of an earlier pass" in refusal(nodes)


async def test_an_entrypoint_that_cannot_be_first():
    plan = step("plan", (), lambda: None, emit="planned")
    waiting = step("write", "draft", lambda: "", wait_for="planned")
    nodes = [plan, waiting, gate("again", ["plan", END], lambda draft: END)]
    assert "Write entrypoint='plan'" in refusal(nodes, entrypoint="write")
    assert (await traced(Graph(nodes, entrypoint="plan")))[1] == "plan write again"


async def test_two_producers_of_one_name_with_an_entrypoint():
    a, b = step("a", "v", lambda: "a", emit="first"), step("b", "v", lambda: "b")
    again = gate("again", ["a", END], lambda v: END)
    assert "both produce 'v'" in refusal([a, b, again], entrypoint="a")
    ordered = [a, node(b, wait_for="first"), again]
    assert (await Graph(ordered, entrypoint="a").call({}))["v"] == "b"


CIRCLE = [
    step("write", "draft", lambda notes="": notes),
    step("review", "notes", lambda draft: "n"),
]


async def test_a_circle_of_values_with_no_route_back():
    for nodes in (CIRCLE, [*CIRCLE, gate("pick", [END], lambda notes: END)]):
        message = refusal(nodes)
        assert "targets=['write', END]" in message
        assert "shared=['notes']" in message
    assert (await traced(Graph(CIRCLE, shared=["notes"])))[1] == "write review"
    again = gate("again", ["write", END], lambda draft, notes: END if draft else "write")
    assert (await Graph([*CIRCLE, again]).call({}))["draft"] == "n"


async def test_a_circle_of_edges_with_no_route_back():
    edges = [("write", "review"), ("review", "write")]
    assert "remove the edge" in refusal(CIRCLE, edges=edges)
    assert (await traced(Graph(CIRCLE, edges=edges[:1])))[1] == "write review"


async def test_an_input_that_would_be_dropped():
    inputs = {"topic": "new", "draft": "mine"}
    with pytest.raises(GraphInputError, match=r"drop the input 'draft'.*'write' a parameter"):
        await Graph([write, judge]).call(inputs)
    starting = step("write", "draft", lambda topic, draft="": draft or topic)
    assert (await Graph([starting, judge]).call(inputs))["draft"] == "mine"


async def test_a_graph_takes_its_own_result():
    graph = Graph([write, judge, decide, revise])
    result = await graph.call("t")
    assert (await graph.call({**result.output, "topic": "u"}))["draft"] == "u!!"


async def test_an_input_may_stand_in_for_a_skipped_node():
    graph = Graph(
        [
            step("look", "known", lambda: True),
            gate("pick", ["search", "answer"], lambda known: "answer"),
            step("search", "docs", lambda: "found"),
            step("answer", "text", lambda docs: docs),
        ]
    )
    assert (await graph.call({"docs": "mine"}))["text"] == "mine"
