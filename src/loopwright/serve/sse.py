"""A response of server-sent events, whose work never waits for its client."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager

import anyio
from ag_ui.core import BaseEvent
from pydantic import BaseModel
from pydantic_core import PydanticSerializationError
from starlette.types import Message, Receive, Scope, Send

KEEP_ALIVE = 15.0  # seconds; proxies drop a connection that is silent for long
PATIENCE = 4  # keep-alives for which one write may hang, before its client counts as gone
_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class EventStream:
    """Starts the response at its first event, so that until then a request can be refused.

    Events wait in a buffer, so a client that does not read holds up no run, and so no thread.
    Starlette's `StreamingResponse` may notice that a client has left only at its next write, and a
    run that waits for a slow model would go on spending until then.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.asgi = scope, receive, send
        self.has_begun = False
        self._receive = receive
        self._send = send
        self._waiting: list[str] = []
        self._change = anyio.Event()
        self._is_complete = False
        self._is_gone = False
        self._is_outliving = False
        self._work = anyio.CancelScope()
        self._writing = anyio.CancelScope()

    async def run(self, work: Callable[[], Awaitable[None]]) -> None:
        """Do the work, which is cancelled if the client leaves, and send all that it puts."""
        async with anyio.create_task_group() as watchers:
            watchers.start_soon(self._watch)
            watchers.start_soon(self._keep_alive)
            async with anyio.create_task_group() as writer:
                writer.start_soon(self._write)
                with self._work:
                    await work()
                self._is_complete = True
                self._change.set()
            watchers.cancel_scope.cancel()

    @contextmanager
    def outliving(self) -> Iterator[None]:
        """Let the work in this block go on although the client leaves."""
        self._is_outliving = True
        try:
            yield
        finally:
            self._is_outliving = False
            if self._is_gone:
                self._work.cancel()

    def put(self, events: Iterable[BaseEvent | str]) -> None:
        """Queue events. A text is one that is encoded already."""
        if self._is_gone:
            return
        was_empty = not self._waiting
        for event in events:
            self._waiting.append(event if isinstance(event, str) else f"data: {as_json(event)}\n\n")
        if was_empty and self._waiting:
            self.has_begun = True
            self._change.set()

    async def _write(self) -> None:
        with self._writing:
            await self._change.wait()
            if not self.has_begun:
                return
            await self._post({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            while True:
                self._change = type(self._change)()  # `anyio.Event()` looks for the event loop
                body = "".join(self._waiting).encode()
                self._waiting.clear()
                has_more = not self._is_complete
                await self._post(
                    {"type": "http.response.body", "body": body, "more_body": has_more}
                )
                if not has_more:
                    return
                await self._change.wait()

    async def _post(self, message: Message) -> None:
        try:
            await self._send(message)
        except OSError:  # how some servers say that the client has left
            self._leave()

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._leave()

    async def _keep_alive(self) -> None:
        stuck = 0
        before = None
        while stuck < PATIENCE:
            await anyio.sleep(KEEP_ALIVE)
            # Each write makes a new event, and each round gives the writer something to write.
            stuck = stuck + 1 if self._change is before else 0
            if self.has_begun:
                before = self._change
                self.put([": keep-alive\n\n"])
        self._leave()

    def _leave(self) -> None:
        self._is_gone = True
        self._writing.cancel()
        if not self._is_outliving:
            self._work.cancel()


def encoded_text(message_id: str, text: str) -> str:
    """Encode a `TextMessageContentEvent` with one of our ids, at a tenth of the model's cost."""
    fields = f'"type":"TEXT_MESSAGE_CONTENT","messageId":"{message_id}","delta":{json.dumps(text)}'
    return f"data: {{{fields}}}\n\n"


def encoded_snapshot(messages: Iterable[str], metadata: object) -> str:
    """Encode a `MessagesSnapshotEvent` whose messages are JSON already."""
    fields = f'"metadata":{json.dumps(metadata)},"messages":[{",".join(messages)}]'
    return f'data: {{"type":"MESSAGES_SNAPSHOT",{fields}}}\n\n'


def as_json(model: BaseModel) -> str:
    try:
        return model.model_dump_json(by_alias=True)
    except PydanticSerializationError:  # half of a surrogate pair, which only an escape can carry
        return json.dumps(model.model_dump(by_alias=True))
