"""Serving a flow to chat front ends, over AG-UI."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any, Literal

from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from loopwright import ConfigError, LLMAgent, as_agent
from loopwright.stores import SQLStore

from .exchange import Chat, Exchange, stop
from .history import ThreadReader
from .inputs import ChatRequest, check_is_json, read_input
from .live import Show
from .responders import Responder
from .service import (
    Identify,
    MayAnswer,
    Options,
    Refusal,
    Service,
    check_function,
    check_identify,
    error_response,
    supervising,
    user_of,
)
from .sse import EventStream
from .suggestions import Suggestions, suggest, suggester
from .threads import Thread

# CopilotKit's routes beneath its `runtimeUrl`. Any other path, `/agent/NAME/run` too, is AG-UI's.
_CONNECT = re.compile(r"/agent/[^/]+/connect$")
_STOP = re.compile(r"/agent/[^/]+/stop/(.+)$", re.DOTALL)


def agui_app(
    flow: Any,
    *,
    store: SQLStore,
    identify: Identify,
    options: Options | None = None,
    may_answer: MayAnswer | None = None,
    show: Show | None = None,
    client_tools: Sequence[str] = (),
    on_disconnect: Literal["cancel", "continue"] = "cancel",
    suggestions: Any = None,
    max_body: int = 10_000_000,
) -> ChatApp:
    """Return an ASGI application that serves a flow over AG-UI, to mount or to run by itself.

    Threads, runs and answers belong to the user, and history comes from the store. A flow's
    exception is logged, and the client gets only an id for it.

    Args:
        identify: A plain or async function of the `Request`. It returns the user's id, and refuses
            by returning `None` or raising `HTTPException`.
        options: A plain or async function that returns call options, such as a `budget`. It takes
            the user's id, or that and the `Client`. By default the `context` is the id.
        may_answer: A function of a `Question` that says whether the client may see and answer it.
            Without one it answers no approval, and a flow with `ask_first` is a `ConfigError`.
        show: A function of an `Event` that says whether the client gets it although it is
            reasoning, is an inner agent's, or holds a prompt or an error.
        client_tools: The names or patterns of the front end's tools that models may call.
        on_disconnect: Whether a client that leaves cancels the run that it started.
        suggestions: A model that writes CopilotKit's suggestions. Without one there are none.
        max_body: The most bytes in a request, beside the history that it sends back.
    """
    check_identify(identify)
    check_function("show", show, 'lambda event: event.path.endswith("writer")')
    if type(max_body) is not int or max_body < 1:
        raise ConfigError(f"max_body must be a number of bytes, not {max_body!r}.")
    if on_disconnect not in ("cancel", "continue"):
        raise ConfigError(f'on_disconnect must be "cancel" or "continue", not {on_disconnect!r}.')
    is_list = isinstance(client_tools, list | tuple | set)
    if not is_list or not all(isinstance(each, str) for each in client_tools):
        raise ConfigError('client_tools takes names or patterns, such as client_tools=["show_*"].')
    responder = Responder.of(as_agent(flow))
    service = Service([responder.agent], store, options, may_answer)
    chat = Chat(service, responder, ThreadReader(responder), show, on_disconnect == "continue")
    agent = None if suggestions is None else suggester(suggestions)
    return ChatApp(_ChatEndpoint(chat, identify, tuple(client_tools), agent, max_body), service)


class ChatApp(Starlette):
    """What `agui_app` returns. Run by itself, it also supervises the flow's runs."""

    def __init__(self, endpoint: ASGIApp, service: Service) -> None:
        route = Route("/{anywhere:path}", endpoint, methods=["GET", "POST"])
        super().__init__(routes=[route], lifespan=self.lifespan)
        self._service = service

    def lifespan(self, app: object = None) -> AbstractAsyncContextManager[None]:
        """Supervise for as long as a server runs. If you mount it, pass this to your application.

        Write `FastAPI(lifespan=chat.lifespan)`, or enter it in a lifespan of your own.
        """
        return supervising(self._service.supervise)

    async def supervise(self, *, once: bool = False) -> None:
        """Run `loopwright.supervise` on the flow, with each run's own user's `options`."""
        await self._service.supervise(once=once)


@dataclass(frozen=True)
class _ChatEndpoint:
    chat: Chat
    identify: Identify
    client_tools: tuple[str, ...]
    suggester: LLMAgent[Suggestions] | None
    max_body: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._response(Request(scope, receive))
        except ClientDisconnect:
            return
        except Exception as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _response(self, request: Request) -> ASGIApp:
        user = await user_of(request, self.identify)
        path = request.scope["path"]
        if request.method != "POST":
            if not path.endswith("/info"):
                raise Refusal(405, "invalid_input", "POST a RunAgentInput here.")
            return JSONResponse(_runtime_info())
        if stopping := _STOP.search(path):
            check_is_json(request)
            thread = self._thread(user, stopping[1])
            await thread.load()
            return JSONResponse({"stopped": await stop(thread)})
        given = await read_input(request, self.max_body, partial(self._size_of_thread, user))
        asked = ChatRequest(given, self.client_tools, self.max_body)
        thread = self._thread(user, asked.thread_id)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            stream = EventStream(scope, receive, send)
            exchange = Exchange(self.chat, thread, asked, stream)
            if _CONNECT.search(path):
                await stream.run(exchange.read)
            elif asked.is_for_suggestions:
                service = self.chat.service
                await stream.run(partial(suggest, self.suggester, service, user, asked, stream))
            else:
                await stream.run(exchange.act)

        return respond

    def _thread(self, user: str, name: str) -> Thread:
        return Thread(self.chat.service, self.chat.responder, user, name)

    async def _size_of_thread(self, user: str, name: str) -> int:
        thread = self._thread(user, name)
        await thread.load()
        return len(to_json((await self.chat.reader.read(thread)).messages))


def _runtime_info() -> dict[str, Any]:
    """CopilotKit asks first which agents there are, and takes `default` unless it is told one."""
    return {
        "version": version("loopwright"),
        "mode": "sse",
        "agents": {"default": {"name": "default", "description": "", "className": "loopwright"}},
        "audioFileTranscriptionEnabled": False,
        "telemetryDisabled": True,
    }
