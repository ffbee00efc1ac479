"""What a loop's age costs: a resume, a page of its latest cycles and the disk, at cycle 50,000.

A resume replays the cycles since the last checkpoint, so its cost depends on where it falls. Each
figure is therefore the mean over the 500 cycles up to that age, of the least CPU time at each stop.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from statistics import mean

from loopwright import CycleFlow, Paused, ask
from loopwright.stores import SQLiteStore, read_run

from .bars import Bar, ratio

YOUNG, OLD = 500, 50_000
STOPS = range(0, 500, 50)  # cycles before that age
PAGE = 20
SAMPLES = 5


async def least_cpu(work: Callable[[], Awaitable[object]]) -> float:
    samples = []
    for _ in range(SAMPLES):
        began = time.process_time()
        with suppress(Paused):
            await work()
        samples.append(time.process_time() - began)
    return min(samples)


async def costs(path: Path, stops: list[int], *, prunes: bool = False) -> list[tuple[float, ...]]:
    """Run a loop that waits at each of these cycles. Return a resume's CPU, a page's and bytes."""
    waits = set(stops)

    async def step(count: int) -> int:
        if count + 1 in waits:
            await ask("Go on?", bool)
        return count + 1

    flow, found, answers = CycleFlow([step], cycles=math.inf), [], {}
    async with SQLiteStore(path) as store:
        for stop in stops:
            try:
                await flow.call(0, store=store, run_id="run", answers=answers)
            except Paused as paused:
                answers = {paused.questions[0].id: True}
            if prunes:
                await store.prune(older_than=0.001)
            loop = (await read_run("run", store=store, cycles=PAGE)).result
            assert loop.drafts[-1].number == stop
            resume = await least_cpu(lambda: flow.resume("run", store=store))
            page = await least_cpu(lambda: read_run("run", store=store, cycles=PAGE))
            await store.aclose()  # which empties the write-ahead log
            found.append((resume, page, path.stat().st_size))
    return found


async def ratios(folder: Path) -> list[Bar]:
    stops = sorted(age - back for age in (YOUNG, OLD) for back in STOPS)
    whole = await costs(folder / "whole.db", stops)
    young, old = whole[: len(STOPS)], whole[len(STOPS) :]
    [(_, small_page, _)] = await costs(folder / "small.db", [PAGE])
    pruned = await costs(folder / "pruned.db", list(range(2000, OLD + 1, 2000)), prunes=True)
    resumes = (mean(each[0] for each in age) * 1e3 for age in (old, young))
    pages = mean(each[1] for each in old) * 1e3, small_page * 1e3
    sizes = pruned[-1][2] / 1e6, pruned[4][2] / 1e6
    return [
        ratio(f"a resume near cycle {OLD:,}, against {YOUNG}", *resumes, "ms", 2),
        ratio(f"reading the latest {PAGE} cycles, against a run of {PAGE}", *pages, "ms", 3),
        ratio(f"the disk when pruned, at cycle {OLD:,} against 10,000", *sizes, "MB", 1.1),
    ]


def measure(scratch: str) -> list[Bar]:
    return asyncio.run(ratios(Path(scratch)))
