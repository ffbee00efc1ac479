"""The tools that one call can use: the agent's own, its servers' and its client's."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..core.runtime.semaphore import Semaphore
from ..core.runtime.tasks import uninterrupted
from ..core.values.built import Built
from ..core.values.errors import ConfigError
from ..core.values.messages import ToolCall
from ..models.protocol import ToolSpec
from .permissions import Permission

if TYPE_CHECKING:
    from .context import ContextParameter
    from .mcp_connection import Connection

MAX_RESULT_CHARS = 30_000
HANDOFF_PREFIX = "transfer_to_"


class Arguments(NamedTuple):
    values: dict[str, Any]  # what the tool is given
    shown: dict[str, Any]  # the same as JSON, which is what permissions judge


class Rules(NamedTuple):
    """How the calls of a tool are run. `tool` explains each."""

    sequential: bool | None  # `None` keeps the model's order, but has all its calls judged at once
    at_most_once: bool = False
    max_result_chars: int = MAX_RESULT_CHARS
    is_agent: bool = False  # and so has no code of its own
    permissions: tuple[Permission, ...] = ()
    preview: Callable[[ToolCall], Awaitable[str]] | None = None
    needs_workspace: bool = False


class Usable(Protocol):
    """What a turn needs of a tool, wherever the tool comes from."""

    spec: ToolSpec
    rules: Rules
    may_finish: bool = False  # whether it is given the `State`, with which it can end the loop
    contexts: Sequence[ContextParameter] = ()

    def check(self, args: dict[str, Any]) -> Arguments:
        """Raise `ToolError` for arguments that do not fit."""

    async def use(self, values: dict[str, Any], supplied: Mapping[type, object]) -> Any:
        """Run the tool. `supplied` has, by annotation, the values that the model does not give."""


class ToolServer(Protocol):
    """A source of tools that are known only once it is connected."""

    prefix: str
    rules: Rules

    async def connect(self) -> Connection:
        """Return a connection, for the caller to release."""

    def tools(self, connection: Connection) -> list[Usable]: ...


class ClientTools(NamedTuple):
    """A front end's tools, and all the flow's servers, whose names they must not have."""

    tools: Sequence[Usable]
    servers: Sequence[ToolServer]


class Served(Built):
    """The base of `MCPTools`, by which an agent knows one without importing it."""

    _server: ToolServer


def server_of(tools: Served) -> ToolServer:
    return tools._server


def legal_name(name: str) -> str:
    """Return the nearest name that providers accept."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]


def is_about_handoffs(pattern: str, other_tools: Iterable[str]) -> bool:
    """Say whether a pattern is meant for a `transfer_to_` tool, and not for one of these."""
    if any(name.startswith(HANDOFF_PREFIX) for name in other_tools):
        return False
    return pattern.startswith(HANDOFF_PREFIX) or fnmatchcase(HANDOFF_PREFIX, pattern)


def by_name(agent: str, tools: Iterable[Usable]) -> dict[str, Usable]:
    named: dict[str, Usable] = {}
    for each in tools:
        if named.setdefault(each.spec.name, each) is not each:
            raise ConfigError(
                f"Two tools of {agent!r} are named {each.spec.name!r}. "
                'Rename one with tool(it, name="..."), or MCPTools(..., prefix="...").'
            )
    return named


class Toolbox:
    """One agent's tools in one call. Servers are connected on first use, so never in a replay."""

    def __init__(
        self,
        agent: str,
        own: Mapping[str, Usable],
        servers: Sequence[ToolServer],
        client: ClientTools | None,
    ) -> None:
        self.connections: list[Connection] = []
        self.instructions: list[str] = []  # from the servers, for the system prompt
        self._agent = agent
        self._own = self._tools = own
        self._servers = servers
        self._client = client
        self._opening = Semaphore(1) if servers or client else None

    def sequential(self, name: str) -> bool | None:
        """Return `Rules.sequential` without connecting, so that a replay orders calls alike."""
        if name in self._own:
            return self._own[name].rules.sequential
        rules = {each.rules.sequential for each in self._servers if name.startswith(each.prefix)}
        # Any of those servers may have it, so the strictest of their rules holds.
        return next((rule for rule in (True, None) if rule in rules), False)

    def is_agent(self, name: str) -> bool:
        return name in self._own and self._own[name].rules.is_agent

    async def tools(self) -> Mapping[str, Usable]:
        if self._opening is not None:
            async with self._opening:
                if self._opening is not None:
                    await self._open()
        return self._tools

    async def _open(self) -> None:
        found = list(self._own.values())
        instructions = []
        for server in self._servers:
            self.connections.append(connection := await server.connect())
            found += (offered := server.tools(connection))
            if offered and (said := connection.session.instructions):
                names = ", ".join(each.spec.name for each in offered)
                instructions.append(f"The server of the tools {names} says:\n{said}")
        self.instructions = instructions
        tools = by_name(self._agent, found)
        if self._client is not None:
            taken = set(tools)
            for server in self._client.servers:
                if server not in self._servers:
                    self.connections.append(connection := await server.connect())
                    taken.update(each.spec.name for each in server.tools(connection))
            tools |= {it.spec.name: it for it in self._client.tools if it.spec.name not in taken}
        self._tools = tools
        self._opening = None


async def close_all(toolboxes: Iterable[Toolbox]) -> None:
    """Release every connection, whatever cancels the call meanwhile."""

    async def close() -> None:
        for connection in connections:
            await connection.release()

    if connections := [each for toolbox in toolboxes for each in toolbox.connections]:
        await uninterrupted(close)
