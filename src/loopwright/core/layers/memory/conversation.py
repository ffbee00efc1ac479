"""One model agent's conversation: which one it gets, and where it leaves its turns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from ...kernel.call import Call
from ...kernel.scope import Key
from ...values.errors import ConfigError
from ...values.messages import Message
from ...values.span import UNPLANNED
from ...values.traits import Shape
from .forks import (
    NO_HISTORY,
    ConversationFork,
    ConversationKey,
    History,
    is_same_context,
    messages_added,
)
from .log import Messages
from .memory import Memory
from .session import CONVERSATIONS, Session, conversations_of, opener_of, outermost_session

_SKIPPED: Key[tuple[SkippedTurns, ...]] = Key(())  # of the steps round a call
_FIRST_USES: Key[_FirstUses | None] = Key(None)
_NUMBERED: WeakValueDictionary[str, Speaker] = WeakValueDictionary()


class Speaker:
    """The base of a model agent, by which a checkpoint tells whose a conversation is."""

    name: str
    _serial: int  # tells it from other agents in this process
    _made_in: int | None = None  # the id of the call whose code has made it, if one has
    _memory: Memory | None


def is_nameless(agent: object) -> bool:
    """Say whether it is a model agent that goes by the name of its class, as others may too."""
    return isinstance(agent, Speaker) and "name" not in vars(agent)


def numbered_name(agent: object) -> str | None:
    """Return the name of a nameless agent's conversation, if another has taken the plain name."""
    if not isinstance(agent, Speaker):
        return None
    _NUMBERED[name := f"{agent.name} {agent._serial}"] = agent
    return name


def numbered_agent(name: str) -> Speaker | None:
    """Return the agent with this `numbered_name`, unless that is gone."""
    return _NUMBERED.get(name)


def is_short_lived(agent: Speaker, flow: Call) -> bool:
    """Say whether an agent was made by a step, and not by the code round this call."""
    return agent._made_in is not None and all(agent._made_in != each.id for each in flow.lineage())


def own_memory(agent: object) -> Memory | None:
    return agent._memory if isinstance(agent, Speaker) else None


class Conversation:
    """A conversation in the hands of one call of a model agent.

    `save` leaves it in the call's fork, where a failure or a lost race can still undo it. The
    `report` methods go past the forks to the session, so that a kill or a failure loses nothing.
    """

    def __init__(self, call: Call, key: ConversationKey, found: History) -> None:
        home, self.name = key
        self.memory = home if isinstance(home, Memory) else None
        self.messages = found.messages
        self._call = call
        self._key = key
        self._origin = found.origin
        self._context = found.context
        # What this call has said is `_summarised`, and then its messages from `_start` on.
        self._summarised: Messages = ()
        self._start = len(found.messages)

    @classmethod
    async def open(cls, call: Call, name: str, own: Memory | None = None) -> Conversation:
        """Find it in the agent's `own` memory, or the call's, or among the flow's earlier steps."""
        fork = conversations_of(call)
        if own is None and not isinstance(fork.home, Memory):
            return cls(call, *_without_memory(call, fork, name))
        key = (fork.home if own is None else own, name)
        origin: Messages = ()
        if own is not None:
            for step in _SKIPPED.of(call):
                step.note_own_memory(call, own)
            session = opener_of(fork, own) or outermost_session(fork)
            await session.open(own, call)
            if fork.read(key) is None:
                origin = (await session.starting_from(call, own, name)).get(name, ())
        return cls(call, key, fork.read(key) or History(origin, origin))

    def rewrite(self, old: Sequence[Message], new: Sequence[Message]) -> None:
        """Note that the agent goes on from other messages, such as a summary."""
        if self.memory is not None:
            self._summarised += tuple(old[self._start :])
            self._start = len(new)

    def save(self, messages: Messages) -> None:
        """Leave the conversation as the agent's call ends, in the call's fork."""
        history = self._history(messages)
        conversations_of(self._call).write(self._key, history)
        self.messages = history.messages
        self._summarised = ()
        self._start = len(history.messages)

    async def report_tools(self, messages: Sequence[Message]) -> None:
        """Say that tools have run, which must not be forgotten however the call ends."""
        session = self._session()
        if session and (history := self._shown_to(session, tuple(messages))):
            await session.report(self._key, history)

    async def report_message(self, message: Message) -> None:
        """Write the message that opens a turn, or a kill before the reply would lose it."""
        if (session := self._session()) is None:
            return
        history = self._shown_to(session, (*self.messages, message))
        if history and len(history.added) == 1:
            await session.report_message(self._key, history)

    async def report_end(self) -> None:
        """Show the saved turns in the transcript ahead of the flow, if they are sure to stay."""
        session = self._session()
        if session is None or session.call is self._call:  # which writes them next anyway
            return
        if all(isinstance(fork, Session) for fork in self._forks_below(session)):
            await session.report(self._key, self._history(self.messages))

    def report_unanswered(self) -> None:
        """Say that the saved message got no reply, because the agent failed."""
        session = self._session()
        if session and (history := self._shown_to(session, self.messages)):
            session.report_unanswered(self._key, history)

    def _session(self) -> Session | None:
        """Return the session that writes this conversation to its memory, if it has one."""
        return opener_of(conversations_of(self._call), self.memory) if self.memory else None

    def _forks_below(self, session: Session) -> list[ConversationFork]:
        chain = conversations_of(self._call).chain()
        return list(takewhile(lambda fork: fork is not session, chain))

    def _shown_to(self, session: Session, messages: Messages) -> History | None:
        """Return what the guards between the agent and the session let through for now."""
        history: History | None = self._history(messages)
        for fork in self._forks_below(session):
            if history and fork.screen:
                history = fork.screen(self._key, history)
        return history

    def _history(self, messages: Messages) -> History:
        """Return the conversation with this call's turns, after any that were added meanwhile."""
        current = conversations_of(self._call).read(self._key)
        said = None
        if self.memory is not None:
            earlier = current.added if current else ()
            said = earlier + self._summarised + messages[self._start :]
        if current is not None and current.messages is not self.messages:
            messages = current.messages + messages_added(self.messages, messages)
        return History(self._origin, messages, said, self._context)


class Turns(NamedTuple):
    """What a step has done to one conversation. By default it used it, and left it as it was."""

    messages: Messages = ()
    context: Any = None  # the `context=` that the conversation now belongs to
    is_anew: bool = False  # whether the messages replace the earlier ones


class SkippedTurns:
    """The turns of a step's agents, for a step that a replay skips, as it does `at_most_once` ones.

    The journal keeps them with the step's value, so that a resume has the same conversations.
    """

    def __init__(self, call: Call, *, may_be_replayed: bool) -> None:
        self.must_be_replayed = False
        self._may_be_replayed = may_be_replayed
        self._call = call
        self._outer = conversations_of(call)
        self._fork = ConversationFork(self._outer)
        CONVERSATIONS.set(call, self._fork)
        _SKIPPED.set(call, (*_SKIPPED.of(call), self))

    def note_own_memory(self, agent: Call, memory: Memory) -> None:
        """Only a replay of the agent itself finds its own memory, which a journal cannot name."""
        if memory is self._outer.home:
            return
        if not self._may_be_replayed:
            raise ConfigError(
                f"{agent.agent.name!r} has a memory= of its own, which a resume would leave "
                f"without this turn: it skips {self._call.path!r}, which runs at most once. Call "
                "the agent in a step or as a tool of its own, or pass that memory= to the run."
            )
        self.must_be_replayed = True

    def finish(self) -> dict[str, Turns]:
        """Pass the turns on as the step's work ends, and return them by conversation."""
        undone = _FirstUses.of(self._call).repeated
        turns: dict[str, Turns] = {}
        for key, history in self._fork.written.items():
            # A journal cannot name an agent's own memory.
            if not has_default_home(self._call, key, self._outer):
                continue
            turns.setdefault(key[1], Turns())  # a replay must know of the use, if not of its turns
            if key not in undone:
                turns[key[1]] = self._turns_in(key, history)
        CONVERSATIONS.set(self._call, self._outer)
        self._outer.absorb(self._fork)
        return turns

    def _turns_in(self, key: ConversationKey, history: History) -> Turns:
        before = self._outer.read(key)
        if before is None:
            return Turns(history.added, history.context)
        is_anew = not is_same_context(before.context, history.context)
        if not isinstance(key[0], Memory) and before is self._fork.base_of(key):
            # The step may have spoken for someone else in between.
            is_anew |= history.messages[: len(before.messages)] != before.messages
        messages = history.added if is_anew else messages_added(before.added, history.added)
        return Turns(messages, history.context, is_anew)

    @staticmethod
    def replay(call: Call, turns: Mapping[str, Turns]) -> None:
        fork = conversations_of(call)
        for name, (messages, context, is_anew) in turns.items():
            key = key_for_skipped(call, name)
            if not (messages or is_anew):
                continue
            history = fork.read(key) or NO_HISTORY
            # Format 2 does not say so when a step with no context follows one that had one.
            if is_anew or (context is None and history.context is not None):
                history = NO_HISTORY
            said = history.added + messages if isinstance(fork.home, Memory) else None
            fork.write(key, History(history.origin, history.messages + messages, said, context))


# With no memory, a flow's steps and rounds carry a conversation on. User code is another matter: a
# function that calls an agent twice may do so for two users, and neither may hear the other. Yet a
# step such as `lambda text: agent.call(text.strip())` only wraps the agent, and stands for it.
#
# So the first call that a function makes gets the flow's conversation, and any other call of user
# code starts a conversation that ends with it. A function that turns out to make a second call was
# no wrapper, and leaves the flow's conversation as it found it. A wrapper that passes another
# `context=` than last time is speaking for someone else, and starts anew as well.


def key_for_skipped(call: Call, name: str) -> ConversationKey:
    """Return the conversation of an agent beneath a call whose work a replay skips.

    That counts as a use, or the function's next call would pass for its first, and hear this one.
    """
    fork = conversations_of(call)
    return (fork.home, name) if isinstance(fork.home, Memory) else _take_key(call, fork, name)[0]


def has_default_home(call: Call, key: ConversationKey, fork: ConversationFork) -> bool:
    """Say whether it is the kind of conversation that `key_for_skipped` finds again."""
    return key[0] is fork.home or any(key[0] is each for each in call.lineage())


def _take_key(call: Call, fork: ConversationFork, name: str) -> tuple[ConversationKey, Any]:
    """Return a conversation's key, and the `context=` that user code gave on the way to it."""
    key: ConversationKey = (fork.home, name)
    context: Any = None
    for made in _made_by_user_code(call, fork.home):
        context = made.options.get("context", context)
        if not _is_wrapped(made, key):
            key = (made, name)
            if not fork.read(key):
                made.on_end += (partial(_put_back, key, None),)
    return key, context


def _without_memory(
    call: Call, fork: ConversationFork, name: str
) -> tuple[ConversationKey, History]:
    key, context = _take_key(call, fork, name)
    history = fork.read(key)
    if history is None or not is_same_context(history.context, context):
        history = History((), (), context=context)
        if fork.read(key):
            fork.write(key, history)
    return key, history


def _made_by_user_code(call: Call, home: object) -> list[Call]:
    """Return the calls down to this one that user code made, since conversations began afresh."""
    found = []
    while (parent := call.parent) is not None:
        if call.span.place[2] == UNPLANNED:
            if conversations_of(parent).home is not home:
                break
            found.append(call)
        call = parent
    return found[::-1]


class _FirstUses:
    """What a running function has done with its flow's conversations."""

    def __init__(self, step: Call) -> None:
        self._step_id = step.id
        # The id of the first of its calls to use each, and how that call found it.
        self.first: dict[ConversationKey, tuple[int, History | None]] = {}
        self.repeated: set[ConversationKey] = set()

    @classmethod
    def of(cls, step: Call) -> _FirstUses:
        uses = _FIRST_USES.of(step)
        if uses is None or uses._step_id != step.id:  # that is of a function round this one
            uses = cls(step)
            _FIRST_USES.set(step, uses)
        return uses


def may_pass_turns_on(call: Call) -> bool:
    """Say whether a flow round a call may go on with the conversations that have no memory."""
    while (step := call.parent) is not None and call.span.place[2] == UNPLANNED:
        if not _may_wrap(step, call):
            return False
        call = step
    return step is not None


def _may_wrap(step: Call, made: Call) -> bool:
    """Neither a flow's own code nor a hook does."""
    return step.traits.shape is Shape.FUNCTION and not made.hook_trigger


def _is_wrapped(made: Call, key: ConversationKey) -> bool:
    """Say whether a call of user code may go on with the conversation of the step that made it."""
    step = made.parent
    assert step is not None
    if not _may_wrap(step, made):
        return False
    uses = _FirstUses.of(step)
    first, before = uses.first.setdefault(key, (made.id, conversations_of(step).read(key)))
    if first != made.id and key not in uses.repeated:
        uses.repeated.add(key)
        step.on_end += (partial(_put_back, key, before),)
    return first == made.id


def _put_back(key: ConversationKey, history: History | None, ended: Call) -> None:
    """Undo what a call that has just ended did to a conversation."""
    fork = conversations_of(ended)
    if isinstance(fork, Session) and fork.call is ended:  # which has passed its writes on by now
        fork = fork.parent or fork
    if history is None:
        fork.unwrite(key)
    else:
        fork.write(key, history)
