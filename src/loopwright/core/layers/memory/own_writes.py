"""Telling a call's turns from those of the tasks beside it, which write to the same fork."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...kernel.call import CURRENT, Call
from ...kernel.scope import Key

if TYPE_CHECKING:
    from .forks import ConversationFork, ConversationKey, History

_FOLLOWERS: Key[tuple[OwnWrites, ...]] = Key(())


class OwnWrites:
    """Follows what a call, and all beneath it, writes to one fork from now on.

    Attributes:
        bases: The conversations that it has written, as they were before it first did.
    """

    def __init__(self, call: Call, fork: ConversationFork) -> None:
        self.bases: dict[ConversationKey, History | None] = {}
        self._fork = fork
        self._latest: dict[ConversationKey, History | None] = {}
        self._is_mixed = False
        _FOLLOWERS.set(call, (*_FOLLOWERS.of(call), self))

    @property
    def is_mixed_with_others(self) -> bool:
        """Whether someone else has since written to one of them."""
        read = self._fork.read
        return self._is_mixed or any(read(key) is not own for key, own in self._latest.items())

    def _note(self, key: ConversationKey, before: History | None) -> None:
        self._is_mixed |= self._latest.get(key, before) is not before
        self.bases.setdefault(key, before)
        self._latest[key] = self._fork.read(key)
        if self._latest[key] is self.bases[key]:  # or an endless loop would keep every key
            del self._latest[key], self.bases[key]


def note_write(fork: ConversationFork, key: ConversationKey, before: History | None) -> None:
    """Tell those who follow the call in progress that it has changed a conversation."""
    if (call := CURRENT.get()) is not None:
        for follower in _FOLLOWERS.of(call):
            if follower._fork is fork:
                follower._note(key, before)
