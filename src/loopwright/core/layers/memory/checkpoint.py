"""What a loop has done to its conversations, for a resume that skips its earlier rounds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ...kernel.call import Call
from ...values.messages import Message, message_from_json, message_to_json
from .forks import ConversationKey, History
from .memory import Memory
from .session import conversations_of

_UNSAID = History((), ())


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

    def to_json(self) -> dict[str, Any] | None:
        """Return the changes, or `None` if a journal cannot name one of the conversations."""
        fork = self._fork
        if conversations_of(self._call) is not fork:
            return None
        places = {id(agent): place for place, agent in self._agents()}
        saved = {}
        for (home, name), history in fork.written.items():
            before = self._before.get((home, name), _UNSAID)
            if history is before:
                continue
            # An agent's own memory, a `context`, or the name of a second nameless agent.
            is_named = isinstance(home, Memory) or name in fork.owners
            if home is not fork.home or history.context is not None or not is_named:
                return None
            saved[name] = _history_to_json(history, before)
            saved[name]["owner"] = places.get(id(fork.owners.get(name)))
        return saved

    def restoring(self, saved: dict[str, Any]) -> Callable[[], None] | None:
        """Return what makes the changes, or `None` if the conversations now begin otherwise."""
        fork = self._fork
        histories = {}
        for name, entry in saved.items():
            before = self._before.get((fork.home, name), _UNSAID)
            known = _all_of(before)
            if len(known) != entry["known"]:
                return None
            known += map(message_from_json, entry["new"])
            messages = tuple(known[number] for number in entry["messages"])
            said = None if entry["said"] is None else tuple(known[each] for each in entry["said"])
            histories[name] = History(before.origin, messages, said)

        def restore() -> None:
            agents = dict(self._agents())
            for name, history in histories.items():
                fork.write((fork.home, name), history)
                # Or the next nameless agent to speak would take the conversation for its own.
                if (owner := agents.get(saved[name]["owner"])) and owner.name == name:
                    fork.owners.setdefault(name, owner)

        return restore

    def _agents(self) -> Iterator[tuple[str, Any]]:
        """Yield the flow's parts at every depth, each once, with the indexes that lead to it."""
        waiting: list[tuple[str, Any]] = [("", self._call.agent)]
        seen = set()
        while waiting:
            place, agent = waiting.pop()
            if id(agent) not in seen:
                seen.add(id(agent))
                yield place, agent
                parts = getattr(agent, "parts", ())
                waiting += [(f"{place}/{index}", part) for index, part in enumerate(parts)]


def _all_of(history: History) -> list[Message]:
    return [*history.origin, *history.added, *history.messages]


def _history_to_json(history: History, before: History) -> dict[str, Any]:
    known = _all_of(before)
    numbers = {id(message): number for number, message in enumerate(known)}
    new: list[dict[str, Any]] = []
    for message in (*history.messages, *(history.said or ())):
        if id(message) not in numbers:
            numbers[id(message)] = len(known) + len(new)
            new.append(message_to_json(message))
    said = None if history.said is None else [numbers[id(each)] for each in history.said]
    messages = [numbers[id(each)] for each in history.messages]
    return {"known": len(known), "new": new, "messages": messages, "said": said}
