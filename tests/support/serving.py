"""A server on loopback, and a small AG-UI client for it."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from itertools import count
from urllib.parse import quote

import httpx
import uvicorn

_ids = count()


def identify(request):
    return request.headers.get("x-user")


@asynccontextmanager
async def serving(app):
    """Yield the application's URL."""
    config = uvicorn.Config(app, log_config=None, ws="none")
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        await server.startup([listener])
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            await asyncio.wait_for(server.shutdown([listener]), 30)


def user_says(content, id=None):
    return {"id": id or f"message-{next(_ids)}", "role": "user", "content": content}


def resolved(interrupt, payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


def cancelled(interrupt):
    return {"interruptId": interrupt["id"], "status": "cancelled"}


class Reply:
    """A response: a refusal's `status` and `code`, or a stream's `events`."""

    def __init__(self, response):
        self.status, self.raw = response.status_code, response.text
        lines = self.raw.split("\n") if self.status == 200 else []
        self.events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
        self.last = self.events[-1] if self.events else response.json()
        self.code = self.last.get("code")
        outcome = next((event["outcome"] for event in self.of("RUN_FINISHED")), {})
        self.outcome = outcome.get("type")
        self.interrupts = outcome.get("interrupts", [])
        self.pending = outcome.get("pendingToolCallIds", [])
        self.text = "".join(event["delta"] for event in self.of("TEXT_MESSAGE_CONTENT"))

    def of(self, kind):
        return [event for event in self.events if event["type"] == kind]


class Chat:
    """One user's view of a thread, on a server's URL or on an application in this process."""

    def __init__(self, target, user="ada", thread="t", headers=None):
        self.target, self.thread, self.messages = target, thread, []
        self.headers = ({"x-user": user} if user else {}) | (headers or {})

    @property
    def said(self):
        return [m["content"] for m in self.messages if m.get("content")]

    @asynccontextmanager
    async def client(self):
        is_url = isinstance(self.target, str)
        transport = (
            httpx.AsyncHTTPTransport(verify=False) if is_url else httpx.ASGITransport(self.target)
        )  # plain HTTP, so loading certificates would only take time
        base = self.target if is_url else "http://127.0.0.1"
        async with httpx.AsyncClient(
            transport=transport, base_url=base, headers=self.headers, trust_env=False, timeout=60
        ) as client:
            yield client

    def body(self, *new, **fields):
        messages = [*self.messages, *new]
        return {"threadId": self.thread, "runId": f"r{next(_ids)}", "messages": messages} | fields

    async def post(self, path="/", **request):
        async with self.client() as client:
            reply = Reply(await client.post(path, **request))
        for snapshot in reply.of("MESSAGES_SNAPSHOT"):
            self.messages = snapshot["messages"]
        return reply

    async def send(self, *new, **fields):
        return await self.post(json=self.body(*new, **fields))

    async def say(self, text, **fields):
        return await self.send(user_says(text), **fields)

    async def resume(self, *entries):
        return await self.send(resume=entries)

    async def look(self):
        """Come back with no messages."""
        return await self.send(messages=[])

    async def stop(self):
        return await self.post(f"/agent/default/stop/{quote(self.thread, safe='')}", json={})

    def saying(self, text, until, **fields):
        return self.sending(self.body(user_says(text), **fields), until)

    @asynccontextmanager
    async def sending(self, body, until):
        """Send a request, read until this text has come, and hang up when the block ends."""
        async with (
            self.client() as client,
            client.stream("POST", "/", json=body) as response,
        ):
            lines = response.aiter_lines()
            async for line in lines:
                if until in line:
                    break
            yield lines
