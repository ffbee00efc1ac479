"""The tools, resources and prompts of an MCP server."""

from __future__ import annotations

import os
import shlex
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import import_module
from importlib.util import find_spec
from threading import get_ident
from typing import Any, Self

from ..core.runtime.tasks import uninterrupted
from ..core.values import checks
from ..core.values.errors import ConfigError
from ..core.values.messages import File, Image, Message
from ..core.values.text import to_text
from . import mcp_resources
from .errors import MCPServerError, ToolError
from .mcp_connection import Connection
from .mcp_resources import ListResources, MCPPrompt, MCPResource, ReadResource
from .mcp_session import ServerAddress
from .mcp_tool import RemoteTool, distinct_names
from .toolbox import MAX_RESULT_CHARS, Rules, Served, Usable, legal_name


class MCPTools(Served):
    """The tools of an MCP server, for `LLMAgent(tools=[...])`. It needs `loopwright[mcp]`.

    Each call of the agent opens its own connection and closes it, also when cancelled. Inside
    `async with MCPTools(...) as tools:` all calls share one. A tool's error goes back to the
    model. A server that cannot be reached, or that dies during a call, raises `MCPServerError`.
    One that restarts between calls is connected to again.

    Args:
        server: A streamable HTTP URL, or the command of a stdio server. No shell runs it.
        env: For a command: variables beyond a few basic ones, such as PATH, that it inherits.
        cwd: For a command: its working folder.
        headers: For a URL: sent with each request.
        auth: For a URL: a bearer token, or an `httpx2.Auth` such as the SDK's OAuth provider.
        resources: Whether the model also gets the tools `list_resources` and `read_resource`.
        only: Names or patterns, such as `"read_*"`, of the server's tools to offer.
        prefix: Put before each name, as the model and permissions see it.
        timeout: Seconds to wait for the server to start, and for each tool call.
        sequential: As on `@tool`, for all its tools. By default they run in the model's order.
        at_most_once: As on `@tool`, for all its tools. So is `max_result_chars`.
    """

    _server: _Server

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        auth: Any = None,
        resources: bool = False,
        only: Iterable[str] | None = None,
        prefix: str = "",
        timeout: float = 120,
        sequential: bool | None = None,
        at_most_once: bool = False,
        max_result_chars: int = MAX_RESULT_CHARS,
    ) -> None:
        if find_spec("mcp") is None:
            raise ConfigError(
                "MCPTools needs the MCP SDK. Install loopwright with its [mcp] extra."
            )
        if not isinstance(prefix, str) or prefix != legal_name(prefix):
            raise ConfigError(f'prefix has letters, digits, _ or -, as in "git_", not {prefix!r}.')
        self._server = _Server(
            _address(server, env, cwd, headers, auth),
            resources,
            None if only is None else (only,) if isinstance(only, str) else tuple(only),
            prefix,
            checks.amount("timeout", timeout),
            Rules(sequential, at_most_once, checks.count("max_result_chars", max_result_chars)),
        )

    async def list_resources(self) -> list[MCPResource]:
        """Return the server's resources, and then its templates."""
        async with self._server.connected() as connection:
            return await mcp_resources.list_resources(connection)

    async def read_resource(self, uri: str) -> list[str | Image | File]:
        """Return a resource's texts, pictures and files. An unknown one is an `MCPServerError`."""
        async with self._server.connected() as connection:
            contents = await mcp_resources.read_resource(connection, uri)
        return list(map(mcp_resources.whole_piece, contents))

    async def list_prompts(self) -> list[MCPPrompt]:
        """Return the server's prompts."""
        async with self._server.connected() as connection:
            return await mcp_resources.list_prompts(connection)

    async def get_prompt(self, name: str, /, **arguments: Any) -> Message:
        """Return a prompt, filled in, as a message for an agent. Arguments are sent as text."""
        texts = {key: to_text(value) for key, value in arguments.items() if value is not None}
        async with self._server.connected() as connection:
            return await mcp_resources.get_prompt(connection, name, texts)

    async def __aenter__(self) -> Self:
        await self._server.hold()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._server.let_go()

    def __repr__(self) -> str:
        return repr(self._server)


@dataclass(eq=False)
class _Server:
    """Opens connections to one server, and shares one while an `async with` block holds it."""

    address: ServerAddress
    offers_resources: bool
    only: tuple[str, ...] | None
    prefix: str
    timeout: float
    rules: Rules

    def __post_init__(self) -> None:
        self._holders = 0
        self._home = 0  # the thread of the event loop that holds it
        self._shared = Connection(self.address, self.timeout)

    def __repr__(self) -> str:
        return f"MCPTools({self.address.label!r})"

    async def hold(self) -> None:
        if self._holders and self._home != get_ident():
            raise ConfigError(
                f"{self!r} is already open on another event loop. Make one MCPTools for each."
            )
        if not self._holders:  # calls on another event loop may still be using the last one
            self._shared = Connection(self.address, self.timeout)
        self._holders += 1
        self._home = get_ident()
        try:
            await self._shared.borrow()
        except BaseException:
            self._holders -= 1
            raise

    async def let_go(self) -> None:
        self._holders -= 1
        await self._shared.release()

    async def connect(self) -> Connection:
        is_shared = self._holders and self._home == get_ident()  # a connection has one event loop
        connection = self._shared if is_shared else Connection(self.address, self.timeout)
        return await connection.borrow()

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[Connection]:
        """Lend a connection to the program, which unlike a model is raised the server's errors."""
        connection = await self.connect()
        try:
            yield connection
        except ToolError as error:
            raise MCPServerError(f"The MCP server {self.address.label!r} failed: {error}") from None
        finally:
            await uninterrupted(connection.release)

    def tools(self, connection: Connection) -> list[Usable]:
        offered = {each.name: each for each in connection.session.tools}
        for pattern in self.only or ():
            if not any(fnmatchcase(name, pattern) for name in offered):
                raise ConfigError(
                    f"{self!r} has no tool {pattern!r}. In only=, use: {', '.join(offered)}."
                )
        chosen = [
            name
            for name in sorted(offered)  # a stable order keeps the prompt cached
            if self.only is None or any(fnmatchcase(name, pattern) for pattern in self.only)
        ]
        names = distinct_names(self.prefix + name for name in chosen)
        tools: list[Usable] = [
            RemoteTool(name, self.rules, connection, offered[own])
            for name, own in zip(names, chosen, strict=True)
        ]
        if self.offers_resources:
            if connection.session.capabilities.resources is None:
                raise ConfigError(f"{self!r} has no resources. Leave out resources=True.")
            for kind in (ListResources, ReadResource):
                tools.append(kind(legal_name(self.prefix + kind.name), self.rules, connection))
        return tools


def _address(server: Any, env: Any, cwd: Any, headers: Any, auth: Any) -> ServerAddress:
    is_url = isinstance(server, str) and server.lower().startswith(("http://", "https://"))
    for name, given in {"env": env, "headers": headers}.items():
        if given is not None and not (
            isinstance(given, Mapping) and all(isinstance(v, str) for v in given.values())
        ):
            raise ConfigError(f'{name} maps names to texts, such as {name}={{"NAME": "value"}}.')
    if (env or cwd) if is_url else (headers or auth is not None):
        raise ConfigError("env= and cwd= are for a command. auth= or headers= is for a URL.")
    if isinstance(auth, str) and auth.strip():
        headers = {**(headers or {}), "Authorization": f"Bearer {auth.strip()}"}
        auth = None
    elif auth is not None and not isinstance(auth, import_module("httpx2").Auth):
        raise ConfigError("auth is a bearer token, or an httpx2.Auth such as OAuthClientProvider.")
    try:
        if is_url:
            return ServerAddress(url=server, headers=dict(headers or {}), auth=auth)
        words = shlex.split(server) if isinstance(server, str) else list(map(os.fspath, server))
        if words and "://" not in words[0]:
            return ServerAddress(command=words, env=dict(env or {}), cwd=cwd and os.fspath(cwd))
    except (TypeError, ValueError):
        pass
    raise ConfigError(
        'MCPTools takes an http or https URL, or a command such as ["python", "server.py"].'
    )
