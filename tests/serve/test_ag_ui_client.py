"""AG-UI's own client, which checks each event and their order, accepts every kind of stream."""

import asyncio
import json

import pytest

from loopwright import (
    BroadcastFlow,
    CycleFlow,
    LLMAgent,
    MapFlow,
    Retry,
    ToolCall,
    Verdict,
    as_agent,
)
from loopwright.testing import ScriptedReply
from tests.serve.test_streams import agent, look_up
from tests.serve.test_threads import parrot
from tests.support.front_ends import chat_server, node
from tests.support.provider import Provider, Say
from tests.support.serving import resolved, serving

pytestmark = [pytest.mark.anyio, pytest.mark.browser]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def client():
    async with node("ag_ui_client.cjs") as run:
        yield run


async def test_a_tool_loop_with_streamed_arguments(app, client):
    calls = [("look_up", {"key": "a"}), ("look_up", {"key": "b"})]
    with Provider([Say("Looking.", calls=calls, thinking="Hm."), "Here.", "Bye."]) as provider:
        async with serving(app(LLMAgent(model=provider.model(), tools=[look_up]))) as url:
            first = await client(url, say="Find")
            second = await client(url, say="Thanks")
    assert first["types"].count("TOOL_CALL_ARGS") == 4
    assert second["said"] == [
        *("Find", "Looking.", "found a", "found b", "Here."),
        *("Thanks", "Bye."),
    ]


async def test_a_cycle_with_revisions(app, client):
    flow = CycleFlow([agent("One", "Two")], observer=lambda d: Verdict(d == "Two", "x"), cycles=3)
    async with serving(app(flow)) as url:
        report = await client(url, say="Write")
    drafts = [view[1]["text"] for view in report["views"] if isinstance(view[-1], dict)]
    assert [*dict.fromkeys(drafts)] == ["One", "Two"]
    assert report["said"] == ["Write", "Two"]


@pytest.mark.parametrize("by", ["model", "flow"])
async def test_a_retry_in_mid_reply(app, client, by):
    with Provider([Say("Half of it", after=2, then="drop"), "Whole."]) as provider:
        helper = LLMAgent(model=provider.model(attempts=2 if by == "model" else 1))
        async with serving(app(Retry(helper, wait=0))) as url:
            report = await client(url, say="Go")
    assert ["Go", "Half of"] in report["views"]
    assert ["Go", {}, "Whole."] in report["views"]
    assert [message["content"] for message in report["messages"]] == ["Go", "Whole."]


async def test_parallel_branches(app, client):
    def branch(name):
        calls = ScriptedReply(
            tool_calls=[ToolCall("look_up", {"key": name}, name)], reasoning="Hm."
        )
        return agent(calls, f"{name} " * 50, name=name, tools=[look_up])

    async def twice(text):
        return [each.output for each in await asyncio.gather(*map(echo.call, [text, text]))]

    echo = MapFlow(str.upper)
    flow = BroadcastFlow([branch("a"), branch("b"), (lambda text: [text]) >> as_agent(twice)])
    async with serving(app(flow, show=lambda event: True)) as url:
        report = await client(url, say="Go")
    assert any({"a " * 50, "b " * 50} <= set(filter(None, view)) for view in report["views"])
    assert json.loads(report["said"][-1]) == ["a " * 50, "b " * 50, [["GO"], ["GO"]]]


async def test_a_failure_in_mid_reply(app, client):
    broken = ScriptedReply("Half", reasoning="Hm.", error=ValueError("SECRET"))
    async with serving(app(str >> agent(broken))) as url:
        report = await client(url, say="Go")
    assert (report["types"][-1], report["said"]) == ("RUN_ERROR", ["Go"])


async def test_a_client_without_the_history_gets_it_in_order(app, client):
    async with serving(app(parrot())) as url:
        await client(url, say="one")
        report = await client(url, say="two", forget=True)
    assert report["said"] == ["one", "one", "two", "one+two"]


async def test_a_reload_in_mid_reply_catches_up_on_another_server(client, tmp_path):
    with chat_server(tmp_path) as first, chat_server(tmp_path) as second:
        await client(first.url, say="pay A-1")
        await client(first.url, say="slowly go", at="Good ", warns=True)
        report = await client(second.url, device="laptop", at="Good ", touch=str(tmp_path / "go"))
        said = ["pay A-1", "paid A-1", "So: paid A-1", "slowly go", "Good morning"]
        assert (report["said"], [*said[:-1], "Good "] in map(texts, report["views"])) == (
            said,
            True,
        )
        assert (await client(first.url))["said"] == said
        again = await client(second.url, device="laptop", keep=-1)  # the usual "regenerate"
        assert ("TEXT_MESSAGE_START" in again["types"], again["said"]) == (True, said)
        assert first.effects == ["pay A-1"]


def texts(view):
    return list(filter(None, view))


async def test_a_follower_sees_a_killed_run_go_on(client, tmp_path):
    with chat_server(tmp_path) as first:
        await client(first.url, say="slowly go", at="Good ", warns=True)
        first.kill()
        (tmp_path / "go").touch()
        said = (await client(first.url, device="laptop"))["said"]
    assert said in (["slowly go", "Good morning"], ["slowly go", "Heard slowly go"])


async def test_a_pause_that_is_answered_after_a_restart(client, tmp_path):
    with chat_server(tmp_path) as server:
        await client(server.url, say="refund A-1")
        server.kill()
        refused = await client(server.url, device="laptop", say="hello you")
        [interrupt] = refused["interrupts"]
        assert refused["types"][-1] == "RUN_ERROR"
        entries = [resolved(interrupt, {"approved": True})]
        report = await client(server.url, device="laptop", resume=entries)
        late = await client(server.url, resume=[resolved(interrupt, {"approved": False})])
        assert server.effects == ["refund A-1"]
    refunded = ["refund A-1", "refunded A-1", "So: refunded A-1"]
    assert report["said"] == late["said"] == [*refunded, "hello you", "Heard hello you"]
    assert (report["interrupts"], late["interrupts"], late["types"][-1]) == ([], [], "RUN_ERROR")


async def test_a_front_end_tool(client, tmp_path):
    tools = [{"name": "show", "description": "Show it.", "parameters": {"type": "object"}}]
    with chat_server(tmp_path) as server:
        [call] = (await client(server.url, say="show A-1", tools=tools))["messages"][-1][
            "toolCalls"
        ]
        result = {"id": "r", "role": "tool", "toolCallId": call["id"], "content": "shown"}
        report = await client(server.url, add=result, tools=tools)
    assert report["said"] == ["show A-1", "shown", "So: shown"]
