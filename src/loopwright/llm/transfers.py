"""The tools that hand a conversation on, and reading from a conversation who has it.

The conversation is the only record of that, so a rewind, a retry and a replay all agree with it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from ..core.values.errors import ConfigError
from ..core.values.messages import Message
from ..models.protocol import ToolSpec
from .config import Configured, config_of
from .errors import ToolError
from .state import State, dialogue_of
from .toolbox import HANDOFF_PREFIX, Arguments, Rules, Usable, legal_name


def announcement(name: str) -> str:
    return f"The conversation is now with {name}."


class Transfers:
    """The handoffs among agents with these names, of whom the first starts."""

    def __init__(self, names: Sequence[str]) -> None:
        self._first = names[0]
        self._by_tool = {legal_name(HANDOFF_PREFIX + name): name for name in names}
        self.tools = {name: _Transfer(tool, name) for tool, name in self._by_tool.items()}
        self._by_notice = {announcement(name): name for name in names}
        if len(self._by_tool) < len(names):
            raise ConfigError(
                f"Two of {', '.join(map(repr, names))} would have the same handoff tool. Name "
                "them with ASCII letters, digits, _ and -, and keep the names short."
            )

    def holder(self, messages: Sequence[Message]) -> str:
        return self.latest(messages) or self._first

    def latest(self, messages: Sequence[Message]) -> str | None:
        """Return the target of the last handoff. No text of a user's or a tool's can fake one."""
        ran: set[str | None] = set()
        for message in reversed(messages):
            if message.role == "tool" and not message.is_error:
                ran.add(message.call_id)
            elif message.role == "notice" and message.text in self._by_notice:
                return self._by_notice[message.text]
            elif message.tool_calls:
                for call in message.tool_calls:
                    if call.id in ran and call.name in self._by_tool:
                        return self._by_tool[call.name]
                ran.clear()
        return None


class _Transfer(Usable):
    rules = Rules(sequential=False)

    def __init__(self, tool: str, target: str) -> None:
        purpose = f"Hand the conversation to {target}, who reads all of it and answers the user."
        self.spec = ToolSpec(tool, purpose, {"type": "object", "properties": {}})
        self._target = target

    def check(self, args: dict[str, Any]) -> Arguments:
        return Arguments({}, {})  # a reason that a model volunteers stays in the conversation

    async def use(self, values: dict[str, Any], supplied: Mapping[type, object]) -> str:
        state = supplied[State]
        assert isinstance(state, State)
        dialogue = dialogue_of(state)
        offered = await dialogue.toolbox(config_of(cast(Configured, dialogue.call.agent))).tools()
        asked = (call.name for call in state.pending_calls)
        first = next(name for name in asked if isinstance(offered.get(name), _Transfer))
        if first != self.spec.name:
            raise ToolError(f"Not handed over: only a reply's first handoff, {first}, counts.")
        return announcement(self._target)
