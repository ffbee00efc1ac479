"""The CPU for the console's first page of a large store and of a long run, against small ones.

A small store or run is one that just fills a page. The long run is real. The large store is 100
real runs whose rows are copied, since calling a flow 100,000 times takes minutes.
"""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path
from statistics import median
from time import process_time

import httpx

from loopwright import CycleFlow, Verdict, as_agent, current_cycle
from loopwright.serve import console_app
from loopwright.stores import SQLiteStore

from .bars import Bar, ratio

FEW_RUNS, MANY_RUNS = 100, 100_000
FEW_CYCLES, MANY_CYCLES = 20, 50_000
SAMPLES = 15
LIMIT = 3


async def write(_: object) -> str:
    return f"This is draft {current_cycle().number} of a short text."


async def review(_: str) -> Verdict:
    return Verdict(False, "Try again.", current_cycle().number % 7)


async def fill_with_runs(path: Path, count: int) -> None:
    flow = as_agent(str.upper, name="shout", blocking=False)
    async with SQLiteStore(path) as store:
        for index in range(FEW_RUNS):
            await flow.call(f"message {index}", store=store, tags={"tenant": f"t{index % 2}"})
    # The changed columns of each table's copies. `shift` is a multiple of the number of real runs.
    tables = {
        "runs": {"number": "number + shift", "id": "id || shift"},
        "entries": {"position": "NULL", "run": "run + shift"},
        "tags": {"run": "run + shift"},
    }
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TEMP TABLE shifts (shift)")
        db.executemany("INSERT INTO shifts VALUES (?)", zip(range(FEW_RUNS, count, FEW_RUNS)))
        for name, changed in tables.items():
            columns = [row[1] for row in db.execute(f"PRAGMA table_info(loopwright_{name})")]
            values = ", ".join(changed.get(column, column) for column in columns)
            db.execute(
                f"INSERT INTO loopwright_{name} SELECT {values} FROM shifts, loopwright_{name}"
            )
        assert db.execute("SELECT count(*) FROM loopwright_runs").fetchone() == (count,)


async def fill_with_cycles(path: Path, count: int) -> None:
    async with SQLiteStore(path) as store:
        await CycleFlow([write], observer=review, cycles=count).call("go", store=store, run_id="a")


async def page_ms(path: Path, address: str, mark: str, expected: int) -> float:
    """Return the median CPU for a page, which must show `mark` so many times."""
    async with SQLiteStore(path) as store:
        transport = httpx.ASGITransport(console_app(store, identify=lambda _: "bench"))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            times = []
            for _ in range(SAMPLES):
                began = process_time()
                page = await client.get(address)
                times.append((process_time() - began) * 1000)
                assert page.text.count(mark) == expected, page.text
    return median(times)


async def ratios(folder: Path) -> list[Bar]:
    stores = [folder / "few runs.db", folder / "many runs.db"]
    runs = [folder / "few cycles.db", folder / "many cycles.db"]
    for path, count in zip(stores, (FEW_RUNS, MANY_RUNS), strict=True):
        await fill_with_runs(path, count)
    for path, count in zip(runs, (FEW_CYCLES, MANY_CYCLES), strict=True):
        await fill_with_cycles(path, count)
    of_runs = f"{MANY_RUNS:,} runs against {FEW_RUNS}"
    of_cycles = f"{MANY_CYCLES:,} against {FEW_CYCLES}"
    filters = "/?flow=shout&status=finished&tag=tenant=t1"
    pages = {
        f"the list, {of_runs}": (stores, "/", "</b> <span>message", 25),
        "the list by flow, status and tag": (stores, filters, "</b> <span>message", 25),
        f"a run's latest cycles, {of_cycles}": (runs, "/run?id=a", ' id="cycle-', 20),
        "a run's first cycles": (runs, "/run?id=a&cycle=1", ' id="cycle-', 20),
    }
    bars = []
    for title, (paths, *page) in pages.items():
        small, large = [await page_ms(path, *page) for path in paths]
        bars.append(ratio(title, large, small, "ms", LIMIT))
    return bars


def measure(scratch: str) -> list[Bar]:
    return asyncio.run(ratios(Path(scratch)))
