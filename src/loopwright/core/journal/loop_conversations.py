"""What a flow has done to its conversations, for a resume that skips the work behind that."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from ..kernel.call import Call
from ..layers.memory.conversation import (
    has_default_home,
    is_nameless,
    is_short_lived,
    key_for_skipped,
    numbered_agent,
    numbered_name,
    own_memory,
)
from ..layers.memory.forks import NO_HISTORY, ConversationKey, History
from ..layers.memory.log import Messages
from ..layers.memory.memory import Memory
from ..layers.memory.own_writes import OwnWrites
from ..layers.memory.session import conversations_of, opener_of, outermost_session
from ..values.messages import Message, message_from_json, message_to_json
from ..values.span import UNPLANNED
from .context_hashes import context_from_json, context_to_json
from .format.entries import Entry
from .record import CallRecord
from .stored_memory import StoredMemory, find_memory
from .whereabouts import agents_of


class LoopConversations:
    """The conversations of a flow, from the moment that its loop begins.

    A replay finds them as they were at that moment, so only later messages are stored. The others
    are numbered, which also keeps a message that is in two lists one object.

    Beneath user code, other tasks may write to the same fork meanwhile. A replay runs those again,
    so only the flow's `own` writes are stored.
    """

    def __init__(
        self, record: CallRecord, own: OwnWrites | None = None, *, step: Call | None = None
    ) -> None:
        """With a `step`, they are only that one's, which may have a branch to itself."""
        self._own = own
        self._call = call = step or record.call
        self._store = record.journal.store
        self._fork = fork = conversations_of(call)
        self._before: dict[ConversationKey, History] = {}
        for each in reversed(list(fork.chain())):
            self._before |= each.written
        self._searches = 0  # in a row, that have left an agent alive

    @classmethod
    def of_flow(cls, record: CallRecord) -> LoopConversations:
        call = record.call
        if not is_in_user_code(call):
            return cls(record)
        return cls(record, OwnWrites(call, conversations_of(call)))

    def to_json(self, until: LoopConversations | None = None) -> list[Entry] | None:
        """Return the changes, or `None` if a journal cannot name one of the conversations.

        They are those up to now, or up to the moment at which `until` began.
        """
        if conversations_of(self._call) is not self._fork:
            return None
        written = until._before if until else self._fork.written
        bases: Mapping[ConversationKey, History | None] = self._before
        if self._own is not None:
            if self._own.is_mixed_with_others:
                return None
            bases = self._own.bases
            written = {key: written[key] for key in bases if key in written}
        saved = []
        for key, history in written.items():
            before = bases.get(key) or NO_HISTORY
            if history is before:
                continue
            if (address := self._address(key)) is None:
                return None
            if history.context is not None:
                address["context"] = context_to_json(history.context, self._call)
                if address["context"] is None:
                    return None
            saved.append(address | _history_to_json(history, before))
        return saved

    def drop_abandoned(self) -> None:
        """Forget the conversations of nameless agents that steps have made, and let go of.

        No agent can go on with those, and a step that makes one in each round leaves ever more.
        """
        fork = self._fork
        if isinstance(fork.home, Memory):
            return
        names = [name for home, name in fork.written if home is fork.home]
        agents = {name: ref for name in names if (ref := self._if_short_lived(name))}
        owned = agents.keys() & fork.owners.keys()
        fork.owners.update(dict.fromkeys(owned))  # the name stays taken, but holds no agent alive
        self._collect(agents.values())
        fork.owners.update({name: agents[name]() for name in owned})
        for name, agent in agents.items():
            if agent() is None:
                fork.unwrite((fork.home, name))

    def _collect(self, agents: Collection[Callable[[], Any]]) -> None:
        """Free the agents that only their finished calls hold, which are in cycles of references.

        A full collection stops the whole process, and a guard has a loop save after every round.
        So while a step does keep its agent, only the 1st, 2nd, 4th, 8th... search makes one.
        """

        def is_any_alive() -> bool:
            return any(agent() is not None for agent in agents)

        self._searches += 1
        if is_any_alive():
            gc.collect(1)
        if is_any_alive() and self._searches.bit_count() == 1:
            gc.collect()
        if not is_any_alive():
            self._searches = 0

    def _if_short_lived(self, name: str) -> Callable[[], Any] | None:
        """Return a weak reference to a conversation's agent, if it is one of those."""
        owners = self._fork.owners
        agent = owners[name] if name in owners else numbered_agent(name)
        if agent is None:
            is_numbered = name not in owners and name.rpartition(" ")[0] in owners
            return (lambda: None) if is_numbered else None
        if not (is_nameless(agent) and is_short_lived(agent, self._call)):
            return None
        is_a_part = self._place_of(lambda each: each is agent) is not None
        return None if is_a_part else weakref.ref(agent)

    def _place_of(self, test: Callable[[Any], bool]) -> str | None:
        return next((place for place, agent in agents_of(self._call) if test(agent)), None)

    def _agent_at(self, wanted: str | None) -> Any:
        if wanted is None:
            return None
        return next((agent for place, agent in agents_of(self._call) if place == wanted), None)

    def _address(self, key: ConversationKey) -> Entry | None:
        """Return how another process finds a conversation.

        Beside its `name`, that is the place of a nameless `owner`, or `second` in place of that
        where another agent has taken the plain name. An agent's own memory is `memory_of` that
        agent's place, or else `stored` under an id.
        """
        fork = self._fork
        home, name = key
        address: Entry = {"name": name, "owner": None}
        if not has_default_home(self._call, key, fork):
            if isinstance(home, StoredMemory):
                store = None if home.is_in(self._store) else home.store.identity
                return address | {"stored": [store, home.id]}
            place = self._place_of(lambda agent: _memory_of(agent, name) is home)
            return None if place is None else address | {"memory_of": place}
        if isinstance(home, Memory):
            return address
        if name not in fork.owners:
            # A second nameless agent's number is another in each process.
            second = numbered_agent(name)
            place = self._place_of(lambda agent: agent is second)
            return None if place is None else address | {"second": place}
        if not is_nameless(owner := fork.owners[name]):
            return address
        # Without its place, whichever nameless agent spoke first after a resume would inherit it.
        place = self._place_of(lambda agent: agent is owner)
        return None if place is None else address | {"owner": place}

    def _key(self, address: Entry) -> ConversationKey | None:
        home: object = self._fork.home
        name = address["name"]
        if "stored" in address:
            identity, memory_id = address["stored"]
            home = find_memory([identity or self._store.identity, memory_id], self._store)
        elif "memory_of" in address:
            home = _memory_of(self._agent_at(address["memory_of"]), name)
        elif "second" in address:
            name = numbered_name(self._agent_at(address["second"]))
        elif address["owner"] is not None and self._agent_at(address["owner"]) is None:
            return None
        if home is None or name is None:
            return None
        return key_for_skipped(self._call, name) if home is self._fork.home else (home, name)

    def restoring(self, saved: list[Entry]) -> Callable[[], Awaitable[None]] | None:
        """Return what makes the changes, or `None` if the conversations now begin otherwise."""
        fork = self._fork
        entries = {}
        for entry in saved:
            if (key := self._key(entry)) is None or self._history(key, entry) is None:
                return None
            entries[key] = entry

        async def restore() -> None:
            for key, entry in entries.items():
                if isinstance(memory := key[0], Memory) and not opener_of(fork, memory):
                    await outermost_session(fork).open(memory, self._call)
                if (history := self._history(key, entry)) is not None:
                    fork.write(key, history)
            # Or the next nameless agent to speak would take the plain name for its own.
            for entry in saved:
                owner = self._agent_at(entry["owner"])
                if owner is not None and owner.name == entry["name"]:
                    fork.owners.setdefault(owner.name, owner)
            for entry in saved:
                if (second := self._agent_at(entry.get("second"))) is not None:
                    fork.owners.setdefault(second.name, None)

        return restore

    def _history(self, key: ConversationKey, entry: Entry) -> History | None:
        """Return a conversation as it is now, with the saved changes."""
        current = self._fork.read(key) or NO_HISTORY
        history = _history_from_json(entry, current)
        # A task beside the flow may come sooner or later than it did. An erasure changes `origin`.
        if (
            history is None
            and self._own is not None
            and len(current.origin) == len(entry["origin"])
        ):
            history = _appended(entry, current)
        if history is not None and "context" in entry:
            history = history._replace(context=context_from_json(entry["context"], self._call))
        return history


def is_in_user_code(call: Call) -> bool:
    return any(each.parent and each.span.place[2] == UNPLANNED for each in call.lineage())


def _memory_of(agent: Any, name: str) -> Memory | None:
    """Return an agent's own memory, unless a deploy has put another agent in its place."""
    return own_memory(agent) if getattr(agent, "name", None) == name else None


def _all_of(history: History) -> list[Message]:
    return [*history.origin, *history.added, *history.messages]


def _history_to_json(history: History, before: History) -> dict[str, Any]:
    known = _all_of(before)
    numbers = {id(message): number for number, message in enumerate(known)}
    new: list[dict[str, Any]] = []

    def numbered(messages: Messages) -> list[int]:
        for message in messages:
            if id(message) not in numbers:
                numbers[id(message)] = len(known) + len(new)
                new.append(message_to_json(message))
        return [numbers[id(message)] for message in messages]

    return {
        "known": len(known),
        "origin": numbered(history.origin),  # new, if the loop was the first to open the memory
        "messages": numbered(history.messages),
        "said": None if history.said is None else numbered(history.said),
        "new": new,
    }


def _history_from_json(entry: dict[str, Any], before: History) -> History | None:
    known = _all_of(before)
    if len(known) != entry["known"]:
        return None
    known += map(message_from_json, entry["new"])

    def found(field: str) -> Messages:
        return tuple(known[number] for number in entry[field])

    said = None if entry["said"] is None else found("said")
    return History(found("origin"), found("messages"), said)


def _appended(entry: dict[str, Any], current: History) -> History:
    """Return a history, and then the messages that the entry has added to another."""
    first = entry["known"]
    new = [message_from_json(each) for each in entry["new"]]
    origin = set(entry["origin"])

    def added(field: str) -> Messages:
        return tuple(new[n - first] for n in entry[field] if n >= first and n not in origin)

    said = None if entry["said"] is None else current.added + added("said")
    return History(current.origin, current.messages + added("messages"), said)
