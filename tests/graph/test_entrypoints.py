"""A loop begins at its entrypoint, however it is listed."""

from itertools import permutations

import pytest

from loopwright import Graph
from tests.support.graphs import gate, step, traced

pytestmark = pytest.mark.anyio

judge = step("judge", "ok", lambda draft: draft.endswith("+"))
decide = gate("decide", ["revise", "publish"], lambda ok: "publish" if ok else "revise")
revise = step("revise", "draft", lambda draft: draft + "+")
publish = step("publish", "page", lambda draft: f"<{draft}>")


@pytest.mark.parametrize(
    ("nodes", "branch"),
    [
        ([judge, decide, revise, publish], "revise"),
        (
            [
                judge,
                gate("decide", ["revise", "publish"], lambda ok, n=0: decide(ok)),
                step("revise", ("draft", "n"), lambda draft, ok, n=0: (draft + "+", n + 1)),
                publish,
            ],
            "revise",
        ),
        (
            [
                judge,
                gate("decide", ["advise", "publish"], lambda ok: "publish" if ok else "advise"),
                step("advise", "notes", lambda draft: "+"),
                step("revise", "draft", lambda draft, notes: draft + notes),
                publish,
            ],
            "advise revise",
        ),
    ],
    ids=["plain", "counting", "two steps"],
)
async def test_a_loop_begins_at_its_entrypoint_in_every_listing(nodes, branch):
    for listing in permutations(nodes):
        graph = Graph(listing, entrypoint="judge")
        assert (await traced(graph, "t+"))[1] == "judge decide publish", listing
        result, trace = await traced(graph, "t")
        assert (trace, result["page"]) == (f"judge decide {branch} judge decide publish", "<t+>")


async def test_an_entrypoint_may_follow_a_first_draft():
    write = step("write", "draft", lambda topic: topic)
    for listing in permutations([judge, decide, revise, publish]):
        result, trace = await traced(Graph([write, *listing], entrypoint="judge"), "t")
        assert (trace, result["page"]) == ("write judge decide revise judge decide publish", "<t+>")
