"""Work that goes on beside a failure is recorded, so a resume does not repeat it."""

import asyncio
import threading
import time

import anyio
import pytest

from loopwright import (
    BroadcastFlow,
    Budget,
    CycleFlow,
    Fallback,
    LLMAgent,
    MapFlow,
    Timeout,
    as_agent,
)
from loopwright.core.journal import leftovers
from loopwright.graph import Graph, node
from loopwright.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.anyio


class Post:
    """Fails for "bad" while Ann's mail is under way, which takes a little longer."""

    def __init__(self):
        self.sent = []
        self.is_down = True
        self.has_begun = threading.Event()

    def mail(self, to: str) -> str:
        """Send a mail."""
        if to == "bad" and self.is_down:
            self.has_begun.wait(5)
            raise ConnectionError
        self.has_begun.set()
        time.sleep(0.05 * self.is_down)
        self.sent.append(to)
        return f"sent to {to}"


def as_tool(mail):
    def reply(request):
        last = request.messages[-1]
        return tool_call("mail", to=last.text) if last.role == "user" else last.text

    return LLMAgent(model=ScriptedModel(reply), tools=[mail])


def as_node(mail):
    async def send(to):
        return (await graph.call({"to": to}))["sent"]

    graph = Graph([node(mail, output_name="sent")])
    return send


async def each_in_a_task(work, items):
    async with anyio.create_task_group() as tasks:
        for item in items:
            tasks.start_soon(work.call, item)


async def resumed_after_an_outage(flow, post, run):
    with pytest.raises((ConnectionError, ExceptionGroup)):
        await flow.call(["ann", "bad"], **run)
    post.is_down = False
    return (await flow.call(["ann", "bad"], **run)).output


@pytest.mark.parametrize("wrap", [as_agent, as_tool, as_node])
async def test_a_plain_function_beside_a_failure_runs_once(wrap, run):
    post = Post()
    output = await resumed_after_an_outage(MapFlow(wrap(post.mail)), post, run)
    assert (output, post.sent) == (["sent to ann", "sent to bad"], ["ann", "bad"])


async def test_so_does_one_in_a_task_group(run):
    post = Post()
    flow = as_agent(lambda to: each_in_a_task(as_agent(post.mail), to), name="all", blocking=False)
    await resumed_after_an_outage(flow, post, run)
    assert post.sent == ["ann", "bad"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_job_that_gather_leaves_ends_its_step_and_starts_no_other(steps, run):
    post = Post()
    job = as_agent(post.mail) >> steps("log")

    async def jobs(items):
        return await asyncio.gather(*map(job.call, items))

    await resumed_after_an_outage(as_agent(jobs), post, run)
    assert (post.sent, steps.runs["log"]) == (["ann", "bad"], 2)


async def test_a_loop_that_its_budget_stops_keeps_the_mail_that_was_under_way(run):
    post = Post()

    def until_mailing(_):
        post.has_begun.wait(5)
        post.has_begun.clear()
        return "Write."

    writer = LLMAgent(model=ScriptedModel(lambda _: "Done."))
    flow = CycleFlow([BroadcastFlow([post.mail, until_mailing >> writer >> writer]), len], cycles=2)
    for requests in (3, 9):
        await flow.call("ann", budget=Budget(requests=requests), **run)
    assert len(post.sent) == 2


async def test_a_timeout_that_the_run_got_over_stands(steps, run):
    post = Post()
    flow = Fallback([Timeout(post.mail, 0.01), steps("call")]) >> steps("log")
    steps.down.add("log")
    with pytest.raises(ConnectionError):
        await flow.call("ann", **run)
    steps.down.clear()
    assert (await flow.call("ann", **run)).output == "ann call log"


@pytest.mark.parametrize("cause", ["a failure", "a timeout"])
async def test_a_function_that_hangs_does_not_hold_up_the_error(cause, run, monkeypatch):
    has_begun, is_over = threading.Event(), threading.Event()
    ended = []

    def work(item):
        if item == "bad":
            has_begun.wait(5)
            raise ConnectionError
        has_begun.set()
        ended.append(is_over.wait(10))

    flow = Timeout(work, 0.01)
    if cause == "a failure":
        flow = MapFlow(work)
        monkeypatch.setattr(leftovers, "PATIENCE", 0.02)
    with pytest.raises((ConnectionError, TimeoutError)):
        await flow.call(["ann", "bad"], **run)
    assert not ended
    is_over.set()
