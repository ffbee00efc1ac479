"""A conversation that only grows, so that requests and results can share it without copies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import is_
from typing import Any, overload
from weakref import WeakValueDictionary

from ..core.layers.memory.conversation import Conversation
from ..core.layers.memory.memory import log_of
from ..core.values.messages import Message
from ..models.estimate import conversation_tokens
from ..models.tally import Tallied, Tallies

_RECENT = 64  # transcripts of one conversation: two turns of a wide `BestOf`


class MessagesSoFar(Tallied):
    """The messages that a transcript held at one moment. It reads like a list."""

    __slots__ = ("_length", "_transcript")

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._length = len(transcript.messages)
        self.tallies = transcript.tallies

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        messages = self._transcript.messages
        found = range(self._length)[index]
        if isinstance(found, int):
            return messages[found]
        return list(map(messages.__getitem__, found))

    def __iter__(self) -> Iterator[Message]:
        return islice(self._transcript.messages, self._length)

    def continues(self, other: Sequence[Message]) -> bool:
        is_sibling = type(other) is MessagesSoFar and other._transcript is self._transcript
        return is_sibling and len(other) <= self._length

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MessagesSoFar | list | tuple) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # a copy must not carry what was said later


class Transcript:
    """An append-only list of messages, written by one call at a time."""

    def __init__(self, messages: Iterable[Message]) -> None:
        self.messages = list(messages)
        self.tallies: Tallies = {}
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
        if conversation.memory is not None:
            # Or each turn of a chat would measure all that its memory holds.
            recent = log_of(conversation.memory).contents.measured.setdefault(conversation.name, [])
            transcript._go_on_from(recent)
        return transcript

    def _go_on_from(self, recent: list[Transcript]) -> None:
        """Take the totals of the latest of these that this one continues, and join them.

        That need not be the very latest, which may be a branch that lost.
        """
        for index in reversed(range(len(recent))):
            if recent[index] is self or self._take_tallies(recent[index]):
                del recent[:index]
                break
        if self not in recent:
            recent.append(self)
            del recent[:-_RECENT]

    def _take_tallies(self, other: Transcript) -> bool:
        """Copy another's totals, if it has any and the messages that they cover are these."""
        tallies = other.tallies.copy()
        covered = max((count for count, _ in tallies.values()), default=0)
        if not 0 < covered <= len(self.messages):
            return False
        # From the end, where branches differ.
        if not all(map(is_, self.messages[covered - 1 :: -1], other.messages[covered - 1 :: -1])):
            return False
        self.tallies.update(tallies)
        return True

    def release(self) -> tuple[Message, ...]:
        """Return its messages. The call that starts from this very tuple may write on."""
        self._ended_as = tuple(self.messages)  # held, so that nothing else gets its id
        _released[id(self._ended_as)] = self
        return self._ended_as

    @property
    def tokens(self) -> int:
        """A guess at its size. Each message is measured once."""
        return conversation_tokens(MessagesSoFar(self))


_released: WeakValueDictionary[int, Transcript] = WeakValueDictionary()
