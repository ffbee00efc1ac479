"""Finding out, without running a flow, whether it asks for approvals."""

from __future__ import annotations

from ..core.agents.base import AgentLike
from ..core.agents.functions import as_agent
from .config import Configured, agents_within, config_of
from .handoff import HandoffFlow
from .permissions import asked_patterns


def approval_patterns(flow: AgentLike) -> list[str]:
    """Return the patterns of every `ask_first` in a flow's agents and their tools.

    Agents that a function calls are no parts of the flow, so theirs are not found.
    """
    found: list[str] = []
    for agent in agents_within([as_agent(flow)]):
        if isinstance(agent, HandoffFlow):
            found += asked_patterns(agent.permissions)
        elif isinstance(agent, Configured):
            config = config_of(agent)
            found += asked_patterns(config.permissions)
            for each in config.tools.values():
                found += asked_patterns(each.rules.permissions)
    return sorted(set(found))
