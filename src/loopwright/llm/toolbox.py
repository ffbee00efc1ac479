"""The tools that one call can use: the agent's own, and those that servers offer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ..core.errors import ConfigError
from ..models.protocol import ToolSpec
from .tools import Usable

if TYPE_CHECKING:
    from .agent import LLMAgent
    from .state import State


def by_name(agent: str, tools: Iterable[Usable]) -> dict[str, Usable]:
    named: dict[str, Usable] = {}
    for each in tools:
        if named.setdefault(each.name, each) is not each:
            raise ConfigError(
                f"Two tools of {agent!r} are named {each.name!r}. "
                'Rename one with tool(it, name="..."), or MCPTools(..., prefix="...").'
            )
    return named


class Toolbox:
    def __init__(self, agent: LLMAgent[Any]) -> None:
        self._agent = agent

    async def tools(self) -> Mapping[str, Usable]:
        return self._agent._tools

    async def specs(self) -> tuple[ToolSpec, ...]:
        return self._agent._specs

    async def close(self) -> None:
        pass


def toolbox_of(agent: LLMAgent[Any], state: State) -> Toolbox:
    return state._toolboxes.get(agent) or state._toolboxes.setdefault(agent, Toolbox(agent))
