"""The workloads on loopwright, through its public API and with its defaults."""

from collections.abc import AsyncIterator
from typing import Any

from ..work import TEXT, WORKLOADS, Flow, Work


async def loopwright(w: Work) -> AsyncIterator[Flow]:
    from loopwright import CycleFlow, SequentialFlow, as_agent

    if w.db:
        from loopwright.stores import SQLiteStore

        async def append(history: list[str]) -> list[str]:
            await w.step(len(history))
            return [*history, TEXT]

        chat = CycleFlow([as_agent(append, name=name) for name in w.names], cycles=w.rounds)

        async def run_durably() -> int:
            return len((await chat.call([], store=store, run_id="run")).output)

        async def saved() -> list[str]:
            return list((await chat.resume("run", store=store)).output)

        async with SQLiteStore(w.db) as store:
            yield run_durably, saved
        return

    if w.names == WORKLOADS["graph"].names:
        from loopwright import END, Graph, node, route

        @node(output_name="draft")
        async def generate(n: int) -> int:
            return await w.step(n)

        @node(output_name="n")
        async def evaluate(draft: int) -> int:
            return await w.step(draft)

        @route(targets=["generate", END])
        async def again(n: int) -> Any:
            return "generate" if n < w.steps else END

        flow: Any = Graph([generate, evaluate, again], output="n", max_iterations=w.rounds)
    else:
        steps = [as_agent(w.step, name=name) for name in w.names]
        flow = CycleFlow(steps, cycles=w.rounds) if w.rounds > 1 else SequentialFlow(steps)

    async def run() -> int:
        return int((await flow.call(0)).output)

    yield run, None
