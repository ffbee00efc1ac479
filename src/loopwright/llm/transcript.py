"""A conversation that only grows, so that requests and results can share it without copies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, overload
from weakref import WeakKeyDictionary, WeakValueDictionary

from ..core.layers.memory.conversation import Conversation
from ..core.layers.memory.memory import Memory
from ..core.values.messages import Message
from ..models.estimate import message_tokens


class MessagesSoFar(Sequence[Message]):
    """The messages that a transcript held at one moment. It reads like a list."""

    __slots__ = ("_length", "_transcript")

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._length = len(transcript.messages)

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        messages = self._transcript.messages
        found = range(self._length)[index]
        return messages[found] if isinstance(found, int) else [messages[at] for at in found]

    def __iter__(self) -> Iterator[Message]:
        return islice(self._transcript.messages, self._length)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MessagesSoFar | list | tuple) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # a copy must not carry what was said later


class _Size(NamedTuple):
    """How large the first messages of a conversation are. It holds none, so it keeps no text."""

    messages: int
    tokens: int
    last: tuple[int, int]  # tells whether the last of them is still in its place


class Transcript:
    """An append-only list of messages, written by one call at a time."""

    def __init__(self, messages: Iterable[Message]) -> None:
        self.messages = list(messages)
        self._counted = self._tokens = 0
        self._ended_as: tuple[Message, ...] = ()

    @classmethod
    def continuing(cls, conversation: Conversation | None) -> Transcript:
        """Take over the transcript that ended as this conversation, if a result still holds it.

        Otherwise each result that a loop keeps would hold its own copy of the conversation.
        """
        if conversation is None:
            return cls(())
        messages = conversation.messages
        transcript = _released.pop(id(messages), None) or cls(messages)
        if conversation.memory is not None and not transcript._counted:
            transcript._recall_size(_sizes.setdefault(conversation.memory, {}), conversation.name)
        return transcript

    def _recall_size(self, sizes: dict[str, _Size], name: str) -> None:
        """Measure only what a memory has gained, or each turn of a chat would measure it all."""
        if not self.messages:
            return
        size = sizes.get(name)
        if size and size.messages <= len(self.messages):
            last = self.messages[size.messages - 1]
            if (id(last), hash(last.text)) == size.last:
                self._counted = size.messages
                self._tokens = size.tokens
        last = self.messages[-1]
        sizes[name] = _Size(len(self.messages), self.tokens, (id(last), hash(last.text)))

    def release(self) -> tuple[Message, ...]:
        """Return its messages. The call that starts from this very tuple may write on."""
        self._ended_as = tuple(self.messages)  # held, so that nothing else gets its id
        _released[id(self._ended_as)] = self
        return self._ended_as

    @property
    def tokens(self) -> int:
        """A guess at its size. Each message is measured once."""
        self._tokens += sum(map(message_tokens, self.messages[self._counted :]))
        self._counted = len(self.messages)
        return self._tokens


_released: WeakValueDictionary[int, Transcript] = WeakValueDictionary()
_sizes: WeakKeyDictionary[Memory, dict[str, _Size]] = WeakKeyDictionary()
