"""What waits for a loop to end, and what runs in every pass."""

from itertools import permutations

import anyio
import pytest

from loopwright import (
    END,
    Graph,
    GraphConfigError,
    InfiniteLoopError,
    draw,
    node,
)
from loopwright.stores import SQLiteStore
from tests.support.graphs import gate, in_turn, step, traced

pytestmark = pytest.mark.anyio

WRITING = [
    step("write", "draft", lambda draft="": draft + "w"),
    gate("again", ["write", END], lambda draft: "write" if len(draft) < 3 else END),
]
REVISING = [
    step("judge", "ok", lambda draft: len(draft) >= 3),
    gate("decide", ["revise", END], lambda ok: END if ok else "revise"),
    step("revise", "draft", lambda draft: draft + "w"),
]
either_loop = pytest.mark.parametrize("loop", [WRITING, REVISING], ids=["target", "rewrite"])


def publisher(**options):
    seen = []
    return step("publish", "page", lambda draft: seen.append(draft) or draft, **options), seen


@either_loop
@pytest.mark.parametrize("draft", ["", "ww"])
async def test_a_reader_and_what_follows_it_run_once_the_loop_has_ended(loop, draft):
    publish, seen = publisher(after_loop=True)
    notify = step("notify", (), lambda draft, page="": seen.append((page, draft)))
    graph = Graph([*loop, publish, notify])
    assert (await graph.call(draft)).completed
    assert seen == ["www", ("www", "www")]


async def test_it_runs_although_nothing_was_revised():
    publish, seen = publisher(after_loop=True)
    assert (await traced(Graph([*REVISING, publish]), "good"))[1] == "judge decide publish"
    assert seen == ["good"]


async def test_a_route_can_wait_too():
    send = gate("send", ["publish", END], lambda draft: "publish", after_loop=True)
    _, trace = await traced(Graph([*WRITING, send, publisher()[0]]))
    assert trace == "write again " * 3 + "send publish"


async def test_a_node_that_reads_nothing_of_the_loop_can_wait_for_it():
    graph = Graph([step("close", (), lambda: None, after_loop=True), *WRITING])
    assert (await traced(graph))[1] == "write again " * 3 + "close"


async def test_a_last_rewrite_is_not_judged_again():
    decide = gate("decide", ["revise", "polish"], lambda ok: "polish" if ok else "revise")
    polish = step("polish", "draft", lambda draft: draft.upper(), after_loop=True)
    result, trace = await traced(Graph([REVISING[0], decide, REVISING[2], polish]), "ww")
    assert (trace, result["draft"]) == ("judge decide revise judge decide polish", "WWW")


async def test_it_waits_for_two_loops_and_for_a_route_slower_than_its_inputs():
    async def slow(n):
        await anyio.sleep(0.001)
        return "count" if n < 5 else END

    seen = []
    counting = [step("count", "n", lambda n=0: n + 1), gate("more", ["count", END], slow)]
    join = step("join", (), lambda draft, n: seen.append((draft, n)), after_loop=True)
    await Graph([join, *WRITING, *counting]).call({})
    assert seen == [("www", 5)]


async def test_it_does_not_run_if_the_loop_never_ends():
    publish, seen = publisher(after_loop=True)
    with pytest.raises(InfiniteLoopError):
        await Graph([*WRITING, publish], max_iterations=2).call({})
    assert seen == []


async def test_it_holds_when_nested_watched_stored_and_resumed(tmp_path):
    publish, seen = publisher(after_loop=True)
    inner = Graph([*WRITING, publish], name="inner")
    stopped = Graph([node(Graph([*WRITING, publish], name="inner", max_iterations=2))])
    async with SQLiteStore(tmp_path / "runs.db") as store:
        with pytest.raises(InfiniteLoopError):
            await stopped.call({}, store=store, run_id="r")
        for _ in range(2):
            result = await Graph([node(inner)]).resume("r", store=store, on_event=lambda _: None)
            assert (result["page"], seen) == ("www", ["www"])


def test_the_plan_and_the_diagram_show_the_wait():
    graph = Graph([*WRITING, publisher(after_loop=True)[0]])
    assert str(graph.plan).endswith("  waits until the loop of again has ended")
    assert draw(graph).count("-->") == draw(Graph(WRITING)).count("-->") + 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Graph([node(WRITING[0], after_loop=True), WRITING[1]]), "'write'.*'again'"),
        (lambda: Graph([WRITING[0], node(WRITING[1], after_loop=True)]), "cannot go on without"),
        (lambda: publisher(after_loop="yes"), "True or False, not 'yes'"),
    ],
)
def test_a_wait_that_cannot_be_is_refused(build, message):
    with pytest.raises(GraphConfigError, match=message):
        build()


async def test_a_reader_can_ask_for_every_pass():
    publish, seen = publisher(after_loop=False)
    await Graph([*WRITING, publish, step("notify", (), lambda page: None)]).call({})
    assert seen == ["w", "ww", "www"]


@either_loop
@pytest.mark.parametrize(
    "reader", [publisher()[0], gate("publish", [END], lambda draft: END)], ids=["node", "route"]
)
def test_a_reader_that_does_not_say_when_it_runs_is_refused(loop, reader):
    with pytest.raises(GraphConfigError, match="'publish'.*after_loop=True.*after_loop=False"):
        Graph([*loop, reader])


def test_counters_chosen_nodes_and_feedback_need_not_say():
    Graph(
        [
            step("write", "draft", lambda notes="": notes),
            step("review", "notes", lambda draft: draft),
            step("measure", "size", lambda draft: len(draft)),
            step("add_up", "total", lambda size, total=0: total + size),
            gate("again", ["write", "alert", END], lambda draft: END),
            step("alert", "sent", lambda draft: True),
            step("log", (), lambda sent, draft: None),
        ]
    )


def second_loop(**options):
    return [
        step("translate", "french", lambda draft, french="": french + draft.upper(), **options),
        gate("check", ["translate", END], lambda french: END if len(french) > 3 else "translate"),
    ]


async def test_a_second_loop_starts_when_the_first_has_ended_in_any_listing():
    for listing in permutations([*WRITING, *second_loop()]):
        names = [each.name for each in listing]
        if names.index("check") < names.index("translate"):
            continue  # which would begin the second loop at its route
        result, trace = await traced(Graph(listing, entrypoint="write"))
        assert trace == ("write again " * 3 + "translate check " * 2).strip()
        assert result["french"] == "WWWWWW"


@pytest.mark.parametrize(("draft", "revisions"), [("w", 2), ("www", 0)])
async def test_a_second_loop_follows_a_loop_of_revisions(draft, revisions):
    _, trace = await traced(Graph([*REVISING, *second_loop()]), draft)
    assert trace == "judge decide revise " * revisions + "judge decide" + " translate check" * 2


async def test_a_second_loop_can_ask_for_every_pass():
    _, trace = await traced(Graph([*WRITING, *second_loop(after_loop=False)]))
    assert trace == " ".join(["write again translate check"] * 3)


async def test_two_loops_may_work_on_one_name_in_turn():
    graph = Graph(
        [
            step("grow", "n", lambda n: n + 2),
            gate("big", ["grow", END], lambda n: END if n > 5 else "grow"),
            step("shrink", "n", lambda n: n - 1),
            gate("small", ["shrink", END], lambda n: END if n < 5 else "shrink"),
        ]
    )
    assert (await traced(graph, 0))[1] == ("grow big " * 3 + "shrink small " * 2).strip()


@pytest.mark.parametrize("read", [False, True])
async def test_a_counter_of_both_loops_counts_every_pass(read):
    loops = [*WRITING, *second_loop()]
    if read:
        loops[1] = gate("again", ["write", END], lambda draft, n: "write" if n < 3 else END)
        loops[3] = gate(
            "check", ["translate", END], lambda french, n: "translate" if n < 4 else END
        )
    result = await Graph([*loops, step("count", "n", lambda n=0: n + 1)]).call({})
    assert (result["n"], result["french"]) == (4, "WWWWWW")


async def test_an_outer_loop_decides_only_on_what_the_inner_one_has_finished():
    inner, outer = in_turn("write", END, "write", END), in_turn("plan", END)
    graph = Graph(
        [
            step("plan", "outline", lambda: 1),
            step("write", "draft", lambda outline: 1),
            gate("inner", ["write", END], lambda draft: inner()),
            step("review", "verdict", lambda draft: 1),
            gate("outer", ["plan", END], lambda verdict: outer()),
        ]
    )
    assert (await traced(graph))[1] == " ".join(["plan write inner write inner review outer"] * 2)
