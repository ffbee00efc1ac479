"""A stored graph resumes from any point, with its types."""

import shutil
from collections import Counter
from dataclasses import dataclass
from datetime import date
from itertools import count

import anyio
import pytest

from loopwright import (
    END,
    Fallback,
    Graph,
    GraphError,
    GraphInputError,
    InfiniteLoopError,
    OutcomeUnknown,
    Paused,
    ask,
    node,
    route,
)
from loopwright.stores import SQLiteStore
from tests.fixtures import graphs1, graphs2, guarded_graph2
from tests.support.graphs import gate, step, traced

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store(empty_store_file):
    async with SQLiteStore(empty_store_file) as opened:
        yield opened


@dataclass(frozen=True)
class Draft:
    text: str
    due: date


FIRST = Draft("", date(2030, 1, 2))


def editor(enter, slow="grade"):
    async def work(name):
        for _ in range(20 if name == slow else 0):
            await anyio.lowlevel.checkpoint()
        enter(name)

    @node(output_name="draft")
    async def write(brief: Draft, notes: str = "") -> Draft:
        await work("write")
        return Draft(notes + "w", brief.due)

    @node(output_name=("score", "size"))
    async def grade(draft):
        await work("grade")
        return len(draft.text), 1

    @node(output_name=("notes", "seen"))
    async def review(draft: Draft) -> tuple[str, Draft]:
        await work("review")
        return draft.text, draft

    @route(targets=["write", "publish", END])
    async def again(score: int):
        await work("again")
        return "write" if score < 3 else "publish"

    @node(output_name="day")
    async def publish(seen: Draft) -> int:
        await work("publish")
        return seen.due.day

    return Graph([write, grade, review, again, publish])


@pytest.mark.parametrize("message", [FIRST, {"brief": FIRST, "notes": ""}])
@pytest.mark.either_loop
async def test_it_resumes_from_every_node_with_other_timing(store, message):
    unbroken = []
    expected, order = await traced(editor(unbroken.append), message)
    assert len(unbroken) == 13
    for point in range(len(unbroken)):
        ran, entered = [], count()

        def crash(name, ran=ran, entered=entered, point=point):
            if next(entered) == point:
                raise OSError("crash")
            ran.append(name)

        with pytest.raises(OSError, match="crash"):
            await editor(crash).call(message, store=store, run_id=f"r{point}")
        result = await editor(ran.append, slow="review").resume(f"r{point}", store=store)
        assert result.output == expected.output
        assert " ".join(child.name for child in result.steps) == order
        assert Counter(ran) == Counter(unbroken)


async def test_it_resumes_after_a_cancellation_at_every_node(store):
    unbroken = []
    expected = await editor(unbroken.append).call(FIRST)
    for point in range(len(unbroken)):
        ran = []
        with anyio.CancelScope() as scope:

            def cancel(name, ran=ran, scope=scope, point=point):
                ran.append(name)
                if len(ran) > point:
                    scope.cancel()

            await editor(cancel).call(FIRST, store=store, run_id=f"r{point}")
        result = await editor(ran.append, slow="review").resume(f"r{point}", store=store)
        assert (result.output, Counter(ran)) == (expected.output, Counter(unbroken))


async def test_a_finished_run_replays_without_running_a_node(store):
    ran = []
    graph = Graph(
        [
            step("count", "n", lambda n=0: ran.append(n) or n + 1),
            gate("again", ["count", END], lambda n: ran.append(n) or ("count" if n < 4 else END)),
        ]
    )
    with pytest.raises(InfiniteLoopError):
        await graph.call({}, store=store, run_id="r", max_iterations=2)
    for _ in range(2):
        assert (await graph.resume("r", store=store))["n"] == 4
        assert len(ran) == 8


async def test_a_mended_route_resumes(store):
    def build(choice):
        return Graph([gate("pick", ["a"], lambda: choice), step("a", "y", lambda: 1)])

    with pytest.raises(GraphError):
        await build("b").call({}, store=store, run_id="r")
    assert (await build("a").resume("r", store=store))["y"] == 1


async def test_a_question_pauses_once_the_nodes_beside_it_are_done(store):
    ran = []

    @node(output_name="ok")
    async def approve(x):
        return await ask("Go on?", returns=bool)

    graph = Graph(
        [
            approve,
            step("send", "sent", lambda ok: ran.append("send") or ok),
            step("side", "y", lambda x: ran.append("side")),
            step("side2", "z", lambda y: ran.append("side2")),
        ]
    )
    with anyio.fail_after(20), pytest.raises(Paused) as caught:
        await graph.call(1, store=store, run_id="r")
    assert ran == ["side", "side2"]
    result = await graph.resume("r", store=store, answers={caught.value.questions[0].id: True})
    assert (result["sent"], ran) == (True, ["side", "side2", "send"])


async def test_a_failure_that_was_handled_replays_without_its_cancelled_siblings(store):
    started, ran = anyio.Event(), []

    @node(output_name="y")
    async def slow(x):
        ran.append("slow")
        started.set()
        await anyio.sleep_forever()

    @node
    async def fail(w):
        await started.wait()
        ran.append("fail")
        raise OSError

    graph = Graph([slow, step("after", (), lambda y: 0), step("first", "w", lambda x: x), fail])
    flow = Fallback([graph, lambda x: "spare"])
    for _ in range(2):
        with anyio.fail_after(20):
            assert (await flow.call(1, store=store, run_id="r")).output == "spare"
        assert ran == ["slow", "fail"]


async def test_an_at_most_once_node_is_not_repeated(store):
    @node(output_name="receipt", at_most_once=True)
    async def pay(amount):
        raise SystemExit

    graph = Graph([pay])
    with pytest.raises(SystemExit):
        await graph.call(5, store=store, run_id="r")
    with pytest.raises(OutcomeUnknown):
        await graph.resume("r", store=store)


@pytest.mark.parametrize(
    ("run_id", "name", "value"),
    [
        ("rewrite", "page", "<t+++>"),
        ("series", "final", "t" * 9),
        ("entrypoint", "final", "t" * 9),
        ("edges", "page", "<t+++>"),
    ],
)
async def test_a_run_that_the_first_release_left_halfway_resumes(tmp_path, run_id, name, value):
    unbroken, ran = [], []
    expected = await graphs1.graphs(unbroken.append)[run_id].call("t")
    async with SQLiteStore(shutil.copy(graphs1.STORE, tmp_path), create=False) as store:
        result = await graphs1.graphs(ran.append)[run_id].resume(run_id, store=store)
    assert (result.output, result[name]) == (expected.output, value)
    assert len(ran) == len(unbroken) - 8


@pytest.mark.parametrize("run_id", graphs2.MESSAGES)
async def test_a_run_that_an_older_rule_let_finish_keeps_its_result(tmp_path, run_id):
    sent = []
    async with SQLiteStore(shutil.copy(graphs2.STORE, tmp_path), create=False) as store:
        result = await graphs2.graphs(sent)[run_id].resume(run_id, store=store)
    assert (result["receipt"], result.completed, sent) == ("sent T", run_id != "rejected", [])


@pytest.mark.parametrize(("pause", "left"), [("inside", ["file"]), ("after", [])])
async def test_an_old_run_whose_graph_gave_its_guarded_input_resumes(tmp_path, pause, left):
    ran = []
    flow = guarded_graph2.flow(pause, ran)
    async with SQLiteStore(shutil.copy(guarded_graph2.STORE, tmp_path), create=False) as store:
        with pytest.raises(Paused) as paused:
            await flow.resume(pause, store=store)
        answers = {paused.value.questions[0].id: "yes"}
        first = await flow.resume(pause, store=store, answers=answers)
        again = await flow.resume(pause, store=store)
    assert (first.output, again.output, ran) == (" tides: TIDES", " tides: TIDES", left)


async def test_a_resume_gets_no_new_run_past_those_rules(store):
    sent = []
    graphs = graphs2.graphs(sent)
    for _ in range(2):
        with pytest.raises(GraphInputError):
            await graphs["dropped"].call(graphs2.MESSAGES["dropped"], store=store, run_id="r")
        for name in ("capped", "rejected"):
            assert (await graphs[name].call("t", store=store, run_id=name)).rejected
    assert sent == []
