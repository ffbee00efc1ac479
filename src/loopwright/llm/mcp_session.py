"""One session with an MCP server, over HTTP or over a process's standard streams."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from http import HTTPStatus
from importlib import import_module
from typing import IO, Any
from urllib.parse import urlsplit

import anyio.to_thread

from ..core.kernel.call import CURRENT
from ..core.runtime.tasks import Future, Task
from ..core.values.redaction import redact
from ..core.values.text import shorten
from .errors import MCPServerError, ToolError
from .mcp_patterns import describe_foreign_patterns

Query = Callable[[Any], Awaitable[Any]]  # asks the SDK's `Client` for one thing

_LAST_WORDS = 600  # characters of a server's stderr that an error quotes
_NO_BODY = "Server returned an error response"  # the SDK's words for a status with no MCP error
_FIXES = {
    401: "Pass a valid token as auth=, or in headers=.",
    403: "Use credentials that are allowed to do this.",
    429: "Send fewer requests, for example with a Throttle round the agent.",
}


@dataclass(repr=False)
class ServerAddress:
    """Where a server is. Any field may hold a key, so only the `label` is ever shown."""

    url: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    auth: Any = None
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None

    def __post_init__(self) -> None:
        self.label = urlsplit(self.url).netloc.rpartition("@")[2] if self.url else self.command[0]
        self.authorization = ""  # the latest that was sent, which `auth` may have renewed

    def scrub(self, text: str) -> str:
        parts = urlsplit(self.url)
        secrets = [self.url, parts.query, parts.password or "", *self.env.values()]
        for value in (*self.headers.values(), self.authorization):
            secrets += value.split()
        return redact(text, (secret for secret in secrets if len(secret) >= 8))


class SessionLost(Exception):
    """The session is over, and the server has not acted on the request."""


@dataclass(slots=True)
class _HttpAnswer:
    """How HTTP answered one request. The SDK's errors do not say."""

    status: int = 0
    retry_after: str = ""
    had_session: bool = False


# The SDK posts each request in its sender's context, so simultaneous ones do not get mixed up.
_HTTP_ANSWER: ContextVar[_HttpAnswer] = ContextVar("loopwright.mcp")


class Session:
    """It is kept in a task of its own, so that any task can close it."""

    def __init__(self, address: ServerAddress, timeout: float) -> None:
        self.tools: list[Any] = []
        self.instructions = ""
        self.capabilities: Any = None
        self._address = address
        self._timeout = timeout
        self._last_words = ""
        self._is_over = False
        self._handshake = _HttpAnswer()
        self._ready: Future[Any] = Future()
        self._waiting: set[anyio.CancelScope] = set()
        context = copy_context()
        context.run(CURRENT.set, None)  # a shared session must not keep one call's state alive
        context.run(_HTTP_ANSWER.set, self._handshake)
        self._task = Task(self._hold, context)
        self._task.then(self._cancel_waiting)

    @classmethod
    async def open(cls, address: ServerAddress, timeout: float) -> Session:
        await anyio.to_thread.run_sync(import_module, "mcp")  # it would stall the loop
        session = cls(address, timeout)
        try:
            with anyio.move_on_after(timeout) as scope:
                session._waiting.add(scope)
                await session._ready.wait()
            session._waiting.discard(scope)
        finally:
            if not session._ready.done:
                await session.close()
        if session._ready.done:
            return session
        if session._handshake.status >= HTTPStatus.BAD_REQUEST:
            raise session._refusal("the connection", session._handshake)
        raise session._failure("could not be reached", f"no answer in {timeout:g} s")

    @property
    def is_open(self) -> bool:
        return not (self._is_over or self._task.done)

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    async def close(self) -> None:
        await self._task.stop()

    async def send(self, what: str, request: Query) -> Any:
        """Return the server's answer. Its own errors, and its silence, are a `ToolError`."""
        from mcp import MCPError

        token = _HTTP_ANSWER.set(answer := _HttpAnswer())
        with anyio.move_on_after(self._timeout) as scope:
            self._waiting.add(scope)
            try:
                return await request(self._ready.value())
            except MCPError as error:
                self._raise_unless_closed(error, what, answer)
                self._is_over = True
            except Exception as error:  # a malformed result, or a failure of `auth`
                if answer.status in _FIXES:
                    raise self._refusal(what, answer) from None
                if not isinstance(error, RuntimeError | ValueError):
                    raise self._failure(f"was not sent {what}", cause=error) from None
                if self.is_open:
                    raise ToolError(self._address.scrub(str(error))) from None
            finally:
                self._waiting.discard(scope)
                _HTTP_ANSWER.reset(token)
        if self.is_open:
            raise ToolError(
                f"There was no answer in {self._timeout:g} s. It may have had an effect."
            )
        await self.close()
        raise self._failure(f"went away during {what}, which may have had an effect")

    def _raise_unless_closed(self, error: Any, what: str, answer: _HttpAnswer) -> None:
        if _says_closed(error):
            return
        status = answer.status
        said = str(error)
        # The specification has 404 for a session that is gone, but many servers answer 400.
        is_unknown = status == 404 or (status == 400 and "session" in said.lower())
        if answer.had_session and is_unknown:
            self._is_over = True
            raise SessionLost from None
        if status in _FIXES or status in (502, 503, 504) or said == _NO_BODY:
            raise self._refusal(what, answer) from None
        raise ToolError(self._address.scrub(said)) from None

    async def _hold(self) -> None:
        from mcp import Client

        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(Client(await self._transport(stack)))
            self.capabilities = client.server_capabilities
            if self.capabilities.tools is not None:
                self.tools = await all_pages(client.list_tools, "tools")
            for tool in self.tools:
                # In place, because the SDK checks each result against this very output schema.
                describe_foreign_patterns([tool.input_schema, tool.output_schema])
            self.instructions = (client.instructions or "").strip()
            self._ready.resolve(client)
            await anyio.sleep_forever()

    async def _transport(self, stack: AsyncExitStack) -> Any:
        address = self._address
        if address.url:
            from httpx2 import AsyncClient
            from mcp.client.streamable_http import streamable_http_client

            http = AsyncClient(
                headers=address.headers,
                auth=address.auth,
                timeout=None,  # the deadlines are ours
                event_hooks={"response": [self._note_status]},
            )
            await stack.enter_async_context(http)
            return streamable_http_client(address.url, http_client=http)
        from tempfile import TemporaryFile

        from mcp.client.stdio import StdioServerParameters, stdio_client

        stderr: Any = stack.enter_context(TemporaryFile())  # noqa: SIM115
        stack.callback(self._keep_last_words, stderr)
        program, *args = address.command
        how = StdioServerParameters(command=program, args=args, env=address.env, cwd=address.cwd)
        return self._noticing_exit(stdio_client(how, errlog=stderr))

    async def _note_status(self, response: Any) -> None:
        request = response.request
        answer = _HTTP_ANSWER.get(None)
        if answer is not None and request.method == "POST":
            answer.status = response.status_code
            answer.retry_after = response.headers.get("retry-after", "")
            answer.had_session = "mcp-session-id" in request.headers
            self._address.authorization = request.headers.get("authorization", "")

    @asynccontextmanager
    async def _noticing_exit(self, transport: Any) -> AsyncIterator[Any]:
        """Learn at once that a process has ended.

        The SDK would tell only by failing the next request, and with the error that it also
        gives for a request that was under way.
        """
        async with transport as (from_server, to_server), anyio.create_task_group() as tasks:
            passed_on, received = anyio.create_memory_object_stream[Any]()

            async def pass_on() -> None:
                async with from_server, passed_on:
                    with suppress(anyio.BrokenResourceError):
                        async for message in from_server:
                            await passed_on.send(message)
                    self._is_over = True

            tasks.start_soon(pass_on)
            with received:
                yield received, to_server
            tasks.cancel_scope.cancel()

    def _keep_last_words(self, stderr: IO[bytes]) -> None:
        stderr.seek(max(0, stderr.seek(0, 2) - 20 * _LAST_WORDS))
        text = self._address.scrub(stderr.read().decode(errors="replace"))
        self._last_words = text.strip()[-_LAST_WORDS:]

    def _cancel_waiting(self) -> None:
        for scope in self._waiting:
            scope.cancel()

    def _refusal(self, what: str, answer: _HttpAnswer) -> MCPServerError:
        from httpx2 import codes

        status = answer.status
        fix = _FIXES.get(status, "Check its URL, and that it is running.")
        if answer.retry_after:
            fix += f" Its Retry-After is {shorten(answer.retry_after, 40)!r}."
        error = MCPServerError(
            f"The MCP server {self._address.label!r} answered {what} with HTTP {status} "
            f"({codes.get_reason_phrase(status) or 'an error'}). {fix}"
        )
        error.status = status
        return error

    def _failure(
        self, what: str, otherwise: str = "the connection closed", cause: Any = None
    ) -> MCPServerError:
        """Return the error to raise, with no cause chained: an HTTP error quotes the whole URL."""
        cause = cause or self._task.error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        why = f"{type(cause).__name__}: {cause}" if isinstance(cause, Exception) else otherwise
        fix = "its URL and credentials" if self._address.url else "that its command runs by itself"
        said = f" It wrote: {self._last_words!r}" if self._last_words else ""
        return MCPServerError(
            f"The MCP server {self._address.label!r} {what} "
            f"({shorten(self._address.scrub(why), 300)}). Check {fix}.{said}"
        )


def _says_closed(error: Any) -> bool:
    """Say whether the connection closed. Servers use its code, -32000, for other errors too."""
    from mcp.types import CONNECTION_CLOSED

    ours = ("Connection closed", "SSE stream ended")  # older SDKs have no class for it
    is_ours = type(error).__name__ == "ConnectionClosedError" or str(error).startswith(ours)
    return is_ours and error.code == CONNECTION_CLOSED


async def all_pages(list_page: Callable[..., Awaitable[Any]], items: str) -> list[Any]:
    """Return the `items` of every page of a listing."""
    found: list[Any] = []
    cursor: str | None = None
    seen: set[str | None] = set()
    while cursor not in seen:  # a server may go round in circles
        seen.add(cursor)
        page = await list_page(cursor=cursor)
        found += getattr(page, items)
        cursor = page.next_cursor or None
    return found
