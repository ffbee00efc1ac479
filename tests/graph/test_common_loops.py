"""The loops that people write most, each with its exact trace."""

from itertools import permutations

import pytest

from loopwright import END, Graph, InfiniteLoopError
from tests.support.graphs import gate, in_turn, step, traced

pytestmark = pytest.mark.anyio


def refinement(scores, cap=5):
    seen = []

    def write(topic, notes=""):
        seen.append(notes)
        return f"{topic} {len(seen)}"

    def again(score, tries):
        return END if score >= 0.8 or tries >= cap else "write"

    nodes = [
        step("write", "draft", write),
        step("grade", "score", lambda draft: scores[len(seen) - 1]),
        step("review", "notes", lambda draft, score: f"on {draft}"),
        step("tally", "tries", lambda tries=0: tries + 1),
        gate("again", ["write", END], again),
    ]
    return nodes, seen


async def test_a_writer_sees_the_notes_on_its_last_draft():
    nodes, seen = refinement([0.3, 0.6, 0.9])
    graph = Graph(nodes)
    result, trace = await traced(graph, {"topic": "tides"})
    assert sorted(trace.split()) == sorted(["write", "grade", "review", "tally", "again"] * 3)
    assert trace.replace(" tally", "").split() == ["write", "grade", "review", "again"] * 3
    assert seen == ["", "on tides 1", "on tides 2"]
    assert result.output == {
        "topic": "tides",
        "draft": "tides 3",
        "score": 0.9,
        "notes": "on tides 3",
        "tries": 3,
    }
    assert (graph.inputs.required, graph.inputs.optional) == (("topic",), ("notes", "tries"))


async def test_a_counter_caps_the_passes_exactly():
    nodes, seen = refinement([0.1] * 9)
    assert (await Graph(nodes).call("tides"))["tries"] == len(seen) == 5


async def test_accumulators_advance_once_a_pass():
    nodes, _ = refinement([0.3, 0.6, 0.9])
    remember = step("remember", "history", lambda history, draft: [*history, draft])
    count = step("count", "iteration", lambda iteration=0: iteration + 1)
    graph = Graph([*nodes, remember, count])
    result = await graph.call({"topic": "t", "history": []})
    assert (result["history"], result["iteration"]) == (["t 1", "t 2", "t 3"], 3)
    assert graph.inputs.entrypoints == {
        "write": ("notes",),
        "tally": ("tries",),
        "remember": ("history",),
        "count": ("iteration",),
    }


async def test_a_route_sees_the_messages_of_its_own_pass():
    seen = []

    def again(response, messages):
        seen.append(len(messages))
        return "reply" if len(messages) < 4 else END

    def record(messages, user_input, response):
        return [*messages, user_input, response]

    graph = Graph(
        [
            step("reply", "response", lambda messages, context: f"r{len(messages)}"),
            step("record", "messages", record),
            gate("again", ["reply", END], again),
        ]
    )
    assert graph.inputs.required == ("messages", "context", "user_input")
    result, trace = await traced(graph, {"messages": [], "context": "", "user_input": "u"})
    assert trace == "reply record again reply record again"
    assert (seen, result["messages"]) == ([2, 4], ["u", "r0", "u", "r2"])


def chat(first, **options):
    return [
        step(first, "messages", lambda messages, query: [*messages, query], **options),
        step("reply", "response", lambda messages: f"re {messages[-1]} {len(messages)}"),
        step("add_reply", "messages", lambda messages, response: [*messages, response]),
        gate("again", [first, END], lambda messages: first if len(messages) < 4 else END),
    ]


@pytest.mark.parametrize("listing", list(permutations(range(4))))
async def test_shared_messages_alternate_in_any_listing(listing):
    add_user, reply, add_reply, again = nodes = chat("add_user")
    graph = Graph(
        [nodes[index] for index in listing],
        shared=["messages"],
        entrypoint="add_user",
        edges=[(add_user, reply), (add_reply, again)],
    )
    result, trace = await traced(graph, {"messages": [], "query": "q"})
    assert trace.split() == ["add_user", "reply", "add_reply", "again"] * 2
    assert result["messages"] == ["q", "re q 1", "q", "re q 3"]


@pytest.mark.parametrize("parts", [2, 3])
async def test_an_edge_that_closes_the_circle_only_carries(parts):
    edges = [
        ("add_query", "reply", "messages"),
        ("reply", "add_reply", ["response"]),
        ("add_reply", "again", "messages"),
        ("add_reply", "add_query", "messages"),
    ]
    graph = Graph(chat("add_query"), edges=[edge[:parts] for edge in edges])
    result, trace = await traced(graph, {"messages": [], "query": "q"})
    assert trace.split() == ["add_query", "reply", "add_reply", "again"] * 2
    assert result["messages"] == ["q", "re q 1", "q", "re q 3"]


async def test_plan_and_act_until_finished():
    actions = in_turn("look", "open", "finish")
    graph = Graph(
        [
            step("plan", "action", lambda observation, goal: actions()),
            step("act", "observation", lambda action: f"did {action}"),
            gate(
                "again",
                ["plan", END],
                lambda action, observation: END if action == "finish" else "plan",
            ),
        ]
    )
    result, trace = await traced(graph, {"observation": "", "goal": "g"})
    assert trace.split() == ["plan", "act", "again"] * 3
    assert result["observation"] == "did finish"


async def test_the_same_failing_text_never_ends_as_a_success():
    written = []
    graph = Graph(
        [
            step("write", "text", lambda topic: written.append(topic) or topic),
            step("inspect", "checks", lambda text: [text == "good"]),
            step("sum_up", "ok", lambda checks: all(checks)),
            gate("gate", ["write", END], lambda ok, tries=0: END if ok or tries > 3 else "write"),
        ],
        max_iterations=7,
    )
    assert (await traced(graph, "good"))[1] == "write inspect sum_up gate"
    with pytest.raises(InfiniteLoopError, match="route 'gate' chose 'write'"):
        await graph.call("bad")
    assert written.count("bad") == 7


async def test_a_signal_orders_a_route_and_stays_out_of_the_result():
    record = step("record", "messages", lambda messages, response: [*messages, 1], emit="turn")
    graph = Graph(
        [
            step("reply", "response", lambda messages: "r"),
            record,
            gate(
                "again",
                ["reply", END],
                lambda messages: "reply" if len(messages) < 2 else END,
                wait_for="turn",
            ),
        ]
    )
    result, trace = await traced(graph, {"messages": []})
    assert trace == "reply record again reply record again"
    assert (record.outputs, record.data_outputs) == (("messages", "turn"), ("messages",))
    assert set(result.output) == {"messages", "response"}


async def test_two_writers_of_one_conversation():
    def add_reply(messages, response):
        return [*messages, response]

    graph = Graph(
        [
            step("ask", "query", lambda messages: f"q{len(messages)}"),
            step("add_query", "messages", lambda messages, query: [*messages, query], emit="asked"),
            step("reply", "response", lambda messages: f"re {messages[-1]}"),
            step("add_reply", "messages", add_reply, wait_for="asked"),
            gate("again", ["ask", END], lambda messages: "ask" if len(messages) < 4 else END),
        ]
    )
    result, trace = await traced(graph, {"messages": []})
    assert trace.split() == ["ask", "add_query", "reply", "add_reply", "again"] * 2
    assert result["messages"] == ["q0", "re q0", "q2", "re q2"]


@pytest.mark.parametrize(
    ("cache", "rejections", "expected"),
    [
        ("", 1, "recall cached research compose critic judge compose critic judge save"),
        ("old", 0, "recall cached critic judge save"),
        ("old", 1, "recall cached critic judge compose critic judge save"),
        ("", 9, "recall cached research" + " compose critic judge" * 3),
    ],
)
async def test_a_cache_short_cut_into_a_loop(cache, rejections, expected):
    def critic(report, revisions=0):
        return "good" if revisions >= rejections else "bad", revisions + 1

    def judge(verdict, revisions):
        return "save" if verdict == "good" else "compose" if revisions < 3 else END

    graph = Graph(
        [
            step("recall", "report", lambda topic: cache),
            gate(
                "cached", ["critic", "research"], lambda report: "critic" if report else "research"
            ),
            step("research", "notes", lambda topic: "notes"),
            step("compose", "report", lambda topic, notes="", verdict="": f"{notes}/{verdict}"),
            step("critic", ("verdict", "revisions"), critic),
            gate("judge", ["save", "compose", END], judge),
            step("save", "saved", lambda report: report),
        ]
    )
    result, trace = await traced(graph, "tides")
    assert trace == expected
    saved = {("", 1): "notes/bad", ("old", 0): "old", ("old", 1): "/bad"}
    assert result.output.get("saved") == saved.get((cache, rejections))


@pytest.mark.parametrize("last", list(permutations(["revise", "publish"])))
async def test_a_revision_goes_back_to_its_judge(last):
    ends = {
        "revise": step("revise", "draft", lambda draft: draft + "+"),
        "publish": step("publish", "url", lambda draft: f"/{draft}"),
    }
    graph = Graph(
        [
            step("write", "draft", lambda topic: topic),
            step("judge", "ok", lambda draft: draft.endswith("++")),
            gate("decide", ["revise", "publish"], lambda ok: "publish" if ok else "revise"),
            *(ends[name] for name in last),
        ]
    )
    result, trace = await traced(graph, "t")
    assert trace == "write" + " judge decide revise" * 2 + " judge decide publish"
    assert result["url"] == "/t++"


@pytest.mark.parametrize("choice", "ab")
async def test_a_join_follows_either_branch_in_any_listing(choice):
    nodes = [
        gate("pick", ["a", "b"], lambda x: x),
        step("a", "y", lambda x: "from a"),
        step("b", "y", lambda x: "from b"),
        step("join", "z", lambda y: y + "!"),
    ]
    for listing in permutations(nodes):
        result, trace = await traced(Graph(listing), choice)
        assert (trace, result["z"]) == (f"pick {choice} join", f"from {choice}!")
