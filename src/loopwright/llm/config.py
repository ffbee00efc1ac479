"""What a model agent is made of, apart from its loop."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..core.agents.base import BaseAgent
from ..core.agents.structure import outline
from ..core.layers.memory.conversation import Speaker
from ..core.values.warnings import warn
from ..models.choose import Models
from .output import OutputType
from .patterns import PatternCheck
from .permissions import Permission
from .toolbox import ToolServer, Usable

SystemPrompt = str | Callable[[], str | Awaitable[str]] | None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Config:
    """The checked arguments of an `LLMAgent`. The blocks of a turn work from these."""

    name: str
    models: Models
    settings: Mapping[str, Any]
    system_prompt: SystemPrompt
    output: OutputType
    tools: Mapping[str, Usable]
    servers: tuple[ToolServer, ...]
    permissions: tuple[Permission, ...]
    pattern_check: PatternCheck
    accepts_truncated: bool
    _warned: set[str] = field(default_factory=set, init=False)

    @property
    def settings_without_tools(self) -> Mapping[str, Any]:
        """The settings for a request with no tools, in which providers refuse these two."""
        unwanted = ("tool_choice", "parallel_tool_calls")
        return {name: value for name, value in self.settings.items() if name not in unwanted}

    def warn_once(self, message: str) -> None:
        """Warn of a cause that every turn or call of this agent would meet again."""
        if message not in self._warned:
            self._warned.add(message)
            warn(message)


class Configured(Speaker):
    """The base of `LLMAgent`, by which a block reads its `Config` without importing it."""

    _config: Config


def config_of(agent: Configured) -> Config:
    return agent._config


def agents_within(agents: Iterable[BaseAgent[Any, Any]]) -> Iterator[BaseAgent[Any, Any]]:
    """Yield these agents and their parts at every depth, each once."""
    waiting = list(agents)
    seen = set()
    while waiting:
        if id(agent := waiting.pop()) not in seen:
            seen.add(id(agent))
            waiting += outline(agent).parts
            yield agent


def tools_within(agents: Iterable[BaseAgent[Any, Any]]) -> tuple[set[str], list[ToolServer]]:
    """Return the tools' names and the servers of these agents, and of all their parts."""
    names: set[str] = set()
    servers: list[ToolServer] = []
    for agent in agents_within(agents):
        if isinstance(agent, Configured):
            names.update(agent._config.tools)
            servers += agent._config.servers
    return names, servers
