"""What a loop has done to its conversations, for a resume that skips its earlier rounds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from ...kernel.call import Call
from ...values.messages import Message, message_from_json, message_to_json
from .conversation import is_nameless, numbered_name, own_memory
from .forks import NO_HISTORY, ConversationKey, History
from .log import Messages
from .memory import Memory
from .session import conversations_of, opener_of, outermost_session


class LoopConversations:
    """The conversations of a flow, from the moment that its loop begins.

    A replay finds them as they were at that moment, so only later messages are stored. The others
    are numbered, which also keeps a message that is in two lists one object.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self._fork = fork = conversations_of(call)
        self._before: dict[ConversationKey, History] = {}
        for each in reversed(list(fork.chain())):
            self._before |= each.written

    def to_json(self) -> list[dict[str, Any]] | None:
        """Return the changes, or `None` if a journal cannot name one of the conversations."""
        if conversations_of(self._call) is not self._fork:
            return None
        agents = dict(self._agents())
        saved = []
        for key, history in self._fork.written.items():
            before = self._before.get(key, NO_HISTORY)
            if history is before:
                continue
            if history.context is not None or (address := self._address(key, agents)) is None:
                return None
            saved.append(address | _history_to_json(history, before))
        return saved

    def _address(self, key: ConversationKey, agents: dict[str, Any]) -> dict[str, Any] | None:
        """Return how another process finds a conversation, by the places of the flow's parts.

        Beside its `name`, that is the place of its `owner`. It is `memory_of` in place of that
        for an agent's own memory, and `second` too where another agent has taken the plain name.
        """
        fork = self._fork
        home, name = key

        def place_of(test: Callable[[Any], bool]) -> str | None:
            return next((place for place, agent in agents.items() if test(agent)), None)

        address: dict[str, Any] = {"name": name, "owner": None}
        if home is not fork.home:
            address["memory_of"] = place_of(lambda agent: _memory_of(agent, name) is home)
            return None if address["memory_of"] is None else address
        if not (isinstance(home, Memory) or name in fork.owners):
            # A second nameless agent's number is another in each process.
            address["second"] = place = place_of(lambda agent: numbered_name(agent) == name)
            if place is None:
                return None
            name = address["name"] = agents[place].name
        owner: Any = fork.owners.get(name)
        address["owner"] = place_of(lambda agent: agent is owner)
        # Without its place, whichever nameless agent spoke first after a resume would inherit it.
        needs_place = is_nameless(owner) and owner.name == name and not isinstance(home, Memory)
        return None if needs_place and address["owner"] is None else address

    def _key(self, address: dict[str, Any], agents: dict[str, Any]) -> ConversationKey | None:
        if "memory_of" in address:
            memory = _memory_of(agents.get(address["memory_of"]), address["name"])
            return None if memory is None else (memory, address["name"])
        if "second" in address:
            name = numbered_name(agents.get(address["second"]))
            return None if name is None else (self._fork.home, name)
        return self._fork.home, address["name"]

    def restoring(self, saved: list[dict[str, Any]]) -> Callable[[], Awaitable[None]] | None:
        """Return what makes the changes, or `None` if the conversations now begin otherwise."""
        fork = self._fork
        agents = dict(self._agents())
        histories = {}
        for entry in saved:
            if (key := self._key(entry, agents)) is None:
                return None
            if (history := _history_from_json(entry, self._before.get(key, NO_HISTORY))) is None:
                return None
            histories[key] = history

        async def restore() -> None:
            for key, history in histories.items():
                if isinstance(memory := key[0], Memory) and not opener_of(fork, memory):
                    await outermost_session(fork).open(memory, self._call)
                fork.write(key, history)
            for entry in saved:
                # Or the next nameless agent to speak would take the conversation for its own.
                owner = agents.get(entry["owner"])
                if owner is not None and owner.name == entry["name"]:
                    fork.owners.setdefault(owner.name, owner)

        return restore

    def _agents(self) -> Iterator[tuple[str, Any]]:
        """Yield the flow's parts at every depth, each once, with the names that lead to it.

        Indexes would not do, since a deploy may put a new step before the others.
        """
        waiting: list[tuple[str, Any]] = [("", self._call.agent)]
        seen = set()
        while waiting:
            place, agent = waiting.pop()
            if id(agent) not in seen:
                seen.add(id(agent))
                yield place, agent
                namesakes: Counter[str] = Counter()
                for part in getattr(agent, "parts", ()):
                    namesakes[part.name] += 1
                    waiting.append((f"{place}/{part.name} {namesakes[part.name]}", part))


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
