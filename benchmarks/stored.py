"""What a store costs: lists at 100,000 runs against 1,000, and a step against release 0.2.0's.

Each figure is the least CPU time of several samples. A step's samples alternate between this source
and the release's, which is taken from git.
"""

import asyncio
import os
import sqlite3
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from loopwright import CycleFlow, LLMAgent, Message, Paused, ToolCall, Usage, as_agent, ask
from loopwright.models import ModelBase, Reply, Request
from loopwright.stores import SQLiteStore

from .bars import Bar, ratio
from .child import ROOT, ask_once
from .peers import PEERS, RELEASE
from .release import unpack_source

SAMPLES = 5
PAIRS = 21  # a shared machine's speed drifts by a quarter, so each ratio is of two runs in a row
LISTS = {
    "runs": ("runs", {"newest_first": True}),
    "one flow's runs": ("runs", {"newest_first": True, "flow": "approve"}),
    "paused runs": ("runs", {"newest_first": True, "status": "paused"}),
    "one tenant's runs": ("runs", {"newest_first": True, "tags": {"tenant": "acme"}}),
    "questions": ("questions", {}),
    "one tenant's questions": ("questions", {"tags": {"tenant": "acme"}}),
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
    async with SQLiteStore(Path(folder, f"steps {os.getpid()}.db")) as store:
        await work(store, 20)
        began = time.process_time()
        await work(store, steps)
        return (time.process_time() - began) / steps


def measure(scratch: str) -> list[Bar]:
    bars = []
    sources = ROOT / "src", unpack_source(PEERS[RELEASE].commit, scratch)
    for title in STEPS:
        command = "-m", "benchmarks.stored", title, scratch
        pairs = [[ask_once(*command, source=each) for each in sources] for _ in range(PAIRS)]
        ours, released = sorted(pairs, key=lambda pair: pair[0] / pair[1])[PAIRS // 2]
        bars.append(ratio(f"{title}, against 0.2.0", ours * 1e6, released * 1e6, "µs", 1.15))
    small, large = (asyncio.run(list_costs(Path(scratch, f"{n}.db"), n)) for n in (1000, 100_000))
    return bars + [ratio(each, large[each] * 1e6, small[each] * 1e6, "µs", 1.5) for each in LISTS]


if __name__ == "__main__":
    print(asyncio.run(step_cost(*sys.argv[1:])), flush=True)
