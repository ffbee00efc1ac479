"""What a store costs: lists at 100,000 runs against 1,000, and a step against release 0.2.0's.

Each figure is the least CPU time of several samples. A step's samples alternate between this source
and the release's, which is taken from git.
"""

import asyncio
import io
import os
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from loopwright import CycleFlow, LLMAgent, Message, Paused, ToolCall, Usage, as_agent, ask
from loopwright.models import ModelBase, Reply, Request
from loopwright.stores import SQLiteStore

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "3f5cd3d"
SAMPLES = 5
LISTS = {
    "a page of runs": ("runs", {"newest_first": True}),
    "a page of one flow's runs": ("runs", {"newest_first": True, "flow": "approve"}),
    "a page of paused runs": ("runs", {"newest_first": True, "status": "paused"}),
    "a page of one tenant's runs": ("runs", {"newest_first": True, "tags": {"tenant": "acme"}}),
    "a page of questions": ("questions", {}),
    "a page of one tenant's questions": ("questions", {"tags": {"tenant": "acme"}}),
}


async def approve(order: str) -> bool:
    return await ask("Refund?", bool)


async def filled(path: Path, count: int) -> SQLiteStore:
    """Return a store with 50 paused runs, behind enough finished ones to make `count`."""
    store = SQLiteStore(path)
    for _ in range(50):
        with suppress(Paused):
            await as_agent(approve).call("x", store=store, tags={"tenant": "acme"})
    await store.aclose()
    with closing(sqlite3.connect(path)) as db, db:
        for number in range(51, count + 1):
            db.execute(
                "INSERT INTO loopwright_runs (id, flow, status, created, updated, claimed, indexed)"
                " VALUES (?, 'other', 'finished', 1, 1, 1, 1)",
                (f"run {number}",),
            )
            db.execute("INSERT INTO loopwright_tags VALUES (?, ?)", (f"{number % 99}", number))
            db.execute(
                "INSERT INTO loopwright_questions (run, id, state, body, checksum, asked) "
                "VALUES (?, 'q', 'taken', '{}', 0, 1)",
                (number,),
            )
    return store


async def list_costs(path: Path, count: int) -> dict[str, float]:
    costs = {}
    async with await filled(path, count) as store:
        for title, (method, options) in LISTS.items():
            samples = []
            for _ in range(SAMPLES * 10):
                began = time.process_time()
                page = await getattr(store, method)(limit=50, **options)
                samples.append(time.process_time() - began)
                assert len(page) == 50
            costs[title] = min(samples)
    return costs


async def add_one(n: int) -> int:
    return n + 1


async def add_text(history: list[str]) -> list[str]:
    return [*history, "Ten bytes." * 100]


class Counting(ModelBase):
    """Asks for a tool nine times, and then replies."""

    async def complete(self, request: Request) -> Reply:
        if (count := int(request.messages[-1].text)) == 9:
            return Reply(Message("assistant", "9"), Usage(10, 10))
        call = ToolCall("add_one", {"n": count}, id=f"call_{count}")
        return Reply(Message("assistant", "", tool_calls=(call,)), Usage(10, 10))


async def numbers(store: SQLiteStore, steps: int) -> None:
    assert (await CycleFlow([add_one], cycles=steps).call(0, store=store)).output == steps


async def history(store: SQLiteStore, steps: int) -> None:
    assert len((await CycleFlow([add_text], cycles=steps).call([], store=store)).output) == steps


async def turns(store: SQLiteStore, steps: int) -> None:
    agent = LLMAgent(model=Counting("counting", context_window=100_000), tools=[add_one])
    for _ in range(steps // 10):
        assert (await agent.call("0", store=store)).output == "9"


STEPS = {
    "a step that adds one": (numbers, 2000),
    "a step that adds 1 kB to a history": (history, 1000),
    "a model's turn with a tool call": (turns, 300),
}


async def step_cost(title: str, folder: str) -> float:
    work, steps = STEPS[title]
    async with SQLiteStore(Path(folder, f"{os.getpid()}.db")) as store:
        await work(store, 20)
        began = time.process_time()
        await work(store, steps)
        return (time.process_time() - began) / steps


def sample(title: str, folder: str, source: Path) -> float:
    command = [sys.executable, "-P", __file__, title, folder]
    return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)}))


def row(title: str, base: float, ours: float, limit: float) -> None:
    verdict = "met" if ours / base <= limit else "MISSED"
    figures = f"{base * 1e6:,.0f} | {ours * 1e6:,.0f} | {ours / base:.2f} | {limit} {verdict}"
    print(f"| {title} | {figures} |", flush=True)


def main() -> None:
    # Not in the system's temporary folder, which may be in RAM, where fsync is free.
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:
        small, large = (asyncio.run(list_costs(Path(folder, f"{n}"), n)) for n in (1000, 100_000))
        print("| CPU, µs | 1,000 runs | 100,000 runs | ratio | bar |\n|---|---|---|---|---|")
        for title in LISTS:
            row(title, small[title], large[title], 1.5)

        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        print("\n| CPU, µs | 0.2.0 | now | ratio | bar |\n|---|---|---|---|---|")
        for title in STEPS:
            take = partial(sample, title, folder)
            pairs = [(take(Path(folder, "src")), take(ROOT / "src")) for _ in range(SAMPLES)]
            row(title, *map(min, zip(*pairs, strict=True)), 1.15)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(asyncio.run(step_cost(*sys.argv[1:])))
    else:
        main()
