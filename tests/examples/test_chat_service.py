import asyncio
import json
import runpy
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import pytest
import uvicorn

from tests.support.provider import KEY, Fault, Provider, Say

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "chat_service.py"))
HALF_A_REPLY = Say("one two three four", after=2)

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"  # uvicorn runs on nothing else


@asynccontextmanager
async def serving(model, **options):
    app = EXAMPLE["create_app"](model, **options)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await asyncio.wait_for(task, 30)


@asynccontextmanager
async def visitor(url):
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
        (await client.get("/")).raise_for_status()
        yield client


def parse(text):
    return [json.loads(frame.removeprefix("data: ")) for frame in text.split("\n\n") if frame]


async def chat(client, text):
    response = await client.post("/chat", json={"text": text})
    assert response.headers["content-type"].startswith("text/event-stream")
    return parse(response.text)


def shown(events):
    text = ""
    for event in events:
        text = "" if event["type"] == "retry" else text + event.get("text", "")
    return text


def repeat(body):
    return " ".join(m["content"] for m in body["messages"] if m["role"] == "user")


async def test_each_user_has_a_memory_of_their_own():
    async def converse(url, name):
        async with visitor(url) as client:
            await chat(client, f"I am {name}.")
            return shown(await chat(client, "Who?"))

    with Provider(repeat) as fake:
        async with serving(fake.model()) as url:
            replies = await asyncio.gather(*(converse(url, name) for name in "ABCD"))
    assert replies == [f"I am {name}. Who?" for name in "ABCD"]


@pytest.mark.parametrize("adapter", ["openai", "litellm-openai"])
async def test_a_disconnect_closes_the_providers_connection_and_leaves_no_task(adapter, caplog):
    with Provider(["Hello.", HALF_A_REPLY, "Welcome back."]) as fake:
        async with serving(fake.model(adapter)) as url, visitor(url) as client:
            await chat(client, "Hi")
            before = asyncio.all_tasks()
            async with client.stream("POST", "/chat", json={"text": "Count"}) as response:
                chunks = response.aiter_text()
                assert parse(await anext(chunks))[0] == {"type": "text", "text": "one"}
                assert fake.in_flight == 1
                assert asyncio.all_tasks() - before
            await chunks.aclose()
            await fake.until(lambda: fake.hung_up == 1 and asyncio.all_tasks() <= before)
            assert shown(await chat(client, "Again")) == "Welcome back."
    assert fake.rejected == []
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


async def test_stop_ends_only_that_users_reply():
    with Provider([HALF_A_REPLY, HALF_A_REPLY, "Fine."]) as fake:
        async with serving(fake.model()) as url, visitor(url) as ann, visitor(url) as bob:
            hers, his = (asyncio.create_task(chat(user, "Count")) for user in (ann, bob))
            await fake.until(lambda: fake.in_flight == 2)
            await ann.post("/stop")
            assert (await hers)[-1]["stopped"] is True
            await fake.until(lambda: fake.hung_up == 1)
            fake.release()
            assert (shown(await his), (await his)[-1]["stopped"]) == ("one two three four", False)
            assert shown(await chat(ann, "Never mind")) == "Fine."
    assert "one two" not in json.dumps(fake.requests[-1])


async def test_a_cut_stream_is_replaced_and_markup_stays_within_its_frame():
    nasty = '<img src=x onerror=alert(1)>\n\ndata: {"type": "end"}\n\n'
    with Provider([Say("wrong wrong wrong", after=2, then="drop"), nasty]) as fake:
        async with serving(fake.model()) as url, visitor(url) as client:
            events = await chat(client, "Hi")
    assert shown(events) == nasty
    assert [event["type"] for event in events if event["type"] != "text"] == ["retry", "end"]


async def test_a_providers_error_goes_to_the_log_and_not_to_the_user(caplog):
    with Provider([Fault(400, f"Secret trouble with {KEY}")]) as fake:
        async with serving(fake.model()) as url, visitor(url) as client:
            events = await chat(client, "Hi")
    assert events == [{"type": "error", "text": "The model could not answer. Try again."}]
    assert "Secret trouble" in caplog.text
    assert KEY not in caplog.text


async def test_bad_requests_and_forgotten_sessions_are_refused():
    with Provider([]) as fake:
        async with (
            serving(fake.model(), max_users=1) as url,
            visitor(url) as forgotten,
            visitor(url) as client,
        ):
            assert (await forgotten.post("/chat", json={"text": "Hi"})).status_code == 401
            for body in ({}, {"text": " "}, {"text": 1}, {"text": "x" * 20_001}):
                assert (await client.post("/chat", json=body)).status_code == 422
    assert fake.count == 0


async def test_the_stand_in_needs_no_provider():
    async with serving(EXAMPLE["Parrot"]("parrot")) as url, visitor(url) as client:
        assert shown(await chat(client, "Hi")).endswith("you have said: Hi")
