"""A memory that is kept in a store."""

from __future__ import annotations

import os
from collections import OrderedDict
from threading import Lock
from weakref import WeakKeyDictionary, WeakValueDictionary

from ..layers.memory.memory import Memory
from ..values.errors import ConfigError
from .store import Store, checked_store
from .stored_log import StoredLog

MOST_KEPT = 256  # memories that stay loaded although nobody refers to them
MOST_CHARACTERS = 64_000_000  # in all of them but the latest


class StoredMemory(Memory):
    """A memory kept in a store. Other processes may write to it too."""

    def __init__(self, store: Store, memory_id: str) -> None:
        self.store = checked_store(store)
        self.id = memory_id
        self.log = self._log = StoredLog(store, memory_id)

    def is_in(self, store: Store) -> bool:
        """Say whether it is kept in this store, which may have been opened more than once."""
        return self.store.identity == store.identity


class _Memories:
    """One object for each stored memory, so that its calls share one lock.

    The latest stay loaded, because a server asks for `store.memory(id)` anew in each request, and
    would otherwise read the whole conversation each time.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = Lock()
        self._in_use: WeakValueDictionary[tuple[int, str], StoredMemory] = WeakValueDictionary()
        self._latest: OrderedDict[StoredMemory, None] = OrderedDict()

    def get(self, store: Store, memory_id: str) -> StoredMemory:
        with self._lock:
            if (memory := self._in_use.get((id(store), memory_id))) is None:
                memory = self._in_use[id(store), memory_id] = StoredMemory(store, memory_id)
            self._keep(memory)
            return memory

    def find(self, identity: str, memory_id: str) -> StoredMemory | None:
        with self._lock:
            named = [each for each in self._in_use.values() if each.id == memory_id]
        return next((each for each in reversed(named) if each.store.identity == identity), None)

    def unload(self, store: Store) -> None:
        with self._lock:
            for (owner, _), memory in list(self._in_use.items()):
                if owner == id(store):
                    self._latest.pop(memory, None)

    def _keep(self, memory: StoredMemory) -> None:
        latest = self._latest
        latest[memory] = None
        latest.move_to_end(memory)
        sizes = [each.log.size for each in latest]
        total = sum(sizes[:-1])
        for size in sizes[:-1]:
            if len(latest) <= MOST_KEPT and total <= MOST_CHARACTERS:
                return
            latest.popitem(last=False)
            total -= size


_tokens: WeakKeyDictionary[Memory, str] = WeakKeyDictionary()
_by_token: WeakValueDictionary[str, Memory] = WeakValueDictionary()
_memories = _Memories()
if hasattr(os, "register_at_fork"):  # a lock that the parent holds would never end in the child
    os.register_at_fork(after_in_child=_memories.reset)


def unload_memories(store: Store) -> None:
    """Let go of the conversations that were kept loaded for a store, which is being closed."""
    _memories.unload(store)


def address_of(memory: Memory) -> list[str]:
    """Return what a journal knows a memory by. A `Memory()` has only a token in this process."""
    if isinstance(memory, StoredMemory):
        return [memory.store.identity, memory.id]
    token = _tokens.setdefault(memory, os.urandom(16).hex())
    _by_token[token] = memory
    return ["", token]


def find_memory(address: list[str], at_hand: Store) -> Memory | None:
    """Return the very object that this process has of a memory, unless that is gone."""
    identity, name = address
    if not identity:
        return _by_token.get(name)
    memory = _memories.find(identity, name)
    if memory is None and at_hand.identity == identity:
        return stored_memory(at_hand, name)
    return memory


def stored_memory(store: Store, memory_id: str) -> Memory:
    """Return the memory with this id."""
    if not isinstance(memory_id, str) or not memory_id:
        raise ConfigError(f'A memory id must be some text, such as "user-7", not {memory_id!r}.')
    # A worker wraps its store anew for each run, and leaves the logs to the store inside.
    return _memories.get(getattr(store.write_log, "__self__", store), memory_id)
