"""User code that calls agents, and that a replay skips all the same.

A function that calls agents runs again round its recorded children. That will not do for a hook, a
`human=` or the function of a `choose`: a person would be asked twice, or a coin tossed anew. So
once such code has finished, its entry holds all else that its children have left behind: their
numbers, their usage and their turns.

An `at_most_once` step is skipped too, but as a whole call, whose children's numbers nothing else
uses. It needs only its turns, which memory's `SkippedTurns` gathers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

from ..kernel.call import Call, Callee
from ..kernel.effects import Work
from ..layers.memory.conversation import SkippedTurns, Turns, own_memory
from ..layers.memory.forks import (
    ConversationFork,
    ConversationKey,
    History,
    messages_added,
)
from ..layers.memory.log import Messages
from ..layers.memory.memory import Memory
from ..layers.memory.saved import conversations_from_json, conversations_to_json
from ..layers.memory.session import (
    CONVERSATIONS,
    RUN_MEMORIES,
    conversations_of,
    opener_of,
    outermost_session,
)
from ..values.messages import message_from_json, message_to_json
from ..values.usage import NOTHING_SPENT
from .context_hashes import context_from_json, context_to_json
from .format.entries import Entry, usage_of, usage_to_json
from .lines import LINE, Line
from .record import CallRecord
from .stored_memory import StoredMemory, address_of, find_memory

_RUNNING: ContextVar[SkippedCode | None] = ContextVar("loopwright.skipped", default=None)


class SkippedCode:
    """Runs such code once, and gathers what the children of its call leave."""

    def __init__(self, record: CallRecord, key: str) -> None:
        self._record = record
        self._key = key
        self._outer = _running_in(record)  # as when a step's hook fires inside a `choose`
        self._scope = record.call.scope
        self._segments: list[str] = []
        self._usage = NOTHING_SPENT
        self._said: list[Entry] = []
        self._at_work = 0

    async def run(self, work: Work, given: Any) -> Any:
        token = _RUNNING.set(self)
        # The tasks that it starts must not count among those of the code round it.
        line_token = LINE.set(Line(self._record.call, self._key.removeprefix(self._record.key)))
        try:
            return await work(given)
        finally:
            LINE.reset(line_token)
            _RUNNING.reset(token)
            if self._outer is not None and self._segments:
                self._outer._add(self.fields())

    @property
    def has_children(self) -> bool:
        return bool(self._segments)

    @property
    def has_left_work(self) -> bool:
        """Whether a child goes on in the background, which only the code could start again."""
        return self._at_work > 0

    def fields(self) -> Entry:
        """Return what `replay_skipped` needs."""
        fields = {"children": self._segments, "skipped": usage_to_json(self._usage)}
        return fields | ({"said": self._said} if self._said else {})

    def _add(self, fields: Entry) -> None:
        self._segments += fields["children"]
        self._usage += usage_of(fields, "skipped")
        self._said += fields.get("said", ())

    def _admit(self, child: Call, segment: str) -> None:
        self._segments.append(segment)
        self._at_work += 1
        fork = ConversationFork(conversations_of(child))  # which sets its turns apart
        CONVERSATIONS.set(child, fork)
        child.on_end += (partial(self._end, fork),)

    def _end(self, fork: ConversationFork, child: Call) -> None:
        self._at_work -= 1
        self._usage += child.result.usage
        outer = fork.parent
        assert outer is not None
        for key, history in fork.written.items():
            # With no memory, what such code says starts afresh and ends with its call.
            if isinstance(key[0], Memory):
                before = fork.base_of(key) or History(history.origin, history.origin)
                self._said.append(self._address(key) | _turns_to_json(history, before))
        CONVERSATIONS.set(child, outer)
        outer.absorb(fork)

    def _address(self, key: ConversationKey) -> Entry:
        """Return how `_find_memory` finds a conversation. It must never find someone else's."""
        memory, name = key
        assert isinstance(memory, Memory)
        call = self._record.call
        address: Entry = {"name": name}
        if (fork := self._scope.get(CONVERSATIONS)) is not None and memory is fork.home:
            return address
        memories = RUN_MEMORIES.of(call)
        assert memories is not None
        address["start"] = memories.starts.get((memory, name))
        if not isinstance(memory, StoredMemory) and memory is _memory_of_part(call, name):
            return address | {"part": True}  # which another process has made anew
        return address | {"memory": address_of(memory)}


def admit_if_skipped(parent: CallRecord, child: Call, segment: str) -> None:
    """Take note of a child that user code awaits, if that is code which a replay will skip."""
    if (code := _running_in(parent)) is not None:
        code._admit(child, segment)


def _running_in(record: CallRecord) -> SkippedCode | None:
    code = _RUNNING.get()
    return code if code is not None and code._record is record else None


async def replay_skipped(record: CallRecord, entry: Entry) -> None:
    """Leave a call as the children in this entry left it."""
    if (outer := _running_in(record)) is not None:
        outer._add(entry)
    record.count(usage_of(entry, "skipped"))
    record.call.unplanned += len(entry["children"])
    for segment in entry["children"]:
        record.keys.pass_over(segment)
        record.journal.find_at_hand(f"{record.key}/{segment}")  # the replay has now reached it
    for turns in entry.get("said", ()):
        if (memory := _find_memory(record, turns)) is not None:
            await _say_again(record.call, memory, turns)


def fields_of_turns(call: Call, turns: Mapping[str, Turns]) -> Entry:
    """Return the fields that hold an `at_most_once` step's turns. Format 2 has only `turns`."""
    messages = {name: each.messages for name, each in turns.items()}
    contexts = {
        name: context_to_json(each.context, call)
        for name, each in turns.items()
        if each.context is not None
    }
    anew = [name for name, each in turns.items() if each.is_anew]
    fields = {"turns": conversations_to_json(messages), "contexts": contexts, "anew": anew}
    return {name: value for name, value in fields.items() if value}


def replay_turns(call: Call, entry: Entry) -> None:
    """Leave the conversations as the `at_most_once` step of this entry left them."""
    hashes = entry.get("contexts", {})
    turns = {}
    for name, messages in conversations_from_json(entry["turns"]).items():
        context = context_from_json(hashes[name], call) if name in hashes else None
        turns[name] = Turns(messages, context, name in entry.get("anew", ()))
    SkippedTurns.replay(call, turns)


def _find_memory(record: CallRecord, address: Entry) -> Memory | None:
    """Return the memory, unless it lived only in a process that has ended."""
    if "memory" in address:
        return find_memory(address["memory"], record.journal.store)
    if "part" in address:
        return _memory_of_part(record.call, address["name"])
    home = conversations_of(record.call).home
    return home if isinstance(home, Memory) else None


def _memory_of_part(call: Call, name: str) -> Memory | None:
    """Return the own memory of the nearest agent of this name in the flows round a call."""
    seen: set[int] = set()

    def walk(agent: Callee) -> Iterator[Callee]:
        if id(agent) not in seen:
            seen.add(id(agent))
            yield agent
            for part in getattr(agent, "parts", ()):
                yield from walk(part)

    agents = (agent for each in call.lineage() for agent in walk(each.agent))
    return own_memory(next((agent for agent in agents if agent.name == name), None))


def _turns_to_json(history: History, before: History) -> dict[str, Any]:
    added = messages_added(before.added, history.added)
    fields = {"added": list(map(message_to_json, added))}
    if history.messages != before.messages + added:  # the agent has compacted them
        fields["messages"] = list(map(message_to_json, history.messages))
    return fields


async def _say_again(call: Call, memory: Memory, turns: Entry) -> None:
    fork = conversations_of(call)
    name = turns["name"]
    origin: Messages = ()
    if memory is not fork.home:
        session = opener_of(fork, memory) or outermost_session(fork)
        await session.open(memory, call)
        if fork.read((memory, name)) is None:
            found = await session.starting_from(call, memory, name, turns["start"])
            origin = found.get(name, ())
    before = fork.read((memory, name)) or History(origin, origin)
    added = tuple(map(message_from_json, turns["added"]))
    messages = before.messages + added
    if "messages" in turns:
        messages = tuple(map(message_from_json, turns["messages"]))
    fork.write((memory, name), History(before.origin, messages, before.added + added))
