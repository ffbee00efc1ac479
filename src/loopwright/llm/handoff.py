"""Model agents that pass one conversation among themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..core.agents.base import BaseAgent
from ..core.agents.context import FlowContext
from ..core.agents.flow import Flow
from ..core.kernel.call import CURRENT, Call
from ..core.layers.memory.conversation import Conversation
from ..core.values import checks
from ..core.values.errors import ConfigError
from ..core.values.messages import Message
from ..core.values.span import UNPLANNED, Role
from ..core.values.stops import StoppedByFinish, StoppedByLimit
from ..core.values.traits import Arrow, Traits
from .agent import LLMAgent, keeps_the_calls_memory
from .client import client_tools
from .config import Config, config_of, tools_within
from .content import as_message
from .dialogue import Changes, Dialogue, Host
from .owners import claim_conversation
from .patterns import PatternCheck
from .permissions import Permission, asked_patterns, checked_permissions
from .revisions import in_words
from .toolbox import Toolbox, Usable, by_name, is_about_handoffs
from .transfers import Transfers, announcement

Member = LLMAgent[Any] | str


class HandoffFlow(Flow[Any, Any]):
    """Lets model agents hand one conversation to each other, with a tool `transfer_to_<name>`.

    The first agent starts. Whoever has the conversation runs with its own prompt, tools, hooks and
    permissions, and still has it in the next call on the same memory. The flow ends as the agent
    that answers does. The conversation is kept under the flow's name.

    Args:
        handoffs: For each agent or name, those that it may pass to. An agent that is left out may
            pass to nobody. By default, each may pass to all the others.
        limit: The most handoffs that one call follows. Another ends it with `StoppedByLimit`.
        permissions: Those that bind all the agents, beside each one's own.
    """

    traits = Traits(kind="handoff")
    _not_parameters = ("name", "handoffs")

    def __init__(
        self,
        agents: Iterable[LLMAgent[Any]],
        *,
        handoffs: Mapping[Any, Iterable[Member] | Member] | None = None,
        limit: int = 10,
        permissions: Iterable[Permission] = (),
        name: str | None = None,
    ) -> None:
        super().__init__(agents, name=name)
        self._agents = _by_name(self.parts)
        self._limit = checks.count("limit", limit)
        self._handoffs = None if handoffs is None else _checked(list(self._agents), handoffs)
        self._transfers = Transfers(list(self._agents))
        self.permissions = checked_permissions(permissions)
        # Every agent may have a tool for every other, so an agent gets them when it first speaks.
        self._tools: dict[str, Mapping[str, Usable]] = {}
        handoff_tools = {each.spec.name for each in self._transfers.tools.values()}
        for each, agent in self._agents.items():
            self._check_member(each, config_of(agent), handoff_tools)
        patterns = asked_patterns(self.permissions)
        names, servers = tools_within(self.parts if patterns else ())
        self._pattern_check = PatternCheck(self.name, patterns, names | handoff_tools, servers)

    def _check_member(self, name: str, config: Config, handoff_tools: set[str]) -> None:
        if not handoff_tools.isdisjoint(config.tools):
            self._tools_of(name)  # which refuses two tools with one name
        patterns = asked_patterns(config.permissions)
        if patterns := [each for each in patterns if is_about_handoffs(each, config.tools)]:
            names, servers = tools_within([self._agents[name]])
            PatternCheck(name, patterns, names | set(self._tools_of(name)), servers)

    def _targets(self, name: str) -> list[str]:
        if self._handoffs is not None:
            return self._handoffs.get(name, [])
        return [other for other in self._agents if other != name]

    def _tools_of(self, name: str) -> Mapping[str, Usable]:
        if name not in self._tools:
            own = config_of(self._agents[name]).tools.values()
            transfers = map(self._transfers.tools.__getitem__, self._targets(name))
            self._tools[name] = by_name(name, [*own, *transfers])
        return self._tools[name]

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        call = CURRENT.get()
        assert call is not None
        claim_conversation(call, next(iter(self._agents.values())), self.name)
        so_far = (await Conversation.open(call, self.name)).messages
        shared = _SharedConversation(
            self.name,
            self._transfers,
            self._tools_of,
            self.permissions,
            self._pattern_check,
            holder=self._transfers.holder(so_far),
        )
        context.share(shared)
        for _ in range(self._limit + 1):
            holder = shared.holder
            result = await context.step(self._agents[holder], message)
            if shared.holder == holder:
                return result
            result.span.take_role(Role.HELPER)  # its output only says where the conversation went
            message = shared.message
        context.end(StoppedByLimit(self._limit), completed=False)
        return None

    def arrows(self) -> Iterable[Arrow]:
        index = {name: number for number, name in enumerate(self._agents)}
        yield Arrow(None, 0)
        for name, source in index.items():
            for target in map(index.__getitem__, self._targets(name)):
                yield Arrow(source, target, "handoff", back=target < source)
            yield Arrow(source, None)

    def caption(self) -> str:
        return f"up to {self._limit} handoffs"

    def _conversation_owners(self) -> Mapping[str, BaseAgent[Any, Any]]:
        return {self.name: self}


@dataclass(eq=False)
class _SharedConversation(Host):
    """The one conversation of a call, and who has it."""

    name: str
    transfers: Transfers
    tools_of: Callable[[str], Mapping[str, Usable]]
    permissions: tuple[Permission, ...]
    pattern_check: PatternCheck
    holder: str
    task: Message | None = None  # as the conversation has it, once an agent has begun
    message: Any = None  # as the latest agent's hooks left it

    def hosts(self, call: Call) -> bool:
        return call.span.place[2] != UNPLANNED

    async def begin(self, call: Call, message: Any) -> Dialogue:
        conversation = await Conversation.open(call, self.name)
        self.message = message
        return _HolderDialogue(call, conversation, as_message(in_words(message)), self)


class _HolderDialogue(Dialogue):
    """One agent's part of the conversation, which ends when a transfer tool has run."""

    def __init__(
        self, call: Call, conversation: Conversation, task: Message, shared: _SharedConversation
    ) -> None:
        super().__init__(call, conversation, task)
        self._shared = shared
        self.pattern_checks = (shared.pattern_check,)
        assert isinstance(call.agent, LLMAgent)
        config = config_of(call.agent)
        self.toolboxes[config] = Toolbox(
            config.name, shared.tools_of(shared.holder), config.servers, client_tools(call)
        )
        if shared.task is not None and task == shared.task:  # the conversation has it already
            self.transcript.messages.pop()
            self.task = shared.task
        shared.task = self.task

    @contextmanager
    def block(self, name: str) -> Iterator[None]:
        start = len(self.transcript.messages) - 1 if self.pending else None
        with super().block(name):
            yield
        # Only now, so that a `finish` or a permission's stop in the same turn comes first.
        if start is not None and self.ending is None:
            shared = self._shared
            if target := shared.transfers.latest(self.transcript.messages[start:]):
                shared.holder = target
                self.apply(Changes(ending=StoppedByFinish(announcement(target))))

    def rewrite(self, messages: Iterable[Message]) -> None:
        """Say after a summary who has the conversation, if the summary took that handoff in."""
        kept = list(messages)
        holder = self._shared.holder
        if self._shared.transfers.holder(kept) != holder:
            kept.insert(2, Message.notice(announcement(holder)))  # after the task and the summary
        super().rewrite(kept)


def _by_name(parts: Sequence[BaseAgent[Any, Any]]) -> dict[str, LLMAgent[Any]]:
    agents: dict[str, LLMAgent[Any]] = {}
    for part in parts:
        if not isinstance(part, LLMAgent):
            raise ConfigError(
                f"HandoffFlow takes LLMAgents, which {part.name!r} is not. Put a Retry or a Guard "
                "round the whole flow, and give an agent any other flow as a tool."
            )
        if "name" not in vars(part) or part.name in agents:
            raise ConfigError("Give each agent of a HandoffFlow its own name=, to hand off to.")
        if not keeps_the_calls_memory(part):
            raise ConfigError(
                f"{part.name!r} shares the flow's conversation, so it cannot have memory= or "
                "remember=False. Pass memory= to the flow's call."
            )
        agents[part.name] = part
    return agents


def _checked(names: list[str], handoffs: object) -> dict[str, list[str]]:
    """Return those that each agent may pass to, in the flow's order."""
    if not isinstance(handoffs, Mapping):
        raise ConfigError("handoffs must be a dict, such as handoffs={triage: [billing, tech]}.")

    order = {name: number for number, name in enumerate(names)}

    def name_of(member: object) -> str:
        if (name := str(getattr(member, "name", member))) not in order:
            raise ConfigError(
                f"handoffs has {name!r}, which is not among the flow's agents."
                f"{checks.nearest(name, names)}"
            )
        return name

    targets: dict[str, list[str]] = {}
    for source, given in handoffs.items():
        listed = map(name_of, [given] if isinstance(given, str | BaseAgent) else given or ())
        allowed = set(listed) - {name_of(source)}
        targets[name_of(source)] = sorted(allowed, key=order.__getitem__)
    return targets
