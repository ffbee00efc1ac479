"""The workloads on libraries that build a graph of steps."""

import operator
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, TypedDict

from ..work import TEXT, Flow, Work


async def pocketflow(w: Work) -> AsyncIterator[Flow]:
    from pocketflow import AsyncFlow, AsyncNode

    class Step(AsyncNode):
        async def prep_async(self, shared: dict[str, int]) -> int:
            return shared["n"]

        async def exec_async(self, n: int) -> int:
            return await w.step(n)

        async def post_async(self, shared: dict[str, int], _: int, n: int) -> str:
            shared["n"] = n
            return "default" if n < w.steps else "done"

    nodes = [Step() for _ in w.names]
    for source, target in pairwise(nodes):
        source >> target
    if w.rounds > 1:
        nodes[-1] >> nodes[0]
        nodes[-1] - "done" >> AsyncNode()
    flow = AsyncFlow(start=nodes[0])

    async def run() -> int:
        shared = {"n": 0}
        await flow.run_async(shared)
        return shared["n"]

    yield run, None


async def burr(w: Work) -> AsyncIterator[Flow]:
    from burr.core import ApplicationBuilder, Condition, GraphBuilder, Result, State, action
    from burr.integrations.persisters.b_aiosqlite import AsyncSQLitePersister

    keys = ["n", "history"] if w.db else ["n"]

    @action(reads=keys, writes=keys)
    async def step(state: State[Any]) -> State[Any]:
        state = state.update(n=await w.step(state["n"]))
        return state.append(history=TEXT) if w.db else state

    first, last = w.names[0], w.names[-1]
    builder = GraphBuilder().with_actions(**dict.fromkeys(w.names, step))
    builder = builder.with_transitions(*pairwise(w.names))
    if w.rounds > 1:
        again = Condition.lmda(lambda state: state["n"] < w.steps, ["n"])
        builder = builder.with_actions(end=Result("n"))
        builder, last = builder.with_transitions((last, first, again), (last, "end")), "end"
    graph = builder.build()

    async def run() -> int:  # an Application holds one run's state, so each run builds its own
        spec: Any = ApplicationBuilder().with_graph(graph).with_entrypoint(first)
        spec = spec.with_state(n=0, history=[]).with_identifiers(app_id="run")
        app = await (spec.with_state_persister(persister) if w.db else spec).abuild()
        return int((await app.arun(halt_after=[last]))[2]["n"])

    async def saved() -> list[str]:
        row = await persister.load(None, "run")
        return list(row["state"]["history"]) if row else []

    async with AsyncExitStack() as stack:
        if w.db:
            persister = await stack.enter_async_context(AsyncSQLitePersister.from_values(str(w.db)))
            await persister.initialize()
        yield run, saved


async def pydantic_graph(w: Work) -> AsyncIterator[Flow]:
    from pydantic_graph import BaseNode, End, GraphBuilder

    @dataclass
    class A(BaseNode[None, None, int]):  # BaseNodes route faster than a decision node does
        n: int

        async def run(self, ctx: Any) -> "B":
            return B(await w.step(self.n))

    @dataclass
    class B(BaseNode[None, None, int]):
        n: int

        async def run(self, ctx: Any) -> A | End[int]:
            n = await w.step(self.n)
            return A(n) if n < w.steps else End(n)

    async def step(ctx: Any) -> int:
        return await w.step(ctx.inputs)

    g: Any = GraphBuilder(output_type=int, auto_instrument=False)
    if w.rounds > 1:
        g.add(g.node(A), g.node(B), g.edge_from(g.start_node).to(A))
    else:
        nodes = [g.start_node, *(g.step(step, node_id=name) for name in w.names), g.end_node]
        g.add(*(g.edge_from(source).to(target) for source, target in pairwise(nodes)))
    yield partial(g.build().run, inputs=A(0) if w.rounds > 1 else 0, infer_name=False), None


async def llama_index(w: Work) -> AsyncIterator[Flow]:
    from workflows import Workflow, step
    from workflows.events import Event, StartEvent, StopEvent

    class A(Event):
        n: int

    class B(Event):
        n: int

    class Cycle(Workflow):
        @step
        async def a(self, ev: StartEvent | A) -> B:
            return B(n=await w.step(ev.n))

        @step
        async def b(self, ev: B) -> A | StopEvent:
            n = await w.step(ev.n)
            return A(n=n) if n < w.steps else StopEvent(result=n)

    class Sequence(Workflow):
        @step
        async def a(self, ev: StartEvent) -> A:
            return A(n=await w.step(ev.n))

        @step
        async def b(self, ev: A) -> B:
            return B(n=await w.step(ev.n))

        @step
        async def c(self, ev: B) -> StopEvent:
            return StopEvent(result=await w.step(ev.n))

    flow = (Cycle if w.rounds > 1 else Sequence)(timeout=None)

    async def run() -> int:
        return int(await flow.run(n=0))

    yield run, None


async def langgraph(w: Work, delta: bool = False) -> AsyncIterator[Flow]:
    from langgraph.channels.delta import DeltaChannel
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import END, START, StateGraph
    from langgraph.types import Command

    reducer: Any = DeltaChannel(lambda old, new: sum(new, old)) if delta else operator.add

    class Counter(TypedDict):
        n: int

    class Chat(Counter):
        history: Annotated[list[str], reducer]

    async def step(state: Any) -> dict[str, Any]:
        n = await w.step(state["n"])
        return {"n": n, "history": [TEXT]} if w.db else {"n": n}

    async def last_step(state: Any) -> Any:  # Command routes faster than a conditional edge does
        update = await step(state)
        return Command(update=update, goto=w.names[0] if update["n"] < w.steps else END)

    nodes: dict[str, Any] = dict.fromkeys(w.names, step)
    if w.rounds > 1:
        nodes[w.names[-1]] = last_step
    builder: Any = StateGraph(Chat if w.db else Counter)
    builder.add_sequence(list(nodes.items())).add_edge(START, w.names[0])
    config = {"recursion_limit": w.steps + 1, "configurable": {"thread_id": "run"}}

    async def run() -> int:
        state = await graph.ainvoke({"n": 0}, config, durability="sync" if w.db else None)
        return int(state["n"])

    async def saved() -> list[str]:
        return list((await graph.aget_state(config)).values["history"])

    async with AsyncExitStack() as stack:
        saver = None
        if w.db:
            saver = await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(str(w.db)))
            await saver.setup()
        graph = builder.compile(checkpointer=saver)
        yield run, saved
