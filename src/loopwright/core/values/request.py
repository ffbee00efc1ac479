"""What a model is sent."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .messages import Message
from .value import Value


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class ToolSpec(Value):
    """A tool as the model sees it. `parameters` is the JSON Schema of an object."""

    name: str
    description: str
    parameters: Mapping[str, Any]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Request(Value):
    """Everything that a model is sent for one reply. Nothing in it changes afterwards.

    `output_schema` is the JSON Schema that the reply's text should follow, and `settings` goes
    to the provider. `on_text` is set only while someone listens: a model that can stream awaits
    it with each piece of text, or with `""` to show that it is still at work. Any other model
    ignores it. Beside it may be `on_reasoning`, for each piece of reasoning, and
    `on_arguments(id, name, text)`, for each piece of a tool call's arguments.
    """

    messages: Sequence[Message]
    system: str | None = None
    tools: Sequence[ToolSpec] = ()
    output_schema: Mapping[str, Any] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    on_text: Callable[[str], Awaitable[None]] | None = field(
        default=None, repr=False, compare=False
    )
    on_reasoning: Callable[[str], Awaitable[None]] | None = field(
        default=None, repr=False, compare=False
    )
    on_arguments: Callable[[str, str, str], Awaitable[None]] | None = field(
        default=None, repr=False, compare=False
    )


class Prefix(Sequence[Message]):
    """The first messages of a conversation that only grows. It never changes, so needs no copy."""

    __slots__ = ()

    @abstractmethod
    def continues(self, other: Sequence[Message]) -> bool:
        """Say whether it is known to begin with the other, without reading either."""


def frozen(messages: Sequence[Message]) -> Sequence[Message]:
    """Return the messages as they are now, for whoever reads them after the next turn."""
    return messages if isinstance(messages, Prefix) else tuple(messages)


class SentRequest(NamedTuple):
    """One request that a run has made, as `Result.requests` and `StoredRun.requests` give it.

    Attributes:
        path: That of the call that made it.
        model: The name of the model that it was for.
        at: When it was made, by `time.time`.
        system: The system prompt.
        messages: The whole conversation, as it was sent.
        tools: The tools that were offered.
        output_schema: The JSON Schema that the reply was to follow.
        settings: Those that cannot hold a key, such as `temperature` and `max_tokens`.
    """

    path: str
    model: str
    at: float
    system: str | None
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    output_schema: Mapping[str, Any] | None
    settings: Mapping[str, Any]
