"""The conversations of a call in progress, as the `Forkable` state of `layers/forks.py`.

A fork holds only the conversations that were written in it, and reads the others from its parent.
Histories are immutable, so forking copies nothing and dropping a fork undoes everything.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...values.snapshot import are_equal
from .log import Messages
from .own_writes import note_write

ConversationKey = tuple[object, str]
"""A conversation's home, which is a `Memory` or any object that stands for none, and its name."""


class History(NamedTuple):
    """One conversation, as a call has left it so far."""

    origin: Messages  # what the memory held when the call first read it
    messages: Messages  # what the model is sent next
    # All that was said since `origin`, summarised or not. Only a memory's transcript needs it, so
    # without one it is `None`, and a long loop that compacts stays small.
    said: Messages | None = None
    context: Any = None  # without a memory, the `context=` that user code gave its calls

    @property
    def added(self) -> Messages:
        return messages_added(self.origin, self.messages) if self.said is None else self.said

    def followed_by(self, other: History, base: History | None) -> History:
        """Return this history, and then what `other` has added to `base`."""
        if not is_same_context(self.context, other.context):
            return other
        base = base or History(other.origin, other.origin)
        new = messages_added(base.messages, other.messages)
        if _is_unanswered(new) and self.messages[-len(new) :] == new:
            return self  # rivals that were given one message, and all stopped before a reply
        said = None if other.said is None else self.added + other.said[len(base.added) :]
        return self._replace(messages=self.messages + new, said=said)


NO_HISTORY = History((), ())


class ConversationFork:
    """The conversations as one branch or attempt sees them."""

    def __init__(self, parent: ConversationFork | None, *, fresh: bool = False) -> None:
        self.parent = parent
        self.written: dict[ConversationKey, History] = {}
        self._bases: dict[ConversationKey, History | None] = {}  # what each was written over
        self.is_attempt = False  # which a failure undoes
        # Beneath a guard: gives what a transcript may show of a history before the guard's check.
        self.screen: Callable[[ConversationKey, History], History | None] | None = None
        self.on_rewind: tuple[Callable[[], object], ...] = ()
        # The home of agents with no memory of their own, and who has spoken there under each name.
        self.home: object = object() if fresh or parent is None else parent.home
        self.owners: dict[str, Any] = {} if fresh or parent is None else parent.owners

    def chain(self) -> Iterator[ConversationFork]:
        """Yield this fork, its parent, and so on."""
        fork: ConversationFork | None = self
        while fork is not None:
            yield fork
            fork = fork.parent

    def read(self, key: ConversationKey) -> History | None:
        return next((fork.written[key] for fork in self.chain() if key in fork.written), None)

    def write(self, key: ConversationKey, history: History) -> None:
        before = self.read(key)
        if key not in self.written:
            self._bases[key] = before
        self.written[key] = history
        note_write(self, key, before)

    def base_of(self, key: ConversationKey) -> History | None:
        """Return a conversation as it was before this fork wrote to it."""
        return self._bases[key]

    def unwrite(self, key: ConversationKey) -> None:
        before = self.written.pop(key, None)
        self._bases.pop(key, None)
        if before is not None:
            note_write(self, key, before)

    def outgoing(self) -> dict[ConversationKey, History]:
        """Return what it wrote, less the conversations that began fresh in it and end with it."""
        assert self.parent is not None
        if self.home is self.parent.home:
            return self.written
        return {key: each for key, each in self.written.items() if key[0] is not self.home}

    def absorb(self, fork: ConversationFork) -> None:
        """Take in what a fork wrote, after whatever has been written here since it began."""
        for key, history in fork.outgoing().items():
            current = self.read(key)
            base = fork._bases[key]
            if current is not None and current is not base:
                history = current.followed_by(history, base)
            self.write(key, history)

    # The `Forkable` protocol.

    mixes_rivals = True

    @property
    def has_changes(self) -> bool:
        return bool(self.outgoing())

    async def attempt(self, *, undone_by_failure: bool) -> ConversationFork:
        fork = ConversationFork(self)
        fork.is_attempt = undone_by_failure
        return fork

    async def keep(self) -> None:
        assert self.parent is not None
        self.parent.absorb(self)

    async def rewind(self) -> None:
        self.written.clear()
        for callback in self.on_rewind:
            callback()

    async def branch(self, *, fresh: bool) -> ConversationFork:
        return ConversationFork(self, fresh=fresh)

    async def end_branch(self, *, is_cut_short: bool) -> None:
        pass

    async def merge(self, branches: Sequence[ConversationFork]) -> None:
        for branch in branches:
            self.absorb(branch)


def messages_added(before: Messages, after: Messages) -> Messages:
    if after[: len(before)] == before:
        return after[len(before) :]
    old = set(map(id, before))  # it was compacted meanwhile
    return tuple(message for message in after if id(message) not in old)


def is_same_context(one: Any, other: Any) -> bool:
    return are_equal(one, other)


def _is_unanswered(messages: Messages) -> bool:
    return bool(messages) and all(message.role != "assistant" for message in messages)
