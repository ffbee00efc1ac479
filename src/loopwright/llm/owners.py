"""Which agent owns a conversation, so that two agents never share one by accident.

A flow checks the names of its parts when it is built. This check is for agents that show only
as the flow runs.
"""

from __future__ import annotations

from ..core.agents.base import BaseAgent
from ..core.agents.structure import conversation_names
from ..core.kernel.call import Call
from ..core.layers.memory.conversation import Conversation, numbered_name
from ..core.layers.memory.memory import Memory, unread_imports
from ..core.layers.memory.session import conversations_of
from ..core.values.errors import ConfigError
from .config import Config, Configured, config_of


def claim_conversation(call: Call, agent: Configured, name: str, *, is_named: bool = True) -> str:
    """Return the name under which the agent's conversation is kept."""
    fork = conversations_of(call)
    owner = fork.owners.setdefault(name, agent)
    if owner is agent:
        return name
    if not (is_named or isinstance(fork.home, Memory)) and (numbered := numbered_name(agent)):
        return numbered  # which holds within a call only, so it cannot go in a memory
    # The owner is `None` if it was one that a checkpoint has let go of.
    if owner is not None and _identity(config_of(owner)) != _identity(config_of(agent)):
        raise ConfigError(
            f"Two different model agents in this call are named {name!r}, and conversations "
            "are kept by name. Give each its own name=, or remember=False. If they are one "
            "agent whose prompt changes, pass a function as system_prompt=."
        )
    return name


def refuse_unread_import(call: Call, conversation: Conversation) -> None:
    """Refuse to begin anew, if a chat was imported under a name that this call has no use for."""
    memory = conversation.memory
    if memory is None or conversation.name in memory or not (imported := unread_imports(memory)):
        return
    names = set(conversations_of(call).owners)
    for each in call.lineage():
        if each is not call and isinstance(each.agent, BaseAgent):
            names.update(conversation_names(each.agent))
    if not any(name in memory for name in names):
        raise ConfigError(
            f"No model would be sent the messages that were imported as {imported[0]!r}: this call "
            f"keeps its conversation as {conversation.name!r}. Give that name to memory.extend, or "
            "give remember=False to an agent that is to go without them."
        )


def _identity(config: Config) -> tuple[object, ...]:
    """Return what stays the same when a function builds its agent anew on each call."""
    prompt = getattr(config.system_prompt, "func", config.system_prompt)
    return (
        getattr(prompt, "__code__", type(prompt) if callable(prompt) else prompt),
        [model.name for model in config.models],
        config.output.name,
        list(config.tools),
    )
