"""Loops and branches in combination."""

from itertools import permutations

import pytest

from loopwright import END, Graph, GraphError, partial_result
from tests.support.graphs import gate, in_turn, step, traced

pytestmark = pytest.mark.anyio


def counter(name):
    return {
        "n": step("count_n", "n", lambda n=0: n + 1),
        "m": step("count_m", "m", lambda m=0: m + 1),
    }[name]


def judged(*more, first="write"):
    return [
        *([step("write", "draft", lambda topic: topic)] if first == "write" else []),
        step("judge", "ok", lambda draft: draft.endswith("++")),
        gate("decide", ["revise", "publish"], lambda ok: "publish" if ok else "revise"),
        step("revise", "draft", lambda draft: draft + "+"),
        step("publish", "url", lambda draft: f"/{draft}"),
        *more,
    ]


async def test_two_loops_in_a_row_each_with_its_counter():
    graph = Graph(
        [
            step("write", "draft", lambda topic: topic),
            counter("n"),
            gate("one", ["write", "polish"], lambda draft, n: "write" if n < 3 else "polish"),
            step("polish", "text", lambda draft: draft),
            counter("m"),
            gate("two", ["polish", "send"], lambda text, m: "polish" if m < 2 else "send"),
            step("send", "sent", lambda text, n, m: (n, m)),
        ]
    )
    result, trace = await traced(graph, "t")
    assert trace == "write count_n one " * 3 + "polish count_m two " * 2 + "send"
    assert result["sent"] == (3, 2)


async def test_a_loop_within_a_loop():
    graph = Graph(
        [
            step("plan", "outline", lambda topic: topic),
            step("write", "draft", lambda outline: outline),
            counter("n"),
            gate("inner", ["write", "review"], lambda draft, n: "write" if n % 2 else "review"),
            step("review", "verdict", lambda draft: draft),
            counter("m"),
            gate("outer", ["plan", END], lambda verdict, m: "plan" if m < 3 else END),
        ]
    )
    result, trace = await traced(graph, "t")
    once = "plan write inner write inner review outer"
    assert [name for name in trace.split() if "count" not in name] == once.split() * 3
    assert (result["n"], result["m"]) == (6, 3)


async def test_an_outer_loop_can_reset_the_inner_counter():
    outer = in_turn("plan", END)
    graph = Graph(
        [
            step("plan", ("outline", "n"), lambda topic: (topic, 0)),
            step("write", "draft", lambda outline: outline),
            step("count", "n", lambda n: n + 1),
            gate("inner", ["write", "outer"], lambda draft, n: "write" if n < 2 else "outer"),
            gate("outer", ["plan", END], lambda: outer()),
        ]
    )
    _, trace = await traced(graph, "t")
    assert trace == " ".join(["plan write count inner write count inner outer"] * 2)


async def test_an_accumulator_of_one_loop_keeps_out_of_the_next():
    first, second = in_turn("write", "polish"), in_turn("polish", END)
    graph = Graph(
        [
            step("write", "draft", lambda: "d"),
            step("remember", "history", lambda history, draft: [*history, draft]),
            gate("one", ["write", "polish"], lambda draft: first()),
            step("polish", "text", lambda draft: draft),
            step("grade", "score", lambda text, history: 1),
            gate("two", ["polish", END], lambda score: second()),
        ]
    )
    assert (await graph.call({"history": []}))["history"] == ["d", "d"]


async def test_a_node_that_counts_its_own_runs_is_not_repeated_by_an_inner_loop():
    choices = in_turn("write", "plan", END)
    graph = Graph(
        [
            step("plan", ("outline", "n"), lambda n=0: ("o", n + 1)),
            step("write", "draft", lambda outline: outline),
            gate("again", ["plan", "write", END], lambda draft, n: choices()),
        ]
    )
    assert (await traced(graph))[1] == "plan write again write again plan write again"


async def test_a_free_counter_counts_every_pass():
    first, second = in_turn("write", "polish"), in_turn("polish", "polish", END)
    graph = Graph(
        [
            counter("n"),
            step("write", "draft", lambda: "d"),
            gate("one", ["write", "polish"], lambda draft: first()),
            step("polish", "text", lambda draft: draft),
            gate("two", ["polish", END], lambda text: second()),
        ]
    )
    assert (await graph.call({}))["n"] == 4


async def test_a_counter_counts_revisions_that_go_round():
    assert (await Graph(judged(counter("n"))).call("t"))["n"] == 3


async def test_several_back_edges_from_one_route():
    choices = in_turn("write", "plan", "grade", END)
    graph = Graph(
        [
            counter("n"),
            step("plan", "outline", lambda topic, n: n),
            step("write", "draft", lambda outline: outline),
            step("grade", "score", lambda draft: draft),
            gate("again", ["plan", "write", "grade", END], lambda score, n: choices()),
        ]
    )
    result, trace = await traced(graph, "t")
    assert trace.replace("count_n ", "") == (
        "plan write grade again write grade again plan write grade again grade again"
    )
    assert (result["n"], result["outline"]) == (4, 3)


async def test_loops_side_by_side_meet_when_both_are_done():
    graph = Graph(
        [
            counter("n"),
            gate("left", ["count_n", "a"], lambda n: "count_n" if n < 2 else "a"),
            step("a", "from_a", lambda n: n),
            counter("m"),
            gate("right", ["count_m", "b"], lambda m: "count_m" if m < 4 else "b"),
            step("b", "from_b", lambda m: m),
            step("join", "both", lambda from_a, from_b: (from_a, from_b)),
        ]
    )
    result, trace = await traced(graph)
    assert result["both"] == (2, 4)
    assert [trace.split().count(name) for name in ("a", "b", "join")] == [1, 1, 1]


@pytest.mark.parametrize(("choice", "expected"), [("a", "a"), ("b", "b b2 b3")])
async def test_branches_of_uneven_length_in_any_listing(choice, expected):
    nodes = [
        gate("pick", ["a", "b"], lambda x: x),
        step("a", "y", lambda x: "a"),
        step("b", "u", lambda x: "b"),
        step("b2", "v", lambda u: u),
        step("b3", "y", lambda v: v),
        step("join", "z", lambda y: y),
    ]
    for listing in list(permutations(nodes))[::7]:
        result, trace = await traced(Graph(listing), choice)
        assert (trace, result["z"]) == (f"pick {expected} join", choice)


@pytest.mark.parametrize("choice", "ab")
async def test_alternatives_that_rewrite_one_value_do_not_feed_each_other(choice):
    graph = Graph(
        [
            gate("pick", ["a", "b"], lambda kind: kind),
            step("a", "text", lambda text: text + "a"),
            step("b", "text", lambda text: text + "b"),
            step("join", "z", lambda text: text),
        ]
    )
    result, trace = await traced(graph, {"kind": choice, "text": "-"})
    assert (trace, result["z"]) == (f"pick {choice} join", f"-{choice}")


@pytest.mark.parametrize(
    ("x", "expected"), [(0, "one fail"), (1, "one scan two fail"), (2, "one scan two accept")]
)
async def test_two_routes_may_share_a_target(x, expected):
    graph = Graph(
        [
            gate("one", ["fail", "scan"], lambda x: "scan" if x else "fail"),
            step("scan", "found", lambda x: x),
            gate("two", ["fail", "accept"], lambda found: "accept" if found > 1 else "fail"),
            step("fail", "answer", lambda found=None: "no"),
            step("accept", "answer", lambda found: "yes"),
        ]
    )
    assert (await traced(graph, x))[1] == expected


async def test_the_rest_of_a_skipped_branch_is_skipped_in_every_pass():
    picks, turns = in_turn("a", "b", "a"), in_turn("start", "start", END)
    graph = Graph(
        [
            step("start", "x", lambda: 1),
            gate("pick", ["a", "b"], lambda x: picks()),
            step("a", "u", lambda x: x),
            step("a2", "y", lambda u, x: u),
            step("b", "y", lambda x: x),
            gate("again", ["start", END], lambda y: turns()),
        ]
    )
    assert (await traced(graph))[1] == (
        "start pick a a2 again start pick b again start pick a a2 again"
    )


async def test_end_chooses_no_branch_and_the_pass_finishes():
    graph = Graph(
        [
            step("load", "base", lambda x: x),
            gate("pick", ["enrich", END], lambda base: END),
            step("enrich", "extra", lambda base: "more"),
            step("show", "page", lambda base, extra="plain": extra),
        ]
    )
    assert (await graph.call(1)).output == {"x": 1, "base": 1, "page": "plain"}


async def test_a_short_cut_jumps_over_nodes_that_have_other_feeders():
    turns = in_turn("compose", END)
    graph = Graph(
        [
            step("recall", ("topic", "report"), lambda query: (query, "cached")),
            gate("cached", ["critic", "research"], lambda report: "critic"),
            step("research", "notes", lambda topic: "notes"),
            step("compose", "report", lambda topic, notes="": "new"),
            step("critic", "verdict", lambda report: report),
            counter("n"),
            gate("judge", ["compose", END], lambda verdict, n: turns()),
        ]
    )
    result, trace = await traced(graph, "q")
    assert trace.replace("count_n ", "") == "recall cached critic judge compose critic judge"
    assert result["n"] == 2


async def test_a_node_whose_signal_was_skipped_is_skipped():
    picks, turns = in_turn("a", END), in_turn("start", END)
    graph = Graph(
        [
            step("start", "x", lambda: 1),
            gate("pick", ["a", END], lambda x: picks(), after_loop=False),
            step("a", "y", lambda x: x, emit="done"),
            step("after_signal", (), lambda x: None, wait_for="done"),
            step("after_output", (), lambda x: None, wait_for="y"),
            gate("again", ["start", END], lambda x: turns()),
        ]
    )
    names = (await traced(graph))[1].split()
    assert [names.count(n) for n in ("start", "after_signal", "after_output")] == [2, 1, 1]


async def test_a_signal_from_before_the_loop_holds_for_every_pass():
    turns = in_turn("write", END)
    graph = Graph(
        [
            step("setup", (), lambda: None, emit="ready"),
            step("write", "draft", lambda: 1),
            step("grade", "score", lambda draft: 1, wait_for="ready"),
            gate("again", ["write", END], lambda score: turns()),
        ]
    )
    assert (await traced(graph))[1] == "setup write grade again write grade again"


async def test_a_given_draft_is_judged_before_it_is_revised():
    graph = Graph(judged(first="judge"))
    assert (await traced(graph, "t++"))[1] == "judge decide publish"
    assert (await traced(graph, "t+"))[1] == "judge decide revise judge decide publish"


async def test_a_reader_outside_the_branch_sees_each_revision_once():
    seen = []
    await Graph(judged(step("log", (), lambda draft: seen.append(draft), after_loop=False))).call(
        "t"
    )
    assert seen == ["t", "t+", "t++"]


async def test_another_route_can_choose_a_target_that_a_rewrite_does_not_reach():
    graph = Graph(
        [
            gate("decide", ["revise", "alert", END], lambda draft: END if draft else "revise"),
            gate("watch", ["alert", END], lambda: "alert"),
            step("revise", "draft", lambda draft: "new"),
            step("alert", "sent", lambda draft: draft),
        ]
    )
    assert (await traced(graph, ""))[1].startswith("decide watch revise alert")


async def test_a_counter_does_not_reopen_a_decision_outside_its_loop():
    choices = in_turn("write", END)
    graph = Graph(
        [
            counter("n"),
            gate("pick", ["plan", END], lambda n: "plan"),
            step("plan", "outline", lambda: "o"),
            step("write", "draft", lambda outline: outline),
            gate("again", ["plan", "write", END], lambda draft, n: choices()),
        ]
    )
    assert (await traced(graph))[1] == "count_n pick plan write again count_n write again"


async def test_a_chosen_counter_runs_although_the_loop_never_begins():
    graph = Graph(
        [
            gate("pick", ["write", "count_n"], lambda: "count_n"),
            step("write", "draft", lambda: "d"),
            gate("again", ["write", END], lambda draft: END),
            counter("n"),
        ]
    )
    assert (await traced(graph))[1] == "pick count_n"


async def test_a_rewrite_loop_within_a_loop():
    turns = in_turn("write", END)
    graph = Graph(judged(gate("again", ["write", END], lambda url, draft: turns())))
    once = "write judge decide revise judge decide publish again"
    assert (await traced(graph, "t+"))[1] == f"{once} {once}"


async def test_a_long_branch_goes_round_without_reaching_the_other_target():
    def revise(draft, notes, revisions=0):
        return draft + notes, revisions + 1

    graph = Graph(
        [
            step("write", "draft", lambda topic: topic),
            gate(
                "decide",
                ["critique", "publish"],
                lambda draft, revisions=0: "critique" if revisions < 2 else "publish",
            ),
            step("critique", "notes", lambda draft: "+"),
            step("revise", ("draft", "revisions"), revise),
            step("publish", "url", lambda draft, notes="": draft),
        ]
    )
    result, trace = await traced(graph, "t")
    assert trace == "write" + " decide critique revise" * 2 + " decide publish"
    assert result["url"] == "t++"


@pytest.mark.parametrize("routed", [False, True])
async def test_a_tool_loop_with_or_without_a_route_back(routed):
    again = gate("again", ["think", END], lambda messages: END, wait_for="recorded")
    graph = Graph(
        [
            step("think", "action", lambda messages: len(messages) < 2),
            gate("decide", ["tool", END], lambda action: "tool" if action else END),
            step("tool", "seen", lambda action: "result"),
            step("record", "messages", lambda messages, seen: [*messages, seen], emit="recorded"),
            *([again] if routed else []),
        ]
    )
    _, trace = await traced(graph, {"messages": []})
    turn = "think decide tool record "
    assert trace == (turn + "again" if routed else turn * 2 + "think decide")


async def test_a_gate_within_a_loop_leaves_the_decision_to_the_loops_route():
    turns = in_turn("write", END)
    graph = Graph(
        [
            step("write", "draft", lambda notes="": notes),
            gate("safe", ["grade", END], lambda draft: "grade"),
            step("grade", "score", lambda draft: 1),
            step("review", "notes", lambda score: "n"),
            gate("again", ["write", END], lambda score: turns()),
        ]
    )
    assert (await traced(graph))[1] == " ".join(["write safe grade review again"] * 2)


async def test_the_entrypoint_says_where_a_loop_begins():
    nodes = [
        step("grade", "score", lambda draft: len(draft)),
        step("review", "notes", lambda score: "x" * score),
        step("write", "draft", lambda topic, notes="": topic + notes),
        gate("again", ["write", END], lambda score: "write" if score < 2 else END),
    ]
    assert "draft" in Graph(nodes).inputs.required
    for listing in permutations(nodes):
        graph = Graph(listing, entrypoint="write")
        assert graph.inputs.required == ("topic",)
        assert (await graph.call("t"))["draft"] == "tx"


async def test_a_route_as_the_entrypoint_decides_before_the_first_turn():
    nodes = [
        step("double", "n", lambda n: n * 2),
        gate("check", ["double", END], lambda n: "double" if n < 10 else END),
    ]
    assert (await Graph(nodes).call(12))["n"] == 24
    assert (await Graph(nodes, entrypoint="check").call(12))["n"] == 12
    assert (await Graph(nodes, entrypoint="check").call(3))["n"] == 12


async def test_edges_replace_the_wiring():
    nodes = [
        step("a", "x", lambda: "a"),
        step("b", "y", lambda x="unfed": x),
        step("c", "z", lambda: "c"),
    ]
    result, trace = await traced(Graph(nodes, edges=[("c", "b"), ("b", "a")]))
    assert (trace, result["y"]) == ("c b a", "unfed")


async def test_a_join_that_needs_both_alternatives_is_an_error():
    graph = Graph(
        [
            gate("pick", ["a", "b"], lambda x: "a"),
            step("a", "left", lambda x: 1),
            step("b", "right", lambda x: 2),
            step("join", "z", lambda left, right: left + right),
            step("after", "w", lambda left, z=0: z),
        ]
    )
    with pytest.raises(GraphError, match=r"'join' .*'right'.* 'b'") as caught:
        await graph.call(0)
    assert partial_result(caught.value).output == {"x": 0, "left": 1}


async def test_a_chosen_target_that_lacks_a_value_is_an_error():
    graph = Graph(
        [
            gate("pick", ["search", "answer"], lambda x: "answer"),
            step("search", "docs", lambda x: []),
            step("answer", "text", lambda docs: ""),
        ]
    )
    with pytest.raises(GraphError, match=r"'answer' .*'docs'"):
        await graph.call(0)
