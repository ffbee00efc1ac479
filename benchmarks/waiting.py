"""What a service pays for runs that only wait, and for a long history of spending."""

import asyncio
import sqlite3
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

from loopwright import Budget, Result, Usage, as_agent, sleep, supervise
from loopwright.stores import SQLiteStore

from .bars import Bar, ratio

SLEEPERS = 10_000
WATCHED = 5.0  # seconds
RUNS = 1_000, 100_000
SAMPLES = 200


@as_agent
async def nap(days: int) -> None:
    await sleep(days * 86_400)


@as_agent
async def spend(cents: int) -> Result[None]:
    return Result(None, usage=Usage(requests=1, cost=cents / 100))


async def sleeping(path: Path, count: int, seconds: float) -> tuple[int, float]:
    """Put runs to sleep, and return the tasks and the percentage of a core that they then take."""
    async with SQLiteStore(path) as store:
        await asyncio.gather(*(nap.submit(30, store=store) for _ in range(count)))
        tasks = len(asyncio.all_tasks())
        supervisor = asyncio.create_task(supervise([nap], store=store))
        while await store.runs(status="pending", limit=1) or await store.runs(status="running"):
            await asyncio.sleep(0.2)
        if len(await store.runs(status="paused")) != count:
            raise AssertionError("not every run is asleep")
        await asyncio.sleep(0.2)
        began = time.process_time()
        await asyncio.sleep(seconds)
        share = (time.process_time() - began) / seconds
        held = len(asyncio.all_tasks()) - tasks - 1  # beside the supervisor's own
        supervisor.cancel()
        with suppress(asyncio.CancelledError):
            await supervisor
    return held, 100 * share


async def fill(path: Path, count: int) -> None:
    """Make a store with so many runs and accounts. Ten of the runs have really run."""
    async with SQLiteStore(path) as store:
        for _ in range(10):
            await spend.call(1, store=store, budget=Budget(usd=1, account="acme"))
    with closing(sqlite3.connect(path)) as db, db:
        others = [(f"other {number}",) for number in range(10, count)]
        db.executemany(
            "INSERT INTO loopwright_runs (id, flow, status, created, updated, claimed, indexed) "
            "VALUES (?, 'spend', 'finished', 1, 1, 1, 1)",
            others,
        )
        db.executemany("INSERT INTO loopwright_accounts VALUES (?, '', '{}')", others)


async def spending(folder: Path, counts: Sequence[int]) -> list[float]:
    """Return the CPU seconds of a look at one account, in a store of each size.

    The stores take turns, since a machine's speed can halve from one second to the next.
    """
    samples: dict[SQLiteStore, list[float]] = {}
    async with AsyncExitStack() as stack:
        for count in counts:
            await fill(path := folder / f"spending {count}.db", count)
            samples[await stack.enter_async_context(SQLiteStore(path))] = []
        for _ in range(SAMPLES):
            for store, own in samples.items():
                began = time.process_time()
                spent = await store.spending("acme")
                own.append(time.process_time() - began)
                if spent.cost != 0.1:
                    raise AssertionError(f"the account has spent {spent}")
    return [min(own) for own in samples.values()]


def measure(scratch: str) -> list[Bar]:
    tasks, percent = asyncio.run(sleeping(Path(scratch, "sleeping.db"), SLEEPERS, WATCHED))
    few, many = (seconds * 1e6 for seconds in asyncio.run(spending(Path(scratch), RUNS)))
    return [
        Bar(f"{SLEEPERS:,} sleeping runs: tasks", tasks, 0, ""),
        Bar("their supervisor's share of a core", percent, 1, "%"),
        ratio(f"`spending` among {RUNS[1]:,} runs, against {RUNS[0]:,}", many, few, "µs", 1.5),
    ]
