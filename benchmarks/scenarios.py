"""Work of any size `n` for loopwright alone. Each scenario checks its own result.

As a program, it does one scenario at one size and prints the time and memory that it took.
"""

import asyncio
import gc
import json
import math
import random
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from loopwright import (
    END,
    Allow,
    Budget,
    Cache,
    CycleFlow,
    Graph,
    Guard,
    Image,
    LLMAgent,
    MapFlow,
    Memory,
    Message,
    SequentialFlow,
    ToolCall,
    Usage,
    as_agent,
    compact_if_full,
    draw,
    loop,
    node,
    route,
    waiting_for_user,
)
from loopwright.datasets import read_rows, run_rows
from loopwright.models import ModelBase, OpenAIModel, Reply, Request
from loopwright.stores import SQLiteStore

from .process import bytes_written, memory_mb, stay_on_loopback


@dataclass(frozen=True)
class Place:
    folder: Path
    url: str  # of a provider that echoes


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"got {found!r:.200}, not {wanted!r:.200}")


async def add_one(n: int) -> int:
    return n + 1


async def cycles(n: int, place: Place) -> None:
    result = await CycleFlow([add_one], cycles=math.inf, until=lambda count: count == n).call(0)
    expect((result.output, result.cycles), (n, n))


async def steps(n: int, place: Place) -> None:
    flow = SequentialFlow([as_agent(add_one, name=f"step{i}") for i in range(n)])
    expect((await flow.call(0)).output, n)


async def items(n: int, place: Place) -> None:
    outputs = (await MapFlow(add_one).call(range(n))).output
    expect((len(outputs), all(output == i for i, output in enumerate(outputs, 1))), (n, True))


async def rows(n: int, place: Place) -> None:
    """Read a CSV file of `n` rows, and write each row's line to an output file."""

    async def shout(text: str) -> str:
        return text.upper()

    source, out = place.folder / f"{n}.csv", place.folder / f"{n}.jsonl"
    with source.open("w") as file:
        file.write("id,text\n")
        file.writelines(f"{i},row {i} {'word ' * 40}\n" for i in range(n))
    summary = await run_rows(shout, read_rows(source), message="text", key="id", out=out)
    with out.open() as file:
        expect((summary.completed, summary.skipped, sum(1 for _ in file)), (n, 0, n))


async def nodes(n: int, place: Place) -> None:
    """Build one loop of `n` nodes, and go round it twice."""

    @route(targets=["node0", END])
    async def again(total: int):
        return "node0" if total < 2 * n else END

    names = ["total", *(f"value{i}" for i in range(1, n)), "total"]
    chain = [
        node(as_agent(add_one, name=f"node{i}"), input_name=names[i], output_name=names[i + 1])
        for i in range(n)
    ]
    expect((await Graph([*chain, again], output="total").call(0)).output, 2 * n)


async def fan_in(n: int, place: Place) -> None:
    """Build a graph in which one node reads the values of `n` others."""
    names = [f"value{i}" for i in range(n)]
    sources = [node(add_one, name=f"node{i}", output_name=name) for i, name in enumerate(names)]
    graph = Graph([*sources, node(len, input_name=names, output_name="size")])
    expect(graph.inputs.required, ("n",))


async def rewrites(n: int, place: Place) -> None:
    """Build and draw a chain of `n` nodes that each rewrite one value."""
    graph = Graph([node(add_one, name=f"node{i}", output_name="n") for i in range(n)])
    expect(draw(graph).count(" -->"), n + 1)


class Counting(ModelBase):
    """Asks for a tool until its result reaches `goal`, at the same cost in every turn."""

    def __init__(self, goal: int) -> None:
        super().__init__("counting", context_window=1_000_000)
        self.goal = goal

    async def complete(self, request: Request) -> Reply:
        count, usage = int(request.messages[-1].text), Usage(10 * len(request.messages), 10)
        if count == self.goal:
            return Reply(Message("assistant", str(count)), usage)
        call = ToolCall("add_one", {"n": count}, id=f"call_{count}")
        return Reply(Message("assistant", "", tool_calls=(call,)), usage)


async def turns(n: int, place: Place, **options) -> None:
    @loop(until=waiting_for_user, limit=n)
    async def long_loop(agent, state):  # the default loop, with a higher limit
        await compact_if_full(agent, state)
        await agent.think(state)
        if state.pending_calls:
            await agent.use_tools(state)

    agent = LLMAgent(model=Counting(n - 1), tools=[add_one], loop=long_loop)
    result = await agent.call("0", **options)
    expect((result.output, result.usage.requests), (str(n - 1), n))


async def stored_turns(n: int, place: Place) -> None:
    async with SQLiteStore(place.folder / f"turns-{n}.db") as store:
        await turns(n, place, store=store, run_id="run")


class Wordy(ModelBase):
    """Replies with 800 characters, and has a window that no chat here fills."""

    def __init__(self) -> None:
        super().__init__("wordy", context_window=100_000_000)

    async def complete(self, request: Request) -> Reply:
        return Reply(Message("assistant", "Ten bytes." * 80), Usage(10, 10))


async def chat(n: int, place: Place, picture_bytes: int = 0) -> dict[str, float]:
    """Chat as a server would, and compare the last 39 turns with the first 39.

    Their middles are turn 20 and, in 2,020 turns, about turn 2,000.
    """
    agent, readings = LLMAgent(name="chat", model=Wordy()), []
    async with SQLiteStore(place.folder / f"chat-{n}-{picture_bytes}.db") as store:
        await store.runs()
        for turn in range(n):
            readings.append((time.process_time(), bytes_written()))
            data = b"\x89PNG" + turn.to_bytes(4) * (picture_bytes // 4)
            images = [Image.from_bytes(data)] if picture_bytes else []
            message = Message.user("Ten bytes." * 20, images=images)
            result = await agent.call(message, store=store, memory=store.memory("user"))
        readings.append((time.process_time(), bytes_written()))
    expect(len(result.state.messages), 2 * n)
    span = min(n, 39)
    cpu, written = (
        (each[-1] - each[-1 - span]) / ((each[span] - each[0]) or 1)
        for each in zip(*readings, strict=True)
    )
    return {"late_cpu": cpu, "late_bytes": written}


async def picture_chat(n: int, place: Place) -> dict[str, float]:
    return await chat(n, place, picture_bytes=30_000)


async def cached_chat(n: int, place: Place) -> None:
    agent = LLMAgent(name="chat", model=Wordy())
    for mode, requests in (("refresh", 1), ("replay", 0)):
        memory, cache = Memory(), Cache(place.folder / f"replies-{n}", mode)
        for _ in range(n):
            result = await agent.call("Ten bytes." * 20, memory=memory, cache=cache)
        expect((len(memory["chat"]), result.usage.requests), (2 * n, requests))


class Unmetered(Wordy):
    """Does not say how many tokens it used."""

    async def complete(self, request: Request) -> Reply:
        return Reply(Message("assistant", "Déjà vu." * 80))


async def guessed_chat(n: int, place: Place) -> None:
    agent, memory = LLMAgent(name="chat", model=Unmetered()), Memory()
    for _ in range(n):
        result = await agent.call("Ten bytes." * 20, memory=memory, budget=Budget(tokens=10**8))
    expect((len(memory["chat"]), result.usage.estimated), (2 * n, True))


async def guarded(n: int, place: Place) -> None:
    flow = Guard(CycleFlow([LLMAgent(model=Unmetered())], cycles=n), output=lambda _: Allow())
    expect((await flow.call("go")).usage.requests, n)


async def records(n: int, place: Place) -> None:
    """Change a draft of `n` dicts in place, so that each cycle must keep a copy of it."""

    async def rename(draft: list[dict[str, str]]) -> list[dict[str, str]]:
        draft[0]["name"] += "x"
        return draft

    draft = [{"name": "", "city": f"city {i}"} for i in range(n)]
    result = await CycleFlow([rename], cycles=50).call(draft)
    expect([len(each.draft[0]["name"]) for each in result.history[-2:]], [49, 50])


async def stored_cycles(n: int, place: Place, replaying: bool = False) -> None:
    done = 0

    async def step(count: int) -> int:
        nonlocal done
        done += 1
        return count + 1

    flow = CycleFlow([step], cycles=math.inf, until=lambda count: count == n)
    async with SQLiteStore(place.folder / f"cycles-{n}.db") as store:
        result = await flow.call(0, store=store, run_id="run")
    expect((result.output, done), (n, 0 if replaying else n))


async def replay(n: int, place: Place) -> None:
    """Replay what `stored_cycles` left in the folder."""
    await stored_cycles(n, place, replaying=True)


async def shuffled(n: int, place: Place) -> None:
    """Store a map whose items finish in a random order, and replay it."""
    places, turns = random.Random(0).sample(range(n), n), [asyncio.Event() for _ in range(n + 1)]
    turns[0].set()

    async def in_turn(item: int) -> int:
        await turns[places[item]].wait()
        turns[places[item] + 1].set()
        return item

    flow, items = MapFlow(in_turn, concurrency=None), list(range(n))
    async with SQLiteStore(place.folder / f"shuffled-{n}.db") as store:
        for _ in range(2):
            expect((await flow.call(items, store=store, run_id="run")).output, items)


class Unhurried(Wordy):
    """Lets other requests start before it replies."""

    async def complete(self, request: Request) -> Reply:
        await asyncio.sleep(0.001)
        return await super().complete(request)


async def queued(n: int, place: Place) -> None:
    """Start `n` requests at once, under a budget with room for the worst case of only one."""
    agent = LLMAgent(model=Unhurried(), settings={"max_tokens": 600_000})
    result = await MapFlow(agent, concurrency=None).call(["x"] * n, budget=Budget(tokens=10**6))
    expect(result.usage.requests, n)


async def kilobytes(n: int, place: Place) -> None:
    """Send one message of `n` kB to the provider and back, in a stored run, and replay it."""
    text = "Ten bytes." * (100 * n)
    agent = LLMAgent(model=OpenAIModel("echo", base_url=place.url))
    async with SQLiteStore(place.folder / f"message-{n}.db") as store:
        for _ in range(2):
            result = await agent.call(text, store=store, run_id="run")
            expect((result.output, result.usage.requests), (text, 1))


SCENARIOS = {
    each.__name__: each
    for each in (
        cycles,
        steps,
        items,
        rows,
        nodes,
        fan_in,
        rewrites,
        turns,
        stored_turns,
        chat,
        picture_chat,
        cached_chat,
        guessed_chat,
        guarded,
        records,
        stored_cycles,
        replay,
        shuffled,
        queued,
        kilobytes,
    )
}


async def measure(name: str, n: int, place: Place) -> dict[str, float]:
    await SCENARIOS[name](5, place)
    gc.collect()
    memory, wall, cpu = memory_mb("VmRSS"), time.perf_counter(), time.process_time()
    more = await SCENARIOS[name](n, place) or {}
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return {"wall_s": wall, "cpu_s": cpu, "grew_mb": memory_mb() - memory} | more


if __name__ == "__main__":
    name, size, folder, url = sys.argv[1:]
    Path(folder).mkdir(exist_ok=True)
    stay_on_loopback()
    print(json.dumps(asyncio.run(measure(name, int(size), Place(Path(folder), url)))), flush=True)
