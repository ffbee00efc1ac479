import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import anyio
import pytest

from loopwright import (
    ConfigError,
    Deny,
    LLMAgent,
    MCPServerError,
    MCPTools,
    Paused,
    ToolReturned,
    ask_first,
    partial_result,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.support.cancelling import by_scope, by_task, no_task_left
from tests.support.conversations import assert_valid, by_position, results, scripted, texts
from tests.support.fork_server import PYTHON_FOR_SERVERS

pytestmark = pytest.mark.anyio
COMMAND = [*PYTHON_FOR_SERVERS, Path(__file__).parent.parent / "support" / "mcp_server.py"]
one_backend = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@contextmanager
def http_server():
    with subprocess.Popen([*COMMAND, "http"], stdout=-1, stderr=subprocess.DEVNULL) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url():
    with http_server() as address:
        yield address


def assert_gone(pid):
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


async def test_a_stdio_server_lives_for_one_call(capfd):
    batch = [tool_call("add", a=2, b=3), tool_call("whoami"), tool_call("pid")]
    agent = scripted(batch, "Done.", tools=[MCPTools(COMMAND, env={"USER_NAME": "ada"})])
    async with no_task_left():
        total, name, pid = texts(results(await agent.call("Go.")))
    assert (total, name) == ("5", "ada")
    assert_gone(pid)
    assert capfd.readouterr() == ("", "")


async def test_every_page_of_tools_is_offered_over_http(url):
    model = ScriptedModel([[tool_call("whoami"), tool_call("files_delete")], "Done."])
    tools = MCPTools(url, headers={"x-user": "ada"})
    result = await LLMAgent(model=model, tools=tools).call("Go.")
    assert texts(results(result)) == ["ada", "files.delete ran"]
    specs = model.requests[0].tools
    assert len(specs) == 9
    assert (specs[0].name, specs[0].description) == ("add", "Does add.")
    assert specs[0].parameters["required"] == ["a"]


async def test_errors_and_pictures_go_to_the_model(url):
    batch = [tool_call("fail"), tool_call("refuse"), tool_call("add", a="2"), tool_call("picture")]
    result = await scripted(batch, "Done.", tools=[MCPTools(url)]).call("Go.")
    failed, refused, mistyped, picture = results(result)
    assert (failed.text, refused.text) == ("the disk is full", "not today")
    assert "$.a: '2' is not of type 'integer'" in mistyped.text
    assert [m.is_error for m in results(result)] == [True, True, True, False]
    assert picture.images[0].url == "data:image/png;base64,iVBORw0K"


async def test_permissions_see_the_prefixed_name_and_the_defaults(url):
    tools = MCPTools(url, prefix="x_", only=["a*"])
    model = ScriptedModel([tool_call("x_add", a=1), "Done."])
    agent = LLMAgent(model=model, tools=[tools], permissions=[lambda c: Deny(f"{c.name} {c.args}")])
    assert texts(results(await agent.call("Go."))) == ["Not allowed: x_add {'b': 1, 'a': 1}"]
    assert [spec.name for spec in model.requests[0].tools] == ["x_add"]


@one_backend
async def test_a_call_on_another_event_loop_opens_its_own_connection(url):
    async with MCPTools(url, timeout=20) as tools:
        result = scripted(tool_call("add", a=1), "Done.", tools=tools).call_sync("Go.")
    assert texts(results(result)) == ["2"]


async def test_a_call_keeps_a_shared_connection_that_its_block_has_left(url):
    thinking, left, found = anyio.Event(), anyio.Event(), []

    async def wait():
        thinking.set()
        await left.wait()

    async def call():
        agent = scripted(tool_call("wait"), tool_call("add", a=1), "Done.", tools=[wait, tools])
        found.extend(texts(results(await agent.call("Go."))))

    async with no_task_left(), anyio.create_task_group() as tasks:
        async with MCPTools(url) as tools:
            tasks.start_soon(call)
            await thinking.wait()
        left.set()
    assert found == ["Done.", "2"]


@one_backend
async def test_it_is_held_open_by_one_event_loop_at_a_time(url):
    async with MCPTools(url) as tools:
        with pytest.raises(ConfigError, match="another event loop"):
            await anyio.to_thread.run_sync(anyio.run, tools.__aenter__)


async def test_clashing_and_missing_names_are_refused(url):
    def add(a: int): ...

    with pytest.raises(ConfigError, match=r"named 'add'.*prefix="):
        await scripted(tools=[add, MCPTools(url)]).call("Go.")
    with pytest.raises(ConfigError, match=r"no tool 'sub'.*add"):
        await scripted(tools=[MCPTools(url, only="sub")]).call("Go.")


@one_backend
@pytest.mark.steady_clock
async def test_a_slow_tool_times_out(url, tmp_path):
    script = tool_call("hang", touch=str(tmp_path / "x")), tool_call("add", a=1), "Done."
    result = await scripted(*script, tools=[MCPTools(url, timeout=2)]).call("Go.")
    assert texts(results(result)) == ["There was no answer in 2 s. It may have had an effect.", "2"]


@one_backend
async def test_a_shared_server_that_dies_fails_the_call_and_starts_again():
    async with MCPTools(COMMAND, env={"TOKEN": "secret-4f9a1c77"}) as tools:

        async def pid():
            return results(await scripted(tool_call("pid"), "Ok", tools=tools).call("Go."))[0].text

        first = await pid()
        assert await pid() == first
        with pytest.raises(
            MCPServerError, match=r"went away during 'die'.*cheese \[hidden\]"
        ) as info:
            await scripted(tool_call("die"), tools=tools).call("Go.")
        assert_valid(partial_result(info.value).state.messages)
        second = await pid()
    assert second != first
    assert_gone(second)


@one_backend
async def test_an_http_server_that_dies_fails_the_call():
    with http_server() as address, pytest.raises(MCPServerError, match="went away"):
        await scripted(tool_call("die"), tools=MCPTools(address)).call("Go.")


async def test_a_server_that_cannot_be_reached_is_named_without_its_key(tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        tools = MCPTools(f"http://127.0.0.1:{reserved.getsockname()[1]}/mcp?key=secret-4f9a")
        with pytest.raises(MCPServerError, match=r"127.0.0.1.*could not be reached") as info:
            await scripted(tools=tools).call("Go.")
    assert "secret" not in f"{info.value} {tools!r}"
    with pytest.raises(MCPServerError, match=r"FileNotFoundError.*command"):
        await scripted(tools=MCPTools([tmp_path / "nothing"])).call("Go.")
    with pytest.raises(MCPServerError, match="no such module"):
        await scripted(tools=MCPTools([sys.executable, "-c", "exit('no such module')"])).call("Go.")


@pytest.mark.parametrize(("anyio_backend", "cancel"), [("asyncio", by_task), ("trio", by_scope)])
async def test_cancelling_ends_the_server(cancel, tmp_path):
    touched, events = tmp_path / "touched", []

    class Hanging:
        async def wait(self):
            while not touched.exists():
                await anyio.sleep(0.01)

    script = tool_call("pid"), tool_call("hang", touch=str(touched))
    async with no_task_left():
        await cancel(
            scripted(*script, tools=MCPTools(COMMAND)), "Go.", Hanging(), on_event=events.append
        )
    [pid] = [event.text for event in events if isinstance(event, ToolReturned)]
    assert_gone(pid)


async def test_an_approval_resumes_and_a_finished_run_needs_no_server(url, tmp_path):
    def agent(server):
        model = by_position(tool_call("add", a=4), "Done.")
        return LLMAgent(model=model, tools=MCPTools(server), permissions=ask_first("add"))

    async with SQLiteStore(tmp_path / "runs.db") as store:
        with pytest.raises(Paused) as paused:
            await agent(url).call("Go.", store=store, run_id="r")
        answers = {paused.value.questions[0].id: True}
        await agent(url).resume("r", store=store, answers=answers)
        result = await agent([tmp_path / "nothing"]).resume("r", store=store)
    assert texts(results(result)) == ["5"]


@pytest.mark.parametrize(
    ("server", "options", "fix"),
    [
        ("", {}, "http or https URL"),
        (7, {}, "http or https URL"),
        ("ws://127.0.0.1/mcp", {}, "http or https URL"),
        ("server", {"headers": {"a": "b"}}, "headers= is for a URL"),
        ("server", {"env": {"PORT": 80}}, "names to texts"),
        ("server", {"prefix": "a b"}, "letters, digits"),
    ],
)
def test_a_wrong_setup_is_refused(server, options, fix):
    with pytest.raises(ConfigError, match=fix):
        MCPTools(server, **options)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ConfigError, match=r"\[mcp\] extra"):
        MCPTools("server")


@pytest.mark.parametrize("is_beneath", [False, True])
async def test_a_pattern_is_checked_against_the_servers_tools_before_a_request(url, is_beneath):
    def agent(pattern, *replies):
        tools = [scripted(tools=MCPTools(url))] if is_beneath else [MCPTools(url)]
        return scripted(*replies, tools=tools, permissions=[ask_first(pattern)])

    with pytest.raises(ConfigError, match=r"'file_delete'.*'files_delete'"):
        await agent("file_delete").call("Go.")
    assert (await agent("files_*", "Done.").call("Go.")).completed
