"""State that follows the shape of a call: undone with a failed attempt, copied for a branch.

Combinators never handle such state. They ask their context for attempts and branches, and those
fork every kind of state that is in force. Conversations always are. Another kind, such as a folder
of files, implements `Forkable` and is put in force with `carry`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, Self

from ..kernel.call import Lane
from ..kernel.scope import Key, Scope
from .memory.session import CONVERSATIONS, conversations_of


class Forkable(Protocol):
    """One kind of state, as one line of work sees it.

    `keep`, `rewind`, `end_branch` and `merge` are also awaited in a cancelled task, so
    one that really waits must shield itself.

    Attributes:
        mixes_rivals: Whether all the rivals are merged if they are stopped before one has won.
            Otherwise only the one whose work the flow reports is.
    """

    mixes_rivals: bool

    async def attempt(self, *, undone_by_failure: bool) -> Self:
        """Return the state for work that may be undone, and that this line of work waits for.

        One of `keep` and `rewind` is then called on it. A deadline's attempt is not
        `undone_by_failure`, but only by lateness.
        """
        ...

    async def keep(self) -> None:
        """End an attempt, and let its changes stand."""
        ...

    async def rewind(self) -> None:
        """End an attempt, and undo its changes."""
        ...

    async def branch(self, *, fresh: bool) -> Self:
        """Return a copy for work that runs beside other work. A `fresh` one has a new subject."""
        ...

    async def end_branch(self, *, is_cut_short: bool) -> None:
        """End a branch's work, and let go of all that `merge` does not need."""
        ...

    async def merge(self, branches: Sequence[Self]) -> None:
        """Apply each branch's own changes, in this order, and leave the branches as they are.

        The branches that failed or lost are not among them.
        """
        ...

    @property
    def has_changes(self) -> bool:
        """Whether a branch has anything to merge. A large fan-out holds on to no others."""
        ...


_OTHER_KINDS: Key[tuple[Key[Any], ...]] = Key(())


def carry(lane: Lane, key: Key[Any], state: Forkable) -> None:
    """Put a kind of state in force. A call beneath finds its own fork of it with `key.of(call)`."""
    key.set(lane, state)
    if key not in (kinds := _OTHER_KINDS.of(lane)):
        _OTHER_KINDS.set(lane, (*kinds, key))


class Fork:
    """Every kind of state that one line of work has, forked and joined together."""

    __slots__ = ("_states",)

    def __init__(self, states: dict[Key[Any], Forkable]) -> None:
        self._states = states

    @classmethod
    def of(cls, lane: Lane) -> Fork:
        states: dict[Key[Any], Forkable] = {CONVERSATIONS: conversations_of(lane)}
        for key in _OTHER_KINDS.of(lane):
            states[key] = key.of(lane)
        return cls(states)

    def within(self, scope: Scope) -> Scope:
        """Return a scope like this one, whose calls work on the fork."""
        scope = scope.handled_by(scope.handler)
        for key, state in self._states.items():
            scope[key] = state
        return scope

    @property
    def has_changes(self) -> bool:
        return any(state.has_changes for state in self._states.values())

    async def attempt(self, *, undone_by_failure: bool) -> Fork:
        states = {}
        for key, state in self._states.items():
            states[key] = await state.attempt(undone_by_failure=undone_by_failure)
        return Fork(states)

    async def keep(self) -> None:
        for state in self._states.values():
            await state.keep()

    async def rewind(self) -> None:
        for state in self._states.values():
            await state.rewind()

    async def branch(self, *, fresh: bool = False) -> Fork:
        states = {}
        for key, state in self._states.items():
            states[key] = await state.branch(fresh=fresh)
        return Fork(states)

    async def end_branch(self, *, is_cut_short: bool) -> None:
        for state in self._states.values():
            await state.end_branch(is_cut_short=is_cut_short)

    async def merge(self, branches: Sequence[Fork]) -> None:
        await self.merge_rivals(branches, branches)

    async def merge_rivals(self, rivals: Sequence[Fork], leaders: Sequence[Fork]) -> None:
        for key, state in self._states.items():
            branches = rivals if state.mixes_rivals else leaders
            await state.merge([branch._states[key] for branch in branches])


class Attempt:
    """An `async with` block whose changes a failure undoes. A cancellation keeps them."""

    def __init__(self, lane: Lane, *, undone_by_failure: bool = True) -> None:
        self._lane = lane
        self._undone_by_failure = undone_by_failure
        self._is_rejected = False

    def reject(self) -> None:
        """Have the block's changes undone, although it does not fail."""
        self._is_rejected = True

    async def __aenter__(self) -> Self:
        lane = self._lane
        self._scope = lane.scope
        self._fork = await Fork.of(lane).attempt(undone_by_failure=self._undone_by_failure)
        lane.scope = self._fork.within(lane.scope)
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._lane.scope = self._scope
        if self._is_rejected or (self._undone_by_failure and isinstance(error, Exception)):
            await self._fork.rewind()
        else:
            await self._fork.keep()
