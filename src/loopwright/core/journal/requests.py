"""What models were sent, stored by reference.

Each request repeats the whole conversation before it, so copies would make a run's size quadratic
and a chat's turn grow with the chat. An entry therefore holds only what is new. For the rest it
names the agent's previous request, or the memory that the run started from. A reference to a
memory also means that what is erased there is not kept here.
"""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Container, Sequence
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from ..layers.memory.saved import conversations_from_json
from ..values.messages import Message, message_from_json, message_to_json
from ..values.request import Prefix, SentRequest, ToolSpec, frozen
from ..values.text import to_plain
from .format.entries import Entry
from .store import Store
from .stored_log import StoredLog

MARK = "#request-"  # in the key of a request's entry, after the key of its call
_SETUP = ("model", "system", "tools", "output_schema", "settings")
_setup_of = attrgetter(*_SETUP)
_NO_REQUEST = SentRequest("", "", 0.0, None, [], (), None, {})

Find = Callable[[str], Awaitable[Entry | None]]


class _Stored(NamedTuple):
    """Messages that a reader can find by `reference`."""

    reference: Entry
    messages: Sequence[Message]


class RequestLog:
    """Writes the requests of one run."""

    def __init__(self, store: Store, note: Callable[[str, Entry], None], find: Find) -> None:
        self._note = note
        self._reader = RequestReader(store, find)
        # All three are by the name of an agent.
        self._latest: dict[str, tuple[str, SentRequest, Sequence[Message]]] = {}  # and messages
        self._recorded: dict[str, str] = {}  # the key of its last request in an earlier run
        self._memories: dict[str, _Stored] = {}

    def take_in(self, key: str, entry: Entry) -> None:
        """Take note of a request that an earlier run recorded."""
        self._recorded[entry["agent"]] = key

    def note_memory(
        self, key: str, memory_id: str | None, conversations: dict[str, tuple[Message, ...]]
    ) -> None:
        """Take note of the conversations that the `memory` entry under this key stands for."""
        for name, messages in conversations.items():
            self._memories[name] = _Stored({"start": key, "memory": memory_id}, messages)

    def start_afresh(self) -> None:
        """Refer to no request so far, because pruning may delete them."""
        self._latest.clear()
        self._recorded.clear()

    def latest_keys(self) -> dict[str, str]:
        """Return the key of each agent's last request, for a resume that will not read that far."""
        return self._recorded | {agent: latest[0] for agent, latest in self._latest.items()}

    def go_on_from(self, latest_keys: dict[str, str]) -> None:
        self._recorded |= latest_keys

    def forget(self, keys: Container[str]) -> None:
        """Refer to none of these requests, which have been emptied."""
        for agent, key in self.latest_keys().items():
            if key in keys:
                self._latest.pop(agent, None)
                self._recorded.pop(agent, None)

    async def add(self, call_key: str, agent: str, sent: SentRequest) -> None:
        key = self._recorded.pop(agent, None)
        if key is not None and (recorded := await self._reader.read(key, "")) is not None:
            self._latest[agent] = key, recorded, recorded.messages
        key, previous, said = self._latest.get(agent) or (None, _NO_REQUEST, ())
        entry: Entry = {"agent": agent, "at": round(sent.at, 6), "previous": key}
        for name, value, before in zip(_SETUP, _setup_of(sent), _setup_of(previous), strict=True):
            if value != before:
                entry[name] = to_plain(value)

        messages = frozen(sent.messages)
        kept = _common_start(said, messages)
        memory = self._memories.get(agent)
        if memory and len(memory.messages) > kept:
            remembered = _common_start(memory.messages, messages)
            if remembered > kept:
                entry |= memory.reference
                kept = remembered
        entry["kept"] = kept
        entry["messages"] = list(map(message_to_json, messages[kept:]))

        # A request that is tried again gets a new key, since another entry may rest on the first.
        key = f"{call_key}{MARK}{os.urandom(4).hex()}"
        self._latest[agent] = key, sent, messages
        try:
            self._note(key, entry)
        except (TypeError, ValueError):  # a message that user code made may hold anything
            self._note(key, to_plain(entry))


def _common_start(one: Sequence[Message], other: Sequence[Message]) -> int:
    if isinstance(other, Prefix) and other.continues(one):  # as in each turn of a call
        return len(one)
    if tuple(islice(other, len(one))) == tuple(one):  # fast for the very same objects
        return len(one)
    pairs = enumerate(zip(one, other, strict=False))
    return next((count for count, (a, b) in pairs if a != b), len(other))


class RequestReader:
    """Puts requests together again. `find` gives the entry under a key."""

    def __init__(self, store: Store, find: Find) -> None:
        self._store = store
        self._find = find
        self._known: dict[str, SentRequest] = {}
        self._memories: dict[tuple[str, str], Sequence[Message]] = {}

    async def read(self, key: str, path: str) -> SentRequest | None:
        """Return the request under a key, as made by the call with this path."""
        # A loop, because a chain is as long as its conversation.
        chain: list[tuple[str, Entry]] = []
        earlier: str | None = key
        while earlier is not None and earlier not in self._known:
            if (entry := await self._find(earlier)) is None:
                break
            chain.append((earlier, entry))
            earlier = entry["previous"]
        for each, entry in reversed(chain):
            previous = self._known.get(entry["previous"], _NO_REQUEST)
            self._known[each] = await self._joined(previous, entry)
        return self._known[key]._replace(path=path) if key in self._known else None

    async def _joined(self, previous: SentRequest, entry: Entry) -> SentRequest:
        setup: dict[str, Any] = {name: entry[name] for name in _SETUP if name in entry}
        if "tools" in setup:
            setup["tools"] = tuple(ToolSpec(**tool) for tool in setup["tools"])
        earlier = await self._remembered(entry) if "start" in entry else previous.messages
        kept = tuple(earlier[: entry["kept"]])
        if missing := entry["kept"] - len(kept):
            kept += (Message.notice("(This message has since been deleted.)"),) * missing
        messages = kept + tuple(map(message_from_json, entry["messages"]))
        return previous._replace(at=entry["at"], messages=messages, **setup)

    async def _remembered(self, entry: Entry) -> Sequence[Message]:
        key = (entry["start"], entry["agent"])
        if key not in self._memories:
            start = await self._find(entry["start"]) or {}
            if "position" in start:
                contents = await StoredLog(self._store, entry["memory"]).as_of(start["position"])
                self._memories[key] = contents.messages(entry["agent"])
            else:
                copies = conversations_from_json(start.get("conversations", {}))
                self._memories[key] = copies.get(entry["agent"], ())
        return self._memories[key]
