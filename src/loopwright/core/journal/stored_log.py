"""A memory's log as rows in a store, so that a turn reads and writes only what is new.

The rows are JSON, and are applied in order. Each has a `kind`:

    entry          adds `message` to the conversation of `agent`, with `id`, `at` and perhaps
                   `run_id`, `writer` and `check` (its hash). With `only` set to `model`, it is not
                   in the transcript; 0.2.0's `transcript` is ignored
    file           holds a `url` of 200 characters or more, which messages give as {"file": id}
    selection      makes the conversation of `agent` just the entries with these `ids`
    removal        says that the rows of these `ids`, which `writer` had added, have been deleted
    receipt        has the `marks` of a `writer` that has finished, and its `edition` and
                   `compacted`, as `ended` does in `layers/memory/saved.py`
    old receipts   has the first release's `receipts`
    cut            does nothing: it is the row that a `clear` or a `rewind` writes
"""

from __future__ import annotations

import json
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

import anyio

from ..layers.memory.log import (
    Change,
    Contents,
    Filter,
    LegacyReceipts,
    Log,
    LogEntry,
    Plan,
    Receipt,
    Removal,
    Selection,
    new_id,
    without_agents,
)
from ..layers.memory.saved import changes_from_json, marks_from_json
from ..runtime.semaphore import Semaphore
from ..runtime.tasks import Future, Task, uninterrupted
from ..values.errors import ConfigError, StoreError
from ..values.messages import message_from_json, message_to_json
from ..values.snapshot import fingerprint
from .store import Lease, LogPage, MemoryLock, Store

LogRow = dict[str, Any]

_SHORTEST_FILE = 200  # characters of a URL that is worth a row of its own
_LONGEST_POLL = 0.2  # seconds between two tries for a lock
_UNLOCK_SECONDS = 0.25  # to wait for a locked store, which then unlocks in the background
_dump = json.JSONEncoder(separators=(",", ":")).encode


class StoredLog(Log):
    """A log that other processes may write to as well. Only its `contents` are held here.

    A write succeeds only if the log is still as this process last read it, and is otherwise
    planned again. So nothing is lost even by callers that go without the lock.
    """

    def __init__(self, store: Store, memory_id: str) -> None:
        super().__init__()
        self.rank = (memory_id, 0)  # which all processes agree on
        self.is_loaded = False
        self._store = store
        self._id = memory_id
        self._reader = _Reader(store, memory_id)
        self._cleared: list[str | None] = []  # not yet saved, since `clear` cannot wait
        self._may_be_behind = False
        self._access = Semaphore(1)  # to the reader
        self._held: _HeldLock | None = None

    @property
    def position(self) -> int:
        """The last row that `contents` reflects."""
        return self._reader.position

    @property
    def size(self) -> int:
        """The characters in the rows that have been read."""
        return self._reader.size

    async def lock(self, *, wait: bool) -> bool:
        if not await super().lock(wait=wait):  # so that only one caller here polls the store
            return False
        self._held = None
        try:
            self._held = await _HeldLock.acquire(self._store.memory_lock(self._id), wait=wait)
        finally:
            if self._held is None:
                self._lock.release()
        return self._held is not None

    def unlock(self) -> Future[None]:
        assert self._held is not None
        releasing = self._held.release()
        releasing.then(self._lock.release)
        return releasing

    async def load(self) -> None:
        async with self._access:
            await self._refresh()

    async def save(self) -> None:
        async with self._access:
            await self._save()

    async def as_of(self, position: int) -> Contents:
        """Return the contents as they were at a position, without what has been forgotten since."""
        if position == self.position:
            return self.contents
        _, changes = await self._read_all()
        return Contents(change for at, change in changes.items() if at <= position)

    async def append(self, plan: Plan, lease: Lease | None = None) -> None:
        """With a `lease`, raises `OwnershipError` if that run has been taken over or deleted."""
        async with self._access:
            while True:
                await self._save()
                if self._may_be_behind:
                    await self._refresh()
                changes = plan(self.contents)
                self._may_be_behind = True  # a write that is cancelled may still take place
                if not changes or await self._try_to_append(changes, lease):
                    self._may_be_behind = False
                    return

    async def forget(self, keep: Filter) -> None:
        async with self._access:
            await self._refresh()
            await self._save()
            await self._forget(keep)

    def clear(self, agent: str | None) -> None:
        self.contents.clear(agent)
        self._cleared.append(agent)

    async def _refresh(self) -> None:
        """Read the rows that are new, or all of them if the log has been rewritten."""
        try:
            if not self.position:  # the contents are empty, or are those of a whole text
                raise _Rewritten
            await self._reader.read(lambda _, change: self.contents.apply(change))
        except _Rewritten:
            self._reader, changes = await self._read_all()
            self.contents = Contents(changes.values())
        for agent in self._cleared:
            self.contents.clear(agent)
        self.is_loaded = True
        self._may_be_behind = False

    async def _read_all(self) -> tuple[_Reader, dict[int, Change]]:
        """Return a new reader, and the changes that it read, by position."""
        while True:
            reader = _Reader(self._store, self._id)
            changes: dict[int, Change] = {}
            with suppress(_Rewritten):
                await reader.read(changes.__setitem__)
                if reader.head.text is not None:
                    whole = _changes_in_text(self._id, reader.head.text)
                    changes = dict(enumerate(whole, -len(whole)))  # before any row
                return reader, changes

    async def _save(self) -> None:
        """Save any clears, and turn a memory that is one whole text, as in format 1, into rows."""
        while self._cleared or self._reader.head.text is not None:
            await self._refresh()
            if (text := self._reader.head.text) is not None:
                rows = list(_to_rows(_changes_in_text(self._id, text), ())) or [{"kind": "cut"}]
                await self._try_to_write(rows, [], new_id(), None)
            elif cleared := list(self._cleared):
                await self._forget(partial(without_agents, cleared))
                for agent in set(cleared):
                    await self._store.clear_copies(self._id, agent)
                del self._cleared[: len(cleared)]

    async def _try_to_append(self, changes: Sequence[Change], lease: Lease | None) -> bool:
        reader = self._reader
        removed = [each for change in changes if isinstance(change, Removal) for each in change.ids]
        remove = [reader.entries[each] for each in removed if each in reader.entries]
        rows = list(_to_rows(changes, reader.files))
        if not await self._try_to_write(rows, remove, reader.head.generation or new_id(), lease):
            return False
        for change in changes:
            self.contents.apply(change)
        self.is_loaded = True  # the write would have failed if there were rows left to read
        return True

    async def _try_to_write(
        self, rows: list[LogRow], remove: list[int], generation: str, lease: Lease | None
    ) -> bool:
        reader = self._reader
        if reader.head.text is None and reader.position != reader.head.revision:
            return False  # a read was cancelled half way
        bodies = list(map(_dump, rows))
        is_written = await self._store.write_log(
            self._id, reader.head, bodies, remove=remove, generation=generation, lease=lease
        )
        if is_written:
            reader.skip(rows, sum(map(len, bodies)), generation)
        return is_written

    async def _forget(self, keep: Filter) -> None:
        """Delete the rows of the changes that are not to stay, and files that nothing needs."""
        while True:
            reader, changes = await self._read_all()
            kept = set(map(id, keep(list(changes.values()))))
            gone = [at for at, change in changes.items() if id(change) not in kept]
            needed = {name for at, name in reader.file_uses if id(changes[at]) in kept}
            gone += [at for name, at in reader.files.items() if name not in needed]
            if not gone:
                break
            # A new generation makes every process read the log again.
            rows = [_dump({"kind": "cut"})]
            if await self._store.write_log(
                self._id, reader.head, rows, remove=gone + reader.cuts, generation=new_id()
            ):
                break
        await self._refresh()


def _changes_in_text(memory_id: str, text: str) -> list[Change]:
    try:
        return changes_from_json(text, strict=False)
    except ConfigError as error:
        raise StoreError(f"The stored memory {memory_id!r} cannot be read. {error}") from None


def _to_rows(changes: Iterable[Change], stored_files: Container[str]) -> Iterator[LogRow]:
    """Yield the rows for these changes, each after a row for any new picture or file in it."""
    new_files: set[str] = set()
    for row in map(_to_row, changes):
        for holder, key in _urls(row):
            if len(url := holder[key]) >= _SHORTEST_FILE:
                name = fingerprint(url)
                holder[key] = {"file": name}
                if name not in stored_files and name not in new_files:
                    new_files.add(name)
                    yield {"kind": "file", "id": name, "url": url}
        yield row


def _to_row(change: Change) -> LogRow:
    match change:
        case LogEntry(entry_id, at, agent, message, run_id, is_hidden, writer, digest):
            row = {"kind": "entry", "id": entry_id, "at": at, "agent": agent}
            only = "model" if is_hidden else ""
            optional = {"run_id": run_id, "only": only, "writer": writer, "check": digest}
            given = {name: value for name, value in optional.items() if value}
            return {**row, "message": message_to_json(message), **given}
        case Removal(agent, writer, ids):
            return {"kind": "removal", "agent": agent, "writer": writer, "ids": ids}
        case Selection(agent, ids):
            return {"kind": "selection", "agent": agent, "ids": ids}
        case Receipt(writer, marks, outcome, compacted):
            fields = {"writer": writer, "marks": marks, "edition": outcome, "compacted": compacted}
            return {"kind": "receipt", **fields}
        case LegacyReceipts(receipts):
            return {"kind": "old receipts", "receipts": receipts}


def _from_row(row: LogRow) -> Change | None:
    match row["kind"]:
        case "entry":
            message = message_from_json(row["message"])
            entry = row["id"], row["at"], row["agent"], message, row.get("run_id")
            is_hidden = row.get("only") == "model"
            return LogEntry(*entry, is_hidden, row.get("writer", ""), row.get("check", ""))
        case "removal":
            return Removal(row["agent"], row["writer"], row["ids"])
        case "selection":
            return Selection(row["agent"], row["ids"])
        case "receipt":
            marks = marks_from_json(row["marks"])
            return Receipt(row["writer"], marks, row["edition"], row["compacted"])
        case "old receipts":
            return LegacyReceipts(row["receipts"])
    return None


def _urls(row: LogRow) -> list[tuple[Any, Any]]:
    """Return where a row's message has the URL of a picture or a file, as (container, key)."""
    message = row.get("message", {})
    images = message.get("images", [])
    files = message.get("files", [])
    return [(images, index) for index in range(len(images))] + [(file, "url") for file in files]


class _Rewritten(Exception):
    """The log got a new generation while it was being read."""


class _Reader:
    """Reads one generation of a log, from where it left off."""

    def __init__(self, store: Store, memory_id: str) -> None:
        self.head = LogPage("", 0, None, [])  # as of the latest page, without its rows
        self.position = 0
        self.size = 0
        # The positions of rows, for deleting them.
        self.entries: dict[str, int] = {}
        self.files: dict[str, int] = {}
        self.cuts: list[int] = []
        self.file_uses: list[tuple[int, str]] = []
        self._store = store
        self._memory_id = memory_id

    async def read(self, visit: Callable[[int, Change], object]) -> None:
        """Give `visit` each change that has not been read, after its position."""
        urls: dict[str, str] = {}  # by name, so that messages share one copy of a file
        while rows := await self._next_page():
            for position, row in rows:
                try:
                    change = await self._decode(position, row, urls)
                except (ValueError, TypeError, LookupError):
                    raise self._damaged() from None
                if change is not None:
                    visit(position, change)
                self._pass(position, row)
            if self.position >= self.head.revision:
                return

    def skip(self, rows: Sequence[LogRow], size: int, generation: str) -> None:
        """Go past rows that this process has just written."""
        for position, row in enumerate(rows, self.head.revision + 1):
            self._pass(position, row)
        self.head = LogPage(generation, self.position, None, [])
        self.size += size

    def _pass(self, position: int, row: LogRow) -> None:
        self.position = position
        if row["kind"] == "entry":
            self.entries[row["id"]] = position
        elif row["kind"] == "file":
            self.files[row["id"]] = position
        elif row["kind"] == "cut":
            self.cuts.append(position)

    async def _next_page(self) -> list[tuple[int, LogRow]]:
        page = await self._store.read_log(self._memory_id, after=self.position)
        is_same = page.generation == self.head.generation and page.revision >= self.position
        if self.position and not is_same:
            raise _Rewritten
        self.head = page._replace(rows=[])
        self.size += sum(len(body) for _, body in page.rows)
        return [(position, self._parse(body)) for position, body in page.rows]

    async def _decode(self, position: int, row: LogRow, urls: dict[str, str]) -> Change | None:
        if row["kind"] == "file":
            urls[row["id"]] = row["url"]
        for holder, key in _urls(row):
            if isinstance(holder[key], dict):
                name = holder[key]["file"]
                if name not in urls:
                    urls[name] = await self._read_file(name)
                holder[key] = urls[name]
                self.file_uses.append((position, name))
        return _from_row(row)

    async def _read_file(self, name: str) -> str:
        page = await self._store.read_log(self._memory_id, after=self.files[name] - 1, limit=1)
        if page.generation != self.head.generation:
            raise _Rewritten
        url: str = self._parse(page.rows[0][1])["url"]
        return url

    def _parse(self, body: str) -> LogRow:
        with suppress(ValueError):
            if isinstance(row := json.loads(body), dict) and "kind" in row:
                return row
        raise self._damaged()

    def _damaged(self) -> StoreError:
        return StoreError(
            f"The memory {self._memory_id!r} is damaged. Restore the store from a backup."
        )


class _HeldLock:
    """A memory's lock in the store, and the task that renews it until `release`."""

    def __init__(self, lock: MemoryLock) -> None:
        self._lock = lock
        self._holding = anyio.CancelScope()
        self._task = Task(self._hold, Context())

    @staticmethod
    async def acquire(lock: MemoryLock, *, wait: bool) -> _HeldLock | None:
        delay = 0.005
        try:
            while not (is_acquired := await lock.acquire()) and wait:
                delay = min(2 * delay, _LONGEST_POLL)
                await anyio.sleep(delay)
            if is_acquired:
                return _HeldLock(lock)
        except BaseException:  # the store may have granted it all the same
            await uninterrupted(lambda: _release(lock))
            raise
        await _release(lock)
        return None

    def release(self) -> Future[None]:
        """Start to give the lock up, and return what ends when that is done."""
        self._holding.cancel()
        return self._task

    async def _hold(self) -> None:
        try:
            with self._holding:
                while True:
                    await anyio.sleep(self._lock.seconds / 3)
                    with suppress(StoreError):  # a lock that lapses loses nothing
                        await self._lock.acquire()
        finally:
            await _release(self._lock)


async def _release(lock: MemoryLock) -> None:
    with anyio.move_on_after(_UNLOCK_SECONDS, shield=True), suppress(StoreError):
        await lock.release()
