"""`supervise` and `submit`."""

import logging
import math
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from loopwright import (
    Budget,
    ConfigError,
    CycleFlow,
    Flow,
    LLMAgent,
    Paused,
    ReplayError,
    SequentialFlow,
    Timeout,
    as_agent,
    ask,
    current_call,
    read_result,
    sleep,
    supervise,
)
from loopwright.core.agents import supervisor
from loopwright.stores import read_run
from loopwright.testing import ScriptedModel, tool_call
from tests.support.clocks import move_clock
from tests.support.one_loop import one_loop
from tests.support.stores import process, sql, together

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("empty_store_file")]


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(supervisor, "POLL", 0.02)


def make_due(location):
    sql(location, "UPDATE loopwright_runs SET due = 0 WHERE due IS NOT NULL")


def kill(location, run_id):
    """Leave a run's row as a process on another machine does when it dies."""
    owner = '["elsewhere", "", 1, "1", "token"]'
    sql(
        location,
        f"UPDATE loopwright_runs SET status = 'running', owner = '{owner}', expires = 0, "
        f"due = NULL WHERE id = '{run_id}'",
    )


async def status(store, run_id):
    return (await store.run(run_id)).status


def noting(name, seen):
    async def step(message):
        seen.append((name, message))
        return message

    return as_agent(step, name=name)


async def test_a_submitted_run_gets_its_options_budget_and_tags(store):
    async def greet(name):
        return f"{current_call().context} greets {name}"

    flow = as_agent(greet)
    run_id = await flow.submit("Ada", store=store, tags={"tenant": "acme"}, budget=Budget(usd=1))
    assert await status(store, run_id) == "pending"

    async def options(info):
        return {"context": info.tags["tenant"]}

    await supervise([flow], store=store, options=options, once=True)
    assert (await read_result(run_id, store=store)).output == "acme greets Ada"


async def approved_payment(store, **options):
    async def approve(order):
        return await ask("Pay?", bool)

    async def pay(approved):
        return f"paid {current_call().context}"

    flow = SequentialFlow([approve, pay], name="refund")
    with pytest.raises(Paused) as pause:
        await flow.call("A7", store=store, run_id="r", **options)
    await store.answer("r", {pause.value.questions[0].id: True})
    return flow


async def test_a_context_that_is_a_tag_comes_back_also_in_a_fork(store):
    flow = await approved_payment(store, context="ada", tags={"a": "bob", "user": "ada"})
    await supervise([flow], store=store, once=True)
    await flow.submit_fork("r", store=store, before="pay", new_id="fork")
    await supervise([flow], store=store, once=True)
    for run_id in ("r", "fork"):
        assert (await read_result(run_id, store=store)).output == "paid ada"


@pytest.mark.parametrize("context", ["ada", None])
async def test_a_run_waits_for_a_supervisor_that_has_its_context(store, location, caplog, context):
    flow = await approved_payment(store, context="ada", tags={"user": "bob"})
    await supervise([flow], store=store, once=True)
    assert (await status(store, "r"), "began with a context" in caplog.text) == ("paused", True)
    assert isinstance((await read_run("r", store=store)).setback, ConfigError)
    make_due(location)
    await supervise([flow], store=store, options={"context": context}, once=True)
    assert (await read_result("r", store=store)).output == f"paid {context}"
    assert (await read_run("r", store=store)).setback is None


async def test_submitting_twice_gives_one_run(store):
    seen = []
    flow = noting("work", seen)
    ids = await together(*(flow.submit(1, store=store, run_id="r") for _ in range(3)))
    await supervise([flow], store=store, once=True)
    await flow.submit(1, store=store, run_id="r")
    await supervise([flow], store=store, once=True)
    assert ids == ["r"] * 3
    assert seen == [("work", 1)]
    with pytest.raises(ReplayError):
        await flow.submit(2, store=store, run_id="r")


async def test_runs_of_other_flows_are_left_alone(store):
    await noting("theirs", []).submit(1, store=store, run_id="r")
    await supervise([noting("ours", [])], store=store, once=True)
    assert await status(store, "r") == "pending"


async def test_two_supervisors_resume_each_run_once(store):
    seen = []

    async def nap(message):
        seen.append(message)
        await sleep(3600)

    flow = as_agent(nap)
    for number in range(20):
        await flow.submit(number, store=store)
    ends = await together(*(supervise([flow], store=store, once=True, concurrency=7) for _ in "ab"))
    assert ends == [None, None]
    assert sorted(seen) == list(range(20))


async def test_a_sleeping_run_is_put_down_and_woken(store, location, monkeypatch):
    seen = []

    async def nap(message):
        await sleep(timedelta(days=30))
        return message

    flow = SequentialFlow([noting("before", seen), nap, noting("after", seen)])
    await flow.submit(1, store=store, run_id="r")
    for _ in range(2):
        await supervise([flow], store=store, once=True)
    info, paused = await store.run("r"), (await read_result("r", store=store)).error
    assert (paused.questions, paused.due) == ((), info.due)
    assert (info.status, seen) == ("paused", [("before", 1)])
    assert abs(info.due - datetime.now(UTC) - timedelta(days=30)) < timedelta(minutes=1)

    make_due(location)  # the database's clock has jumped, and ours has not
    await supervise([flow], store=store, once=True)
    assert (await store.run("r")).due == info.due

    make_due(location)
    move_clock(monkeypatch, days=30)
    await supervise([flow], store=store, once=True)
    assert seen == [("before", 1), ("after", 1)]
    assert await status(store, "r") == "finished"


async def test_a_step_that_has_slept_never_runs_again(store, location, monkeypatch):
    sent = []

    async def remind(number):
        await sleep(3600)
        sent.append(number)
        return number + 1

    flow = CycleFlow([remind], cycles=3)
    await flow.submit(1, store=store, run_id="r")
    for _ in range(4):
        await supervise([flow], store=store, once=True)
        make_due(location)
        move_clock(monkeypatch, hours=1)
    assert sent == [1, 2, 3]


async def test_a_tool_that_sleeps_leaves_the_conversation_as_without_a_pause(
    store, location, monkeypatch
):
    async def wait(seconds: int) -> str:
        """Wait."""
        await sleep(seconds)
        return "waited"

    model = ScriptedModel([tool_call("wait", seconds=3600), "done"])
    agent = LLMAgent(model=model, tools=[wait], name="chat")
    await agent.submit("Wait", store=store, run_id="r", memory_id="ada")
    await supervise([agent], store=store, once=True)
    assert await status(store, "r") == "paused"
    make_due(location)
    move_clock(monkeypatch, hours=1)
    await supervise([agent], store=store, once=True)
    said = [entry.message.text for entry in await store.memory("ada").transcript()]
    assert (said, len(model.requests)) == (["Wait", "", "waited", "done"], 2)


async def test_a_sleep_under_a_timeout_still_times_out(store):
    async def nap(_):
        await sleep(3600)

    flow = Timeout(nap, 0.2)
    await flow.submit(1, store=store, run_id="r")
    await supervise([flow], store=store, once=True)
    assert isinstance((await read_result("r", store=store)).error, TimeoutError)


async def test_an_at_most_once_step_is_not_put_down(store):
    @as_agent(at_most_once=True)
    async def pay(_):
        await sleep(1.1)
        return "paid"

    await pay.submit(1, store=store, run_id="r")
    await supervise([pay], store=store, once=True)
    assert (await read_result("r", store=store)).output == "paid"


async def test_a_killed_run_is_resumed(store, location):
    body = """
        from loopwright import SequentialFlow
        def first(x): return x + 1
        def second(x): os._exit(9)
        await SequentialFlow([first, second], name="job").call(1, store=store, run_id="r")
    """
    with process(location, body) as child:
        assert child.wait() == 9
    seen = []
    flow = SequentialFlow([noting("first", seen), noting("second", seen)], name="job")
    await supervise([flow], store=store, once=True)
    assert seen == [("second", 2)]


class Stuck:
    def __init__(self):
        self.starts, self.reached, self.is_stuck = 0, anyio.Event(), True

    async def call(self, message):
        self.starts += 1
        self.reached.set()
        if self.is_stuck:
            await anyio.sleep_forever()


async def cancel_when_reached(stuck, work):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(work)
        await stuck.reached.wait()
        tasks.cancel_scope.cancel()
    stuck.is_stuck = False


async def test_a_run_cancelled_on_purpose_is_not_resumed(store):
    flow = SequentialFlow([stuck := Stuck()])
    await cancel_when_reached(stuck, lambda: flow.call(1, store=store, run_id="r"))
    await supervise([flow], store=store, once=True)
    assert (await status(store, "r"), stuck.starts) == ("cancelled", 1)


async def test_a_cancelled_supervisor_hands_its_runs_on(store):
    flow = SequentialFlow([stuck := Stuck()])
    await flow.submit(1, store=store, run_id="r")
    await cancel_when_reached(stuck, lambda: supervise([flow], store=store))
    await supervise([flow], store=store, once=True)
    assert (await status(store, "r"), stuck.starts) == ("finished", 2)


async def test_a_failed_run_is_not_tried_again(store, caplog):
    tries = []

    async def fail(message):
        tries.append(message)
        raise ValueError("no")

    await as_agent(fail).submit(1, store=store, run_id="r")
    for _ in range(2):
        await supervise([fail], store=store, once=True)
    assert (await status(store, "r"), tries) == ("failed", [1])
    assert "Run 'r' stopped with an error" in caplog.text


async def test_a_loop_that_its_account_has_stopped_is_logged_and_can_go_on(store, caplog):
    model = ScriptedModel(lambda _: "hi")
    flow = CycleFlow([LLMAgent(model=model)], cycles=math.inf)
    await flow.submit("go", store=store, run_id="r", budget=Budget(requests=2, account="jan"))
    await supervise([flow], store=store, once=True)
    assert "Run 'r' has ended because its budget is spent" in caplog.text

    await flow.submit_resume("r", store=store, budget=Budget(requests=2, account="feb"))
    await supervise([flow], store=store, once=True)
    assert (len(model.requests), (await store.spending("feb")).requests) == (4, 2)


async def test_a_run_that_keeps_crashing_is_set_aside(store, location):
    async def nap(_):
        await sleep(3600)

    await as_agent(nap).submit(1, store=store, run_id="r")
    await supervise([nap], store=store, once=True)
    statuses = []
    for _ in range(5):
        kill(location, "r")
        await supervise([nap], store=store, once=True)
        statuses.append(await status(store, "r"))
    assert statuses == ["paused"] * 4 + ["failed"]
    assert "set aside" in str((await read_result("r", store=store)).error)
    assert (await store.run("r")).due is None


async def test_runs_that_have_crashed_twice_are_resumed_one_by_one(store, location):
    at_work, most = set(), []

    async def nap(name):
        at_work.add(name)
        await anyio.sleep(0.05)
        most.append(len(at_work))
        at_work.remove(name)
        await sleep(3600)

    for name in "abc":
        await as_agent(nap).submit(name, store=store, run_id=name)
    for _ in range(4):
        most.clear()
        await supervise([nap], store=store, once=True)
        for name in "abc":
            kill(location, name)
    assert most == [1, 1, 1]


async def test_a_submitted_run_is_erased_with_its_memory(store):
    await noting("work", []).submit(1, store=store, memory_id="ada")
    assert await store.erase("ada")
    assert await store.runs() == []


async def test_a_long_loop_keeps_its_timers(store, location, monkeypatch):
    seen = []

    class Daily(Flow):
        async def orchestrate(self, context, message):
            for day in context.rounds("day", 900):
                message = (await day.step(self.parts[0], message)).output
                await day.sleep(3600 if message % 300 == 0 else 0)
            return message

    async def count(number):
        seen.append(number)
        return number + 1

    flow = Daily([count])
    await flow.submit(0, store=store, run_id="r")
    for wanted in (300, 600, 900):
        for _ in range(2):
            make_due(location)
            await supervise([flow], store=store, once=True)
            assert len(seen) == wanted
        move_clock(monkeypatch, hours=1)


async def test_crashes_with_progress_between_them_do_not_count(store, location, monkeypatch):
    async def nap(message):
        await sleep(3600)
        return message + 1

    flow = CycleFlow([nap], cycles=7)
    await flow.submit(0, store=store, run_id="r")
    for _ in range(8):
        kill(location, "r")
        await supervise([flow], store=store, once=True)
        move_clock(monkeypatch, hours=1)
    assert (await read_result("r", store=store)).output == 7


async def test_a_run_that_does_not_fit_the_code_waits_for_code_that_does(store, location, caplog):
    async def nap(_):
        await sleep(3600)

    right = SequentialFlow([noting("one", []), nap], name="job")
    wrong = SequentialFlow([noting("other", []), nap], name="job")
    await right.submit(1, store=store, run_id="r")
    await supervise([right], store=store, once=True)
    due = (await store.run("r")).due
    with pytest.raises(ReplayError):
        await wrong.resume("r", store=store)
    assert (await store.run("r")).due == due

    make_due(location)
    with caplog.at_level(logging.WARNING):
        await supervise([wrong], store=store, once=True)
    info = await store.run("r")
    assert info.status == "paused"
    assert datetime.now(UTC) < info.due < due
    assert "no longer fits" in caplog.text

    for _ in range(4):
        make_due(location)
        await supervise([wrong], store=store, once=True)
    assert "ReplayError" in str((await read_result("r", store=store)).error)


async def test_a_damaged_run_is_put_off_and_holds_up_no_other(store, location, caplog):
    flow = noting("work", [])
    await flow.submit(1, store=store, run_id="damaged")
    sql(location, "UPDATE loopwright_entries SET body = 'x'")
    kill(location, "damaged")
    await flow.submit(2, store=store, run_id="sound")
    await supervise([flow], store=store, once=True)
    assert await status(store, "sound") == "finished"
    assert (await store.run("damaged")).due > datetime.now(UTC)
    assert caplog.text.count("Run 'damaged' could not be resumed") == 1


async def test_options_that_fail_lose_no_run(store, location):
    flow = noting("work", [])
    await flow.submit(1, store=store, run_id="r")
    await supervise([flow], store=store, options=lambda info: info.tags["tenant"], once=True)
    assert await status(store, "r") == "pending"
    make_due(location)
    await supervise([flow], store=store, once=True)
    assert await status(store, "r") == "finished"


async def test_a_run_inside_another_is_left_to_it(store, location):
    inner = noting("inner", seen := [])

    async def outer(message):
        await inner.call(message, run_id="inside")

    await as_agent(outer).call(1, store=store, run_id="r")
    sql(location, "DELETE FROM loopwright_entries WHERE key IN ('0', 'outcome')")
    kill(location, "inside")
    await supervise([inner], store=store, once=True)
    assert (await status(store, "inside"), len(seen)) == ("cancelled", 1)


@pytest.mark.parametrize(
    "given", [{"flows": []}, {"store": "runs.db"}, {"options": 3}, {"options": {"run_id": "r"}}]
)
async def test_bad_arguments_are_refused(store, given):
    with pytest.raises(ConfigError):
        await supervise(**{"flows": [str.upper], "store": store, "once": True} | given)


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_run_is_put_down_while_one_inside_it_sleeps(store, location, monkeypatch, depth):
    async def nap(message):
        await sleep(timedelta(days=30))
        return message

    def round_it(inner, run_id):
        async def outer(message):
            return (await inner.call(message, run_id=run_id)).output

        return as_agent(outer)

    flow = SequentialFlow([noting("before", seen := []), nap, noting("after", seen)])
    for number in range(depth):
        flow = round_it(flow, f"inside-{number}")
    await flow.submit(1, store=store, run_id="r")
    with anyio.fail_after(30):
        await supervise([flow], store=store, once=True)
    info = await store.run("r")
    assert (info.status, seen) == ("paused", [("before", 1)])
    assert abs(info.due - datetime.now(UTC) - timedelta(days=30)) < timedelta(minutes=1)

    make_due(location)
    move_clock(monkeypatch, days=30)
    await supervise([flow], store=store, once=True)
    assert (await status(store, "r"), seen) == ("finished", [("before", 1), ("after", 1)])


async def test_only_picks_the_runs_to_take(store):
    flow = noting("step", seen := [])
    for tenant in "abc":
        await flow.submit(tenant, store=store, tags={"tenant": tenant})
    only = {"only": lambda run: run.tags["tenant"] == "c", "concurrency": 1}
    await supervise([flow], store=store, once=True, **only)
    assert seen == [("step", "c")]


@one_loop
async def test_an_answer_ends_the_wait_of_a_killed_run_that_was_put_off(store, location):
    async def confirm(_):
        return await ask("Go on?")

    flow = SequentialFlow([str.upper, confirm], name="job")
    with pytest.raises(Paused) as paused:
        await flow.call("x", store=store, run_id="r")
    kill(location, "r")
    await supervise([SequentialFlow([str.lower, confirm], name="job")], store=store, once=True)
    assert (await store.run("r")).due > datetime.now(UTC)
    await store.answer("r", {paused.value.questions[0].id: "yes"})
    await supervise([flow], store=store, once=True)
    assert await status(store, "r") == "finished"
