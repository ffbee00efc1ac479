"""Serving flows to other agents, as MCP tools."""

from __future__ import annotations

import json
import math
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from hashlib import sha256
from importlib.metadata import version
from itertools import count
from typing import Any
from urllib.parse import quote

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.stdio import stdio_server
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from loopwright import (
    AnswerError,
    BaseAgent,
    BudgetExceeded,
    CallFinished,
    ConfigError,
    Event,
    OwnershipError,
    Paused,
    RunAbortedError,
    StoppedByGuard,
    Tool,
    ToolError,
    UnknownRunError,
    as_agent,
    tool,
)
from loopwright.stores import SQLStore, StoredQuestion

from .forms import Form
from .service import (
    STOPPED_BY_GUARD,
    WAITING,
    Identify,
    MayAnswer,
    Options,
    Refusal,
    Service,
    check_identify,
    error_response,
    failure,
    summary,
    supervising,
    text_of,
    user_of,
)

RequestContext = ServerRequestContext[Any, Any]
ToolResult = types.CallToolResult | types.InputRequiredResult

KEEP_ALIVE = 2.0  # seconds
_HAS_INPUT_REQUESTS = "2026-07-28"  # revisions are dates, so they compare as texts
_SUMMARY = {
    "type": "object",
    "properties": {
        "output": {},
        "completed": {"type": "boolean"},
        "stopped": {"type": ["string", "null"]},
    },
    "required": ["output", "completed", "stopped"],
}


def mcp_server(
    flows: Any,
    *,
    store: SQLStore,
    name: str = "loopwright",
    options: Options | None = None,
    may_answer: MayAnswer | None = None,
) -> FlowServer:
    """Return an MCP server that offers a flow, or each of a list of flows, as a tool.

    Each call is a stored run, with progress and cancellation. A question is an input request, which
    any process on the same store can take the answer to. `options` and `may_answer` are as for
    `agui_app`.
    """
    listed = list(flows) if isinstance(flows, Iterable) else [flows]
    return FlowServer(name, Service(list(map(as_agent, listed)), store, options, may_answer))


class FlowServer(Server[Any]):
    """What `mcp_server` returns: the MCP SDK's `Server`, with a short way to each transport.

    Both of those also supervise the flows' runs.
    """

    def __init__(self, name: str, service: Service) -> None:
        super().__init__(
            name, version=version("loopwright"), on_list_tools=self._list, on_call_tool=self._call
        )
        self._service = service
        self._flows: dict[str, tuple[BaseAgent[Any, Any], Tool]] = {}
        for flow in service.flows:
            if (made := tool(flow)).name in self._flows:
                raise ConfigError(f"Two flows are named {made.name!r}. Give each its own name=.")
            self._flows[made.name] = flow, made
        if not self._flows:
            raise ConfigError("mcp_server needs a flow: write mcp_server([flow], store=store).")

    async def supervise(self, *, once: bool = False) -> None:
        """Run `loopwright.supervise` on the flows, with each run's own user's `options`."""
        await self._service.supervise(once=once)

    async def run_stdio(self) -> None:
        """Serve over standard input and output until the client closes them, as user `"local"`."""
        async with supervising(self.supervise), stdio_server() as (reader, writer):
            await self.run(reader, writer, self.create_initialization_options())

    def http_app(self, *, identify: Identify, **settings: Any) -> Starlette:
        """Return an ASGI application that serves streamable HTTP at `/mcp`.

        `identify` is as for `agui_app`, and runs and sessions belong to the user that it names.
        `settings` go to the SDK's `streamable_http_app`, which by default refuses a Host or an
        Origin other than loopback, and a body over 4 MiB.
        """
        check_identify(identify)
        app = self.streamable_http_app(**settings)
        app.add_middleware(_Identifying, identify)
        sessions = app.router.lifespan_context

        @asynccontextmanager
        async def lifespan(_: object) -> AsyncIterator[None]:
            async with sessions(app), supervising(self.supervise):
                yield

        app.router.lifespan_context = lifespan
        return app

    async def _list(self, context: RequestContext, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[
                types.Tool(
                    name=name,
                    description=made.spec.description,
                    input_schema=dict(made.spec.parameters),
                    output_schema=_SUMMARY,
                )
                for name, (_, made) in self._flows.items()
            ]
        )

    async def _call(
        self, context: RequestContext, params: types.CallToolRequestParams
    ) -> ToolResult:
        if params.name not in self._flows:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {params.name[:100]!r}.")
        flow, made = self._flows[params.name]
        try:
            [message] = made.parse(params.arguments or {}).values()
        except ToolError as error:  # only this one is written for the client
            return _error(str(error))
        except Exception as error:
            return _error(str(failure(error)))
        return await _FlowCall(self._service, flow, context, params).run(message)


@dataclass
class _Identifying:
    """Names the user as the SDK's own sign-in would, so that it ties each session to one."""

    app: ASGIApp
    identify: Identify

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                user = await user_of(Request(scope), self.identify)
            except Exception as error:
                await error_response(error)(scope, receive, send)
                return
            token = AccessToken(token="", client_id=user, scopes=[])
            scope = {**scope, "user": AuthenticatedUser(token)}
        await self.app(scope, receive, send)


class _FlowCall:
    """One request. Its `request_state` is only the end of a run id that begins with the user."""

    wants_text = False  # it is also the run's listener

    def __init__(
        self,
        service: Service,
        flow: BaseAgent[Any, Any],
        context: RequestContext,
        params: types.CallToolRequestParams,
    ) -> None:
        self._service = service
        self._flow = flow
        self._context = context
        self._params = params
        self._user = _user(context.request)
        self._state = params.request_state or os.urandom(16).hex()
        parts = ("mcp", self._user, flow.name, self._state)
        self._run_id = ":".join(quote(part, safe="") for part in parts)
        self._finished, self._unreported = anyio.create_memory_object_stream[str](math.inf)

    def __call__(self, event: Event) -> None:
        if isinstance(event, CallFinished) and event.result is not None and not event.replayed:
            self._finished.send_nowait(event.path)

    async def run(self, message: Any) -> ToolResult:
        with self._finished, self._unreported:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._report_progress)
                try:
                    outcome = await self._run(message)
                except Exception as error:  # inside the group, which would wrap it
                    outcome = _refused(error)
                self._finished.close()
        return outcome

    async def _report_progress(self) -> None:
        """Report each step, and during a long one that it still works, or the host gives up."""
        for number in count(1):
            path = "working"
            with anyio.move_on_after(KEEP_ALIVE):
                try:
                    path = await self._unreported.receive()
                except anyio.EndOfStream:
                    return
            await self._context.session.report_progress(number, message=path)

    async def _run(self, message: Any) -> ToolResult:
        store = self._service.store
        flow = self._flow
        said = sha256(json.dumps(self._params.arguments, sort_keys=True).encode()).hexdigest()
        options = await self._service.call_options(self._user, {"said": said[:32]}, None, self)
        if self._params.request_state:
            await self._check_retry(said[:32])
            await self._answer(self._params.input_responses or {})
        while True:
            try:
                await flow.call(message, run_id=self._run_id, **options)
                break
            except Paused:
                questions = self._askable(await store.questions(run_id=self._run_id))
            except RunAbortedError:
                break
            except OwnershipError:  # a supervisor has it, or the request that this one repeats
                async for event in store.follow(self._run_id):
                    self(event)
                if (await store.run(self._run_id)).status not in ("finished", "paused"):
                    raise Refusal(409, "failed", "The run ended with no result.") from None
                await anyio.sleep(0.05)
                continue
            if self._context.protocol_version >= _HAS_INPUT_REQUESTS:
                requests: Any = {each.id: Form(each).request() for each in questions}
                return types.InputRequiredResult(input_requests=requests, request_state=self._state)
            first = questions[0]
            response = await self._context.session.elicit_form(
                first.text, Form(first).schema, self._context.request_id
            )
            await self._answer({first.id: response})
        run = await self._service.read(self._run_id)
        if isinstance(run.result.stopped, StoppedByGuard):
            return _error(STOPPED_BY_GUARD)
        if run.info.status == "aborted":  # its work so far may be an inner step's
            return _error("The run was aborted.")
        described = summary(run.result)
        text = text_of(run.result.output)
        if not run.result.completed:
            text = f"The run did not finish ({described['stopped']}). Its work so far:\n{text}"
        return types.CallToolResult(
            content=[types.TextContent(text=text)],
            structured_content=described,
            is_error=not run.result.completed,
        )

    async def _check_retry(self, said: str) -> None:
        try:
            run = await self._service.store.run(self._run_id)
        except UnknownRunError:
            raise Refusal(409, "unknown", "No call of this tool has that requestState.") from None
        if run.tags.get("said", said) != said:
            advice = "A retry must have the same arguments as the first request."
            raise Refusal(409, "changed", advice)

    def _askable(self, asked: Sequence[StoredQuestion]) -> list[StoredQuestion]:
        if not (questions := list(filter(self._service.is_for_client, asked))):
            raise Refusal(409, "paused", f"{WAITING} The run is {self._run_id}.")
        can = self._context.session.client_capabilities
        if not (can and can.elicitation and (can.elicitation.form or not can.elicitation.url)):
            message = f"The run {self._run_id} waits for an answer, and this client takes no forms."
            raise Refusal(409, "paused", message)
        return questions

    async def _answer(self, responses: Mapping[str, object]) -> None:
        """Hand in answers. The store refuses one that comes after another, or after its time."""
        store = self._service.store
        waiting = await store.questions(run_id=self._run_id)
        settled = await store.questions(run_id=self._run_id, answered=True)
        own = {each.id: each for each in (*waiting, *settled) if self._service.is_for_client(each)}
        answers = {}
        for key, response in responses.items():
            if key not in own or not isinstance(response, types.ElicitResult):
                raise Refusal(409, "unknown", "This call has no such open input request.")
            if not (form := Form(own[key])).is_given_up(response):
                answers[key] = form.answer(response)
            elif own[key].answered is not None:
                raise Refusal(409, "late", "This was already answered. That answer stands.")
            else:
                await store.abort(self._run_id)
                raise Refusal(
                    409, "given_up", "A question was not answered, so the run was aborted."
                )
        if answers:
            await store.answer(self._run_id, answers, by=self._user)


def _refused(error: Exception) -> types.CallToolResult:
    if isinstance(error, BudgetExceeded):
        return _error("The budget is spent.")
    return _error(str(error if isinstance(error, Refusal | AnswerError) else failure(error)))


def _user(request: Request | None) -> str:
    user = request.scope.get("user") if request is not None else None
    if not isinstance(user, AuthenticatedUser):
        return "local"
    token = user.access_token
    return json.dumps([token.client_id, token.subject]) if token.subject else token.client_id


def _error(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)
