"""A call's use of its memories: lock, read, write as turns finish, write again at the end, unlock.

A call has a session if it is the outermost, is a stored run, or was given `memory=`. The session is
also the root of that call's forks, so what reaches it is what the call leaves behind.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import anyio

from ...kernel.call import Call, Lane
from ...kernel.deadlines import budget_deadline
from ...kernel.scope import Handler, Key
from ...runtime.semaphore import Semaphore
from ...runtime.tasks import Future, Task, uninterrupted
from ...values.errors import StoreError
from ...values.messages import NO_RESULT_YET, Message
from ..abort import controller_of, is_aborted
from .forks import NO_HISTORY, ConversationFork, ConversationKey, History
from .log import Change, Contents, Messages, Plan, Stage
from .memory import NO_MEMORY, Memory, log_of

if TYPE_CHECKING:
    from .writer import Author, TurnWriter

View = Callable[[Contents], dict[str, Messages]]

_LATE_WRITE_SECONDS = 0.5  # how long a call that is out of time waits for its last write


class RunMemories(Protocol):
    """A stored run's part in using a memory, which `journal/conversations.py` implements."""

    starts: dict[tuple[Memory, str | None], str]  # the key under which each view is recorded

    async def starting_from(
        self, call: Call, memory: Memory, name: str | None, view: View, key: str | None
    ) -> dict[str, Messages]:
        """Return the view of the memory as it was when the run first came here, or to `key`."""

    def used_earlier(self) -> list[Memory]:
        """Return the agents' own memories that the run wrote to before it was resumed."""

    def author(self, call: Call) -> Author:
        """Return what identifies the call in every resume."""

    async def append(self, memory: Memory, plan: Plan) -> None:
        """Write to the memory, unless this process has lost the run."""


RUN_MEMORIES: Key[RunMemories | None] = Key(None)
CONVERSATIONS: Key[ConversationFork | None] = Key(None)
HELD_LOCKS: Key[tuple[object, ...]] = Key(())  # the limits in which the calls above have a place


def remembering(memory: Memory | None, proceed: Handler) -> Handler:
    """The layer that gives a call its session."""

    async def run(call: Call) -> Any:
        session = Session(call, conversations_of(call) if call.parent else None)
        CONVERSATIONS.set(call, session)
        stage = Stage.FINISHED
        is_cancelled = False
        try:
            if memory is not None:
                await session.make_home(memory)
            output = call.unwrap(await proceed(call))
            if call.nonce:
                await session.open_those_used_earlier()
            return output
        except Exception:
            if any(fork.is_attempt for fork in session.chain()) and not is_aborted(call):
                session.written.clear()  # the attempt round it cannot undo a write to a memory
            else:
                stage = _stage_when_cut_short(call)
            raise
        except BaseException:
            # A pause and an abort arrive as cancellations too, but they can wait for the store.
            controller = controller_of(call)
            is_cancelled = not (controller and controller.fired)
            stage = _stage_when_cut_short(call)
            if stage is Stage.STOPPED and not is_cancelled:
                stage = Stage.PAUSED
            raise
        finally:
            await session.close(stage, is_late=is_cancelled or _is_out_of_time(call))

    return run


def _stage_when_cut_short(call: Call) -> Stage:
    return Stage.STOPPED if call.recorder and not is_aborted(call) else Stage.ABANDONED


def _is_out_of_time(call: Call) -> bool:
    return budget_deadline(call) <= anyio.current_time()


class Session(ConversationFork):
    """The fork of a call that opens memories, and puts their conversations back when it ends."""

    def __init__(self, call: Call, parent: ConversationFork | None) -> None:
        super().__init__(parent)
        self.call = call
        # Beneath a guard, memories are left to the run round it, so that the guard has its say.
        self._is_guarded = any(fork.screen for fork in self.chain())
        self._is_outermost = parent is None or (bool(call.nonce) and not self._is_guarded)
        self._run = RUN_MEMORIES.of(call)
        self._is_closed = call.done
        self._opened: set[Memory] = set()
        self._opening: dict[Memory, Semaphore] = {}
        self._locked: list[Memory] = []
        self._unlocking: list[Future[None]] = []
        self._writers: dict[tuple[Memory, str], TurnWriter] = {}
        # Turns that must outlast a failure, from whichever attempt or branch: see `report`.
        self._reported: dict[ConversationKey, History] = {}
        call.on_idle += (self._unlock,)  # nobody should wait for a call that waits for a person

    async def make_home(self, memory: Memory) -> None:
        """Make this the memory of the agents beneath that have none of their own."""
        self.home = object() if memory is NO_MEMORY else memory
        self.owners = {}
        if memory is NO_MEMORY or opener_of(self, memory):
            return
        opener = outermost_session(self) if self._is_guarded else self
        await opener.open(memory, self.call)
        for name, messages in (await opener.starting_from(self.call, memory, None)).items():
            opener.write((memory, name), History(messages, messages))

    async def open(self, memory: Memory, call: Call) -> None:
        """Lock and load a memory for `call`, which is this session's or one beneath it.

        Waiting could end in deadlock while the call has a place in a limit, which the lock's holder
        may need, or holds a lock of a later rank. So then it goes without a lock that is taken.
        That loses nothing, because what the session adds is appended to what others have added.
        """
        if memory in self._opened:
            return
        rank = log_of(memory).rank
        held = [each for session in _sessions(conversations_of(call)) for each in session._locked]
        if HELD_LOCKS.of(call) or any(log_of(each).rank >= rank for each in held):
            await self._open(memory, wait=False)
        else:
            async with self._opening.setdefault(memory, Semaphore(1)):  # one branch at a time
                await self._open(memory, wait=True)

    async def open_those_used_earlier(self) -> None:
        """A replay skips work that lost, whose turns must be taken back all the same."""
        if self._run is not None and self._is_outermost:
            for memory in self._run.used_earlier():
                await self.open(memory, self.call)

    async def _open(self, memory: Memory, *, wait: bool) -> None:
        if memory in self._opened:
            return
        if memory not in self._locked and await log_of(memory).lock(wait=wait):
            self._locked.append(memory)
        if self._is_closed:  # by now the caller is a background task that outlived the call
            self._unlock()
        await memory.load()
        await memory.save()
        self._opened.add(memory)

    async def starting_from(
        self, call: Call, memory: Memory, name: str | None, key: str | None = None
    ) -> dict[str, Messages]:
        """Return one of the memory's conversations, or all, without what this call has put in."""

        def view(contents: Contents) -> dict[str, Messages]:
            found = {}
            for each in contents.conversations:
                if name in (None, each):
                    found[each] = contents.messages(each, without=self._writer(memory, each).id)
            return {each: messages for each, messages in found.items() if messages}

        if (run := RUN_MEMORIES.of(call)) is None:
            return view(log_of(memory).contents)
        return await run.starting_from(call, memory, name, view, key)

    async def report(self, key: ConversationKey, history: History) -> None:
        """Write finished turns at once, before it is known whether their branch will be kept.

        A call that is cut short, or killed, then leaves word of every tool that ran. One that
        finishes takes back the turns of its failed attempts and losing branches.
        """
        memory, name = key
        assert isinstance(memory, Memory)
        if self._is_closed:
            return
        known = self._reported.get(key)
        history = _with_missing_turns(known, history) if known else history
        self._reported[key] = history
        with suppress(StoreError):  # they are written again when the call ends
            await self._write(memory, {name: history}, Stage.WORKING)

    async def report_message(self, key: ConversationKey, history: History) -> None:
        """Write a message that has no reply yet. Unlike a turn, it need not outlast a failure."""
        memory, name = key
        assert isinstance(memory, Memory)
        if not self._is_closed and key not in self._reported:
            with suppress(StoreError):
                await self._write(memory, {name: history}, Stage.WORKING)

    def report_unanswered(self, key: ConversationKey, history: History) -> None:
        """Note a message that a failure left without a reply, in case the call fails with it."""
        known = self._reported.get(key)
        if known is None or history.added[: len(known.added)] == known.added:
            self._reported[key] = history

    async def close(self, stage: Stage = Stage.FINISHED, *, is_late: bool = False) -> None:
        """Write the conversations to their memories, unlock those, and pass the others on.

        A call that `is_late` does not wait for a locked store. The writing then goes on behind it,
        and keeps the locks until it is done, so that the next call still finds what was said.
        """
        self._is_closed = True
        try:
            if self._opened or self._locked:
                outcomes = {memory: self._outcome(memory, stage) for memory in self._opened}
                finish = partial(self._finish, outcomes, stage)
                await uninterrupted(partial(_wait_briefly, Task(finish)) if is_late else finish)
        finally:
            if self.parent is not None:
                for key in [key for key in self.written if key[0] in self._opened]:
                    self.unwrite(key)
                self.parent.absorb(self)

    def outgoing(self) -> dict[ConversationKey, History]:
        # A memory that is still to be written is that of a session further out.
        return self.written if isinstance(self.home, Memory) else super().outgoing()

    def _outcome(self, memory: Memory, stage: Stage) -> dict[str, History]:
        """Return the conversations of a memory that this call has a part in, as it leaves them."""
        found = {}
        for (home, name), history in self.written.items():
            if home is memory and history.messages is not history.origin:
                found[name] = history
        if stage is not Stage.FINISHED:
            for (home, name), reported in self._reported.items():
                if home is memory:
                    found[name] = _with_missing_turns(found.get(name, reported), reported)
        # An offer of nothing takes back what a loser wrote, in this run or before a pause.
        contents = log_of(memory).contents
        for name in contents.conversations.keys() - found.keys():
            if contents.marks.get(self._writer(memory, name).id):
                found[name] = NO_HISTORY
        for (home, name), writer in self._writers.items():
            if home is memory and writer.has_written:  # if it was cancelled, no mark shows it yet
                found.setdefault(name, NO_HISTORY)
        return found

    async def _finish(self, outcomes: dict[Memory, dict[str, History]], stage: Stage) -> None:
        try:
            for memory, histories in outcomes.items():
                if histories:
                    await self._write(memory, histories, stage)
                else:
                    await memory.save()  # a step may have cleared it
        finally:
            self._unlock()
            for unlocking in self._unlocking:
                await unlocking.wait()

    async def _write(self, memory: Memory, histories: dict[str, History], stage: Stage) -> None:
        author = self._author()

        def plan(contents: Contents) -> list[Change]:
            changes = []
            for name, history in histories.items():
                changes += self._writer(memory, name).changes(contents, history, stage, author)
            return changes

        await (self._run.append(memory, plan) if self._run else log_of(memory).append(plan))

    def _author(self) -> Author | None:
        return self._run.author(self.call) if self._run else None

    def _writer(self, memory: Memory, name: str) -> TurnWriter:
        if (memory, name) not in self._writers:
            from .writer import TurnWriter

            self._writers[memory, name] = TurnWriter(name, self._author())
        return self._writers[memory, name]

    def _unlock(self) -> None:
        while self._locked:
            if unlocking := log_of(self._locked.pop()).unlock():
                self._unlocking.append(unlocking)


async def _wait_briefly(task: Task[None]) -> None:
    with anyio.move_on_after(_LATE_WRITE_SECONDS):
        await task.get()


def _with_missing_turns(history: History, other: History) -> History:
    """Return a history, and then the turns that only `other` has, if a tool ran in them."""
    history = _with_results_of(history, other)
    own = history.added
    if other.added[: len(own)] == own:  # it has merely gone further
        return other
    known = {_identity(message) for message in own if message.role == "assistant"}
    missing: list[Message] = []
    lead_in: list[Message] = []
    is_missing = False
    for message in other.added:
        if message.role == "assistant":
            is_missing = _identity(message) not in known
            if is_missing:
                missing += [*lead_in, message]
            lead_in = []
        elif message.role != "tool":
            lead_in.append(message)
        elif is_missing:
            missing.append(message)
    if not any(message.tool_calls for message in missing):
        return history
    return history._replace(messages=(*history.messages, *missing), said=(*own, *missing))


def _with_results_of(history: History, other: History) -> History:
    """Return a history in which the calls that were under way have the results that came."""
    waiting = {id(each) for each in history.added if each.text == NO_RESULT_YET}
    if not waiting:
        return history
    results = {each.call_id: each for each in other.added if each.role == "tool"}

    def filled(messages: Messages) -> Messages:
        return tuple(
            results.get(each.call_id, each) if id(each) in waiting else each for each in messages
        )

    return history._replace(messages=filled(history.messages), said=filled(history.added))


def _identity(reply: Message) -> object:
    """Return what tells a reply from others, even after a guard has cut its text."""
    return tuple((call.id, call.name) for call in reply.tool_calls) or reply.text


def conversations_of(lane: Lane) -> ConversationFork:
    """Return the lane's fork. A call with no options gets its session only when it is needed."""
    if (fork := CONVERSATIONS.of(lane)) is not None:
        return fork
    root = lane.call
    while root.parent is not None:
        root = root.parent
    if not isinstance(session := root.resource, Session):
        session = root.resource = Session(root, None)
    return session


@contextmanager
def starting_clean(lane: Lane) -> Iterator[None]:
    """Keep the agents that are called in the block out of the call's conversations.

    Those with a memory of their own still use it.
    """
    outer = conversations_of(lane)
    fork = ConversationFork(outer, fresh=True)
    CONVERSATIONS.set(lane, fork)
    try:
        yield
    finally:
        CONVERSATIONS.set(lane, outer)
        outer.absorb(fork)


def opener_of(fork: ConversationFork, memory: Memory) -> Session | None:
    """Return the session round a fork that will write to this memory, if one has opened it."""
    return next((session for session in _sessions(fork) if memory in session._opened), None)


def outermost_session(fork: ConversationFork) -> Session:
    """Return the session of the nearest stored run round a fork, or else that of the root."""
    return next(session for session in _sessions(fork) if session._is_outermost)


def _sessions(fork: ConversationFork) -> Iterator[Session]:
    return (each for each in fork.chain() if isinstance(each, Session))
