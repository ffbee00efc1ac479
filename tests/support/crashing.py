"""A flow of every kind, run in forked processes that are killed at one point after another.

`python -m tests.support.crashing FOLDER BACKEND` prints what came of each as JSON. It forks
while no other thread is at work, so that the imports are paid for once.
"""

import gc
import json
import os
import shutil
import signal
import sys
import threading
import traceback
import warnings
from itertools import count
from pathlib import Path

import anyio
from pydantic import BaseModel

from loopwright import (
    BroadcastFlow,
    CycleFlow,
    Fallback,
    Graph,
    LLMAgent,
    OutcomeUnknown,
    Retry,
    SequentialFlow,
    Timeout,
    Usage,
    as_agent,
    current_call,
    node,
    route,
    tool,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, ScriptedReply, tool_call


class Draft(BaseModel):
    text: str


def build(effect):
    """`effect(name)` is called in every leaf, once its work is done and before it returns."""

    def step(name):
        async def work(text):
            effect(name)
            return f"{name}({text})"

        return as_agent(work, name=name)

    def reply(request):
        effect(f"request {len(request.messages)}")
        last, usage = request.messages[-1], Usage(10, 5)
        if last.role == "user":
            calls = [tool_call("look", text=last.text[:9]), tool_call("pay")]
            return ScriptedReply(tool_calls=calls, usage=usage)
        return ScriptedReply(f"{len(request.messages)} messages, {last.text}", usage=usage)

    def look(text: str) -> str:
        effect("look")
        return text.upper()

    @tool(at_most_once=True)
    async def pay() -> str:
        effect("pay")
        return "paid"

    async def flaky(text):
        effect("flaky")
        if "attempt 1" in current_call().path:
            raise ConnectionError("try again")
        return text

    async def hang(_):
        await anyio.sleep_forever()

    async def custom(text) -> str:
        first = await step("first").call(text)
        return (await step("second").call(first.output)).output

    @node(output_name=("draft", "passes"))
    async def write(text: str, passes: int = 0) -> tuple[Draft, int]:
        effect("write")
        return Draft(text=f"{text[:20]} {passes}"), passes + 1

    @route(targets=["write", "finish"])
    async def again(passes: int) -> str:
        effect("again")
        return "write" if passes < 3 else "finish"

    @node(output_name="final")
    async def finish(draft: Draft) -> str:
        effect("finish")
        return draft.text

    agent = LLMAgent(name="agent", model=ScriptedModel(reply, price=(1, 2)), tools=[look, pay])
    branches = [Retry(flaky, wait=0), custom, Timeout(agent, 60)]
    return SequentialFlow(
        [
            CycleFlow([BroadcastFlow(branches, separator=" ")], cycles=2),
            Fallback([Timeout(hang, 0.005), step("backup")]),
            Graph([write, again, finish], output="final"),
        ]
    )


class Life:
    """One process's go at the run, which logs what it does and dies at its `fatal` point."""

    def __init__(self, folder, fatal):
        self.folder, self.fatal, self.points = folder, fatal, count(1)
        self.store = SQLiteStore(folder / "runs.db")

    def log(self, *line):
        with open(self.folder / "log", "a") as file:
            file.write(json.dumps(line) + "\n")

    def point(self):
        if next(self.points) == self.fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def effect(self, name):
        self.log("effect", name, current_call().path, current_call().key)
        self.point()

    def hear(self, event):
        if event.type == "call_finished" and (event.result or event.error):
            self.log("finished", event.path)
        elif event.type == "tool_called":
            self.log("answered", event.path)

    def __getattr__(self, name):
        return getattr(self.store, name)

    async def append(self, lease, entries):
        aborted = await self.store.append(lease, entries)
        self.point()
        return aborted

    async def run(self):
        flow, memory = build(self.effect), self.store.memory("user")
        options = {"store": self, "run_id": "run", "memory": memory, "on_event": self.hear}
        self.log("start")
        try:
            result = await flow.call("go", **options)
        except OutcomeUnknown as unknown:
            self.log("unknown", unknown.path)
            result = await flow.call("go", answers={unknown.id: "paid"}, **options)
        await memory.load()
        said = [[m.role, m.text, [c.name for c in m.tool_calls]] for m in memory["agent"]]
        nodes = [step.name for step in result.steps[-1].steps]
        self.log("result", result.output, repr(result.usage), said, nodes)


def live_here(life, folder, backend):
    living = life(folder, None)
    with living.store:
        anyio.run(living.run, backend=backend)


def live(life, folder, backend, fatal):
    """Return the exit code of a forked life."""
    if (pid := os.fork()) == 0:
        try:
            anyio.run(life(folder, fatal).run, backend=backend)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def is_pooled(thread):
    """Whether it is a worker that anyio keeps between event loops, and forgets in a fork."""
    return thread.daemon and thread.name == "AnyIO worker thread"


def main(life):
    root, backend = Path(sys.argv[1]), sys.argv[2]
    live_here(life, root, "asyncio")  # it imports what each life would
    with SQLiteStore(root / "empty.db") as empty:  # a copy is quicker than new tables
        anyio.run(empty.runs, backend=backend)
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        if not is_pooled(thread):
            thread.join()
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # the pooled ones
    gc.freeze()
    gc.set_threshold(50_000)
    folders = []
    for fatal in count(1):
        (folder := root / str(fatal)).mkdir()
        shutil.copy(empty.path, folder / "runs.db")
        folders.append(folder)
        if live(life, folder, backend, fatal) != -signal.SIGKILL:
            break
    for folder in folders[:-1]:  # a resume is not killed, so it needs no fork
        live_here(life, folder, backend)
    texts = [(folder / "log").read_text() for folder in folders]
    print(json.dumps([list(map(json.loads, text.splitlines())) for text in texts]))


if __name__ == "__main__":
    main(Life)
