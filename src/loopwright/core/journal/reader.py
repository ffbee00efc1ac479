"""Finding entries by key, in memory that does not grow with the journal."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from ..runtime.semaphore import Semaphore
from .format.entries import Entry, load
from .store import Row, Store

_PAGE = 500
_WINDOW = 4000
_CREDIT_PER_HIT = 2  # rows
_WORTH_A_QUERY = 16  # rows
_FILTER_BITS = 1 << 24
IN_STORE: Entry = {}  # stands for an entry that only a query could find
_UNFINISHED = ('{"state":"begun"', '{"state":"open"')


class Range(NamedTuple):
    """The entries of a run whose positions are above `after`, up to and including `through`."""

    after: int
    through: int


class Reader:
    """Keeps a window of entries. A replay mostly asks for them in the order they were written.

    Parallel work may have finished in any order, and reading a page ahead at every miss would
    then take quadratic time. So each hit earns the right to read a few rows ahead.
    """

    def __init__(self, store: Store, run_id: str) -> None:
        self._store = store
        self._run_id = run_id
        self._window: dict[str, str] = {}
        self._beyond: bytearray | None = None  # a Bloom filter, so a new key costs no query
        self._loading = Semaphore(1)
        self._latest: dict[str, str] = {}  # the last child or effect of each unfinished call
        self._unreached: set[str] = set()  # those of them that nobody has asked for yet
        self._last_child: dict[str, str] = {}  # of each unfinished call
        self._credit = _PAGE  # how many rows may be read ahead
        self._misses_some = False  # whether entries that the scan skipped are wanted after all

    async def scan(self, visit: Callable[[list[Row]], None], skip: Sequence[Range] = ()) -> None:
        """Go through the journal once, noting what it holds, and show `visit` each page."""

        def take(rows: list[Row]) -> None:
            if len(self._window) < _WINDOW:
                self._window |= {key: body for _, key, body in rows}
            else:
                self._beyond = self._beyond or self._filter_of(self._window)
                for row in rows:
                    _add(self._beyond, row.key)
            for _, key, body in rows:
                if self._latest and (owner := _owner(key)) in self._latest and "#" not in key:
                    self._latest[owner] = key
                    if key[len(owner)] == "/" and "." in key[len(owner) :]:
                        self._last_child[owner] = key[len(owner) + 1 :]
                if body.startswith(_UNFINISHED):
                    self._latest[key] = ""
            visit(rows)

        await each_page(self._store, self._run_id, take, skip=skip)
        self._unreached = set(self._latest.values()) - {""}

    def unreached_of(self, key: str) -> str | None:
        """Return the last key beneath this unfinished call, if the replay has yet to come to it."""
        latest = self._latest.get(key)
        return latest if latest in self._unreached else None

    def last_child_of(self, key: str) -> str:
        """Return the segment of the last child to which this unfinished call gave a place."""
        return self._last_child.get(key, "")

    def find_skipped_too(self) -> None:
        """From now on, ask the store for any entry that is not at hand."""
        self._misses_some = True

    async def find(self, key: str) -> Entry | None:
        """Return the entry that was under `key`. Each key is asked for once."""
        if (entry := self.find_at_hand(key)) is not IN_STORE:
            return entry
        async with self._loading:
            body = await self._load(key)
        return None if body is None else load(self._run_id, key, body)

    def find_at_hand(self, key: str) -> Entry | None:
        """Like `find`, but return `IN_STORE` if only a query could tell."""
        self._unreached.discard(key)
        if (body := self._window.pop(key, None)) is not None:
            self._credit += _CREDIT_PER_HIT
            return load(self._run_id, key, body)
        if self._beyond is None and not self._misses_some:  # as in every new run
            return None
        return IN_STORE if self._may_be_in_store(key) else None

    async def look(self, key: str) -> str | None:
        """Return the text of an entry, and leave it for `find`."""
        body = self._window.get(key)
        if body is None and self._may_be_in_store(key):
            async with self._loading:
                if (body := await self._load(key)) is not None:
                    self._window[key] = body
        return body

    async def wait_for_queries(self) -> None:
        """Wait until all who are in line for the store have been served."""
        async with self._loading:
            pass

    def _may_be_in_store(self, key: str) -> bool:
        if self._beyond and all(self._beyond[b >> 3] >> (b & 7) & 1 for b in _bits(key)):
            return True
        return self._misses_some

    async def _load(self, key: str) -> str | None:
        if (body := self._window.pop(key, None)) is not None:  # read ahead while this waited
            self._credit += _CREDIT_PER_HIT
            return body
        found = await self._store.find(self._run_id, key)
        if found is None:
            return None
        self._credit += 1  # so that a streak of hits can begin again
        if self._credit < _WORTH_A_QUERY:
            return found.body
        ahead = min(self._credit, _PAGE)
        self._credit = min(self._credit - ahead, _WINDOW)
        for row in await self._store.read(self._run_id, after=found.position, limit=ahead):
            self._window[row.key] = row.body
        for oldest in list(islice(self._window, max(len(self._window) - _WINDOW, 0))):
            del self._window[oldest]
        return found.body

    @staticmethod
    def _filter_of(keys: Iterable[str]) -> bytearray:
        bits = bytearray(_FILTER_BITS // 8)
        for key in keys:
            _add(bits, key)
        return bits


def _add(bits: bytearray, key: str) -> None:
    for bit in _bits(key):
        bits[bit >> 3] |= 1 << (bit & 7)


def _bits(key: str) -> tuple[int, int]:
    hashed = hash(key)
    return hashed % _FILTER_BITS, (hashed >> 24) % _FILTER_BITS


def _owner(key: str) -> str:
    """Return the key of the call whose child or effect has this one."""
    return key[: max(key.rfind("/"), key.rfind(":"), 0)]


async def all_rows(store: Store, run_id: str) -> list[Row]:
    rows: list[Row] = []
    await each_page(store, run_id, rows.extend)
    return rows


async def each_entry(store: Store, run_id: str, visit: Callable[[str, str], None]) -> None:
    """Give `visit` every key and body of a run, in order, reading a page at a time."""

    def take(rows: list[Row]) -> None:
        for _, key, body in rows:
            visit(key, body)

    await each_page(store, run_id, take)


async def each_page(
    store: Store,
    run_id: str,
    visit: Callable[[list[Row]], None],
    *,
    after: int = 0,
    skip: Sequence[Range] = (),
) -> None:
    """Give `visit` a run's rows in order, without those in `skip`, which is in order too."""
    for gap in (*skip, Range(sys.maxsize, sys.maxsize)):
        # Little may lie before a gap, and what is read beyond its start is wasted.
        limit = _PAGE if gap.after == sys.maxsize else _WORTH_A_QUERY
        while after < gap.after:
            rows = await store.read(run_id, after=after, limit=limit)
            if rows and rows[-1].position > gap.after:
                visit([row for row in rows if row.position <= gap.after])
                break
            visit(rows)
            if len(rows) < limit:
                return
            after = rows[-1].position
            limit = min(limit * 4, _PAGE)
        after = max(after, gap.through)
