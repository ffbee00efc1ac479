"""Resources, prompts, credentials and restarts. Run as a script, this is a stdio server."""

import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anyio
import pytest

from loopwright import (
    ConfigError,
    File,
    LLMAgent,
    MCPPrompt,
    MCPResource,
    MCPServerError,
    MCPTools,
)
from loopwright.testing import ScriptedModel, tool_call
from tests.support.fork_server import PYTHON_FOR_SERVERS

pytestmark = pytest.mark.anyio
one_backend = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def library(lent):
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("library", log_level="CRITICAL")

    @server.tool()
    def lend() -> int:
        lent.append(os.getpid())
        return os.getpid()

    @server.resource("books://rules", description="The rules.", mime_type="text/plain")
    def rules() -> str:
        return "No food."

    @server.resource("books://all.zip", mime_type="application/zip")
    def archive() -> bytes:
        return b"PK\xff"

    @server.resource("books://cover/{number}", mime_type="image/png")
    def cover(number: str) -> bytes:
        return b"\x89PNG"

    @server.prompt(description="Ask for a review.")
    def review(title: str, words: int = 50) -> str:
        return f"Review {title} in {words} words."

    @server.prompt()
    def example() -> list[dict]:
        return [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Shh."}]

    return server


class Host:
    """Serves the library on one port, behind a gateway that can refuse."""

    def __init__(self, *, has_sessions=False):
        self.lent, self.port, self.status, self.token = [], 0, None, None
        self.has_sessions = has_sessions

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/mcp"

    @contextmanager
    def running(self):
        import uvicorn
        from starlette.responses import Response

        with ThreadPoolExecutor(1) as pool:  # made under trio, its locks would be trio's
            app = pool.submit(lambda: library(self.lent).streamable_http_app()).result()

        async def gateway(scope, receive, send):
            headers, status = dict(scope.get("headers", ())), self.status
            if self.token and headers.get(b"authorization") != f"Bearer {self.token}".encode():
                status = 401
            if self.has_sessions and headers.get(b"mcp-method") == b"server/discover":
                status = status or 400  # so the client falls back to a revision that has them
            refusal = Response(status_code=status or 200, headers={"retry-after": "7"})
            await (refusal if status and scope["type"] == "http" else app)(scope, receive, send)

        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        config = uvicorn.Config(gateway, log_config=None, timeout_graceful_shutdown=0)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield self
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def shared_host():
    with Host().running() as host:
        yield host


@pytest.fixture
def host(shared_host):
    shared_host.status = shared_host.token = None
    shared_host.lent.clear()
    return shared_host


async def lend(server):
    agent = LLMAgent(model=ScriptedModel([tool_call("lend"), "Ok."]), tools=[server])
    return (await agent.call("Go.")).steps[0].output


@pytest.mark.parametrize(
    ("anyio_backend", "way"), [("asyncio", "http"), ("trio", "http"), ("asyncio", "stdio")]
)
async def test_a_program_reads_resources_and_prompts(host, way):
    async with MCPTools(
        host.url if way == "http" else [*PYTHON_FOR_SERVERS, "-m", __name__]
    ) as server:
        rules, _, cover = await server.list_resources()
        assert rules == MCPResource("books://rules", "rules", "The rules.", "text/plain")
        assert (cover.uri, cover.is_template) == ("books://cover/{number}", True)
        assert await server.read_resource(rules.uri) == ["No food."]
        [picture] = await server.read_resource("books://cover/7")
        assert picture.url == "data:image/png;base64,iVBORw=="
        archive = File("data:application/zip;base64,UEv/", "all.zip")
        assert await server.read_resource("books://all.zip") == [archive]

        review, _ = await server.list_prompts()
        arguments = {"title": "", "words": ""}
        assert review == MCPPrompt("review", "Ask for a review.", arguments, ("title",))
        model = ScriptedModel(["Good."])
        await LLMAgent(model=model).call(await server.get_prompt("review", title="Emma", words=9))
        assert model.requests[0].messages[0].text == "Review Emma in 9 words."
        assert (await server.get_prompt("example")).text == "[user]\n\nHi.\n\n[assistant]\n\nShh."

        with pytest.raises(MCPServerError, match="books://none"):
            await server.read_resource("books://none")
        with pytest.raises(MCPServerError, match="reviews"):
            await server.get_prompt("reviews")


async def test_a_model_reads_resources(host):
    uris = ("books://rules", "books://cover/1", "books://none")
    calls = [tool_call("x_list_resources"), *(tool_call("x_read_resource", uri=u) for u in uris)]
    model = ScriptedModel([calls, "Ok."])
    server = MCPTools(host.url, resources=True, prefix="x_", only=[])
    await LLMAgent(model=model, tools=[server]).call("Go.")
    listing, rules, cover, missing = model.requests[1].messages[2:]
    assert json.loads(listing.text)[0]["uri"] == "books://rules"
    assert (rules.text, len(cover.images), missing.is_error) == ("No food.", 1, True)
    assert len(model.requests[0].tools) == 2


@pytest.mark.parametrize("status", [401, 403, 429, 503])
@pytest.mark.either_loop
async def test_a_refusal_names_its_status(host, status):
    async with MCPTools(host.url) as server:
        host.status = status
        with pytest.raises(MCPServerError, match=f"'lend' with HTTP {status}.*'7'") as raised:
            await lend(server)
        assert raised.value.status == status
        with pytest.raises(MCPServerError, match=f"the connection with HTTP {status}"):
            await lend(MCPTools(host.url))
        host.status = None
        await lend(server)
    assert len(host.lent) == 1


async def test_auth_is_a_token_or_renews_one(host):
    import httpx2

    class Renewing(httpx2.Auth):
        token = "expired"

        def auth_flow(self, request):
            request.headers["Authorization"] = f"Bearer {self.token}"
            if (yield request).status_code == 401:
                self.token = host.token
                request.headers["Authorization"] = f"Bearer {self.token}"
                yield request

    host.token = "secret-1111"
    await lend(MCPTools(host.url, auth="secret-1111\n"))
    async with MCPTools(host.url, auth=Renewing()) as server:
        host.token = "secret-2222"
        await lend(server)
    assert len(host.lent) == 2
    with pytest.raises(MCPServerError, match=r"HTTP 401.*auth=") as raised:
        await lend(server := MCPTools(host.url, auth="secret-1111"))
    assert "secret" not in f"{raised.value} {server!r}"
    with pytest.raises(ConfigError, match="bearer token"):
        MCPTools(host.url, auth=("user", "password"))


# In a session the SDK leaves its event streams to the garbage collector, of which trio warns.
@pytest.mark.parametrize(
    ("anyio_backend", "has_sessions"), [("asyncio", True), ("asyncio", False), ("trio", False)]
)
async def test_calls_go_on_after_an_http_server_restarts(has_sessions):
    host = Host(has_sessions=has_sessions)
    with host.running():
        server = await MCPTools(host.url, timeout=20).__aenter__()
        await lend(server)
    try:
        with host.running():
            async with anyio.create_task_group() as tasks:
                for _ in range(3):
                    tasks.start_soon(lend, server)
    finally:
        await server.__aexit__()
    assert len(host.lent) == 4


@one_backend
async def test_a_process_that_dies_between_two_tool_calls_starts_again():
    async def kill(process: int):
        os.kill(process, signal.SIGKILL)
        await anyio.sleep(0.5)

    def reply(request):
        told = [message.text for message in request.messages if message.role == "tool"]
        if len(told) == 1:
            return tool_call("kill", process=int(told[0]))
        return tool_call("lend") if len(told) < 3 else "Ok."

    agent = LLMAgent(
        model=ScriptedModel(reply), tools=[kill, MCPTools([*PYTHON_FOR_SERVERS, "-m", __name__])]
    )
    first, _, second = (await agent.call("Go.")).steps
    assert int(first.output) != int(second.output)


if __name__ == "__main__":
    library([]).run()
