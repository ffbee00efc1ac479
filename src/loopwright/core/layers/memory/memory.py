"""Conversations that outlast a call."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from ...values.conversation import check_conversation
from ...values.errors import ConfigError, OwnershipError
from ...values.messages import Message, message_to_json
from ...values.value import Value
from .log import IMPORTED, Contents, Log, LogEntry, before_entry, new_id


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class TranscriptEntry(Value):
    """One message of `memory.transcript()`.

    Attributes:
        id: What `memory.rewind` takes.
        at: When it was recorded, in UTC, or `None` if it was saved without a time.
        agent: The name of the agent in whose conversation it is.
        message: What was said.
        run_id: The stored run that added it, if one did.
    """

    id: str
    at: datetime | None
    agent: str
    message: Message
    run_id: str | None

    @property
    def imported(self) -> bool:
        """Whether `memory.extend` added it, rather than a call."""
        return self.id.startswith(IMPORTED)


class Memory:
    """Conversations by agent name. Pass one as `memory=` to continue them in the next call.

    `memory["writer"]` is that agent's messages, as its model sees them. Simultaneous outermost
    calls on one memory take turns.
    """

    def __init__(self) -> None:
        self._log = Log()

    def __getitem__(self, name: str) -> list[Message]:
        if name not in self:
            raise KeyError(name)
        return list(self._contents().messages(name))

    def __contains__(self, name: object) -> bool:
        return name in self._contents().conversations

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._contents().conversations))

    def _contents(self) -> Contents:
        if not self._log.is_loaded:
            raise ConfigError(
                "This memory has not been read from its store yet, so it would seem empty. "
                "First `await memory.load()`."
            )
        return self._log.contents

    def __repr__(self) -> str:
        if not self._log.is_loaded:
            return "Memory(not loaded)"
        conversations = self._log.contents.conversations
        sizes = ", ".join(f"{name!r}: {len(c)} messages" for name, c in conversations.items())
        return f"Memory({sizes})"

    async def transcript(self) -> list[TranscriptEntry]:
        """Return what has been said in all its conversations, oldest first.

        That includes what has been summarised, and the finished turns of calls still at work.
        """
        await self._log.load()
        contents = self._log.contents
        known = len(contents.shown)  # a server reads a thread's transcript in every request
        contents.shown[known:] = map(_shown, contents.transcript[known:])
        return list(contents.shown)

    async def extend(self, name: str, messages: Iterable[Message]) -> None:
        """Add messages to the conversation of the agent with this name, as when importing a chat.

        A `HandoffFlow` has one conversation, under its own name. Raises `ConfigError`, and adds
        nothing, if a tool call and its result are not together.
        """
        if not isinstance(name, str) or not name or not isinstance(messages, Iterable):
            raise ConfigError(
                'extend takes the name of an agent and a list: memory.extend("support", messages).'
            )
        messages = list(messages)
        check_conversation(messages, "the messages to add")
        try:
            json.dumps(list(map(message_to_json, messages)))
        except (TypeError, ValueError, AttributeError) as error:
            raise ConfigError(f"The messages to add must hold only JSON values: {error}.") from None
        entries = [LogEntry(IMPORTED + new_id(), time.time(), name, each) for each in messages]
        await self._log.append(lambda _: entries)

    async def rewind(self, entry_id: str) -> None:
        """Forget an entry of the transcript and all after it, to edit or regenerate from there.

        A tool's result takes the reply that called it along. Raises `ConfigError` for an unknown
        id, and `OwnershipError` while a call is using the memory.
        """
        if not await self._log.lock(wait=False):
            raise OwnershipError(
                "A call is using this memory, so it was not rewound. "
                "Wait for the call to end, or abort it first."
            )
        try:
            await self._log.forget(partial(before_entry, entry_id))
        finally:
            if unlocking := self._log.unlock():
                await unlocking.wait_shielded()

    def clear(self, name: str | None = None) -> None:
        """Forget one agent's conversation, or all. A store forgets at the next call or `save`."""
        self._log.clear(name)

    def to_json(self) -> str:
        """Return the conversations as JSON text, which every later release can read."""
        from .saved import contents_to_json

        return contents_to_json(self._contents())

    @staticmethod
    def from_json(text: str | bytes) -> Memory:
        """Read what `to_json` wrote. Raises `ConfigError` for anything else."""
        from .saved import changes_from_json

        memory = Memory()
        memory._log = Log(changes_from_json(text))
        return memory

    async def load(self) -> None:
        """Bring a `store.memory(id)` up to date, to look at it. Calls do this by themselves."""
        await self._log.load()

    async def save(self) -> None:
        """Make a `clear` of a `store.memory(id)` permanent now, rather than at its next call."""
        await self._log.save()


NO_MEMORY = Memory()
"""As a call's `memory=`: it starts with no conversations, whatever memory is in force round it."""


def log_of(memory: Memory) -> Log:
    """Return a memory's log. This is for the library, and so is not a method that users see."""
    return memory._log


def unread_imports(memory: Memory) -> list[str]:
    """Return the names of the conversations that no call has continued since an `extend`."""
    conversations = memory._log.contents.conversations
    return [name for name, entries in conversations.items() if entries[-1].id.startswith(IMPORTED)]


def _shown(entry: LogEntry) -> TranscriptEntry:
    at = None if entry.at is None else datetime.fromtimestamp(entry.at, UTC)
    return TranscriptEntry(entry.id, at, entry.agent, entry.message, entry.run_id)
