import sqlite3
import subprocess
from contextlib import closing
from dataclasses import dataclass
from uuid import UUID, uuid4

import anyio
import pytest
from pydantic import BaseModel, Field

from loopwright import (
    RUN_AGAIN,
    Budget,
    BudgetExceeded,
    ConfigError,
    CycleFlow,
    Deny,
    Image,
    InvalidOutputError,
    LLMAgent,
    MapFlow,
    Message,
    OutcomeUnknown,
    Paused,
    ReplayError,
    State,
    StoppedByFinish,
    StoppedByPermission,
    as_agent,
    ask,
    ask_first,
    current_call,
    default_loop,
    loop,
    tool,
    waiting_for_user,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import tool_call
from tests.support.conversations import by_position, read_page, reader, results, scripted, texts
from tests.support.fork_server import PYTHON

pytestmark = pytest.mark.anyio


@dataclass
class Point:
    x: int


@pytest.fixture
async def run(empty_store_file):
    async with SQLiteStore(empty_store_file) as store:
        yield lambda agent, **options: agent.call("Go.", store=store, run_id="r", **options)


async def questions_of(call):
    with pytest.raises(Paused) as paused:
        await call
    return paused.value.questions


def essence(result):
    return result.output, result.usage, result.stopped, result.completed, result.state.messages


async def test_a_replay_needs_no_model_and_no_tools(run):
    def submit(x: int, state: State):
        state.add_message(Message.notice("Noted."))
        state.finish(Point(x))
        return Image.from_bytes(b"GIF8")

    script = "", "{", [tool_call("nothing"), tool_call("submit", x="?")], tool_call("submit", x=1)
    first = await run(scripted(*script, tools=[submit], output_type=Point))
    assert (first.stopped, first.state.messages[-1].text) == (StoppedByFinish(Point(1)), "Noted.")
    again = await run(scripted(system_prompt="A new prompt.", output_type=Point))
    assert essence(again) == essence(first)


async def test_a_reply_that_no_longer_fits_its_type_names_the_step(run):
    await run(scripted({"x": 1}, name="bot", output_type=Point))
    assert (await run(scripted(name="bot", output_type=Point))).output == Point(1)
    with pytest.raises(ReplayError, match=r"'bot'.*no longer a valid int"):
        await run(scripted(name="bot", output_type=int))


async def test_a_run_that_failed_on_invalid_replies_resumes_with_a_better_model(run):
    with pytest.raises(InvalidOutputError):
        await run(scripted("a", "b", "c", output_type=Point))
    result = await run(scripted({"x": 1}, output_type=Point))
    assert (result.output, result.usage.requests) == (Point(1), 4)


@pytest.mark.parametrize("options", [{"context_window": 1000}, {"fits": 800}])
async def test_a_run_stopped_at_any_request_ends_like_an_unbroken_one(run, options):
    def agent():
        model = reader(9, **options)
        return LLMAgent(model=model, tools=[read_page]), model

    whole = await agent()[0].call("Go.")
    for requests in range(1, 30):
        try:
            result = await run(agent()[0], budget=Budget(requests=requests * 3))
            break
        except BudgetExceeded:
            continue
    assert requests > 2
    assert (result.output, result.state.messages) == (whole.output, whole.state.messages)
    if "context_window" in options:  # a summary in pieces starts again when it is interrupted
        assert result.usage == whole.usage


async def test_a_larger_budget_makes_the_next_request(run):
    with pytest.raises(BudgetExceeded):
        await run(LLMAgent(model=reader(9), tools=[read_page]), budget=Budget(requests=3))
    model = reader(3)
    result = await run(LLMAgent(model=model, tools=[read_page]), budget=Budget(requests=4))
    assert (len(model.requests), result.usage.requests) == (1, 4)


@pytest.mark.parametrize("windows", [(1000, 100_000), (100_000, 1000)])
async def test_a_new_window_does_not_change_the_past(run, windows):
    first, again = [
        await run(LLMAgent(model=reader(9, context_window=window), tools=[read_page]))
        for window in windows
    ]
    assert essence(again) == essence(first)


@pytest.mark.parametrize("denied_first", [True, False])
async def test_new_permissions_do_not_change_the_past(run, denied_first):
    ran = []

    def agent(deny):
        rules = [lambda call: Deny("No.", stop=True)] if deny else []
        act = tool(lambda: ran.append(1), name="act")
        return LLMAgent(model=by_position(tool_call("act"), "Ok"), tools=[act], permissions=rules)

    first, again = await run(agent(denied_first)), await run(agent(not denied_first))
    assert isinstance(first.stopped, StoppedByPermission) == denied_first
    assert (essence(again), len(ran)) == (essence(first), 0 if denied_first else 1)


async def test_the_denial_of_a_permission_that_asked_outlasts_that_permission(run):
    async def careful(call):
        return Deny(await ask("Why not?"), stop=True)

    def agent(*permissions):
        act = tool(lambda: 1 / 0, name="act")
        return LLMAgent(model=by_position(tool_call("act")), tools=[act], permissions=permissions)

    first = await run(agent(careful), human=lambda question: "Too risky.")
    assert essence(await run(agent())) == essence(first)


async def test_approvals_in_one_batch_pause_together_and_hold_up_nothing(run):
    ran = []

    @tool(at_most_once=True)
    async def pay(amount: int):
        ran.append(amount)

    async def look():
        ran.append("look")

    batch = [tool_call("pay", amount=1), tool_call("pay", amount=2), tool_call("look")]
    model = by_position(batch, "Done.")
    agent = LLMAgent(model=model, tools=[pay, look], permissions=[ask_first("pay")])
    one, two = await questions_of(run(agent))
    assert (one.data.args, two.data.args, ran) == ({"amount": 1}, {"amount": 2}, ["look"])
    [left] = await questions_of(run(agent, answers={two.id: True}))
    assert (left.id, ran) == (one.id, ["look", 2])
    result = await run(agent, answers={one.id: False})
    assert [m.is_error for m in results(result)] == [True, False, False]
    assert (ran, len(model.requests)) == (["look", 2], 2)
    unguarded = LLMAgent(model=model, tools=[pay, look])
    assert (essence(await run(unguarded)), ran) == (essence(result), ["look", 2])


async def test_an_approval_deep_in_a_custom_flow_holds_back_the_next_step(run):
    ran = []
    pay = tool(lambda: ran.append("pay"), name="pay", sequential=True)
    batch = [tool_call("pay"), tool_call("pay")]
    clerk = LLMAgent(name="clerk", model=by_position(batch, "Paid."), tools=[pay])
    model = by_position(tool_call("clerk", message="Pay."), "Done.")
    boss = LLMAgent(name="boss", model=model, tools=[clerk], permissions=[ask_first("pay")])

    @as_agent
    async def job(message):
        await CycleFlow([boss]).call(message)
        await as_agent(ran.append).call("after")

    [first] = await questions_of(run(job))
    assert (first.path, ran) == ("job/cycle/cycle 1/boss/turn 1/clerk/clerk/turn 1/pay", [])
    [second] = await questions_of(run(job, answers={first.id: True}))
    result = await run(job, answers={second.id: True})
    assert (ran, result.usage.requests) == (["pay", "pay", "after"], 4)


async def test_a_changed_tool_runs_only_as_it_was_approved(run):
    ran = []

    def old(amount: int, currency: str = "EUR"): ...

    def new_default(amount: int, currency: str = "USD"):
        ran.append((amount, currency))

    def new_parameter(amount: int, currency: str = "EUR", fee: int = 9):
        ran.append(fee)

    def agent(a, b):
        model = by_position([tool_call("a", amount=1), tool_call("b", amount=2)], "Done.")
        tools = [tool(a, name="a"), tool(b, name="b")]
        return LLMAgent(model=model, tools=tools, permissions=[ask_first("*")])

    answers = {question.id: True for question in await questions_of(run(agent(old, old)))}
    result = await run(agent(new_default, new_parameter), answers=answers)
    assert ran == [(1, "EUR")]
    assert "has changed since" in results(result)[1].text


async def test_a_tool_that_asks_runs_again_and_changes_the_state_once(run):
    async def consult(state: State):
        state.add_message(Message.notice("Asked."))
        return await ask("Which?")

    model = by_position(tool_call("consult"), "Done.")
    [question] = await questions_of(run(LLMAgent(model=model, tools=[consult])))
    result = await run(LLMAgent(model=model, tools=[consult]), answers={question.id: "Red"})
    assert texts(result.state.messages[2:]) == ["Red", "Asked.", "Done."]
    with pytest.raises(ReplayError, match="no tool 'consult'"):
        await run(LLMAgent(model=model))


async def test_an_at_most_once_tool_cannot_pause_half_way(run):
    @tool(at_most_once=True)
    async def pay():
        await ask("Sure?")

    with pytest.raises(ConfigError, match="at_most_once"):
        await run(scripted(tool_call("pay"), tools=[pay]))


async def test_an_interrupted_tool_runs_again_with_the_same_key_and_is_not_replaying(run):
    seen = []

    async def send():
        seen.append((current_call().key, current_call().replaying))
        if len(seen) == 1:
            scope.cancel()
            await anyio.sleep_forever()

    agent = LLMAgent(model=by_position(tool_call("send"), "Done."), tools=[send])
    with anyio.CancelScope() as scope:
        await run(agent)
    assert texts(results(await run(agent))) == ["Done."]
    assert seen == [(seen[0][0], False)] * 2


CRASH = """
import os, sys
from loopwright import LLMAgent, tool
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call

pay = tool(lambda: os._exit(9), name="pay", at_most_once=True)
agent = LLMAgent(model=ScriptedModel([tool_call("pay")]), tools=[pay])
agent.call_sync("Go.", store=SQLiteStore(sys.argv[1]), run_id="r")
"""


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("answer", "told"), [({"id": 7}, '{"id": 7}'), (RUN_AGAIN, "again")])
async def test_an_at_most_once_tool_is_uncertain_after_a_crash(run, tmp_path, answer, told):
    assert subprocess.run([*PYTHON, "-c", CRASH, tmp_path / "runs.db"]).returncode == 9
    pay = tool(lambda: "again", name="pay")  # the record counts, not today's option
    agent = LLMAgent(model=by_position(None, "Done."), tools=[pay])
    with pytest.raises(OutcomeUnknown, match="turn 1/pay") as info:
        await run(agent)
    assert texts(results(await run(agent, answers={info.value.id: answer}))) == [told]
    assert texts(results(await run(agent))) == [told]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_journal_grows_linearly(tmp_path):
    async def size(turns):
        path = tmp_path / f"{turns}.db"
        long = loop(until=waiting_for_user, limit=999)(default_loop.turn)
        async with SQLiteStore(path) as store:
            await LLMAgent(model=reader(turns), tools=[read_page], loop=long).call(
                "Go", store=store
            )
        with closing(sqlite3.connect(path)) as database:
            return sum(map(len, database.iterdump()))

    assert await size(80) <= 2.2 * await size(40)


@pytest.mark.parametrize("interruption", ["pause", "failure", "collected"])
@pytest.mark.parametrize("stop", [False, True])
async def test_a_new_denial_stops_a_call_that_has_yet_to_run(empty_store_file, interruption, stop):
    ran = []

    def flow(pay, *permissions):
        model = by_position(tool_call("pay"), "Done.")
        agent = LLMAgent(model=model, tools=[tool(pay, name="pay")], permissions=permissions)
        return MapFlow(agent, errors="collect" if interruption == "collected" else "raise")

    async with SQLiteStore(empty_store_file) as store:
        old = flow(lambda: 1 / 0, *([ask_first("pay")] if interruption == "pause" else []))
        answers = {}
        try:
            await old.call(["Go."], store=store, run_id="r")
        except Paused as paused:
            answers = {paused.questions[0].id: True}
        except ZeroDivisionError:
            pass
        new = flow(lambda: ran.append(1), lambda call: Deny("Frozen.", stop=stop))
        first = await new.resume("r", store=store, answers=answers, retry_failed=True)
        again = await flow(lambda: ran.append(1)).resume("r", store=store)
    assert (texts(results(first.steps[0])), ran) == (["Not allowed: Frozen."], [])
    assert isinstance(first.steps[0].stopped, StoppedByPermission) == stop
    assert essence(again.steps[0]) == essence(first.steps[0])


async def test_a_call_that_now_needs_approval_does_not_run_without_it(run):
    ran = []

    def agent(pay, *permissions):
        model = by_position(tool_call("pay"), tool_call("pay"), "Done.")
        return LLMAgent(model=model, tools=[tool(pay, name="pay")], permissions=permissions)

    with pytest.raises(ZeroDivisionError):
        await run(agent(lambda: 1 / 0))
    guarded = agent(lambda: ran.append(1), ask_first("pay"))
    [question] = await questions_of(run(guarded))
    assert ran == []
    result = await run(guarded, answers={question.id: True})
    assert "needs a person's approval" in results(result)[0].text
    assert ran == [1]


async def test_a_replay_consults_no_permission(run):
    def agent(*permissions):
        model = by_position(tool_call("read_page", n=1), tool_call("helper", message="Go"), "Ok")
        helper = scripted("Helped.", name="helper")
        return LLMAgent(model=model, tools=[read_page, helper], permissions=permissions)

    first = await run(agent())
    assert essence(await run(agent(lambda call: 1 / 0))) == essence(first)


class Payment(BaseModel):
    amount: int = Field(alias="Amount")
    reference: UUID = Field(default_factory=uuid4)


async def test_an_approved_argument_with_an_alias_and_a_fresh_default_runs_as_shown(run):
    def pay(payment: Payment):
        return str(payment.reference)

    model = by_position(tool_call("pay", payment={"Amount": 1}), "Done.")
    agent = LLMAgent(model=model, tools=[pay], permissions=[ask_first("pay")])
    [question] = await questions_of(run(agent))
    result = await run(agent, answers={question.id: True})
    assert texts(results(result)) == [question.data.args["payment"]["reference"]]
