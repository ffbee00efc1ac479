"""The process in which one peer does one workload: a warm-up, then a sample per line of input."""

import asyncio
import gc
import json
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from .peers import PEERS, Adapter
from .process import check_nothing_was_refused, memory_mb, stay_on_loopback
from .work import TEXT, WORKLOADS, Work

Sample = dict[str, float]


async def sample(adapter: Adapter, w: Work, durable: bool = False) -> Sample:
    """Build the flow, time one execution of the workload, and check what it produced."""
    with tempfile.TemporaryDirectory() as folder:
        w = replace(w, db=Path(folder, "db") if durable else None)
        async with asynccontextmanager(adapter)(w) as (run, saved):
            gc.collect()
            wall, cpu = time.perf_counter(), time.process_time()
            counts = await asyncio.gather(*(run() for _ in range(w.runs)))
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            if counts != [w.steps] * w.runs:
                raise AssertionError(f"counted {set(counts)}, not {w.steps}")
            if durable and not (saved and await saved() == [TEXT] * w.steps):
                raise AssertionError("the stored history is wrong")
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    if w.runs > 1:
        return {"wall_ms": wall * 1e3, "cpu_ms": cpu * 1e3, "rss_mb": memory_mb()}
    per_step = {"wall_us": wall * 1e6 / w.steps, "cpu_us": cpu * 1e6 / w.steps}
    return per_step | {"db_mb": size / 1e6} if durable else per_step


def main(name: str, workload: str, url: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # some peers print
    stay_on_loopback()
    adapter, w = PEERS[name].adapters[workload], replace(WORKLOADS[workload], url=url)
    warm_up = replace(w, rounds=min(w.rounds, 10), runs=1)
    for number, _ in enumerate(sys.stdin):
        figures = asyncio.run(sample(adapter, w if number else warm_up, workload == "durable"))
        check_nothing_was_refused()
        print(json.dumps(figures), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
