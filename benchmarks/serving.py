"""What 500 AG-UI streams or followers leave behind, and CPU a token beside pydantic-ai.

Each server is a uvicorn process of its own, which reports its own figures. It needs Linux.
"""

import asyncio
import gc
import logging
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from statistics import median

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from loopwright import BranchFlow, LLMAgent, Message
from loopwright.models import OpenAIModel
from loopwright.serve import agui_app
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel
from tests.support.provider import KEY, Provider, Say

from .bars import Bar, ratio
from .child import ROOT

HELD = 500  # streams, and then followers
TIMED = 50  # simultaneous replies whose CPU is measured
TOKENS = 200  # in each of those
SAMPLES = 5
RELEASED = asyncio.Event()


def ours(store, provider_url):
    async def hold(request):
        await request.on_text("word")
        await RELEASED.wait()
        return Message("assistant", "word")

    async def words(request):
        for _ in range(count := int(request.messages[-1].text)):
            await asyncio.sleep(0)  # tokens come one by one, so that none shares a write for free
            await request.on_text(" word")
        return Message("assistant", " word" * count)

    flow = LLMAgent(model=ScriptedModel(words))
    if provider_url:
        remote = LLMAgent(
            name="remote", model=OpenAIModel("gpt-6.2-sol", base_url=provider_url, api_key=KEY)
        )
        held = LLMAgent(name="held", model=ScriptedModel(hold))
        flow = BranchFlow(lambda text: text, {"held": held}, default=remote)
    return agui_app(flow, store=store, identify=lambda request: "ada")


def pydantic_ai():
    from pydantic_ai import Agent
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.ui.ag_ui import AGUIAdapter

    async def words(messages, info):
        for _ in range(int(messages[-1].parts[-1].content)):
            await asyncio.sleep(0)
            yield " word"

    agent = Agent(FunctionModel(stream_function=words))

    async def chat(request):
        return await AGUIAdapter.dispatch_request(request, agent=agent)

    return Starlette(routes=[Route("/", chat, methods=["POST"])])


async def figures(request):
    if "release" in request.query_params:
        RELEASED.set()
        RELEASED.clear()
    sockets = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            sockets += os.readlink(descriptor).startswith("socket:")
    tasks = None
    if "tasks" in request.query_params:  # of every event loop: followers share a poll on another
        tasks = sum(isinstance(it, asyncio.Task) and not it.done() for it in gc.get_objects())
    return JSONResponse({"cpu": time.process_time(), "tasks": tasks, "sockets": sockets})


def serve(name, path, provider_url=None):
    logging.basicConfig(level=logging.ERROR)
    app = ours(SQLiteStore(path), provider_url) if name == "loopwright" else pydantic_ai()
    app.router.routes.insert(0, Route("/figures", figures))
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none")).run([listener])


@asynccontextmanager
async def server(name, *more):
    """Yield a client of a new server, and its store."""
    with tempfile.TemporaryDirectory() as folder, SQLiteStore(Path(folder, "runs.db")) as store:
        words = [sys.executable, "-m", "benchmarks.serving", name, store.path, *more]
        with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
            try:
                url = f"http://127.0.0.1:{int(process.stdout.readline())}"
                limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
                options = {"limits": limits, "timeout": 600, "trust_env": False}
                async with httpx.AsyncClient(base_url=url, **options) as client:
                    yield client, store
            finally:
                process.terminate()


@asynccontextmanager
async def asking(client, text, thread=None):
    name = os.urandom(8).hex()
    message = {"id": name, "role": "user", "content": text}
    body = {"threadId": thread or name, "runId": name, "messages": [message] if text else []}
    # A pool for each, because a pool's work grows faster than its connections. There is no TLS.
    async with (
        httpx.AsyncClient(verify=False, timeout=600, trust_env=False) as own,
        own.stream("POST", client.base_url, json=body) as response,
    ):
        yield response


async def read_whole(client, tokens):
    async with asking(client, str(tokens)) as response:
        text = (await response.aread()).decode()
    assert text.count('"TEXT_MESSAGE_CONTENT"') == tokens and '"RUN_FINISHED"' in text, text[-500:]


async def look_at(client, query="?tasks"):
    return (await client.get(f"/figures{query}")).json()


async def leftovers(streams):
    """Hold every stream open in mid-reply. Then half of the clients leave, and the rest finish.

    Two in ten go to a loopback provider, and the others to a scripted model.
    """
    all_open = asyncio.Barrier(streams + 1)

    async def visit(client, text, leaves):
        async with asking(client, text) as response:
            lines = response.aiter_lines()
            while "TEXT_MESSAGE_CONTENT" not in await anext(lines):
                pass
            await all_open.wait()
            if not leaves:
                assert [line async for line in lines if "RUN_FINISHED" in line]

    with Provider(["word"], keep=False) as provider:
        async with server("loopwright", provider.url) as (client, store):
            await read_whole(client, 1)
            provider.reset(lambda body: Say("word " * 20, after=2))
            await asyncio.sleep(2)
            before, pooled = await look_at(client), provider.connections
            async with asyncio.TaskGroup() as visits:
                for number in range(streams):
                    text = "remote" if number % 10 < 2 else "held"
                    visits.create_task(visit(client, text, leaves=number % 2))
                await all_open.wait()
                while len(await store.runs(status="cancelled")) < streams // 2:
                    await asyncio.sleep(0.5)
                provider.release()
                await client.get("/figures?release")
            await asyncio.sleep(5)
            after, idle = await look_at(client), provider.connections - pooled
            statuses = Counter(run.status for run in await store.runs())
    left = {
        "tasks": after["tasks"] - before["tasks"],
        "sockets": after["sockets"] - before["sockets"] - idle,
        "open requests": provider.in_flight,
        "live runs": statuses["running"],
    }
    return Bar(f"{streams} streams: what is left", _total(left), 0, "")


def _total(left):
    if leaked := {name: count for name, count in left.items() if count > 0}:
        print(f"Left behind: {leaked}", file=sys.stderr)
    return sum(leaked.values())


async def followers(count):
    """Follow one run in mid-reply. Then half of the followers leave, and the rest see it end."""

    async def follow(client, thread, all_open, leaves):
        async with asking(client, None, thread) as response:
            lines = response.aiter_lines()
            while "TEXT_MESSAGE_CONTENT" not in await anext(lines):
                pass
            await all_open.wait()
            if not leaves:
                assert [line async for line in lines if '"type":"success"' in line]

    async def gather(client, thread, count):
        all_open = asyncio.Barrier(count + 1)
        async with asking(client, "held", thread) as owner, asyncio.TaskGroup() as tasks:
            for number in range(count):
                tasks.create_task(follow(client, thread, all_open, leaves=number % 2))
            await all_open.wait()
            await client.get("/figures?release")
            await owner.aread()
        await asyncio.sleep(2)
        return await look_at(client)

    with Provider(["word"], keep=False) as provider:
        async with server("loopwright", provider.url) as (client, _):
            before = await gather(client, "first", 1)  # which starts the background event loop
            after = await gather(client, "second", count)
    left = {name: after[name] - before[name] for name in ("tasks", "sockets")}
    return Bar(f"{count} followers of one run: what is left", _total(left), 0, "")


async def cpu(name, streams, tokens):
    """Return the server's CPU seconds for a reply of one token, and for one of `tokens`."""
    async with server(name) as (client, _):
        await read_whole(client, tokens)
        seconds = {1: [], tokens: []}
        for length in (1, tokens) * SAMPLES:
            before = await look_at(client, "")
            await asyncio.gather(*(read_whole(client, length) for _ in range(streams)))
            seconds[length].append(((await look_at(client, ""))["cpu"] - before["cpu"]) / streams)
    return [median(each) for each in seconds.values()]


def measure(scratch):
    names = "loopwright", "pydantic-ai"
    short, long = zip(*(asyncio.run(cpu(name, TIMED, TOKENS)) for name in names), strict=True)
    return [
        ratio("a token, against pydantic-ai", *(each / TOKENS * 1e6 for each in long), "µs", 0.5),
        ratio("a run of one token, likewise", *(each * 1e3 for each in short), "ms", math.inf),
        asyncio.run(leftovers(HELD)),
        asyncio.run(followers(HELD)),
    ]


if __name__ == "__main__":
    serve(*sys.argv[1:])
