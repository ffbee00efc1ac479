"""`mcp_server`, with the MCP SDK's client."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated
from uuid import UUID, uuid4

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client
from pydantic import Field

from loopwright import (
    ConfigError,
    CycleFlow,
    Deny,
    Guard,
    LLMAgent,
    Verdict,
    as_agent,
    ask,
    ask_first,
)
from loopwright.serve import mcp, mcp_server
from loopwright.testing import ScriptedModel, tool_call
from tests.support import served
from tests.support.fork_server import PYTHON_FOR_SERVERS
from tests.support.serving import identify, serving

pytestmark = pytest.mark.anyio
TWO = {"message": {"item": "tea", "count": 2}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def accept(**content):
    return types.ElicitResult(action="accept", content=content)


def answering(*responses, asked=None):
    left = iter(responses)

    async def answer(context, params):
        if asked is not None:
            asked.append(params)
        return next(left)

    return {"elicitation_callback": answer}


@asynccontextmanager
async def over_http(url, user="ada", headers=None, timeout=60, **options):
    async with (
        httpx2.AsyncClient(
            headers=headers or {"x-user": user}, trust_env=False, timeout=timeout
        ) as http,
        Client(streamable_http_client(f"{url}/mcp", http_client=http), **options) as client,
    ):
        yield client


def http_app(store, flow=served.shop):
    return mcp_server(flow, store=store).http_app(identify=identify)


async def until(condition):
    async with asyncio.timeout(30):
        while not await condition():
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_a_client_lists_calls_follows_answers_and_cancels(
    store, tmp_path, monkeypatch, transport, mode
):
    monkeypatch.chdir(tmp_path)
    asked, progress = [], []
    options = {"mode": mode, **answering(accept(answer=True), asked=asked)}

    @asynccontextmanager
    async def connected():
        if transport == "http":
            async with serving(http_app(store)) as url, over_http(url, **options) as client:
                yield client
        else:
            target = f"{served.__file__}:shop"
            python, *args = [
                *PYTHON_FOR_SERVERS,
                "-m",
                "loopwright",
                "serve",
                target,
                "--stdio",
                "--store",
                str(store.path),
            ]
            command = StdioServerParameters(command=python, args=args, cwd=tmp_path)
            async with Client(command, **options) as client:
                yield client

    async def follow(done, total, message):
        progress.append((done, message))

    async def has_started():
        return Path("started").exists()

    async def is_cancelled():
        return Path("cancelled").exists() and await store.runs(status="cancelled")

    async with connected() as client:
        assert (client.protocol_version >= "2026-07-28") == (mode == "auto")
        [tool] = (await client.list_tools()).tools
        assert (tool.name, tool.description) == ("shop", "Order something.")
        assert '"count"' in tool.model_dump_json()

        one = await client.call_tool("shop", {"message": {"item": "tea"}}, progress_callback=follow)
        assert one.structured_content == {"output": "1 tea", "completed": True, "stopped": None}
        assert [done for done, _ in progress[:2]] == [1, 2]
        assert [path for _, path in progress if path != "working"][:2] == [
            "shop/check",
            "shop/confirm",
        ]

        assert (await client.call_tool("shop", TWO)).content[0].text == "2 tea"
        assert asked[0].message == "Really 2?"
        assert asked[0].requested_schema["properties"] == {"answer": {"type": "boolean"}}

        failed = await client.call_tool("shop", {"message": {"item": "broken"}})
        assert failed.is_error and "SECRET" not in failed.model_dump_json()

        slow = asyncio.create_task(client.call_tool("shop", {"message": {"item": "slow"}}))
        await until(has_started)
        slow.cancel()
        await asyncio.wait([slow])
        await until(is_cancelled)


def call(client, arguments=TWO, **state):
    return client.session.call_tool("shop", arguments, allow_input_required=True, **state)


async def test_only_its_user_answers_a_question_and_in_any_process(store):
    async with serving(http_app(store)) as url, over_http(url, **answering()) as ada:
        pause = await call(ada)
    [question], [run] = pause.input_requests, await store.runs()
    state = pause.request_state
    async with (
        serving(http_app(store)) as url,
        over_http(url, **answering()) as ada,
        over_http(url, "bob", **answering()) as bob,
    ):
        yes, stop = {question: accept(answer=True)}, {question: types.ElicitResult(action="cancel")}
        other = {"message": {"item": "gold", "count": 2}}
        for client, arguments, given, responses, why in [
            (bob, TWO, state, yes, "No call"),
            (bob, TWO, state, stop, "No call"),
            (bob, TWO, run.run_id, yes, "No call"),
            (ada, TWO, "made up", yes, "No call"),
            (ada, TWO, state, {"other": accept(answer=True)}, "no such open"),
            (ada, TWO, state, {question: accept(answer="no")}, "must be of type"),
            (ada, other, state, yes, "same arguments"),
        ]:
            refused = await call(client, arguments, request_state=given, input_responses=responses)
            assert refused.is_error and why in refused.content[0].text
            assert [each.status for each in await store.runs()] == ["paused"]
        for _ in range(2):
            done = await call(ada, request_state=state, input_responses=yes)
            assert done.content[0].text == "2 tea"
        for late in ({question: accept(answer=False)}, stop):
            refused = await call(ada, request_state=state, input_responses=late)
            assert refused.is_error and "already answered" in refused.content[0].text


async def test_http_refuses_strangers_bad_bodies_and_another_users_session(store):
    client_info = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client_info}
    start = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    headers = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
    app = mcp_server(str, store=store).http_app(identify=identify, max_request_body_size=1000)
    async with (
        serving(app) as url,
        httpx2.AsyncClient(base_url=url, headers=headers, trust_env=False) as http,
    ):
        ada = {"x-user": "ada"}
        for request, status in [
            ({"json": start}, 401),
            ({"json": start, "headers": ada | {"origin": "http://site.example"}}, 403),
            ({"json": start, "headers": ada | {"host": "site.example"}}, 421),
            ({"content": "{", "headers": ada}, 400),
            ({"content": " " * 1001, "headers": ada}, 413),
        ]:
            assert (await http.post("/mcp", **request)).status_code == status
        opened = await http.post("/mcp", json=start, headers=ada)
        session = {"mcp-session-id": opened.headers["mcp-session-id"]}
        assert (await http.delete("/mcp", headers=session | {"x-user": "bob"})).status_code == 404
        assert (await http.delete("/mcp", headers=session | ada)).status_code == 200


async def test_bad_arguments_start_no_run(store):
    async with Client(mcp_server([served.shop], store=store)) as client:
        result = await client.call_tool("shop", {"message": {"count": "many"}})
        assert result.is_error and "item" in result.content[0].text
        with pytest.raises(MCPError, match="no tool"):
            await client.call_tool("other", {})
    assert await store.runs() == []


@dataclass
class Account:
    number: int

    def __post_init__(self):
        raise ConnectionError("SECRET")


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_an_error_in_reading_the_arguments_is_only_an_id(store, mode):
    async def balance(account: Account):
        return 0

    async with Client(mcp_server(balance, store=store), mode=mode) as client:
        result = await client.call_tool("balance", {"account": {"number": 1}})
    assert result.is_error and result.content[0].text.startswith("The run failed.")


@dataclass
class Address:
    street: str
    number: int


@pytest.mark.parametrize(
    ("returns", "response", "output"),
    [
        (str, accept(answer="Hi"), "Hi"),
        (Address, accept(street="High", number=3), {"street": "High", "number": 3}),
        (list[int], accept(answer="[1, 2]"), [1, 2]),
        (bool, types.ElicitResult(action="decline"), False),
        (bool, types.ElicitResult(action="cancel"), None),
        (str, types.ElicitResult(action="decline"), None),
    ],
)
async def test_each_type_of_answer_has_a_form(store, returns, response, output):
    async def quiz(message: str) -> returns:
        return await ask(message, returns)

    async with Client(mcp_server(quiz, store=store), **answering(response)) as client:
        result = await client.call_tool("quiz", {"message": "Well?"})
    [run] = await store.runs()
    if output is None:
        assert (result.is_error, run.status) == (True, "aborted")
    else:
        assert result.structured_content["output"] == output


@dataclass
class Ticket:
    id: UUID
    day: date
    seats: Annotated[int, Field(gt=0)]


@pytest.mark.parametrize("returns", [UUID, Ticket])
async def test_a_form_has_only_what_the_protocol_allows(store, returns):
    async def quiz(message: str) -> str:
        return repr(await ask(message, returns))

    asked, key = [], str(uuid4())
    given = accept(answer=key) if returns is UUID else accept(id=key, day="2027-01-02", seats=2)
    async with Client(mcp_server(quiz, store=store), **answering(given, asked=asked)) as client:
        assert key in (await client.call_tool("quiz", {"message": "Well?"})).content[0].text
    fields = asked[0].requested_schema["properties"].values()
    assert {field.get("format") for field in fields} <= {None, "date"}
    assert {key for field in fields for key in field} <= {"type", "title", "description", "format"}


async def test_a_long_step_reports_progress_so_that_hosts_keep_waiting(store, monkeypatch):
    monkeypatch.setattr(mcp, "KEEP_ALIVE", 0.01)
    thrice = asyncio.Event()

    async def slow(message: str) -> str:
        await thrice.wait()
        return message

    async def follow(done, total, message):
        if done == 3:
            thrice.set()

    async with Client(mcp_server(slow, store=store)) as client, asyncio.timeout(30):
        assert not (
            await client.call_tool("slow", {"message": ""}, progress_callback=follow)
        ).is_error


async def test_a_call_outlasts_the_read_timeout_of_the_python_client(store, monkeypatch):
    monkeypatch.setattr(mcp, "KEEP_ALIVE", 0.1)

    async def slow(message: str) -> str:
        await asyncio.sleep(3)
        return message

    async def ignore(*progress):
        pass

    async with serving(http_app(store, slow)) as url, over_http(url, timeout=2) as client:
        result = await client.call_tool("slow", {"message": "Done"}, progress_callback=ignore)
    assert result.content[0].text == "Done"


async def test_the_server_acts_on_an_operators_answer(store):
    async def refund(message: str) -> bool:
        return await ask("Refund?", bool)

    async def is_finished():
        return (await store.run(question.run_id)).status == "finished"

    async with serving(http_app(store, refund)) as url, over_http(url) as client:
        assert (await client.call_tool("refund", {"message": ""})).is_error  # it takes no forms
        [question] = await store.questions()
        await store.answer(question.run_id, {question.id: True})
        await until(is_finished)


@pytest.mark.parametrize("case", ["approved", "not theirs", "no forms"])
async def test_an_approval_is_asked_only_of_a_client_that_can_and_may_give_it(store, case):
    paid = []

    def refund() -> None:
        paid.append(1)

    model = ScriptedModel([tool_call("refund"), "Done."])
    permissions = [ask_first("refund", editable=True)]
    clerk = LLMAgent(name="clerk", model=model, tools=[refund], permissions=permissions)
    server = mcp_server(clerk, store=store, may_answer=lambda _: case != "not theirs")
    options = {} if case == "no forms" else answering(accept(answer=True))
    async with Client(server, **options) as client:
        result = await client.call_tool("clerk", {"message": "Refund"})
    [run] = await store.runs()
    if case == "approved":
        assert (result.is_error, paid) == (False, [1])
    else:
        assert (result.is_error, paid, run.status) == (True, [], "paused")
        assert run.run_id in result.content[0].text


async def test_unfinished_or_stopped_work_does_not_pass_for_an_answer(store):
    capped = CycleFlow([str.upper], observer=lambda _: Verdict(False, "x"), cycles=1, name="capped")
    guarded = Guard(lambda _: "SECRET", output=lambda text: Deny(text), name="guarded")
    async with Client(mcp_server([capped, guarded], store=store)) as client:
        cut, stopped = [await client.call_tool(n, {"message": "a"}) for n in ("capped", "guarded")]
    assert cut.is_error and cut.structured_content["output"] == "A"
    assert stopped.is_error and "SECRET" not in stopped.model_dump_json()


def test_mistakes_in_setting_it_up_are_named(store):
    with pytest.raises(ConfigError, match="Two flows"):
        mcp_server([as_agent(str, name="a"), as_agent(repr, name="a")], store=store)
    with pytest.raises(ConfigError, match="needs a flow"):
        mcp_server([], store=store)
    with pytest.raises(ConfigError, match="must be a store"):
        mcp_server(str, store="runs.db")
