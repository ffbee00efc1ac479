"""Work that goes on after a failure or a cancellation is recorded, and so not repeated."""

import asyncio
import threading
import time
from contextlib import suppress

import anyio
import pytest

from loopwright import (
    BroadcastFlow,
    Budget,
    CycleFlow,
    Fallback,
    Flow,
    Guard,
    LLMAgent,
    MapFlow,
    Paused,
    Race,
    Timeout,
    as_agent,
    ask_first,
    supervise,
)
from loopwright.core.journal import leftovers
from loopwright.graph import Graph, node
from loopwright.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.anyio
ON_BOTH_STORES = True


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


def as_tool(mail, **options):
    def reply(request):
        last = request.messages[-1]
        return tool_call("mail", to=last.text) if last.role == "user" else last.text

    return LLMAgent(model=ScriptedModel(reply), tools=[mail], **options)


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
    assert (output, sorted(post.sent)) == (["sent to ann", "sent to bad"], ["ann", "bad"])


async def test_so_does_one_in_a_task_group(run):
    post = Post()
    flow = as_agent(lambda to: each_in_a_task(as_agent(post.mail), to), name="all", blocking=False)
    await resumed_after_an_outage(flow, post, run)
    assert sorted(post.sent) == ["ann", "bad"]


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


class SlowPost:
    """Its first mail is under way until the test lets it go, and then has this `fault`."""

    def __init__(self):
        self.begun = []
        self.fault = None
        self.may_end = threading.Event()

    def mail(self, to: str) -> str:
        """Send a mail."""
        self.begun.append(to)
        if len(self.begun) == 1:
            assert self.may_end.wait(30)
            if self.fault:
                raise self.fault
        return f"sent to {to}"

    async def has_begun(self):
        await until(lambda: self.begun)


@pytest.fixture
def post(store):
    post = SlowPost()
    yield post
    post.may_end.set()


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.002)


async def cancel(work, when):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: work)
        await until(when)
        tasks.cancel_scope.cancel()


async def ending_once_waited_for(post, resume, caplog):
    """Resume a run, and let its mail end only when the resume has said that it waits."""

    async def end():
        await until(lambda: "still at work" in caplog.text)
        post.may_end.set()

    caplog.clear()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(end)
        result = await resume
        tasks.cancel_scope.cancel()
    return result


def in_own_task(mail):
    return as_agent(lambda to: each_in_a_task(as_agent(mail), [to]), name="all", blocking=False)


@pytest.mark.parametrize("wrap", [as_agent, as_tool, as_node, in_own_task])
async def test_the_resume_of_a_cancelled_run_waits_for_its_function(wrap, post, run, caplog):
    flow = as_agent(wrap(post.mail))
    await cancel(flow.call("ann", **run), lambda: post.begun)
    assert (await run["store"].run("run")).status == "cancelled"
    await cancel(flow.resume(**run), lambda: "still at work" in caplog.text)
    result = await ending_once_waited_for(post, flow.resume(**run), caplog)
    assert post.begun == ["ann"]
    assert result.output == (None if wrap is in_own_task else "sent to ann")


async def test_a_function_that_then_fails_is_tried_again(post, run, caplog):
    post.fault = ConnectionError()
    flow = as_agent(post.mail)
    await cancel(flow.call("ann", **run), lambda: post.begun)
    result = await ending_once_waited_for(post, flow.resume(**run), caplog)
    assert (result.output, post.begun) == ("sent to ann", ["ann", "ann"])


async def test_an_approved_tool_has_no_unknown_outcome(post, run, caplog):
    agent = as_tool(post.mail, permissions=[ask_first("mail")])
    with pytest.raises(Paused) as paused:
        await agent.call("ann", **run)
    answers = {paused.value.questions[0].id: True}
    await cancel(agent.resume(**run, answers=answers), lambda: post.begun)
    result = await ending_once_waited_for(post, agent.resume(**run), caplog)
    assert (result.output, post.begun) == ("sent to ann", ["ann"])


async def test_a_supervisor_hands_on_a_run_whose_function_is_at_work(post, run, caplog):
    flow = as_agent(post.mail)
    await flow.submit("ann", **run)
    await cancel(supervise([flow], store=run["store"]), lambda: post.begun)
    await ending_once_waited_for(post, supervise([flow], store=run["store"], once=True), caplog)
    assert ((await run["store"].run("run")).status, post.begun) == ("finished", ["ann"])


@pytest.mark.parametrize("writes", [False, True])
async def test_in_a_workspace_it_runs_again_only_if_its_writes_were_undone(
    writes, post, run, tmp_path
):
    (folder := tmp_path / "folder").mkdir()

    def mail(to):
        if writes:
            (folder / "copy").write_text(to)
        return post.mail(to)

    flow = as_agent(mail)
    await cancel(flow.call("ann", workspace=folder, **run), lambda: post.begun)
    post.may_end.set()
    await flow.resume(workspace=folder, **run)
    assert (len(post.begun), (folder / "copy").exists()) == (1 + writes, writes)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("in_gather", [False, True])
async def test_a_slow_function_holds_up_no_error(in_gather, post, run, caplog, monkeypatch):
    monkeypatch.setattr(leftovers, "PATIENCE", 0.01)
    failures = [ConnectionError()]

    async def fragile(_):
        await post.has_begun()
        if failures:
            raise failures.pop()

    async def jobs(to):
        tasks.extend(asyncio.create_task(as_agent(job).call(to)) for job in (post.mail, fragile))
        return [each.output for each in await asyncio.gather(*tasks[-2:])]

    tasks = []
    flow = as_agent(jobs) if in_gather else BroadcastFlow([post.mail, fragile])
    with pytest.raises(ConnectionError):
        await flow.call("ann", **run)
    result = await ending_once_waited_for(post, flow.resume(**run), caplog)
    assert (result.output, post.begun) == (["sent to ann", None], ["ann"])
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.mark.steady_clock
@pytest.mark.parametrize("options", [{}, {"run_id": "inner"}], ids=["alone", "nested"])
async def test_a_timeout_holds_up_neither_the_error_nor_the_store(options, post, run):
    async def send(to):
        return await as_agent(post.mail).call(to, **options)

    flow = Timeout(send, 0.2)
    for _ in range(2):
        with pytest.raises(TimeoutError):
            await flow.call("ann", **run)
    await run["store"].aclose()
    post.may_end.set()
    assert (await Timeout(send, 30).call("ann", **run)).output == "sent to ann"
    assert post.begun == ["ann"]


async def test_closing_the_store_waits_for_the_value(post, run):
    await cancel(as_agent(post.mail).call("ann", **run), lambda: post.begun)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, lambda: (time.sleep(0.05), post.may_end.set()))
        await run["store"].aclose()
        assert "sent to ann" in await journal_of(run)


async def test_aclose_calls_a_subclasss_close(store, monkeypatch):
    closed = []
    monkeypatch.setattr(store, "close", lambda: closed.append(True))
    await store.aclose()
    monkeypatch.undo()
    assert closed


async def test_a_function_that_closes_the_store_does_not_wait_for_itself(post, run):
    closed = []

    def mail(to):
        post.mail(to)
        closed.append(run["store"].close())

    await cancel(as_agent(mail).call("ann", **run), lambda: post.begun)
    post.may_end.set()
    await until(lambda: closed)


async def journal_of(run):
    return "".join(row.body for row in await run["store"].read("run"))


@pytest.mark.parametrize("end", ["abort", "delete", "erase"])
async def test_such_a_run_can_be_ended_and_then_takes_no_value(end, post, run):
    store = run["store"]
    flow = as_agent(post.mail)
    await cancel(flow.call("ann", tags={"user": "7"}, **run), lambda: post.begun)
    await (store.erase(tags={"user": "7"}) if end == "erase" else getattr(store, end)("run"))
    if end != "abort":
        await flow.call("bob", **run)
    post.may_end.set()
    await store.aclose()
    assert "sent to ann" not in await journal_of(run)


async def test_a_late_value_does_not_land_where_a_guard_has_emptied(post, run):
    is_up = anyio.Event()

    async def phone(_):
        await is_up.wait()
        return "phoned"

    flow = Guard(Race([post.mail, phone]), output=str.upper)
    await cancel(flow.call("ann", **run), lambda: post.begun)
    is_up.set()
    assert (await flow.resume(**run)).output == "PHONED"
    post.may_end.set()
    await run["store"].aclose()
    assert "sent to ann" not in await journal_of(run)


class GoesOn(Flow):
    async def orchestrate(self, context, message):
        with suppress(TimeoutError):
            await context.step(self.parts[0], message, timeout=0.1)
        await context.step(self.parts[1], message)
        return await context.step(self.parts[2], message)


@pytest.mark.steady_clock
@pytest.mark.parametrize("kind", ["timeout", "race"])
async def test_what_the_run_has_got_over_is_not_kept(kind, post, run):
    stuck = []

    async def phone(_):
        await post.has_begun()
        return "phoned"

    async def log(_):
        stuck.append(True)
        await anyio.sleep_forever()

    flow = Race([post.mail, phone]) >> log if kind == "race" else GoesOn([post.mail, phone, log])
    await cancel(flow.call("ann", **run), lambda: stuck)
    post.may_end.set()
    await run["store"].aclose()
    assert "sent to ann" not in await journal_of(run)
