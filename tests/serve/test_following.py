"""Runs that outlive their client or their server, and the clients that follow them."""

import asyncio

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from loopwright import LLMAgent, Message, SequentialFlow, ask, ask_first, current_call
from loopwright.core.journal import writer
from loopwright.serve import exchange, service
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.serve.test_threads import clerk, statuses
from tests.support.serving import Chat, resolved, serving, user_says

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(writer, "HEARTBEAT", 0.02)
    monkeypatch.setattr(exchange, "LOOK", 0.02)


@pytest.fixture
def other(store):
    """The store, as another process has it."""
    with SQLiteStore(store.path) as opened:
        yield opened


def mounted(target, **options):
    return Starlette(routes=[Mount("/", target)], **options)


def halting(go):
    async def script(request):
        await (request.on_text or asyncio.Queue().put)("Good ")
        await go.wait()
        await (request.on_text or asyncio.Queue().put)(f"morning, {current_call().context}")
        return Message("assistant", f"Good morning, {current_call().context}")

    return LLMAgent(name="greeter", model=ScriptedModel(script))


async def test_a_run_outlives_its_client_and_others_catch_up_anywhere(app, other):
    flow = halting(go := asyncio.Event())
    async with (
        serving(app(flow, on_disconnect="continue")) as url,
        serving(app(flow, store=other)) as second,
    ):
        async with Chat(url).saying("Hi", until="Good "):
            pass
        chat = Chat(second)
        async with chat.sending(chat.body(), until="Good "):
            pass  # a follower that leaves stops nothing
        reader = asyncio.create_task(Chat(url).look())
        async with chat.sending(chat.body(), until="Good ") as lines:
            go.set()
            rest = "".join([line async for line in lines])
        assert rest.count('"delta"') == 1 and '"delta":"morning, ada"' in rest
        assert (await reader).last["result"]["output"] == "Good morning, ada"


@pytest.mark.parametrize("by", ["route", "flag"])
async def test_a_request_to_any_process_stops_it(app, store, other, by):
    flow = halting(go := asyncio.Event())
    async with serving(app(flow, on_disconnect="continue")) as url:
        chat = Chat(app(flow, store=other))
        async with Chat(url).saying("Hi", until="Good ") as lines:
            assert (await Chat(chat.target, "eve").stop()).last == {"stopped": False}
            await (chat.stop() if by == "route" else chat.send(forwardedProps={"stop": True}))
            assert '"type":"cancelled"' in "".join([line async for line in lines])
        go.set()
        assert (await chat.say("Again")).outcome == "success"
    assert await statuses(store) == ["aborted", "finished"]


async def test_a_server_that_goes_down_leaves_the_run_to_a_supervisor(app, store):
    flow = halting(go := asyncio.Event())

    def options(user, client):
        return {"context": client.state["name"]}

    target = app(flow, on_disconnect="continue", options=options)
    request = asyncio.create_task(Chat(target).say("Hi", state={"name": "Ada"}))
    while not await store.runs():
        await asyncio.sleep(0.01)
    async for event in store.follow("greeter/ada/t/1"):
        if event.type == "text_delta":
            break
    request.cancel()
    await asyncio.wait([request])
    go.set()
    reader = asyncio.create_task((chat := Chat(target)).look())
    await target.supervise(once=True)
    assert ((await reader).outcome, chat.said) == ("success", ["Hi", "Good morning, Ada"])


@pytest.mark.parametrize("is_supervised", [False, True])
async def test_an_operators_answer_reaches_the_waiting_client(app, other, is_supervised):
    target = app(clerk(paid := []), may_answer=lambda question: False)
    async with serving(target if is_supervised else mounted(target)) as url:
        chat = Chat(url)
        [waiting] = (await chat.send(user_says("Refund"))).interrupts
        async with chat.sending(
            chat.body(resume=[resolved(waiting, None)]), "RUN_STARTED"
        ) as lines:
            [question] = await other.questions(tags={"user": "ada"})
            await other.answer(question.run_id, {question.id: True}, by="ann")
            rest = "".join([line async for line in lines])
    assert paid == [40] and '"output":"Said: paid 40"' in rest


@pytest.mark.parametrize("is_mounted", [False, True])
async def test_a_server_acts_on_an_answer_although_the_client_has_gone(app, store, is_mounted):
    target = app(clerk(paid := []), may_answer=lambda question: False)
    async with serving(mounted(target, lifespan=target.lifespan) if is_mounted else target) as url:
        await Chat(url).say("Refund")
        [question] = await store.questions()
        await store.answer(question.run_id, {question.id: True})
        async with asyncio.timeout(30):
            while await statuses(store) != ["finished"]:
                await asyncio.sleep(0.02)
    assert paid == [40]


async def test_with_no_supervisor_an_expiry_takes_effect_at_the_next_message(app, store):
    async def confirm(message):
        return await ask("Sure?", expires=1, default="Lapsed") if message == "Go" else "Hello"

    chat = Chat(app(confirm))
    await chat.say("Go")
    await asyncio.sleep(1)
    await chat.say("Hi")
    assert chat.said == ["Go", "Lapsed", "Hi", "Hello"]


async def test_a_supervisor_leaves_an_answered_run_to_the_request(app, store, monkeypatch):
    async def confirm(_):
        return await ask("Book it?", bool)

    async def book(_):
        return current_call().client.state

    target, answer = app(SequentialFlow([confirm, book])), store.answer

    async def with_a_quick_supervisor(*given, **named):
        await answer(*given, **named)
        await target.supervise(once=True)

    monkeypatch.setattr(store, "answer", with_a_quick_supervisor)
    chat = Chat(target)
    [asked] = (await chat.say("Go", state="Monday")).interrupts
    assert (await chat.send(resume=[resolved(asked, True)], state="Friday")).text == "Friday"


async def test_a_supervisor_takes_over_from_a_request_that_died(app, store, monkeypatch):
    monkeypatch.setattr(service, "HEAD_START", 0)
    target = app(clerk(paid := []))
    await Chat(target).say("Refund")
    [question] = await store.questions()
    await store.answer(question.run_id, {question.id: True}, by="ada")
    await target.supervise(once=True)
    assert paid == [40]


async def test_a_server_leaves_the_runs_that_it_did_not_serve(app, store):
    flow = clerk(paid := [])
    target = app(flow, may_answer=lambda question: False)
    for _ in range(101):  # more than a supervisor looks at in one go
        await flow.submit("Refund", store=store, tags={"user": "ada"})
    await Chat(target).say("Refund")
    [question] = await store.questions()
    await store.answer(question.run_id, {question.id: True})
    await target.supervise(once=True)
    assert (paid, await statuses(store)) == ([40], ["pending"] * 101 + ["finished"])


@pytest.mark.parametrize("is_approved", [True, False], ids=["approval", "message"])
async def test_a_request_sent_again_after_stop_repeats_no_tool(app, store, is_approved):
    sent, is_sending = [], asyncio.Event()

    async def refund() -> str:
        return "paid"

    async def notify() -> str:
        sent.append("mail")
        is_sending.set()
        await asyncio.sleep(60 if len(sent) == 1 else 0)
        return "sent"

    model = ScriptedModel([tool_call("refund"), tool_call("notify"), "Done."])
    rules = [ask_first("refund")] if is_approved else []
    chat = Chat(app(LLMAgent(model=model, tools=[refund, notify], permissions=rules)))
    body = chat.body(user_says("Refund"))
    if is_approved:
        [asked] = (await chat.post(json=body)).interrupts
        body = chat.body(resume=[resolved(asked, {"approved": True})])
    request = asyncio.create_task(chat.post(json=body))
    await is_sending.wait()
    request.cancel()
    await asyncio.wait([request])
    assert ((await chat.post(json=body)).outcome, sent) == ("cancelled", ["mail"])
