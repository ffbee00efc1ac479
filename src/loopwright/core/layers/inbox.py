"""Messages that are sent to a run while it works, and the loop that takes them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Container, Iterable
from functools import partial
from typing import Any, Protocol

from ..kernel.call import IN_HOOK, Call
from ..kernel.effects import decision
from ..kernel.scope import Key
from ..values.errors import InboxFullError, RunFinishedError
from ..values.messages import Message
from ..values.text import to_plain
from ..values.usage import NOTHING_SPENT
from .abort import controller_of
from .memory.session import conversations_of

MOST_UNREAD = 100


class InboxLog(Protocol):
    """Where a stored run keeps its messages, and gets those that other processes send."""

    def note(self, number: int, message: Any, taker: str | None) -> None:
        """Record a message, with the key of the call that has taken it."""

    def has_news(self) -> bool:
        """Say whether the store holds messages that the inbox lacks."""

    async def fetch(self) -> None:
        """Add to the inbox what has been sent to the store."""


class Inbox:
    """The messages of one run, numbered as they arrive."""

    def __init__(self, call: Call) -> None:
        self.depth = call.depth
        self.log: InboxLog | None = None
        self.messages: list[Any] = []
        self.unread: set[int] = set()  # indexes into `messages`
        self.takers: dict[int, str] = {}
        self.checked: dict[int, Any] = {}  # what screens have made of those that they changed
        self.repeats: list[Any] = []  # recorded messages that replayed code may send again
        self.position = 0  # of the latest message from a store
        self.readers: dict[Call, InboxReader] = {}  # the loops that have claimed it, while they run
        self._closed = False
        call.on_end += (self.close,)

    def check_room(self) -> None:
        """Raise unless a message may be sent now."""
        if self._closed:
            raise RunFinishedError(
                "The run has ended, so the message was not sent. Start a new run with it or, if "
                "this one is paused, use store.send(run_id, message)."
            )
        if len(self.unread) >= MOST_UNREAD:
            raise InboxFullError(
                f"The run has {MOST_UNREAD} unread messages, so this one was not sent. "
                "Wait until it has taken some."
            )

    def add(self, message: Any) -> None:
        if self.repeats and self.repeats.pop(0) == message:
            return
        self.messages.append(message)
        self.assign([len(self.messages) - 1], None)

    def assign(self, numbers: Iterable[int], taker: str | None) -> None:
        """Mark messages as taken by the call with this key, or as unread."""
        for number in numbers:
            if taker is None:
                self.unread.add(number)
                self.takers.pop(number, None)
            else:
                self.unread.discard(number)
                self.takers[number] = taker
            if self.log is not None:
                self.log.note(number, self.messages[number], taker)

    def give_back(self, taker: str, kept: Container[int] = ()) -> None:
        """Make unread again what this call has taken, since its work has been undone."""
        if not self._closed:
            taken = (number for number, by in self.takers.items() if by == taker)
            self.assign([number for number in taken if number not in kept], None)

    def note_checked(self, given: Iterable[Any], checked: Iterable[Any]) -> None:
        """Note what a guard beneath their loop has made of some messages that were taken."""
        for old, new in zip(given, checked, strict=True):
            if new is not old:
                self.checked |= {each: new for each in self.takers if self.messages[each] == old}

    def keep_only_checked(self, flow: str) -> None:
        """Replace the messages taken by the call with this key, or beneath it, as screened."""
        for number in list(self.checked):
            if f"{self.takers.get(number)}/".startswith(f"{flow}/"):
                checked = self.checked.pop(number)
                is_sendable = isinstance(checked, Message)
                self.messages[number] = checked if is_sendable else to_plain(checked)
                self.assign([number], self.takers[number])

    def close(self, call: Call) -> None:
        """Refuse further messages, and leave the unread ones in the run's result."""
        if not self._closed:
            self._closed = True
            call.span.leave_unread(self.messages[number] for number in sorted(self.unread))


Screen = Callable[[Any], Awaitable[Any]]

INBOX: Key[Inbox | None] = Key(None)
SCREENS: Key[tuple[Screen, ...]] = Key(())  # what a message passes first, the outermost first


def own_inbox(call: Call) -> Inbox:
    """Return the inbox of the run that this very call is, giving it one if it has none."""
    if (inbox := INBOX.of(call)) is None or inbox.depth != call.depth:
        INBOX.set(call, inbox := Inbox(call))
    return inbox


def claim_inbox(call: Call) -> InboxReader | None:
    """Make this call the loop that takes its run's messages, unless a loop above it is.

    A judge or one of several rivals may not be it either, since its work can go unused.
    """
    if (inbox := INBOX.of(call)) is None:
        return None
    if call not in inbox.readers:  # a second reader would number its looks as the first did
        if any(each in inbox.readers for each in call.lineage()):
            return None
        spans = (each.span for each in call.lineage() if each.depth > inbox.depth)
        if any(not span.is_work or (span.is_branch and span.rivals_since) for span in spans):
            return None
        inbox.readers[call] = InboxReader(call, inbox)
    return inbox.readers[call]


def reader_of(call: Call) -> InboxReader | None:
    """Return the call's reader, if it has claimed the inbox."""
    inbox = INBOX.of(call)
    return None if inbox is None else inbox.readers.get(call)


class InboxReader:
    """Takes messages for one loop.

    When a message arrives is a matter of timing, so each take is recorded as a decision. Looks
    that find nothing are not, since a loop looks in every round. A replay must therefore take
    nothing new until it has caught up with its journal, or it would change the past.
    """

    def __init__(self, call: Call, inbox: Inbox) -> None:
        self._call = call
        self._inbox = inbox
        self._name = call.recorder.key if call.recorder else str(call.id)
        self._looks = 0
        self._taken: list[int] = []
        self._kept = 0  # how many of those a failure of the loop does not undo
        if call.recorder is not None:
            _ = call.recorder.given_hash  # now, before a step can change the message in place
        call.on_end = (self._end, *call.on_end)

    async def take(self) -> list[Any]:
        """Return the messages that have arrived since the last look."""
        call = self._call
        inbox = self._inbox
        self._looks += 1
        if not (inbox.messages or (inbox.log is not None and inbox.log.has_news())):
            return []  # nothing was ever sent, so no earlier run has taken anything either
        look = await decision(call, "inbox", self._looks)
        if look.made is not None:
            numbers = look.made["messages"]
            inbox.assign(inbox.unread.intersection(numbers), self._name)
        elif call.recorder is None or call.recorder.has_caught_up:
            if inbox.log is not None:
                await inbox.log.fetch()
            if not (numbers := sorted(inbox.unread)):
                return []
            inbox.assign(numbers, self._name)
            await look.record(None, NOTHING_SPENT, messages=numbers)
        else:
            return []
        self._note_taken(numbers)
        messages = await self._screened([inbox.messages[number] for number in numbers])
        for number, message in zip(numbers, messages, strict=True):
            if message is not inbox.messages[number]:
                inbox.checked[number] = message
        return messages

    def _note_taken(self, numbers: list[int]) -> None:
        if not self._taken:  # an attempt round the loop may fail after the loop has ended
            for fork in conversations_of(self._call).chain():
                fork.on_rewind += (partial(self._inbox.give_back, self._name),)
        self._taken += numbers

    def save(self) -> tuple[int, list[int]]:
        """Return how often it has looked, and what it has taken, for a checkpoint."""
        return self._looks, self._taken

    def restore(self, looks: int, taken: list[int]) -> None:
        self._looks = looks
        if taken := taken[len(self._taken) :]:
            self._inbox.assign(self._inbox.unread.intersection(taken), self._name)
            self._note_taken(taken)

    def keep(self) -> None:
        """Note that what was taken is in a conversation, which a failure of the loop leaves."""
        if self._kept == len(self._taken):
            return
        # A branch that fails loses its conversations too.
        if not any(each.span.is_branch for each in self._call.lineage()):
            self._kept = len(self._taken)

    async def _screened(self, messages: list[Any]) -> list[Any]:
        token = IN_HOOK.set((self._call, "screen"))  # what a screen calls is not the loop's work
        try:
            for screen in SCREENS.of(self._call):
                messages = [await screen(message) for message in messages]
        finally:
            IN_HOOK.reset(token)
        return messages

    def _end(self, call: Call) -> None:
        """Give back the messages of a loop that has failed or been cancelled."""
        del self._inbox.readers[call]
        controller = controller_of(call)
        if call.span.interrupted and not (controller and controller.fired):
            self._inbox.give_back(self._name, self._taken[: self._kept])
