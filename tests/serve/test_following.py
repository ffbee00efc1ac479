"""Runs that outlive their client or their server, and the clients that follow them."""

import asyncio

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from loopwright import LLMAgent, Message, ask, current_call
from loopwright.core.journal import writer
from loopwright.serve import exchange
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel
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
