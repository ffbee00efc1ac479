"""Which part of a graph's values is rejected work, and what a loop's judge does to such work."""

from tempfile import TemporaryDirectory

import pytest

import loopwright as lw
from loopwright import Flow, Verdict, as_agent
from loopwright.stores import SQLiteStore
from tests.flows.test_rejected_work import Sender, approve, rude
from tests.support.graphs import gate, step

pytestmark = pytest.mark.anyio

HELD = ("rude draft", False, [])
SENT = ("sent", True, ["rude draft"])


async def outcome(make):
    """Return how `make(send)` ends, and what it sends, which is the same however it is run."""
    outcomes = []
    with TemporaryDirectory() as folder, SQLiteStore(f"{folder}/runs.db") as store:
        stored = {"store": store, "run_id": "r"}
        for options in ({}, {"on_event": repr}, stored, stored):
            if len(outcomes) < 3:  # a replay sends nothing more
                sender = Sender()
            result = await as_agent(make(as_agent(sender))).call("x", **options)
            assert result.completed != result.rejected
            outcomes.append((result.output, result.completed, sender.sent))
    assert outcomes == outcomes[:1] * 4
    return outcomes[0]


def with_context(body):
    class Own(Flow):
        async def orchestrate(self, context, message):
            return await body(context, self.parts[0])

    return lambda send: Own([send])


def graph_with_loop():
    return lw.Graph(
        [
            step("title", "title", lambda topic: "A title"),
            step("write", "draft", lambda title, draft="": "rude draft"),
            step("judge", "verdict", lambda draft: Verdict(False, "Rude.")),
            gate("again", ["write", lw.END], lambda verdict: lw.END),
        ]
    )


def graph_with_rejected_node():
    title = step("title", "title", lambda topic: "A title")
    write = lw.node(rude(), input_name="title", output_name="draft")
    return lw.Retry(lw.Graph([title, write, step("post", "posted", lambda draft: "posted")]))


@pytest.mark.parametrize("graph", [graph_with_loop, graph_with_rejected_node])
@pytest.mark.parametrize("name", ["topic", "title", "draft"])
async def test_the_good_values_of_a_rejected_graph_go_on(graph, name):
    async def takes(_):
        return (await graph().call("cats"))[name]

    assert (await outcome(lambda _: takes))[1] == (name != "draft")


def advised(*, revise=str, reply="Be kinder.", is_made_inside=False, finishes=False):
    async def body(context, send):
        draft = "x" if is_made_inside else (await context.step(rude(), "x")).output
        rounds = context.rounds("round", 2)
        for round in rounds:
            if draft == "x":
                draft = (await round.step(rude(), draft)).output
            if (await round.judge(lambda _: reply, draft)).output == approve(draft):
                break
            draft = (await round.step(revise, draft)).output
        if finishes:
            return rounds.finish(needs_approval=False)
        return await context.step(send, draft)

    return with_context(body)


@pytest.mark.parametrize("is_made_inside", [False, True])
async def test_advice_does_not_make_good_a_draft_that_was_rejected_earlier(is_made_inside):
    assert await outcome(advised(is_made_inside=is_made_inside)) == HELD
    assert await outcome(advised(is_made_inside=is_made_inside, finishes=True)) == HELD


async def test_but_a_revision_or_an_approval_in_that_loop_does():
    assert await outcome(advised(revise="{}!".format)) == ("sent", True, ["rude draft!!"])
    assert await outcome(advised(reply=Verdict(True))) == SENT
