"""The floor: the same work with no library."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import closing

from ..work import TEXT, Flow, Work


async def bare(w: Work, synchronous: str = "FULL") -> AsyncIterator[Flow]:
    async def run() -> int:
        n = 0
        for _ in range(w.rounds):
            for _name in w.names:
                n = await w.step(n)
        return n

    async def run_durably() -> int:  # one appended row per step, committed on the event loop
        n = 0
        while n < w.steps:
            n = await w.step(n)
            db.execute("INSERT INTO log VALUES (?, ?)", (n, TEXT))
        return n

    async def saved() -> list[str]:
        return [text for (text,) in db.execute("SELECT text FROM log")]

    if not w.db:
        yield run, None
        return
    with closing(sqlite3.connect(w.db, isolation_level=None)) as db:
        db.executescript(
            f"PRAGMA journal_mode=WAL; PRAGMA synchronous={synchronous};"
            "CREATE TABLE log (n INTEGER PRIMARY KEY, text TEXT)"
        )
        yield run_durably, saved


async def bare_checkpoint(w: Work) -> AsyncIterator[Flow]:
    import anyio.lowlevel

    async def run() -> int:
        n = 0
        for _ in range(w.rounds):
            await anyio.lowlevel.checkpoint()
            for _name in w.names:
                n = await w.step(n)
        return n

    yield run, None
