"""Model agents that pass one conversation among themselves."""

from __future__ import annotations

from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..core.agents.base import BaseAgent
from ..core.agents.context import FlowContext
from ..core.agents.flow import Flow
from ..core.kernel.call import CURRENT, Call
from ..core.layers.memory.conversation import Conversation
from ..core.values import checks
from ..core.values.errors import ConfigError
from ..core.values.messages import Message
from ..core.values.span import Role
from ..core.values.stops import StoppedByFinish, StoppedByLimit
from ..core.values.traits import Arrow, Traits
from .agent import LLMAgent, keeps_the_calls_memory, seated
from .config import config_of
from .content import as_message
from .dialogue import Changes, Dialogue
from .owners import claim_conversation
from .revisions import in_words
from .toolbox import by_name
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
    """

    traits = Traits(kind="handoff")
    _not_parameters = ("name", "handoffs")

    def __init__(
        self,
        agents: Iterable[LLMAgent[Any]],
        *,
        handoffs: Mapping[Any, Iterable[Member] | Member] | None = None,
        limit: int = 10,
        name: str | None = None,
    ) -> None:
        super().__init__(agents, name=name)
        self._agents = _by_name(self.parts)
        self._limit = checks.count("limit", limit)
        self._targets = _targets(list(self._agents), handoffs)
        self._transfers = Transfers(list(self._agents))
        self._configs = {}
        for each, agent in self._agents.items():
            config = config_of(agent)
            tools = [*config.tools.values(), *self._transfers.tools(self._targets[each])]
            self._configs[each] = replace(config, tools=by_name(each, tools))

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        call = CURRENT.get()
        assert call is not None
        claim_conversation(call, next(iter(self._agents.values())), self.name, None)
        seat = _Seat(self.name, self._transfers)
        seat.holder = self._transfers.holder((await seat.open(call)).messages)
        for _ in range(self._limit + 1):
            holder = seat.holder
            agent = seated(self._agents[holder], self._configs[holder], seat)
            result = await context.step(agent, message)
            if seat.holder == holder:
                return result
            result.span.take_role(Role.HELPER)  # its output only says where the conversation went
            message = seat.message
        context.end(StoppedByLimit(self._limit), completed=False)
        return None

    def arrows(self) -> Iterable[Arrow]:
        index = {name: number for number, name in enumerate(self._agents)}
        yield Arrow(None, 0)
        for name, source in index.items():
            for target in map(index.__getitem__, self._targets[name]):
                yield Arrow(source, target, "handoff", back=target < source)
            yield Arrow(source, None)

    def caption(self) -> str:
        return f"up to {self._limit} handoffs"

    def _conversation_owners(self) -> Mapping[str, BaseAgent[Any, Any]]:
        return {self.name: self}


class _Seat:
    """The one conversation of a call, and who has it."""

    def __init__(self, name: str, transfers: Transfers) -> None:
        self.holder = ""
        self.transfers = transfers
        self.task: Message | None = None  # as the conversation has it, once an agent has begun
        self.message: Any = None  # as the latest agent's hooks left it
        self._name = name

    def open(self, call: Call) -> Awaitable[Conversation]:
        return Conversation.open(call, self._name)

    def opening(self, message: Any) -> Message:
        self.message = message
        return as_message(in_words(message))

    def begin(self, call: Call, conversation: Conversation | None, task: Message) -> Dialogue:
        return _Shift(call, conversation, task, self)


class _Shift(Dialogue):
    """One agent's part of the conversation, which ends when a transfer tool has run."""

    def __init__(
        self, call: Call, conversation: Conversation | None, task: Message, seat: _Seat
    ) -> None:
        super().__init__(call, conversation, task)
        self._seat = seat
        if seat.task is not None and task == seat.task:  # the conversation has it already
            self.transcript.messages.pop()
            self.task = seat.task
        seat.task = self.task

    @contextmanager
    def block(self, name: str) -> Iterator[None]:
        start = len(self.transcript.messages) - 1 if self.pending else None
        with super().block(name):
            yield
        # Only now, so that a `finish` or a permission's stop in the same turn comes first.
        if start is not None and self.ending is None:
            seat = self._seat
            if target := seat.transfers.latest(self.transcript.messages[start:]):
                seat.holder = target
                self.apply(Changes(ending=StoppedByFinish(announcement(target))))

    def rewrite(self, messages: Iterable[Message]) -> None:
        """Say after a summary who has the conversation, if the summary took that handoff in."""
        kept, holder = list(messages), self._seat.holder
        if self._seat.transfers.holder(kept) != holder:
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


def _targets(names: list[str], handoffs: object) -> dict[str, list[str]]:
    if handoffs is None:
        return {name: [other for other in names if other != name] for name in names}
    if not isinstance(handoffs, Mapping):
        raise ConfigError("handoffs must be a dict, such as handoffs={triage: [billing, tech]}.")

    def name_of(member: object) -> str:
        if (name := str(getattr(member, "name", member))) not in names:
            raise ConfigError(
                f"handoffs has {name!r}, which is not among the flow's agents."
                f"{checks.nearest(name, names)}"
            )
        return name

    targets: dict[str, list[str]] = {name: [] for name in names}
    for source, given in handoffs.items():
        listed = map(name_of, [given] if isinstance(given, str | BaseAgent) else given or ())
        allowed = set(listed) - {name_of(source)}
        targets[name_of(source)] = [name for name in names if name in allowed]
    return targets
