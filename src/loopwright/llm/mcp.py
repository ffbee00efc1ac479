"""The tools of an MCP server."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.util import find_spec
from threading import get_ident
from typing import Any, Self

from ..core.runtime.semaphore import Semaphore
from ..core.values import checks
from ..core.values.errors import ConfigError
from .mcp_connection import Address, Connection
from .mcp_tool import RemoteTool, distinct_names
from .toolbox import MAX_RESULT_CHARS, Rules, Served, Usable, legal_name


class MCPTools(Served):
    """The tools of an MCP server, for `LLMAgent(tools=[...])`. It needs `loopwright[mcp]`.

    Each call of the agent opens its own connection and closes it, also when cancelled. Inside
    `async with MCPTools(...) as tools:` all calls share one. A tool's error goes back to the
    model. A server that cannot be reached, or that dies, raises `MCPServerError`.

    Args:
        server: A streamable HTTP URL, or the command of a stdio server. No shell runs it.
        env: For a command: variables beyond a few basic ones, such as PATH, that it inherits.
        cwd: For a command: its working folder.
        headers: For a URL: sent with each request.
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
            _address(server, env, cwd, headers),
            None if only is None else (only,) if isinstance(only, str) else tuple(only),
            prefix,
            checks.amount("timeout", timeout),
            Rules(sequential, at_most_once, checks.count("max_result_chars", max_result_chars)),
        )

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

    address: Address
    only: tuple[str, ...] | None
    prefix: str
    timeout: float
    rules: Rules

    def __post_init__(self) -> None:
        self._holders = self._home = 0
        self._shared: Connection | None = None
        self._connecting = Semaphore(1)

    def __repr__(self) -> str:
        return f"MCPTools({self.address.label!r})"

    async def hold(self) -> None:
        if self._holders and self._home != get_ident():
            raise ConfigError(
                f"{self!r} is already open on another event loop. Make one MCPTools for each."
            )
        self._holders, self._home = self._holders + 1, get_ident()
        try:
            await (await self.connect()).release()
        except BaseException:
            await self.let_go()
            raise

    async def let_go(self) -> None:
        self._holders -= 1
        if not self._holders and (connection := self._shared) is not None:
            self._shared = None
            await connection.release()

    async def connect(self) -> Connection:
        if not self._holders or self._home != get_ident():  # a connection has one event loop
            return await Connection.open(self.address, self.timeout)
        async with self._connecting:
            if self._shared is not None and self._shared.alive:
                return self._shared.borrow()
            if self._shared is not None:
                await self._shared.close()
            connection = await Connection.open(self.address, self.timeout)
            if self._holders:  # the block may have ended meanwhile
                self._shared = connection.borrow()
            return connection

    def tools(self, connection: Connection) -> list[Usable]:
        offered = {each.name: each for each in connection.tools}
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
        return [
            RemoteTool(name, self.rules, connection, offered[own])
            for name, own in zip(names, chosen, strict=True)
        ]


def _address(server: Any, env: Any, cwd: Any, headers: Any) -> Address:
    is_url = isinstance(server, str) and server.lower().startswith(("http://", "https://"))
    for name, given in {"env": env, "headers": headers}.items():
        if given is not None and not (
            isinstance(given, Mapping) and all(isinstance(v, str) for v in given.values())
        ):
            raise ConfigError(f'{name} maps names to texts, such as {name}={{"NAME": "value"}}.')
    if (env or cwd) if is_url else headers:
        raise ConfigError("env= and cwd= are for a command, and headers= is for a URL.")
    try:
        if is_url:
            return Address(url=server, headers=dict(headers or {}))
        words = shlex.split(server) if isinstance(server, str) else list(map(os.fspath, server))
        if words and "://" not in words[0]:
            return Address(command=words, env=dict(env or {}), cwd=cwd and os.fspath(cwd))
    except (TypeError, ValueError):
        pass
    raise ConfigError(
        'MCPTools takes an http or https URL, or a command such as ["python", "server.py"].'
    )
