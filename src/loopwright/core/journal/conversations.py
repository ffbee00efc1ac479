"""A stored run's part in using a memory: where it started from, and whether it may still write."""

from __future__ import annotations

from ..kernel.call import Call
from ..layers.memory.legacy import referenced
from ..layers.memory.log import Contents, LogEntry, Messages, Plan, new_id
from ..layers.memory.memory import NO_MEMORY, Memory, log_of
from ..layers.memory.saved import conversations_from_json, conversations_to_json
from ..layers.memory.session import Session, View, conversations_of
from ..layers.memory.writer import Author
from ..values.errors import ConfigError, OwnershipError
from ..values.snapshot import fingerprint
from .format.entries import Entry
from .journal import OWN_MEMORY, Journal
from .record import CallRecord, record_of
from .stored_memory import StoredMemory, address_of, find_memory, stored_memory


def memory_of_run(
    call: Call, journal: Journal, header: Entry, given: Memory | None
) -> Memory | None:
    """Return the memory that a run goes on with, and note a new run's in its header.

    A resume with another memory would mix two conversations, and one with none would lose turns.
    """
    if given is not None and given is not NO_MEMORY:
        if "forked_from" in header and "memory" not in header:
            raise journal.replay_error(call, "it is a fork of a run that had no memory")
        _note_memory(call, journal, header, given)
        return given
    if "memory" not in header:
        return given
    if header["memory"] is not None:
        return stored_memory(journal.store, header["memory"])
    if journal.may_do_work(call):
        _refuse_missing_memory(journal.run_id, header)
    return Memory()  # a mere replay needs only the journal's copy


def _note_memory(call: Call, journal: Journal, header: Entry, memory: Memory) -> None:
    memory_id = memory.id if isinstance(memory, StoredMemory) else None
    if "memory" in header:
        if (header["memory"] or header.get("memory_elsewhere")) != memory_id:
            raise journal.replay_error(call, "the run began with another memory")
    elif not isinstance(memory, StoredMemory):
        header |= {"memory": None, "memory_in_process": True}
    elif memory.is_in(journal.store):
        header["memory"] = memory_id
    else:
        header |= {"memory": None, "memory_elsewhere": memory_id}


def _refuse_missing_memory(run_id: str, header: Entry) -> None:
    if "memory_elsewhere" in header:
        raise ConfigError(
            f"Run {run_id!r} began with a memory of another store, which its new turns would not "
            f"reach. Pass memory=that_store.memory({header['memory_elsewhere']!r}) to the resume."
        )
    if "memory_in_process" in header:
        raise ConfigError(
            f"Run {run_id!r} began with a Memory(), which its new turns would not reach. Pass it "
            "as memory= to the resume too or, if it is gone, pass memory=Memory()."
        )


class RecordedMemories:
    """The memory layer's `RunMemories`, on one run's journal."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        # A fork reads memories, but what it says stays in copies of its own.
        self._is_fork = "forked_from" in journal.header
        self._copies: dict[Memory, Contents] = {}
        self.starts: dict[tuple[Memory, str | None], str] = {}

    async def starting_from(
        self, call: Call, memory: Memory, name: str | None, view: View, key: str | None
    ) -> dict[str, Messages]:
        """Return the view of the memory as it was when the run first came here.

        A chat makes a run of each turn, and each would keep a copy of all the turns before it. So
        a run only notes its position in a log that its own store holds.
        """
        journal = self._journal
        record = record_of(call)
        assert record is not None
        key = self.starts[memory, name] = key or record.effect_key("memory")
        found = await self._recorded(record, key, memory, view)
        if name is not None and not (self._is_fork or record.has_ended):
            await self._note_if_it_may_lose(call, memory)
        journal.requests.note_memory(key, getattr(memory, "id", None), found)
        if self._is_fork:
            self._copy(memory, found)
        return found

    async def _note_if_it_may_lose(self, call: Call, memory: Memory) -> None:
        """Name an agent's own memory before an attempt or a branch writes to it."""
        if all(isinstance(fork, Session) for fork in conversations_of(call).chain()):
            return
        address = address_of(memory)
        key = OWN_MEMORY + fingerprint(address)[:16]
        if key not in self._journal.own_memories:
            await self._journal.write(key, {"address": address})

    async def _recorded(
        self, record: CallRecord, key: str, memory: Memory, view: View
    ) -> dict[str, Messages]:
        journal = self._journal
        entry = await journal.find(key)
        if entry and "position" in entry and isinstance(memory, StoredMemory):
            return view(await memory.log.as_of(entry["position"]))
        now = view(self._as_forked(memory) if self._is_fork else log_of(memory).contents)
        if entry and "conversations" in entry:
            return conversations_from_json(entry["conversations"]) | referenced(entry, now)
        if entry is None:
            is_here = isinstance(memory, StoredMemory) and memory.is_in(journal.store)
            if isinstance(memory, StoredMemory) and is_here and not self._is_fork:
                entry = {"state": "done", "position": memory.log.position}
            else:
                entry = {"state": "done", "conversations": conversations_to_json(now)}
            record.announce()
            journal.note(key, entry)  # stored no later than the first effect that rests on it
        return now

    def _copy(self, memory: Memory, conversations: dict[str, Messages]) -> None:
        copy = self._copies.setdefault(memory, Contents())
        for name in conversations.keys() - copy.conversations.keys():
            for message in conversations[name]:
                copy.apply(LogEntry(new_id(), None, name, message))

    def _as_forked(self, memory: Memory) -> Contents:
        """Return the fork's own conversations, and the others as they were at its point."""
        header = self._journal.header
        original = header["forked_from"]["run_id"]
        point = header["forked_at"]
        own = self._copies.get(memory, Contents()).conversations
        entries = []
        for found in (log_of(memory).contents.conversations | own).values():
            for each in found:
                if each.agent in own or (each.run_id != original and (each.at or 0) < point):
                    entries.append(each)
        return Contents(entries)

    def used_earlier(self) -> list[Memory]:
        journal = self._journal
        if journal.is_mere_replay:
            return []
        found = (find_memory(each, journal.store) for each in journal.own_memories.values())
        return [memory for memory in found if memory is not None]

    def author(self, call: Call) -> Author:
        assert call.recorder is not None
        journal = self._journal
        writer = f"{journal.nonce} {call.recorder.key}"
        revision = journal.header.get("revision", 0)
        return Author(writer, revision, journal.run_id, journal.redactions.hide_in_message)

    async def append(self, memory: Memory, plan: Plan) -> None:
        """Write to the memory, unless this process has lost the run.

        A worker that was frozen and replaced does not know it yet, and its write would undo its
        successor's or bring back an erased user. So the store checks, as part of the write.
        """
        journal = self._journal
        if journal.fault is not None:
            return
        if self._is_fork:
            copy = self._copies.setdefault(memory, Contents())
            for change in plan(copy):
                copy.apply(change)
            return
        try:
            if not isinstance(memory, StoredMemory):
                await log_of(memory).append(plan)
            elif memory.is_in(journal.store):
                await memory.log.append(plan, journal.lease)
            else:  # no transaction spans two stores, so ask just before
                await journal.store.append(journal.lease, [])
                await memory.log.append(plan)
        except OwnershipError as error:  # raised at the run's next step, and hides no cancellation
            journal.broken = journal.broken or error
