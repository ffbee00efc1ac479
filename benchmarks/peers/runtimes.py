"""The workloads on agent runtimes and workflow engines."""

import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from ..work import TEXT, Flow, Work


async def alpineagents(w: Work) -> AsyncIterator[Flow]:
    from alpineagents import Agent, FileStore, Message, State, loop
    from alpineagents.testing import FakeModel

    store = FileStore(w.db) if w.db else None

    def done(state: State) -> bool:
        return bool(state.extra_data.get("n") == w.steps)

    @loop(until=done, limit=w.rounds)
    async def body(agent: Agent, state: State) -> None:
        for _name in w.names:
            n = await w.step(state.extra_data.get("n", 0))
            with state.edit_extra_data() as data:
                data["n"] = n
            if store:
                state.add_message(Message.user(TEXT))
                await store.asave(state)

    agent = Agent(FakeModel([]), loop=body, reporter=None, human=None, store=store)

    async def run() -> int:
        state = State(messages=[Message.user("go")], id="run")
        await agent.arun(state)
        return int(state.extra_data["n"])

    async def saved() -> list[str]:
        assert store
        return [message.text for message in (await store.aload("run")).messages[1:]]

    yield run, saved


async def google_adk(w: Work) -> AsyncIterator[Flow]:
    from google.adk import Event, Runner, Workflow
    from google.adk.agents import BaseAgent, LoopAgent, SequentialAgent
    from google.adk.events import EventActions
    from google.adk.sessions import InMemorySessionService
    from google.adk.sessions.sqlite_session_service import SqliteSessionService
    from google.genai.types import Content, Part

    def message(role: str, text: str) -> Content:
        return Content(role=role, parts=[Part(text=text)])

    class Step(BaseAgent):  # in ADK, a chat's history is the session's event log
        async def _run_async_impl(self, ctx: Any) -> AsyncGenerator[Event, None]:
            n = await w.step(ctx.session.state.get("n", 0))
            yield Event(
                author=self.name,
                invocation_id=ctx.invocation_id,
                content=message("model", TEXT) if w.db else None,
                actions=EventActions(state_delta={"n": n}),
            )

    async def generate(n: int = 0) -> Event:
        return Event(actions=EventActions(state_delta={"n": await w.step(n)}))

    async def evaluate(n: int) -> Event:
        n = await w.step(n)
        route = "again" if n < w.steps else "done"
        return Event(actions=EventActions(state_delta={"n": n}, route=route))

    root: Any
    children: list[BaseAgent] = [Step(name=name) for name in w.names]
    if "generate" in w.names:
        edges: Any = [("START", generate, evaluate), (evaluate, {"again": generate})]
        root = Workflow(name="root", edges=edges)
    elif w.rounds > 1:
        root = LoopAgent(name="root", sub_agents=children, max_iterations=w.rounds)
    else:
        root = SequentialAgent(name="root", sub_agents=children)
    sessions = SqliteSessionService(str(w.db)) if w.db else InMemorySessionService()
    await sessions.list_sessions(app_name="bench", user_id="u")  # creates the tables
    runner = Runner(app_name="bench", agent=root, session_service=sessions)

    async def run() -> int:
        n, id_ = 0, "run" if w.db else uuid.uuid4().hex
        await sessions.create_session(app_name="bench", user_id="u", session_id=id_)
        go = message("user", "go")
        async for event in runner.run_async(user_id="u", session_id=id_, new_message=go):
            n = event.actions.state_delta.get("n", n)
        return n

    async def saved() -> list[str]:
        session: Any = await sessions.get_session(app_name="bench", user_id="u", session_id="run")
        return [event.content.parts[0].text for event in session.events[1:]]

    yield run, saved


async def dbos(w: Work) -> AsyncIterator[Flow]:
    from dbos import DBOS, SetWorkflowID

    url = f"sqlite:///{w.db}"
    DBOS(config={"name": "bench", "system_database_url": url, "enable_otlp": False})

    @DBOS.step()
    async def step(n: int) -> tuple[int, str]:
        return await w.step(n), TEXT

    @DBOS.workflow()
    async def flow() -> int:  # DBOS stores step outputs; a replay rebuilds these locals
        n, history = 0, []
        while n < w.steps:
            n, text = await step(n)
            history.append(text)
        return n

    async def run() -> int:
        with SetWorkflowID("run"):
            return await flow()

    async def saved() -> list[str]:
        steps: list[Any] = await DBOS.list_workflow_steps_async("run")
        return [record["output"][1] for record in steps]

    DBOS.launch()
    try:
        yield run, saved
    finally:
        DBOS.destroy(destroy_registry=True)
