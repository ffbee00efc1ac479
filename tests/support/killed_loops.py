"""Flows that edit files and kill their process. As a program, it runs one, without pytest."""

import os
import signal
import sys
from pathlib import Path

from loopwright import (
    BestOf,
    CycleFlow,
    Fallback,
    LLMAgent,
    SequentialFlow,
    current_call,
    current_cycle,
)
from loopwright.core.journal.record import record_of
from loopwright.core.kernel.call import CURRENT
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from loopwright.workspace import file_tools, passes
from tests.support.folders import four_tests, here, make, writes


def build(repo, when=None):
    """Return a loop that is killed in its third cycle, when its first is the best."""

    def meet(moment):
        if moment == when and current_cycle().number == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    def write(message):
        number = current_cycle().number
        make(here(), {"code": "312"[number - 1], f"by {number}": ""})
        meet("in a step")
        return f"wrote {number}"

    def think(request):
        if when == "in a request":
            make(Path(repo), {"text": f"edited in cycle {current_cycle().number}"})
        meet("in a request")
        return "ok"

    async def die(message: str):
        if current_call().path.endswith(when):
            await record_of(CURRENT.get()).journal.writer.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        return f"{message}, and more"

    def write_and_die(message):
        make(here(), {"by 2": ""})
        os.kill(os.getpid(), signal.SIGKILL)

    if when == "in a judge":
        person = f"echo theirs > notes; kill -KILL {os.getpid()}; sleep 60"
        judge = passes(f"touch cache; [ $PWD != {repo} ] || {{ {person}; }}")
        return CycleFlow([writes({"by 2": ""})], observer=judge)
    if when == "after a rollback":
        return Fallback([writes({"whose": ""}, then=OSError()), write_and_die])
    if when == "cycle 3/die":
        return CycleFlow([write, die], cycles=3)
    if when == "candidate 2/sequence/die":
        candidate = SequentialFlow([writes({"code": "4"}, "rival"), die])
        contest = BestOf(candidate, 2, judge=four_tests, concurrency=1)
        return SequentialFlow([writes({"by 2": ""}, "first"), contest])
    if when == "turn 2/die":
        model = ScriptedModel(
            [tool_call("write_file", path="code", content="1"), tool_call("die", message="")]
        )
        agent = LLMAgent(model=model, tools=[*file_tools(), die])
        return SequentialFlow([writes({"by 2": ""}, "first"), agent])
    steps = [LLMAgent(model=ScriptedModel(think)), write]
    return CycleFlow(steps, observer=four_tests, cycles=3, returns="best")


if __name__ == "__main__":
    repo, when, store = sys.argv[1:]
    options = {"store": SQLiteStore(store), "run_id": "job"} if store else {}
    build(repo, when).call_sync("fix", workspace=repo, **options)
