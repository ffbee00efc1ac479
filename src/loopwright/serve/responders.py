"""Which parts of a flow speak to the client. All the others are inner agents."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from loopwright import (
    BaseAgent,
    BranchFlow,
    Escalate,
    Fallback,
    Flow,
    Guard,
    HandoffFlow,
    LLMAgent,
    Result,
    Retry,
    Shape,
    Throttle,
    Timeout,
)

# chat: it has the user's message, and its words and tool calls are the conversation.
# screened: the same beneath a flow that may check them, so what tools take and give is left out.
# text, draft: it has another part's message, and only writes the reply, or a cycle's draft.
Voice = Literal["chat", "screened", "text", "draft"]


@dataclass(frozen=True)
class Responder:
    """An agent whose output becomes the flow's, with those of its parts whose output does too."""

    agent: BaseAgent[Any, Any]
    voice: Voice
    parts: Mapping[str, Responder]

    @classmethod
    def of(cls, agent: BaseAgent[Any, Any], voice: Voice = "chat") -> Responder:
        indexes, inner = _leading_out(agent, voice)
        parts = list(enumerate(agent.parts)) if isinstance(agent, Flow) else []
        # Calls are known by name, so a name that an inner agent has too is not shown.
        hidden = {part.name for index, part in parts if index not in indexes}
        found: dict[str, Responder] = {}
        for _, part in parts:
            if part.name not in hidden:
                responder = cls.of(part, inner)
                if not found.setdefault(part.name, responder)._is_like(responder):
                    hidden.add(part.name)
        return cls(agent, voice, {name: found[name] for name in found.keys() - hidden})

    @property
    def hears_checked_message(self) -> bool:
        """Whether a guard checks the user's message, and no other flow makes a prompt of it."""
        agents = list(self._agents())
        flows = [each for each in agents if isinstance(each, Flow) and not each.traits.wraps]
        only_passes_on = all(isinstance(each, Guard | HandoffFlow) for each in flows)
        return only_passes_on and any(isinstance(each, Guard) for each in agents)

    @property
    def is_guarded(self) -> bool:
        return any(isinstance(each, Guard) for each in self._agents())

    @property
    def shows_drafts(self) -> bool:
        """Whether it is a loop whose drafts a client may see. A flow must say so itself."""
        if not isinstance(self.agent, Flow):
            return False
        return self.agent.traits.shape is Shape.LOOP and bool(self.agent.output_parts())

    def speakers(self) -> dict[str, Voice]:
        """Return the names under which a memory may keep a conversation with the user."""
        if isinstance(self.agent, LLMAgent | HandoffFlow):
            return {self.agent.name: self.voice} if self.voice in ("chat", "screened") else {}
        return {name: voice for p in self.parts.values() for name, voice in p.speakers().items()}

    def _agents(self) -> Iterator[BaseAgent[Any, Any]]:
        yield self.agent
        for part in self.parts.values():
            yield from part._agents()

    def has_draft(self, result: Result[Any]) -> bool:
        """Say whether the work so far of a call is a draft, and not an inner step's output."""
        if self.shows_drafts:
            return bool(result.cycles)
        if isinstance(self.agent, Retry | Throttle | Timeout) and result.steps:
            part = self.parts.get(result.steps[-1].name)
            return part is not None and part.has_draft(result.steps[-1])
        return False

    def conversations(self, result: Result[Any]) -> dict[str, Voice]:
        """Return the names under which a memory keeps what the user was part of in this call.

        A memory knows agents only by name. So a name that an inner call had too is left out, and
        so is an agent that answered twice, since its second message was not the user's.
        """
        calls = list(self._calls(result))
        answers = Counter(each.name for each, _ in calls if each.error is None)
        inner = {each.name for each, voice in calls if voice not in ("chat", "screened")}
        return {
            each.name: voice
            for each, voice in calls
            if voice and each.name not in inner and answers[each.name] < 2
        }

    def _calls(self, result: Result[Any]) -> Iterator[tuple[Result[Any], Voice | None]]:
        """Yield the calls that may have added to a memory. An inner agent's has no voice."""
        if isinstance(self.agent, LLMAgent | HandoffFlow):
            yield result, self.voice
            return
        for step in result.steps:
            if step.name in self.parts:
                yield from self.parts[step.name]._calls(step)
            elif not isinstance(self.agent, Guard):  # whose checks leave no conversation
                yield from ((each, None) for _, each in step.walk())

    def _is_like(self, other: Responder) -> bool:
        return type(self.agent) is type(other.agent) and self.parts == other.parts


def _leading_out(agent: BaseAgent[Any, Any], voice: Voice) -> tuple[Sequence[int], Voice]:
    """Return the indexes of the parts whose output becomes the agent's, and their voice."""
    if not isinstance(agent, Flow):
        return (), voice
    every = range(len(agent.parts))
    if isinstance(agent, Retry | Throttle | Timeout | Fallback | HandoffFlow | Escalate):
        return every, voice
    if isinstance(agent, BranchFlow):
        return every[1:], voice
    if agent.traits.wraps:
        return every[:1], "screened" if voice == "chat" else voice
    is_draft = voice == "draft" or agent.traits.shape is Shape.LOOP
    return agent.output_parts(), "draft" if is_draft else "text"
