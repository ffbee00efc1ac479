"""Work that was rejected, or is missing, reaches no node but a judge or a route."""

import pytest

from loopwright import (
    END,
    Critic,
    CycleFlow,
    Flow,
    Graph,
    InfiniteLoopError,
    Panel,
    Retry,
    StoppedByLimit,
    Verdict,
    as_agent,
    node,
    route,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel
from tests.support.graphs import gate, step, traced

pytestmark = pytest.mark.anyio


class GivesUp(Flow):
    """Ends at its limit with rejected work, or with none."""

    def __init__(self, work):
        super().__init__(name="write")
        self.work = work

    async def orchestrate(self, context, message):
        context.end(StoppedByLimit(2), completed=False, rejected=self.work is not None)
        return self.work


def writer(work="poor"):
    return node(GivesUp(work), input_name="topic", output_name="draft")


send = step("send", "sent", lambda draft: f"sent {draft}")
notify = step("notify", (), lambda topic, sent="": None)
beside = step("beside", "other", lambda topic: 1)


@pytest.mark.parametrize("work", ["poor", None])
@pytest.mark.parametrize("others", [[], [beside]], ids=["alone", "side by side"])
async def test_the_graph_ends_with_the_work_and_its_reason(work, others):
    nodes = [writer(work), send, notify, *others]
    result, ran = await traced(Graph(nodes), "t")
    assert ran == "write" + " beside" * len(others)
    assert (result["draft"], result.completed, result.stopped) == (work, False, StoppedByLimit(2))
    assert (await Graph(nodes, output="sent").call("t")).output == work


async def test_a_cycle_that_ended_rejected_is_such_work():
    refine = CycleFlow([str.upper], observer=lambda _: Verdict(False, "no"), cycles=1)
    result = await Graph([node(refine, input_name="topic", output_name="draft"), send]).call("t")
    assert (result.output, result.rejected) == ({"topic": "t", "draft": "T"}, True)


async def test_it_holds_when_nested_watched_stored_and_replayed(tmp_path):
    outer = Graph([node(Graph([writer()], name="inner")), send])
    async with SQLiteStore(tmp_path / "runs.db") as store:
        first = await outer.call("t", store=store, run_id="r", on_event=lambda _: None)
        again = await outer.resume("r", store=store)
    for result in (first, again):
        assert result.output == {"topic": "t", "draft": "poor"}
        assert (result.rejected, result.stopped) == (True, StoppedByLimit(2))


async def test_it_does_not_leave_the_graph_for_a_later_step():
    result = await (Graph([writer()], output="draft") >> str.upper).call("t")
    assert (result.output, result.completed) == ("poor", False)


async def test_keep_going_hands_it_on():
    result = await Graph([writer(), send], keep_going=True).call("t")
    assert (result["sent"], result.completed) == ("sent poor", False)


async def test_a_route_may_see_it_and_choose_a_node_that_does_without():
    pick = gate("pick", ["send", "spare"], lambda draft: "send" if draft else "spare")
    rest = [pick, send, step("spare", "sent", lambda topic: "sorry")]
    assert (await Graph([writer(None), *rest]).call("t"))["sent"] == "sorry"
    assert (await traced(Graph([writer(), *rest]), "t"))[1] == "write pick"


async def test_a_value_that_replaces_it_goes_on():
    spare = step("spare", "draft", lambda topic: "good", wait_for="draft")
    assert (await Graph([writer(), spare, send]).call("t"))["sent"] == "sent good"


async def test_it_is_not_carried_into_the_next_pass():
    graph = Graph(
        [
            step("plan", "topic", lambda draft="": draft),
            writer(),
            gate("again", ["plan"], lambda draft: "plan"),
        ]
    )
    assert (await traced(graph))[1] == "plan write again"


async def test_no_answer_where_a_choice_or_a_tuple_is_due_ends_the_graph():
    pair = node(GivesUp(None), input_name="topic", output_name=("draft", "title"))
    pick = route(GivesUp(None), input_name="draft", targets=["send", END])
    for first, message in [(pair, "topic"), (pick, "draft")]:
        result, ran = await traced(Graph([first, send]), {message: "t"})
        assert (ran, result.completed, result.stopped) == ("write", False, StoppedByLimit(2))


def approve(draft) -> Verdict:
    return Verdict(True)


def critic():
    return Critic(
        model=ScriptedModel([{"criterion_1": {"reasons": "Ok.", "passed": True}}]),
        criteria=["Fine."],
    )


@pytest.mark.parametrize("make", [lambda: approve, lambda: Retry(Panel([approve])), critic])
async def test_it_goes_to_a_judge_and_on_if_that_accepts_it(make):
    judge = node(make(), input_name="draft", output_name="verdict")
    result = await Graph([writer(), judge, node(send, wait_for="verdict")]).call("t")
    assert (result["sent"], result.rejected) == ("sent poor", False)


async def test_it_stays_if_the_judge_rejects_it_too():
    @node(output_name="verdict")
    def judge(draft) -> Verdict:
        return Verdict(False)

    graph = Graph([writer(), judge, node(send, wait_for="verdict")])
    assert (await traced(graph, "t"))[1] == "write judge"


def capped(*more, last=END, **options):
    """Return a loop that wants three letters, and gives up after `cap` passes."""

    def again(verdict, draft, cap):
        return END if verdict.done else "write" if len(draft) < cap else last

    nodes = [
        step("write", "draft", lambda draft="": draft + "w"),
        step("judge", "verdict", lambda draft: Verdict(len(draft) == 3, "Longer.")),
        gate("again", ["write", END, last], again),
    ]
    return Graph([*nodes, *more], **options)


async def test_a_loop_that_gives_up_on_a_rejection_sends_nothing():
    graph = capped(node(send, after_loop=True), output="sent")
    result = await graph.call(2)
    assert (result.output, result.completed, result.feedback) == ("ww", False, "Longer.")
    result = await graph.call(3)
    assert (result.output, result.completed) == ("sent www", True)
    result = await capped(node(send, after_loop=True), keep_going=True).call(2)
    assert (result["sent"], result.completed) == ("sent ww", False)


async def test_nor_does_a_step_after_that_graph():
    result = await (capped(output="draft") >> as_agent(str.upper)).call(2)
    assert (result.output, result.completed, result.rejected) == ("ww", False, True)


async def test_nor_does_one_that_runs_out_of_passes():
    sent = []
    graph = capped(step("send", (), lambda draft: sent.append(draft), after_loop=True))
    with pytest.raises(InfiniteLoopError):
        await graph.call(9, max_iterations=2)
    assert sent == []


@pytest.mark.parametrize("reader", [lambda draft, verdict: "ran", lambda: "ran"])
async def test_a_node_that_reads_the_verdict_or_none_of_the_work_runs(reader):
    result = await capped(step("report", "report", reader, after_loop=True)).call(2)
    assert (result["report"], result.completed) == ("ran", False)


async def test_the_route_may_choose_a_node_that_mends_the_work():
    mend = step("mend", "draft", lambda draft: draft + " mended", after_loop=True)
    result = await capped(mend, send, last="mend").call(2)
    assert (result["sent"], result.completed) == ("sent ww mended", True)


async def test_a_verdict_outside_a_loop_is_only_a_value():
    graph = Graph([step("judge", "verdict", lambda draft: Verdict(False))])
    assert (await graph.call("d")).completed
